"""Keeping an instance's id from a second start, which would take the same messages and repeat their work.

Inngest remembers a start for only a day, but it can skip a function's run while another has the same key. So a start
passes two such functions, the gates, and a run that sleeps in either one holds the id. No run may last long, and one
cannot replace itself without a gap, so the instance sends a new hold to each gate in turn.
"""

import uuid
from dataclasses import replace

import inngest

from perdure.hosts.inngest.relay import wire
from perdure.hosts.inngest.relay.state import Position
from perdure.hosts.inngest.relay.wire import DAY, LONGEST_WAIT, Events

GATES = ("start", "claim")
# An instance wakes at least once in `LONGEST_WAIT`. So a hold outlasts the next one's start, and ends before the third.
RENEW_AFTER = 9 * DAY
HOLD = 17 * DAY
# A start that is passing the gate makes Inngest skip a hold, so each is sent again after this time, for up to a day.
REPEAT_AFTER = DAY // 24
_MAX_LATE_MESSAGES, _MAX_LATE_BYTES = 400, 2_000_000


def hold(events: Events, instance_id: str, gate: str, until: int) -> inngest.Event:
    return events.about(instance_id, gate, {"once": uuid.uuid4().hex, "until": until})


def repeat_at(position: Position) -> int | None:
    """When the instance has to wake, to send its latest hold for the second time."""
    return position.held_at + REPEAT_AFTER if position.holds and position.hold_sent_at == position.held_at else None


def renewed(position: Position, now: int) -> Position | None:
    """The position after a hold has been sent, if one is due. The start itself is the first hold."""
    if now - position.held_at >= RENEW_AFTER:
        return replace(position, held_at=now, holds=position.holds + 1, hold_sent_at=now)
    is_recent = position.hold_sent_at - position.held_at < DAY
    return replace(position, hold_sent_at=now) if is_recent and now - position.hold_sent_at >= REPEAT_AFTER else None


async def gate(step: inngest.Step, event: inngest.Event, events: Events) -> None:
    id, data = str(event.data["actorId"]), dict(event.data)
    if "position" in data:
        is_first = event.name == events.named(GATES[0])
        data["until"] = data.get("until") or wire.now() + HOLD
        await step.send_event("pass", events.about(id, GATES[1] if is_first else "run", data, f"{data['execution']}:0"))
        if is_first:
            return
    for number in (2, 1, 0):
        await step.sleep(f"hold:{number}", max(int(str(data["until"])) - number * LONGEST_WAIT - wire.now(), 1))


async def close(step: inngest.Step, event: inngest.Event, events: Events, client: inngest.Inngest) -> None:
    """For a day, answer for an instance that has ended, so that the relays of late messages end. Then free its id."""
    id, end, room = str(event.data["actorId"]), int(str(event.data["at"])) + DAY, _MAX_LATE_BYTES
    for number in range(_MAX_LATE_MESSAGES):
        if (message := await events.next_delivery(step, f"wait:{number}", id, end - wire.now())) is None:
            break

        async def answer(message: wire.Message = message) -> bool:
            await client.send(events.ack(message))
            return wire.now() >= end

        if await step.run(f"ack:{number}", answer) or (room := room - message.size) < 0:
            break
    if message is not None:
        await step.sleep("rest", max(end - wire.now(), 1000))
    await step.send_event("release", events.about(id, "released"))
