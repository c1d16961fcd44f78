"""An effect that has not finished, and how such effects are stored."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, ClassVar, Literal

from perdure.chart.data import Event, dumps, is_slight
from perdure.core.effects import Action, Emit, Send, StartActor, StopActor
from perdure.engine.pages import Pages
from perdure.engine.series import Series, Version

# A context or an event of a pending effect that is larger than this is kept apart from it.
MAX_WITH_TASK = 4000

Verb = Literal["report", "escalate", "retry", "fail", "stop", "settle", "settled"]


@dataclass(slots=True)
class Command:
    """What a child and its parent tell each other, beside the chart's own messages."""

    kind: ClassVar[str] = "command"

    target: str
    verb: Verb
    event: Event | None = None


Work = Action | StartActor | StopActor | Send | Emit | Command


@dataclass(slots=True)
class Task:
    id: str
    effect: Work
    trace: str | None = None
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    due: int = 0
    error: dict[str, Any] | None = None
    lease: str | None = None
    until: int = 0
    # How many tasks in line the lease covers, from this one on.
    span: int = 0
    has_permit: bool = False
    held: bool = False
    # An actor whose result is in the inbox. It is kept until then, since a failure may have to be retried.
    # For the stop of a child with `settle`, this says that the child was told, and `stopped` that it has answered.
    ended: bool = False
    stopped: bool = False
    # Where the context and event of its effect are, if they are kept apart. They are then read only for a claim.
    scope: Version | None = None

    @property
    def name(self) -> str:
        effect = self.effect
        if isinstance(effect, Action):
            return effect.type
        if isinstance(effect, StartActor | StopActor):
            return effect.src
        return effect.verb if isinstance(effect, Command) else str(effect.event["type"])


_progress = attrgetter(*(each.name for each in fields(Task)[2:-1]))
_CALLS = (Action, StartActor)
_PLAIN = {each.kind: each for each in (StopActor, Send, Emit, Command)}


class TaskCodec:
    """Makes data of the tasks of one instance. Large contexts and events go to the series `scopes`, each once."""

    __slots__ = ("context", "is_large", "pages", "scopes", "versions")

    def __init__(self, pages: Pages, scopes: Series, context: dict[str, Any], context_size: int) -> None:
        """`context` is the instance's own."""
        self.pages = pages
        self.scopes = scopes
        self.context = context
        # These go by identity, as the effects of a transition share their context and event.
        self.is_large = {id(context): context_size > MAX_WITH_TASK}
        self.versions: dict[tuple[int, int], Version] = {}

    def pack(self, tasks: Iterable[Task], is_for_row: bool = True) -> list[Any]:
        """Small contexts and events are shared among the tasks. The row has the instance's own context already."""
        values: list[Any] = []
        places = {id(self.context): -1} if is_for_row else {}
        packed: list[Any] = [values]
        for task in tasks:
            it = task.effect
            if isinstance(it, _CALLS):
                if task.scope is None and not (
                    self._place(it.context, places, values) and self._place(it.event, places, values)
                ):
                    task.scope = self._keep_apart(it)
                where = (task.scope, None) if task.scope else (places[id(it.context)], places[id(it.event)])
                if isinstance(it, Action):
                    body = [it.type, it.args, it.params, *where, it.now, it.retry]
                else:
                    body = [it.id, it.token, it.src, it.input, *where, it.now, it.retry, it.detached, it.settle]
            else:
                body = [getattr(it, each.name) for each in fields(it)]
            has_progress = task.attempts or task.stopped or task.trace or task.due
            packed.append((task.id, it.kind, body, _progress(task) if has_progress else ()))
        return packed

    def _place(self, value: Any, places: dict[int, int], values: list[Any]) -> bool:
        """Give a value a place among `values`, unless it is large."""
        key = id(value)
        if key not in places:
            if key not in self.is_large:
                self.is_large[key] = not is_slight(value) and len(dumps(value)) > MAX_WITH_TASK
            if self.is_large[key]:
                return False
            places[key] = len(values)
            values.append(value)
        return True

    def _keep_apart(self, effect: Action | StartActor) -> Version:
        key = (id(effect.context), id(effect.event))
        if key not in self.versions:
            self.versions[key] = self.scopes.append(self.pages, {"context": effect.context, "event": effect.event})
        return self.versions[key]


def unpack(packed: list[Any], context: dict[str, Any] | None) -> list[Task]:
    values = [*packed[0], context]
    tasks = []
    for id, kind, body, progress in packed[1:]:
        scope = None
        if kind in _PLAIN:
            effect: Work = _PLAIN[kind](*body)
        else:
            at = 3 if kind == "action" else 4
            if body[at + 1] is None:
                scope, body[at] = Version(*body[at]), None
            else:
                body[at], body[at + 1] = values[body[at]], values[body[at + 1]]
            effect = Action(*body[:5], None, *body[5:]) if kind == "action" else StartActor(*body)  # type: ignore[call-arg]
        task = Task(id, effect, *progress)
        task.scope = scope
        tasks.append(task)
    return tasks


def restore_scope(task: Task, pages: Pages, scopes: Series) -> None:
    """Give a task's effect the context and event that were kept apart from it."""
    if task.scope is not None and isinstance(task.effect, _CALLS) and task.effect.event is None:
        scope = scopes.read(pages, task.scope)
        task.effect.context, task.effect.event = scope["context"], scope["event"]
