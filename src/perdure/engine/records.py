"""What the engine takes from its callers and gives back. Times are epoch milliseconds."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from perdure.chart.data import Event
from perdure.chart.durations import Duration
from perdure.chart.records import AnyEvent
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot, Status, copied
from perdure.engine.limits import Limit
from perdure.errors import PerdureError, Refusal

if TYPE_CHECKING:
    _Chart = str | Machine
else:  # Pydantic has no schema for a machine, and a key that the engine gives back has only an id.
    _Chart = str

Outcome = Literal["applied", "ignored", "deferred", "duplicate", "waiting", "stale", "failed"]
EntryOutcome = Literal["applied", "ignored", "deferred", "late", "operator"]
IncidentKind = Literal["action", "actor", "message", "transition", "gap"]
WaitsFor = Literal["turn", "retry", "limit", "worker", "operator"]
StreamKind = Literal["change", "emit", "progress"]
Overlap = Literal["allow", "skip"]
Missed = Literal["once", "skip", "all"]
EffectStatus = Literal["waiting", "running", "retrying", "ended", "held"]


@dataclass(frozen=True, slots=True)
class Key:
    """Names a live instance by one of its chart's `correlation_keys`, in place of its id.

    Attributes:
        chart: The chart, or its id.
        name: The key's name.
        value: Its value. A number, a UUID or an enum stands for its text.

    Example:
        ```python
        engine.send(perdure.Key("claim", "ref", "R-1"), "PAID", hold="1h")
        ```
    """

    chart: _Chart
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.name} {self.value!r:.100} of chart {getattr(self.chart, 'id', self.chart)!r}"


@dataclass(frozen=True, slots=True)
class Message:
    """An event for an instance, as `Engine.send_many` takes it. Its fields are the arguments of `Engine.send`."""

    instance_id: str | Key
    event: AnyEvent
    event_id: str | None = None
    sequence_id: int | None = None
    _: KW_ONLY
    source: str | None = None
    timestamp: float | str | datetime | None = None
    expected_version: int | None = None
    start: str | Machine | None = None
    input: Any = None
    traceparent: str | None = None
    strict: bool = False
    hold: Duration | None = None
    by: str | None = None
    reason: str | None = None


class Receipt:
    """What became of an event.

    Attributes:
        outcome: `applied`, `ignored`, `deferred`, `duplicate`, `waiting`, `stale` or `failed`.
        snapshot: The instance's state afterwards, unless the event failed or is held for a key.
        version: The instance's version afterwards, if there is a `snapshot`.
        error: Why it failed. Only `send_many` gives such receipts; `send` raises.
        reason: A `Refusal` that says why it was `ignored`. For any other outcome, `None`.
    """

    __slots__ = ("_is_copied", "_snapshot", "error", "outcome", "reason", "version")

    def __init__(
        self,
        outcome: Outcome,
        snapshot: Snapshot | None,
        version: int | None,
        error: PerdureError | None = None,
        reason: Refusal | None = None,
    ) -> None:
        self.outcome = outcome
        self.version = version
        self.error = error
        self.reason = reason
        self._snapshot = snapshot
        self._is_copied = False

    @property
    def snapshot(self) -> Snapshot | None:
        """The instance's state after the event, unless that failed."""
        # The engine goes on using the original, so nothing that a caller does may reach it.
        if self._snapshot is not None and not self._is_copied:
            self._snapshot, self._is_copied = copied(self._snapshot), True
        return self._snapshot

    def __repr__(self) -> str:
        why = f"error={self.error!r}" if self.reason is None else f"reason={self.reason.message!r}"
        return f"Receipt({self.outcome!r}, {self._snapshot!r}, version={self.version}, {why})"


@dataclass(frozen=True, slots=True)
class Incident:
    """Why an instance waits for an operator.

    Attributes:
        kind: What failed: an `action`, an `actor`, a `message` or a `transition`. A `gap` is a missing sequence id.
        name: That of the action, the actor or the event.
        error: The last error, with its `type` and `message`.
        at: When the incident began.
        effect_id: The effect that failed, if one did.
        attempts: How often it was tried.
        traceback: That of the last error.
        child: The id of the child that failed, if the actor is one.
    """

    kind: IncidentKind
    name: str
    error: dict[str, Any]
    at: int
    effect_id: str | None = None
    attempts: int = 0
    traceback: str | None = None
    child: str | None = None


