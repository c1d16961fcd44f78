"""Users' pydantic models and dataclasses: what they declare, and reading JSON data as them."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from inspect import getattr_static
from pathlib import PurePath
from types import GenericAlias, UnionType
from typing import Any, ClassVar, Protocol, Union, get_args, get_origin
from uuid import UUID

from perdure.errors import DataError, path_text

# The standard library's values whose JSON form is plain.
SCALARS = (Decimal, date, time, timedelta, UUID, Enum, PurePath)
# The field that says which detached sub-machine an event came from.
SENDER = "xstate.sender"
# The field that has a flat message's name for its instance, as `{"job_id": 7}`. Only a table's bare name reads it.
ADDRESS = "xstate.address"


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _PydanticModel(Protocol):
    def model_dump_json(self) -> str: ...


Record = _Dataclass | _PydanticModel
# An event as a caller may give it.
AnyEvent = str | Enum | Mapping[str, Any] | Record


def is_model(annotation: Any) -> bool:
    """Whether this is a pydantic model or a dataclass, and not an instance of one."""
    return isinstance(annotation, type) and (is_pydantic(annotation) or dataclasses.is_dataclass(annotation))


def is_pydantic(model: type) -> bool:
    return hasattr(model, "model_validate")


def allows_extra(model: Any) -> bool:
    return bool(getattr(model, "model_config", {}).get("extra") == "allow")


def union_members(annotation: Any) -> tuple[Any, ...]:
    """The types that a union allows, or else the annotation alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def types_in(annotation: Any) -> list[type]:
    """The models and scalars in an annotation such as `list[Order] | None`. JSON has to be read to give these."""
    if is_model(annotation) or (isinstance(annotation, type) and issubclass(annotation, SCALARS)):
        return [annotation]
    parts = (get_origin(annotation), *get_args(annotation)) if get_origin(annotation) else ()
    return [found for part in parts for found in types_in(part)]


@lru_cache(maxsize=1000)
def field_keys(model: Any) -> dict[str, str]:
    """For each of a model's fields, the key under which it is read from JSON."""
    described = getattr(model, "__pydantic_fields__", None) or getattr(model, "model_fields", {})
    names = described if is_pydantic(model) else [each.name for each in dataclasses.fields(model)]
    aliases = {name: getattr(described.get(name), "validation_alias", None) for name in names}
    first = {name: getattr(alias, "choices", [alias])[0] for name, alias in aliases.items()}
    return {name: alias if isinstance(alias, str) else name for name, alias in first.items()}


@lru_cache(maxsize=1000)
def computed_keys(model: Any) -> frozenset[str]:
    return frozenset(getattr(model, "model_computed_fields", ()))


@lru_cache(maxsize=1000)
def event_type(model: Any) -> str:
    """The class's name, unless it has a class variable `type` or a field `type` that allows one value."""
    if "type" not in field_keys(model):
        declared = getattr(model, "type", None)
        return str(as_text(declared) if isinstance(declared, str | Enum) else model.__name__)
    schema = adapter(model).json_schema()
    if "$ref" in schema:  # The model contains itself.
        schema = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    field = schema.get("properties", {}).get("type", {})
    declared = field.get("const", field.get("default"))
    if not isinstance(declared, str):
        fix = "rename that field, or give it one value, as in type: Literal['PAY'] = 'PAY'"
        raise DataError(f"{model.__name__} cannot be an event, since its field 'type' is the event's own; {fix}")
    return declared


@lru_cache(maxsize=1000)
def adapter(annotation: Any) -> Any:
    from pydantic import PydanticUserError, TypeAdapter  # It is slow to import, and many charts have no model.

    with suppress(PydanticUserError):
        return TypeAdapter(annotation)
    return TypeAdapter(annotation, config={"arbitrary_types_allowed": True})


def readable(annotation: Any) -> Any:
    """The type as which JSON is read for this annotation, or `None` if it names none, as a protocol does not."""
    try:
        return _readable(annotation)
    except TypeError:  # It cannot be hashed.
        return None


