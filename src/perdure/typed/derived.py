"""What a typed chart derives from its context: its tenant, priority, indexed fields and correlation keys."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NewType, Union, get_args, get_origin, get_type_hints

from perdure.chart.model import FieldType
from perdure.chart.problems import choices
from perdure.chart.records import field_keys, is_model
from perdure.typed.document import refuse

# Fields by their own names, or else by name a field or an expression.
Named = Iterable[str] | Mapping[str, str]

_TYPES: dict[FieldType, tuple[type, ...]] = {"text": (str,), "number": (int, float, Decimal), "time": (date,)}


def expression(model: type, given: Any) -> Any:
    """A field's name stands for the expression that reads it."""
    if callable(given):
        refuse("expected a field's name or an expression, not a function", "keep the function's result in a field")
    if not (isinstance(given, str) and given.isidentifier()):
        return int(given) if isinstance(given, int) else given
    if given not in (keys := field_keys(model)):
        refuse(f"{model.__name__} has no field {given!r}", choices(given, keys))
    return f"context[{keys[given]!r}]"


def _by_name(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(sorted(given.items(), key=str))
    names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    # The order of a set differs between processes, and would change the chart's hash.
    return {str(name): name for name in sorted(names, key=str)}


def _classes(annotation: Any) -> set[Any]:
    if get_origin(annotation) is Annotated:
        return _classes(get_args(annotation)[0])
    if isinstance(annotation, NewType):
        return _classes(annotation.__supertype__)
    if get_origin(annotation) is Literal or (isinstance(annotation, type) and issubclass(annotation, Enum)):
        values = get_args(annotation) or list(annotation)
        return {type(each.value if isinstance(each, Enum) else each) for each in values} - {NoneType}
    if get_origin(annotation) in (Union, UnionType):
        return {each for member in get_args(annotation) for each in _classes(member)} - {NoneType}
    return {get_origin(annotation) or annotation}


def _type_of(model: Any, field: Any) -> FieldType | None:
    """How a field's values compare, if its annotation says."""
    hints = {name: each.annotation for name, each in getattr(model, "model_fields", {}).items()}
    with suppress(NameError):
        hints = hints or get_type_hints(model)
    classes = _classes(hints.get(field) if isinstance(field, str) else None)
    if any(is_model(each) or each in (list, tuple, set, frozenset, dict) for each in classes):
        refuse(
            f"the field {field!r} has more than one value", f"use an expression, as in {{'id': 'context.{field}.id'}}"
        )
    if timedelta in classes:
        refuse(f"the field {field!r} is a duration, which is stored as text", "index a deadline or a number instead")
    if bool in classes or not all(isinstance(each, type) for each in classes):
        return None
    return next((name for name, bases in _TYPES.items() if all(issubclass(it, bases) for it in classes)), None)


def index(model: type, given: Named) -> dict[str, Any] | None:
    fields = {name: (expression(model, it), _type_of(model, it)) for name, it in _by_name(given).items()}
    return {name: {"value": value, "type": type} if type else value for name, (value, type) in fields.items()} or None


def correlation_keys(model: type, given: Named) -> dict[str, Any] | None:
    return {name: expression(model, it) for name, it in _by_name(given).items()} or None
