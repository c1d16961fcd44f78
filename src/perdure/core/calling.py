"""Calling a user's function with what its parameters ask for."""

import difflib
import inspect
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeGuard, get_origin, get_type_hints

from perdure.chart.data import copy, output_data
from perdure.chart.durations import to_datetime
from perdure.chart.expressions import known_id
from perdure.chart.problems import suggest
from perdure.chart.records import from_data, is_model, types_in, union_members, without_address
from perdure.errors import DataError, Failure

_ALWAYS_FILLED = ("context", "event", "input", "now", "deps", "effect")
FILLED = (*_ALWAYS_FILLED, "instance_id")
_MAX_MESSAGE = 10_000
_MAX_LAYERS = 100
_CLASSES = "_perdure_classes"
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class ContextError(DataError):
    """A function was not called, since the context does not fit its model. That is no failure of its work."""


def failure_data(error: BaseException) -> dict[str, Any]:
    """Any exception as `event.error`. This never fails, whatever the exception holds."""

    def as_text(value: Any) -> str:
        try:
            return str(value)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
        except Exception:
            return f"<a {type(value).__name__} that cannot be printed>"

    classes = {"classes": found} if (found := getattr(error, _CLASSES, None)) else {}
    if not _is_failure(error):
        return {"type": type(error).__name__, "message": as_text(error), "data": None, **classes}
    try:
        data = output_data(error.data, "data")
    except DataError:
        data = as_text(error.data)
    return {"type": as_text(error.type), "message": as_text(error.message), "data": data, **classes}


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def note_classes(error: BaseException) -> None:
    """Have an exception's data name its class and that one's bases. A `Failure` with a type of its own goes by that."""
    if not _is_failure(error) or error.type == type(error).__name__:
        kinds = (each for each in type(error).__mro__ if issubclass(each, BaseException))
        vars(error)[_CLASSES] = [class_name(each) for each in kinds if each not in (Exception, BaseException)]


def as_failure(error: Mapping[str, Any]) -> Failure:
    return Failure(error.get("message", ""), error.get("type"), error.get("data"))


def is_retryable(error: BaseException) -> bool:
    return (error.retry or error._retry_after is not None) if _is_failure(error) else True


def _is_failure(error: BaseException) -> TypeGuard[Failure]:
    """A subclass that never called `Failure.__init__` is an exception like any other."""
    return isinstance(error, Failure) and all(hasattr(error, name) for name in ("type", "message", "data", "retry"))


def converter(name: str, annotation: Any) -> Callable[[Any], Any]:
    """What turns a value of the chart's into an argument. `annotation` is `None` unless JSON has to be read as it."""
    if name == "now":
        return partial(_time, _wants_datetime(annotation))
    if name in ("deps", "effect"):
        return lambda value: value
    if name == "instance_id":
        return known_id
    read = copy if annotation is None else lambda value: from_data(annotation, value, name)
    if name == "event":
        return lambda value: read(without_address(value) if value.__class__ is dict else value)
    return read


def _time(as_datetime: bool, now: int | None) -> Any:
    if now is None:
        raise DataError("a function asks for 'now', but the host gave no time")
    return to_datetime(now) if as_datetime else now


def _wants_datetime(annotation: Any) -> bool:
    choices = union_members(annotation)
    return int not in choices and any(getattr(it, "__name__", "") in ("datetime", "AwareDatetime") for it in choices)


def _is_read_as_model(annotation: Any) -> bool:
    """Whether a parameter is given models in place of JSON data.

    Functions have always been given JSON where an annotation has only scalars, or allows a dict beside a dataclass.
    """
    models = [each for each in types_in(annotation) if is_model(each)]
    if any(hasattr(each, "model_validate") for each in models):
        return True
    plain = [get_origin(each) or each for each in union_members(annotation) if not types_in(each)]
    return bool(models) and not any(each in (dict, Mapping, Any) for each in plain)


