"""One commit: load the instances that a batch names, apply its requests in order, and write what changed."""

import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from perdure.core.snapshot import Ledger, Snapshot, copied
from perdure.engine import dispatch, inbox, ordering, transition_leases, views
from perdure.engine.agenda import Agenda
from perdure.engine.catalog import Catalog, Definition
from perdure.engine.dispatch import LIMITED, RECOVERED, Claim, Hands
from perdure.engine.pages import REFERS, Budget, OvertakenError, Pages, ValueCache
from perdure.engine.requests import Birth, Finish, ObsoleteError, Request, Visit
from perdure.engine.run import Run, contained, fault_of
from perdure.engine.settings import Settings
from perdure.engine.snapshots import Stored, is_in_row, not_found
from perdure.engine.store.base import (
    PAGE_BYTES,
    Change,
    DatabaseError,
    LockedError,
    Precondition,
    Row,
    Session,
    first_revision,
    size_of,
)
from perdure.errors import PerdureError, StoreError, TransitionError
from perdure.processes import exit_if_forked

MAX_POLLED = 500
_MIN_POLLED = 32
_SET_ASIDE = 60_000
_MAX_RECENT = 300
_MAX_RECENT_SIZE = 16_000
HASH_LENGTH = 32


@dataclass(slots=True)
class Recent:
    """What this process's last commits used, parsed. A row's parts are used only if the row is still the same."""

    rows: OrderedDict[str, tuple[Row, Stored, Agenda]] = field(default_factory=OrderedDict)
    values: ValueCache = field(default_factory=ValueCache)


@dataclass(slots=True)
class Poll:
    """Where a worker's survey saw work: definitions with something due, and lanes with effects that wait."""

    definitions: list[str]
    lanes: list[str]
    # The definitions that this process has not polled before. Their due transitions are leased before they are taken.
    untried: Collection[str] = ()
    # The instances that this process is dealing with in other commits.
    excluded: Collection[str] = ()
    progress: int = 0


