"""Users' pydantic models and dataclasses, as JSON data and back.

What is stored has to read back as what was given. Pydantic's own dump does not always do so: it hides secrets, leaves
excluded fields out, and writes a `Decimal` in a field of type `Any` as text. So every dump is read back and compared.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, lru_cache
from typing import Any, ClassVar, Protocol, get_args, get_origin, is_typeddict
from uuid import UUID

from perdure.errors import DataError, path_text

# The standard library's values whose JSON form is plain.
SCALARS = (Decimal, date, time, timedelta, UUID, Enum)
# The field that says which detached sub-machine an event came from.
SENDER = "xstate.sender"

_JSON = (str, int, float, bool, type(None), list, dict)


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _PydanticModel(Protocol):
    def model_dump_json(self) -> str: ...


Record = _Dataclass | _PydanticModel
# An event as a caller may give it.
AnyEvent = str | Mapping[str, Any] | Record


def is_model(annotation: Any) -> bool:
    """Whether this is a pydantic model or a dataclass, and not an instance of one."""
    return isinstance(annotation, type) and (_is_pydantic(annotation) or dataclasses.is_dataclass(annotation))


def _is_pydantic(model: type) -> bool:
    return hasattr(model, "model_validate")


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
    names = described if _is_pydantic(model) else [each.name for each in dataclasses.fields(model)]
    aliases = {name: getattr(described.get(name), "validation_alias", None) for name in names}
    first = {name: getattr(alias, "choices", [alias])[0] for name, alias in aliases.items()}
    return {name: alias if isinstance(alias, str) else name for name, alias in first.items()}


@lru_cache(maxsize=1000)
def event_type(model: Any) -> str:
    """The class's name, unless it has a class variable `type` or a field `type` that allows one value."""
    if "type" not in field_keys(model):
        declared = getattr(model, "type", None)
        return str.__str__(declared if isinstance(declared, str) else model.__name__)
    field = adapter(model).json_schema().get("properties", {}).get("type", {})
    declared = field.get("const", field.get("default"))
    if not isinstance(declared, str):
        fix = "rename that field, or give it one value, as in type: Literal['PAY'] = 'PAY'"
        raise DataError(f"{model.__name__} cannot be an event, since its field 'type' is the event's own; {fix}")
    return declared


@cache
def adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter  # It is slow to import, and many charts have no model.

    has_own_config = is_model(get_origin(annotation) or annotation) or is_typeddict(annotation)
    return TypeAdapter(annotation, config=None if has_own_config else {"arbitrary_types_allowed": True})


def from_data(annotation: Any, value: Any, name: str) -> Any:
    """Read JSON data as a model, or as a type such as `list[Order]`. `name` is what an error calls the value."""
    from pydantic_core import to_json

    if name == "event" and isinstance(value, dict):
        has_type = any("type" in field_keys(each) for each in types_in(annotation) if is_model(each))
        value = {key: member for key, member in value.items() if key != SENDER and (has_type or key != "type")}
    try:
        # It is validated as JSON, since a strict model would refuse a date given as Python text.
        return adapter(annotation).validate_json(to_json(value))
    except Exception as error:  # Pydantic passes on whatever a validator raises.
        faults: list[Any] = getattr(error, "errors", list)()
        reasons = "; ".join(f"{'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}" for fault in faults)
        wanted = " or ".join(each.__name__ for each in types_in(annotation)) or _name_of(annotation)
        fields = {path_text(fault["loc"]): fault["msg"] for fault in faults}
        raise DataError(f"{name} does not fit {wanted}: {reasons or repr(error)}", fields) from None


