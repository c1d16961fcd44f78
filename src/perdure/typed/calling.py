"""Calling a typed chart's function with models, and turning what it gives back into JSON data."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict, get_args

from perdure.chart.data import MAX_SNAPSHOT_SIZE, copy, is_same, output_data
from perdure.chart.records import allows_extra, as_event, from_data, is_model, readable, to_data, types_in
from perdure.core.calling import FILLED, Callee, ContextError, argument, as_failure, note_classes
from perdure.core.effect_info import EffectInfo
from perdure.errors import DataError, Failure

# What a function is for. An `item` is an actor of a fan-out, and an `entry` is a state's entry or exit action.
Role = Literal["guard", "update", "value", "event", "delay", "deadline", "action", "entry", "actor", "item"]

# What the parameter after the context is given, where that is not the event.
_SECOND: dict[Role, str] = {"entry": "effect", "actor": "effect", "item": "input"}
# What a function may give in place of a list, such as the items of a fan-out.
_SEQUENCES = (tuple, range, Iterator, KeysView, ValuesView)
_DONE, _ERROR = ("xstate.done.actor.", "xstate.done.state."), "xstate.error.actor."


class StoredFailure(TypedDict):
    """A failure as the chart has it. `classes` is there if a typed chart's function raised it."""

    type: str
    classes: NotRequired[list[str]]


@dataclass
class Output:
    """What an invoke's result is read as. With `collects`, that is a list of outputs and failures."""

    annotation: Any
    is_list: bool = False
    collects: bool = False


@dataclass
class Types:
    """The types that a chart declares: of its context and input, of events by type, and of outputs by actor id."""

    context: Any
    input: Any
    events: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Output | None] = field(default_factory=dict)


