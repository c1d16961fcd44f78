"""The list of instances: searching, filtering and sorting it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from fastapi import Request, Response

from perdure.chart.durations import iso
from perdure.chart.reader import ENTERED_AT
from perdure.core.configuration import leaves_in
from perdure.core.definitions import version_numbers
from perdure.core.machine import Machine
from perdure.engine.backend import Backend, indexed_values
from perdure.engine.records import Instance
from perdure.errors import DataError, UsageError
from perdure.web.inspector.filters import ListFilter
from perdure.web.inspector.formatting import STATUSES, clipped, compact, version_of
from perdure.web.inspector.pages import page, page_router
from perdure.web.routing import Served

router = page_router()

_PAGE = 50
_MAX_COLUMNS = 6
_MAX_CELL = 80
_LATEST_FIRST = f"-{ENTERED_AT}"
_OPERATORS = {"": "is", "in": "is one of", "gt": ">", "gte": "≥", "lt": "<", "lte": "≤", "isnull": "is unset:"}


class _Chip(NamedTuple):
    """A part of the filter that the form has no control for: its parameter, its words, and the filter without it."""

    name: str
    value: str
    label: str
    text: str
    without: ListFilter


def _field_of(term: str) -> str:
    return term.partition("=")[0].partition("__")[0].strip()


def _chips(chosen: ListFilter) -> list[_Chip]:
    chips = [
        _Chip(name, value, label, value, replace(chosen, **dict[str, Any]({name: ""})))
        for name, label in (("search", "Search"), ("id_prefix", "Id starts with"), ("parent", "Children of"))
        if (value := getattr(chosen, name))
    ]
    for term in chosen.where:
        name, _, value = term.partition("=")
        field, _, operator = name.partition("__")
        without = replace(chosen, where=tuple(each for each in chosen.where if each != term))
        chips.append(_Chip("where", term, f"{field} {_OPERATORS.get(operator, operator)}", value, without))
    return chips


def _fitted(backend: Backend, used: list[Machine], chosen: ListFilter, order: str) -> tuple[ListFilter, str, list[str]]:
    """Without what the chosen chart does not have, as after a change of chart, and with words for what was dropped."""
    dropped: list[str] = []

    def keeps(words: str, has: Callable[[Machine], bool]) -> bool:
        # The versions that no instance is on are read only if need be.
        is_kept = any(map(has, used)) or any(has(backend.machine(it)) for it in backend.definition_dates(chosen.chart))
        if not is_kept:
            dropped.append(words)
        return is_kept

    def keeps_field(name: str) -> bool:
        return keeps(f"the field {name}", lambda it: name in it.chart.index)

    version, state, field = chosen.version, chosen.state, order.removeprefix("-")
    if version and not keeps("that version", lambda it: version in (it.hash, it.version)):
        version = ""
    if state and not keeps(f"the state {state}", lambda it: it.paths.keys() >= set(leaves_in(state, it.chart))):
        state = ""
    names = dict.fromkeys([*map(_field_of, chosen.where), *({field} - {ENTERED_AT, "age"})])
    kept = set(filter(keeps_field, names))
    where = tuple(term for term in chosen.where if _field_of(term) in kept)
    is_order_kept = field in kept or field not in names
    return (
        replace(chosen, version=version, state=state, where=where),
        order if is_order_kept else _LATEST_FIRST,
        dropped,
    )


def _cells(instance: Instance) -> dict[str, str]:
    """By indexed field, its value in words. Null has none."""
    fields = instance.snapshot.configuration.chart.index

    def words(name: str, value: Any) -> str:
        if fields[name].type == "time" and type(value) is int:
            with suppress(DataError):
                return iso(value)
        return clipped(value if isinstance(value, str) else compact(value), _MAX_CELL)

    return {name: words(name, value) for name, value in indexed_values(instance).items() if value is not None}


def _orders(fields: list[str]) -> dict[str, str]:
    orders = {_LATEST_FIRST: "Newest first", ENTERED_AT: "Oldest first"}
    for name in fields:
        orders |= {name: f"{name}, ascending", f"-{name}": f"{name}, descending"}
    return orders


@router.get("/ui/instances")
def show_instances(
    request: Request, engine: Served, after: str | None = None, order_by: str = "", thorough: bool = False
) -> Response:
    """Unless it is `thorough`, the search and the total stop early among very many, and the page says so."""
    backend, chosen, order = Backend(engine), ListFilter.of_query(request.query_params), order_by or _LATEST_FIRST
    places = backend.places()
    charts = sorted({*backend.charts, *(each.chart for each in places)})
    machines = [backend.machine(hash) for hash in {it.definition for it in places if chosen.chart in ("", it.chart)}]
    machines.sort(key=lambda it: (it.id, [-number for number in version_numbers(it)], it.hash))
    dropped = list[str]()
    if chosen.chart in charts:
        current = [backend.charts[chosen.chart]] if chosen.chart in backend.charts else []
        chosen, order, dropped = _fitted(backend, machines + current, chosen, order)
    listing, problem = None, None
    try:
        listing = backend.browse(after, _PAGE + 1, order, thorough, **chosen.arguments())
    except (DataError, UsageError) as error:
        problem = str(error)
    found = listing.instances if listing else []
    shown = dict.fromkeys(name for each in found[:_PAGE] for name in each.snapshot.configuration.chart.index)
    asked = {order.removeprefix("-"), *map(_field_of, chosen.where)}
    # If there is no room for all the fields, those that sort or filter the list are among the columns.
    columns = set(sorted(shown, key=lambda name: name not in asked)[:_MAX_COLUMNS])
    fields = list(dict.fromkeys(name for each in machines for name in each.chart.index))
    return page(
        request,
        "instances",
        422 if problem else 200,
        listing=listing,
        rows=[(each, _cells(each)) for each in found[:_PAGE]],
        columns=[name for name in shown if name in columns],
        following=found[_PAGE - 1].cursor if listing and len(found) > _PAGE and not listing.is_cut_short else None,
        after=after,
        chosen=chosen,
        search=chosen.search,
        order=order,
        # What a link to another page of this list keeps, beside the filter.
        view={"order_by": None if order == _LATEST_FIRST else order, "thorough": "true" if thorough else None},
        chips=_chips(chosen),
        dropped=dropped,
        problem=problem,
        charts={id: id for id in charts},
        versions={it.hash: f"{'' if chosen.chart else it.id} {version_of(it)}".strip() for it in machines},
        states={path: path for each in machines for path in each.paths if path},
        statuses=STATUSES,
        fields=fields,
        operators={name: words for name, words in _OPERATORS.items() if name != "isnull"},
        orders=_orders(fields),
    )
