"""The rules of a statechart: which transitions an event takes, and what they leave and enter.

They are the algorithm of SCXML as XState 5 varies it. The rules search the tree of states, which is slow, but what
they decide depends only on the active states, the event's type, and the answers of guards and history records. So a
planner runs once for each such combination, asks for those answers through `ask`, and leaves a flat `Plan` to reuse.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from perdure.chart import model
from perdure.chart.model import Guard, State, Transition
from perdure.core.configuration import Configuration, is_complete
from perdure.core.operations import Operation, Operations
from perdure.core.step import Step
from perdure.core.terms import Evaluate


@dataclass(frozen=True, slots=True)
class Plan:
    """One microstep. With no `transitions` nothing happens, except that an event may be deferred."""

    target: Configuration
    transitions: tuple[Transition, ...] = ()
    operations: tuple[Operation, ...] = ()
    defers: bool = False


class Planner:
    def __init__(self, compiled: Operations, configuration: Configuration, ask: Callable[[Evaluate], Any]) -> None:
        self.compiled = compiled
        self.chart, self.states = compiled.chart, compiled.chart.states
        self.configuration = configuration
        self.ask = ask
        self.verdicts: dict[Transition, bool] = {}
        self.records: dict[int, tuple[int, ...]] = {}
        self.operations: list[Operation] = []

    def plan(self, event: str | None) -> Plan:
        """`event` is `None` for eventless transitions."""
        if event is None:
            chosen = list(dict.fromkeys(filter(None, map(self._eventless, self.configuration.leaves))))
        else:
            chosen = self._select(self.states[0], event)
        taken = self._without_conflicts([transition for transition in chosen if not transition.defers])
        if not taken:
            return Plan(self.configuration, defers=bool(chosen))
        leaving = set().union(*map(self._exit_set, taken))
        self._leave(leaving)
        for transition in taken:
            self.operations += self.compiled.of_transition[transition]
        entering: dict[int, bool] = {}
        for transition in taken:
            if transition.targets:
                self._add_entries(self._domain(transition), self._targets(transition), entering)
        return self._enter(set(self.configuration.active - leaving), entering, tuple(taken))

    def first_plan(self) -> Plan:
        entering: dict[int, bool] = {}
        self._add_entries(None, [0], entering)
        return self._enter(set(), entering, ())

    def _select(self, state: State, event: str) -> list[Transition]:
        children = self.configuration.children.get(state.index, ())
        inner = [transition for child in children for transition in self._select(child, event)]
        return inner or self._first_enabled(self._candidates(state, event))

    def _candidates(self, state: State, event: str) -> Iterator[Transition]:
        for descriptor in model.descriptors(event) if state.on else ():
            for transition in state.on.get(descriptor, ()):
                if not (transition.defers and descriptor == "*" and event.startswith("xstate.")):
                    yield transition

    def _eventless(self, leaf: State) -> Transition | None:
        for state in self.chart.lineage(leaf.index):
            if enabled := self._first_enabled(state.always):
                return enabled[0]
        return None

    def _first_enabled(self, candidates: Iterable[Transition]) -> list[Transition]:
        for transition in candidates:
            if transition not in self.verdicts:
                known = True if transition.guard is None else self._known(transition.guard)
                self.verdicts[transition] = self.ask(self.compiled.guards[transition]) if known is None else known
            if self.verdicts[transition]:
                return [transition]
        return []

    def _known(self, guard: Guard) -> bool | None:
        """A guard's verdict, if the active states alone decide it."""
        match guard:
            case model.InState(reference):
                return self.chart.references[reference] in self.configuration.active
            case model.Logic("not", (operand,)) if (inner := self._known(operand)) is not None:
                return not inner
        return None

    def _without_conflicts(self, transitions: list[Transition]) -> list[Transition]:
        if len(transitions) < 2:
            return transitions
        kept: dict[Transition, set[int]] = {}
        leavers: dict[int, Transition] = {}
        for transition in transitions:
            exits = self._exit_set(transition)
            rivals = {leavers[index] for index in exits if index in leavers}
            if all(self.states[other.source].contains(transition.source) for other in rivals):
                for other in rivals:
                    for index in kept.pop(other):
                        del leavers[index]
                kept[transition] = exits
                leavers.update(dict.fromkeys(exits, transition))
        return list(kept)

    def _targets(self, transition: Transition) -> list[int]:
        """The targets, with each history state replaced by what it stands for."""
        targets: list[int] = []
        for state in (self.states[index] for index in transition.targets):
            if state.kind != "history":
                targets.append(state.index)
            elif record := self._record(state):
                targets += record
            else:
                parent = self.states[state.parent or 0]
                default = state.initial or parent.initial
                targets += self._targets(default) if default else parent.children.values()
        return targets

    def _record(self, history: State) -> tuple[int, ...]:
        if history.index not in self.records:
            ids = self.ask(_recall(history.id))
            inside = self.states[(history.parent or 0) + 1 : self.states[history.parent or 0].last + 1]
            self.records[history.index] = tuple(state.index for state in inside if state.id in ids) if ids else ()
        return self.records[history.index]

    def _domain(self, transition: Transition) -> int | None:
        """The state within which all changes stay. `None` if even the root is left."""
        source, targets = self.states[transition.source], self._targets(transition)
        if not transition.reenter and all(each == source.index or source.contains(each) for each in targets):
            return source.index
        for ancestor in self.chart.lineage(source.parent):
            if all(map(ancestor.contains, targets)):
                return ancestor.index
        return None if transition.reenter else 0

    def _exit_set(self, transition: Transition) -> set[int]:
        if not transition.targets:
            return set()
        domain = self._domain(transition)
        if domain is None:
            return set(self.configuration.active)
        found, pending = set(), [domain]
        while pending:
            inner = [child.index for child in self.configuration.children.get(pending.pop(), ())]
            found.update(inner)
            pending += inner
        return found

    def _leave(self, leaving: set[int]) -> None:
        states = [self.states[index] for index in sorted(leaving, reverse=True)]
        for state in states:
            for history in (self.states[index] for index in state.histories):
                if history.deep:
                    kept = [leaf for leaf in self.configuration.leaves if state.contains(leaf.index)]
                else:
                    kept = self.configuration.children[state.index]
                self.records[history.index] = tuple(each.index for each in kept)
                self.operations.append(_remember(history.id, [each.id for each in kept]))
        for state in states:
            self.operations += self.compiled.exit[state.index]

    def _add_entries(self, domain: int | None, targets: list[int], entering: dict[int, bool]) -> None:
        """`entering` says for each state whether its initial transition is taken."""
        wanted = {state.index for target in targets for state in self.chart.lineage(target, below=domain)}
        pending = [domain or 0]
        while pending:
            state = self.states[pending.pop()]
            if state.kind == "parallel":
                inner, by_default = list(state.children.values()), False
            else:
                inner = [index for index in wanted if self.states[index].parent == state.index]
                by_default = not inner and state.initial is not None
                if state.initial and by_default:
                    defaults = self._targets(state.initial)
                    wanted.update(each.index for target in defaults for each in self.chart.lineage(target, state.index))
                    inner = [index for index in wanted if self.states[index].parent == state.index]
            if state.index != domain:
                entering[state.index] = by_default
            pending += inner

    def _enter(self, active: set[int], entering: dict[int, bool], taken: tuple[Transition, ...]) -> Plan:
        completed: set[int] = set()
        is_done = False
        for state in (self.states[index] for index in sorted(entering)):
            active.add(state.index)
            self.operations += self.compiled.entry[state.index]
            if state.initial and entering[state.index]:
                self.operations += self.compiled.of_transition[state.initial]
            if state.kind == "final":
                is_done |= self._complete(state, active, completed)
        if is_done:
            self._finish(active)
        return Plan(self.configuration.owner.get(frozenset(active)), taken, self.compiled.joined(self.operations))

    def _complete(self, final: State, active: set[int], completed: set[int]) -> bool:
        """Raise the done events that entering a final state causes, and say whether the machine is done."""
        above = list(self.chart.lineage(final.parent))
        done = [above.pop(0)] if above[0].kind == "compound" else []
        while above and above[0].kind == "parallel" and above[0].index not in completed:
            if not is_complete(self.states, above[0], active):
                break
            completed.add(above[0].index)
            done.append(above.pop(0))
        for state in done:
            output = self.compiled.outputs[final.index] if state.kind == "compound" else None
            self.operations.append(_announce(state.id, output))
        if not above:
            root = self.states[0]
            self.operations.append(_conclude(self.compiled.outputs[0] if root.output else None))
        return not above

    def _finish(self, active: set[int]) -> None:
        for index in sorted(active, reverse=True):
            self.operations += self.compiled.exit[index]
        self.operations.append(lambda step: step.end("done"))


def _recall(id: str) -> Evaluate:
    return lambda step: tuple(step.ledger.history.get(id, ()))


def _remember(id: str, record: list[str]) -> Operation:
    def remember(step: Step) -> None:
        if step.ledger.history.get(id) != record:
            step.own().history[id] = record

    return remember


def _announce(id: str, output: Evaluate | None) -> Operation:
    type = f"xstate.done.state.{id}"
    return lambda step: step.raise_event({"type": type, "output": output(step) if output else None})


def _conclude(output: Evaluate | None) -> Operation:
    """The chart's `output` sees the root's done event. Without one, that event's output is the machine's."""

    def conclude(step: Step) -> None:
        assert step.raised
        cause, step.event = step.event, step.raised[-1]
        step.own().output = output(step) if output else step.event["output"]
        step.event = cause

    return conclude
