"""The functions of the kept charts, and the record of their calls. Never change what one does."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple

import perdure

# Where a host's calls come in requests, this tells them apart.
REQUEST = ContextVar("request", default=None)


class Call(NamedTuple):
    instance: str
    function: str
    label: object
    key: str | None
    attempt: int


def in_order(calls):
    """An instance's actions keep their order. Its invoked functions run side by side, so they are sorted."""

    def place(call):
        return call.instance, "" if call.function in ("note", "stumble", "refund", "emit") else repr(call)

    return sorted((Call(*each) for each in calls), key=place)


class World:
    """What the functions of one story share. Some wait at its gate."""

    def __init__(self, past=(), charging=0):
        self.past, self.calls, self.charging = [Call(*each) for each in past], [], charging
        self.gate, self.waiting = asyncio.Event(), []

    def add(self, call):
        self.calls.append(call)

    def has_seen(self, *labels):
        return all(any(call.label == label for call in self.past + self.calls) for label in labels)

    async def wait(self, effect):
        self.waiting.append(waiter := (effect.instance_id, REQUEST.get()))
        try:
            await self.gate.wait()
        finally:
            self.waiting.remove(waiter)


def _log(function, label, effect, deps):
    """`deps` holds each story's world, and the ids of a story's instances begin with its name."""
    world = deps[effect.instance_id.partition(":")[0]]
    world.add(Call(effect.instance_id, function, label, effect.idempotency_key, effect.attempt))
    return world


async def note(label, effect, deps):
    _log("note", label, effect, deps)


async def stumble(label, failures, effect, deps):
    _log("stumble", label, effect, deps)
    if effect.attempt <= failures:
        raise perdure.Failure("down", "Outage", {"attempt": effect.attempt}, retry=True)


async def linger(label, effect, deps):
    await _log("linger", label, effect, deps).wait(effect)


async def refund(effect, deps):
    world = deps[effect.instance_id.partition(":")[0]]
    _log("refund", "in turn" if world.has_seen("charged") else "too early", effect, deps)


async def work(input, effect, deps):
    """Numbers from 10 wait for the gate, and negative ones fail for good."""
    world = _log("work", input, effect, deps)
    if abs(input) >= 10:
        await world.wait(effect)
    if input < 0:
        raise perdure.Failure("no", "Declined", {"input": input})
    return input * 10


async def flaky(input, effect, deps):
    _log("flaky", input, effect, deps)
    if effect.attempt == 1:
        raise perdure.Failure("down", "Outage", retry=True)
    return effect.attempt


async def endless(input, effect, deps):
    """Only a stop ends this."""
    world = _log("endless", input, effect, deps)
    world.waiting.append(waiter := (effect.instance_id, REQUEST.get()))
    try:
        await asyncio.Event().wait()
    finally:
        world.waiting.remove(waiter)


async def hang(effect, deps):
    """Only a time limit ends this."""
    _log("hang", "hang", effect, deps)
    await asyncio.Event().wait()


async def charge(effect, deps):
    """It goes on when it is told to stop."""
    world = _log("charge", "charging", effect, deps)
    while not world.gate.is_set():
        with suppress(asyncio.CancelledError):
            await world.wait(effect)
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(world.charging)  # A refund that did not wait would come now.
    _log("charge", "charged", effect, deps)


async def unfit(effect, deps):
    _log("unfit", "unfit", effect, deps)
    return {"not", "json"}


async def on_emit(event, effect, deps):
    _log("emit", event["type"], effect, deps)


def allowed(event):
    return 1 / event.get("divisor", 1) > 0


ACTIONS = {each.__name__: each for each in (note, stumble, linger, refund)}
ACTORS = {each.__name__: each for each in (work, flaky, endless, hang, charge, unfit)}
GUARDS = {"allowed": allowed, "broken": lambda: 1 / 0}