@dataclass(frozen=True, slots=True)
class Timer:
    """A delay that is running, and when it is `due`."""

    id: str
    due: int


@dataclass(frozen=True, slots=True)
class PendingEffect:
    """An effect that has not finished.

    Attributes:
        name: That of its action or actor.
        status: `waiting`, `running`, `retrying`, `ended` or `held`.
        due: When it is next tried, if it is to be retried.
        error: Why it is to be retried.
        waits_for: Only from `get`, for one that is waiting: its `turn` after an earlier effect, its `retry`, a `limit`,
            a `worker` with a free slot, or an `operator`.
        limits: The limits that hold it up.
        steps: Only from `get`: the names of the steps that it has stored, in order.
        progress: Only from `get`: the last progress that it has stored.
    """

    id: str
    kind: str
    name: str
    status: EffectStatus
    attempts: int
    due: int | None
    error: dict[str, Any] | None
    waits_for: WaitsFor | None = field(default=None, compare=False)
    limits: list[Limit] = field(default_factory=list, compare=False)
    steps: list[str] = field(default_factory=list, compare=False)
    progress: Any = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class LimitStatus:
    """A function's limits, and the work under them.

    Attributes:
        function: The name of the action or actor.
        limits: Those that the last worker to start had for it, or else this engine's own.
        running: How many attempts are running.
        waiting: How many instances have work that could start but for a limit or a slot. It counts to 10,000.
        is_capped: Whether more than that are waiting.
    """

    function: str
    limits: list[Limit]
    running: int
    waiting: int
    is_capped: bool


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A worker that is running, or that ended within the last day without being stopped.

    Attributes:
        host: The name of its machine.
        pid: The id of its process.
        charts: The ids of the charts that it serves.
        started_at: When it began to work.
        seen_at: When it last reported, which it does every ten seconds.
        is_alive: Whether that was within the last thirty.
    """

    host: str
    pid: int
    charts: list[str]
    started_at: int
    seen_at: int
    is_alive: bool


@dataclass(frozen=True, slots=True)
class Move:
    """How often an event's type led from one `state` of an instance to another. A start has no `source`."""

    source: str | None
    event: str
    target: str
    count: int


@dataclass(frozen=True, slots=True)
class Traffic:
    """The changes of state that a chart's instances have made lately.

    Attributes:
        moves: From the most frequent. An operator's changes, and events that changed no state, are not among them.
        since: Every move after this time is counted, and none before it.
        is_capped: Whether there was too much to read. Then `since` is later than was asked for, only some of the moves
            at that very time are counted, and so each count is a lower bound.
    """

    moves: list[Move]
    since: int
    is_capped: bool


@dataclass(frozen=True, slots=True)
class Instance:
    """An instance as it was when it was read. Times are epoch milliseconds.

    Attributes:
        id: The id under which it was started.
        chart: Its chart's id.
        chart_version: The version that its chart declares.
        definition: The hash of the chart that it runs on.
        execution_id: Tells it from earlier and later instances with the same id.
        parent: The id of the instance that invoked it.
        version: The number of its journal entries.
        snapshot: Its state and context.
        incident: Why it waits for an operator, if it does.
        timers: Its running delays, from the one that is due first.
        effects: Its actors, and the first of the effects in its queue.
        unfinished_effects: How many effects have yet to end, whether they are listed or not.
        waiting_events: How many events are stored and not yet applied.
        created_at: When it started.
        entered_at: When its state last changed. In a list that is filtered by a state, when it entered that one.
        updated_at: When it last took a step.
        paused: Whether an operator has paused it.
        due_at: When a worker next has something to do for it. If that is long past, none is serving it.
        created: Whether the `start` that returned it made it.
    """

    id: str
    chart: str
    chart_version: str | None
    definition: str
    execution_id: str
    parent: str | None
    version: int
    snapshot: Snapshot
    incident: Incident | None
    timers: list[Timer]
    effects: list[PendingEffect]
    unfinished_effects: int
    waiting_events: int
    created_at: int
    entered_at: int
    updated_at: int
    paused: bool
    due_at: int | None
    created: bool = False
    _cursor: str | None = field(default=None, compare=False, repr=False)

    @property
    def state(self) -> str:
        """The paths of the active leaf states, joined by commas."""
        return self.snapshot.state

    @property
    def status(self) -> Status:
        """`active`, `done`, `error` or `stopped`."""
        return self.snapshot.status

    @property
    def context(self) -> dict[str, Any]:
        """Its data. Changing this copy changes nothing in the engine."""
        return self.snapshot.context

    @property
    def output(self) -> Any:
        """What its final state gave, once it is `done`."""
        return self.snapshot.output

    @property
    def cursor(self) -> str:
        """Pass it to `Engine.list(after=...)` for the instances that follow this one."""
        return self._cursor or f"{self.entered_at}:{self.id}"


