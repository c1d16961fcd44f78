"""Users' pydantic models and dataclasses as JSON data.

What is stored has to read back as what was given. Pydantic's own dump does not always do so: it hides secrets, leaves
excluded fields out, and writes a `Decimal` in a field of type `Any` as text. So a dump is read back and compared,
unless `exactness.py` can tell how that would end. This follows every update of a typed chart, so whatever depends only
on a class is worked out once for it.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, NoReturn, get_type_hints

from perdure.chart.exactness import exact_writer
from perdure.chart.records import (
    adapter,
    as_text,
    computed_keys,
    event_type,
    field_keys,
    from_data,
    is_model,
    is_pydantic,
    type_name,
)
from perdure.errors import DataError, path_text

_SEQUENCES = (list, tuple, deque)
# The key under which `contents` gives a model's class.
_CLASS = "__class__"
# Each of these is equal only to a value of its own class, among the forms that `contents` gives.
_OWN_CONTENTS = frozenset({str, int, type(None)})


def contents(value: Any) -> Any:
    """A value in a form that is equal only to that of the same value of the same type.

    Python's own `==` takes an enum for its value, and a model's may look at too little, or at private attributes.
    """
    kind = value.__class__
    return value if kind in _OWN_CONTENTS else _contents_reader(kind)(value)


@lru_cache(maxsize=1000)
def _contents_reader(kind: Any) -> Callable[[Any], Any]:
    """What gives the `contents` of a class's instances."""
    origin = _origin(kind)
    if issubclass(kind, dict):
        return lambda value: {(_kind(key), key): contents(member) for key, member in value.items()}
    if issubclass(kind, _SEQUENCES):
        return lambda value: (kind, [contents(member) for member in value])
    if issubclass(kind, set | frozenset):
        return lambda value: (kind, {member: contents(member) for member in value})
    if issubclass(kind, datetime):
        # Python takes a time in the hour that repeats for unequal to that in any other zone.
        return lambda value: (datetime, value.isoformat())
    read_members = _members_reader(kind)
    if read_members is None:
        return lambda value: (origin, str(value) if kind is Decimal else value)

    def of_members(value: Any) -> dict[Any, Any]:
        found = {_CLASS: origin}
        for key, member in read_members(value).items():
            found[key] = member if member.__class__ in _OWN_CONTENTS else contents(member)
        return found

    return of_members


def _kind(value: Any) -> Any:
    return _origin(value.__class__)


@lru_cache(maxsize=1000)
def _origin(kind: Any) -> Any:
    """A class, which for a generic model is the same with and without its parameters."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """A mapping's members, a sequence's by their positions, or a model's fields by their keys."""
    read_members = _members_reader(value.__class__)
    return None if read_members is None else read_members(value)


@lru_cache(maxsize=1000)
def _members_reader(kind: Any) -> Callable[[Any], Mapping[Any, Any]] | None:
    if issubclass(kind, Mapping):
        return lambda value: value
    if issubclass(kind, _SEQUENCES):
        return lambda value: dict(enumerate(value))
    if not is_model(kind):
        return None
    keys = tuple(field_keys(kind).items())

    def fields(value: Any) -> dict[str, Any]:
        found = {}
        for name, key in keys:
            found[key] = getattr(value, name, None)
        extra = getattr(value, "__pydantic_extra__", None)
        return found | extra if extra else found

    return fields


def dump(value: Any, annotation: Any, name: str, round_trip: bool = True) -> Any:
    """Pydantic's own JSON form of a value, which need not read back the same. `round_trip` omits computed fields."""
    try:
        if not round_trip and is_pydantic(value.__class__):
            return value.model_dump(mode="json", by_alias=True)  # A model may override it.
        serializer = adapter(annotation).serializer  # Calling it directly takes half the time of `dump_python`.
        return serializer.to_python(value, mode="json", by_alias=True, round_trip=round_trip, warnings=False)
    except Exception as error:
        raise DataError(f"{name} is a {type_name(annotation)}, which cannot be written as JSON: {error}") from None


