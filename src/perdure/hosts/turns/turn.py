"""One workflow step of an instance: a transition, or an effect that an earlier step committed, but never both.

A host repeats a step that was cut short, from the same state. So an effect that runs twice has the same key and
arguments, and no effect runs for a transition that could still be lost. `durable.rules` decides what comes next.
"""

from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import replace

from perdure.chart.data import dumps
from perdure.core.calling import failure_data
from perdure.core.effects import Action, Emit, Send, StartActor, StopActor
from perdure.core.refusals import log_line, reason_for
from perdure.core.snapshot import STOP
from perdure.core.step import Step
from perdure.durable import rules
from perdure.durable.agenda import Arrival, Command, Ending, Task
from perdure.durable.attempts import SUCCEEDED, AttemptOutcome, Fault
from perdure.durable.ids import digest
from perdure.errors import DataError, InstanceNotFoundError, UsageError
from perdure.hosts.common import decode_outcome, in_thread
from perdure.hosts.turns import wire
from perdure.hosts.turns.state import Data, State
from perdure.logs import logger, one_line


class Turn:
    """`receiver_is_missing` says that this repeats a turn whose message could not be delivered.

    `clock` gives seconds from any origin, by which an attempt is timed.
    """

    def __init__(self, state: State, now: int, receiver_is_missing: bool, clock: Callable[[], float]) -> None:
        self.state, self.clock = state, clock
        self.now = state.now = max(now, state.now)
        self.receiver_is_missing = receiver_is_missing
        # What the host has to post or emit before it saves the state, and the id of the post's receiver.
        self.orders: Data = {}
        self.receiver = ""
        if state.unfit:
            self._fail(state.unfit)

    def take(self, body: Data, at: int) -> None:
        """Take a message that the host accepted at the time `at`."""
        state = self.state
        if "job" in body:
            task = state.agenda.actors.get(int(body["job"]))
            if task and task.stage == "running" and task.attempts == body["attempt"]:
                verdict = rules.attempt_ended(state, task, decode_outcome(body), at)
                # A detached function can outlive its instance, whose result may have been read by then.
                if verdict == "failed_for_good" and task.error and not rules.ending_of(state):
                    self._fail(task.error)
        elif "child" in body:
            rules.child_reported(state, body["event"], at)
        elif "event" in body:
            state.agenda.inbox.append(Arrival(body["event"], at))
        elif "start" not in body:
            state.tick = at

    async def proceed(self) -> Data:
        """Do the next thing, and give the answer for the host."""
        if next_effect := rules.next_effect(self.state):
            await self._perform(*next_effect)
        elif self._can_transition():
            await self._transition(rules.next_transition(self.state, self.now))
        self._start_functions()
        return self._answer()

    def _answer(self) -> Data:
        state, agenda = self.state, self.state.agenda
        first, saved = rules.first_unblocked(state), wire.encode(state)
        queues: list[str]
        if first or self._can_transition():
            queues, due = [], saved.resume
        elif agenda.settling:
            queues, due = ["results"], None  # A backlog of events must not delay the result that `settle` waits for.
        else:
            # A timer that is overdue still needs its tick, so this asks for wake-ups in the past too.
            queues, due = ["inbox", "results"], rules.next_wake(state, 0)
        jobs = [f"{token}:{job['attempt']}" for token, job in saved.jobs.items() if job["due"] is None]
        ended = bool(rules.ending_of(state)) and not (agenda.queue or agenda.settling)
        return {"state": saved.text, "queues": queues, "due": due, "jobs": jobs, "ended": ended, **self.orders}

    def _can_transition(self) -> bool:
        """A timer waits for a message from after its deadline, so that it cannot overtake an earlier event."""
        state = self.state
        if state.snapshot is None:
            return not state.agenda.ending
        due = rules.next_transition(state, self.now)
        if due is None or due.origin != "timer":
            return due is not None
        return bool(state.agenda.inbox or state.agenda.transition_due or due.at <= state.tick)

    async def _transition(self, due: rules.Due | None) -> None:
        """`due` is `None` for the first transition."""
        state = self.state
        try:
            self._commit(due, await in_thread(lambda: self._step(due)))
        except Exception as error:
            verdict = rules.transition_failed(state, due, not isinstance(error, DataError), self.now)
            if verdict == "failed_for_good":
                self._fail(failure_data(error))
            elif verdict == "dead_letter" and due:
                wire.add_dead_letter(state.dead_letters, due.event, failure_data(error))
                reason = one_line(str(error))
                logger.error("Event %r of instance %r was not applied: %s", due.event["type"], state.id, reason)

    def _step(self, due: rules.Due | None) -> Step:
        state, machine, deps = self.state, self.state.machine, self.state.setting.deps
        if due is None or state.snapshot is None:
            return machine.begin(machine.accept_input(state.input), self.now, deps, instance_id=state.id)
        return machine.step(state.snapshot, machine.accept(due.event), self.now, deps, instance_id=state.id)

    def _commit(self, due: rules.Due | None, step: Step) -> None:
        """The step is applied to a copy, since the result may be too large to keep."""
        if step.outcome == "late":
            return rules.take_event(self.state, due)
        old = self.state.agenda
        agenda = replace(old, queue=deque(), inbox=copy(old.inbox), actors=copy(old.actors), parent=copy(old.parent))
        state = replace(self.state, agenda=agenda, snapshot=step.snapshot, shown=step.snapshot.to_json())
        rules.take_event(state, due)
        rules.record(state, step, state.index)
        state.index += 1
        if step.event["type"] != STOP:
            limits = state.setting.limits
            if (size := wire.encode(state).size) > limits.state:
                kept = f"{limits.host} keeps {limits.state:,}"
                raise DataError(f"the state and its effects would take {size:,} bytes, but {kept}")
            if step.outcome == "ignored":
                logger.warning(*log_line(reason_for(state.machine, step)))
        self.state = state

    def _fail(self, error: Data) -> None:
        state = self.state
        logger.error("Instance %r failed: %s", state.id, one_line(f"{error['type']}: {error['message']}"))
        error = wire.small_error(error)
        effects: list[object] = [task.effect for task in state.agenda.queue]
        if snapshot := state.snapshot:
            if snapshot.status == "active":
                step = state.machine.step(snapshot, {"type": STOP}, self.now)
                snapshot, effects = step.snapshot, [*effects, *step.effects]
            state.shown = {**snapshot.to_json(), "status": "error", "error": error}
            state.shown.pop("output", None)
        # The format does not say which children are detached. They are the ones that the chart would not stop.
        stops = {each.token: each for each in effects if isinstance(each, StopActor)}
        for token, child in state.agenda.children.items():
            child.is_detached = token not in stops
        rules.abandon(state, Ending("error", error=error), settles={token for token in stops if stops[token].settle})

    def _start_functions(self) -> None:
        """The host runs a job only once this state is saved, so this may share a step with the transition."""
        state = self.state
        while (task := rules.first_unblocked(state)) and isinstance(task.effect, StartActor):
            if state.is_child(task.effect.src):
                break
            rules.next_effect(state)
        for task in state.agenda.actors.values():
            if task.stage == "waiting" and task.due <= self.now:
                rules.attempt_began(task)

    async def _perform(self, order: rules.Order, task: Task) -> None:
        state = self.state
        if order == "cancel":
            self._cancel(task)
        elif order == "attempt":
            rules.attempt_began(task)
            began = self.clock()
            try:
                outcome = await self._attempt(task)
            except DataError as too_large:
                outcome = AttemptOutcome.of_error(too_large, is_retryable=False)
            ended = self.now + round((self.clock() - began) * 1000)
            if rules.attempt_ended(state, task, outcome, ended) == "failed_for_good" and task.error:
                # If an error was too large to report, that error is reported in short.
                ending = rules.ending_of(state) if isinstance(task.effect, Command) else None
                self._fail((ending and ending.error) or task.error)

    def _cancel(self, actor: Task) -> None:
        """A job that settles stays listed until its result comes."""
        state = self.state
        assert isinstance(actor.effect, StartActor)
        state.setting.stop(state.execution, actor)
        if actor.effect.token not in state.agenda.settling_tokens():
            rules.attempt_ended(state, actor, AttemptOutcome("cancelled"), self.now)

    async def _attempt(self, task: Task) -> AttemptOutcome:
        state = self.state
        match effect := task.effect:
            case Action():
                return await state.setting.attempt(state.id, state.execution, task)
            case StartActor():
                return self._start_child(task.id, effect)
            case Send() | StopActor():
                return self._send(task.id, effect)
            case Emit():
                self.orders["emit"] = dumps(effect.event)
            case Command(target, _, event) if event:
                self._post("end", target, {"child": str(event["token"]), "event": event}, "the output", "results")
        return SUCCEEDED

    def _start_child(self, id: str, start: StartActor) -> AttemptOutcome:
        state = self.state
        child, machine = state.agenda.children[start.token].id, state.machine.child(start.src)
        assert machine
        if self.receiver_is_missing:
            taken = UsageError(f"the child's id {child!r} belongs to another instance")
            return AttemptOutcome.of_error(taken, is_retryable=False)
        parent = {"id": state.id, "actor": start.id, "token": start.token, "settle": start.settle}
        fields = {"id": child, "chart": machine.id, "execution": digest(f"{state.execution}:{id}"), "parent": parent}
        self._post(id, child, {"start": fields, "input": start.input}, "the child's input")
        return SUCCEEDED

    def _send(self, id: str, effect: Send | StopActor) -> AttemptOutcome:
        state, receiver = self.state, rules.receiver_of(self.state, effect)
        event = effect.event if isinstance(effect, Send) else {"type": STOP}
        if receiver is None or self.receiver_is_missing:
            if isinstance(effect, Send) and effect.to != "instance":
                logger.warning("Event %r of instance %r had no receiver", event["type"], state.id)
            missing = InstanceNotFoundError(f"no instance has the id {receiver!r}")
            return AttemptOutcome("no_receiver", fault=Fault(failure_data(missing)))
        if receiver == state.id:
            state.agenda.inbox.append(Arrival(event, self.now))
        else:
            self._post(id, receiver, {"event": event}, "the event")
        return SUCCEEDED

    def _post(self, id: str, receiver: str, body: Data, name: str, queue: str = "inbox") -> None:
        text = wire.message_text(body, name, self.state.setting.limits)
        message, creates = {"id": f"effect:{self.state.execution}:{id}", "text": text}, "start" in body
        self.receiver = receiver
        self.orders["post"] = {"key": wire.key_of(receiver), "queue": queue, "message": message, "creates": creates}
