"""The list of charts, and a chart with the instances in each of its states."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fastapi import Request, Response
from markupsafe import Markup

from perdure.analysis.diagram.names import captioned
from perdure.analysis.diagram.picture import svg
from perdure.chart.data import brief
from perdure.chart.model import State
from perdure.core.definitions import version_numbers
from perdure.core.machine import Machine
from perdure.core.snapshot import Status
from perdure.engine.backend import Backend, PlaceCount, Tally, total
from perdure.errors import DataError, MissingExtraError
from perdure.web.inspector.formatting import amount, span
from perdure.web.inspector.pages import Name, page, page_router, url
from perdure.web.responses import Refusal
from perdure.web.routing import Served

router = page_router()

STATUSES = {"active": "Active", "done": "Done", "error": "Failed", "stopped": "Cancelled"}


class _StateRow(NamedTuple):
    state: State
    tally: Tally
    link: str


def _by_status(by_place: list[PlaceCount]) -> dict[str, Tally]:
    return {status: total(each for each in by_place if each.place.status == status) for status in STATUSES}


@router.get("/")
def show_charts(request: Request, engine: Served) -> Response:
    by_place = Backend(engine).count_by_place()
    ids = sorted({*Backend(engine).charts, *(each.place.chart for each in by_place)})
    charts = {id: _by_status([each for each in by_place if each.place.chart == id]) for id in ids}
    return page(request, "charts", charts=charts, statuses=STATUSES)


def _versions(backend: Backend, id: str, by_place: list[PlaceCount]) -> dict[str, Machine]:
    """By hash: the one that new instances start on, then those that have instances, from the highest."""
    used = [backend.machine(hash) for hash in sorted({each.place.definition for each in by_place})]
    current = [backend.charts[id]] if id in backend.charts else []
    return {each.hash: each for each in (*current, *sorted(used, key=version_numbers, reverse=True))}


@router.get("/ui/charts/{id}")
def show_chart(request: Request, engine: Served, id: Name, version: str = "") -> Response:
    backend = Backend(engine)
    now, everyone = backend.now(), backend.count_by_place(id)
    versions = _versions(backend, id, everyone)
    machine = versions.get(version or next(iter(versions), ""))
    if machine is None:
        raise Refusal(404, f"there is no {'such version of the ' if versions else ''}chart {brief(id)}")
    filters = {"chart": id, "version": machine.hash if len(versions) > 1 else None}
    by_place = [each for each in everyone if each.place.definition == machine.hash]
    rows: dict[str, _StateRow] = {}
    for path, state in machine.paths.items():
        if state.parent is not None:
            # A cancelled instance keeps its last state, but is not waiting there.
            status: Status = "done" if state.kind == "final" and state.parent == 0 else "active"
            link = url(request, "instances", **filters, state=path, status=status)
            rows[state.id] = _StateRow(state, backend.tally_state(by_place, machine, path, status), link)
    badges = {id: _badge(row, now) for id, row in rows.items() if row.tally.count and not row.state.children}
    active = [each for each in everyone if each.place.status == "active"]
    return page(
        request,
        "chart",
        machine=machine,
        versions=[(it, total(c for c in active if c.place.definition == hash)) for hash, it in versions.items()],
        filters=filters,
        rows=rows.values(),
        totals=_by_status(by_place),
        statuses=STATUSES,
        is_empty=not by_place,
        diagram=draw(machine, badges=badges, links={id: row.link for id, row in rows.items()}),
    )


def _badge(row: _StateRow, now: int) -> str:
    if row.state.kind == "final" or row.tally.oldest is None:
        return amount(row.tally)
    return f"{amount(row.tally)} · {span(now - row.tally.oldest, 1)}"


class Drawing(NamedTuple):
    """The only markup that a template does not escape; or the reason why there is none."""

    svg: Markup | None
    reason: str = ""


def draw(
    machine: Machine,
    *,
    active: Collection[str] = (),
    badges: Mapping[str, str] | None = None,
    links: Mapping[str, str] | None = None,
) -> Drawing:
    try:
        chart = captioned(machine.chart, machine)
        return Drawing(Markup(svg(chart, active, badges, link=lambda state: (links or {}).get(state.id))))
    except (DataError, MissingExtraError) as error:
        return Drawing(None, str(error))
