"""One commit: load the instances that a batch names, apply its requests in order, and write what changed."""

import logging
import math
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from perdure.core.snapshot import copied
from perdure.engine.commit import held, reading, starting
from perdure.engine.commit.due import take_due
from perdure.engine.commit.reading import Reading
from perdure.engine.commit.recent import Known, Recent, is_worth_keeping
from perdure.engine.commit.requests import Finish, ObsoleteError, Request, Visit
from perdure.engine.instance import leases, ordering, transitions, views, window
from perdure.engine.instance.agenda import StoredAgenda
from perdure.engine.instance.catalog import Catalog, Definition
from perdure.engine.instance.faults import fault_of
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.pages import Budget, OvertakenError, Pages
from perdure.engine.instance.rows import at_rest, change_of
from perdure.engine.instance.snapshots import Stored, not_found
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.records import Instance
from perdure.engine.scheduling import choosing, claiming, planning
from perdure.engine.scheduling.permits import Permit
from perdure.engine.scheduling.records import Capacity, Claim, Poll
from perdure.engine.settings import Settings
from perdure.engine.store import flows, keys
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError, LockedError
from perdure.engine.store.rows import Change, Precondition, Row, revision_step, size_of
from perdure.errors import KeyTakenError, PerdureError, StoreError, TransitionError
from perdure.processes import exit_if_forked

# In milliseconds: how long a worker leaves an instance alone that it cannot read.
_SET_ASIDE = 60_000
_MAX_WAITS_FOR_KEY = 5


def _apply_held_events(instance: LoadedInstance, requests: Sequence[Request]) -> None:
    """A caller's own event then need not wait behind them. A worker applies them as it does any that are queued."""
    if not all(each.is_workers for each in requests):
        transitions.catch_up(instance, drain=True)


