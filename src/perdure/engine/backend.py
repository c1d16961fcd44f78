"""What our front ends, from the command to the Django app, need from an engine beyond its public calls.

They reach the engine's parts through this module alone, and never see a session, a row or a request.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, Unpack

from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.engine.admin import bulk, dead_letters, previews, schedules
from perdure.engine.admin.bulk import BulkAction
from perdure.engine.admin.dead_letters import Undeliverable
from perdure.engine.arguments import Attribution, Filters, chart_id, identifier
from perdure.engine.async_engine import AsyncEngine
from perdure.engine.borrowing import Borrower, BorrowingEngine, is_attempt_given_up
from perdure.engine.engine import Engine
from perdure.engine.instance import entries, journal, views
from perdure.engine.instance.audit import stored_id
from perdure.engine.instance.journal import Moment
from perdure.engine.instance.snapshots import row_of
from perdure.engine.queries import listing, overviews, timeline
from perdure.engine.queries.overviews import Listing, Queue, StateCount, indexed_values
from perdure.engine.queries.selection import Selection, unknown_state
from perdure.engine.queries.streams import CURSOR, Follower
from perdure.engine.queries.timeline import Kind, Timeline, WaitingEvent, Window
from perdure.engine.records import DeadLetter, Instance, JournalEntry, Message, Receipt, Report, Schedule
from perdure.engine.runtime import Runtime
from perdure.engine.settings import Settings
from perdure.engine.store import audit, counts, letters, open_store
from perdure.engine.store.base import Session
from perdure.engine.store.counts import ChildCounts, PlaceCount, Tally, summed, total
from perdure.engine.store.encryption import checked_keys
from perdure.engine.store.errors import ConnectionLostError, DatabaseError, LockedError
from perdure.engine.store.rows import Place, Row
from perdure.engine.store.upgrade import OldSchemaError
from perdure.engine.worker.worker import Worker

__all__ = [
    "CURSOR",
    "Backend",
    "Borrower",
    "BorrowingEngine",
    "BulkAction",
    "ConnectionLostError",
    "DatabaseError",
    "Follower",
    "Kind",
    "Listing",
    "LockedError",
    "Moment",
    "OldSchemaError",
    "PlaceCount",
    "Scan",
    "Settings",
    "StateCount",
    "Tally",
    "Undeliverable",
    "Window",
    "checked_keys",
    "indexed_values",
    "is_attempt_given_up",
    "summed",
    "total",
]

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Scan(Generic[Item]):
    """Records that are read only as they are asked for, so that a reader can stop at a number of bytes."""

    _runtime: Runtime
    _query: Callable[[Session], Iterator[Item]]

    def into(self, consume: Callable[[Iterator[Item]], Result]) -> Result:
        """`consume` is called again if the connection is lost."""
        return self._runtime.read(lambda session: consume(self._query(session)))


class Backend:
    def __init__(self, engine: Engine | AsyncEngine) -> None:
        self.engine = engine._engine if isinstance(engine, AsyncEngine) else engine
        self._runtime = runtime = self.engine._runtime
        self.settings = runtime.settings
        self.schema = runtime.store.schema
        # The machines as they were given, and by id those on which new instances start, with their children.
        self.machines: list[Machine] = runtime.catalog.given
        self.charts: Mapping[str, Machine] = runtime.catalog.current

    def derive(
        self,
        machines: Iterable[Machine],
        settings: Settings | None = None,
        url: str | None = None,
        schema: str | None = None,
    ) -> Engine:
        """Another engine of the same class. Without a `url` it shares this one's connections."""
        store, settings = self._runtime.store, settings or self.settings
        if url is not None:
            store = open_store(url, store.migrate, schema or store.schema, settings.store_timeout)
        engine = copy.copy(self.engine)
        engine._runtime = Runtime(store, machines, settings)
        return engine

    @property
    def sqlite_path(self) -> str | None:
        return self._runtime.store.path

    def now(self) -> int:
        return self._runtime.now()

    def ping(self) -> bool:
        """Raises `StoreError` if the database does not answer."""
        return bool(self._runtime.read(lambda session: session.load(())))

    def create_worker(self, loop: asyncio.AbstractEventLoop | None) -> Worker:
        return self.engine._create_worker(loop)

    @property
    def has_failing_worker(self) -> bool:
        return self._runtime.worker is not None and self._runtime.worker.is_failing

    def chart(self, id: str) -> Machine:
        """Raises `UsageError` if the engine cannot start that chart."""
        return self._runtime.catalog.named(id)

    def machine(self, definition: str) -> Machine:
        return self._runtime.read(lambda session: self._runtime.catalog.get(session, definition).machine)

    def obstacles(self, instance: Instance) -> views.Obstacles | None:
        """Why this engine cannot run an instance's definition, if it cannot."""
        return self._runtime.read(views.obstacles, self._runtime.catalog, instance)

    def instances(
        self, after: str | None, limit: int, order_by: str | None = None, **filters: Unpack[Filters]
    ) -> Scan[Instance]:
        return Scan(self._runtime, listing.select(Selection(self._runtime, order_by, **filters), after, limit))

    def warning_about(self, filters: Filters) -> str | None:
        """What to tell whoever filters by a state that no version of the chart has."""
        state, chart = filters.get("state"), chart_id(filters.get("chart"))
        return None if state is None else self._runtime.read(unknown_state, self._runtime.catalog, chart, state)

    def entered(self, id: str) -> dict[str, int]:
        """By path, since when each state has been active that may be older than the instance's `entered_at`."""

        def query(session: Session) -> dict[str, int]:
            row = row_of(session, id)
            configuration = views.configuration_of(session, self._runtime.catalog, row.definition, row.frame)
            return entries.state_times(session, row, configuration)

        return self._runtime.read(query)

    def history(self, id: str, after: int, limit: int) -> Scan[JournalEntry]:
        return Scan(self._runtime, journal.history(id, after, limit))

    def dead_letters(self, instance_id: str | None, after: str | None, limit: int) -> Scan[DeadLetter]:
        return Scan(self._runtime, dead_letters.select(instance_id, after, limit))

    def schedules(self, after: str | None, limit: int) -> Scan[Schedule]:
        return Scan(self._runtime, schedules.select(after, limit))

    def outlines(
        self, after: str | None, limit: int, order_by: str | None = None, **filters: Unpack[Filters]
    ) -> list[Instance]:
        """As `Engine.list`, but with no contexts."""
        return listing.outlines(Selection(self._runtime, order_by, **filters), after, limit)

    def browse(
        self, after: str | None, limit: int, order_by: str | None, is_thorough: bool, **filters: Unpack[Filters]
    ) -> Listing:
        """A page with a total. Unless it `is_thorough`, the search and the count stop early, and it says so."""
        selection = Selection(self._runtime, order_by, **filters)
        return self._runtime.read(overviews.browse, selection, after, limit, is_thorough)

    def places(self) -> list[Place]:
        """Each definition, status and state that instances have been in."""
        return self._runtime.read(lambda session: session.places())

    def count_by_place(self, chart: str | None = None) -> list[PlaceCount]:
        return self._runtime.read(counts.by_place, chart)

    def count_by_state(
        self, by_place: list[PlaceCount], incidents: Mapping[int, Tally], version: str | None
    ) -> dict[tuple[str, str], StateCount]:
        """By path and status. `by_place` is that of one chart, or of its `version`."""
        return self._runtime.read(overviews.by_state, self._runtime, by_place, incidents, version)

    def incidents_by_place(self) -> dict[int, Tally]:
        return self._runtime.read(counts.incidents_by_place)

    def definition_dates(self, chart: str) -> dict[str, int]:
        """By hash, when each of a chart's definitions was first stored."""
        return self._runtime.read(counts.definition_dates, chart)

    def queues(self) -> list[Queue]:
        return self._runtime.read(overviews.queues, self._runtime)

    def count_troubles(self) -> tuple[Tally, Tally]:
        """The incidents, and the dead letters."""
        return self._runtime.read(counts.troubles)

    def latest_incidents(self, limit: int) -> list[Instance]:
        return self._outlines_of(lambda session: counts.latest_incidents(session, limit))

    def latest_dead_letters(self, limit: int) -> list[DeadLetter]:
        return [views.dead_letter_of(*each) for each in self._runtime.read(letters.latest, limit)]

    def some_children(self, parent: str, limit: int) -> list[Instance]:
        return self._outlines_of(lambda session: counts.some_children(session, parent, limit))

    def _outlines_of(self, find: Callable[[Session], Iterable[Row]]) -> list[Instance]:
        catalog = self._runtime.catalog
        return self._runtime.read(lambda session: [views.outline(session, catalog, row) for row in find(session)])

    def dead_letter(self, id: str) -> tuple[DeadLetter, str | None] | None:
        """A dead letter, and the instance that holds it, if one does."""
        key = identifier(id, "a dead letter's id")
        found = self._runtime.read(letters.find, key)
        return None if found is None else (views.dead_letter_of(*found), found.instance or None)

    def first_version(self, id: str) -> int:
        """It is 1, unless the journal has been trimmed."""
        return self._runtime.read(journal.first_version, id)

    def step(self, id: str, version: int) -> tuple[Moment | None, Moment]:
        """An instance before a version, and at it."""
        catalog = self._runtime.catalog
        first = min(max(version - 1, self.first_version(id)), version)
        moments = self._runtime.read(lambda session: deque(journal.replay(session, catalog, id, first, version), 2))
        return moments[0] if len(moments) > 1 else None, moments[-1]

    def follow(self, id: str, after: str, kinds: Iterable[str] | None) -> Follower:
        return Follower(self._runtime, id, after, kinds)

    def timeline(self, instance: Instance, window: Window) -> Timeline:
        return self._runtime.read(timeline.read, self._runtime.catalog, instance, window)

    def waiting_events(self, id: str, limit: int) -> list[WaitingEvent]:
        return self._runtime.read(timeline.waiting_events, id, limit)

    def version_at(self, instance: Instance, time: int) -> int:
        """The last version at or before a time, or 0."""
        return self._runtime.read(journal.version_at, instance.id, time, instance.version)

    def count_children(self, parent: str) -> ChildCounts:
        return self._runtime.read(counts.children, parent)

    def preview_rollback(self, id: str, to: int) -> tuple[Snapshot, list[str]]:
        """The snapshot afterwards, and the actors that would have to start again. Raises what a rollback would."""
        return self._runtime.read(previews.rolled_back, self._runtime, id, to)

    def dead_letter_message(self, id: str) -> Message | None:
        """With all its options, unless it is malformed."""
        return self._runtime.read(dead_letters.message_of, id)

    def act_on(
        self, found: Sequence[Instance], action: BulkAction, filters: Filters, who: Attribution, counted_at: int
    ) -> Report:
        """Change those of the instances that matched the filters at a time, and have not changed since."""
        return bulk.act_on(Selection(self._runtime, **filters), found, action, who, counted_at)

    def count_done(self, action: str, action_id: str) -> int:
        """How many instances or dead letters a call of this name has changed under this `action_id`."""
        return self._runtime.read(audit.count, stored_id(action, identifier(action_id, "action_id")))

    def add_logout(self, id: str, until: int, now: int) -> None:
        self._runtime.read(audit.add_logout, id, until, now)

    def has_logout(self, id: str) -> bool:
        return self._runtime.read(audit.has_logout, id)

    def enqueue_unless_locked(self, messages: Iterable[Message]) -> list[Receipt]:
        """The messages for a locked instance fail at once, with a `LockedError`."""
        return self._runtime.send_many(messages, queued=True, waits_for_locks=False)

    def add_dead_letters(self, undeliverable: list[Undeliverable]) -> None:
        dead_letters.add(self._runtime, undeliverable)

    def set_decoder(self, decode: Callable[[str], Message], queue: str = "") -> None:
        """Say how a malformed dead letter is read again: one from `queue`, or from a queue that has no decoder."""
        self._runtime.decoders.update({"": decode, queue: decode})
