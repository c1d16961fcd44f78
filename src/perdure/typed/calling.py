"""Calling a typed chart's function with models, and turning what it gives back into JSON data."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict, get_args

from perdure.chart.data import MAX_SNAPSHOT_SIZE, copy, output_data
from perdure.chart.records import from_data, is_model, readable, types_in
from perdure.chart.writing import as_event
from perdure.core.calling import FILLED, Callee, as_failure, converter, note_classes
from perdure.core.effect_info import EffectInfo
from perdure.errors import DataError, Failure
from perdure.typed.contexts import ContextModel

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
        self.filled, self.bare, self.of_context = tuple(self.sources.values()), None, None
        # Leading parameters are passed by position, since a decorator's wrapper may have other names for them.
        gaps = (index for index, name in enumerate(self.positional) if name not in self.sources)
        self.count = next(gaps, len(self.positional))
        self.keywords = list(self.sources)[self.count :]
        self.context = ContextModel(types.context)
        self.getters = [self._getter(source, self.annotations.get(name)) for name, source in self.sources.items()]
        is_by_position = self.filled in (("context",), ("context", "event")) and not self.keywords
        self.is_usual = is_by_position and role in ("guard", "update")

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
        return self.call_in(scope)

    def call_in(self, scope: Any) -> Any:
        function, role = self.function, self.role
        if self.is_usual:
            # Most calls are of this kind, and building their arguments in general would take a third longer.
            context = self.context.of(scope)
            result = function(context) if self.count == 1 else function(context, self.getters[1](scope))
            if role == "guard":
                return result
            return self.context.changes(context if result is None else result, scope.context)
        values = [get(scope) for get in self.getters]
        try:
            result = function(*values[: self.count], **dict(zip(self.keywords, values[self.count :], strict=True)))
        except Exception as error:
            if role in ("actor", "item"):
                note_classes(error)
            raise
        match role:
            case "actor" | "item" if inspect.isawaitable(result):
                return _noting_classes(result)
            case "update":
                draft = values[self.filled.index("context")] if result is None else result
                return self.context.changes(draft, scope.context)
            case "value":
                result = list(result) if isinstance(result, _SEQUENCES) else result
                return output_data(result, "the function's result", self.annotations.get("return"), MAX_SNAPSHOT_SIZE)
            case "event":
                return as_event(result)
            case "deadline":
                return {"at": result}
        return result

    def _getter(self, source: str, annotation: Any) -> Callable[[Any], Any]:
        """What makes one argument from a scope."""
        if source == "context":
            return self.context.of
        if source == "event":
            return lambda scope: self._subject(scope.event, annotation)
        if source == "input" and self.role not in ("actor", "item"):
            return lambda scope: from_data(self.types.input, scope.input, "input")
        if source == "input":
            return lambda scope: _read(annotation, scope.input, "item")
        convert = converter(source, annotation)
        return lambda scope: convert(getattr(scope, source))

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
