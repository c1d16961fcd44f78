"""The things that can be asked of an instance in a commit.

A request may be applied several times, each time to a fresh copy of the instance, until a commit holds. If it raises a
`PerdureError`, it does so before it has changed anything of its own.
"""

import logging
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from math import floor
from typing import Any

from perdure.chart.data import Event
from perdure.chart.rank import Rank
from perdure.chart.records import ADDRESS, without_address
from perdure.core import refusals
from perdure.core.machine import Machine
from perdure.durable.agenda import Arrival, Parent, Verb
from perdure.durable.attempts import AttemptOutcome
from perdure.engine.instance import correlation, family, leases, ordering, transitions, window
from perdure.engine.instance.audit import NO_VERSIONS, Act
from perdure.engine.instance.journal import Detail, Moment
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.rows import add_key
from perdure.engine.records import Key, Outcome, Receipt
from perdure.engine.store.errors import DatabaseError, LockedError
from perdure.engine.store.rows import Precondition
from perdure.errors import ConflictError, PerdureError, Refusal, UsageError

MAX_BATCH = 1000
# A request that has lost this many races, most of them under a lock, has met another transaction's lock.
_CONFLICTS_THAT_MEAN_A_LOCK = 5


class ObsoleteError(PerdureError):
    """The request's precondition no longer holds, so it was not applied."""


class KeyMovedError(ConflictError):
    """The instance that a key was looked up to be no longer has it."""


@dataclass(slots=True)
class NewInstance:
    """How to start an instance that is missing. `parent` is the link of a child."""

    machine: Machine
    input: Any
    execution: str
    parent: Parent | None = None
    # An event that may start its instance need not carry valid input when the instance exists.
    is_checked: bool = True
    # What a child inherits.
    rank: Rank | None = None
    # For a fork: the moment that it begins at, and what makes that its first version.
    fork: tuple[Moment, Callable[[LoadedInstance], None]] | None = None