@dataclass(slots=True)
class Commit:
    session: Session
    catalog: Catalog
    settings: Settings
    hands: Hands | None = None
    poll: Poll | None = None
    recent: Recent = field(default_factory=Recent)
    # The process that may write this commit. A guard could fork another.
    pid: int | None = None
    now: int = 0
    polled: Collection[str] = ()
    runs: dict[str, Run] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    # The instances that another writer came first on. Their requests have to be applied again.
    lost: set[str] = field(default_factory=set)
    # The requests for which this commit had no time or room left.
    postponed: set[Request] = field(default_factory=set)
    # The requests that are to take the transitions which this commit leased.
    visits: list[Request] = field(default_factory=list)
    unreadable: dict[str, Exception] = field(default_factory=dict)
    is_writing: bool = False
    _budget: Budget = field(default_factory=Budget)
    _seen: set[tuple[str, str]] = field(default_factory=set)
    _unmet: Collection[Precondition] = ()
    _has_recovered: bool = False
    _own: set[str] | None = None
    # The instance whose requests are being applied, and since when. The watchdog reads them under the lock.
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _current: str | None = None
    _current_since: float = 0.0
    _is_narrowed: bool = False

    def perform(self, requests: Sequence[Request], lock: Collection[str] = (), own: set[str] | None = None) -> None:
        """Set each request's result or error, which holds unless it is `postponed` or its instance is `lost`.

        With `own`, no other instance takes a transition.
        """
        session, self._own = self.session, own
        by_instance: dict[str, list[Request]] = {}
        keys, preconditions = set(), set()
        for request in requests:
            request.error = None
            by_instance.setdefault(request.instance, []).append(request)
            if request.event_id is not None:
                keys.add((request.instance, request.event_id))
            if request.precondition is not None:
                preconditions.add(request.precondition)
        if lock:
            session.lock(lock)
        rows = self.polled = self._poll(self.poll) if self.poll else {}
        asked = [id for id in by_instance if id not in rows] if rows else by_instance
        now, loaded, left_out = session.load(asked)
        self.now = self.settings.clock.now() if self.settings.clock else now
        if self.hands:
            self.hands.slots = self.hands.count_slots()  # as late as possible, since jobs end while we read
        # These are read after the rows, so that the check of a row's revision covers them.
        if keys:
            self._seen = session.seen(keys)
        if preconditions:
            self._unmet = session.unmet(preconditions)
        for id in left_out:
            self.postponed.update(by_instance[id])
        if left_out:
            asked = [id for id in asked if by_instance[id][0] not in self.postponed]
        # Polled instances have waited longest, so they come first for the slots. Neither group uses the other's budget.
        if rows:
            self._handle_group(rows, rows, by_instance)
        self._handle_group(asked, {row.id: row for row in loaded}, by_instance)
        with self._lock:
            kept, self._current = self._current, None
        if self._is_narrowed:
            requests = by_instance.get(kept or "", ())
            self._forget({id for id in (*self.runs, *self.changes) if id != kept})
            if self.claims:  # the worker has given their slots to other commits
                self._lose({claim.instance for claim in self.claims})
        self._write(requests)

    def narrow_if_stalled(self, since: float) -> str | None:
        """If one instance has held the commit up since then, leave all others out of it, and return that instance."""
        with self._lock:
            if self._current is None or self._current_since > since:
                return None
            self._is_narrowed = True
            if self.hands:
                self.hands.slots = 0
            return self._current

    def _poll(self, poll: Poll) -> dict[str, Row]:
        assert self.hands
        session, hands, limits = self.session, self.hands, self.settings.limits
        hands.slots = hands.count_slots()
        size, extra = PAGE_BYTES // max(len(poll.lanes) + len(poll.definitions), 1), len(poll.excluded)
        waiting: list[Row] = []
        for lane in poll.lanes if hands.slots else ():
            name = lane[HASH_LENGTH:].lstrip(RECOVERED).removeprefix(LIMITED)
            if name in limits and name not in hands.permits:
                hands.permits[name] = limits[name] - session.permits(name)
            room = min(hands.slots, hands.permits.get(name, hands.slots), MAX_POLLED)
            if lane[HASH_LENGTH:].startswith(RECOVERED):
                room = min(room, int(hands.takes_recovered))
            if room > 0:
                waiting += session.ready(lane, room + extra, size)
        rows = sorted(waiting, key=lambda row: row.ready_at or 0)
        if poll.definitions:
            now = self.settings.now(session)
            # No more than there are slots left for, or their effects would each cost one more write to be claimed.
            share = max(min(hands.slots - len(waiting), MAX_POLLED) // len(poll.definitions), _MIN_POLLED)
            due = [row for each in poll.definitions for row in session.due(each, now, share + extra, size)]
            rows += sorted(due, key=lambda row: row.wake_at or 0)
        return {row.id: row for row in rows if row.id not in poll.excluded}

    def _handle_group(self, ids: Collection[str], rows: dict[str, Row], requests: dict[str, list[Request]]) -> None:
        budget = self._budget = Budget(time.monotonic() + self.settings.time_slice)
        for id in ids:
            with self._lock:
                if self._is_narrowed:
                    return
                self._current, self._current_since = id, (now := time.monotonic())
            asked, is_late = requests.get(id, ()), now > budget.ends_at and budget.is_used
            is_late = is_late or (self._own is not None and id not in self._own)
            if budget.bytes_left <= 0 or (is_late and not any(each.is_bookkeeping for each in asked)):
                self.postponed.update(asked)
            else:
                self._handle(id, rows.get(id), asked, is_late)
                budget.is_used = True

    def _handle(self, id: str, row: Row | None, requests: Sequence[Request], is_late: bool) -> None:
        """When the commit `is_late`, only the worker's bookkeeping is done, which calls no user's function."""
        try:
            run = self._applied(id, row, requests, is_late)
            if run is not None:
                self._conclude(run, requests, is_late)
        except OvertakenError:
            self.lost.add(id)
        except DatabaseError:
            raise
        except Exception as error:
            self._set_aside(id, row, requests, error)

    def _applied(self, id: str, row: Row | None, requests: Sequence[Request], is_late: bool) -> Run | None:
        run = None
        if row is not None:
            definition, known = self.catalog.get(self.session, row.definition), self.recent.rows.pop(id, None)
            parsed = known[1:] if known and known[0] == row else ()
            run = Run(self._pages(row), definition, self.settings, self.now, *parsed)
        for request in requests:
            if is_late and not request.is_bookkeeping:
                self.postponed.add(request)
                continue
            if request.context is None:
                run = self._apply(request, run)
            else:
                run = request.context.copy().run(self._apply, request, run)
            if request is not requests[-1] and not request.is_bookkeeping:
                is_late = self._budget.is_spent()
        return run

    def _apply(self, request: Request, run: Run | None) -> Run | None:
        """Returns the instance, which the request may have started."""
        id = request.instance
        if request.follows is not None and isinstance(request.follows.error, LockedError):
            request.error = request.follows.error
            return run
        try:
            if request.precondition in self._unmet:
                raise ObsoleteError("another worker has taken this work over")
            if run is None and request.birth is None:
                raise not_found(id)
            subject = run or self._born(id, request.birth, request.trace)
            is_working = self.hands is not None and subject.definition.works
            subject.sender = request.context
            if request.event_id is None:
                request.result = request.apply(subject, False, is_working)
            else:
                key, count = (id, request.event_id), len(subject.added)
                request.result = request.apply(subject, key in self._seen, is_working)
                if ("seen", key) in subject.added[count:]:
                    self._seen.add(key)
            if run is None:
                subject.precondition = request.precondition
            return subject
        except DatabaseError:
            raise
        except PerdureError as error:
            request.error = error
            if run is not None and isinstance(error, TransitionError):
                message = "An event for instance %r failed in state %r: %r"
                run.log(logging.WARNING, message, id, run.snapshot.state, str(error), fault=fault_of(error))
            return run

    def _pages(self, row: Row) -> Pages:
        return Pages(self.session, row, self._budget, self.recent.values)

    def _born(self, id: str, birth: Birth | None, trace: str | None) -> Run:
        assert birth
        machine, now = birth.machine, self.now
        input = birth.input if birth.is_checked else machine.accept_input(birth.input)
        step = contained(machine.begin, input, now, self.settings.deps)
        self.catalog.store(self.session, machine)
        start = (id, machine.id, birth.execution, birth.parent, now, machine.hash, "active", "", 0, now, 0, now)
        row = Row(*start, "", "", first_revision(), None, None, None, None, None, None)
        blank = Stored(Snapshot(step.configuration, {}, Ledger()), 0, 0)
        run = Run(self._pages(row), Definition(machine), self.settings, now, blank)
        run.trace = trace
        if birth.link:
            run.agenda.notes["parent"] = birth.link
        run.record(step, {"type": "xstate.init", "input": input}, {"definition": machine.hash})
        return run

    def _conclude(self, run: Run, requests: Sequence[Request], is_late: bool) -> None:
        agenda, claims, due = run.agenda, None, inbox.next_due(run)
        run.sender = lease = None
        if self.hands is not None and run.definition.works:
            if due is not None and due[0] <= self.now and not is_late:
                lease = self._catch_up(run, requests, self.hands)
                due = inbox.next_due(run)
            if agenda.notes and "sequences" in agenda.notes and run.snapshot.status == "active":
                ordering.report_gaps(run)
            if agenda.line.front or agenda.actors:
                claims = dispatch.dispatch(run, self.hands)
        if agenda.notes and "sequences" in agenda.notes and run.snapshot.status != "active":
            ordering.end_gaps(run)
            due = inbox.next_due(run)
        wake_at, leased_until = due[0] if due else None, None
        if agenda.notes and (held := transition_leases.lease_of(run)):
            if wake_at is None or wake_at > self.now:
                transition_leases.release(run)
            elif held.until > self.now:
                wake_at = leased_until = held.until
        change = dispatch.conclude(run, wake_at, leased_until, bool(claims))
        self.runs[run.id] = run
        if change is not None:
            self.changes[run.id] = change
            self._budget.bytes_left -= size_of(change.row)
            if claims:
                self.claims += claims
            if lease:
                self.visits.append(Visit(run.id, lease))

    def _catch_up(self, run: Run, requests: Sequence[Request], hands: Hands) -> str | None:
        """Take the transitions that are due. If they are only leased for now, return that lease."""
        lease = transition_leases.lease_of(run) if run.agenda.notes else None
        if lease is None:
            if self.poll and run.hash in self.poll.untried and run.id in self.polled:
                return transition_leases.take(run, hands)
            inbox.catch_up(run, drain=True)
        elif any(isinstance(each, Visit) and each.lease == lease.name for each in requests):
            return transition_leases.go_on(run, lease, hands)
        elif lease.until <= self.now and not self._has_recovered:
            self._has_recovered = True
            return transition_leases.recover(run, lease, hands)
        return None

    def _set_aside(self, id: str, row: Row | None, requests: Sequence[Request], error: Exception) -> None:
        """A row that cannot be read must neither fail its batch nor keep a worker spinning."""
        self.unreadable[id] = error
        fault = error if isinstance(error, PerdureError) else StoreError(f"instance {id!r} is unreadable: {error!r}")
        for request in requests:
            request.error = fault
        if row is not None and not requests:
            later = row._replace(revision=row.revision + 1, wake_at=self.now + _SET_ASIDE, lane=None, ready_at=None)
            self.changes[id] = Change(later, is_light=True)

    def _write(self, requests: Sequence[Request]) -> None:
        if self.pid is not None:
            exit_if_forked(self.pid)
        if self.settings.limits and self.hands:
            self._free_permits_of_locked(requests)
            self._reserve_permits()
        if self.changes:
            self.is_writing = True
            if lost := self.session.write(list(self.changes.values())):
                self._lose(lost)
        elif self.hands:
            self.session.commit()
        for request in requests:
            is_answered = request.wants_instance and request.error is None and request not in self.postponed
            if is_answered and (run := self.runs.get(request.instance)):
                row = self.changes[run.id].row if run.id in self.changes else run.row
                created = request.birth is not None and request.birth.execution == row.execution
                request.result = views.instance_of(row, run.machine, copied(run.snapshot), created)
        recent = self.recent.rows
        for id, change in self.changes.items():
            row = change.row
            is_whole = is_in_row(row) and not (row.agenda and row.agenda[0] == REFERS)
            if is_whole and size_of(row) < _MAX_RECENT_SIZE and (run := self.runs.get(id)):
                recent[id] = (row, Stored(run.snapshot, len(row.context), len(row.frame)), run.agenda)
        for _ in range(len(recent) - _MAX_RECENT):
            recent.popitem(last=False)

    def _free_permits_of_locked(self, requests: Sequence[Request]) -> None:
        """An attempt that has ended must not count against its limit for as long as its instance is locked."""
        for request in requests:
            if isinstance(request, Finish) and request.has_found_lock:
                self.session.release_permit(request.instance, request.lease)

    def _reserve_permits(self) -> None:
        """Count again under each limit's lock, which is thus held only for the write, and never waited for."""
        wanted = {
            id: names
            for id, change in self.changes.items()
            if (names := Counter(values[2] for table, values in change.added if table == "permits"))
        }
        free = Counter[str]()
        for name in sorted({name for names in wanted.values() for name in names}):
            if self.session.try_lock_name(name):
                free[name] = max(self.settings.limits[name] - self.session.permits(name), 0)
        refused = set()
        for id, names in wanted.items():
            if names <= free:
                free -= names
            else:
                refused.add(id)
        if refused:
            self._lose(refused)

    def _lose(self, ids: set[str]) -> None:
        self.lost |= ids
        self._forget(ids)

    def _forget(self, ids: set[str]) -> None:
        self.claims = [claim for claim in self.claims if claim.instance not in ids]
        self.visits = [visit for visit in self.visits if visit.instance not in ids]
        self.runs = {id: run for id, run in self.runs.items() if id not in ids}
        self.changes = {id: change for id, change in self.changes.items() if id not in ids}
