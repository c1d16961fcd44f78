"""The faults that a chart can have although it loads."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from perdure.analysis.events import unknown_events
from perdure.analysis.fields import unknown_fields
from perdure.analysis.findings import Finding, as_error, finding, silenced
from perdure.analysis.loops import eventless_loops
from perdure.analysis.ported import misread
from perdure.analysis.reach import Reach
from perdure.analysis.receivers import missing_receivers
from perdure.analysis.tree import DONE_STATE, domain, family, holds, labels, name
from perdure.analysis.usage import Usage
from perdure.chart.model import After, Call, Chart, Constant, State, Transition, WrittenDelay, descriptors
from perdure.core.arguments import checks_arguments
from perdure.core.definitions import binding_problems
from perdure.core.machine import Machine
from perdure.errors import ChartError


@checks_arguments
def check(machine: Machine, *, require_functions: bool = False) -> list[Finding]:
    """Find the faults that a chart can have although it loads. No function is called.

    Args:
        machine: The machine to check, with its children.
        require_functions: Whether a name that an engine would refuse, such as an unbound one, is an error.

    Returns:
        The findings, each chart's in the order of their lines, without the warnings that `meta: {noqa: rule}` silences.

    Example:
        ```python
        assert not perdure.analysis.check(order)
        ```
    """
    # A table's detached sub-machines are machines of their own, in the table's document.
    documents: defaultdict[Machine, list[Machine]] = defaultdict(list)
    usages = {member: Usage(Reach(member)) for member in family(machine)}
    for member in usages:
        documents[member.whole].append(member)
    found: list[Finding] = []
    for whole, members in documents.items():
        own = [each for member in members for each in _faults(member, usages, require_functions)]
        skipped = ["unknown-field"] * _lacks_a_model(whole) + ["unbound"] * (not require_functions)
        found += sorted(silenced(members, own, skipped), key=lambda each: each.line or 0)
    return list(dict.fromkeys(found))


def _faults(machine: Machine, usages: dict[Machine, Usage], require_functions: bool) -> Iterator[Finding]:
    usage = usages[machine]
    reach = usage.reach
    rules = (_unreachable, _never_taken, _dead_ends, eventless_loops, _unhandled_failures, _restarted_regions)
    for rule in (*rules, _beaten_timers):
        yield from rule(machine, reach)
    yield from unknown_fields(machine, usage)
    yield from unknown_events(machine, usage)
    yield from missing_receivers(machine, usages)
    yield from misread(machine, usage)
    if require_functions:
        yield from _unbound(machine)
        if machine.chart.context_model and not machine.context_model:
            message = f"no model is bound to {machine.chart.context_model!r}, so the context is not validated"
            yield finding(machine, "unbound", ("schemas", "context"), message, "pass it in models=")


def _lacks_a_model(machine: Machine) -> bool:
    is_unbound = any(kind in ("models", "actors") for kind, _ in machine.program.compiled.unbound)
    return is_unbound or bool(machine.chart.context_model and not machine.context_model)


def _unbound(machine: Machine) -> list[Finding]:
    try:
        problems = binding_problems(machine)
    except ChartError as too_many:
        problems = list(too_many.problems)
    return [as_error(problem, "unbound") for problem in problems]


def _unreachable(machine: Machine, reach: Reach) -> Iterator[Finding]:
    for state in reach.states:
        if state.index not in reach.entered and state.parent in reach.entered:
            message = f"the state {name(state)!r} is unreachable"
            yield finding(machine, "unreachable", state.place, message, "add a transition to it, or remove it")


def _never_taken(machine: Machine, reach: Reach) -> Iterator[Finding]:
    for transition, label in labels(reach.chart).items():
        if transition not in reach.taken:
            cause, fix = reach.why_not(transition)
            yield finding(machine, "never-taken", transition.place, f"{label} is never taken: {cause}", fix)


def _dead_ends(machine: Machine, reach: Reach) -> Iterator[Finding]:
    chart = reach.chart
    busy = {transition.source for transition in reach.taken}
    # The states whose transitions move all that is inside them; and by parallel state, the regions that move the rest.
    movers: set[int] = set()
    moving_regions: defaultdict[int, set[int]] = defaultdict(set)
    for transition in (each for each in reach.taken if each.targets):
        if transition.event != DONE_STATE + chart.states[transition.source].id:
            movers.add(transition.source)
        within = domain(chart, transition)
        for region, above in pairwise(chart.lineage(transition.source)):
            if above.kind == "parallel" and holds(within, above.index):
                moving_regions[above.index].add(region.index)
    for state in reach.states:
        if state.kind != "atomic" or state.index not in reach.entered or state.index in busy:
            continue
        steps = list(pairwise(chart.lineage(state.index)))
        can_leave = any(
            above.index in movers or any(region != inner.index for region in moving_regions[above.index])
            for inner, above in steps
        )
        # A state that has no alternative, in its region or its chart, is not meant to be left.
        fork = next((above for _, above in steps if above.kind == "parallel" or len(above.children) > 1), None)
        if not can_leave and fork and fork.kind == "compound":
            message = f"the state {name(state)!r} is a dead end: it is not final, and nothing leaves it"
            yield finding(machine, "dead-end", state.place, message, "make it final, or add a transition from it")


def _unhandled_failures(machine: Machine, reach: Reach) -> Iterator[Finding]:
    handlers: defaultdict[str, list[int]] = defaultdict(list)
    for state in reach.states:
        for event, group in state.on.items():
            if not reach.taken.isdisjoint(group):
                handlers[event].append(state.index)
    for state in (each for each in reach.states if each.index in reach.entered):
        for invoke in (each for each in state.invokes if not each.collect):
            events = descriptors(f"xstate.error.actor.{invoke.id}")
            if not any(_any_beside(reach.chart, state, handlers[event]) for event in events):
                message = f"the invoke of {invoke.src!r} has no error path, so its failure halts the instance"
                fix = "declare its error()" if machine.is_typed else "add 'onError'"
                yield finding(machine, "no-error-path", invoke.place, message, fix)


def _any_beside(chart: Chart, state: State, others: list[int]) -> bool:
    """Whether one of `others`, which are sorted, can be active together with `state`."""
    spans = [(state.index, state.last)]
    for inner, above in pairwise(chart.lineage(state.index)):
        is_parallel = above.kind == "parallel"
        spans += [(above.index, inner.index - 1), (inner.last + 1, above.last)] if is_parallel else [(above.index,) * 2]
    return any(bisect_left(others, first) < bisect_left(others, last + 1) for first, last in spans)


def _restarted_regions(machine: Machine, reach: Reach) -> Iterator[Finding]:
    for transition, label in labels(reach.chart).items():
        within, targets = domain(reach.chart, transition), transition.targets
        if transition not in reach.taken or within.kind != "parallel" or within.index == transition.source:
            continue
        # A target in every region, or the state itself or its history, says that all of them are meant.
        if len(targets) < len(within.children) and {within.index, *within.histories}.isdisjoint(targets):
            message = (
                f"{label} leaves its region, so every region of {name(within)!r} starts again, "
                "with its timers and actors"
            )
            fix = "raise an event, and take it inside the region that should move"
            yield finding(machine, "restarts-regions", transition.place, message, fix)


def _beaten_timers(machine: Machine, reach: Reach) -> Iterator[Finding]:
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
    if isinstance(delay, WrittenDelay) and ("delays", delay.name) in reach.shadowed:
        return None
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