class Request:
    """The class attributes are defaults. One with no `deadline` is a worker's, and waits out any outage."""

    instance = ""
    key: Key | None = None
    event_id: str | None = None
    creation: NewInstance | None = None
    trace: str | None = None
    # Whether `result` is to become the `Instance` as the commit left it.
    wants_instance = False
    # A worker's report or renewal. It calls no user's function, so it is applied even when a commit is out of time.
    is_bookkeeping = False
    # Whether it brings about a transition.
    may_decide = True
    # Whether it has stored an event from outside for a worker to apply.
    has_queued = False
    waits_for_locks = True
    # Whether it may be tried on the instance as this process remembers it. It is for those that nearly always write.
    may_assume = False
    # The request before it for the same instance in the same call, which it must not overtake.
    follows: "Request | None" = None
    precondition: Precondition | None = None
    # The sender's context variables, for the guards that its event runs.
    context: Context | None = None
    deadline: float | None = None
    # How its commits have gone so far: races lost, the seconds that the last took, and failures of its own.
    conflicts = 0
    # How often it has waited a commit for an earlier request that might free a key.
    waits_for_key = 0
    took = 0.0
    failures = 0
    not_before = 0.0
    batch_limit = MAX_BATCH
    on_done: Callable[["Request"], None] | None = None
    is_done = False
    result: Any = None
    error: BaseException | None = None

    @staticmethod
    def settled(error: BaseException | None) -> "Request":
        """One that needs no commit."""
        request = Request()
        request.is_done, request.error = True, error
        return request

    @property
    def is_workers(self) -> bool:
        return self.deadline is None

    @property
    def has_found_lock(self) -> bool:
        return self.conflicts >= _CONFLICTS_THAT_MEAN_A_LOCK

    def gives_up_on_lock(self, now: float) -> bool:
        is_out_of_time = self.deadline is not None and self.deadline <= now
        return self.has_found_lock and (is_out_of_time or not self.waits_for_locks)

    def apply(self, instance: LoadedInstance) -> Any:
        return None

    def outcome(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


class Refused:
    """What the database did not take of one call's requests. Its later requests must not overtake those."""

    def __init__(self) -> None:
        # By instance and by key. An outage is under `None`, and stops every request.
        self.errors: dict[str | Key | None, DatabaseError] = {}

    def note(self, requests: list[Request]) -> None:
        for each in requests:
            if isinstance(each.error, LockedError):
                self.errors.update((name, each.error) for name in (each.instance, each.key) if name)
            elif isinstance(each.error, DatabaseError):
                self.errors[None] = each.error

    def stop_overtakers(self, requests: list[Request]) -> list[Request]:
        """Fail those that would overtake, and return the others."""
        if not self.errors:
            return requests
        for each in requests:
            if error := self.errors.get(None) or self.errors.get(each.key) or self.errors.get(each.instance):
                each.error, each.is_done = error, True
        return [each for each in requests if not each.is_done]


class Start(Request):
    def __init__(self, id: str, creation: NewInstance) -> None:
        self.instance = id
        self.creation = creation
        self.wants_instance = creation.parent is None

    def apply(self, instance: LoadedInstance) -> Any:
        assert self.creation
        if self.creation.parent is not None and instance.row.execution != self.creation.execution:
            raise UsageError(f"the child cannot start, because another instance has its id {self.instance!r}")
        if instance.snapshot.ledger.released is not None:
            transitions.catch_up(instance, drain=False)


class SendEvent(Request):
    """An event from outside or from another instance. A `queued` one is left to a worker.

    A `strict` one is applied or deferred at once, or else raises and leaves nothing of itself. So that it need not
    wait, it first applies the events that are stored, even in a process that is no worker.
    """

    may_assume = True
    queued = False
    strict = False
    # A chart's own message is checked against a model when it is applied, so that a misfit is a dead letter.
    is_internal = False
    source = ""
    sequence_id: int | None = None
    timestamp: float | None = None
    expected_version: int | None = None
    # How long it is held for its key, if no instance has that.
    hold: int | None = None
    # Whether the engine has made its `event_id` up.
    is_anonymous = False
    # Who sent it and why, if an operator did.
    act: Act | None = None

    def __init__(self, id: str, event: Event, event_id: str | None) -> None:
        self.instance = id
        self.event = event
        self.event_id = event_id

    def apply(self, instance: LoadedInstance) -> Receipt:
        verdict = "next"
        # An event that is itself to be sorted may still get in among those whose time is up.
        if instance.agenda.windows and not self._wait(instance):
            window.release_due(instance)
        if (instance.id, self.event_id) in instance.seen:
            verdict = "duplicate"
        elif self.key is not None or self.sequence_id is not None or self.timestamp is not None:
            verdict = self._judge(instance)
        if verdict == "duplicate":
            return Receipt("duplicate", instance.snapshot, instance.version)
        if verdict == "stale":
            if self.strict:
                message = f"{self.event['type']!r} is stale: a later event has been accepted"
                raise refusals.refusal("stale", self.event["type"], instance.snapshot.state, message)
            instance.log(logging.WARNING, "Event %r for instance %r is stale", self.event["type"], instance.id)
            return Receipt("stale", instance.snapshot, instance.version)
        is_checked = instance.definition.decides and not self.is_internal
        event = _for_receiver(self.event, instance) if ADDRESS in self.event else self.event
        event = instance.accept(event) if is_checked else event
        drain = self.strict or (instance.has_worker and instance.definition.works)
        can_apply = not self.queued and verdict == "next" and transitions.catch_up(instance, drain) and is_checked
        if self.key is not None:
            self._expect_key(instance, self.key)  # What was due may have ended the instance.
        if self.strict:
            refusals.refuse_ending(instance.machine, event["type"], instance.snapshot.state)
            if not (can_apply and instance.definition.judges):
                raise self._obstacle(instance, verdict == "early")
        if self.expected_version is not None:
            self._expect_version(instance, can_apply)
        outcome: Outcome = "waiting"
        reason: Refusal | None = None
        if can_apply:
            step = instance.step(event)
            if self.strict and step.outcome == "ignored":
                raise refusals.reason_for(instance.machine, step)
            instance.trace = self.trace
            reason = instance.record(step, event, Detail(self.event_id))
            if step.outcome == "late":
                outcome, reason = "ignored", refusals.reason_for(instance.machine, step)
            else:
                outcome = step.outcome
        else:
            self._store(instance, event, is_checked and instance.definition.is_current, verdict == "early")
        receipt = Receipt(outcome, instance.snapshot, instance.version, None, reason)
        if self.act is not None:
            versions = range(instance.version, instance.version + 1) if can_apply else NO_VERSIONS
            instance.audit(self.act, versions, event=event["type"], outcome=outcome)
        if self.event_id is not None:
            instance.note_seen(self.event_id)
            if self.key is not None:
                add_key(instance, correlation.digest_of(self.key, self.event_id))
        if self.timestamp is not None and verdict == "next":
            instance.agenda.timestamps[self.source] = floor(self.timestamp)
        is_next = self.sequence_id is not None and verdict == "next"
        has_more = is_next and ordering.move_on(instance, self.source, (self.sequence_id or 0) + 1)
        if can_apply and (has_more or instance.snapshot.ledger.released is not None):
            transitions.catch_up(instance, drain=True)
        return receipt

    def _judge(self, instance: LoadedInstance) -> str:
        """Where it stands in its source's order."""
        if self.key is not None:
            self._expect_key(instance, self.key)
        if self.sequence_id is not None:
            return ordering.judge(instance, self.source, self.sequence_id)
        if self.timestamp is not None:
            return window.judge(instance, self.source, self.timestamp, self._wait(instance))
        return "next"

    def _wait(self, instance: LoadedInstance) -> int:
        """How long it is to wait for events with earlier timestamps."""
        is_for_now = self.strict or (self.expected_version is not None and not self.queued)
        if self.timestamp is None or is_for_now or instance.snapshot.status != "active":
            return 0
        return instance.settings.reorder_window

    def _expect_key(self, instance: LoadedInstance, key: Key) -> None:
        if correlation.digest_of(key) not in correlation.keys_of(instance.snapshot):
            raise KeyMovedError(f"the key {key} keeps changing hands")

    def _obstacle(self, instance: LoadedInstance, is_early: bool) -> PerdureError:
        """What a strict send raises where a plain one would be stored."""
        type, snapshot, agenda = self.event["type"], instance.snapshot, instance.agenda
        if snapshot.status != "active":
            return refusals.finished(type, snapshot.state, snapshot.status)
        if not instance.definition.judges:
            return ConflictError(
                f"this process cannot judge {type!r}: it lacks the guards or models of the version of chart "
                f"{instance.row.chart!r} that instance {instance.id!r} runs on; use a process that has that version"
            )
        if agenda.is_blocked:
            cause = "the instance is paused" if agenda.is_paused else "the instance has an incident"
        elif is_early and self.sequence_id is not None:
            cause = "an earlier number of its sequence has not come"
        else:
            cause = "earlier events are waiting"
        return refusals.refusal("waiting", type, snapshot.state, f"{type!r} cannot be taken now: {cause}")

    def _expect_version(self, instance: LoadedInstance, can_apply: bool) -> None:
        instance.expect_version(self.expected_version)
        if not (can_apply or self.queued):
            raise ConflictError(
                f"instance {instance.id!r} cannot take the event now, so it would not meet this version"
            )

    def _store(self, instance: LoadedInstance, event: Event, is_checked: bool, is_early: bool) -> None:
        self.has_queued = self.queued and not self.is_internal
        arrival = Arrival(event, instance.now, self.event_id, is_checked=is_checked, trace=self.trace)
        if self.sequence_id is not None or self.timestamp is not None:
            arrival.source = self.source
        if is_early and self.sequence_id is not None:
            ordering.keep_early(instance, self.source, self.sequence_id, arrival)
        elif is_early and self.timestamp is not None:
            window.keep(instance, self.source, self.timestamp, self._wait(instance), arrival)
        else:
            instance.agenda.inbox.append(arrival)


def _for_receiver(event: Event, instance: LoadedInstance) -> Event:
    """An event keeps its message's name for the instance only if the chart could look that up, and not find it."""
    machines, context = (instance.machine, *instance.machine.parts.values()), instance.snapshot.context
    given = event[ADDRESS] if isinstance(event[ADDRESS], dict) else ()
    missing = [name for name in given if name not in event and name not in context]
    is_needed = any(name in each.program.compiled.bare_names for each in machines for name in missing)
    return event if is_needed else without_address(event)


class SendCommand(Request):
    """A command between parent and child."""

    def __init__(self, id: str, verb: Verb, event: Event | None, key: str) -> None:
        self.instance = id
        self.verb: Verb = verb
        self.event = event
        self.event_id: str = key

    def apply(self, instance: LoadedInstance) -> None:
        if (instance.id, self.event_id) not in instance.seen:
            if self.verb in ("stop", "settle"):
                transitions.catch_up(instance, drain=True)  # the parent's earlier messages come first
            instance.trace = self.trace
            family.obey(instance, self.verb, self.event)
            instance.note_seen(self.event_id)


class Finish(Request):
    """The end of an attempt."""

    is_bookkeeping = may_assume = True

    def __init__(
        self, id: str, lease: str, task_id: str, token: int | None, outcome: AttemptOutcome, duration: int = 0
    ) -> None:
        self.instance = id
        self.lease = lease
        self.may_decide = token is not None
        self.report = leases.AttemptReport(lease, task_id, token, outcome, duration)

    def apply(self, instance: LoadedInstance) -> None:
        leases.finish(instance, *self.report)


class Visit(Request):
    """Has a worker's commit do what is due for an instance, under the `lease` on its transitions if it has one."""

    waits_for_locks = False

    def __init__(self, id: str, lease: str | None = None, losses: int = 0) -> None:
        self.instance = id
        self.lease = lease
        self.losses = losses


class Renew(Request):
    """Renews an attempt's lease. The result says whether it still stands."""

    is_bookkeeping = True
    may_decide = False

    def __init__(self, id: str, lease: str) -> None:
        self.instance = id
        self.lease = lease

    def apply(self, instance: LoadedInstance) -> bool:
        found = [task.lease for task in leases.leased_tasks(instance) if task.lease and task.lease.name == self.lease]
        for lease in found:
            leases.renew(instance, lease)  # even if the instance has moved to a definition that this worker lacks
        return bool(found)


class Operation(Request):
    def __init__(self, id: str, operation: Callable[[LoadedInstance], Any], wants_instance: bool = True) -> None:
        self.instance = id
        self.operation = operation
        self.wants_instance = wants_instance

    def apply(self, instance: LoadedInstance) -> Any:
        return self.operation(instance)
