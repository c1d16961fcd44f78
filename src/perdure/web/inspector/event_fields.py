"""The fields of an event's form, from the JSON Schema of its model."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from perdure.analysis.samples import samples_of
from perdure.analysis.schemas import Schema, schema_of
from perdure.chart.data import dumps
from perdure.errors import DataError
from perdure.web.bodies import parse
from perdure.web.inspector.formatting import compact
from perdure.web.responses import Refusal

# What is typed for `text` is the value itself, and for the others its JSON.
Control = Literal["text", "number", "choice", "json"]


class Field(NamedTuple):
    name: str
    control: Control
    is_required: bool
    description: str
    # An example if it is required, and otherwise its default. It is never sent.
    hint: str
    # The JSON and the label of each.
    choices: list[tuple[str, str]]

    @property
    def input_name(self) -> str:
        return f"field.{self.name}"


def _label(value: Any) -> str:
    return value if isinstance(value, str) else compact(value)


def _alternatives(schema: Schema, models: Mapping[str, Schema]) -> list[Schema]:
    found = (models.get(each.get("$ref", "").rpartition("/")[2], each) for each in schema.get("anyOf", [schema]))
    return [each for each in found if each.get("type") != "null"]


def _control(alternatives: list[Schema]) -> tuple[Control, list[Any]]:
    types = {str(each.get("type")) for each in alternatives}
    if types == {"boolean"}:
        return "choice", [True, False]
    if alternatives and all(each.keys() & {"enum", "const"} for each in alternatives):
        return "choice", [value for each in alternatives for value in each.get("enum") or [each.get("const")]]
    # A decimal may be a number or text, and only text keeps all its digits.
    if types in ({"string"}, {"string", "number"}):
        return "text", []
    return "number" if types and types <= {"integer", "number"} else "json", []


def fields_of(model: Any) -> list[Field]:
    schema, sample = schema_of(model), (samples_of(model) or [{}])[0]
    fields = []
    for name, own in schema.get("properties", {}).items():
        if name != "type":
            control, choices = _control(_alternatives(own, schema.get("$defs", {})))
            hint = sample.get(name) if name in schema.get("required", ()) else own.get("default")
            about = (
                name in schema.get("required", ()),
                own.get("description", ""),
                "" if hint is None else _label(hint),
            )
            fields.append(Field(name, control, *about, [(dumps(each), _label(each)) for each in choices]))
    return fields


def payload_of(fields: list[Field], form: Mapping[str, str]) -> dict[str, Any]:
    """A field that was left empty is left out, so that it gets its default."""
    payload = {}
    for field in fields:
        if text := form.get(field.input_name, ""):
            try:
                payload[field.name] = text if field.control == "text" else parse(text, field.name)
            except Refusal as error:
                fault = "must be a number" if field.control == "number" else "must be JSON"
                raise DataError(f"{field.name} {fault}", {field.name: fault}) from error
    return payload
