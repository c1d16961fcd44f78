"""Telling a caller which argument has the wrong type, by the annotations of the public call.

A call may take more than its annotations say, such as a `UUID` for an id. So most arguments are judged only after the
call has failed with one of Python's own errors. Functions and perdure's own objects are judged before it, since a call
may only keep them for later. The calls that are made for every event check their arguments themselves, and have no
wrapper.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, wraps
from types import NoneType, SimpleNamespace
from typing import Any, Literal, TypeVar, Unpack, cast, get_args, get_origin, get_type_hints

from perdure.chart.data import kind_name
from perdure.chart.records import union_members
from perdure.errors import PerdureError, UsageError

Call = TypeVar("Call", bound=Callable[..., Any])

_PYTHONS_OWN = (TypeError, AttributeError, LookupError, ValueError)
_NOUNS: dict[Any, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    NoneType: "None",
    dict: "a dict",
    Mapping: "a mapping",
    Iterable: "a list",
    Callable: "a function",
}


class WrongTypeError(UsageError, TypeError):
    """An argument has the wrong type. Callers catch `UsageError`, or else the `TypeError` that Python would raise."""


def _class_of(annotation: Any) -> Any:
    return str if get_origin(annotation) is Literal else get_origin(annotation) or annotation


def _is_instance(value: Any, kind: Any) -> bool:
    if kind is Any or kind is bool or not isinstance(kind, type):
        return True
    if getattr(kind, "_is_protocol", False):
        return all(hasattr(value, name) for name in vars(kind) if not name.startswith("_"))
    return isinstance(value, int | float if kind is float else kind)


def _is_kept(annotation: Any) -> bool:
    """Whether this is a function or one of perdure's own objects."""
    if _class_of(annotation) is Mapping:
        return _is_kept(get_args(annotation)[1])
    kinds = [_class_of(each) for each in union_members(annotation) if each is not NoneType]
    return all(kind is Callable or getattr(kind, "__module__", "").startswith("perdure.") for kind in kinds)


def _noun(kind: Any) -> str:
    name = getattr(kind, "__name__", str(kind))
    if name == "Machine":
        return "a machine (from perdure.load or perdure.Chart)"
    return _NOUNS.get(kind) or f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"


def _faults(name: str, value: Any, annotation: Any) -> Iterator[str]:
    """Why a value, or a member of it, is not of the type. An iterator is not looked into, which would use it up."""
    fitting = [each for each in union_members(annotation) if _is_instance(value, _class_of(each))]
    if not fitting:
        wanted = " or ".join(dict.fromkeys(_noun(_class_of(each)) for each in union_members(annotation)))
        yield f"{name}: expected {wanted}, not {kind_name(value)}"
    elif len(fitting) == 1 and (inner := get_args(fitting[0])):
        if _class_of(fitting[0]) is Mapping:
            for key, member in value.items():
                yield from _faults(f"a key of {name}", key, inner[0])
                yield from _faults(f"{name}[{key!r:.60}]", member, inner[1])
        elif _class_of(fitting[0]) is Iterable and not isinstance(value, Iterator):
            for index, member in enumerate(value):
                yield from _faults(f"{name}[{index}]", member, inner[0])


def checks_arguments(call: Call) -> Call:
    """A decorator for a public function or method, which raises `WrongTypeError` for an argument of the wrong type."""
    title = call.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @cache
    def declared(only_kept: bool) -> tuple[list[str], dict[str, Any]]:
        """The names of the parameters that can be given by position, and each parameter's type."""
        parameters = inspect.signature(call).parameters.values()
        # The result's annotation may name what is imported only for type checkers.
        written = {name: it for name, it in call.__annotations__.items() if name != "return"}
        types = get_type_hints(SimpleNamespace(__annotations__=written), call.__globals__)
        for each in parameters:
            if each.kind is each.VAR_KEYWORD and get_origin(types[each.name]) is Unpack:
                types |= get_type_hints(get_args(types.pop(each.name))[0])
        names = [each.name for each in parameters if each.kind <= each.VAR_POSITIONAL]
        return names, {name: it for name, it in types.items() if not only_kept or _is_kept(it)}

    def check(args: tuple[Any, ...], options: dict[str, Any], error: Exception | None) -> None:
        if isinstance(error, PerdureError):
            return
        names, types = declared(error is None)
        for name, value in (*zip(names, args, strict=False), *options.items()) if types else ():
            # Where `None` is allowed, calls have always taken `False` or `{}` for it too.
            if name in types and (error or not (NoneType in union_members(types[name]) and _is_empty(value))):
                for fault in _faults(name, value, types[name]):
                    raise WrongTypeError(f"{title}(): {fault}") from error

    @wraps(call)
    def checked(*args: Any, **options: Any) -> Any:
        check(args, options, None)
        try:
            return call(*args, **options)
        except _PYTHONS_OWN as error:
            check(args, options, error)
            raise

    @wraps(call)
    async def checked_async(*args: Any, **options: Any) -> Any:
        check(args, options, None)
        try:
            return await call(*args, **options)
        except _PYTHONS_OWN as error:
            check(args, options, error)
            raise

    return cast(Call, checked_async if inspect.iscoroutinefunction(call) else checked)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, int | str | list | tuple | dict) and not value)
