"""The JSON Schemas of a chart's input and events, from its models."""

from typing import Any

from pydantic.json_schema import DEFAULT_REF_TEMPLATE, GenerateJsonSchema

from perdure.chart.records import adapter
from perdure.core.machine import Machine

Schema = dict[str, Any]


class _Generator(GenerateJsonSchema):
    """A field that has no schema may hold anything, so that the other fields are still described."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


def schema_of(annotation: Any, references: str = DEFAULT_REF_TEMPLATE) -> Schema:
    """`references` says where the models in its `$defs` are to be found."""
    schema: Schema = adapter(annotation).json_schema(ref_template=references, schema_generator=_Generator)
    if "$ref" in schema:  # A model that contains itself is only a reference.
        return {**schema["$defs"][schema["$ref"].removeprefix(references.format(model=""))], "$defs": schema["$defs"]}
    return schema


def event_schema(type: str, model: Any, references: str = DEFAULT_REF_TEMPLATE) -> Schema:
    """The model's schema, with the event's `type`."""
    schema = schema_of(model, references)
    fields = {key: each for key, each in schema.get("properties", {}).items() if key != "type"}
    required = list(dict.fromkeys(["type", *schema.get("required", ())]))
    return {**schema, "properties": {"type": {"type": "string", "const": type}, **fields}, "required": required}


def chart_schemas(machine: Machine) -> dict[str, Any]:
    """Those of the input, or `None`, and of each event that has a model. Each stands by itself."""
    events = {type: event_schema(type, model) for type, model in machine.event_models.items() if model}
    return {"input": schema_of(machine.input_model) if machine.input_model else None, "events": events}
