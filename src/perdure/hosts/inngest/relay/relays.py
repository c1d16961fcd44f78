"""The relay, which repeats one message until its instance has it. Like `run`, it is replayed."""

import random

import inngest

from perdure.hosts.inngest.relay.wire import Events, Message
from perdure.hosts.turns.wire import key_of
from perdure.logs import logger

# The pauses are 1 to 3 s at first, and then each is a tenth longer. These tries take a day at least, and less than two.
TRIES = 102
_EVEN_TRIES = 10


def _pause(tries: int) -> int:
    return int(random.uniform(1000, 3000) * 1.1 ** max(0, tries - _EVEN_TRIES))


def longest_pause(waited: int) -> int:
    """Within how many milliseconds a relay that began `waited` milliseconds ago tries again."""
    return 4000 + waited // 5


async def relay(step: inngest.Step, event: inngest.Event, events: Events) -> None:
    """The message's acknowledgement, or the end of its instance, cancels this run."""
    message, tries, has_begun = Message.read(event), 0, False
    mine = f'async.data.key == "{key_of(message.to)}"'
    for number in range(2 * TRIES):
        await step.send_event(f"send:{number}", inngest.Event(name=events.named("deliver"), data=event.data))
        if (tries := tries + 1) == TRIES:
            break
        if has_begun or tries <= _EVEN_TRIES:
            await step.sleep(f"pause:{number}", _pause(tries))
            continue
        # The instance may not have started yet. Its start ends a long pause, or its first timer could come sooner.
        timeout = _pause(tries) // 1000 * 1000
        if await step.wait_for_event(f"pause:{number}", event=events.named("begun"), if_exp=mine, timeout=timeout):
            tries, has_begun = 0, True
    await step.sleep("last", longest_pause(0))
    await step.run("log", _log, message.to)
    await step.send_event("give up", events.undelivered(message, "no instance with this id has taken it in a day"))


async def _log(instance_id: str) -> None:
    logger.error("A message for instance %r is a dead letter, since its relay has given up", instance_id)
