"""One run of an instance's workflow: a loop that begins the next effect, or else makes the next transition.

`durable.rules` says which those are. Whatever is unfinished is data in `State` and never a place in this code, so the
loop can continue as new between any two turns. Children report by signal, since a handle ends with its run.

This code is replayed. A change to what it asks of its port, or to the order, breaks instances that are running.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from perdure.chart.data import brief, dumps, loads
from perdure.chart.retry import Retry, delay_after
from perdure.core.calling import failure_data
from perdure.core.effects import Send, StartActor, StopActor
from perdure.core.events import relayed_event
from perdure.core.snapshot import STOP, unmarked
from perdure.core.step import Step
from perdure.durable import rules
from perdure.durable.agenda import Arrival, Command, Ending, Parent
from perdure.durable.answers import answered, unaided
from perdure.durable.attempts import SUCCEEDED, AttemptOutcome
from perdure.durable.ids import digest
from perdure.errors import DataError, Failure
from perdure.hosts.common import LARGEST_DEAD_LETTER, MAX_DEAD_LETTERS
from perdure.hosts.temporal import wire
from perdure.hosts.temporal.jobs import UNTIL_DEPLOYED, Jobs
from perdure.hosts.temporal.port import Port
from perdure.hosts.temporal.state import Data, Delivery, Job, Setup, State

MAX_SEEN = 10_000
# The SDK takes a workflow that computes for two seconds to be deadlocked.
_TURNS_AT_ONCE = 100
# Levels of `Port.fullness`: continue as new if nothing is running, even if something is, or else fail.
_READY, _URGENT, _FULL = 1, 2, 8


class Execution:
    def __init__(self, packed: str, port: Port) -> None:
        self.state = state = wire.unpack(packed)
        self.agenda, self.port = state.agenda, port
        self.is_identified = state.execution is not None
        state.id, state.execution = port.id, state.execution or port.run_id
        self.jobs = Jobs(state, port, self._attempt_ended)
        # Whether a signal or an activity's answer has come since the loop last looked.
        self.has_news = False
        self.waiting_for: str | None = None
        self.continues_at: float = _READY

    def describe(self) -> Data:
        state, ending = self.state, rules.ending_of(self.state)
        return {
            "definition": state.definition,
            "snapshot": state.snapshot and state.snapshot.to_json(),
            "dead_letters": state.dead_letters,
            "waiting_for": self.waiting_for,
            "ending": ending and wire.encode_ending(ending),
        }

    def receive(self, text: Any) -> None:
        """Take a signal. It may be anything, and raising here would block the workflow for good."""
        try:
            message = loads(text) if isinstance(text, str) else text
            if "report" in message:
                # The port is asked first, so that a replay asks it as often after a reset as before.
                if self.port.began_as(message["execution"]) or message["execution"] == self.state.execution:
                    self._child_ended(int(message["token"]), wire.decode_ending(message["report"]))
                return
            arrival = Arrival(relayed_event(message["event"]), self.port.now(), message.get("id"))
            if arrival.id is None or self._remember(arrival.id):
                self.agenda.inbox.append(arrival)
                self.has_news = True
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            self._add_dead_letter({"signal": brief(text)}, failure_data(error))

    def _remember(self, event_id: str) -> bool:
        """Say whether the id is new."""
        seen, key = self.state.seen, _digest(event_id)
        if key in seen:
            return False
        seen[key] = 0
        if len(seen) > MAX_SEEN:
            del seen[next(iter(seen))]
        return True

    def _add_dead_letter(self, what: Data, error: Data) -> None:
        self.port.warn("An event could not be applied, and is now a dead letter: %r", error["message"])
        self.state.dead_letters.append({**what, "error": error})
        del self.state.dead_letters[:-MAX_DEAD_LETTERS]

    async def run(self) -> Data | str:
        """Give the instance's encoded ending, or the state with which to continue as new."""
        state, turns = self.state, 0
        await self._set_up()
        while True:
            await self._identify()
            # Each pass sends at most one payload, apart from those of `launch`, which asks for room itself.
            while not self.port.has_room(state.largest_payload):
                await self.port.wait(lambda: False, self.port.now())
            self.has_news = False
            if packed := await self._pack_if_full():
                return packed
            if await self._begin_effect() or await self._transition():
                turns += 1
                if turns % _TURNS_AT_ONCE == 0:
                    await self.port.decide({"do": "nothing"})
                    self.jobs.launch()
                continue
            if (ending := rules.ending_of(state)) and self._has_only_to_report():
                if self.agenda.parent is None:
                    return wire.encode_ending(ending)
                self._report(self.agenda.parent, ending)
                continue
            retry_due, timer = self.jobs.launch(), rules.next_transition(state, self.port.now())
            dues = [due for due in (retry_due, timer.at if timer else None) if due is not None]
            await self.port.wait(lambda: self.has_news, min(dues, default=None))

    async def _identify(self) -> None:
        """A run that perdure 0.1 began can come to this version after any wait."""
        if not self.is_identified and (execution := await self.port.execution_id()):
            self.state.execution, self.is_identified = execution, True

    async def _pack_if_full(self) -> str | None:
        """Activities end with their run, so this prefers a moment when none is running."""
        fullness, running = self.port.fullness(), self.jobs.running
        if fullness < self.continues_at or (running and fullness < _URGENT):
            return None
        await self._wait(lambda: not running, self.port.now() + self.state.lease)
        for id in list(running):
            self.jobs.cancel(id)
        while running:
            await self.port.wait(lambda: not running, None)
        try:
            return wire.pack(self.state, self.state.largest_payload)
        except DataError as error:
            self.port.warn("The workflow cannot continue as new yet: %r", str(error))
            self.continues_at = fullness + 0.25  # A backlog may have shrunk by then.
            if fullness >= _FULL:
                self._fail(failure_data(error))
            return None

    async def _wait(self, condition: Callable[[], bool], until: int) -> None:
        while not condition() and self.port.now() < until:
            await self.port.wait(condition, until)
            await self._identify()

    async def _decide(self, request: Data, applying: Arrival | None = None) -> Data | None:
        """Wait for a worker that has the chart's functions, unless another event cancels the instance meanwhile."""
        state, waits = self.state, 0

        def is_cancelled() -> bool:
            others = (each.event for each in self.agenda.inbox if each is not applying)
            return any(state.machine.program.is_stop(it) if state.definition else it["type"] == STOP for it in others)

        request = {**request, "chart": state.chart, "definition": state.definition, "largest": state.largest_payload}
        while "unserved" in (answer := await self.port.decide(request)):
            self.waiting_for, waits = answer["unserved"], waits + 1
            self.port.warn("The instance waits for a worker that can run it: %r", self.waiting_for)
            await self._wait(is_cancelled, self.port.now() + delay_after(UNTIL_DEPLOYED, waits))
            if is_cancelled():
                self._abandon(Ending("stopped"))
                return None
        self.waiting_for = None
        return answer

    async def _set_up(self) -> None:
        state = self.state
        if state.setup is None and (answer := await self._decide({"do": "define"})):
            state.definition, state.setup = answer.pop("definition"), Setup(**answer)
        state.setup = state.setup or Setup(retry={}, lease=30_000, children={})
        state.policy = replace(state.policy, retry=Retry(**state.setup.retry), chance=self.port.chance)

    async def _transition(self) -> bool:
        """Make the next transition, with its retries, and say whether there was one."""
        state, now = self.state, self.port.now()
        due = rules.next_transition(state, now)
        is_first = state.snapshot is None and not self.agenda.ending
        if not is_first and (due is None or (due.at > now and not self.agenda.inbox)):
            return False
        while isinstance(step := await self._step(due), dict):
            verdict = rules.transition_failed(state, due, step["retry"], self.port.now())
            if verdict != "retried":
                if not self.agenda.ending:
                    self._give_up(due.arrival if due and verdict == "dead_letter" else None, step["error"])
                return True
            self.port.warn("A transition will be retried: %r", step["error"]["message"])
            self.jobs.launch()
            await self._wait(lambda: False, self.agenda.transition_due)
        if step is not None and not self.agenda.ending:
            self._commit(due, step)
        return True

    async def _step(self, due: rules.Due | None) -> Step | Data | None:
        """The step, a worker's answer with the `error`, or `None` if the instance was cancelled meanwhile."""
        state, machine, snapshot = self.state, self.state.machine, self.state.snapshot
        given = due.event if due else state.input
        now = state.time = max(state.time, self.port.now())
        if step := unaided(
            machine, snapshot, given, now, bool(state.setup and state.setup.validates_context), state.id
        ):
            return step
        request = {"do": "ask", "snapshot": snapshot and snapshot.to_json(), "given": given, "now": now}
        request["instance"] = state.id
        answer = await self._decide(request, due.arrival if due else None)
        if answer is None or "error" in answer:
            return answer
        return answered(machine, snapshot, given, now, answer, state.id)

    def _commit(self, due: rules.Due | None, step: Step) -> None:
        state = self.state
        rules.take_event(state, due)
        if not self.is_identified:  # A replay has to send what perdure 0.1 sent.
            step.ledger.timers = unmarked(step.ledger.timers)
        state.snapshot, state.input = step.snapshot, None
        try:
            if step.ledger.status == "done":
                wire.payload([step.ledger.output, wire.ENVELOPE], "the output", state.largest_payload)
        except DataError as error:
            self.agenda.ending = Ending("error", error=failure_data(error))
        rules.record(state, step, state.index)
        state.index += 1

    def _give_up(self, dead_letter: Arrival | None, error: Data) -> None:
        if dead_letter is None:
            return self._fail(error)
        event, id = dead_letter.event, dead_letter.id
        if id is not None:
            self.state.seen.pop(_digest(id), None)  # The event was not applied, so it may be sent again.
        kept = event if len(dumps(event)) <= LARGEST_DEAD_LETTER else {"type": event["type"]}
        self._add_dead_letter({"event": kept, "id": id}, error)

    async def _begin_effect(self) -> bool:
        """Give the next effect its turn, and say whether there was one. Activities start only when the loop is idle."""
        state, first = self.state, rules.first_unblocked(self.state)
        if not first or first.has_turn or isinstance(first.effect, Command) or not (turn := rules.next_effect(state)):
            return False
        order, job = turn
        if order == "cancel":
            self.jobs.cancel(job.id)
        elif order == "attempt":
            job.has_turn = True
            if isinstance(job.effect, StartActor):
                await self._start_child(job, job.effect)
            elif isinstance(job.effect, Send | StopActor):
                self._address(job, job.effect)
        return True

    async def _start_child(self, job: Job, start: StartActor) -> None:
        """A child that cannot start is treated as one that has failed, so the effect itself always succeeds."""
        state = self.state
        assert state.setup
        self._attempt_ended(job, SUCCEEDED)
        # A detached sub-machine is a part of this definition. Any other child starts on today's.
        part = state.machine.parts.get(start.src)
        child = State(state.setup.children[start.src], start.input, part.definition if part else None)
        child.agenda.parent = Parent(state.id, start.id, start.token, settles=job.settles and not start.detached)
        child.parent_execution, id = state.execution, self.agenda.children[start.token].id
        # A reset may start the child again, and it then has to have the same keys.
        child.execution = digest(f"{state.execution}:{job.id}")
        try:
            packed = wire.pack(child, state.largest_payload)
            await self.port.start_child(id, packed, self.jobs.rank(), partial(self._child_lost, start.token))
        except DataError as error:
            self._child_ended(start.token, Ending("error", error=failure_data(error)))

    def _address(self, job: Job, effect: Send | StopActor) -> None:
        receiver = rules.receiver_of(self.state, effect)
        if receiver is None:
            self.port.warn("Event %r had no receiver", job.name)
            self._attempt_ended(job, AttemptOutcome("no_receiver"))
        elif isinstance(effect, Send):
            job.delivery = Delivery(receiver, {"event": effect.event, "id": f"{self.state.execution}:{job.id}"})
        else:
            job.delivery = Delivery(receiver, {"event": STOP})

    def _has_only_to_report(self) -> bool:
        """Activities end with their workflow, so an instance that has ended waits for its functions."""
        agenda, first = self.agenda, rules.first_unblocked(self.state)
        if agenda.settling or (first and (first.has_turn or not isinstance(first.effect, Command))):
            return False
        return all(job.has_ended for job in agenda.actors.values())

    def _report(self, parent: Parent, ending: Ending) -> None:
        """The link to the parent ends here, so that a report that fails is not followed by another."""
        job, execution = self.agenda.queue[0], self.state.parent_execution
        message = {"report": wire.encode_ending(ending), "execution": execution, "token": str(parent.token)}
        job.id, job.has_turn, job.delivery, self.agenda.parent = "report", True, Delivery(parent.id, message), None

    def _attempt_ended(self, job: Job, outcome: AttemptOutcome) -> None:
        self.has_news = True
        if rules.attempt_ended(self.state, job, outcome, self.port.now()) == "failed_for_good" and job.error:
            self._fail(job.error)

    def _child_ended(self, token: int, ending: Ending) -> None:
        self.has_news = True
        if child := self.agenda.children.get(token):
            rules.child_reported(self.state, ending.as_event(child.actor, token), self.port.now())

    def _child_lost(self, token: int, reason: str) -> None:
        self._child_ended(token, Ending("error", error=failure_data(Failure(reason, "ChildLostError"))))

    def _fail(self, error: Data) -> None:
        self.port.warn("The instance fails with %r: %r", error["type"], error["message"])
        self._abandon(Ending("error", error=error))

    def _abandon(self, ending: Ending) -> None:
        self.has_news, current = True, self.state.current
        rules.abandon(self.state, ending, keeps_first=current is not None and current.stage != "failed")


def _digest(event_id: str) -> str:
    return digest(event_id)[:24]
