"""Words for a typed chart's functions. One with no name of its own is stored under its place, which says little."""

import ast
import inspect
import linecache
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any

from perdure.chart import model, syntax
from perdure.chart.expressions import Expression
from perdure.core.machine import Machine
from perdure.typed.calling import TypedCallee

# By the word that begins a place: what to call a function whose code is not at hand.
_ROLES = {
    "when": "a guard",
    "update": "an update",
    "action": "an action",
    "invoke": "a function",
    "spawn": "a function",
    "delay": "a delay",
    "deadline": "a deadline",
    **dict.fromkeys(("raise", "emit", "send", "send_parent", "send_child"), "an event"),
}
_PLACE = re.compile(f"({'|'.join(_ROLES)}):.*", re.DOTALL)
_ERROR_CLASS = "error:"


def in_words(name: str, machine: Machine | None = None, kind: str = "functions") -> str:
    """A function's own name, a lambda's text, or else what kind of function it is."""
    place = _PLACE.fullmatch(name)
    if place is None:
        return name.removeprefix(_ERROR_CLASS) if kind == "guards" else name
    bound = machine.bindings.find(kind, name) if machine else None
    if isinstance(bound, Machine):
        return bound.id
    function = bound.function if isinstance(bound, TypedCallee) else None
    own = getattr(function, "__name__", "_")
    return own if own.isidentifier() and own != "_" else _lambda_text(function) or _ROLES[place[1]]


@lru_cache(maxsize=16)
def _lambdas(source: str) -> list[ast.Lambda]:
    """From the outermost."""
    try:
        return [node for node in ast.walk(syntax.parse(source)) if isinstance(node, ast.Lambda)]
    except SyntaxError:  # The file has changed since it was imported.
        return []


def _lambda_text(function: Any) -> str | None:
    if not inspect.isfunction(function):
        return None
    code = function.__code__
    # A line may have several lambdas. This one's body holds all of its instructions that stand for some text.
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
    for node in reversed(_lambdas("".join(linecache.getlines(code.co_filename)))):
        first, last = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
        body = (node.body.lineno, node.body.col_offset)
        if starts and first[0] == code.co_firstlineno and all(body <= start <= last for start in starts):
            return ast.unparse(node.body)
    return None


@lru_cache(maxsize=64)
def captioned(chart: model.Chart, machine: Machine | None = None) -> model.Chart:
    """A copy for drawing, with words in place of names. It is kept, since layouts are cached by chart."""

    def reworded(part: Any, kind: str) -> Any:
        if isinstance(part, model.Function):
            return replace(part, name=in_words(part.name, machine))
        if isinstance(part, model.Call):
            words = in_words(part.name, machine, kind)
            is_deadline = kind == "delays" and _is_deadline(part.name, machine)
            return model.Deadline(model.Function(words, part.place)) if is_deadline else replace(part, name=words)
        if isinstance(part, model.Invoke):
            return replace(part, src=in_words(part.src, machine, "actors"))
        return _with_members(part, lambda member, field: reworded(member, _KINDS.get(field, kind)))

    return replace(chart, states=reworded(chart.states, "actions"))


# The fields of the chart's model under which a `Call` is not an action.
_KINDS = {"guard": "guards", "delay": "delays"}


def _is_deadline(name: str, machine: Machine | None) -> bool:
    bound = machine.bindings.find("delays", name) if machine else None
    return bound.role == "deadline" if isinstance(bound, TypedCallee) else name.startswith("deadline:")


def _with_members(part: Any, change: Callable[[Any, str], Any]) -> Any:
    if isinstance(part, tuple):
        return tuple(change(member, "") for member in part)
    if isinstance(part, dict):
        return {key: change(member, "") for key, member in part.items()}
    if not is_dataclass(part) or isinstance(part, type | model.Constant | model.Matches | Expression):
        return part
    return replace(part, **{each.name: change(getattr(part, each.name), each.name) for each in fields(part)})
