"""Keeping an instance's id from a second start, which would take the same messages and repeat their work.

Inngest remembers a start for only a day, but it can skip a function's run while another has the same key. So a start
passes two such functions, the gates, and a run that sleeps in either one holds the id. No run may last long, and one
cannot replace itself without a gap, so the instance sends a new hold to each gate in turn.
"""

import inngest

from perdure.hosts.inngest.relay import wire
from perdure.hosts.inngest.relay.wire import DAY, LONGEST_WAIT, Events

GATES = ("start", "claim")
# An instance wakes at least once in `LONGEST_WAIT`. So a hold outlasts the next one's start, and ends before the third.
RENEW_AFTER = 9 * DAY
_HOLD = (LONGEST_WAIT, LONGEST_WAIT, 5 * DAY)
_MAX_LATE_MESSAGES, _MAX_LATE_BYTES = 400, 2_000_000


def hold(events: Events, instance_id: str, execution: str, number: int) -> inngest.Event:
    """The start itself holds the second gate, so the renewals begin with the first."""
    once = f"{execution}:hold:{number}"
    return events.about(instance_id, GATES[number % 2], {"once": once}, once)


async def gate(step: inngest.Step, event: inngest.Event, events: Events) -> None:
    if "position" in event.data:
        id, is_first = str(event.data["actorId"]), event.name == events.named(GATES[0])
        onward = events.about(id, GATES[1] if is_first else "run", dict(event.data), f"{event.data['execution']}:0")
        await step.send_event("pass", onward)
        if is_first:
            return
    for number, pause in enumerate(_HOLD):
        await step.sleep(f"hold:{number}", pause)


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
