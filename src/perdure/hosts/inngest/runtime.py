"""Effects as Inngest steps, where that is sound.

A run does one thing at a time, and hears nothing meanwhile. An invoked function can therefore be a step only in a
state that takes no event: then no one can tell that it did not run beside the chart.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import inngest

from perdure.chart.data import dumps
from perdure.core.calling import EffectInfo, as_failure
from perdure.core.effects import (
    EFFECT_TYPES,
    Action,
    CancelTimer,
    Effect,
    Emit,
    ScheduleTimer,
    Send,
    StartActor,
    StopActor,
)
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.durable import EffectMeta
from perdure.durable.attempts import AttemptOutcome, time_limit
from perdure.durable.loop import awaited, operation_of
from perdure.errors import UnsupportedOperationError
from perdure.hosts.attempts import Attempt
from perdure.hosts.inngest.inbox import Inbox, message
from perdure.hosts.inngest.steps import Record, Steps, failed

Extension = Callable[[EffectMeta, Effect], Any]


class Runtime:
    def __init__(self, steps: Steps, inbox: Inbox, extension: Extension | None) -> None:
        self._steps = steps
        self._inbox = inbox
        self._extension = extension
        self._finished: set[int] = set()
        self._machine: Machine
        self._snapshot: Snapshot

    def admit(self, machine: Machine, snapshot: Snapshot, effects: list[Effect]) -> None:
        """Refuse a transition whose effects Inngest cannot all carry out, before the first of them runs."""
        self._machine, self._snapshot = machine, snapshot
        self._steps.require(sum(effect.kind != StopActor.kind for effect in effects))
        if self._extension is None:
            for effect in effects:
                self._refuse_unsupported(effect)

    async def operations(self, meta: EffectMeta, effect: Effect) -> Any:
        """The user's operations, and ours for the rest."""
        theirs = await awaited(self._extension(meta, effect)) if self._extension else None
        found = {}
        for kind in EFFECT_TYPES.keys() - {Action.kind}:
            operation = operation_of(theirs, kind)
            found[kind] = operation or partial(self._perform, meta)
            if operation and kind == effect.kind:
                self._steps.claim(meta.id)
        return SimpleNamespace(**found)

    async def execute_action(self, action: Action, meta: EffectMeta, runtime: Any) -> None:
        outcome = await self._call(meta, action, f"the action {action.type!r}")
        if "error" in outcome:
            raise as_failure(outcome["error"])

    def _refuse_unsupported(self, effect: Effect) -> None:
        match effect:
            case ScheduleTimer() | CancelTimer():
                gap = f"the timer {effect.id!r} would be lost if it fired between two waits"
            case StartActor() if self._machine.child(effect.src):
                gap = f"the child machine {effect.src!r} could not exchange events with its parent"
            case StartActor() if events := self._snapshot.accepts:
                gap = f"{effect.src!r} would run as a step, during which the chart cannot take {events[0]!r}"
            case StopActor() if effect.token not in self._finished:
                gap = f"{effect.src!r} is not a step of this run, so it cannot be stopped"
            case Send() if effect.to != "instance":
                gap = f"there is no {effect.to} to send {effect.event['type']!r} to"
            case Send() if not self._inbox.filter:
                gap = f"{effect.event['type']!r} would reach every run, unless each has an instance_id or an if_exp"
            case _:
                return
        raise UnsupportedOperationError(f"on Inngest, {gap}; give runtime= your own {effect.kind}, or use another host")

    async def _perform(self, meta: EffectMeta, effect: Effect) -> None:
        self._refuse_unsupported(effect)
        inbox = self._inbox
        match effect:
            case StartActor():
                outcome = await self._call(meta, effect, f"the actor {effect.src!r}")
                self._finished.add(effect.token)
                inbox.own.append(
                    effect.failed(outcome["error"]) if "error" in outcome else effect.done(outcome["output"])
                )
            case StopActor():
                pass  # The actor has ended, and the chart ignores a late result.
            case Send() if effect.target == inbox.instance_id:
                inbox.own.append(effect.event)  # Inngest would lose it, since no wait is open yet.
            case Send():
                sent = message(inbox.name, effect.event, to=str(effect.target), id=meta.idempotency_key)
                await self._steps.step.send_event(self._steps.claim(meta.id), sent)
            case Emit():
                data = {"source": inbox.instance_id, "event": effect.event, "event_json": dumps(effect.event)}
                sent = inngest.Event(name=f"{inbox.name}.emitted", id=meta.idempotency_key, data=data)
                await self._steps.step.send_event(self._steps.claim(meta.id), sent)

    async def _call(self, meta: EffectMeta, effect: Action | StartActor, work: str) -> Record:
        instance_id = self._inbox.instance_id or self._inbox.execution_id
        limit = time_limit(self._steps.retry, effect.retry)

        async def attempt(number: int) -> AttemptOutcome:
            info = EffectInfo(meta.id, meta.idempotency_key, number, instance_id)
            outcome = await Attempt(effect, info, limit, lambda _, error: failed(meta.id, error)).outcome()
            return outcome._replace(output={"output": outcome.output} if isinstance(effect, StartActor) else {})

        return await self._steps.attempts(meta.id, work, effect.retry, attempt)
