"""What the OpenAPI document says beyond the routes' own signatures: errors, the token and the charts' models."""

import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache, partial
from typing import Any

from fastapi import FastAPI

from perdure.analysis.schemas import Schema, event_schema, schema_of
from perdure.core.machine import Machine
from perdure.web.guard import OPEN_PATHS
from perdure.web.models import Problem
from perdure.web.responses import PROBLEM

_COMPONENTS = "#/components/schemas/"


def describe(app: FastAPI, charts: Mapping[str, Machine], has_token: bool) -> None:
    generate = app.openapi

    @cache
    def document() -> dict[str, Any]:
        found = deepcopy(generate())
        _describe_charts(found, charts)
        found["components"]["schemas"]["Problem"] = Problem.model_json_schema()
        if has_token:
            found["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in found["paths"].items():
            for operation in operations.values():
                content = {PROBLEM: {"schema": {"$ref": "#/components/schemas/Problem"}}}
                operation["responses"]["default"] = {"description": "An error", "content": content}
                if has_token and path not in OPEN_PATHS:
                    operation["security"] = [{"token": []}]
        return found

    app.openapi = document  # type: ignore[method-assign]


def _describe_charts(document: dict[str, Any], charts: Mapping[str, Machine]) -> None:
    """Each model is a component under its chart's id, so that models with the same name stay apart."""
    components, starts, events = document["components"]["schemas"], {}, []

    def add(words: tuple[str, ...], make: Callable[[str], Schema]) -> Schema:
        name = ".".join(map(_escaped, words))
        schema = make(f"{_COMPONENTS}{name}.{{model}}")
        components.update({f"{name}.{inner}": each for inner, each in schema.pop("$defs", {}).items()})
        components[name] = schema
        return {"$ref": _COMPONENTS + name}

    for id, machine in sorted(charts.items()):
        if machine.input_model:
            input = add((id, "input"), partial(schema_of, machine.input_model))
            required = ["machine", *(["input"] if components[f"{_escaped(id)}.input"].get("required") else [])]
            fields = {**components["Start"]["properties"], "machine": {"type": "string", "const": id}, "input": input}
            start = {**components["Start"], "title": f"Start {id}", "properties": fields, "required": required}
            components[name := f"{_escaped(id)}.start"] = start
            starts[id] = {"$ref": _COMPONENTS + name}
        for type, model in machine.event_models.items():
            events += [add((id, "event", type), partial(event_schema, type, model))] if model else []
    if starts:
        others = {"$ref": f"{_COMPONENTS}Start", "properties": {"machine": {"not": {"enum": list(starts)}}}}
        _body(document, "/instances")["schema"] = {"oneOf": [*starts.values(), others]}
    # The route does not say which chart an instance has, so any other event stays allowed.
    for path in ("/instances/{id}/events", "/keys/{chart}/{name}/{value}/events"):
        _body(document, path)["schema"]["anyOf"][:0] = events


def _body(document: dict[str, Any], path: str) -> Any:
    return document["paths"][path]["post"]["requestBody"]["content"]["application/json"]


def _escaped(word: str) -> str:
    """A component's name has few characters to choose from, and a dot stands between its words."""
    return re.sub(r"[^A-Za-z0-9_]", lambda found: f"-{ord(found[0]):x}-", word)
