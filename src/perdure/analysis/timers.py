"""Timers that never fire, because a shorter one always leaves their state first."""

from collections import defaultdict
from collections.abc import Iterator

from perdure.analysis.findings import Finding, finding
from perdure.analysis.reach import Reach
from perdure.analysis.tree import domain, labels
from perdure.chart.model import After, Call, Constant, State, Transition, descriptors
from perdure.core.machine import Machine


def beaten_timers(machine: Machine, reach: Reach) -> Iterator[Finding]:
    """A timer of a state starts no earlier than those of the states around it, so their lengths can be compared."""
    takers: defaultdict[str, set[int]] = defaultdict(set)
    for state in reach.states:
        for event in state.on:
            takers[event].add(state.index)
    # For each state, the shortest timer that is sure to leave it, whether its own or that of a state around it.
    shortest: dict[int | None, tuple[int, Transition]] = {}
    names = labels(reach.chart)
    for state in reach.states:
        lengths = [(length, timer) for timer in state.after if (length := _length(reach, timer)) is not None]
        exits = [(length, it) for length, timer in lengths if (it := _sure_exit(reach, state, timer, takers))]
        exits += [shortest[state.parent]] if state.parent in shortest else []
        if not exits:
            continue
        limit, winner = shortest[state.index] = min(exits, key=lambda each: each[0])
        for timer in (timer for length, timer in lengths if length > limit):
            for transition in (each for each in state.on.get(timer.key, ()) if each in reach.taken):
                message = f"{names[transition]} is never taken: {names[winner]} always comes first"
                fix = "shorten it, or move it to a state that stays active for that long"
                yield finding(machine, "beaten-timer", transition.place, message, fix)


def _length(reach: Reach, timer: After) -> int | None:
    delay = reach.meaning("delays", timer.delay) if isinstance(timer.delay, Call) else timer.delay
    return delay.value if isinstance(delay, Constant) else None


def _sure_exit(reach: Reach, state: State, timer: After, takers: dict[str, set[int]]) -> Transition | None:
    """A transition of the timer, if its firing always leaves the state."""
    group = [each for each in state.on.get(timer.key, ()) if each not in reach.blocked and not each.defers]
    # An invoke's time limit ends with the invoke, and a wildcard in another state may take the timer's event.
    around = {each.index for each in reach.chart.lineage(state.index)}
    if timer.actor or reach.certain.isdisjoint(group) or any(takers[it] - around for it in descriptors(timer.key)):
        return None
    targets = [reach.states[index] for each in group for index in each.targets]
    may_return = any(target.kind == "history" and target.parent in around for target in targets)
    leaves = all(each.targets and domain(reach.chart, each).contains(state.index) for each in group)
    return group[0] if leaves and not may_return else None
