"""Which states may be entered, and which transitions may be taken.

The combinations of parallel states are too many to list, and context has no bound. So each state is judged alone, and
whatever cannot be ruled out is taken to happen: any event may come, and any guard that reads data may go either way.
What is left over therefore cannot happen in any run, and the work grows with the chart's size times its depth.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from perdure.analysis.tree import DONE_STATE, domain, holds, name, transitions_of
from perdure.chart import model
from perdure.chart.expressions import Expression, Scope
from perdure.chart.model import Guard, State, Transition
from perdure.core.machine import Machine

# Why a transition is never taken, and what to do about it.
Reason = tuple[str, str]


class Reach:
    def __init__(self, machine: Machine) -> None:
        self.chart = machine.chart
        self.states = machine.chart.states
        self.shadowed = machine.program.compiled.shadowed
        self.entered: set[int] = set()
        self.taken: set[Transition] = set()
        # Transitions that are taken whenever their state is asked, and those that cannot be even while it is active.
        self.certain: set[Transition] = set()
        self.blocked: dict[Transition, Reason] = {}
        self._defaulted: set[int] = set()
        self._restored: set[int] = set()
        self._idle_regions = {each.index: set(each.children.values()) for each in self.states}
        self._unfinished = {each.index: set(each.children.values()) for each in self.states}
        self._done_events: set[str] = set()
        self._waiting: defaultdict[str, list[Transition]] = defaultdict(list)
        self._pending: list[Transition] = []
        self._block()
        self._enter_by_default(self.states[0])
        while self._pending:
            transition = self._pending.pop()
            self.taken.add(transition)
            self._enter(transition.targets, domain(self.chart, transition))

    def why_not(self, transition: Transition) -> Reason:
        source = self.states[transition.source]
        if source.index not in self.entered:
            return f"{name(source)!r} is unreachable", "add a transition to that state, or remove it"
        unfinished = "the state that it waits for never finishes"
        return self.blocked.get(transition, (unfinished, "give that state, or each region, a reachable final state"))

    def meaning(self, kind: str, call: model.Call) -> object:
        """What the chart declares under a name, unless a function has taken its place."""
        return None if (kind, call.name) in self.shadowed else call.fallback

    def ends_machine(self, state: State) -> bool:
        return state.kind == "final" and state.parent == 0 and self.states[0].kind == "compound"

    def _verdict(self, guard: Guard | None, source: State) -> bool | None:
        """A guard's answer, if it is always the same."""
        match guard:
            case None:
                return True
            case model.Constant(value):
                return bool(value)
            case Expression() if not guard.reads:
                try:
                    return bool(guard.evaluate(Scope()))
                except Exception:
                    return None
            case model.Call() if self.meaning("guards", guard) is not None:
                return self._verdict(guard.fallback, source)
            case model.InState(reference):
                index = self.chart.references[reference]
                shared = next(state for state in self.chart.lineage(source.index) if holds(state, index))
                if shared.index == index:
                    return True
                return None if shared is source or shared.kind == "parallel" else False
            case model.Logic(operator, operands):
                verdicts, decisive = {self._verdict(each, source) for each in operands}, operator == "or"
                verdict = decisive if decisive in verdicts else None if None in verdicts else not decisive
                return None if verdict is None else verdict != (operator == "not")
        return None

    def _block(self) -> None:
        # For each state, the events that it or the states inside it surely take.
        absorbed: dict[int, set[str]] = {}
        for state in reversed(self.states):
            inner = [absorbed.pop(child) for child in state.children.values()] or [set()]
            below = set.union(*inner) if state.kind == "parallel" else set.intersection(*inner)
            self._judge(state, state.always)
            for event, group in state.on.items():
                self._judge(state, group)
                if event in below:
                    self._rule_out(group, "the states inside always take its event first", "guard theirs, or remove it")
            absorbed[state.index] = below | {event for event, group in state.on.items() if self.certain & set(group)}
            if self.ends_machine(state):
                self._rule_out(transitions_of(state), "its state ends the machine", "remove it, or the state's 'final'")
            elif self._is_passed_through(state):
                waiting = (each for group in state.on.values() for each in group)
                self._rule_out(waiting, "its state is always left at once", "guard the state's eventless transition")

    def _judge(self, state: State, group: Iterable[Transition]) -> None:
        is_decided, asked = False, set()
        for transition in (each for each in group if not each.defers):
            guard, verdict = transition.guard, self._verdict(transition.guard, state)
            if is_decided:
                self._rule_out([transition], "an earlier one is always taken first", "guard that one, or put it last")
            elif verdict is False:
                self._rule_out([transition], "its guard is always false", "correct the guard, or remove the transition")
            elif verdict:
                is_decided = True
                self.certain.add(transition)
            elif isinstance(guard, Expression):
                if guard.text in asked:
                    self._rule_out([transition], "an earlier one has the same guard", "change one of the guards")
                asked.add(guard.text)

    def _rule_out(self, transitions: Iterable[Transition], cause: str, fix: str) -> None:
        for transition in transitions:
            self.blocked.setdefault(transition, (cause, fix))

    def _is_passed_through(self, state: State) -> bool:
        """Whether the state is always left at once. In a region it may not be, since another's transition may win."""
        exits = [each for each in state.always if each not in self.blocked]
        if state.children or not exits or exits[-1] not in self.certain or not all(each.targets for each in exits):
            return False
        targets = (self.states[index] for each in exits for index in each.targets)
        may_return = any(target.kind == "history" or holds(target, state.index) for target in targets)
        return not may_return and all(above.kind != "parallel" for above in self.chart.lineage(state.index))

    def _enter(self, targets: tuple[int, ...], within: State) -> None:
        way = {state.index for target in targets for state in self.chart.lineage(target) if holds(within, state.index)}
        for state in (self.states[index] for index in way):
            self._mark(state)
            if state.kind == "parallel":
                for region in self._idle_regions[state.index] - way:
                    self._enter_by_default(self.states[region])
                self._idle_regions[state.index] = self._idle_regions[state.index] & way
        for target in targets:
            self._enter_by_default(self.states[target])

    def _enter_by_default(self, state: State) -> None:
        if state.index in self._defaulted:
            return
        self._defaulted.add(state.index)
        self._mark(state)
        if state.kind == "history":
            self._restore(state, self.states[state.parent or 0])
        elif state.initial:
            self._enter(state.initial.targets, state)
        else:
            for region in state.children.values():
                self._enter_by_default(self.states[region])

    def _restore(self, history: State, parent: State) -> None:
        if history.initial:
            self._enter(history.initial.targets, parent)
        else:
            self._enter_by_default(parent)
        # A shallow record enters a child by its default, even one that was only ever entered further in.
        if not history.deep:
            self._restored.add(parent.index)
            for child in self.entered.intersection(parent.children.values()):
                self._enter_by_default(self.states[child])

    def _mark(self, state: State) -> None:
        if state.index in self.entered:
            return
        self.entered.add(state.index)
        for transition in (each for each in transitions_of(state) if each not in self.blocked):
            event = unicodedata.normalize("NFC", transition.event or "")
            waits = event.startswith(DONE_STATE) and not event.endswith("*") and event not in self._done_events
            (self._waiting[event] if waits else self._pending).append(transition)
        if state.parent in self._restored:
            self._enter_by_default(state)
        if state.kind == "final":
            self._finish(state)

    def _finish(self, state: State) -> None:
        event = unicodedata.normalize("NFC", DONE_STATE + state.id)
        self._done_events.add(event)
        self._pending += self._waiting.pop(event, ())
        if state.parent is not None:
            parent, unfinished = self.states[state.parent], self._unfinished[state.parent]
            unfinished.discard(state.index)
            if not unfinished if parent.kind == "parallel" else state.kind == "final":
                self._finish(parent)
