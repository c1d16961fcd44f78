"""Taking a proof's steps on the simulator, held back so that late effects come when the steps say."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from perdure.analysis.moves import Path, Step
from perdure.analysis.proof.choices import Guards, listed
from perdure.analysis.proof.instances import can_be_late, in_order
from perdure.analysis.proof.world import ALL_TRACKED, Condition, World, invariants_of
from perdure.analysis.samples import input_or_sample
from perdure.chart.data import Event
from perdure.chart.durations import milliseconds
from perdure.chart.retry import Retry
from perdure.core import step as core
from perdure.core.arguments import checks_arguments
from perdure.core.effects import LOG, Action, StartActor
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot, next_timer
from perdure.durable import rules
from perdure.durable.agenda import Task
from perdure.durable.attempts import SUCCEEDED, AttemptOutcome, time_limit
from perdure.testing.simulator import Simulator, _Instance


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


def kept_calls(names: Iterable[str] | None) -> Container[str]:
    return _Everything() if names is None else frozenset(listed(names, "calls"))


class _HeldSimulator(Simulator):
    """It calls no function, and does nothing that can be late until a step says so."""

    def __init__(
        self, machine: Machine, input: Any, now: Any, deps: Any, retry: Any, kept: Container[str], late: Container[str]
    ) -> None:
        self._kept, self._late, self._calls = kept, late, list[str]()
        self._ignored: Event | None = None
        self._stragglers: list[tuple[str, str | None]] = []
        # By `id()`, the tasks whose work has been done. They are kept so that no other gets the same.
        self._done: dict[int, Task] = {}
        super().__init__(machine, input, now, deps, retry)

    def world(self) -> World:
        return World(in_order(self._instances.values()), self._calls, self._ignored, ALL_TRACKED)

    def take(self, step: Step, check: Callable[[], None]) -> None:
        """A step that is not possible is passed over, since the chart may have been mended."""
        self._ignored = None
        owner = next((it for it in reversed(self._instances.values()) if it.prefix[:-1] == (step.actor or "")), None)
        running = self._running(step.actor)
        if step.kind == "advance":
            self._pass_time(self.now + milliseconds(step.value), check)
        elif step.kind == "perform":
            for instance in self._instances.values():
                task = rules.first_unblocked(instance) if instance.prefix[:-1] == (step.actor or "") else None
                if task and task.name == step.value:
                    self._perform(instance)
                    break
        elif step.kind == "take_effect":
            self._take_effect(step, running)
        elif step.kind == "end":
            for instance, task in [each for each in running if each[1].is_stopped][:1]:
                rules.attempt_ended(instance, task, AttemptOutcome("cancelled"), self.now)
        elif step.kind == "send" and owner:
            self._apply(
                owner, owner.machine.accept(step.value if isinstance(step.value, dict) else {"type": step.value})
            )
        elif wanted := [each for each in running if rules.is_wanted(*each)]:
            instance, task = wanted[-1]
            self._end_attempt(instance, task, step)
        self._run_until(self.now)

    def _running(self, actor: str | None) -> list[tuple[_Instance, Task]]:
        tasks = ((instance, task) for instance in self._instances.values() for task in instance.agenda.actors.values())
        return [(it, task) for it, task in tasks if it.prefix + getattr(task.effect, "id", "") == actor]

    def _end_attempt(self, instance: _Instance, task: Task, step: Step) -> None:
        start = task.effect
        assert isinstance(start, StartActor)
        if step.kind == "resolve":
            self._note_call(task)
            outcome = AttemptOutcome("succeeded", start.output(step.value))
        else:
            outcome = AttemptOutcome.of_error(step.value, is_retryable=False)
            if not start.settle and self._has_limit(start):
                self._leave_behind(instance, task)
        rules.attempt_ended(instance, task, outcome, self.now)

    def _has_limit(self, start: StartActor) -> bool:
        return time_limit(self._policy.retry, start.retry) is not None

    def _take_effect(self, step: Step, running: list[tuple[_Instance, Task]]) -> None:
        if step.value is not None and (step.value, step.actor) in self._stragglers:
            self._stragglers.remove((step.value, step.actor))
            self._calls.append(step.value)
        elif tasks := [task for _, task in running if id(task) not in self._done]:
            self._note_call(tasks[0])

    def _note_call(self, task: Task) -> None:
        if task.name in self._kept and id(task) not in self._done:
            self._done[id(task)] = task
            self._calls.append(task.name)

    def _leave_behind(self, instance: _Instance, task: Task) -> None:
        if task.name in self._kept and id(task) not in self._done:
            self._stragglers.append((task.name, instance.prefix + getattr(task.effect, "id", "")))

    def _pass_time(self, end: int, check: Callable[[], None]) -> None:
        """Of the timers that are due at `end`, only the first fires. Each of the others is a step of its own."""
        while timers := [
            (timer, it) for it in in_order(self._instances.values()) if (timer := next_timer(it.snapshot))
        ]:
            (due, event), instance = min(timers, key=lambda each: each[0][0])
            if due > end:
                break
            self.now = max(self.now, due)
            self._apply(instance, event)
            if due == end:
                break
            self._run_until(self.now)
            check()
        self.now = end

    def _run_until(self, end: int) -> Snapshot:
        has_moved = True
        while has_moved:
            has_moved = False
            for instance in list(self._instances.values()):
                while instance.agenda.inbox or instance.snapshot.release:
                    for arrival in instance.agenda.inbox:
                        arrival.at = -1  # The steps say when timers fire.
                    due, has_moved = rules.next_transition(instance, self.now), True
                    assert due
                    rules.take_event(instance, due)
                    self._apply(instance, instance.machine.accept(due.event) if due.is_from_outside else due.event)
                while (task := rules.first_unblocked(instance)) and not self._is_held(instance, task):
                    self._perform(instance)
                    has_moved = True
        return self._snapshot

    def _is_held(self, instance: _Instance, task: Task) -> bool:
        return can_be_late(instance, task, self._instances, self._late)

    def _perform(self, instance: _Instance) -> None:
        turn = rules.next_effect(instance)
        assert turn
        order, task = turn
        if order == "cancel":
            start = task.effect
            assert isinstance(start, StartActor)
            self._forget(instance, start.id, start.token)
            is_open = task.name in self._kept and id(task) not in self._done
            if not (is_open and start.token in instance.agenda.settling_tokens()):
                self._leave_behind(instance, task)
                rules.attempt_ended(instance, task, AttemptOutcome("cancelled"), self.now)
        elif order != "pass":
            self._attempt(instance, task)

    def _run_function(self, instance: _Instance, task: Task, work: Action | StartActor) -> None:
        if isinstance(work, Action):
            if work.type != LOG:
                self._note_call(task)
            rules.attempt_ended(instance, task, SUCCEEDED, self.now)

    def _record(self, instance: _Instance, step: core.Step) -> None:
        if step.outcome == "ignored" and not step.event["type"].startswith("xstate."):
            self._ignored = step.event
        super()._record(instance, step)


@checks_arguments
def replay(
    machine: Machine,
    steps: Iterable[Step],
    *,
    always: Iterable[Condition] = (),
    input: Any = None,
    now: int | str | datetime = 0,
    deps: Any = None,
    retry: Retry | None = None,
    calls: Iterable[str] | None = None,
    holds_actions: bool = False,
    answers: Mapping[str, bool] | None = None,
) -> Simulator:
    """Take a counterexample's steps on a simulator, and check invariants after each. `Proof.test` writes this call.

    No action or actor is called. A step that the chart no longer allows is passed over.

    Args:
        machine: The machine to run.
        steps: The steps of a proof's path.
        always: The invariants, as for `prove`.
        input: The machine's input. If its model requires one and none is given, it is made up.
        now: The time at the start: epoch milliseconds, ISO 8601 text or a `datetime`.
        deps: What functions with a `deps` parameter are given.
        retry: The retry policy, where the chart has none.
        calls: The functions that `world.calls` lists, as for `prove`.
        holds_actions: Whether every action waits for its `perform` step, and not only those in `calls`.
        answers: What the unbound guards answer at the start. Each step has its own, and the default is true.

    Returns:
        The simulator after the last step, to be read and not driven further.

    Raises:
        AssertionError: An invariant fails.
        TransitionError: A guard, assignment or delay raised.
    """
    guards, invariants, taken = Guards(machine), invariants_of(always), list[str]()

    def check() -> None:
        for invariant in invariants:
            if fault := invariant.fault(simulator.world()):
                raise AssertionError(f"{fault} after {taken}: {simulator.world()!r}")

    guards.answer(answers or {})
    kept = kept_calls(calls)
    late = kept_calls(None) if holds_actions else kept
    simulator = _HeldSimulator(guards.machine, input_or_sample(machine, input), now, deps, retry, kept, late)
    check()
    for step in steps:
        taken.append(str(step))
        guards.answer(step.answers)
        simulator.take(step, check)
        check()
    return simulator


@dataclass(frozen=True, eq=False, repr=False)
class ProofPath(Path):
    """A counterexample. `_options` are the keywords with which `replay` repeats it."""

    _steps: tuple[Step, ...] = ()
    _options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self._steps

    def replay(self, invariant: Callable[[Snapshot], object] | None = None) -> Simulator:
        always = [lambda world: (answer := invariant(world.snapshot)) is None or answer] if invariant else []
        return replay(self._start.machine, self._steps, always=always, **self._options)