@dataclass(slots=True)
class Commit:
    session: Session
    catalog: Catalog
    settings: Settings
    capacity: Capacity | None = None
    poll: Poll | None = None
    recent: Recent = field(default_factory=Recent)
    # The process that may write this commit. A guard could fork another.
    pid: int | None = None
    now: int = 0
    polled: Collection[str] = ()
    # The instances that are needed after the write. Holding on to all would cost a tenth more, in garbage collection.
    instances: dict[str, LoadedInstance] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    # The instances that another writer came first on. Their requests have to be applied again.
    lost: set[str] = field(default_factory=set)
    # The requests for which this commit had no time or room left.
    postponed: set[Request] = field(default_factory=set)
    # The requests that are to take the transitions which this commit leased.
    visits: list[Visit] = field(default_factory=list)
    unreadable: dict[str, Exception] = field(default_factory=dict)
    is_writing: bool = False
    _reading: Reading = field(init=False)
    _budget: Budget = field(init=False)
    _step: int = field(init=False)
    # What the process is to remember once the commit has succeeded.
    _known: dict[str, Known] = field(default_factory=dict)
    _seen: set[tuple[str, str]] = field(default_factory=set)
    _unmet: Collection[Precondition] = ()
    _requests: Sequence[Request] = ()
    # By instance, its keys that a race has left with held events. It is read for the first chart that has keys.
    _awaited: dict[str, dict[str, int]] | None = None
    # The instances that callers are to be given, and their actors.
    _wanted: set[str] = field(default_factory=set)
    _actors: dict[str, list[StoredTask]] = field(default_factory=dict)
    _own: set[str] | None = None
    # That of a polled instance which has more transitions due. Those of a lower priority wait for it.
    _busy_priority: float = -math.inf
    _held_rates: list[tuple[str, int]] = field(default_factory=list)
    # The instance whose requests are being applied, and since when. The watchdog reads them under the lock.
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _current: str | None = None
    _current_since: float = 0.0
    _is_narrowed: bool = False

    def perform(self, requests: Sequence[Request], lock: Collection[str] = (), own: set[str] | None = None) -> None:
        """Set each request's result or error, which holds unless it is `postponed` or its instance is `lost`.

        With `own`, no other instance takes a transition.
        """
        session, self._own, self._requests, self._step = self.session, own, requests, revision_step()
        by_instance: dict[str, list[Request]] = {}
        event_ids, preconditions, must_read = set(), set(), set(lock)
        for request in requests:
            request.error = None
            by_instance.setdefault(request.instance, []).append(request)
            if request.event_id is not None:
                event_ids.add((request.instance, request.event_id))
            if request.precondition is not None:
                preconditions.add(request.precondition)
            if not request.may_assume or request.conflicts:
                must_read.add(request.instance)
            if request.wants_instance:
                self._wanted.add(request.instance)
        if lock:
            session.lock(lock)
        rows: dict[str, Row] = {}
        if self.poll and self.capacity:
            # The transitions that the last poll leased come before any that this one would find.
            is_behind = any(isinstance(each, Visit) and each.lease and not each.losses for each in requests)
            rows = choosing.choose_rows(session, self.poll, self.capacity, self.catalog, self.settings, not is_behind)
        self.polled = rows
        asked = [id for id in by_instance if id not in rows] if rows else by_instance
        self._reading = reading.read(session, self.recent, self.settings, asked, rows, must_read)
        self.now, left_out = self._reading.now, self._reading.left_out
        if self.capacity:
            self.capacity.slots = self.capacity.count_slots()  # as late as possible, since jobs end while we read
        # These are read after the rows, so that the check of a row's revision covers them.
        if event_ids:
            self._seen = session.seen(event_ids)
        if preconditions:
            self._unmet = session.unmet(preconditions)
        for id in left_out:
            self.postponed.update(by_instance[id])
        if left_out:
            asked = [id for id in asked if by_instance[id][0] not in self.postponed]
        if own is None and self.recent.slow:
            self._own = self.recent.whose_turn(asked, rows)
        # Polled instances have waited longest, so they come first for the slots. Neither group uses the other's budget.
        if rows:
            self._handle_group(rows, by_instance)
        self._handle_group(asked, by_instance)
        with self._lock:
            kept, self._current = self._current, None
        if self._is_narrowed:
            requests = by_instance.get(kept or "", ())
            self._forget({id for id in (*self.instances, *self.changes) if id != kept})
            if self.claims:  # the worker has given their slots to other commits
                self._lose({claim.instance for claim in self.claims})
        self._write(requests)

    def narrow_if_stalled(self, since: float) -> str | None:
        """If one instance has held the commit up since then, leave all others out of it, and return that instance."""
        with self._lock:
            if self._current is None or self._current_since > since:
                return None
            self._is_narrowed = True
            if self.capacity:
                self.capacity.slots = 0
            return self._current

    def _handle_group(self, ids: Collection[str], requests: dict[str, list[Request]]) -> None:
        budget = self._budget = Budget(time.monotonic() + self.settings.time_slice)
        slow, rows = self.recent.slow, self._reading.rows
        for id in ids:
            asked = requests.get(id, ())
            if asked and asked[0].is_bookkeeping and self._put_to_rest(id, asked):
                continue
            with self._lock:
                if self._is_narrowed:
                    return
                self._current, self._current_since = id, (now := time.monotonic())
            is_late = (now > budget.ends_at and budget.is_used) or (self._own is not None and id not in self._own)
            if budget.bytes_left <= 0 or (is_late and not any(each.is_bookkeeping for each in asked)):
                self.postponed.update(asked)
            else:
                self._handle(id, rows.get(id), asked, is_late)
                budget.is_used = True
                if time.monotonic() - now > self.settings.time_slice / 2:
                    slow[id] = None
                elif slow and not is_late:
                    slow.pop(id, None)

    def _put_to_rest(self, id: str, requests: Sequence[Request]) -> bool:
        """Record the ends of an instance's last effects without loading or encoding it, if that is all there is."""
        known, reports = self._reading.known.get(id), [each.report for each in requests if isinstance(each, Finish)]
        if known is None or len(reports) < len(requests) or not known.is_quiet(self.now):
            return False
        if not leases.leaves_nothing(known.agenda, reports):
            return False
        change = self.changes[id] = at_rest(known.row, known.due, self._step)
        known.agenda.queue.front.clear()
        if is_worth_keeping(change.row, known.size):
            known.row, self._known[id] = change.row, known
        return True

    def _handle(self, id: str, row: Row | None, requests: Sequence[Request], is_late: bool) -> None:
        """When the commit `is_late`, only the worker's bookkeeping is done, which calls no user's function."""
        try:
            instance = self._applied(id, row, requests, is_late)
            if instance is not None:
                self._conclude(instance, requests, is_late)
        except OvertakenError:
            self.lost.add(id)
        except DatabaseError:
            raise
        except Exception as error:
            self._set_aside(id, row, requests, error)

    def _applied(self, id: str, row: Row | None, requests: Sequence[Request], is_late: bool) -> LoadedInstance | None:
        instance = None
        if row is not None:
            definition = self.catalog.get(self.session, row.definition)
            known = self._reading.known.get(id)
            instance = self._load(row, definition, known.stored, known.agenda) if known else self._load(row, definition)
            instance.seen = self._seen
            if definition.machine.chart.correlation_keys and self._deliver_awaited(instance) and not is_late:
                _apply_held_events(instance, requests)
        for request in requests:
            if is_late and not request.is_bookkeeping:
                self.postponed.add(request)
                continue
            if request.context is None:
                instance = self._apply(request, instance)
            else:
                instance = request.context.copy().run(self._apply, request, instance)
            if request is not requests[-1] and not request.is_bookkeeping:
                is_late = self._budget.is_spent()
        return instance

    def _apply(self, request: Request, instance: LoadedInstance | None) -> LoadedInstance | None:
        """Returns the instance, which the request may have started."""
        id = request.instance
        if request.follows is not None and isinstance(request.follows.error, LockedError):
            request.error = request.follows.error
            return instance
        try:
            if request.precondition in self._unmet:
                raise ObsoleteError("another worker has taken this work over")
            if instance is None and request.creation is None:
                raise not_found(id)
            subject = instance or starting.start(
                request, self.session, self.catalog, self.settings, self.now, self._load
            )
            subject.sender = request.context
            if subject.new_keys and subject.take_held_events():
                _apply_held_events(subject, [request])
            request.result = request.apply(subject)
            if subject.new_keys and subject.take_held_events():
                _apply_held_events(subject, [request])
            if instance is None:
                subject.precondition = request.precondition
            return subject
        except DatabaseError:
            raise
        except PerdureError as error:
            if isinstance(error, KeyTakenError) and self._waits_for_key(request, error.instance_id):
                raise OvertakenError from None
            request.error = error
            if instance is not None and isinstance(error, TransitionError):
                message = "An event for instance %r failed in state %r: %r"
                instance.log(logging.WARNING, message, id, instance.snapshot.state, str(error), fault=fault_of(error))
            return instance

    def _deliver_awaited(self, instance: LoadedInstance) -> bool:
        if self._awaited is None:
            self._awaited = keys.awaited_by(self.session, {*self.polled, *(each.instance for each in self._requests)})
        return instance.id in self._awaited and held.deliver(instance, self._awaited[instance.id])

    def _waits_for_key(self, request: Request, owner: str) -> bool:
        """An earlier request may free the key, but that shows only in the next commit."""
        request.waits_for_key += 1
        earlier = self._requests[: self._requests.index(request)]
        return request.waits_for_key <= _MAX_WAITS_FOR_KEY and any(each.instance == owner for each in earlier)

    def _load(
        self, row: Row, definition: Definition, stored: Stored | None = None, agenda: StoredAgenda | None = None
    ) -> LoadedInstance:
        pages = Pages(self.session, row, self._budget, self.recent.values)
        instance = LoadedInstance(pages, definition, self.settings, self.now, stored, agenda)
        instance.deliver, instance.has_worker = held.deliver, self.capacity is not None
        return instance

    def _conclude(self, instance: LoadedInstance, requests: Sequence[Request], is_late: bool) -> None:
        if instance.agenda.windows:
            window.release_due(instance)
        agenda, claims, lease, due = instance.agenda, [], None, transitions.next_due(instance)
        instance.sender, capacity = None, self.capacity if instance.definition.works else None
        if capacity and due and due.at <= self.now and not is_late:
            allowance = capacity.allowances.get(instance.id) if capacity.allowances else None
            if allowance is None or allowance.priority >= self._busy_priority:
                is_untried = self.poll is not None and instance.hash in self.poll.untried and instance.id in self.polled
                lease = take_due(instance, due, requests, capacity, allowance and allowance.steps, is_untried)
                due = transitions.next_due(instance)
                if allowance and due and due.at <= self.now and (lease or not agenda.transition_lease):
                    self._busy_priority = allowance.priority
        if (agenda.sequences or agenda.windows) and instance.snapshot.status != "active":
            ordering.end_gaps(instance)
            window.release_due(instance)
            due = transitions.next_due(instance)
        elif agenda.sequences and capacity:
            ordering.report_gaps(instance)
        if due is None or due.at > self.now:
            agenda.transition_lease = None
        if capacity and (agenda.actors.loaded or agenda.has_effects or agenda.actors.parked):
            claims = claiming.claim_tasks(instance, capacity)
        if is_wanted := instance.id in self._wanted:
            self._actors[instance.id] = list(agenda.actors.values())  # before any is parked
        if is_wanted or instance.notices or agenda.actors.loaded or self.settings.telemetry:
            self.instances[instance.id] = instance
        if self.capacity and self.capacity.waits and instance.id in self.capacity.waits:
            # Release 0.1.0 may have changed the instance without these rows, so what was read of them counts.
            agenda.waits = (agenda.waits or {}) | self.capacity.waits[instance.id]
        if instance.held_rates:
            self._held_rates += instance.held_rates
        due_at = due.at if due else None
        change = change_of(instance, planning.plan(instance, due_at, claims), self._step)
        if change is not None:
            self.changes[instance.id] = change
            self._budget.bytes_left -= (size := size_of(change.row))
            # The agenda would keep the pages that were written in memory.
            if is_worth_keeping(change.row, size) and not instance.pages.written:
                stored = Stored(instance.snapshot, len(change.row.context), len(change.row.frame))
                self._known[instance.id] = Known(change.row, stored, agenda, due_at, size)
            self.claims += claims
            if lease:
                losses = agenda.transition_lease.losses if agenda.transition_lease else 0
                self.visits.append(Visit(instance.id, lease, losses))

    def _set_aside(self, id: str, row: Row | None, requests: Sequence[Request], error: Exception) -> None:
        """A row that cannot be read must neither fail its batch nor keep a worker spinning."""
        self.unreadable[id] = error
        fault = error if isinstance(error, PerdureError) else StoreError(f"instance {id!r} is unreadable: {error!r}")
        for request in requests:
            request.error = fault
        if row is not None and not requests:
            later = row._replace(revision=row.revision + 1, wake_at=self.now + _SET_ASIDE, lane=None, ready_at=None)
            read = self.capacity.waits.get(id, ()) if self.capacity and self.capacity.waits else ()
            waits = [("waits", (id, flow, "", self.now + _SET_ASIDE)) for flow in read]
            self.changes[id] = Change(later, row.revision, list(waits), is_light=True)

    def _write(self, requests: Sequence[Request]) -> None:
        if self.pid is not None:
            exit_if_forked(self.pid)
        assumed = self._reading.assumed
        if unwritten := assumed and {each.instance for each in requests} & assumed.keys() - self.changes.keys():
            self._lose(self._reading.disproved(self.session, unwritten))
        if self.settings.bounds:
            self._reserve(requests)
        if self.changes:
            self.is_writing = True
            if lost := self.session.write(list(self.changes.values())):
                self.give_up_bookings(lost)
                self._lose(lost)
        elif self.capacity:
            self.session.commit()
        for id, assumption in assumed.items():
            self.recent.trust_in(assumption).learn(id not in self.lost)
        self.recent.keep(self._known)
        for request in requests if self._wanted else ():
            is_answered = request.wants_instance and request.error is None and request not in self.postponed
            if is_answered and (instance := self.instances.get(request.instance)):
                row = self.changes[instance.id].row if instance.id in self.changes else instance.row
                created = request.creation is not None and request.creation.execution == row.execution
                request.result = self._describe(instance, row, created)

    def _reserve(self, requests: Sequence[Request]) -> None:
        for request in requests:
            # An attempt that has ended must not count against its limit for as long as its instance is locked.
            if isinstance(request, Finish) and request.has_found_lock:
                self.session.release_permits(request.instance, request.lease)
        if self._held_rates:
            flows.add_times(self.session, (flows.Booking(name, until, until) for name, until in self._held_rates))
        wanted: dict[str, list[Permit]] = {}
        for claim in self.claims:
            if claim.permit:
                wanted.setdefault(claim.instance, []).append(claim.permit)
        if wanted and self.capacity and self.capacity.permits and (refused := self.capacity.permits.reserve(wanted)):
            self._lose(refused)

    def give_up_bookings(self, ids: Collection[str]) -> None:
        """These instances' claims will not be started, though their starts may have been booked."""
        if self.capacity:
            self.capacity.turns.pace.give_up(claim.permit for claim in self.claims if claim.instance in ids)

    def _describe(self, instance: LoadedInstance, row: Row, created: bool) -> Instance:
        snapshot = copied(instance.snapshot)
        return views.instance_of(row, instance.machine, snapshot, created, lambda _: self._actors.get(instance.id, ()))

    def _lose(self, ids: set[str]) -> None:
        self.lost |= ids
        self._forget(ids)

    def _forget(self, ids: set[str]) -> None:
        self.claims = [claim for claim in self.claims if claim.instance not in ids]
        self.visits = [visit for visit in self.visits if visit.instance not in ids]
        self.instances = {id: instance for id, instance in self.instances.items() if id not in ids}
        for id in ids:
            self.changes.pop(id, None)
            self._known.pop(id, None)
        for id in ids & self._reading.assumed.keys():
            self.unreadable.pop(id, None)
