"""The filters and the order that lists, counts and bulk changes share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Unpack, get_args

from perdure.chart.durations import milliseconds
from perdure.chart.problems import choices
from perdure.chart.reader import ENTERED_AT
from perdure.core.configuration import Configuration, leaves_in
from perdure.core.machine import Machine
from perdure.core.snapshot import Status
from perdure.engine import sortable
from perdure.engine.arguments import Filters, chart_id, identifier
from perdure.engine.instance import entries, views
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.queries import backfill, where
from perdure.engine.queries.text_search import Effort, Matches, TextSearch
from perdure.engine.runtime import Runtime
from perdure.engine.store import search
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Place
from perdure.engine.store.schema import PAUSED
from perdure.engine.store.search import Condition, Search
from perdure.errors import DataError, UsageError
from perdure.logs import logger

# No index has both ids and times, so all that match a prefix may be read to be sorted.
MAX_PREFIX_MATCHES = 10_000
MAX_SEARCH_MATCHES = 10_000


def _is_in(configuration: Configuration, state: str) -> bool:
    """`state` is one path, or the whole text of a configuration."""
    is_whole = state == configuration.text and len(leaves_in(state, configuration.chart)) == len(configuration.leaves)
    return is_whole or state in configuration.paths


def _none_of(chart: str | None) -> str:
    return "no chart" if chart is None else f"no version of chart {chart!r}"


def _unknown_chart(session: Session, catalog: Catalog, chart: str | None) -> str | None:
    """A warning, if neither the engine nor the database has the chart."""
    if chart is None or chart in catalog.current or session.definitions(chart):
        return None
    fix = choices(chart, {each.id for each in catalog.versions(session, None)})
    return f"there is no chart {chart!r}" + (f"; {fix}" if fix else "")


def unknown_state(session: Session, catalog: Catalog, chart: str | None, state: str) -> str | None:
    """A warning, if no version of the chart has the state."""

    def has_state(machine: Machine) -> bool:
        return 0 < len(state) < 100_000 and machine.paths.keys() >= set(leaves_in(state, machine.chart))

    if chart in catalog.current and has_state(catalog.current[chart]):
        return None
    if any(map(has_state, machines := catalog.versions(session, chart))):
        return None
    paths = {path for each in machines for path in each.paths if path}
    inner = min((path for path in paths if path.endswith(f".{state}")), default=None)
    fix = f"did you mean {inner!r}?" if inner else choices(state[:500], paths)
    return f"{_none_of(chart)} has a state {state!r:.200}" + (f"; {fix}" if fix else "")


class Selection:
    """Making one checks all that can be checked without the database."""

    def __init__(self, runtime: Runtime, order_by: str | None = None, /, **filters: Unpack[Filters]) -> None:
        for name in filters.keys() - Filters.__annotations__.keys():
            raise UsageError(f"{name!r} is not a filter; {choices(name, Filters.__annotations__)}")
        self.runtime, self.catalog = runtime, runtime.catalog
        self.status = status = filters.get("status")
        if status is not None and status not in get_args(Status):
            raise UsageError(f"status is {status!r}, but must be one of {', '.join(get_args(Status))}")
        self.chart, state, age = chart_id(filters.get("chart")), filters.get("state"), filters.get("older_than")
        self.state = state if state is None or isinstance(state, str) else identifier(state, "state")
        self.parent, self.prefix, self.version = (
            None if (given := filters.get(name)) is None else identifier(given, name)
            for name in ("parent", "id_prefix", "version")
        )
        self.older_than = None if age is None else milliseconds(age)
        # The time at which `value_of` takes an age, if that is not the present.
        self.aged_at: int | None = None
        self.has_incident = bool(filters.get("incident"))
        self.is_paused = bool(filters.get("paused"))
        self.search = None if (text := filters.get("search")) is None else TextSearch(text)
        # What the search found. It is kept, so that the ids are not read again for each page.
        self._matches: Matches | None = None
        self.criteria = where.criteria(filters.get("where"))
        order = f"-{ENTERED_AT}" if order_by is None else identifier(order_by, "order_by")
        self.is_descending, name = order.startswith("-"), order.removeprefix("-")
        # The indexed field that gives the order, if one does.
        self.field = None if name == ENTERED_AT else name
        self._conditions: dict[str, tuple[Condition, ...] | None] = {}
        self._misfits: list[DataError] = []

    def searches(self, session: Session, is_ordered: bool = True) -> list[Search]:
        """The instances that match, as a search for each group of places that have the same entries."""
        if self.prefix is not None and search.has_more_with_prefix(session, self.prefix, MAX_PREFIX_MATCHES):
            raise UsageError(f"more than {MAX_PREFIX_MATCHES:,} ids start with {self.prefix!r}; give more of the id")
        entered_by = None if self.older_than is None else self.runtime.settings.now(session) - self.older_than
        matches = self._matches or self.match(session)
        shared = (self.parent, self.has_incident, self.prefix, entered_by, matches.ids if matches else None)
        paused = (Condition(PAUSED),) if self.is_paused else ()
        by_place = (self.chart, self.state, self.status, self.version, self.field, entered_by)
        if not self.criteria and all(each is None for each in by_place):
            return [Search(None, paused, *shared)]
        places = self.places(session)
        self._check_fields(session, places)
        if is_ordered or entered_by is not None:
            untimed = [each.place for each in places if each.place > 0 and self._is_lasting(session, each)]
            if untimed:
                backfill.add_state_times(self.runtime, session, untimed)
                places = self.places(session)
        groups: dict[tuple[tuple[Condition, ...], str | None, str | None], list[int]] = defaultdict(list)
        for place in places:
            machine = self.catalog.get(session, place.definition).machine if self.criteria or self.field else None
            if (conditions := self._conditions_on(machine) if machine else ()) is not None:
                age = (
                    entries.of_state(self.state or "") if place.place < 0 and self._is_lasting(session, place) else None
                )
                order = entries.of_field(self.field) if machine and self.field in machine.chart.index else None
                groups[conditions + paused, age, order].append(place.place)
        if self._misfits and not groups:
            raise self._misfits[0]
        return [Search(some, conditions, *shared, *names) for (conditions, *names), some in groups.items()]

    def match(self, session: Session, effort: Effort | None = None) -> Matches | None:
        """Run the search, if there is one. With an `effort` it may stop early, which narrows the selection."""
        if self.search is None:
            return None
        places = self.places(session)
        charts = [self.catalog.get(session, hash).machine.chart for hash in {each.definition for each in places}]
        found = self.search.find(session, charts, (each.place for each in places), effort or Effort(MAX_SEARCH_MATCHES))
        if found.are_too_many and effort is None:
            fix = "give more of the id, or filter by the field"
            raise UsageError(f"more than {MAX_SEARCH_MATCHES:,} instances match {self.search.text!r}; {fix}")
        self._matches = found
        return found

    def places(self, session: Session) -> list[Place]:
        """Those that fit the chart, state, status and version."""
        places = [each for each in session.places() if self.chart in (None, each.chart)]
        if not places and (warning := _unknown_chart(session, self.catalog, self.chart)):
            logger.warning("The filter matches nothing: %s", warning)
        elif self.state is not None:
            named = (each for each in places if self.state in each.state)
            places = [each for each in named if _is_in(self._configuration(session, each), self.state)]
            if not places and (warning := unknown_state(session, self.catalog, self.chart, self.state)):
                logger.warning("The filter matches nothing: %s", warning)
        return [
            each
            for each in places
            if self.status in (None, each.status)
            if self.version in (None, each.definition)
            or self.version == self.catalog.get(session, each.definition).machine.version
        ]

    def _configuration(self, session: Session, place: Place) -> Configuration:
        return views.configuration_of(session, self.catalog, place.definition, place.value)

    def _is_lasting(self, session: Session, place: Place) -> bool:
        return self.state is not None and self.state in entries.lasting(
            self._configuration(session, place), place.status
        )

    def _check_fields(self, session: Session, places: Sequence[Place]) -> None:
        wanted = {each.field for each in self.criteria} | ({self.field} if self.field is not None else set())
        if not wanted:
            return
        names = {name for it in places for name in self.catalog.get(session, it.definition).machine.chart.index}
        if not wanted <= names:
            names |= {name for each in self.catalog.versions(session, self.chart) for name in each.chart.index}
        if self.field == "age" and "age" not in names:
            self.field, self.is_descending = None, not self.is_descending
            wanted = {each.field for each in self.criteria}
        for name in sorted(wanted - names):
            fix = f"declare it as index: {{{name}: context.{name}}}, or in Python as Chart(..., index=[{name!r}])"
            known = choices(name, names)
            raise UsageError(
                f"{_none_of(self.chart)} indexes a field {name!r}; {fix}" + (f"; {known}" if known else "")
            )

    def _conditions_on(self, machine: Machine) -> tuple[Condition, ...] | None:
        """`None` if no instance of this version can match. A value that is unfit here may fit another version."""
        if machine.hash not in self._conditions:
            try:
                self._conditions[machine.hash] = where.conditions(self.criteria, machine.chart.index)
            except DataError as error:
                self._conditions[machine.hash] = None
                self._misfits.append(error)
        return self._conditions[machine.hash]

    def value_of(self, instance: LoadedInstance) -> str | None:
        """The sortable text of an instance that may have changed since it was found. `None` if it no longer matches."""
        snapshot, machine, conditions = instance.snapshot, instance.machine, self._conditions_on(instance.machine)
        values = entries.field_values(snapshot)
        matches = (
            self.status in (None, snapshot.status)
            and self.version in (None, instance.hash, machine.version)
            and (self.state is None or _is_in(snapshot.configuration, self.state))
            and not (self.has_incident and instance.agenda.incident is None)
            and (instance.agenda.is_paused or not self.is_paused)
            and (self.search is None or self.search.holds(instance.id, snapshot))
            and conditions is not None
            and all(each.holds(values[each.name]) for each in conditions)
        )
        if not matches:
            return None
        entered_at = instance.entered().get(self.state, instance.entered_at) if self.state else instance.entered_at
        now = instance.now if self.aged_at is None else self.aged_at
        if self.older_than is not None and entered_at > now - self.older_than:
            return None
        return (self.field and values.get(entries.of_field(self.field))) or sortable.of_moment(entered_at)