def model_data(value: Any, name: str) -> Any:
    """The JSON data of a model's instance. That of a generic dataclass has its parameters only as an attribute."""
    return to_data(value, getattr(value, "__orig_class__", value.__class__), name)


def to_data(value: Any, annotation: Any, name: str, stored: Mapping[str, Any] | None = None) -> Any:
    """The JSON data that reads back as `value`, or as its fields' declared types convert it.

    With `stored`, the value is a draft that was read from that data and then changed, so its validators may amend it.
    """
    with suppress(TypeError):  # An annotation that cannot be hashed is refused below.
        if (form := exact_writer(annotation)(value)) is not None:
            return form
    try:
        form = dump(value, annotation, name)
        is_exact = contents(from_data(annotation, form, name)) == contents(value)
    except DataError:
        is_exact = False  # The fields themselves may still fit, and otherwise give the better message.
    try:
        form = form if is_exact else _from_fields(value, annotation, name, stored)
    except RecursionError:
        raise DataError(f"{name} nests too deeply, or contains itself") from None
    # An input's computed fields are stored with it, so they have to follow a change.
    if stored and (declared := computed_keys(annotation)) and (computed := stored.keys() & declared):
        fresh = dump(from_data(annotation, form, name), annotation, name, round_trip=False)
        form |= {key: fresh[key] for key in fresh if key in computed}
    return form


def _from_fields(value: Any, annotation: Any, name: str, stored: Mapping[str, Any] | None) -> Any:
    """As `to_data`, where pydantic's own form will not do. A draft's unchanged fields keep their stored form."""
    original = None if stored is None else from_data(annotation, stored, name)
    before = {} if stored is None else contents(original)

    def written(it: Any) -> Any:
        plain = _plain(it, name, ())
        if not stored:
            return plain
        now = contents(it)
        return plain | {key: stored[key] for key in stored.keys() & now.keys() if before.get(key) == now[key]}

    valid = from_data(annotation, written(value), name)
    for keys, old, new in _differences(value, valid, (), annotation):
        if _is_set_in_vain(value, original, keys):
            _refuse(name, keys, "is in a field with init=False, which cannot be read back; remove that option")
        if _kind(old) is not _kind(new) and not (stored is not None and (old is None or new is None)):
            kinds = f"is a {_kind(old).__name__}, which would come back as a {_kind(new).__name__}"
            _refuse(name, keys, f"{kinds}; declare a type that tells them apart")
        if stored is None:
            _refuse(name, keys, "would be changed when it is read, so it would not come back as it is")
    form = written(valid)
    for keys, _, _ in _differences(valid, from_data(annotation, form, name), (), Any):
        _refuse(name, keys, "changes each time that it is validated, so it would not come back as it is")
    return form


def _is_set_in_vain(value: Any, original: Any, keys: tuple[Any, ...]) -> bool:
    """Whether a draft has changed a dataclass's field that only the class itself sets, on the way to these keys."""
    for key in keys if original is not None else ():
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        value, original = ((members_of(each) or {}).get(key) for each in (value, original))
        if any(each.name == key and not each.init for each in fields):
            return bool(contents(value) != contents(original))
    return False


def _refuse(name: str, keys: tuple[Any, ...], reason: str) -> NoReturn:
    raise DataError(f"{path_text(keys, name)} {reason}", {path_text(keys): reason}) from None


