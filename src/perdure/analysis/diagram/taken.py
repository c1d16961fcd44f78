"""The arrows that an instance took, worked out from its states before and after an event.

A journal does not name transitions, and replaying it is too slow for many instances. So the planner is run with its
guards going both ways, and an arrow counts if every way from the one state to the other has it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from perdure.analysis.diagram.captions import ArrowKey, arrows_of
from perdure.chart import model
from perdure.core.configuration import Configuration, is_complete, leaves_in
from perdure.core.machine import Machine
from perdure.core.planner import Plan, Planner
from perdure.core.terms import Evaluate

# With more plans than this to look at, no arrow is claimed.
_MAX_PLANS = 200


def _configuration(machine: Machine, text: str) -> Configuration | None:
    """`None` if the text is of another version, and does not fit this one."""
    leaves = [machine.paths.get(path) for path in leaves_in(text, machine.chart)]
    active = frozenset(state.index for leaf in leaves if leaf for state in machine.chart.lineage(leaf.index))
    found = machine.program.configurations.get(active)
    return found if found.text == text else None


def _plans(machine: Machine, source: Configuration, event: str | None, end: Configuration) -> Iterator[Plan]:
    """One for each way that the guards can answer. A history state is taken to lead to the `end`."""
    compiled, scripts = machine.program.compiled, [list[bool]()]
    guards = set(map(id, compiled.guards.values()))
    while scripts:
        script, given = scripts.pop(), list[bool]()

        def ask(question: Evaluate, script: list[bool] = script, given: list[bool] = given) -> Any:
            if id(question) not in guards:
                return [state.id for state in end.leaves]
            if len(given) >= len(script):
                scripts.append([*given, False])
            given.append(script[len(given)] if len(given) < len(script) else True)
            return given[-1]

        yield Planner(compiled, source, ask).plan(event)


def _raised(source: Configuration, plan: Plan) -> set[str]:
    """The types of the events that a microstep may raise."""
    actions = [
        *(action for state in source.states for action in state.exit),
        *(action for transition in plan.transitions for action in transition.actions),
        *(action for state in plan.target.states for action in state.entry),
    ]
    events = (it.event for it in actions if isinstance(it, model.Post) and it.to == "self" and it.delay is None)
    states, active = source.chart.states, plan.target.active
    done = (state for state in plan.target.states if state.children and is_complete(states, state, active))
    return {it.value["type"] for it in events if isinstance(it, model.Constant)} | {
        f"xstate.done.state.{state.id}" for state in done
    }


@lru_cache(maxsize=4096)
def arrows_taken(machine: Machine, source: str, event: str, target: str) -> frozenset[ArrowKey]:
    """`source` and `target` are the texts of configurations. It is empty if the move does not fit this chart."""
    start, end = _configuration(machine, source), _configuration(machine, target)
    if start is None or end is None:
        return frozenset()
    ways, left = list[frozenset[ArrowKey]](), _MAX_PLANS
    # Each is a configuration, the events that may be taken there, and the arrows on the way. `None` is no event.
    pending = [(start, frozenset[str | None]({event}), frozenset[ArrowKey]())]
    seen = set[object]()
    while pending:
        at, events, arrows = pending.pop()
        raised = events if None in events else frozenset[str | None]({None})
        for trigger, plan in ((each, plan) for each in events for plan in _plans(machine, at, each, end)):
            if (left := left - 1) < 0:
                return frozenset()
            taken = arrows.union(*(arrows_of(machine.chart, each) for each in plan.transitions))
            if plan.transitions and (plan.target.active, taken) not in seen:
                seen.add((plan.target.active, taken))
                pending.append((plan.target, raised | _raised(at, plan), taken))
            elif not plan.transitions and trigger is None and at.active == end.active:
                ways.append(arrows)
    return frozenset.intersection(*ways) if ways else frozenset()
