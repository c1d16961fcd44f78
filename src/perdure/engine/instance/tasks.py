"""A task with what only the engine keeps for it, and the codec of tasks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from perdure.chart.data import dumps, is_slight
from perdure.core.effects import Action, Emit, Send, StartActor, StopActor
from perdure.durable.agenda import Command, Stage, Task, Work
from perdure.engine.instance.pages import Pages
from perdure.engine.instance.series import Series, Version

# A context or an event of a pending effect that is larger than this is kept apart from it.
MAX_WITH_TASK = 4000
_CALLS = (Action, StartActor)
# A stage is stored as two flags: whether an incident holds the task, and whether it has ended.
_STAGES: dict[tuple[bool, bool], Stage] = {
    (False, False): "waiting",
    (False, True): "ended",
    (True, False): "failed",
    (True, True): "unhandled",
}


@dataclass(slots=True)
class Lease:
    name: str
    until: int
    # How many tasks in the queue it covers, from this one on.
    span: int = 1
    # Whether it counts against a named limit.
    has_permit: bool = False


@dataclass(slots=True)
class StoredTask(Task):
    lease: Lease | None = None
    # How many of its attempts have lost their worker.
    losses: int = 0
    # Where the context and event of its effect are, if they are kept apart. They are then read only for a claim.
    scope: Version | None = None
    # What the `per` of each of its function's limits gave for it. See `engine/limits.py`.
    limit_keys: str = ""
    # How many steps it has stored. The sender of its last progress, and how many items that has sent.
    steps: int = 0
    reported: tuple[int, int] | None = None


class TaskEncoder:
    """Makes data of the tasks of one instance. Large contexts and events go to the series `scopes`, each once."""

    __slots__ = ("context", "is_large", "pages", "scopes", "versions")

    def __init__(self, pages: Pages, scopes: Series, context: dict[str, Any], context_size: int | None) -> None:
        """`context` is the instance's own. Without its size, nothing is measured or kept apart."""
        self.pages = pages
        self.scopes = scopes
        self.context = context
        # These go by identity, as the effects of a transition share their context and event.
        self.is_large = None if context_size is None else {id(context): context_size > MAX_WITH_TASK}
        self.versions: dict[tuple[int, int], Version] = {}

    def for_page(self, tasks: Iterable[StoredTask]) -> list[Any]:
        return self._encode(tasks, {})

    def for_row(self, tasks: Iterable[StoredTask]) -> list[Any]:
        """The row has the instance's own context already."""
        return self._encode(tasks, {id(self.context): -1})

    def _encode(self, tasks: Iterable[StoredTask], places: dict[int, int]) -> list[Any]:
        """First come the small contexts and events, which the tasks share, and then each task."""
        values: list[Any] = []
        encoded: list[Any] = [values]
        for task in tasks:
            it = task.effect
            if isinstance(it, Action):
                body = [it.type, it.args, it.params, *self._scope(task, it, places, values), it.now, it.retry]
            elif isinstance(it, StartActor):
                scope = self._scope(task, it, places, values)
                body = [it.id, it.token, it.src, it.input, *scope, it.now, it.retry, it.detached, it.settle]
            elif isinstance(it, StopActor):
                body = [it.id, it.token, it.src, it.settle]
            elif isinstance(it, Send):
                body = [it.to, it.target, it.event, it.token]
            else:
                body = [it.event] if isinstance(it, Emit) else [it.target, it.verb, it.event]
            encoded.append((task.id, it.kind, body, _encode_attempts(task)))
        return encoded

    def _scope(
        self, task: StoredTask, effect: Action | StartActor, places: dict[int, int], values: list[Any]
    ) -> tuple[Any, int | None]:
        """The places of an effect's context and event among `values`, or else their version in the series."""
        if task.scope is None:
            key = at_context, at_event = id(effect.context), id(effect.event)
            if self.is_large is None or not (
                self._is_large(effect.context, places) or self._is_large(effect.event, places)
            ):
                if at_context not in places:
                    places[at_context] = len(values)
                    values.append(effect.context)
                if at_event not in places:
                    places[at_event] = len(values)
                    values.append(effect.event)
                return places[at_context], places[at_event]
            if key not in self.versions:
                self.versions[key] = self.scopes.append(self.pages, {"context": effect.context, "event": effect.event})
            task.scope = self.versions[key]
        return task.scope, None

    def _is_large(self, value: Any, places: dict[int, int]) -> bool:
        """One that has a place already costs nothing more."""
        key, known = id(value), self.is_large
        if known is None or key in places:
            return False
        if key not in known:
            known[key] = not is_slight(value) and len(dumps(value)) > MAX_WITH_TASK
        return known[key]


