"""What happens inside an instance's steps, which is where the user's charts and functions are."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import inngest

from perdure.chart.data import dumps, loads
from perdure.durable.ids import digest
from perdure.errors import SnapshotError, UsageError
from perdure.hosts.inngest.relay import ids, wire
from perdure.hosts.inngest.relay.relays import longest_pause
from perdure.hosts.inngest.relay.state import Carried, Position, TurnRecord
from perdure.hosts.inngest.relay.wire import Events, Message, pack, unpack
from perdure.hosts.turns.state import Data, Setting
from perdure.hosts.turns.turn import Turn
from perdure.hosts.turns.wire import Saved, decode, decode_job, encode_outcome
from perdure.logs import logger, one_line

_UNSERVED_PAUSE = 300_000
# Inngest limits the size of a request as well as that of an event.
_REQUEST_BYTES = 200_000


class Worker:
    def __init__(self, client: inngest.Inngest, events: Events, setting: Setting) -> None:
        self.client, self.events, self.setting = client, events, setting

    async def turn(
        self, instance: Carried, accepted: Message | None, message: Message | None, has_waited: bool
    ) -> TurnRecord:
        """Acknowledge what was `accepted`. Then, if there is a `message` or the time has come, make one turn."""
        if accepted:
            await self.client.send(self.events.ack(accepted))
        now = wire.now()
        before = await self._with_id_held(instance, now)
        is_due = before.wake_at is not None and before.wake_at <= now
        if not is_due and (message is None or before.is_unserved):
            return TurnRecord(replace(before, state="", now=now))
        try:
            turn = Turn(decode(before.saved, self.setting), now, False, lambda: wire.now() / 1000)
        except (UsageError, SnapshotError) as error:
            logger.error("Instance %r waits for a deploy that can run it: %s", instance.id, one_line(str(error)))
            return TurnRecord(replace(before, state="", now=now, wake_at=now + _UNSERVED_PAUSE, is_unserved=True))
        if message:
            turn.take(loads(message.text), min(message.sent, now))
        elif before.queues:
            turn.take({}, now)
        answer = await turn.proceed()
        posted = await self._carry_out(instance, turn)
        saved = Saved.read(answer["state"])
        dead_letters, saved.dead_letters = pack(saved.dead_letters) if saved.dead_letters else "", []
        busy_since = now if has_waited else before.busy_since or now
        after = replace(before, state=pack(saved.text), now=wire.now(), busy_since=busy_since, is_unserved=False)
        after = replace(after, queues=answer["queues"], jobs=answer["jobs"], has_ended=answer["ended"])
        after = replace(after, wake_at=_wake_at(after, answer["due"]), is_closed=after.has_ended and not saved.jobs)
        return TurnRecord(after, message is not None, posted, dead_letters)

    async def _with_id_held(self, instance: Carried, now: int) -> Position:
        position = instance.position
        if not position.held_at:
            await self.client.send(self.events.about(instance.id, "begun"))
            return replace(position, held_at=now or 1, hold_sent_at=now + 2 * wire.DAY)
        if renewed := ids.renewed(position, now):
            gate = ids.GATES[(renewed.holds + 1) % 2]
            await self.client.send(ids.hold(self.events, instance.id, gate, renewed.held_at + ids.HOLD))
        return renewed or position

    async def _carry_out(self, instance: Carried, turn: Turn) -> list[str | int] | None:
        """Send what the turn has posted or emitted. If the step is repeated, so are the ids."""
        if emitted := turn.orders.get("emit"):
            data = {"type": loads(emitted)["type"], "event_json": emitted}
            once = f"{instance.execution}:{digest(instance.position.state)}"
            await self.client.send(self.events.about(instance.id, "emitted", data, once))
        if (post := turn.orders.get("post")) is None:
            return None
        id, text, to = digest(post["message"]["id"]), post["message"]["text"], turn.receiver
        if post["creates"]:
            await self.client.send(Carried.first(Saved.begin(loads(text))).as_event(self.events, "start"))
            return None
        last = instance.mailbox.posted.get(to)
        message = Message(to, id, text, turn.now, post["queue"], sender=instance.id, follows=last and last.id)
        await self.client.send(self.events.relay(message))
        return [to, id, message.sent]

    async def announce(self, instance: Carried, before: Position, dead_letters: str) -> None:
        """Send what follows from a turn, and so may be sent only once Inngest has stored that turn."""
        for batch in _batches(self._news(instance, before, unpack(dead_letters) if dead_letters else [])):
            await self.client.send(batch)

    def _news(self, instance: Carried, before: Position, dead_letters: list[Data]) -> Iterator[inngest.Event]:
        id, execution, after, events = instance.id, instance.execution, instance.position, self.events
        saved, old_jobs = after.saved, set(before.jobs)
        for job in after.jobs:
            if job not in old_jobs:
                token = job.partition(":")[0]
                part = Saved(id, saved.chart, execution, saved.parent, jobs={token: saved.jobs[token]})
                data = {"execution": execution, "job": job, "state": pack(part.text)}
                yield events.about(id, "attempt", data, f"{execution}:{job}")
        for letter in dead_letters:
            once = f"{execution}:{digest(after.state)}"
            yield events.dead_letter(id, letter["event"], letter["error"]["message"], once)
        for message, reason in instance.mailbox.rejected:
            logger.error("An event for instance %r is a dead letter: %s", id, reason)
            yield events.undelivered(message, reason)
        if after.has_ended and not before.has_ended:
            snapshot = saved.snapshot or {}
            error = saved.failure or snapshot.get("error")
            yield ending(events, saved, "error" if error else snapshot["status"], snapshot.get("output"), error)
        if after.is_closed:
            yield events.about(id, "closed", {"at": after.now}, execution)

    async def attempt(self, data: Data) -> str:
        """Call an invoked function, and give the text of the message that tells its instance the outcome."""
        saved, token = Saved.read(unpack(data["state"])), data["job"].partition(":")[0]
        task = decode_job(saved, token, self.setting.machine(saved.chart))
        outcome = await self.setting.attempt(saved.id, saved.execution, task)
        return encode_outcome(token, task.attempts, outcome, self.setting.limits)


def ending(events: Events, saved: Saved, status: str, output: object, error: Data | None) -> inngest.Event:
    data = {"chart": saved.chart, "status": status, "output_json": dumps(output), "error_json": dumps(error)}
    return events.about(saved.id, "ended", data, saved.execution)


def _wake_at(position: Position, due: int | None) -> int | None:
    """A timer waits until the relays have tried again, so that it does not overtake an event that came in time."""
    if not position.queues:
        return due or 0
    return due and max(due, position.now + longest_pause(position.now - position.busy_since))


def _batches(events: Iterable[inngest.Event]) -> Iterator[list[inngest.Event]]:
    batch, room = list[inngest.Event](), _REQUEST_BYTES
    for event in events:
        size = len(event.model_dump_json())
        if batch and size > room:
            yield batch
            batch, room = [], _REQUEST_BYTES
        batch.append(event)
        room -= size
    if batch:
        yield batch
