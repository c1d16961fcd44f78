"""Questions about a chart's shape, and names for its parts."""

from collections import Counter
from typing import Any

from perdure.chart.model import Chart, State, Transition
from perdure.chart.problems import Place
from perdure.core.machine import Machine

DONE_STATE = "xstate.done.state."

_OWN_EVENTS = {
    DONE_STATE: "done",
    "xstate.done.actor.": "done",
    "xstate.error.": "error",
    "xstate.timeout.": "timeout",
    "xstate.snapshot.": "snapshot",
}


def family(machine: Machine) -> list[Machine]:
    """A machine and those below it, each once however often it is invoked."""
    found = [machine]
    for parent in found:
        children = dict.fromkeys(filter(None, map(parent.child, parent.program.compiled.actors)))
        found += [child for child in children if child not in found]
    return found


def value_at(machine: Machine, place: Place) -> Any:
    """What the chart's document has at a place, or `None`."""
    value: Any = machine.whole.chart.document
    try:
        for key in place:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value


def written_at(machine: Machine, place: Place) -> dict[str, Any]:
    """The mapping that the chart's document has at a place, or an empty one."""
    value = value_at(machine, place)
    return value if isinstance(value, dict) else {}


def holds(state: State, index: int) -> bool:
    return state.index <= index <= state.last


def domain(chart: Chart, transition: Transition) -> State:
    """The state within which a transition's changes stay. With a history target they may stay within less."""
    source = chart.states[transition.source]
    if not transition.reenter and all(holds(source, target) for target in transition.targets):
        return source
    above = chart.lineage(source.parent)
    return next((state for state in above if all(map(state.contains, transition.targets))), chart.states[0])


def transitions_of(state: State) -> list[Transition]:
    return [each for group in (state.always, *state.on.values()) for each in group if not each.defers]


def is_written(chart: Chart, transition: Transition) -> bool:
    """A table's reader adds transitions of its own, which announce that a sub-machine has ended."""
    announces_detached = transition.source == 0 and transition.place[-2:-1] == ("children",)
    return not announces_detached and transition.place != chart.states[transition.source].place


def name(state: State) -> str:
    return ".".join(state.path) or state.id


def labels(chart: Chart) -> dict[Transition, str]:
    """A distinct name, such as `paid --SHIP--> shipping`, for each transition that the chart's author wrote."""
    found, seen = {}, Counter[str]()
    for state in chart.states:
        for transition in transitions_of(state):
            if is_written(chart, transition):
                targets = ", ".join(name(chart.states[index]) for index in transition.targets) or "(stays)"
                label = f"{name(state)} --{_trigger(state, transition.event)}--> {targets}"
                seen[label] += 1
                found[transition] = label if seen[label] == 1 else f"{label} #{seen[label]}"
    return found


def _trigger(source: State, event: str | None) -> str:
    if event is None:
        return "always"
    if event.startswith("xstate.after."):
        return f"after {event.removeprefix('xstate.after.').removesuffix(f'.{source.id}')}"
    return next((word for prefix, word in _OWN_EVENTS.items() if event.startswith(prefix)), event)
