"""A host in memory, on virtual time. `perdure.durable.rules` decides what happens, and this module carries it out."""

import heapq
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Any

from perdure.chart.data import Event, loads
from perdure.chart.durations import Duration, instant, milliseconds
from perdure.chart.problems import choices
from perdure.chart.records import AnyEvent
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.calling import failure_data, is_retryable
from perdure.core.definitions import expect_machine
from perdure.core.effect_info import StepStore, attempt_info
from perdure.core.effects import LOG, Action, Emit, ScheduleTimer, Send, StartActor, StopActor
from perdure.core.events import outside_event, strict_event
from perdure.core.machine import Machine
from perdure.core.operations import name_of
from perdure.core.refusals import Verdict, log_line, reason_for, refuse_ending, verdict_of
from perdure.core.snapshot import STOP, WATCH, Ledger, Snapshot
from perdure.core.step import Step
from perdure.durable import rules
from perdure.durable.agenda import Agenda, Arrival, Command, Ending, Parent, Task
from perdure.durable.attempts import SUCCEEDED, AttemptOutcome
from perdure.errors import DataError, LoopError, UsageError
from perdure.logs import logger
from perdure.testing.calling import call_to_end

DEFAULT_ID = "simulation"
MAX_STEPS_AT_ONE_TIME = 100_000
# Checking a new `Retry` would take a third of the time that a simulator needs to start.
_DEFAULT_RETRY = Retry()


@dataclass(frozen=True, slots=True)
class Invocation:
    """An actor that has started and not ended.

    Attributes:
        id: What `resolve` and `reject` take. A child's actor is `child/actor`, and an item of a fan-out is `id[0]`.
        src: The name of its function or machine.
        input: The input that the chart gave it.
    """

    id: str
    src: str
    input: Any


@dataclass(eq=False, slots=True)
class _Instance:
    """The root or a child, as the rules see it. `prefix` begins the ids of its invocations."""

    id: str
    prefix: str
    machine: Machine
    snapshot: Snapshot
    policy: rules.Policy
    runs_children: bool
    agenda: Agenda[Task] = field(default_factory=Agenda)
    transitions: int = 0
    # By effect, what the attempts that failed have stored.
    steps: dict[str, StepStore] = field(default_factory=dict)
    new_task = staticmethod(Task)

    def is_child(self, src: str) -> bool:
        return self.runs_children and self.machine.child(src) is not None