class TypedCallee(Callee):
    """The context comes first and the event second, whatever their names. All else is filled in by name."""

    def __init__(self, function: Callable[..., Any], role: Role, types: Types, names: Mapping[str, Any]) -> None:
        super().__init__(function, names)
        self.role, self.types, self.names = role, types, names
        self.validates_context = role == "update"
        self.sources = self._sources()
        self.filled, self.bare, self.takes_only_context = tuple(self.sources.values()), None, False
        # Leading parameters are passed by position, since a decorator's wrapper may have other names for them.
        gaps = (index for index, name in enumerate(self.positional) if name not in self.sources)
        self.count = next(gaps, len(self.positional))
        self.keywords = list(self.sources)[self.count :]

    def _sources(self) -> dict[str, str]:
        """For each parameter that is filled in, which of `FILLED` it gets."""
        parameters = self.signature.parameters
        named = {
            name: "effect" if self.annotations.get(name) is EffectInfo else name
            for name, each in parameters.items()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        sources = {name: source for name, source in named.items() if source in FILLED}
        others = [
            it for it in self.positional if it not in sources and parameters[it].default is inspect.Parameter.empty
        ]
        left = [it for it in ("context", _SECOND.get(self.role, "event")) if it not in sources.values()]
        sources |= zip(others, left, strict=False)
        return {name: sources[name] for name in parameters if name in sources}

    def rebound(self, function: Any) -> Any:
        return TypedCallee(function, self.role, self.types, self.names) if callable(function) else function

    def annotation_of(self, source: str) -> Any:
        return next((self.annotations.get(name) for name, each in self.sources.items() if each == source), None)

    def mismatch(self, count: int, keys: Collection[str] | None) -> str | None:
        if count or keys:
            return "a function of a typed chart takes no params"
        if self.role == "update" and "context" not in self.filled:
            return "an update takes the context, and changes it"
        if "effect" in self.filled and self.role not in ("action", "entry", "actor", "item"):
            return "only an action or an actor has an 'effect'"
        return self.unfilled(self.count, self.keywords)

    def call(self, args: Sequence[Any], params: Any, scope: Any) -> Any:
        values = [self._argument(source, self.annotations.get(name), scope) for name, source in self.sources.items()]
        try:
            result = self.function(*values[: self.count], **dict(zip(self.keywords, values[self.count :], strict=True)))
        except Exception as error:
            if self.role in ("actor", "item"):
                note_classes(error)
            raise
        match self.role:
            case "actor" | "item" if inspect.isawaitable(result):
                return _noting_classes(result)
            case "update":
                return self._changes(values[self.filled.index("context")] if result is None else result, scope.context)
            case "value":
                result = list(result) if isinstance(result, _SEQUENCES) else result
                return output_data(result, "the function's result", self.annotations.get("return"), MAX_SNAPSHOT_SIZE)
            case "event":
                return as_event(result)
            case "deadline":
                return {"at": result}
        return result

    def _changes(self, draft: Any, stored: dict[str, Any]) -> dict[str, Any]:
        model = self.types.context
        if not isinstance(draft, model):
            raise DataError(f"an update changes the context or returns a new {model.__name__}, not {draft!r:.60}")
        data = to_data(draft, model, "context", stored)
        if allows_extra(model) and (removed := stored.keys() - data.keys()):
            raise DataError(f"an update cannot remove the field {min(removed)!r}; set it to None")
        return {key: value for key, value in data.items() if key not in stored or not is_same(stored[key], value)}

    def _context(self, stored: Mapping[str, Any]) -> Any:
        try:
            return from_data(self.types.context, stored, "context")
        except DataError as error:
            raise ContextError(str(error), error.fields) from None

    def _argument(self, source: str, annotation: Any, scope: Any) -> Any:
        if source == "context":
            return self._context(scope.context)
        if source == "event":
            return self._subject(scope.event, annotation)
        if source == "input" and self.role not in ("actor", "item"):
            return from_data(self.types.input, scope.input, "input")
        if source == "input":
            return _read(annotation, scope.input, "item")
        return argument(source, getattr(scope, source), annotation)

    def _subject(self, event: dict[str, Any], annotation: Any) -> Any:
        """What a function is told of an event: its model, an actor's output, or an actor's failure."""
        type = event["type"]
        if type.startswith(_ERROR):
            return copy(event["error"]) if annotation is StoredFailure else _failure(event["error"], annotation)
        if not type.startswith(_DONE):
            model = self.types.events.get(type) or (annotation if types_in(annotation) else None)
            if _is_other(model, annotation):
                raise DataError(f"the function now takes a {annotation.__name__}, not the event {type!r}")
            return from_data(model, event, "event") if model else copy(event)
        value, output = event.get("output"), self.types.outputs.get(event.get("actorId", ""))
        if output is not None and output.collects:
            # Without the actor's own type, the handler's `list[Output | Failure]` says what an output is.
            wanted = output.annotation or next((it for it in types_in(annotation) if is_model(it)), None)
            return [_failure(it["error"], None) if it["error"] else _read(wanted, it["output"]) for it in value or ()]
        if output is None or output.annotation is None or _is_other(output.annotation, annotation):
            return _read(annotation, value)
        return (
            [_read(output.annotation, it) for it in value or ()] if output.is_list else _read(output.annotation, value)
        )


def _is_other(given: Any, wanted: Any) -> bool:
    """An instance on an earlier definition may call a function in a place that has another model today."""
    return is_model(given) and is_model(wanted) and not issubclass(given, wanted)


def _read(annotation: Any, value: Any, name: str = "output") -> Any:
    declared = readable(annotation)
    return copy(value) if declared is None else from_data(declared, value, name)


async def _noting_classes(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except Exception as error:
        note_classes(error)
        raise


def _failure(error: Mapping[str, Any], annotation: Any) -> Failure:
    """A subclass is made without its own `__init__`, whose parameters are not known."""
    failure = as_failure(copy(error))
    classes = [it for it in (annotation, *get_args(annotation)) if isinstance(it, type) and issubclass(it, Failure)]
    kind = next((it for it in classes if it.__name__ == failure.type), classes[0] if classes else Failure)
    made = kind.__new__(kind)
    Failure.__init__(made, failure.message, failure.type, failure.data)
    return made