def _name_of(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def contents(value: Any) -> Any:
    """A value in a form that can be compared. A model's own `==` may look at too little, or at private attributes."""
    kind = value.__class__
    if kind is str or kind is int or value is None:
        return value
    if isinstance(value, list | tuple):
        return [contents(member) for member in value]
    if isinstance(value, datetime):
        return value.isoformat()  # Python takes a time in the hour that repeats for unequal to that in any other zone.
    members = _members(value)
    return value if members is None else {key: contents(member) for key, member in members.items()}


def _members(value: Any) -> Mapping[Any, Any] | None:
    """A mapping's members, or a model's fields by their keys."""
    if isinstance(value, dict):
        return value
    if not is_model(model := value.__class__):
        return None
    fields = {key: getattr(value, name, None) for name, key in field_keys(model).items()}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def dump(value: Any, annotation: Any, name: str) -> Any:
    """Pydantic's own JSON form of a value, which need not read back the same."""
    try:
        return adapter(annotation).dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
    except Exception as error:
        raise DataError(f"{name} is a {_name_of(annotation)}, which cannot be written as JSON: {error}") from None


def to_data(value: Any, annotation: Any, name: str, stored: Mapping[str, Any] | None = None) -> Any:
    """The JSON data that reads back as `value`, once that has been validated.

    `stored` is the data that an earlier state of the value was read from. The fields that have not changed keep it.
    """
    form = dump(value, annotation, name)
    try:
        if contents(from_data(annotation, form, name)) == contents(value):
            return form
    except DataError:
        pass  # The fields themselves may still fit, and otherwise give the better message.
    before = contents(from_data(annotation, stored, name)) if stored else {}

    def written(it: Any) -> Any:
        plain = _plain(it)
        if not stored:
            return plain
        now = contents(it)
        return plain | {key: stored[key] for key in stored.keys() & now.keys() if before.get(key) == now[key]}

    valid = from_data(annotation, written(value), name)
    for keys, was in _losses(value, valid, ()):
        _refuse(name, keys, f"is a {type(was).__name__}, which would not come back as one; declare that as its type")
    form = written(valid)
    for keys, _ in _differences(valid, from_data(annotation, form, name), ()):
        _refuse(name, keys, "changes each time that it is validated, so it would not come back as it is")
    return form


def _refuse(name: str, keys: tuple[Any, ...], reason: str) -> None:
    raise DataError(f"{path_text(keys, name)} {reason}", {path_text(keys): reason})


def _plain(value: Any) -> Any:
    """A value's JSON form as its fields hold it, without its serialisers."""
    from pydantic_core import to_jsonable_python

    if hasattr(value, "get_secret_value"):
        return _plain(value.get_secret_value())
    if getattr(value, "__pydantic_root_model__", False):
        return _plain(value.root)
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if (members := _members(value)) is not None:
        value = {key: _plain(member) for key, member in members.items()}
    return to_jsonable_python(value, serialize_unknown=True, bytes_mode="utf8")


def _differences(old: Any, new: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, Any]]]:
    """The innermost places at which two values differ."""
    if contents(old) == contents(new):
        return
    olds, news = (dict(enumerate(it)) if isinstance(it, list | tuple) else _members(it) for it in (old, new))
    if olds is None or news is None or olds.keys() != news.keys():
        yield keys, (old, new)
    else:
        for key in olds:
            yield from _differences(olds[key], news[key], (*keys, key))


def _losses(given: Any, valid: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Where validation did not convert a value but lost its type, as `Any` and a base class do."""
    for place, (old, new) in _differences(given, valid, keys):
        is_poorer = new.__class__ in _JSON or isinstance(old, new.__class__)
        if old.__class__ not in _JSON and old.__class__ is not new.__class__ and is_poorer:
            yield place, old


def as_event(event: Any) -> Any:
    """An event as a mapping, if it was given as its type or as a model. Anything else is left for a check to refuse."""
    if isinstance(event, str):
        return {"type": str.__str__(event)}
    if is_model(event):
        raise DataError(f"{event.__name__} is a class, and an event is one of its instances; write {event.__name__}(…)")
    if is_model(model := event.__class__):
        fields = to_data(event, model, "event")
        if not isinstance(fields, dict):
            raise DataError(f"{model.__name__} cannot be an event, since it has no fields of its own")
        return {"type": event_type(model)} | fields | {"type": event_type(model)}
    return event