@dataclass(frozen=True, slots=True)
class JournalEntry:
    """One version of an instance: the event that made it, and the state it led to.

    Attributes:
        version: The instance's version afterwards.
        at: When it happened, in epoch milliseconds.
        event: The event, with all its data.
        outcome: `applied`, `ignored` or `deferred`; `late` for the result of a stopped actor; or `operator`.
        state: The instance's state afterwards.
        event_id: The id that the sender gave the event.
        emitted: The events that the transition emitted.
        refusal: Why the event was `ignored`.
        by: Only from `history`: the operator whose action made this version.
        reason: Only from `history`: why they acted.
    """

    version: int
    at: int
    event: Event
    outcome: EntryOutcome
    state: str
    event_id: str | None
    emitted: list[Event]
    refusal: str | None = None
    by: str | None = field(default=None, compare=False)
    reason: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """One thing that an operator did.

    Attributes:
        id: Pass it as `after` for the entries that are older.
        at: When it was done.
        action: The name of the call, such as `retry` or `skip_dead_letter`.
        instance_id: The instance that it was done to. There is none for work on a whole database, or for an erasure.
        by: Who did it.
        reason: Why.
        versions: The entries that it added to the instance's journal.
        details: More about it, such as the id of a dead letter or the number of instances that were purged.
    """

    id: str
    at: int
    action: str
    instance_id: str | None
    by: str | None
    reason: str | None
    versions: list[int]
    details: dict[str, Any]


@dataclass(frozen=True, slots=True)
class StreamItem:
    """One thing that `Engine.stream` gives.

    Attributes:
        kind: `change`, `emit` or `progress`.
        cursor: Pass it as `after` for what follows this item.
        data: A change's `JournalEntry`, the emitted event, or what was given to `effect.progress`.
        effect_id: Of progress, the effect that it is from.
        function: The name of that effect's action or actor.
        attempt: The number of its attempt.
        number: Its number within that attempt, from 1. So 1 means that an attempt has begun, or begun again.
    """

    kind: StreamKind
    cursor: str
    data: Any
    effect_id: str | None = None
    function: str | None = None
    attempt: int | None = None
    number: int | None = None


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """An event that could not be applied.

    Attributes:
        id: What `Engine.retry_dead_letter` and `Engine.skip_dead_letter` take.
        instance_id: The instance that it was for, unless it was sent to a key or is malformed.
        event: The event, unless it is malformed.
        event_id: The id that the sender gave the event.
        error: Why it was not applied, with a `type` and a `message`.
        traceback: That of the error.
        at: When it became a dead letter, in epoch milliseconds.
        body: The message as it came, if it is from a broker.
        key: The correlation key that it was sent to, if any.
    """

    id: str
    instance_id: str | None
    event: Event | None
    event_id: str | None
    error: dict[str, Any]
    traceback: str | None
    at: int
    body: str | None = None
    key: Key | None = None


@dataclass(frozen=True, slots=True)
class Schedule:
    """A recurring schedule, or an event that `Engine.send_later` has delayed.

    Attributes:
        name: What `Engine.unschedule` takes.
        due: When it next fires, in epoch milliseconds.
        cron: Its cron expression. Without one, it fires only once.
        start: The chart that it starts, with `input`.
        to: In place of `start`, the id of the instance that is sent `event`.
    """

    name: str
    due: int
    cron: str | None
    timezone: str | None
    start: str | None
    input: Any
    to: str | None
    event: Event | None
    missed: Missed | None
    overlap: Overlap = "allow"


@dataclass(slots=True)
class Report:
    """What a call on many instances found or did, such as a migration or a verification.

    Attributes:
        passed: The number of instances that had no problem.
        problems: By instance id, what is wrong with each of the others.
        divergences: By instance id, where its journal first goes another way on the new chart.
        repaired: The ids of the instances that `Engine.rebuild` changed.
    """

    passed: int = 0
    problems: dict[str, list[str]] = field(default_factory=dict)
    divergences: dict[str, str] = field(default_factory=dict)
    repaired: list[str] = field(default_factory=list)
