"""Transitions that come out the same in every replay. One that needs the time or a function is a step."""

import time
from typing import Any

from perdure.chart.data import check, dumps
from perdure.core.definitions import refuse_unfit
from perdure.core.effects import Action, Effect, ScheduleTimer, StartActor
from perdure.core.events import event_data
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.core.step import Step
from perdure.durable.answers import answered, ask, unaided
from perdure.durable.attempts import AttemptOutcome
from perdure.errors import DataError, PerdureError, TransitionError, UsageError
from perdure.hosts.inngest.inbox import Inbox
from perdure.hosts.inngest.runtime import Runtime
from perdure.hosts.inngest.steps import Steps, failed


def _needs_time(effect: Effect) -> bool:
    if isinstance(effect, Action | StartActor):
        return effect.callee is not None and "now" in effect.callee.filled
    return isinstance(effect, ScheduleTimer)


def _timeless(machine: Machine, snapshot: Snapshot | None, given: Any) -> Step | None:
    step = unaided(machine, snapshot, given, None, machine.context_model is not None)
    return None if step is None or step.ledger.deadlines or any(map(_needs_time, step.effects)) else step


def _checked(machine: Machine, snapshot: Snapshot | None, given: Any) -> Any:
    if snapshot is not None:
        return event_data(given)
    refuse_unfit([machine])
    return check(given, "input")


class StepRecorder:
    def __init__(self, steps: Steps, inbox: Inbox, runtime: Runtime, deps: Any) -> None:
        self._steps = steps
        self._inbox = inbox
        self._runtime = runtime
        self._deps = deps
        self._prepared: tuple[Snapshot | None, str, Step] | None = None

    async def prepare(self, machine: Machine, snapshot: Snapshot | None, given: Any, index: int) -> bool:
        given, id = _checked(machine, snapshot, given), f"transition:{index}"

        async def attempt(number: int) -> AttemptOutcome:
            now = time.time_ns() // 1_000_000
            try:
                return AttemptOutcome("succeeded", {"now": now, **ask(machine, snapshot, given, now, self._deps)})
            except (DataError, TransitionError) as error:
                # A function that reads the world may do better next time. An expression or a model will not.
                return failed(id, error, may_retry=not isinstance(error.__cause__ or error, PerdureError))

        step = _timeless(machine, snapshot, given)
        if step is None:
            work = "the start" if snapshot is None else f"the event {given['type']!r} in {snapshot.state!r}"
            outcome = await self._steps.attempts(id, work, None, attempt)
            if error := outcome.get("error"):
                if self._inbox.is_from_outside:
                    return False
                raise (DataError if error["type"] == "DataError" else TransitionError)(error["message"])
            step = answered(machine, snapshot, given, outcome["now"], outcome)
        self._inbox.acknowledge()
        self._prepared = snapshot, dumps(given), step
        return True

    def transition(self, machine: Machine, snapshot: Snapshot | None, given: Any) -> tuple[Snapshot, list[Effect]]:
        given = _checked(machine, snapshot, given)
        prepared, self._prepared = self._prepared, None
        if prepared and prepared[0] is snapshot and prepared[1] == dumps(given):
            step: Step | None = prepared[2]
        else:
            step = _timeless(machine, snapshot, given)
        if step is None:
            advice = "await prepare(input) first" if snapshot is None else "pass what wait_for_event gave, unchanged"
            raise UsageError(
                f"this transition needs the time or a function, or fails, so it must be recorded; {advice}"
            )
        self._runtime.admit(machine, step.snapshot, step.effects)
        return step.snapshot, step.effects
