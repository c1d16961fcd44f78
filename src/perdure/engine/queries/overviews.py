"""What the inspector shows of many instances at once. Each query has a bound, and says when it has met it."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from perdure.chart.reader import ENTERED_AT
from perdure.engine.instance import entries, views
from perdure.engine.instance.catalog import Catalog
from perdure.engine.queries import listing
from perdure.engine.queries.selection import Selection
from perdure.engine.queries.text_search import Effort, Matches
from perdure.engine.records import Instance
from perdure.engine.runtime import Runtime
from perdure.engine.store import counts, search
from perdure.engine.store.base import Session
from perdure.engine.store.counts import PlaceCount, Tally
from perdure.engine.store.rows import Row

QUICK_SEARCH = Effort(matches=1000, seconds=0.08)
# A page that few pass may always read the least of these rows in a step, and up to the most while it has time.
LEAST_ROWS, MOST_ROWS, QUICK_PAGE_SECONDS = 2000, 10_000, 0.08


@dataclass(frozen=True, slots=True)
class Listing:
    """A page of instances, how many there are on all pages, and what the search found if there was one.

    If it `is_cut_short`, some that belong on the page may be missing.
    """

    instances: list[Instance]
    total: Tally
    matches: Matches | None
    is_cut_short: bool


def _with_fields(session: Session, catalog: Catalog, row: Row) -> Instance:
    """The context is read only if it has indexed fields to show."""
    has_fields = bool(catalog.get(session, row.definition).machine.chart.index)
    return (views.described if has_fields else views.outline)(session, catalog, row)


def browse(session: Session, selection: Selection, after: str | None, limit: int, is_thorough: bool) -> Listing:
    """Unless it `is_thorough`, the search, the page and the count stop early."""
    matches = selection.match(session, None if is_thorough else QUICK_SEARCH)
    deadline, is_cut_short = time.monotonic() + QUICK_PAGE_SECONDS, False

    def gives_up(rows: int) -> bool:
        nonlocal is_cut_short
        is_too_much = not is_thorough and rows > (MOST_ROWS if time.monotonic() < deadline else LEAST_ROWS)
        is_cut_short |= is_too_much
        return is_too_much

    found = list(listing.select(selection, after, limit, _with_fields, gives_up)(session))
    if is_cut_short or (after is None and len(found) < limit):
        total = Tally(len(found), is_cut_short)
    elif is_thorough:
        total = Tally(listing.count(session, selection))
    else:
        searches = selection.searches(session, is_ordered=False)
        most = counts.MAX_COUNT if time.monotonic() < deadline else counts.MAX_COUNT // 4
        total = counts.summed(search.tally(session, each, most) for each in searches)
    is_partial = matches is not None and (matches.are_too_many or matches.read_since is not None)
    return Listing(found, Tally(max(total.count, len(found)), total.is_capped or is_partial), matches, is_cut_short)


def indexed_values(instance: Instance) -> dict[str, Any]:
    """Of an instance from `browse`."""
    return {name: it.value.read(instance.context) for name, it in instance.snapshot.configuration.chart.index.items()}


class StateCount(NamedTuple):
    """The instances in a state, with since when the first has been in that very state, and their incidents."""

    instances: Tally = Tally()
    incidents: Tally = Tally()


def by_state(
    session: Session,
    runtime: Runtime,
    by_place: Sequence[PlaceCount],
    incidents: Mapping[int, Tally],
    version: str | None,
) -> dict[tuple[str, str], StateCount]:
    """By path and status. `by_place` is that of one chart, or of its `version`."""
    places: dict[tuple[str, str], list[PlaceCount]] = defaultdict(list)
    lasting = set[tuple[str, str]]()
    for each in by_place:
        configuration = views.configuration_of(session, runtime.catalog, each.place.definition, each.place.value)
        for path in configuration.paths:
            places[path, each.place.status].append(each)
        lasting.update((path, each.place.status) for path in entries.lasting(configuration, each.place.status))
    found = {}
    for key, some in places.items():
        tally = counts.total(some)
        if key in lasting:
            chart = some[0].place.chart
            selection = Selection(runtime, ENTERED_AT, chart=chart, version=version, state=key[0], status="active")
            oldest = next(listing.select(selection, None, 1, views.outline)(session), None)
            tally = replace(tally, oldest=oldest.entered_at if oldest else None)
        found[key] = StateCount(tally, counts.summed(incidents.get(it.place.place, Tally()) for it in some))
    return found


class Queue(NamedTuple):
    """The work of a chart that is due and not begun: transitions, or effects, which may be those of one `function`."""

    chart: str
    has_effects: bool
    function: str | None
    tally: Tally


def queues(session: Session, runtime: Runtime) -> list[Queue]:
    """From the one that has waited longest."""
    survey, now = session.survey(), runtime.settings.now(session)
    tallies: dict[tuple[str, bool, str | None], list[Tally]] = defaultdict(list)

    def chart_of(definition: str) -> str:
        return runtime.catalog.get(session, definition).machine.id

    for definition in (each for each, at in survey.wakes.items() if at <= now):
        tallies[chart_of(definition), False, None].append(counts.overdue(session, definition, now))
    for lane in survey.lanes:
        key = chart_of(lane.definition), lane.kind != "transitions", lane.function
        tallies[key].append(counts.waiting(session, lane, now))
    found = (Queue(*key, counts.summed(some)) for key, some in tallies.items())
    return sorted((each for each in found if each.tally.count), key=lambda each: each.tally.oldest or 0)
