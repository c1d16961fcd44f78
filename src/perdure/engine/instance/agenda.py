"""The rules' agenda, with what only the engine keeps. It is stored in the instance's row, so one check covers it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from perdure.chart.data import Event
from perdure.chart.rank import Rank
from perdure.durable.agenda import Agenda, Arrival
from perdure.durable.attempts import Fault
from perdure.engine.instance import steps
from perdure.engine.instance.actors import Actors
from perdure.engine.instance.paged_queue import PagedQueue
from perdure.engine.instance.series import Series
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.records import IncidentKind


@dataclass(slots=True)
class OpenIncident:
    kind: IncidentKind
    name: str
    at: int
    fault: Fault
    # The effect that failed, if one did.
    effect_id: str | None = None
    attempts: int = 0
    # The actor that failed, if one did, and the event of its failure if that has reached the chart.
    actor: str = ""
    token: int | None = None
    event: Event | None = None
    # The id of the actor if it is a child, and whether that keeps its state until this incident is dealt with.
    child: str | None = None
    child_waits: bool = False
    # Whether this instance is itself a child that keeps its state until its parent has dealt with the failure.
    is_escalated: bool = False
    # Where the event of a transition that failed is waiting.
    origin: Literal["release", "timer", "inbox"] | None = None


@dataclass(slots=True)
class Sequence:
    """The numbered events of one source. `early` ones wait in pages for `next`, which is missed at `deadline`."""

    next: int = 1
    early: list[int] = field(default_factory=list)
    deadline: int | None = None
    gap: OpenIncident | None = None
    # The ranges of numbers that an operator has given up on, each from its first to before its second.
    skipped: list[list[int]] = field(default_factory=list)


class Windowed(NamedTuple):
    """An event with a timestamp, which waits in the page `number` for earlier ones, at most `until` that time."""

    timestamp: float
    number: int
    until: int


class TransitionLease(NamedTuple):
    name: str
    until: int
    losses: int
    # Losses count against one transition, so they are void once the instance has moved past this version.
    version: int


class TaskQueue(PagedQueue[StoredTask]):
    __slots__ = ()

    def popleft(self) -> StoredTask:
        task = super().popleft()
        if task.steps or task.reported:
            steps.drop(self.pages, task)
        return task


@dataclass(slots=True, kw_only=True)
class StoredAgenda(Agenda[StoredTask]):
    queue: TaskQueue
    actors: Actors
    inbox: PagedQueue[Arrival]
    # The large contexts and events of the pending effects.
    scopes: Series
    # The incidents that block the instance. A gap in a sequence blocks only that sequence.
    incidents: list[OpenIncident] = field(default_factory=list)
    is_paused: bool = False
    # The effects of the transitions up to this one were discarded when the instance was cancelled.
    discarded_through: int | None = None
    # By source: its numbered events, the last timestamp that has had its turn, and the sorted events in its window.
    sequences: dict[str, Sequence] = field(default_factory=dict)
    timestamps: dict[str, int] = field(default_factory=dict)
    windows: dict[str, list[Windowed]] = field(default_factory=dict)
    transition_lease: TransitionLease | None = None
    # What its parent's tenant and priority were when it was started.
    inherited_rank: Rank | None = None
    # Its rows in the table `waits`: when each flow is due.
    waits: dict[str, int] | None = None
    # How many items of progress it has had. It is kept while there are tasks, since new ones come with a new version.
    progress_count: int = 0

    @property
    def incident(self) -> OpenIncident | None:
        if self.incidents or not self.sequences:
            return self.incidents[0] if self.incidents else None
        return next((each.gap for each in self.sequences.values() if each.gap), None)

    @property
    def has_effects(self) -> bool:
        """Whether the queue, or a stop at its head, has anything left. Actors do not count."""
        queue = self.queue
        return bool(queue.front or self.settling or queue.first < queue.end or queue.tail)

    @property
    def is_blocked(self) -> bool:
        return bool(self.incidents) or self.is_paused

    @property
    def is_queue_held(self) -> bool:
        """Queued effects are earlier than a transition that failed, and a child's escalation has to go out."""
        return bool(self.incidents) and any(it.kind != "transition" and not it.is_escalated for it in self.incidents)

    @property
    def is_empty(self) -> bool:
        """Whether nothing has to be stored, as for most instances that only wait."""
        return not self.queue.front and self.has_only_front

    @property
    def has_only_front(self) -> bool:
        """Whether it would be empty without the tasks in the front of its queue."""
        queue, actors = self.queue, self.actors
        if self.settling or queue.first < queue.end or queue.tail or self.inbox or actors.loaded or actors.parked:
            return False
        has_notes = self.incidents or self.is_paused or self.sequences or self.timestamps or self.transition_lease
        has_links = self.parent or self.inherited_rank or self.scopes.head or self.waits or self.windows
        return not (has_notes or has_links or self.transition_failures) and self.discarded_through is None
