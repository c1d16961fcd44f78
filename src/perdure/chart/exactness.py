"""Telling from a value alone that its JSON form reads back as it is, which takes a fraction of the time of trying.

That can be told where pydantic runs no code of the user's, and the value has exactly the types that are declared. The
test is compiled from pydantic's schema. It knows only what is listed here, and says no to any other type or option,
so a no means only that the form has to be read back and compared. It asks for a value's `type`, since a proxy's
`__class__` is that of the value which it stands for.
"""

import math
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cache, lru_cache
from inspect import getattr_static
from types import MemberDescriptorType
from typing import Any
from uuid import UUID

from perdure.chart.records import adapter, is_pydantic, overrides_reading

Test = Callable[[Any], bool]
Schema = Mapping[str, Any]
# By reference, the schema of a type that is used in several places, or its test once that is compiled.
Definitions = dict[str, Schema | Test]

_ABSENT = object()
_MINUTE = timedelta(minutes=1)
# These options change neither what is written nor how a complete form is read.
_IDLE = frozenset(
    {"type", "ref", "metadata", "title", "frozen", "slots", "kw_only", "model_name", "dataclass_name", "generic_origin"}
    | {"default", "default_factory", "default_factory_takes_data", "validate_default", "copy_default", "strict"}
    | {"populate_by_name", "validate_by_name", "serialize_by_alias", "from_attributes"}
)
# Nor do these, with these values.
_USUAL: list[tuple[str, Any]] = [
    *((key, False) for key in ("custom_init", "root_model", "post_init", "init_only", "collect_init_only")),
    *((key, True) for key in ("init", "validate_by_alias")),
    *(("extra_fields_behavior", value) for value in ("ignore", "forbid")),
    ("serialization_exclude", False),
    ("computed_fields", []),
]
# These refuse some values of a scalar, and change none.
_CONSTRAINTS = frozenset(
    {"gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "allow_inf_nan"}
    | {"max_digits", "decimal_places", "tz_constraint", "version"}
)


class _UnknownError(Exception):
    pass


def _is_text(value: Any) -> bool:
    # Text with a lone surrogate passes none of these.
    return type(value) is str and (value.isascii() or max(value) < "\ud800" or value.isprintable())


def _is_integer(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 64


@cache
def _fixed_zones() -> tuple[type, ...]:
    from pydantic_core import TzInfo

    return timezone, TzInfo


def _is_moment(value: Any) -> bool:
    if type(value) is not datetime or (value.tzinfo is not None and type(value.tzinfo) not in _fixed_zones()):
        return False
    offset = value.utcoffset()
    return not (offset and offset % _MINUTE)


_SCALARS: dict[str, Test] = {
    "none": lambda value: value is None,
    "bool": lambda value: value is True or value is False,
    "int": _is_integer,
    "str": _is_text,
    "float": lambda value: type(value) is float and math.isfinite(value),
    "decimal": lambda value: type(value) is Decimal and value.is_finite(),
    "uuid": lambda value: type(value) is UUID,
    "date": lambda value: type(value) is date,
    "datetime": _is_moment,
}


@lru_cache(maxsize=1000)
def exact_writer(annotation: Any) -> Callable[[Any], Any]:
    """What gives a value's JSON form if that surely reads back the same as this annotation, and otherwise `None`."""
    try:
        adapted = adapter(annotation)
        test = _compiled(adapted.core_schema, {})
    except Exception:  # It is unknown here. If it is to pydantic too, reading it back says why.
        return lambda value: None
    model: Any = annotation if isinstance(annotation, type) and is_pydantic(annotation) else None
    if model and overrides_reading(model):
        return lambda value: None
    validator, to_python = adapted.validator, adapted.serializer.to_python

    def write(value: Any) -> Any:
        try:
            # A model that has been rebuilt since is no longer read by this schema.
            if (model is None or model.__pydantic_validator__ is validator) and test(value):
                return to_python(value, mode="json", by_alias=True, warnings=False)
        except Exception:  # A constraint's arithmetic may overflow, for one. Reading it back gives the proper error.
            return None
        return None

    return write


def _options(schema: Schema) -> set[str]:
    return {key for key, value in schema.items() if key not in _IDLE and (key, value) not in _USUAL}


def _expect(holds: bool) -> None:
    if not holds:
        raise _UnknownError


def _compiled(schema: Schema, definitions: Definitions) -> Test:
    options = _options(schema)
    match schema["type"]:
        case kind if kind in _SCALARS and options - {"microseconds_precision"} <= _CONSTRAINTS:
            return _constrained(schema, _SCALARS[kind]) if options & _CONSTRAINTS else _SCALARS[kind]
        case "default" if options == {"schema"}:
            return _compiled(schema["schema"], definitions)
        case "nullable" if options == {"schema"}:
            inner = _compiled(schema["schema"], definitions)
            return lambda value: value is None or inner(value)
        case "literal" if options == {"expected"} and all(map(_is_text, schema["expected"])):
            expected = frozenset(schema["expected"])
            return lambda value: type(value) is str and value in expected
        case "enum" if options <= {"cls", "members", "sub_type", "missing"}:
            _expect(getattr_static(schema["cls"], "value") is getattr_static(Enum, "value"))
            members = {id(member): member for member in schema["members"]}
            values = [member.value for member in members.values()]
            _expect(all(map(_is_text, values)) or all(map(_is_integer, values)))
            _expect(len(set(values)) == len(values))
            return lambda value: id(value) in members
        case "list" if options == {"items_schema"}:
            item = _compiled(schema["items_schema"], definitions)
            return lambda value: type(value) is list and all(map(item, value))
        case "dict" if options == {"keys_schema", "values_schema"} and schema["keys_schema"]["type"] == "str":
            key, member = (_compiled(schema[each], definitions) for each in ("keys_schema", "values_schema"))
            return lambda value: type(value) is dict and all(map(key, value)) and all(map(member, value.values()))
        case "model" | "dataclass" if options <= {"cls", "schema", "config", "fields"}:
            _expect(not _options(schema.get("config", {})))
            return _record(schema["cls"], schema["schema"], definitions)
        case "definitions" if options == {"schema", "definitions"}:
            return _compiled(schema["schema"], {each["ref"]: each for each in schema["definitions"]})
        case "definition-ref" if options == {"schema_ref"} and schema["schema_ref"] in definitions:
            # A definition is not known inside itself, since a value of such a type may nest too deeply to be read.
            found = definitions.pop(schema["schema_ref"])
            test = definitions[schema["schema_ref"]] = found if callable(found) else _compiled(found, definitions)
            return test
    raise _UnknownError


def _constrained(schema: Schema, test: Test) -> Test:
    from pydantic_core import SchemaValidator

    is_valid = SchemaValidator(schema).isinstance_python
    return lambda value: test(value) and is_valid(value)


def _record(model: type, schema: Schema, definitions: Definitions) -> Test:
    _expect(schema["type"] in ("model-fields", "dataclass-args") and _options(schema) == {"fields"})
    is_model = schema["type"] == "model-fields"
    fields = schema["fields"] if is_model else {each["name"]: each for each in schema["fields"]}
    _expect(getattr_static(model, "__getattribute__") is object.__getattribute__)
    _expect(is_model or not hasattr(model, "__getattr__"))
    keys = set()
    for name, field in fields.items():
        _expect(_options(field) <= {"name", "schema", "validation_alias", "serialization_alias"})
        key = field.get("serialization_alias", name)
        _expect(key == field.get("validation_alias", name) and key not in keys)
        keys.add(key)
        # A descriptor is code of the user's.
        declared = getattr_static(model, name, None)
        _expect(isinstance(declared, MemberDescriptorType) or not hasattr(declared, "__get__"))
    tests = tuple((name, _compiled(field["schema"], definitions)) for name, field in fields.items())
    # Pydantic writes a model from its `__dict__`, and a dataclass from its attributes.
    read: Callable[[Any, str, Any], Any] = dict.get if is_model else getattr

    def is_exact(value: Any) -> bool:
        if type(value) is not model or getattr(value, "__pydantic_extra__", None):
            return False
        source = value.__dict__ if is_model else value
        for name, test in tests:  # noqa: SIM110  A generator takes twice as long for a small model.
            if not test(read(source, name, _ABSENT)):
                return False
        return True

    return is_exact
