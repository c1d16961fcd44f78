"""Transitions and effects as Inngest steps, where that is sound.

A transition has to come out the same in every replay, so one that needs the time or a function is a step.

A run does one thing at a time, and hears nothing meanwhile. An invoked function can therefore be a step only in a
state that takes no event: then no one can tell that it did not run beside the chart.
"""

import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import inngest

from perdure.chart.data import check, dumps
from perdure.core.calling import as_failure
from perdure.core.definitions import refuse_unfit
from perdure.core.effect_info import NoSteps, attempt_info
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
from perdure.core.events import event_data
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.core.step import Step
from perdure.durable import EffectMeta
from perdure.durable.answers import answered, ask, unaided
from perdure.durable.attempts import AttemptOutcome, time_limit
from perdure.durable.loop import awaited, operation_of
from perdure.errors import DataError, PerdureError, TransitionError, UnsupportedOperationError, UsageError
from perdure.hosts.attempts import Attempt
from perdure.hosts.inngest.inbox import Inbox, message
from perdure.hosts.inngest.steps import Record, Steps, failed

Extension = Callable[[EffectMeta, Effect], Any]


def _needs_time(effect: Effect) -> bool:
    if isinstance(effect, Action | StartActor):
        return effect.callee is not None and "now" in effect.callee.filled
    return isinstance(effect, ScheduleTimer)


def _timeless(machine: Machine, snapshot: Snapshot | None, given: Any, id: str | None) -> Step | None:
    step = unaided(machine, snapshot, given, None, machine.context_model is not None, id)
    return None if step is None or step.ledger.deadlines or any(map(_needs_time, step.effects)) else step


def _checked(machine: Machine, snapshot: Snapshot | None, given: Any) -> Any:
    if snapshot is not None:
        return event_data(given)
    refuse_unfit([machine])
    return check(given, "input")


class Runtime:
    """The `Recorder` of one execution, and the callbacks for its effects."""

    def __init__(self, steps: Steps, inbox: Inbox, extension: Extension | None, deps: Any) -> None:
        self._steps = steps
        self._inbox = inbox
        self._extension = extension
        self._deps = deps
        self._prepared: tuple[Snapshot | None, str, Step] | None = None
        self._finished: set[int] = set()
        self._machine: Machine
        self._snapshot: Snapshot

    @property
    def _instance_id(self) -> str | None:
        return self._inbox.instance_id or self._inbox.execution_id

    async def prepare(self, machine: Machine, snapshot: Snapshot | None, given: Any, index: int) -> bool:
        given, id = _checked(machine, snapshot, given), f"transition:{index}"
        instance_id = self._instance_id

        async def attempt(number: int) -> AttemptOutcome:
            now = time.time_ns() // 1_000_000
            try:
                record = ask(machine, snapshot, given, now, self._deps, instance_id)
                return AttemptOutcome("succeeded", {"now": now, **record})
            except (DataError, TransitionError) as error:
                # A function that reads the world may do better next time. An expression or a model will not.
                return failed(id, error, may_retry=not isinstance(error.__cause__ or error, PerdureError))

        step = _timeless(machine, snapshot, given, instance_id)
        if step is None:
            work = "the start" if snapshot is None else f"the event {given['type']!r} in {snapshot.state!r}"
            outcome = await self._steps.attempts(id, work, None, attempt)
            if error := outcome.get("error"):
                if self._inbox.is_from_outside:
                    return False
                raise (DataError if error["type"] == "DataError" else TransitionError)(error["message"])
            step = answered(machine, snapshot, given, outcome["now"], outcome, instance_id)
        self._inbox.acknowledge()
        self._prepared = snapshot, dumps(given), step
        return True

    def transition(self, machine: Machine, snapshot: Snapshot | None, given: Any) -> tuple[Snapshot, list[Effect]]:
        given = _checked(machine, snapshot, given)
        prepared, self._prepared = self._prepared, None
        if prepared and prepared[0] is snapshot and prepared[1] == dumps(given):
            step: Step | None = prepared[2]
        else:
            step = _timeless(machine, snapshot, given, self._instance_id)
        if step is None:
            advice = "await prepare(input) first" if snapshot is None else "pass what wait_for_event gave, unchanged"
            raise UsageError(
                f"this transition needs the time or a function, or fails, so it must be recorded; {advice}"
            )
        self._machine, self._snapshot = machine, step.snapshot
        # A transition whose effects Inngest cannot all carry out is refused before the first of them runs.
        self._steps.require(sum(effect.kind != StopActor.kind for effect in step.effects))
        if self._extension is None:
            for effect in step.effects:
                self._refuse_unsupported(effect)
        return step.snapshot, step.effects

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
        instance_id = self._instance_id
        limit = time_limit(self._steps.retry, effect.retry)

        async def attempt(number: int) -> AttemptOutcome:
            info = attempt_info(NoSteps(), meta.id, meta.idempotency_key, number, instance_id)
            outcome = await Attempt(effect, info, limit, lambda _, error: failed(meta.id, error)).outcome()
            return outcome._replace(output={"output": outcome.output} if isinstance(effect, StartActor) else {})

        return await self._steps.attempts(meta.id, work, effect.retry, attempt)
