"""Moving a snapshot to another version of its chart. No entry or exit action runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal

from perdure.chart import expressions
from perdure.chart.data import MAX_SNAPSHOT_SIZE, Event, check, kind_name
from perdure.chart.durations import instant
from perdure.chart.records import AnyEvent, Record, as_text, is_model
from perdure.chart.writing import as_event
from perdure.core.arguments import checks_arguments
from perdure.core.calling import Callee
from perdure.core.context import typed_context, validate_context
from perdure.core.effects import Effect
from perdure.core.events import event_data
from perdure.core.fitting import Fitting
from perdure.core.machine import Machine
from perdure.core.operations import event_of
from perdure.core.snapshot import Snapshot
from perdure.core.step import Step
from perdure.errors import DataError, MigrationError

Target = str | Sequence[Mapping[str, str]] | None
_CHOICES = {"orphans": ("refuse", "cancel"), "new_timers": ("start", "skip"), "new_actors": ("refuse", "start", "skip")}
_parse = lru_cache(maxsize=1000)(expressions.parse)


def _value(template: Any, scope: Step | None) -> Any:
    """Data in which `{"@expr": ...}` is computed. With no scope it is only checked."""
    if isinstance(template, Mapping) and list(template) == ["@expr"] and isinstance(template["@expr"], str):
        expression = _parse(template["@expr"])
        return expression.evaluate(scope) if scope else None
    if isinstance(template, Mapping):
        return {key: _value(member, scope) for key, member in template.items()}
    return [_value(member, scope) for member in template] if isinstance(template, list) else template


@dataclass(frozen=True)
class Migration:
    """How one version of a chart becomes another. Whatever it does not name keeps its name.

    A function gets the context or the event as a model if its parameter is annotated with one, and may return a model.

    Attributes:
        states: Maps a state's path, and the paths inside it, to a new path, to `None` for a region that is gone, or to
            a list of `{"when": expression, "to": path}`. A function is given each active leaf's path and the context.
        context: The fields to set, or a function that returns the whole new context. Expressions see the old context.
        drop: The fields to remove from the context.
        events: Maps an old event type to a new type, to a template whose expressions see `event`, or to a function.
        timers: Maps a timer's old id to its new one, where that cannot be inferred.
        actors: The same for invokes.
        orphans: Whether a timer or running actor with no successor is refused or cancelled.
        new_timers: Whether a timer with no predecessor starts now, or waits for its state's next entry.
        new_actors: Whether an invoke with no predecessor is refused, started or skipped.
        from_version: If set, an engine migrates only the instances on this declared version.

    Raises:
        DataError: An argument has the wrong shape, or an expression cannot be read.

    Example:
        ```python
        migration = Migration({"paying": "charging"}, {"cents": {"@expr": "context.total * 100"}}, drop=["total"])
        ```
    """

    states: Mapping[str, Target] | Callable[[str, Any], str | None] = field(default_factory=dict)
    context: Mapping[str, Any] | Callable[[Any], Mapping[str, Any] | Record] = field(default_factory=dict)
    _: KW_ONLY
    drop: Iterable[str] = ()
    events: Mapping[str, str | Mapping[str, Any] | Callable[[Any], AnyEvent]] = field(default_factory=dict)
    timers: Mapping[str, str] = field(default_factory=dict)
    actors: Mapping[str, str] = field(default_factory=dict)
    orphans: Literal["refuse", "cancel"] = "refuse"
    new_timers: Literal["start", "skip"] = "start"
    new_actors: Literal["refuse", "start", "skip"] = "refuse"
    from_version: str | None = None

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise DataError(f"{name} is {getattr(self, name)!r:.60}, but must be {' or '.join(map(repr, allowed))}")
        for name in ("states", "context", "events", "timers", "actors"):
            given = getattr(self, name)
            if not (isinstance(given, Mapping) or (callable(given) and name in ("states", "context"))):
                raise DataError(f"a migration's {name} must be a mapping, not {kind_name(given)}")
        if type(self.from_version) not in (str, int, type(None)):
            raise DataError(f"from_version is {self.from_version!r:.60}, but must be text; put it in quotes")
        if isinstance(self.drop, str | bytes | Mapping) or not isinstance(self.drop, Iterable):
            raise DataError("a migration's drop must be a list of the context's fields")
        if not isinstance(self.drop, list | tuple):
            object.__setattr__(self, "drop", tuple(self.drop))
        for template in (self.context, self.events):
            _value(template, None)
        for path, target in () if callable(self.states) else self.states.items():
            branches = () if target is None or isinstance(target, str) else target
            for branch in branches if isinstance(branches, list | tuple) else [None]:
                parts = branch if isinstance(branch, Mapping) else {}
                if parts.keys() - {"when"} != {"to"} or not all(isinstance(each, str) for each in parts.values()):
                    raise DataError(f"states[{path!r}] must be a path, null, or a list of {{when, to}}")
                _parse(parts.get("when", "true"))

    @cached_property
    def _callees(self) -> dict[int, Callee]:
        """Each of the functions, by its `id()`."""
        return {id(each): Callee(each) for each in (self.states, self.context, *self.events.values()) if callable(each)}

    def _call(self, function: Callable[..., Any], *args: Any, name: str) -> Any:
        return (self._callees.get(id(function)) or Callee(function)).call_with(*args, name=name)

    def adapt(self, event: AnyEvent) -> Event:
        """Turn an event of the old version into one of the new, as `events` says.

        Args:
            event: Its type, a mapping with `type`, or a model.

        Returns:
            The adapted event, or a copy if `events` does not name its type.

        Raises:
            DataError: The event is malformed, or its adapter failed.
        """
        given = event_data(event)
        adapter = self.events.get(given["type"])
        if adapter is None or given["type"].startswith("xstate."):
            return given
        scope = Step()
        scope.context, scope.event = {}, given
        try:
            if isinstance(adapter, str):
                return event_of({**given, "type": as_text(adapter)})
            adapted = self._call(adapter, given, name="event") if callable(adapter) else _value(adapter, scope)
            return event_of(check(as_event(adapted), "event"))
        except Exception as error:
            fields = error.fields if isinstance(error, DataError) else None
            raise DataError(f"the adapter of the event {given['type']!r} failed: {error!r}", fields) from error

    @checks_arguments
    def apply(
        self, snapshot: Snapshot, machine: Machine, now: Any = None, deps: Any = None, instance_id: str | None = None
    ) -> tuple[Snapshot, list[Effect]]:
        """Move one snapshot to the new chart. No entry or exit action runs.

        Args:
            snapshot: A snapshot of the old chart. It is not changed.
            machine: The machine with the new chart.
            now: The time: epoch milliseconds, ISO 8601 text or a `datetime`. A renamed timer needs it.
            deps: What functions with a `deps` parameter are given.
            instance_id: What expressions and functions read as `instance_id`.

        Returns:
            The new snapshot, and the effects that make a host's timers and actors match it.

        Raises:
            MigrationError: The snapshot does not fit. Its `reasons` say why.
        """
        step = self.fit(snapshot, machine, None if now is None else instant(now), deps, instance_id).step
        return step.snapshot, step.effects

    def fit(
        self, snapshot: Snapshot, machine: Machine, now: int | None, deps: Any = None, instance_id: str | None = None
    ) -> Fitting:
        """Move one snapshot as `apply` does, and also say which timers and actors were paired. It is for hosts.

        Args:
            snapshot: A snapshot of the old chart. It is not changed.
            machine: The machine with the new chart.
            now: The time in epoch milliseconds. A renamed timer needs it.
            deps: What functions with a `deps` parameter are given.
            instance_id: What expressions and functions read as `instance_id`.

        Returns:
            Its `step` has the new snapshot and the effects. Its `timers` and `actors` map old ids to new ones.

        Raises:
            MigrationError: The snapshot does not fit. Its `reasons` say why.
        """
        step = Step()
        step.configuration, step.context, step.ledger = snapshot.configuration, snapshot.context, snapshot.ledger
        step.event, step.effects, step.now, step.deps = {"type": "perdure.migrate"}, [], now, deps
        step.instance_id = instance_id
        try:
            fitting = Fitting(machine, step, lambda path, is_leaf: self._path(path, is_leaf, step))
            step.context = self.context_for(machine, step)
            fitting.pair(self.actors, self.timers)
            fitting.carry_over(
                lambda event: machine.accept(self.adapt(event)), self.orphans, self.new_actors, self.new_timers
            )
        except MigrationError:
            raise
        except Exception as error:
            raise MigrationError([str(error) if isinstance(error, ValueError) else repr(error)]) from error
        return fitting

    def context_for(self, machine: Machine, step: Step, defaults: dict[str, Any] | None = None) -> dict[str, Any]:
        """What the step's context becomes on the new chart, with `defaults` for a model's own. It is for hosts."""
        context = check(self._context(step), "context", MAX_SNAPSHOT_SIZE)
        if not isinstance(context, dict):
            raise DataError(f"the context must be a mapping, not {kind_name(context)}")
        if machine.is_typed and machine.context_model:
            return typed_context(machine.context_model, context, step.context, {*self.drop}, defaults or {})
        validate_context(machine.context_model, context, step.context, must_be_complete=True)
        return context

    def _context(self, step: Step) -> Any:
        if callable(self.context):
            context = self._call(self.context, step.context, name="context")
        else:
            context = step.context | _value(self.context, step)
        if is_model(context.__class__):
            context = check(context, "context", MAX_SNAPSHOT_SIZE)
        return {key: value for key, value in context.items() if key not in self.drop} if self.drop else context

    def _path(self, path: str, is_leaf: bool, step: Step) -> Any:
        if callable(self.states):
            return as_text(self._call(self.states, path, step.context, name="context")) if is_leaf else path
        old = max((each for each in self.states if path == each or path.startswith(f"{each}.")), key=len, default=None)
        if old is None:
            return path
        target = self.states[old]
        if target is not None and not isinstance(target, str):
            target = next((each["to"] for each in target if _parse(each.get("when", "true")).evaluate(step)), None)
            if target is None:
                raise MigrationError([f"no branch for the state {old!r} holds"])
        return None if target is None else target + path[len(old) :]
