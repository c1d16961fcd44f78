"""Made-up data that fits a model, for the inputs, events and outputs of which the user gave no sample."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_args

from perdure.chart import model
from perdure.chart.data import copy
from perdure.chart.records import from_data
from perdure.core.machine import Machine
from perdure.errors import DataError, Failure
from perdure.typed.calling import TypedCallee

_MAX_SAMPLES = 8
_MAX_DEPTH = 4
_FORMATS = {
    "date-time": "2030-01-01T00:00:00Z",
    "date": "2030-01-01",
    "time": "00:00:00",
    "duration": "PT1H",
    "email": "text@example.com",
    "uri": "https://example.com/",
    **dict.fromkeys(("uuid", "uuid4"), "00000000-0000-4000-8000-000000000000"),
}


def samples_of(annotation: Any) -> list[Any]:
    """The plainest value, then those that differ from it in one boolean, enum or union, as far as they fit."""
    return [] if annotation in (None, Any, object) else [copy(each) for each in _fitting(annotation)]


@lru_cache(maxsize=1000)
def _fitting(annotation: Any) -> list[Any]:
    from perdure.analysis.schemas import schema_of  # It imports pydantic, which a chart without models does not need.

    schema, found = schema_of(annotation), []
    for value in _values(schema, schema.get("$defs", {}), _MAX_DEPTH):
        with suppress(DataError):
            from_data(annotation, value, "sample")
            found.append(value)
    return found


def _values(schema: dict[str, Any], models: dict[str, Any], depth: int) -> list[Any]:
    """There is always one. `depth` bounds a model that contains itself."""
    if "$ref" in schema:
        named = models[schema["$ref"].rpartition("/")[2]]
        return _values(named | {key: it for key, it in schema.items() if key != "$ref"}, models, depth)
    if listed := schema.get("examples") or schema.get("enum") or ("const" in schema and [schema["const"]]):
        return list(listed)[:_MAX_SAMPLES]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return [_values(each, models, depth)[0] for each in options]
    match schema.get("type"):
        case "object" if depth:
            # A union tells its members apart by a constant field, even if that has a default.
            known = schema.get("properties", {})
            tags = [key for key, each in known.items() if "const" in each and depth < _MAX_DEPTH]
            fields = {key: known.get(key, {}) for key in (*schema.get("required", ()), *tags)}
            choices = {key: _values(each, models, depth - 1) for key, each in fields.items()}
            first = {key: each[0] for key, each in choices.items()}
            return [first, *({**first, key: it} for key, each in choices.items() for it in each[1:])][:_MAX_SAMPLES]
        case "array" if depth > 1:
            items = schema.get("prefixItems") or [schema.get("items", {})] * max(schema.get("minItems", 1), 1)
            return [[_values(each, models, depth - 1)[0] for each in items]]
        case "array":
            return [[]]
        case "string":
            text = "text".ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
            return [_FORMATS.get(schema.get("format", ""), text)]
        case "integer" | "number":
            return [_number(schema)]
        case "boolean":
            return [True, False]
    return [None]


def _number(schema: dict[str, Any]) -> float:
    """1, or the nearest to it that the bounds allow."""
    low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf) + 1)
    high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf) - 1)
    if low > high:  # No whole step fits between them.
        ends = [it for key, it in schema.items() if key.lower().endswith(("minimum", "maximum"))]
        return float(sum(ends) / 2)
    number: float = min(max(schema.get("multipleOf", 1), low), high)
    return number


def input_or_sample(machine: Machine, input: Any) -> Any:
    """`input`, unless there is none and the chart's model has required fields."""
    return next(iter(samples_of(machine.input_model)), None) or None if input is None else input


def results_of(machine: Machine) -> dict[str, list[Any]]:
    """By `src`: outputs that fit each actor's annotation, and a failure for each class that the chart tells apart."""
    compiled = machine.program.compiled
    callees = {src: compiled.actor_callee(src) for src in compiled.actors}
    found = {src: samples_of(callee.annotations.get("return")) if callee else [] for src, callee in callees.items()}
    for state in machine.chart.states:
        for invoke in state.invokes:
            wanted = next(_wanted_outputs(machine, state, invoke), None)
            found[invoke.src] = found.get(invoke.src) or samples_of(wanted)
    handlers = (it for state in machine.chart.states for event in state.on for it in state.on[event])
    names = (name for it in handlers if (it.event or "").startswith("xstate.error.") for _, name in _functions(it))
    types = dict.fromkeys(name.removeprefix("error:") for name in names if name.startswith("error:"))
    failures = [Failure("rejected"), *(Failure("rejected", type) for type in types)]
    return {src: [*outputs, *failures] for src, outputs in found.items()}


def _wanted_outputs(machine: Machine, state: model.State, invoke: model.Invoke) -> Iterator[Any]:
    """A child has no annotation of its own, so its handlers say what its output is."""
    for transition in state.on.get(f"xstate.done.actor.{invoke.id}", ()):
        for kind, name in _functions(transition):
            callee = machine.bindings.find(kind, name)
            if isinstance(callee, TypedCallee) and (wanted := callee.annotation_of("event")):
                yield from get_args(wanted)[:1] if invoke.each else [wanted]


def _functions(transition: model.Transition) -> Iterator[tuple[str, str]]:
    """The kind and name of each of a transition's guards, updates and actions."""
    guards = [transition.guard]
    for guard in guards:
        guards += guard.operands if isinstance(guard, model.Logic) else ()
    yield from (("guards", each.name) for each in guards if isinstance(each, model.Call))
    for action in transition.actions:
        if isinstance(action, model.Call):
            yield "actions", action.name
        elif isinstance(action, model.Assign) and isinstance(action.values, model.Function):
            yield "functions", action.values.name