def _layers(function: Any) -> Iterator[Any]:
    """A callable, and then each one that it stands for as a partial, a decorator's wrapper or a callable object."""
    for _ in range(_MAX_LAYERS):
        yield function
        if isinstance(function, partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif inspect.isroutine(function):
            return
        else:
            function = type(function).__call__


def _signature_of(function: Any) -> tuple[inspect.Signature, bool]:
    """What a function is called with, and whether a decorator may supply some of those parameters itself."""
    try:
        inner = inspect.signature(function)
    except ValueError:  # Some built-ins have no signature.
        return inspect.signature(lambda *args, **params: None), False
    outer = inner
    with suppress(ValueError):
        outer = inspect.signature(function, follow_wrapped=False)
    own = [each for each in outer.parameters.values() if each.kind not in _VARIADIC]
    if outer == inner:
        return outer, False
    if len(own) == len(outer.parameters):
        # A wrapper's own option is not filled in, unless the function inside asks for it too.
        options = [it for it in own if it.name in _ALWAYS_FILLED and it.default is not it.empty]
        kept = [it for it in own if it not in options or it.name in inner.parameters]
        return outer.replace(parameters=kept), False
    # This wrapper passes its arguments on to the function inside, and may need some for itself.
    needed = [each for each in own if each.name in _ALWAYS_FILLED and each.default is each.empty]
    added = [each.replace(kind=each.KEYWORD_ONLY) for each in needed if each.name not in inner.parameters]
    return inner.replace(parameters=sorted([*inner.parameters.values(), *added], key=lambda each: each.kind)), True


def _first_parameter(function: Any) -> str | None:
    """The name of what a function or method itself takes first by position. Its signature may be that of another."""
    function, position = (function.__func__, 1) if isinstance(function, MethodType) else (function, 0)
    code = function.__code__ if isinstance(function, FunctionType) else None
    return code.co_varnames[position] if code and code.co_argcount > position else None


class Callee:
    """A user's function. It gets copies, so that nothing it does can change a snapshot."""

    # Whether the fields that it assigns have been validated with the context's model by the time it returns.
    validates_context = False

    def __init__(self, function: Callable[..., Any], names: Mapping[str, Any] | None = None) -> None:
        """`names` are those that a postponed annotation may use, beside the names of the function's module."""
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        self.signature, self.is_decorated = _signature_of(function)
        parameters = self.signature.parameters.values()
        self.positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self.filled = tuple(each.name for each in named if self._is_filled(each))
        # The function, if it has no parameters at all.
        self.bare = None if parameters else function
        # By parameter, or under "return": the annotations that resolve, and the text of those that do not.
        self.annotations: dict[str, Any] = {}
        self.unresolved: dict[str, str] = {}
        written = {each.name: each.annotation for each in parameters} | {"return": self.signature.return_annotation}
        self._resolve({name: it for name, it in written.items() if it is not inspect.Parameter.empty}, names or {})
        self.models = {name: it for name, it in self.annotations.items() if name != "return" and _is_read_as_model(it)}
        self.converters = tuple((name, converter(name, self.models.get(name))) for name in self.filled)
        # The function, if all that it needs is a copy of the context as its one argument by position.
        is_simple = self.filled == ("context",) and not self.models and _first_parameter(function) == "context"
        self.of_context = function if is_simple else None

    def _is_filled(self, parameter: inspect.Parameter) -> bool:
        """Functions are older than `instance_id`, so one that may have it from elsewhere is not given it."""
        if parameter.name == "instance_id":
            return parameter.default is parameter.empty and not self.is_decorated
        return parameter.name in _ALWAYS_FILLED

    def _resolve(self, written: Mapping[str, Any], names: Mapping[str, Any]) -> None:
        *_, innermost = _layers(self.function)
        module = getattr(innermost, "__globals__", {})
        for name, annotation in written.items():
            try:
                holder = SimpleNamespace(__annotations__={name: annotation})
                self.annotations |= get_type_hints(holder, module, ChainMap(module, {**names}), include_extras=True)
            except Exception:
                self.unresolved[name] = str(annotation)

    def rebound(self, function: Any) -> Any:
        """What is bound when `function` replaces this callee's own."""
        return function

    def mismatch(self, count: int, keys: Collection[str] | None) -> str | None:
        """Why a call with `count` arguments and these keywords cannot bind. `None` for keys known only at run time."""
        given = {*(keys or ()), *(name for name in self.filled if name not in self.positional[:count])}
        return self.unfilled(count, given, keys or (), is_partial=keys is None)

    def unfilled(
        self, count: int, given: Collection[str], keys: Collection[str] = (), is_partial: bool = False
    ) -> str | None:
        """Why a call with `count` arguments and the keywords `given` cannot bind. `keys` are the chart's own."""
        bind = self.signature.bind_partial if is_partial or self.is_decorated else self.signature.bind
        try:
            bound = bind(*range(count), **dict.fromkeys(given)).arguments
        except TypeError as error:
            unknown = next((key for key in keys if key not in self.signature.parameters), None)
            near = suggest(unknown, self.signature.parameters) if unknown else None
            return f"{error}; {near or 'only ' + ', '.join(FILLED) + ' are filled in by name'}"
        for name, each in () if is_partial else self.signature.parameters.items():
            # What is still missing is left to a decorator, unless it looks like a slip.
            if name not in bound and each.default is each.empty and each.kind not in _VARIADIC:
                for near in difflib.get_close_matches(name, set(FILLED) - {*given, name}, 1, 0.8):
                    return f"nothing fills {name!r}; did you mean {near!r}? If a decorator does, give it a default"
        return None

    def call_with(self, *args: Any, name: str) -> Any:
        """Call it with exactly these arguments. The last is data called `name`, for which it may declare a model."""
        model = self.models.get(self.positional[len(args) - 1]) if len(args) <= len(self.positional) else None
        return self.function(*args[:-1], converter(name, model)(args[-1]))

    def call(self, args: Sequence[Any], params: Any, scope: Any) -> Any:
        """`scope` has an attribute for each name in `FILLED`."""
        if params.__class__ is not dict:
            args, params = [*args, params], {}
        if not (args or params):
            return self.call_in(scope)
        models, taken = self.models, self.positional[: len(args)] if args else ()
        keywords = copy(params) if params else {}
        values = [copy(value) for value in args] if args else []
        for name, model in models.items():
            if name in taken:
                values[taken.index(name)] = from_data(model, values[taken.index(name)], name)
            elif name in keywords and name not in ("deps", "effect"):
                keywords[name] = from_data(model, keywords[name], name)
        for name, convert in self.converters:
            if name not in keywords and name not in taken:
                keywords[name] = convert(getattr(scope, name))
        return self.function(*values, **keywords)

    def call_in(self, scope: Any) -> Any:
        """As `call`, where the chart gives no arguments of its own."""
        keywords = {}
        for name, convert in self.converters:
            keywords[name] = convert(getattr(scope, name))
        return self.function(**keywords)
