"""Which fields a value has, as far as a model or a literal says."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.analysis.spelling import misspelt_from
from perdure.chart.model import Constant, Fields, Term
from perdure.chart.problems import choices
from perdure.chart.records import adapter, field_keys, is_model

# Whether a value has no other fields, may have some that nobody declared, or is declared to take any.
Extent = Literal["closed", "partial", "open"]


@dataclass(eq=False)
class Shape:
    """One form that a value may have. `members` are the forms of a list's items, or of a mapping's other values."""

    extent: Extent
    fields: dict[str, list["Shape"]] = field(default_factory=dict)
    members: list["Shape"] = field(default_factory=list)


UNKNOWN, ANYTHING = Shape("partial"), Shape("open")


def with_fields(extent: Extent, *names: str, **fields: list[Shape]) -> Shape:
    return Shape(extent, {name: [UNKNOWN] for name in names} | fields)


def inside(shapes: list[Shape], key: str | None) -> list[Shape]:
    """The forms of a field. With no `key`, those of a member that an index or a computed key picks."""
    if key is None:
        return [each for shape in shapes for each in shape.members or [UNKNOWN]]
    return list(dict.fromkeys(each for shape in shapes for each in shape.fields.get(key, shape.members)))


def fix_for(shapes: list[Shape], key: str) -> str | None:
    """What to do about `key`, if no value of these forms seems to have it."""
    if not shapes or any(shape.extent == "open" or key in shape.fields for shape in shapes):
        return None
    names = dict.fromkeys(name for shape in shapes for name in shape.fields)
    # Python's parser normalises the names in an expression.
    if key in (unicodedata.normalize("NFKC", it) for it in names):
        return None
    if all(shape.extent == "closed" for shape in shapes):
        return choices(key, names) or "remove it"
    return (near := misspelt_from(key, names)) and f"did you mean {near!r}?"


def fields_of(term: Term) -> Mapping[str, Term] | None:
    """The fields of a mapping that is written out."""
    if isinstance(term, Constant) and isinstance(term.value, dict):
        return {key: Constant(value) for key, value in term.value.items()}
    return dict(term.fields) if isinstance(term, Fields) else None


def of_term(term: Term) -> Shape:
    """A written mapping may be replaced by a fuller one, so it is never closed."""
    return Shape("partial", {key: [of_term(value)] for key, value in (fields_of(term) or {}).items()})


def of_model(model: Any, by_alias: bool = True) -> list[Shape]:
    """The forms of a model's JSON. Its schema has them, whatever mix of models, unions and containers it is made of."""
    try:
        schemas = [adapter(model).json_schema(by_alias=by_alias, mode=it) for it in ("validation", "serialization")]
        shapes = [shape for schema in schemas for shape in _SchemaReader(schema.get("$defs", {})).shapes(schema)]
    except Exception:  # A type of the user's own need not have a schema.
        return [with_fields("partial", *field_keys(model).values()) if is_model(model) else UNKNOWN]
    # A schema leaves out the fields that are marked to be skipped.
    keys = field_keys(model).values() if is_model(model) else ()
    skipped = [key for key in keys if all(key not in shape.fields for shape in shapes)]
    return shapes + [with_fields("closed", *skipped)] * bool(skipped)


class _SchemaReader:
    def __init__(self, definitions: Mapping[str, Any]) -> None:
        self.definitions = definitions
        self.read: dict[int, Shape] = {}

    def shapes(self, schema: Any) -> list[Shape]:
        """A scalar has no form."""
        if not isinstance(schema, dict):
            return [ANYTHING] if schema else []
        if "$ref" in schema:
            return self.shapes(self.definitions.get(schema["$ref"].rpartition("/")[2], True))
        if options := [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]:
            return self.union(options)
        if schema.get("type") not in ("array", "object"):
            return [] if "type" in schema or "enum" in schema else [ANYTHING]
        if id(schema) not in self.read:
            # The shape is known before it is filled, so that a model can contain itself.
            others = schema.get("additionalProperties", "properties" not in schema)
            shape = self.read[id(schema)] = Shape("closed" if others is False else "open")
            shape.fields = {key: self.shapes(each) for key, each in schema.get("properties", {}).items()}
            shape.members = self.union([*schema.get("prefixItems", ()), schema.get("items", others)])
        return [self.read[id(schema)]]

    def union(self, schemas: Iterable[Any]) -> list[Shape]:
        return [shape for schema in schemas for shape in self.shapes(schema)]