def _encode_attempts(task: StoredTask) -> tuple[Any, ...]:
    if not (
        task.attempts or task.is_stopped or task.trace or task.due or task.limit_keys or task.steps or task.reported
    ):
        return ()
    lease = task.lease
    leased = (lease.name, lease.until, lease.span, lease.has_permit) if lease else (None, 0, 0, False)
    flags = (task.stage in ("failed", "unhandled"), task.has_ended, task.is_stopped)
    # Format 1 has none of these, and its readers refuse a task that does.
    more = (task.postponements, task.limit_keys, task.steps, task.reported)
    counts = (task.attempts, task.failures, task.losses)
    return task.trace, *counts, task.due, task.error, *leased, *flags, *(more if any(more) else ())


def decode_tasks(data: list[Any], context: dict[str, Any] | None = None) -> list[StoredTask]:
    """`context` is the instance's own, for tasks from its row."""
    values, tasks = [*data[0], context], []
    for id, kind, body, attempts in data[1:]:
        effect, scope = _decode_effect(kind, body, values)
        task = StoredTask(id, effect, scope=scope)
        if attempts:
            task.trace, task.attempts, task.failures, task.losses, task.due, task.error = attempts[:6]
            lease, until, span, has_permit, is_held, has_ended, task.is_stopped = attempts[6:13]
            if len(attempts) > 13:
                task.postponements, task.limit_keys, task.steps, reported = attempts[13:]
                task.reported = reported and tuple(reported)
            task.lease = Lease(lease, until, span, has_permit) if lease else None
            task.stage = "running" if lease else _STAGES[is_held, has_ended]
            task.was_tried = task.failures + task.postponements > 0
        tasks.append(task)
    return tasks


def _decode_effect(kind: str, body: list[Any], values: list[Any]) -> tuple[Work, Version | None]:
    """Some rows of format 1 end a body early, and its last fields then have their defaults."""
    if kind == "action":
        type, args, params, at_context, at_event, now, retry = body
        context, event, scope = _decode_scope(at_context, at_event, values)
        return Action(type, args, params, context, event, now=now, retry=retry), scope
    if kind == "start_actor":
        id, token, src, input, at_context, at_event, now, retry, *flags = body
        context, event, scope = _decode_scope(at_context, at_event, values)
        return StartActor(id, token, src, input, context, event, now, retry, *flags), scope
    if kind == "stop_actor":
        return StopActor(*body), None
    if kind == "send_event":
        return Send(*body), None
    if kind == "emit_event":
        return Emit(body[0]), None
    return Command(*body), None


def _decode_scope(at_context: Any, at_event: int | None, values: list[Any]) -> tuple[Any, Any, Version | None]:
    return (None, None, Version(*at_context)) if at_event is None else (values[at_context], values[at_event], None)


def restore_scope(task: StoredTask, pages: Pages, scopes: Series) -> None:
    """Give a task's effect the context and event that were kept apart from it."""
    if task.scope is not None and isinstance(task.effect, _CALLS) and task.effect.event is None:
        scope = scopes.read(pages, task.scope)
        task.effect.context, task.effect.event = scope["context"], scope["event"]
