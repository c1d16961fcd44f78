"""The state on which the rules work: all that an instance still has to do. Each host stores it with its own codec."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

from perdure.chart.data import Event
from perdure.core.effects import Action, Emit, Send, StartActor, StopActor, done_event, error_event
from perdure.durable.attempts import CHILD_STOPPED, Failures

# Every host has `report`, a child's result for its parent. The other verbs are for a host that has incidents.
Verb = Literal["report", "escalate", "retry", "fail", "stop", "settle", "settled"]

# waiting    No attempt is running. The next may start at the task's `due`.
# running    An attempt is under way.
# ended      An actor whose result is in the inbox, or a stop that waits for its actor to settle.
# failed     It has failed for good, and stays until its host has dealt with that.
# unhandled  An actor whose failure reached the chart, which has no `onError` for it.
Stage = Literal["waiting", "running", "ended", "failed", "unhandled"]


@dataclass(slots=True)
class Command:
    """What a child and its parent tell each other, beside the chart's own messages."""

    kind: ClassVar[str] = "command"

    target: str
    verb: Verb
    event: Event | None = None


Work = Action | StartActor | StopActor | Send | Emit | Command


@dataclass(slots=True)
class Task(Failures):
    """An effect that has not finished. `error` is that of its last failure."""

    id: str
    effect: Work
    stage: Stage = "waiting"
    attempts: int = 0
    due: int = 0
    error: dict[str, Any] | None = None
    # A start that was committed is attempted once, even if it is stopped first. This says that it has had that attempt.
    was_tried: bool = False
    # On a start, that its stop has had its turn. On a stop, that no child remains to be heard from.
    is_stopped: bool = False
    trace: str | None = None

    @property
    def name(self) -> str:
        effect = self.effect
        if isinstance(effect, Action):
            return effect.type
        if isinstance(effect, StartActor | StopActor):
            return effect.src
        return effect.verb if isinstance(effect, Command) else str(effect.event["type"])

    @property
    def has_ended(self) -> bool:
        return self.stage in ("ended", "unhandled")


@dataclass(slots=True)
class Arrival:
    """An event in the inbox, with the time `at` which it was accepted."""

    event: Event
    at: int
    id: str | None = None
    # For an actor's result, the attempt that gave it, or 0 if it is a child's. For any other event, `None`.
    attempt: int | None = None
    # Whether the event has been fitted to its model.
    is_checked: bool = True
    # Whether this is the failure of a child that keeps its state until the parent has dealt with it.
    child_waits: bool = False
    trace: str | None = None
    traceback: str | None = None
    # The sender whose order it is in, if it has a number or a timestamp; and whether it was held for a key.
    source: str | None = None
    was_held: bool = False


@dataclass(slots=True)
class Parent:
    """A child's link to its parent, which knows it as the actor `actor` with the token `token`."""

    id: str
    actor: str
    token: int
    is_detached: bool = False
    # Whether the parent invoked the child with `settle`, which then holds for the child's own actors too.
    settles: bool = False
    is_told: bool = False


@dataclass(slots=True)
class Child:
    id: str
    actor: str
    is_detached: bool = False
    is_stopped: bool = False


class Ending(NamedTuple):
    status: Literal["done", "error", "stopped"]
    output: Any = None
    error: dict[str, Any] | None = None

    def as_event(self, actor: str, token: int) -> Event:
        """The result that a parent gets."""
        if self.status == "done":
            return done_event(actor, token, self.output)
        return error_event(actor, token, self.error or CHILD_STOPPED)


Item = TypeVar("Item")
AnyTask = TypeVar("AnyTask", bound=Task)


class Queue(Protocol[Item]):
    """As much of a `deque` as the rules use, so that a host can keep a long one on disk. The index is always 0."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Item: ...
    def __iter__(self) -> Iterator[Item]: ...
    def append(self, item: Item, /) -> None: ...
    def popleft(self) -> Item: ...


class ByToken(Protocol[AnyTask]):
    """As much of a `dict` as the rules use."""

    def __len__(self) -> int: ...
    def __setitem__(self, token: int, task: AnyTask, /) -> None: ...
    def __delitem__(self, token: int, /) -> None: ...
    def get(self, token: int, /) -> AnyTask | None: ...
    def values(self) -> Iterable[AnyTask]: ...


@dataclass(slots=True)
class Agenda(Generic[AnyTask]):
    # The effects that wait for their turn, in order. The first may be running.
    queue: Queue[AnyTask] = field(default_factory=deque)
    # The invoked functions whose turn has come. They run side by side.
    actors: ByToken[AnyTask] = field(default_factory=dict)
    inbox: Queue[Arrival] = field(default_factory=deque)
    # The stops with `settle` that have had their turn. The queue waits until their actors have ended.
    settling: list[AnyTask] = field(default_factory=list)
    children: dict[int, Child] = field(default_factory=dict)
    parent: Parent | None = None
    # How the instance has ended, if that is not what its snapshot says.
    ending: Ending | None = None
    # How often the next transition has failed, and when it is tried again.
    transition_failures: int = 0
    transition_due: int = 0

    def settling_tokens(self) -> list[int]:
        """The tokens of the actors that the queue waits for."""
        return [task.effect.token for task in self.settling if isinstance(task.effect, StopActor)]
