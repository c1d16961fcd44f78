"""Calling a user's function with what its parameters ask for."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeGuard, get_type_hints

from perdure.chart.data import check, copy
from perdure.chart.durations import to_datetime
from perdure.chart.problems import suggest
from perdure.chart.records import from_data, types_in
from perdure.errors import DataError, Failure

FILLED = ("context", "event", "input", "now", "deps", "effect")
_MAX_MESSAGE = 10_000


@dataclass(slots=True)
class EffectInfo:
    """What an action or invoked function is given if it has a parameter named `effect`.

    Attributes:
        id: `i:j` for effect `j` of transition `i`. It is the same in every attempt.
        idempotency_key: The same in every attempt, and unique to this effect of this instance.
        attempt: The number of this attempt, from 1.
        instance_id: The id of the instance.
        cancelled: Turns true when the work is no longer wanted. A long plain function should check it and return.

    Example:
        ```python
        def charge(input, effect):
            return bank.charge(input["cents"], idempotency_key=effect.idempotency_key)
        ```
    """

    id: str
    idempotency_key: str
    attempt: int = 1
    instance_id: str | None = None
    cancelled: bool = False


class ContextError(DataError):
    """A function was not called, since the context does not fit its model. That is no failure of its work."""


def failure_data(error: BaseException) -> dict[str, Any]:
    """Any exception as `event.error`. This never fails, whatever the exception holds."""

    def as_text(value: Any) -> str:
        try:
            return str(value)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
        except Exception:
            return f"<a {type(value).__name__} that cannot be printed>"

    if not _is_failure(error):
        return {"type": type(error).__name__, "message": as_text(error), "data": None}
    try:
        data = check(error.data, "data")
    except DataError:
        data = as_text(error.data)
    return {"type": as_text(error.type), "message": as_text(error.message), "data": data}


def as_failure(error: Mapping[str, Any]) -> Failure:
    return Failure(error.get("message", ""), error.get("type"), error.get("data"))


def is_retryable(error: BaseException) -> bool:
    return error.retry if _is_failure(error) else True


def _is_failure(error: BaseException) -> TypeGuard[Failure]:
    """A subclass that never called `Failure.__init__` is an exception like any other."""
    return isinstance(error, Failure) and all(hasattr(error, name) for name in ("type", "message", "data", "retry"))


def argument(name: str, value: Any, annotation: Any) -> Any:
    """What a parameter is given for a value of the chart's. `annotation` is `None` unless JSON has to be read as it."""
    if name == "now":
        if value is None:
            raise DataError("a function asks for 'now', but the host gave no time")
        return to_datetime(value) if annotation is datetime else value
    if name in ("deps", "effect"):
        return value
    return copy(value) if annotation is None else from_data(annotation, value, name)


class Callee:
    """A user's function. It gets copies, so that nothing it does can change a snapshot."""

    # Whether the fields that it assigns have been validated with the context's model by the time it returns.
    validates_context = False

    def __init__(self, function: Callable[..., Any], names: Mapping[str, Any] | None = None) -> None:
        """`names` are those that a postponed annotation may use, beside the names of the function's module."""
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        try:
            self.signature = inspect.signature(function)
        except ValueError:  # Some built-ins have no signature.
            self.signature = inspect.signature(lambda *args, **params: None)
        parameters = self.signature.parameters.values()
        self.positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self.filled = tuple(each.name for each in named if each.name in FILLED)
        # The function, if it has no parameters at all.
        self.bare = None if parameters else function
        # By parameter, or under "return": the annotations that resolve, and the text of those that do not.
        self.annotations: dict[str, Any] = {}
        self.unresolved: dict[str, str] = {}
        written = {each.name: each.annotation for each in parameters} | {"return": self.signature.return_annotation}
        self._resolve({name: it for name, it in written.items() if it is not inspect.Parameter.empty}, names or {})
        self.models = {name: it for name, it in self.annotations.items() if name != "return" and types_in(it)}
        self.takes_only_context = self.filled == ("context",) and not self.models

    def _resolve(self, written: Mapping[str, Any], names: Mapping[str, Any]) -> None:
        function = inspect.unwrap(self.function.func if isinstance(self.function, partial) else self.function)
        module = getattr(function if inspect.isroutine(function) else type(function).__call__, "__globals__", {})
        for name, annotation in written.items():
            try:
                holder = SimpleNamespace(__annotations__={name: annotation})
                self.annotations |= get_type_hints(holder, module, ChainMap(module, {**names}), include_extras=True)
            except Exception:
                self.unresolved[name] = str(annotation)

    def rebound(self, function: Any) -> Any:
        """What is bound when `function` replaces this callee's own."""
        return function

    def check_context(self, context: Mapping[str, Any]) -> None:
        """Raise a `DataError` if the function could not be given this context."""
        if "context" in self.filled and "context" in self.models:
            from_data(self.models["context"], context, "context")

    def mismatch(self, count: int, keys: Collection[str] | None) -> str | None:
        """Why a call with `count` arguments and these keywords cannot bind. `None` for keys known only at run time."""
        given = {*(keys or ()), *(name for name in self.filled if name not in self.positional[:count])}
        return self.unfilled(count, given, keys or (), is_partial=keys is None)

    def unfilled(
        self, count: int, given: Collection[str], keys: Collection[str] = (), is_partial: bool = False
    ) -> str | None:
        """Why a call with `count` arguments and the keywords `given` cannot bind. `keys` are the chart's own."""
        # A decorator may supply parameters itself, while its wrapper shows the signature of the function inside.
        is_partial = is_partial or hasattr(self.function, "__wrapped__")
        try:
            (self.signature.bind_partial if is_partial else self.signature.bind)(*range(count), **dict.fromkeys(given))
        except TypeError as error:
            unknown = next((key for key in keys if key not in self.signature.parameters), None)
            near = suggest(unknown, self.signature.parameters) if unknown else None
            return f"{error}; {near or 'only ' + ', '.join(FILLED) + ' are filled in by name'}"
        return None

    def call(self, args: Sequence[Any], params: Any, scope: Any) -> Any:
        """`scope` has an attribute for each name in `FILLED`."""
        if params.__class__ is not dict:
            args, params = [*args, params], {}
        if not (args or params or self.filled):
            return self.function()
        models, taken = self.models, self.positional[: len(args)] if args else ()
        keywords = copy(params) if params else {}
        values = [copy(value) for value in args] if args else []
        for name, model in models.items():
            if name in taken:
                values[taken.index(name)] = from_data(model, values[taken.index(name)], name)
            elif name in keywords:
                keywords[name] = from_data(model, keywords[name], name)
        for name in self.filled:
            if name not in keywords and name not in taken:
                keywords[name] = argument(name, getattr(scope, name), models.get(name))
        return self.function(*values, **keywords)
