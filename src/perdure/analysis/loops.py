"""Eventless transitions that never settle."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from perdure.analysis.findings import Finding, finding
from perdure.analysis.reach import Reach
from perdure.analysis.tree import domain, name
from perdure.chart import model
from perdure.chart.model import Act, State, Transition
from perdure.core.machine import Machine

_MAX_NAMED = 8


@dataclass(frozen=True, slots=True)
class _Hop:
    """An eventless transition from one leaf: the leaf that it leads to, and what it changes on the way."""

    transition: Transition
    landing: State
    assigns: bool
    restarts_work: bool


def eventless_loops(machine: Machine, reach: Reach) -> Iterator[Finding]:
    """A loop of guards that may exclude each other, or that assigns as it goes, may well end and is not reported."""
    forced: dict[State, _Hop] = {}
    guarded: list[tuple[State, _Hop]] = []
    for leaf in (reach.states[index] for index in sorted(reach.entered)):
        if leaf.children or leaf.kind == "history" or reach.ends_machine(leaf):
            continue
        options = (each for state in reach.chart.lineage(leaf.index) for each in state.always if each in reach.taken)
        for position, transition in enumerate(options):
            hop = _hop(reach, leaf, transition)
            if hop and position == 0 and transition in reach.certain:
                forced[leaf] = hop
            elif hop:
                guarded.append((leaf, hop))
            if transition in reach.certain:
                break
    # Where forced hops lead from each leaf, and whether they assign. They lead nowhere if they loop.
    ends: dict[State, tuple[State | None, bool]] = {}
    for leaf in forced:
        trail: dict[State, None] = {}
        while leaf in forced and leaf not in ends and leaf not in trail:
            trail[leaf] = None
            leaf = forced[leaf].landing
        if leaf in trail:
            cycle = list(trail)[list(trail).index(leaf) :]
            # An eventless transition that changes nothing is not taken again.
            if len(cycle) > 1 or forced[leaf].assigns or forced[leaf].restarts_work:
                yield _endless(machine, cycle, forced[leaf].transition)
        end, assigns = (None, False) if leaf in trail else ends.get(leaf, (leaf, False))
        for passed in reversed(trail):
            assigns |= forced[passed].assigns
            ends[passed] = end, assigns
    for leaf, hop in guarded:
        if ends.get(hop.landing) == (leaf, False) and not hop.assigns:
            message = f"once taken, this leads straight back to {name(leaf)!r} with the same context, and so again"
            fix = "change what the guard reads on the way, or wait for an event or a delay"
            yield finding(machine, "eventless-loop", hop.transition.place, message, fix)


def _endless(machine: Machine, cycle: list[State], first: Transition) -> Finding:
    names = [repr(name(state)) for state in cycle[:_MAX_NAMED]] + ["…"] * (len(cycle) > _MAX_NAMED)
    message = f"eventless transitions loop for ever: {' -> '.join([*names, names[0]])}"
    fix = "guard one of them, or make it wait for an event or a delay"
    # Another region may break the loop.
    in_region = any(above.kind == "parallel" for state in cycle for above in machine.chart.lineage(state.index))
    return finding(machine, "eventless-loop", first.place, message, fix, "warning" if in_region else "error")


def _hop(reach: Reach, leaf: State, transition: Transition) -> _Hop | None:
    if not transition.targets:
        return _Hop(transition, leaf, _assigns(reach, transition.actions), False)
    landing, acts = reach.states[transition.targets[0]], list(transition.actions)
    while landing.children:
        acts += landing.initial.actions if landing.initial else ()
        landing = reach.states[landing.initial.targets[0] if landing.initial else min(landing.children.values())]
    if landing.kind == "history":
        return None
    within = domain(reach.chart, transition)
    left, entered = (
        [state for state in reach.chart.lineage(end.index) if within.contains(state.index)] for end in (leaf, landing)
    )
    acts += [act for state in left for act in state.exit] + [act for state in entered for act in state.entry]
    return _Hop(transition, landing, _assigns(reach, acts), any(state.after or state.invokes for state in entered))


def _assigns(reach: Reach, acts: Iterable[Act]) -> bool:
    return any(
        isinstance(act, model.Assign)
        or (isinstance(act, model.Call) and bool(reach.meaning("actions", act)) and _assigns(reach, act.fallback))
        for act in acts
    )
