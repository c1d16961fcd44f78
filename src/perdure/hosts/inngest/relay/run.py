"""One run of an instance: a loop that waits for a message if there is nothing to do, and then makes a turn in a step.

Inngest replays this loop after every step, so a change to the steps that it asks for breaks the runs that are under
way. All that depends on the chart is inside the steps, in `Worker`, and is never replayed.
"""

from dataclasses import asdict, replace
from typing import Any

import inngest

from perdure.hosts.inngest.relay import ids, wire
from perdure.hosts.inngest.relay.mailbox import Posted
from perdure.hosts.inngest.relay.state import Carried, TurnRecord
from perdure.hosts.inngest.relay.wire import DAY, LONGEST_WAIT, Message
from perdure.hosts.inngest.relay.worker import Worker
from perdure.hosts.turns.state import Data

# Inngest ends a run at 1,000 steps or 32 MB, and on its smallest plan after 30 days. A run slows long before that,
# since each request holds all of its steps. A turn takes up to three steps.
MAX_TURNS = 100
MAX_BYTES = 2_000_000
MAX_AGE = 20 * DAY
# An instance that always has something to do listens for a moment after this many turns.
_BUSY_TURNS, _MOMENT = 25, 3000
_QUEUES = ("inbox", "results")


class Run:
    def __init__(self, step: inngest.Step, event: inngest.Event, worker: Worker) -> None:
        self.step, self.worker = step, worker
        self.instance = Carried.read(event)
        self.size = self.busy_turns = 0

    async def run(self) -> str:
        """Make turns until the instance is closed, or has to carry on in a new run. The result says which."""
        instance, began, had_ended = self.instance, 0, self.instance.position.has_ended
        for number in range(MAX_TURNS):
            await self._turn(number)
            if instance.position.is_closed:
                return "closed"
            began = began or instance.position.now
            # If a run is lost, only its first event can say whether its instance had ended.
            has_just_ended = instance.position.has_ended and not had_ended
            if has_just_ended or self.size > MAX_BYTES or instance.position.now - began > MAX_AGE:
                break
        instance.run += 1
        await self.step.send_event("carry on", instance.as_event(self.worker.events, "run"))
        return "carried on"

    async def _turn(self, number: int) -> None:
        instance, mailbox, before = self.instance, self.instance.mailbox, self.instance.position
        self.busy_turns = self.busy_turns + 1 if before.wake_at == 0 else 0
        pauses = self.busy_turns > 0 and self.busy_turns % _BUSY_TURNS == 0
        is_idle = not (mailbox.ready if pauses else before.wake_at == 0 or mailbox.first_in(before.open_queues))
        accepted = await self._wait(number) if is_idle else None
        message = mailbox.first_in(_QUEUES if pauses else before.queues)

        async def turn() -> Data:
            return asdict(await self.worker.turn(instance, accepted, message, is_idle))

        record = TurnRecord.from_json(await self.step.run(f"turn:{number}", turn))
        instance.position = after = replace(record.position, state=record.position.state or before.state)
        self.size += len(record.position.state) + len(record.dead_letters) + 20 * len(after.jobs)
        if message and record.took_message:
            mailbox.ready.remove(message)
        if record.posted:
            fields: Any = record.posted
            mailbox.posted[fields[0]] = Posted(*fields)
        mailbox.expire(after.now)
        has_ended = (after.has_ended, after.is_closed) != (before.has_ended, before.is_closed)
        if has_ended or record.dead_letters or mailbox.rejected or set(after.jobs) - set(before.jobs):
            await self.step.run(f"announce:{number}", self.worker.announce, instance, before, record.dead_letters)
            mailbox.rejected.clear()

    async def _wait(self, number: int) -> Message | None:
        """The message to acknowledge. It is safe with Inngest from here on, as the output of the wait."""
        instance, now = self.instance, wire.now()
        # Only the first request that reaches a wait sets its timeout, so the clock cannot change a replay.
        wake_at = now + _MOMENT if instance.position.wake_at == 0 else instance.position.wake_at
        ends = (wake_at, ids.repeat_at(instance.position), instance.mailbox.next_expiry(), now + LONGEST_WAIT)
        timeout = min(end for end in ends if end is not None) - now
        message = await self.worker.events.next_delivery(self.step, f"wait:{number}", instance.id, timeout)
        self.size += message.size if message else 0
        return message if message and instance.mailbox.accept(message, instance.position.open_queues) else None
