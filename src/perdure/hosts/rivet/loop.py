"""The durable loop in a workflow function: actions and transitions are steps, and the inbox gives the events."""

import random
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from perdure import durable
from perdure.chart.data import check, dumps
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.calling import as_failure
from perdure.core.definitions import refuse_unfit
from perdure.core.effect_info import NoSteps, attempt_info
from perdure.core.effects import Action, Effect
from perdure.core.events import event_data
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.core.step import Step
from perdure.durable.answers import answered, ask, unaided
from perdure.durable.attempts import AttemptOutcome, Failures, time_limit
from perdure.errors import DataError, TransitionError, UsageError
from perdure.hosts.attempts import Attempt
from perdure.hosts.common import in_thread
from perdure.hosts.rivet.context import Context
from perdure.hosts.turns.state import Data
from perdure.hosts.turns.wire import small_error

Runtime = Callable[[durable.EffectMeta, Effect], Any]


def _now() -> int:
    return time.time_ns() // 1_000_000


def _checked(snapshot: Snapshot | None, given: Any) -> Any:
    return check(given, "input") if snapshot is None else event_data(given)


class Steps:
    """The `Recorder` of one execution, and the callback for its actions."""

    def __init__(self, context: Context, retry: Retry, deps: Any) -> None:
        self.context, self.retry, self.deps = context, retry, deps
        self.prepared: tuple[Snapshot | None, str, Step] | None = None

    async def _attempts(
        self, id: str, overrides: Mapping[str, Any] | None, attempt: Callable[[int], Awaitable[AttemptOutcome]]
    ) -> Data:
        """Make attempts, each as a step, and give the last one's `output` or `error`."""

        async def record(past: Failures) -> Data:
            outcome = await attempt(past.failures + past.postponements + 1)
            if outcome.fault is None:
                return {"output": outcome.output}
            # The decision is recorded too, so that a deploy with another policy cannot change the past.
            may_retry = outcome.kind == "failed"
            pause = past.add_failure(outcome, self.retry, overrides, random.random, _now()) if may_retry else None
            return (
                {"error": small_error(outcome.fault.error)} if pause is None else {"pause": pause, "past": asdict(past)}
            )

        past = Failures()
        while True:
            recorded: Data = await self.context.step(id, partial(record, past))
            if "pause" not in recorded:
                return recorded
            await self.context.sleep(id, recorded["pause"])
            past = Failures(**recorded["past"])

    async def execute_action(self, action: Action, meta: durable.EffectMeta, runtime: Any) -> None:
        async def attempt(number: int) -> AttemptOutcome:
            info = attempt_info(NoSteps(), meta.id, meta.idempotency_key, number, self.context.instance_id)
            return await Attempt(action, info, time_limit(self.retry, action.retry)).outcome()

        if error := (await self._attempts(meta.id, action.retry, attempt)).get("error"):
            raise as_failure(error)

    async def prepare(self, machine: Machine, snapshot: Snapshot | None, given: Any, index: int) -> bool:
        given, id = _checked(snapshot, given), f"transition:{index}"

        async def attempt(number: int) -> AttemptOutcome:
            now = _now()
            try:
                answers = await in_thread(
                    lambda: ask(machine, snapshot, given, now, self.deps, self.context.instance_id)
                )
            except Exception as error:  # a model's validator may raise anything
                return AttemptOutcome.of_error(error, isinstance(error, TransitionError))
            return AttemptOutcome("succeeded", {"now": now, **answers})

        recorded = await self._attempts(id, None, attempt)
        if error := recorded.get("error"):
            # The instance can go on without an event from outside, as it cannot without a timer or a result.
            if snapshot is None or snapshot.release or given["type"].startswith("xstate."):
                raise (DataError if error["type"] == "DataError" else TransitionError)(error["message"])
            await self.context.step(id, partial(self.context._add_dead_letter, given, error))
            return False
        step = answered(
            machine, snapshot, given, recorded["output"]["now"], recorded["output"], self.context.instance_id
        )
        self.prepared = snapshot, dumps(given), step
        return True

    def transition(self, machine: Machine, snapshot: Snapshot | None, given: Any) -> tuple[Snapshot, list[Effect]]:
        given, prepared, self.prepared = _checked(snapshot, given), self.prepared, None
        if prepared and prepared[0] is snapshot and prepared[1] == dumps(given):
            return prepared[2].snapshot, prepared[2].effects
        step = unaided(machine, snapshot, given, None, machine.context_model is not None, self.context.instance_id)
        if step is None or step.ledger.deadlines:
            advice = "await prepare(input) first" if snapshot is None else "pass what wait_for_event gave, unchanged"
            raise UsageError(f"this transition needs the time or a function, or fails, so it is a step; {advice}")
        return step.snapshot, step.effects


@checks_arguments
def create_durable_adapter(
    *, context: Context, runtime: Runtime | None = None, retry: Retry | None = None, deps: Any = None
) -> dict[str, Any]:
    """Make the callbacks that run one execution's actions as workflow steps, and take its events from the inbox.

    Args:
        context: What a function in `create_app`'s `workflows` was given.
        runtime: Called with `(meta, effect)` for each effect, and gives the operations for timers, actors, sends and
            emitted events. An effect that it has no operation for raises `UnsupportedOperationError`.
        retry: The policy for whatever has no `retry` in its chart. The default is `Retry()`.
        deps: What functions get as their `deps` parameter.

    Returns:
        The keywords for `perdure.durable.create_durable(machine, **adapter)`.
    """
    steps = Steps(context, retry or Retry(), deps)
    return {
        "execute_action": steps.execute_action,
        "wait_for_event": lambda meta: context.receive(meta.id),
        "runtime": runtime,
        "recorder": steps,
        "execution_id": context.execution_id,
        "deps": deps,
    }


@checks_arguments
def create_durable(
    machine: Machine, *, context: Context, runtime: Runtime | None = None, retry: Retry | None = None, deps: Any = None
) -> durable.Durable:
    """Run a machine inside a workflow function, with its actions as steps and the actor's queue as its inbox.

    Args:
        machine: The machine to run.
        context: What a function in `create_app`'s `workflows` was given.
        runtime: Called with `(meta, effect)` for each effect, and gives the operations for timers, actors, sends and
            emitted events. An effect that it has no operation for raises `UnsupportedOperationError`.
        retry: The policy for whatever has no `retry` in its chart. The default is `Retry()`.
        deps: What functions get as their `deps` parameter.

    Returns:
        The execution. Await its `run(input)`, or drive it with the explicit loop.

    Raises:
        ChartError: A name in the chart has no function, or one that does not fit.
        UsageError: `runtime` cannot be called.

    Example:
        ```python
        async def order(context, input):
            return await rivet.create_durable(machine, context=context).run(input)
        ```
    """
    refuse_unfit([machine])
    adapter = create_durable_adapter(context=context, runtime=runtime, retry=retry, deps=deps)
    return durable.create_durable(machine, **adapter)
