"""Users' pydantic models and dataclasses, as JSON data and back.

What is stored has to read back as what was given. Pydantic's own dump does not always do so: it hides secrets, leaves
excluded fields out, and writes a `Decimal` in a field of type `Any` as text. So every dump is read back and compared.
"""

import dataclasses
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import GenericAlias, UnionType
from typing import Any, ClassVar, NoReturn, Protocol, Union, get_args, get_origin, get_type_hints
from uuid import UUID

from perdure.errors import DataError, path_text

# The standard library's values whose JSON form is plain.
SCALARS = (Decimal, date, time, timedelta, UUID, Enum, PurePath)
# The field that says which detached sub-machine an event came from.
SENDER = "xstate.sender"
# The field that has a flat message's name for its instance, as `{"job_id": 7}`. Only a table's bare name reads it.
ADDRESS = "xstate.address"

_SEQUENCES = (list, tuple, deque)
# The key under which `contents` gives a model's class.
_CLASS = "__class__"


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _PydanticModel(Protocol):
    def model_dump_json(self) -> str: ...


Record = _Dataclass | _PydanticModel
# An event as a caller may give it.
AnyEvent = str | Enum | Mapping[str, Any] | Record


def is_model(annotation: Any) -> bool:
    """Whether this is a pydantic model or a dataclass, and not an instance of one."""
    return isinstance(annotation, type) and (_is_pydantic(annotation) or dataclasses.is_dataclass(annotation))


def _is_pydantic(model: type) -> bool:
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
    names = described if _is_pydantic(model) else [each.name for each in dataclasses.fields(model)]
    aliases = {name: getattr(described.get(name), "validation_alias", None) for name in names}
    first = {name: getattr(alias, "choices", [alias])[0] for name, alias in aliases.items()}
    return {name: alias if isinstance(alias, str) else name for name, alias in first.items()}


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
    from pydantic_core import to_json

    if name == "event" and isinstance(value, dict):
        has_type = any("type" in field_keys(each) for each in types_in(annotation) if is_model(each))
        hidden = (SENDER, ADDRESS) if has_type else (SENDER, ADDRESS, "type")
        value = {key: member for key, member in value.items() if key not in hidden}
    try:
        # It is validated as JSON, since a strict model would refuse a date given as Python text.
        is_pydantic = isinstance(annotation, type) and _is_pydantic(annotation)
        return (annotation.model_validate_json if is_pydantic else adapter(annotation).validate_json)(to_json(value))
    except Exception as error:  # Pydantic passes on whatever a validator raises.
        faults: list[Any] = getattr(error, "errors", list)()
        reasons = "; ".join(f"{'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}" for fault in faults)
        wanted = " or ".join(each.__name__ for each in types_in(annotation)) or _name_of(annotation)
        raise DataError(f"{name} does not fit {wanted}: {reasons or repr(error)}", fields_of(faults, value)) from None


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


def _name_of(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def contents(value: Any) -> Any:
    """A value in a form that is equal only to that of the same value of the same type.

    Python's own `==` takes an enum for its value, and a model's may look at too little, or at private attributes.
    """
    kind = value.__class__
    if kind is str or kind is int or value is None:
        return value
    if isinstance(value, dict):
        return {(_kind(key), key): contents(member) for key, member in value.items()}
    if isinstance(value, _SEQUENCES):
        return kind, [contents(member) for member in value]
    if isinstance(value, set | frozenset):
        return kind, {member: contents(member) for member in value}
    if isinstance(value, datetime):
        # Python takes a time in the hour that repeats for unequal to that in any other zone.
        return datetime, value.isoformat()
    if (members := members_of(value)) is not None:
        return {_CLASS: _kind(value)} | {key: contents(member) for key, member in members.items()}
    return _kind(value), str(value) if kind is Decimal else value


def _kind(value: Any) -> Any:
    """A value's class. That of a generic model is the same with and without its parameters."""
    return getattr(value.__class__, "__pydantic_generic_metadata__", {}).get("origin") or value.__class__


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """A mapping's members, a sequence's by their positions, or a model's fields by their keys."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if not is_model(model := value.__class__):
        return None
    fields = {key: getattr(value, name, None) for name, key in field_keys(model).items()}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def dump(value: Any, annotation: Any, name: str, round_trip: bool = True) -> Any:
    """Pydantic's own JSON form of a value, which need not read back the same. `round_trip` omits computed fields."""
    try:
        if not round_trip and _is_pydantic(value.__class__):
            return value.model_dump(mode="json", by_alias=True)  # A model may override it.
        return adapter(annotation).dump_python(value, mode="json", by_alias=True, round_trip=round_trip, warnings=False)
    except Exception as error:
        raise DataError(f"{name} is a {_name_of(annotation)}, which cannot be written as JSON: {error}") from None


def model_data(value: Any, name: str) -> Any:
    """The JSON data of a model's instance. That of a generic dataclass has its parameters only as an attribute."""
    return to_data(value, getattr(value, "__orig_class__", value.__class__), name)


def to_data(value: Any, annotation: Any, name: str, stored: Mapping[str, Any] | None = None) -> Any:
    """The JSON data that reads back as `value`, or as its fields' declared types convert it.

    With `stored`, the value is a draft that was read from that data and then changed, so its validators may amend it.
    """
    try:
        form = dump(value, annotation, name)
        is_exact = contents(from_data(annotation, form, name)) == contents(value)
    except DataError:
        is_exact = False  # The fields themselves may still fit, and otherwise give the better message.
    try:
        form = form if is_exact else _from_fields(value, annotation, name, stored)
    except RecursionError:
        raise DataError(f"{name} nests too deeply, or contains itself") from None
    computed = stored.keys() & getattr(annotation, "model_computed_fields", {}).keys() if stored else ()
    if computed:  # An input's computed fields are stored with it, so they have to follow a change.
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
    for name, field in model.model_fields.items() if _is_pydantic(model) else ():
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
    types = {name: field.annotation for name, field in model.model_fields.items()} if _is_pydantic(model) else {}
    with suppress(NameError):  # Pydantic may have resolved a name that only the class's surroundings have.
        types = types or get_type_hints(model)
    return {key: types.get(name, Any) for name, key in field_keys(model).items()}


def as_text(value: Any) -> Any:
    """The text that an enum, a whole number or a `UUID` stands for as a name. Anything else is left as it is."""
    if isinstance(value, Enum):
        return as_text(value.value)
    if isinstance(value, str):
        return str.__str__(value)
    is_number = isinstance(value, int) and not isinstance(value, bool) and value.bit_length() < 2000
    return str(value) if is_number or isinstance(value, UUID) else value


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