class Simulator:
    """Runs a machine and its children in memory, on virtual time. It starts at once.

    Bound functions are called, and take no virtual time. An unbound action is only recorded, and an unbound actor waits
    for `resolve` or `reject`. Each call runs until nothing more is due. An action that fails for good ends its instance
    with the status `error`, and its exception is raised out of the call that ran it.

    Args:
        machine: A machine from `perdure.load`, or a `Chart`.
        input: The machine's input.
        now: The time at the start: epoch milliseconds, ISO 8601 text or a `datetime`. By default the epoch.
        deps: What functions with a `deps` parameter are given.
        retry: The retry policy, where the chart has none. It is applied without jitter.
        run_actors: If false, bound functions and child machines too wait for `resolve` or `reject`.
        instance_id: The root's id, which expressions and functions can read. By default `simulation`.

    Attributes:
        now: The time in epoch milliseconds.
        actions: Every custom action so far, children's too.
        emitted: Every emitted event so far.
        progress: All that functions have given to `effect.progress`.
        sent: The messages whose receiver is outside the simulation.

    Raises:
        DataError: The input is not JSON data, or does not fit its model.
        TransitionError: A guard, assignment or delay raised.

    Example:
        ```python
        simulator = Simulator(order, input={"total": 500})
        simulator.resolve("charge", "receipt-1")
        assert simulator.advance("30 days").state == "cancelled"
        ```
    """

    _id = DEFAULT_ID

    @checks_arguments
    def __init__(
        self,
        machine: Machine,
        input: Any = None,
        now: int | str | datetime | None = None,
        deps: Any = None,
        retry: Retry | None = None,
        *,
        run_actors: bool = True,
        instance_id: str | None = None,
    ) -> None:
        if instance_id is not None:
            self._id = name_of(instance_id, "an instance's id")
        self.now = 0 if now is None else instant(now)
        self.actions: list[Action] = []
        self.emitted: list[Event] = []
        self.progress: list[Any] = []
        self.sent: list[Send] = []
        self._deps, self._run_actors = deps, run_actors
        self._policy = rules.Policy(retry or _DEFAULT_RETRY, runs_ahead=True, keeps_late_results=True)
        self._instances: dict[str, _Instance] = {}
        self._actors: dict[str, tuple[_Instance, StartActor]] = {}
        self._ready: dict[_Instance, None] = {}
        # A heap of times to come back. An entry with an actor's token is for its retry, and follows timers in a tie.
        self._later: list[tuple[int, bool, int, _Instance, int]] = []
        self._order = count()
        self._fatal: Exception | None = None
        self._begin(self._id, "", expect_machine(machine), input, None)
        self._run_until(self.now)

    @property
    def snapshot(self) -> Snapshot:
        """The root machine's current snapshot."""
        return self._snapshot

    @property
    def invocations(self) -> list[Invocation]:
        """The running actors, children's too, in the order in which they started."""
        return [Invocation(id, start.src, start.input) for id, (_, start) in self._actors.items()]

    def send(self, event: AnyEvent, *, to: str | None = None, strict: bool = False) -> Snapshot:
        """Apply an event.

        Args:
            event: Its type, or a mapping with `type`.
            to: A running child machine that takes the event in place of the root, named as for `resolve`.
            strict: Raise in place of ignoring the event, and take none whose type starts with `xstate.`.

        Returns:
            The root's snapshot.

        Raises:
            Refusal: It is `strict`, and was neither applied nor deferred.
            DataError: The event is malformed, or does not fit its model.
            TransitionError: A guard, assignment or delay raised. That transition has changed nothing.
            UsageError: `to` names no running child machine.
        """
        instance = self._receiver(to)
        if strict:
            self._record(instance, self._strict_step(instance, event))
        else:
            self._apply(instance, instance.machine.accept(outside_event(event)))
        return self._run_until(self.now)

    def can(self, event: AnyEvent, *, to: str | None = None) -> Verdict:
        """Say whether a strict send would take an event. Guards and assignments are called, and nothing changes.

        Args:
            event: As for `send`.
            to: As for `send`.

        Returns:
            A verdict that is true if the event would be applied or deferred. A false one has the `reason`.

        Raises:
            DataError: The event is malformed, does not fit its model, or has a type that starts with `xstate.`.
            TransitionError: A guard, assignment or delay raised.
            UsageError: `to` names no running child machine.
        """
        return verdict_of(lambda: self._strict_step(self._receiver(to), event))

    def advance(self, duration: Duration) -> Snapshot:
        """Move the clock on, firing each timer and retry at its own time.

        Args:
            duration: Milliseconds, a `timedelta`, or text such as `"30 days"`.

        Returns:
            The root's snapshot.

        Raises:
            DataError: `duration` is not a duration.
            TransitionError: A guard, assignment or delay raised. The clock stays at that moment.
        """
        return self._run_until(self.now + milliseconds(duration))

    def resolve(self, invoke_id: str, output: Any = None) -> Snapshot:
        """End a running actor with an output. A child machine is stopped.

        Args:
            invoke_id: The `id` of one of `invocations`, or an invoke's id or `src` that only one of them has.
            output: What the chart sees as `event.output`.

        Returns:
            The root's snapshot.

        Raises:
            DataError: `output` is not JSON data.
            TransitionError: The chart could not take the result. The actor goes on waiting.
            UsageError: No running actor has that name, or several have.
        """
        owner, start = self._find(invoke_id)
        return self._end(owner, start, start.done(start.output(output)))

    def reject(self, invoke_id: str, exception: BaseException) -> Snapshot:
        """Fail a running actor for good: it is not retried. A child machine is stopped.

        Args:
            invoke_id: The actor, named as for `resolve`.
            exception: What the chart sees, as data, in `event.error`.

        Returns:
            The root's snapshot. Its status is `error` if nothing handles the failure.

        Raises:
            TransitionError: The chart could not take the failure. The actor goes on waiting.
            UsageError: No running actor has that name, or several have.
        """
        owner, start = self._find(invoke_id)
        return self._end(owner, start, start.failed(failure_data(exception)))

    def _receiver(self, to: str | None) -> _Instance:
        instance = self._instances[self._id] if to is None else self._child(*self._find(to))
        if instance is None:
            raise UsageError(f"{to!r} is not running as a machine, so it takes no events; resolve or reject it")
        return instance

    def _strict_step(self, instance: _Instance, event: AnyEvent) -> Step:
        machine, checked = instance.machine, strict_event(event)
        refuse_ending(machine, checked["type"], instance.snapshot.state)
        step = machine.step(instance.snapshot, machine.accept(checked), self.now, self._deps, instance_id=instance.id)
        if step.outcome == "ignored":
            raise reason_for(machine, step)
        return step

    def _find(self, name: str) -> tuple[_Instance, StartActor]:
        name = name_of(name, "an actor's name") if name.__class__ is not str else name
        if name in self._actors:
            return self._actors[name]
        found = [id for id, (_, start) in self._actors.items() if name in (start.id, start.src)]
        if len(found) != 1:
            problem = "more than one actor" if found else "no actor"
            raise UsageError(f"{problem} {name!r} is running; {choices(name, found or self._actors) or 'none is'}")
        return self._actors[found[0]]

    def _child(self, owner: _Instance, start: StartActor) -> _Instance | None:
        child = owner.agenda.children.get(start.token)
        return self._instances[child.id] if child else None

    def _end(self, owner: _Instance, start: StartActor, result: Event) -> Snapshot:
        self._apply(owner, result)
        if child := self._child(owner, start):
            del owner.agenda.children[start.token]
            self._post(child, {"type": STOP})
        elif owner.agenda.actors.get(start.token):
            del owner.agenda.actors[start.token]
        return self._run_until(self.now)

    def _run_until(self, end: int) -> Snapshot:
        steps = 0
        while self._ready or self._fatal or (self._later and self._later[0][0] <= end):
            if self._ready:
                if steps == MAX_STEPS_AT_ONE_TIME:
                    raise LoopError(f"{steps:,} steps ran with no time passing, in {self.snapshot.state!r}")
                instance, steps = next(iter(self._ready)), steps + 1
                self._take_events(instance)
                self._perform_effects(instance)
                del self._ready[instance]
                if instance.agenda.inbox or instance.snapshot.ledger.released is not None:
                    self._ready[instance] = None
            elif self._fatal:
                error, self._fatal = self._fatal, None
                raise error
            else:
                due, _, _, instance, token = heapq.heappop(self._later)
                if due > self.now:
                    self.now, steps = due, 0
                self._ready[instance] = None
                if (actor := instance.agenda.actors.get(token)) and not rules.drop_if_over(instance, actor):
                    self._attempt(instance, actor)
        self.now = end
        return self._snapshot

    def _wake(self, instance: _Instance, due: int, token: int = 0) -> None:
        heapq.heappush(self._later, (due, token > 0, next(self._order), instance, token))

    def _post(self, receiver: _Instance, event: Event) -> None:
        receiver.agenda.inbox.append(Arrival(event, self.now))
        self._ready[receiver] = None

    def _begin(self, id: str, prefix: str, machine: Machine, input: Any, parent: Parent | None) -> None:
        step = machine.begin(machine.accept_input(input), self.now, self._deps, instance_id=id)
        instance = self._instances[id] = _Instance(id, prefix, machine, step.snapshot, self._policy, self._run_actors)
        instance.agenda.parent = parent
        self._record(instance, step)

    def _take_events(self, instance: _Instance) -> None:
        """An event whose transition raises is given up, so that a test can go on after the error."""
        while (due := rules.next_transition(instance, self.now)) and due.at <= self.now:
            rules.take_event(instance, due)
            try:
                self._apply(instance, instance.machine.accept(due.event) if due.is_from_outside else due.event)
            except Exception:
                before, ledger = instance.snapshot, instance.snapshot.ledger.draft()
                ledger.timers.pop(due.event["type"], None)
                ledger.released = None
                ledger.seal()
                instance.snapshot = Snapshot(before.configuration, before.context, ledger)
                raise
            if due.origin == "timer":
                return  # Effects come next, since timers without delay may follow each other for ever.

    def _apply(self, instance: _Instance, event: Event) -> None:
        step = instance.machine.step(instance.snapshot, event, self.now, self._deps, instance_id=instance.id)
        if step.outcome == "ignored" and event["type"] != STOP:
            logger.warning(*log_line(reason_for(instance.machine, step)))
        if event["type"].startswith(("xstate.done.actor.", "xstate.error.actor.")):
            self._forget(instance, event["type"].split(".", 3)[3], event["token"])
        self._record(instance, step)

    def _record(self, instance: _Instance, step: Step) -> None:
        self._adopt(instance, step.snapshot)
        rules.record(instance, step, instance.transitions)
        instance.transitions += 1
        for effect in step.effects:
            if isinstance(effect, ScheduleTimer):
                self._wake(instance, self.now + effect.delay)

    def _adopt(self, instance: _Instance, snapshot: Snapshot) -> None:
        """The root's snapshot is kept apart, so that giving up a timer in `_take_events` does not show in it."""
        instance.snapshot, self._ready[instance] = snapshot, None
        if instance.id == self._id:
            self._snapshot = snapshot

    def _forget(self, owner: _Instance, id: str, token: int) -> None:
        known, start = self._actors.get(owner.prefix + id, (None, None))
        if start and known is owner and start.token == token:
            del self._actors[owner.prefix + id]

    def _perform_effects(self, instance: _Instance) -> None:
        while instance.agenda.queue and (turn := rules.next_effect(instance)):
            order, task = turn
            if order == "attempt" and task.due > self.now:
                return
            if order != "start" and isinstance(effect := task.effect, (StartActor, StopActor)):
                self._forget(instance, effect.id, effect.token)
            if order == "cancel":
                rules.attempt_ended(instance, task, AttemptOutcome("cancelled"), self.now)
            elif order != "pass":
                self._attempt(instance, task)

    def _attempt(self, instance: _Instance, task: Task) -> None:
        rules.attempt_began(task)
        effect = task.effect
        if isinstance(effect, Action):
            if effect.type != LOG and task.attempts == 1:
                self.actions.append(effect)
            self._run_function(instance, task, effect)
        elif isinstance(effect, StartActor):
            self._actors[instance.prefix + effect.id] = instance, effect
            # An actor that is not run here has an attempt that lasts until `resolve` or `reject`.
            if self._run_actors and (machine := instance.machine.child(effect.src)):
                self._start_child(instance, task, effect, machine)
            elif self._run_actors and effect.callee:
                self._run_function(instance, task, effect)
        else:
            self._deliver(instance, effect)
            rules.attempt_ended(instance, task, SUCCEEDED, self.now)

    def _run_function(self, instance: _Instance, task: Task, work: Action | StartActor) -> None:
        is_cancelled = isinstance(work, StartActor) and not rules.is_wanted(instance, task)
        work.deps = self._deps
        steps = instance.steps.pop(task.id, None) or StepStore(lambda text: self.progress.append(loads(text)))
        work.effect = attempt_info(steps, task.id, f"{instance.id}:{task.id}", task.attempts, instance.id, is_cancelled)
        try:
            output = call_to_end(work) if work.callee else None
        except Exception as error:
            instance.steps[task.id] = steps
            return self._fail(instance, task, AttemptOutcome.of_error(error, is_retryable(error)), error)
        try:
            outcome = AttemptOutcome("succeeded", work.output(output)) if isinstance(work, StartActor) else SUCCEEDED
        except DataError as error:
            named = DataError(f"the output of {task.name!r} cannot be kept: {error}", error.fields)
            return self._fail(instance, task, AttemptOutcome.unfit(error), named)
        rules.attempt_ended(instance, task, outcome, self.now)

    def _start_child(self, instance: _Instance, task: Task, start: StartActor, machine: Machine) -> None:
        parent = Parent(instance.id, start.id, start.token, start.detached, start.settle)
        id, prefix = instance.agenda.children[start.token].id, f"{instance.prefix}{start.id}/"
        try:
            self._begin(id, prefix, machine, start.input, parent)
        except Exception as error:
            # A child that cannot start has a fault in its chart or input, which no retry would mend.
            return self._fail(instance, task, AttemptOutcome.of_error(error, is_retryable=False), error)
        rules.attempt_ended(instance, task, SUCCEEDED, self.now)

    def _fail(self, instance: _Instance, task: Task, outcome: AttemptOutcome, error: Exception) -> None:
        effect, verdict = task.effect, rules.attempt_ended(instance, task, outcome, self.now)
        if verdict == "retried":
            self._wake(instance, task.due, effect.token if isinstance(effect, StartActor) else 0)
        elif verdict == "failed_for_good":
            before, self._fatal = instance.snapshot, self._fatal or error
            rules.abandon(instance, Ending("error", error=task.error))
            ledger = Ledger("error", error=task.error, input=before.ledger.input)
            self._adopt(instance, Snapshot(before.configuration, before.context, ledger))
            if isinstance(effect, StartActor):
                self._forget(instance, effect.id, effect.token)

    def _deliver(self, instance: _Instance, effect: Send | StopActor | Emit | Command) -> None:
        if isinstance(effect, Emit):
            self.emitted.append(effect.event)
        elif isinstance(effect, Command):
            assert effect.event
            rules.child_reported(parent := self._instances[effect.target], effect.event, self.now)
            self._ready[parent] = None
        else:
            receiver = self._instances.get(rules.receiver_of(instance, effect) or "")
            if isinstance(effect, Send) and (receiver is None or effect.to == "instance"):
                self.sent += [effect] if effect.event["type"] != WATCH else []
            elif receiver:
                self._post(receiver, effect.event if isinstance(effect, Send) else {"type": STOP})
