"""The list of charts, and a chart with its versions, the instances in each of its states, and their latest moves."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from fastapi import Request, Response

from perdure.chart.data import brief
from perdure.chart.model import State
from perdure.core.definitions import version_numbers
from perdure.core.machine import Machine
from perdure.engine.backend import Backend, PlaceCount, StateCount, Tally, summed, total
from perdure.web.inspector.diagrams import draw
from perdure.web.inspector.formatting import STATUSES, amount, span
from perdure.web.inspector.pages import Name, page, page_router, url
from perdure.web.responses import Refusal
from perdure.web.routing import Served

router = page_router()

# Of the versions that no instance is on, this many of the latest are listed.
_MAX_UNUSED = 10


class _Summary(NamedTuple):
    by_status: dict[str, Tally]
    incidents: Tally


class _Version(NamedTuple):
    """One that has never been stored has no date."""

    machine: Machine
    stored_at: int | None
    summary: _Summary


class _StateRow(NamedTuple):
    """`only_in` is the latest version that has a state which the drawn one lacks."""

    state: State
    filters: dict[str, str]
    counts: StateCount
    only_in: Machine | None


def _summary(by_place: list[PlaceCount], incidents: Mapping[int, Tally]) -> _Summary:
    by_status = {status: total(each for each in by_place if each.place.status == status) for status in STATUSES}
    return _Summary(by_status, summed(incidents.get(each.place.place, Tally()) for each in by_place))


@router.get("/")
def show_charts(request: Request, engine: Served) -> Response:
    backend = Backend(engine)
    by_place, incidents = backend.count_by_place(), backend.incidents_by_place()
    ids = sorted({*backend.charts, *(each.place.chart for each in by_place)})
    charts = {id: _summary([each for each in by_place if each.place.chart == id], incidents) for id in ids}
    return page(request, "charts", charts=charts, statuses=STATUSES)


def _on(by_place: list[PlaceCount], hash: str) -> list[PlaceCount]:
    return [each for each in by_place if each.place.definition == hash]


def _hash_of(backend: Backend, id: str, name: str) -> str:
    """`name` is a hash, its short form, or a declared version, which means the latest definition that declares it."""
    dates = backend.definition_dates(id)
    current = [backend.charts[id]] if id in backend.charts else []
    hashes = [*(each.hash for each in current), *sorted(dates, key=dates.__getitem__, reverse=True)]
    machines = chain(current, map(backend.machine, hashes[len(current) :]))
    by_hash = (hash for hash in hashes if name in (hash, hash[:8]))
    return next(chain(by_hash, (each.hash for each in machines if each.version == name)), name)


def _versions(
    backend: Backend, id: str, chosen: str, by_place: list[PlaceCount], incidents: Mapping[int, Tally]
) -> tuple[list[_Version], int]:
    """From the latest, and how many are left out."""
    dates = backend.definition_dates(id)
    hashes = {*(each.place.definition for each in by_place), *(dates.keys() & {chosen})}
    hashes |= {backend.charts[id].hash} if id in backend.charts else set()
    unused = sorted(dates.keys() - hashes, key=dates.__getitem__, reverse=True)
    found = [
        _Version(backend.machine(hash), dates.get(hash), _summary(_on(by_place, hash), incidents))
        for hash in (*sorted(hashes), *unused[:_MAX_UNUSED])
    ]
    found.sort(key=lambda it: (it.stored_at is None, it.stored_at or 0, version_numbers(it.machine)), reverse=True)
    return found, len(unused[_MAX_UNUSED:])


def _state_rows(
    drawn: Machine, others: Iterable[Machine], counts: Mapping[tuple[str, str], StateCount], filters: dict[str, str]
) -> Iterator[_StateRow]:
    """The drawn version's states, and then those of the others that have instances in them."""
    seen = set[tuple[str, str]]()
    for machine in (drawn, *others):
        for path, state in machine.paths.items():
            # A cancelled instance keeps its last state, but is not waiting there.
            key = path, "done" if state.kind == "final" and state.parent == 0 else "active"
            if state.parent is not None and key not in seen and (machine is drawn or key in counts):
                seen.add(key)
                own = filters | {"state": path, "status": key[1]}
                yield _StateRow(state, own, counts.get(key, StateCount()), None if machine is drawn else machine)


def _badge(row: _StateRow, now: int) -> str:
    tally = row.counts.instances
    if row.state.kind == "final" or tally.oldest is None:
        return amount(tally)
    return f"{amount(tally)} · {span(now - tally.oldest, 1)}"


def _urgency(row: _StateRow) -> tuple[bool, bool, int, int]:
    is_waiting = row.filters["status"] == "active"
    return not row.state.children, is_waiting, row.counts.incidents.count, row.counts.instances.count


@router.get("/ui/charts/{id}")
def show_chart(request: Request, engine: Served, id: Name, version: str = "") -> Response:
    """Without a `version`, the instances of all are counted on the current one's diagram."""
    backend = Backend(engine)
    now, everyone, incidents = backend.now(), backend.count_by_place(id), backend.incidents_by_place()
    version = version and _hash_of(backend, id, version)
    versions, left_out = _versions(backend, id, version, everyone, incidents)
    machines, current = {each.machine.hash: each.machine for each in versions}, backend.charts.get(id)
    machine = machines.get(version or (current.hash if current else next(iter(machines), "")))
    if machine is None:
        raise Refusal(404, f"there is no {'such version of the ' if versions else ''}chart {brief(id)}")
    by_place, filters = _on(everyone, version) if version else everyone, {"chart": id, "version": version}
    counts = backend.count_by_state(by_place, incidents, version or None)
    rows = list(_state_rows(machine, machines.values(), counts, filters))
    drawn = [row for row in rows if row.only_in is None]
    filled = [row for row in drawn if row.counts.instances.count]
    traffic = engine.traffic(id, version=version or None)
    diagram = draw(
        machine,
        badges={row.state.id: _badge(row, now) for row in filled},
        links={row.state.id: url(request, "instances", **row.filters) for row in drawn},
        traffic=traffic,
        focus=max(filled, key=_urgency).state.id if filled else "",
    )
    return page(
        request,
        "chart",
        machine=machine,
        current=current,
        version=version,
        versions=versions,
        left_out=left_out,
        everyone=_summary(everyone, incidents),
        summary=_summary(by_place, incidents),
        filters=filters,
        rows=rows,
        traffic=traffic,
        serving=sum(each.is_alive and id in each.charts for each in engine.workers()),
        statuses=STATUSES,
        is_empty=not by_place,
        diagram=diagram,
    )
