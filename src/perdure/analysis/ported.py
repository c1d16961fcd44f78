"""What a chart that was written for XState, or by an editor, may mean otherwise here."""

import ast
from collections.abc import Iterator

from perdure.analysis.findings import Finding, finding
from perdure.analysis.shapes import fields_of
from perdure.analysis.tree import holds, labels, name, value_at, written_at
from perdure.analysis.usage import Usage
from perdure.chart.load import is_table
from perdure.chart.model import Constant, Transition
from perdure.core.machine import Machine


def misread(machine: Machine, usage: Usage) -> Iterator[Finding]:
    yield from (finding(machine, *remark) for remark in machine.chart.remarks)
    yield from _lengths(machine, usage)
    yield from _numbered_delays(machine)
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
    written = config.get("target") if config else value_at(machine, transition.place)
    is_relative = any(str(each).startswith(".") for each in (written if isinstance(written, list) else [written]))
    has_work = source.entry or source.exit or source.after or source.invokes
    return bool(has_work) and not is_relative and all(holds(source, each) for each in transition.targets)


def _numbered_delays(machine: Machine) -> Iterator[Finding]:
    """A number is always milliseconds, as in XState."""
    bound = {str(each) for each in machine.bindings.tables.get("delays", {})}
    for after in (each for state in machine.chart.states for each in state.after):
        if after.delay.__class__ is Constant and (key := str(after.place[-1])) in bound and key[0].isdigit():
            message = f"{key} is a number of milliseconds, so the delay that is bound to {key!r} is not used"
            yield finding(machine, "never-taken", after.place, message, "give the delay a name")


def _lengths(machine: Machine, usage: Usage) -> Iterator[Finding]:
    """JavaScript's `.length` reads as a field. It cannot be one of what starts as a list or as text.

    Of an event's field that is only likely, so a model for the event, or a declared language, settles the doubt.
    """
    document = machine.whole.chart.document
    may_be_ported = not (machine.is_typed or is_table(document) or "@exprLang" in document)
    fields = (fields_of(machine.chart.context) or {}).items()
    sized = {key for key, term in fields if isinstance(term, Constant) and isinstance(term.value, list | str)}
    for expression, site in (each for each in usage.expressions if "length" in each[0].text):
        for node in ast.walk(expression.tree()):
            match node:
                case ast.Attribute(ast.Attribute(ast.Name("context"), key), "length") if key in sized:
                    message = f"context.{key}.length is JavaScript, and fails as Python"
                    yield finding(machine, "javascript", site.place, message, f"write len(context.{key})")
                case ast.Attribute(ast.Attribute() | ast.Subscript() as owner, "length") if may_be_ported:
                    text = ast.unparse(owner)
                    if text.startswith(("event.", "event[")) and site.event not in machine.chart.event_models:
                        message = f"{text}.length reads a field, and fails if {text} is a list or text"
                        fix = f"write len({text}), or {text}['length'] for a field"
                        yield finding(machine, "javascript", site.place, message, fix)