def _plain(value: Any, name: str, keys: tuple[Any, ...]) -> Any:
    """A value's JSON form as its fields hold it, without its serialisers."""
    from pydantic_core import to_jsonable_python

    if hasattr(value, "get_secret_value"):
        return _plain(value.get_secret_value(), name, keys)
    if getattr(value, "__pydantic_root_model__", False):
        return _plain(value.root, name, keys)
    if isinstance(value, (*_SEQUENCES, set, frozenset)):
        return [_plain(member, name, (*keys, index)) for index, member in enumerate(value)]
    if (members := members_of(value)) is not None:
        value = _nested(value.__class__, {key: _plain(member, name, (*keys, key)) for key, member in members.items()})
    try:
        return to_jsonable_python(value, serialize_unknown=True, bytes_mode="utf8")
    except (ValueError, TypeError) as error:
        _refuse(name, keys, f"cannot be written as JSON: {error}")


def fields_by_name(value: Any, name: str) -> dict[str, Any]:
    """The JSON form of each field of a model's instance, by its name and not its alias."""
    return {field: _plain(getattr(value, field), name, (field,)) for field in field_keys(value.__class__)}


def _nested(model: Any, fields: dict[Any, Any]) -> dict[Any, Any]:
    """A field whose alias is a path of keys is read from the end of that path."""
    for name, field in model.model_fields.items() if is_pydantic(model) else ():
        path = getattr(field.validation_alias, "path", ())
        if path and all(isinstance(key, str) for key in path):
            value, inner = fields.pop(name), fields
            for key in path[:-1]:
                inner = inner.setdefault(key, {})
            inner[path[-1]] = value
    return fields


def _differences(
    old: Any, new: Any, keys: tuple[Any, ...], declared: Any
) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    """The innermost places at which `new` differs from what the `declared` type makes of `old`, with both values."""
    if contents(old) == contents(new):
        return
    with suppress(Exception):  # A value that its type does not convert is compared as it is.
        old = adapter(declared).validate_python(old)
    if contents(old) == contents(new):
        return
    olds, news = members_of(old), members_of(new)
    if _kind(old) is not _kind(new):
        yield keys, old, new
    elif olds is not None and news is not None and contents(list(olds)) == contents(list(news)):
        # Such a model has an enum's value in place of the enum, except as a default.
        keeps_values = getattr(old, "model_config", {}).get("use_enum_values")
        for key in (
            it for it in olds if not (keeps_values and isinstance(olds[it], Enum) and olds[it].value == news[it])
        ):
            yield from _differences(olds[key], news[key], (*keys, key), _field_types(old.__class__).get(key, Any))
    else:
        # A key, or a member of a set, may have come back as another type.
        kinds = {_kind(each) for each in new} if isinstance(new, dict | set | frozenset) else ()
        lost = [each for each in old if _kind(each) not in kinds] if kinds else ()
        yield (keys, lost[0], next(iter(new))) if lost else (keys, old, new)


@lru_cache(maxsize=1000)
def _field_types(model: Any) -> dict[str, Any]:
    """The declared type of each of a model's fields, by its key."""
    if not is_model(model):
        return {}
    types = {name: field.annotation for name, field in model.model_fields.items()} if is_pydantic(model) else {}
    with suppress(NameError):  # Pydantic may have resolved a name that only the class's surroundings have.
        types = types or get_type_hints(model)
    return {key: types.get(name, Any) for name, key in field_keys(model).items()}


def as_event(event: Any) -> Any:
    """An event as a dict, if it was given as its type, a mapping or a model. Anything else is for a check to refuse."""
    if event.__class__ is dict and event.get("type").__class__ is str:
        return event
    if isinstance(event, str | Enum):
        return {"type": as_text(event)}
    if isinstance(event, Mapping):
        return {**event, "type": as_text(event["type"])} if isinstance(event.get("type"), str | Enum) else {**event}
    if is_model(event):
        raise DataError(f"{event.__name__} is a class, and an event is one of its instances; write {event.__name__}(…)")
    if is_model(model := event.__class__):
        fields = model_data(event, "event")
        if not isinstance(fields, dict):
            raise DataError(f"{model.__name__} cannot be an event, since it has no fields of its own")
        return {"type": fields["type"] if "type" in fields else event_type(model)} | fields
    return event
