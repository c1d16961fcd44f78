"""The functions that stand between senders and instances. Like `run`, they are replayed."""

import random

import inngest

from perdure.hosts.inngest.relay.wire import DAY, LONGEST_WAIT, Events, Message
from perdure.logs import logger

# The pauses are 1 to 3 s at first, and then each is a tenth longer. These tries take about a day.
TRIES = 98
_EVEN_TRIES = 10
_MAX_LATE_MESSAGES = 400
# Inngest forgets after a year that a run is to be cancelled.
_CLAIM_SLEEPS = 60


def _pause(number: int) -> int:
    return int(random.uniform(1000, 3000) * 1.1 ** max(0, number - _EVEN_TRIES))


def longest_pause(waited: int) -> int:
    """Within how many milliseconds a relay that began `waited` milliseconds ago tries again."""
    return 4000 + waited // 5


async def relay(step: inngest.Step, event: inngest.Event, events: Events) -> None:
    """Repeat a message. Its acknowledgement, or the end of its instance, cancels this run."""
    for number in range(TRIES):
        await step.send_event(f"send:{number}", inngest.Event(name=events.named("deliver"), data=event.data))
        await step.sleep(f"pause:{number}", _pause(number))
    message, reason = Message.read(event), "no instance with this id has taken it in a day"
    await step.send_event("give up", events.undelivered(message, reason))
    logger.error("A message for instance %r is a dead letter: %s", message.to, reason)
    raise inngest.NonRetriableError(reason)


async def claim(step: inngest.Step, event: inngest.Event, events: Events) -> None:
    """Start an instance's first run, and stay until its id is released. Inngest skips other starts meanwhile."""
    first = events.about(str(event.data["actorId"]), "run", dict(event.data), f"{event.data['execution']}:0")
    await step.send_event("start", first)
    for number in range(_CLAIM_SLEEPS):
        await step.sleep(f"hold:{number}", LONGEST_WAIT)


async def close(step: inngest.Step, event: inngest.Event, events: Events) -> None:
    """Answer for an instance that has ended, so that the relays of late messages end too. Then release its id."""
    id = str(event.data["actorId"])
    for number in range(_MAX_LATE_MESSAGES):
        if (message := await events.next_delivery(step, f"wait:{number}", id, DAY)) is None:
            break
        await step.send_event(f"ack:{number}", events.ack(message))
    await step.send_event("release", events.about(id, "released"))