@lru_cache(maxsize=1000)
def _readable(annotation: Any) -> Any:
    from pydantic import BaseModel, PydanticUserError, TypeAdapter

    if get_origin(annotation) in (Sequence, Collection, Iterable, Iterator):
        annotation = GenericAlias(list, get_args(annotation))
    if annotation in (None, Any, object) or BaseModel in types_in(annotation):
        return None
    with suppress(PydanticUserError):
        TypeAdapter(annotation)
        return annotation
    return None


def without_address(event: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in event.items() if key != ADDRESS} if ADDRESS in event else event


def from_data(annotation: Any, value: Any, name: str) -> Any:
    """Read JSON data as a model, or as a type such as `list[Order]`. `name` is what an error calls the value."""
    try:
        if name == "event" and isinstance(value, dict):
            value = value.copy()
            for key in _hidden_keys(annotation):
                value.pop(key, None)
        return reader(annotation)(value)
    except Exception as error:  # Pydantic passes on whatever a validator raises.
        raise misfit(annotation, value, name, error) from None


def misfit(annotation: Any, value: Any, name: str, error: Exception) -> DataError:
    """The error for a value that an annotation's `reader` has refused."""
    faults: list[Any] = getattr(error, "errors", list)()
    reasons = "; ".join(f"{'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}" for fault in faults)
    wanted = " or ".join(each.__name__ for each in types_in(annotation)) or type_name(annotation)
    return DataError(f"{name} does not fit {wanted}: {reasons or repr(error)}", fields_of(faults, value))


@lru_cache(maxsize=1000)
def _hidden_keys(annotation: Any) -> tuple[str, ...]:
    """The keys of an event that its model is not shown."""
    has_type = any("type" in field_keys(each) for each in types_in(annotation) if is_model(each))
    return (SENDER, ADDRESS) if has_type else (SENDER, ADDRESS, "type")


@lru_cache(maxsize=1000)
def reader(annotation: Any) -> Callable[[Any], Any]:
    """What reads JSON data as an annotation, and raises what pydantic does.

    The data is validated as text, since a strict model would refuse a date given as Python text. Pydantic's methods
    take as long to pass their options on as a small model takes to validate, so its validator is called directly,
    unless a model overrides the method. The validator is looked up each time, since a rebuild replaces it.
    """
    from pydantic_core import to_json

    model: Any = annotation
    if not (isinstance(annotation, type) and is_pydantic(annotation)):
        adapted = adapter(annotation)
        return lambda value: adapted.validator.validate_json(to_json(value))
    if overrides_reading(model):
        return lambda value: model.model_validate_json(to_json(value))
    return lambda value: model.__pydantic_validator__.validate_json(to_json(value))


def overrides_reading(model: type) -> bool:
    from pydantic import BaseModel

    name = "model_validate_json"
    return getattr_static(model, name, None) is not getattr_static(BaseModel, name)


def fields_of(faults: Iterable[Mapping[str, Any]], value: Any) -> dict[str, str]:
    """Pydantic's faults by their paths in `value`. Its own paths also name the members of unions, which data lacks."""
    reasons: dict[str, dict[str, None]] = {}
    for fault in faults:
        keys, inner = [], value
        for position, key in enumerate(fault["loc"], 1):
            if (isinstance(inner, dict) and key in inner) or (isinstance(inner, list) and key in range(len(inner))):
                keys.append(key)
                inner = inner[key]
            elif position == len(fault["loc"]) and fault["type"].startswith("missing"):
                keys.append(key)
        reasons.setdefault(path_text(keys), {})[fault["msg"]] = None
    return {path: "; ".join(each) for path, each in reasons.items()}


def type_name(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def as_text(value: Any) -> Any:
    """The text that an enum, a whole number or a `UUID` stands for as a name. Anything else is left as it is."""
    if isinstance(value, Enum):
        return as_text(value.value)
    if isinstance(value, str):
        return str.__str__(value)
    is_number = isinstance(value, int) and not isinstance(value, bool) and value.bit_length() < 2000
    return str(value) if is_number or isinstance(value, UUID) else value
