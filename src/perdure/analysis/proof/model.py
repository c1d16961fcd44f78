"""All that can happen next in a state.

A failed attempt that is retried changes nothing that a chart can see, so a retry is not a step of its own: the function
simply takes longer. What remains of an attempt is its last outcome, and the moment at which its work is done.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from perdure.analysis.moves import Start, Step
from perdure.analysis.proof import zones
from perdure.analysis.proof.choices import Guards, Samples
from perdure.analysis.proof.instances import Call, Instance
from perdure.analysis.proof.states import Change, Setting, State, TimerRef
from perdure.analysis.proof.world import Tracked, UntrackedError
from perdure.chart.data import Event, output_data
from perdure.chart.model import descriptors
from perdure.core.calling import as_failure
from perdure.core.configuration import Configuration
from perdure.core.effects import StartActor
from perdure.core.snapshot import STOP
from perdure.durable import rules
from perdure.durable.agenda import Task
from perdure.durable.attempts import TIMED_OUT, AttemptOutcome, retry_delay, time_limit
from perdure.errors import DataError, TransitionError
from perdure.testing.simulator import DEFAULT_ID

# With no timer to bound it, this is the latest time that a chart which reads the clock is shown.
A_CENTURY = 36_500 * 86_400_000
# Into how many periods, in each of which it goes one way, the times of a step are divided at most.
_MAX_PERIODS = 4
_TIMER = Step("advance", 0)
_TIME_OUT = as_failure(TIMED_OUT)

Act = Callable[[Change], None]


@dataclass(slots=True)
class Move:
    """A step, and the state that it leads to. If it raises, it has the `error` and no state."""

    step: Step
    state: State | None
    error: Exception | None = None
    ignored: Event | None = None
    # The row of the timer that fires, the timers afterwards, and the least and most time that can have passed.
    firing: int | None = None
    timers: tuple[zones.Timer, ...] = ()
    passed: tuple[int, float] = (0, math.inf)


class _Outcome(NamedTuple):
    change: Change
    result: State | Exception
    answers: dict[str, bool]


class Model:
    """`tracked` has what the chart or an invariant has needed so far, of all that a search would do without."""

    def __init__(
        self, start: Start, setting: Setting, guards: Guards, samples: Samples, repeats: int, until: int | None
    ) -> None:
        self.start, self.setting, self.guards, self.samples, self.repeats = start, setting, guards, samples, repeats
        self.until, self.tracked = until, set[Tracked]()
        # What a proof has rested on so far.
        self.has_held_back = self.has_loose_times = False
        self._sends: dict[tuple[Configuration, str], list[tuple[Step, Event]]] = {}

    @property
    def reads_clock(self) -> bool:
        return "clock" in self.tracked

    def first_moves(self) -> list[Move]:
        machine = self.guards.machine
        input, self._sends = machine.accept_input(self.start.input), {}
        zone = zones.AT_THE_START if self.reads_clock else zones.NO_TIMERS
        return self._moves(None, zone, _TIMER, lambda change: change.begin(DEFAULT_ID, "", machine, input, None), None)

    def moves(self, state: State) -> Iterator[Move]:
        in_time = zones.moment(state.zone, state.delays, None)
        is_behind = any(each.agenda.queue or each.snapshot.ledger.deferred for each in state.instances)
        for step, act in self._steps(state) if in_time else ():
            assert in_time
            for move in self._moves(state, in_time, step, act, None):
                if not (is_behind and step.kind != "perform" and self._piles_up(state, move)):
                    yield move
        for row, timer in enumerate(state.timers, 1):
            if zone := zones.moment(state.zone, state.delays, row):
                for move in self._moves(state, zone, _TIMER, partial(_fire, timer), row):
                    if not (is_behind and in_time and self._piles_up(state, move)):
                        yield move

    def _piles_up(self, state: State, move: Move) -> bool:
        """Without this, any event that is deferred or passed on could be repeated until no search would end."""
        if move.state is None:
            return False
        before, after = (each.backlog(move.step.kind == "send") for each in (state, move.state))
        piles_up = any(self.repeats <= before[item] < count for item, count in after.items())
        self.has_held_back |= piles_up
        return piles_up

    def _steps(self, state: State) -> Iterator[tuple[Step, Act]]:
        for instance in state.instances:
            id, agenda = instance.id, instance.agenda
            for step, event in self._events_for(instance):
                yield step, partial(_send, id, event)
            if agenda.queue and not agenda.settling:
                yield Step("perform", agenda.queue[0].name, instance.prefix[:-1] or None), partial(_perform, id)
            for actor in agenda.actors.values():
                yield from self._ends(instance, actor)
        for place, straggler in enumerate(state.stragglers):
            yield Step("take_effect", straggler.name, straggler.actor), partial(_straggle, place)

    def _events_for(self, instance: Instance) -> list[tuple[Step, Event]]:
        snapshot, prefix = instance.snapshot, instance.prefix
        if snapshot.ledger.status != "active" and "ignored" not in self.tracked:
            return []
        configuration = snapshot.configuration
        if (found := self._sends.get((configuration, prefix))) is None:
            compiled, taken = instance.machine.program.compiled, {STOP}.union(*(it.on for it in configuration.states))
            takes_all = configuration.has_eventless or compiled.forwards or compiled.auto_forwards
            found = [
                (Step("send", sample, prefix[:-1] or None), event)
                for sample, event in self.samples.events[instance.machine]
                if takes_all or "ignored" in self.tracked or not taken.isdisjoint(descriptors(event["type"]))
            ]
            if len(self._sends) < 10_000:
                self._sends[configuration, prefix] = found
        return found

    def _ends(self, instance: Instance, actor: Task) -> Iterator[tuple[Step, Act]]:
        start, policy = actor.effect, self.setting.policy
        assert isinstance(actor, Call) and isinstance(start, StartActor)
        path, on = instance.prefix + start.id, partial(partial, _on_actor, instance.id, start.token)
        is_kept = actor.name in self.setting.calls
        if is_kept and not actor.has_taken_effect:
            yield Step("take_effect", actor.name, path), on(True, None, False)
        if actor.is_stopped:
            yield Step("end", None, path), on(False, AttemptOutcome("cancelled"), False)
        if not rules.is_wanted(instance, actor):
            return
        has_limit = time_limit(policy.retry, start.retry) is not None
        # Any failure may be that of a retry, after an attempt that timed out.
        follows_time_out = has_limit and retry_delay(policy.retry, start.retry, 1, float) is not None
        known = instance.snapshot.ledger.actors.get(start.id) or {"src": start.src}
        results = self.samples.results(instance.machine, start.id, known)
        for result in [*results, *[Step("reject", _TIME_OUT)] * has_limit]:
            step, is_unknown = Step(result.kind, result.value, path), follows_time_out or result.value is _TIME_OUT
            if result.kind == "resolve":
                yield step, on(True, AttemptOutcome("succeeded", output_data(result.value, "output")), False)
            elif is_unknown or not actor.has_taken_effect:
                yield step, on(False, AttemptOutcome.of_error(result.value, False), is_unknown and not start.settle)

    def _moves(self, state: State | None, zone: zones.Zone, step: Step, act: Act, firing: int | None) -> list[Move]:
        if not self.reads_clock:
            return [self._move(state, zone, step, each, firing) for each in self._outcomes(state, act, None)]
        tried = cache(lambda passed: self._outcomes(state, act, self.start.now + passed))
        moves = []
        for first, last, end in self._periods(zone, tried):
            period, early, late = zones.during(zone, first, end), tried(first), tried(last)
            for it, other in zip(early, late, strict=True):
                moves.append(replace(self._move(state, period, step, it, firing, other.change), passed=(first, end)))
            if not all(map(_keep_the_same_data, early, late)):
                # The earliest time stands in the data for all the others, so a counterexample has to be confirmed.
                self.has_loose_times = True
                if (last := min(last, self.until or A_CENTURY)) > first:
                    fixed = zones.during(zone, last, last)
                    moves += [
                        replace(self._move(state, fixed, step, it, firing), passed=(last, last)) for it in tried(last)
                    ]
        return moves

    def _periods(self, zone: zones.Zone, tried: Callable[[int], list[_Outcome]]) -> Iterator[tuple[int, int, float]]:
        """The first time of each period, the last that was tried, and its end.

        A step that goes the same way at two times is taken to do so in between.
        """
        first, most = zones.span(zone)
        latest = int(min(most, first + A_CENTURY))

        def differs(passed: int) -> bool:
            one, other = tried(first), tried(passed)
            return len(one) != len(other) or not all(map(_go_the_same_way, one, other))

        for _ in range(_MAX_PERIODS):
            if not differs(latest):
                yield first, latest, most
                return
            change = first + bisect_left(range(first, latest), True, key=differs)
            yield first, change - 1, change - 1
            first = change
        yield latest, latest, latest

    def _outcomes(self, state: State | None, act: Act, now: int | None) -> list[_Outcome]:
        def attempt() -> tuple[Change, State | Exception]:
            change = Change(self.setting, state, now)
            try:
                act(change)
                return change, change.finish()
            except (TransitionError, DataError) as error:
                if now is None:
                    raise UntrackedError("clock") from error
                return change, error

        if not self.guards.names:
            return [_Outcome(*attempt(), {})]
        return [_Outcome(*result, answers) for result, answers in self.guards.each_way(attempt)]

    def _move(
        self, old: State | None, zone: zones.Zone, step: Step, it: _Outcome, firing: int | None, late: Any = None
    ) -> Move:
        """`late` is the same change at its latest time. A timer that is due at the same time in both is a deadline."""
        change, state, answers = it
        step = replace(step, answers=answers) if answers else step
        if isinstance(state, Exception):
            return Move(step, None, state, firing=firing)
        timers = []
        for timer in state.timers:
            if (new := change.started.get(timer[:2])) is None:
                timers.append(zones.Timer(old.timers.index(timer) + 1 if old else None))
            elif late and new.due is not None and late.started[timer[:2]].delay != new.delay:
                timers.append(zones.Timer(None, len(zone) - 1, new.due - self.start.now))
            else:
                timers.append(zones.Timer(None, 0, new.delay))
        state.delays = tuple(old.delays[it.kept - 1] if old and it.kept else it.delay > 0 for it in timers)
        state.zone = zones.after(zone, tuple(timers), self.reads_clock)
        return Move(step, state, None, change.ignored, firing, tuple(timers))


def _keep_the_same_data(early: _Outcome, late: _Outcome) -> bool:
    one, other = early.result, late.result
    return isinstance(one, Exception) or isinstance(other, Exception) or one.key() == other.key()


def _go_the_same_way(early: _Outcome, late: _Outcome) -> bool:
    one, other = early.result, late.result
    if isinstance(one, Exception) or isinstance(other, Exception):
        return isinstance(one, Exception) and isinstance(other, Exception)
    ours, theirs = early.change.started, late.change.started
    places = [[(each.id, each.snapshot.configuration.active) for each in it.instances] for it in (one, other)]
    if (places[0], one.timers, early.answers, ours.keys()) != (places[1], other.timers, late.answers, theirs.keys()):
        return False
    return all(timer.delay == theirs[name].delay or timer.due == theirs[name].due for name, timer in ours.items())


def _send(id: str, event: Event, change: Change) -> None:
    change.apply(id, event)


def _fire(timer: TimerRef, change: Change) -> None:
    change.apply(timer.instance, {"type": timer.key, "token": timer.token})


def _perform(id: str, change: Change) -> None:
    change.perform(change.own(id))


def _straggle(place: int, change: Change) -> None:
    change.calls += (change.stragglers[place].name,)
    change.stragglers = change.stragglers[:place] + change.stragglers[place + 1 :]


def _on_actor(
    id: str, token: int, takes_effect: bool, outcome: AttemptOutcome | None, is_unknown: bool, change: Change
) -> None:
    instance = change.own(id)
    actor = instance.agenda.actors.get(token)
    assert actor
    if takes_effect:
        change.take_effect(actor)
    if is_unknown:
        change.leave_behind(instance, actor)
    if outcome:
        change.end(instance, actor, outcome)
