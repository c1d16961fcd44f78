"""What a chart that was written for XState, or by an editor, may mean otherwise here."""

import ast
from collections.abc import Iterator

from perdure.analysis.findings import Finding, finding
from perdure.analysis.shapes import fields_of
from perdure.analysis.tree import holds, labels, name, written_at
from perdure.analysis.usage import Usage
from perdure.chart.load import is_table
from perdure.chart.model import Constant, Transition
from perdure.core.machine import Machine


def misread(machine: Machine, usage: Usage) -> Iterator[Finding]:
    yield from (finding(machine, *remark) for remark in machine.chart.remarks)
    yield from _lengths(machine, usage)
    if not (machine.is_typed or is_table(machine.whole.chart.document)):
        for transition, label in labels(machine.chart).items():
            if transition in usage.reach.taken and _was_meant_to_reenter(machine, transition):
                source = name(machine.chart.states[transition.source])
                message = f"{label} does not enter {source!r} again and restart its work, as it would in XState 4"
                fix = "add reenter: true if it should, or reenter: false if not"
                yield finding(machine, "xstate-4", transition.place, message, fix)


def _was_meant_to_reenter(machine: Machine, transition: Transition) -> bool:
    """XState 4 leaves the source for any target that is not written as `.child`.

    A chart need not show that it is XState 4's. Then only the usual slip counts: a timer or invoke meant to restart.
    """
    chart, config = machine.chart, written_at(machine, transition.place)
    source = chart.states[transition.source]
    if source.parent is None or not transition.targets or config.keys() & {"reenter", "internal"}:
        return False
    if not chart.is_xstate_4:
        return transition.targets == (source.index,) and bool(source.after or source.invokes)
    key, parent = transition.place[-1], written_at(machine, transition.place[:-1])
    written = config.get("target") if config else parent.get(str(key))
    is_relative = any(str(each).startswith(".") for each in (written if isinstance(written, list) else [written]))
    has_work = source.entry or source.exit or source.after or source.invokes
    return bool(has_work) and not is_relative and all(holds(source, each) for each in transition.targets)


def _lengths(machine: Machine, usage: Usage) -> Iterator[Finding]:
    """JavaScript's `.length` reads as a field. It cannot be one of what starts as a list or as text."""
    fields = (fields_of(machine.chart.context) or {}).items()
    sized = {key for key, term in fields if isinstance(term, Constant) and isinstance(term.value, list | str)}
    for expression, site in (each for each in usage.expressions if "length" in each[0].text):
        for node in ast.walk(expression.tree()):
            match node:
                case ast.Attribute(ast.Attribute(ast.Name("context"), key), "length") if key in sized:
                    message = f"context.{key}.length is JavaScript, and fails as Python"
                    yield finding(machine, "javascript", site.place, message, f"write len(context.{key})")
