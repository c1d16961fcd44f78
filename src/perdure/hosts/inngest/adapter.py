"""The durable loop on one call of an Inngest function. All its state is rebuilt by each replay."""

from typing import Any

import inngest

from perdure import durable
from perdure.chart.durations import Duration
from perdure.chart.records import as_text
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.definitions import refuse_unfit
from perdure.core.machine import Machine
from perdure.core.operations import name_of
from perdure.errors import UsageError
from perdure.hosts.inngest.inbox import Inbox
from perdure.hosts.inngest.runtime import Extension, Runtime
from perdure.hosts.inngest.steps import Steps


def _run_id(step: inngest.Step) -> str:
    try:
        return step._execution._request.ctx.run_id
    except AttributeError:
        raise UsageError("this step does not tell its run's id; pass execution_id=ctx.run_id") from None


@checks_arguments
def create_adapter(
    *,
    step: inngest.Step,
    event: str,
    timeout: Duration,
    if_exp: str | None = None,
    runtime: Extension | None = None,
    instance_id: str | None = None,
    execution_id: str | None = None,
    retry: Retry | None = None,
    deps: Any = None,
) -> dict[str, Any]:
    """Make the callbacks that run one execution's actions and waits as Inngest steps.

    Args:
        step: The `ctx.step` of an Inngest function that is defined with `async def`.
        event: The name of the Inngest events that carry the chart's events.
        timeout: How long each wait may last, in whole seconds. After that the run raises `WaitTimeoutError`.
        if_exp: An Inngest expression that an event has to pass.
        runtime: A function of `(meta, effect)` that gives operations to replace the adapter's own or add to them.
        instance_id: If given, a wait takes only events that have this as their `data.actorId`.
        execution_id: Begins every idempotency key. The default is the run's id.
        retry: The policy for whatever has no `retry` in its chart. The default is `Retry()`.
        deps: What functions get as their `deps` parameter.

    Returns:
        The keywords for `perdure.durable.create_durable(machine, **adapter)`.

    Raises:
        UsageError: The function is not async, or `runtime` cannot be called.
        DataError: `timeout` is not a whole number of seconds.
    """
    if isinstance(step, inngest.StepSync):
        raise UsageError("a chart needs an Inngest function that is defined with async def")
    if runtime is not None and not callable(runtime):
        raise UsageError("runtime must be a function of (meta, effect) that returns the runtime")
    if isinstance(instance_id, int):
        raise UsageError("instance_id must be text, as the data.actorId of its events is")
    event, instance_id = name_of(event, "event"), None if instance_id is None else name_of(instance_id, "instance_id")
    steps = Steps(step, retry or Retry())
    inbox = Inbox(steps, event, timeout, if_exp, instance_id, as_text(execution_id) or _run_id(step))
    ours = Runtime(steps, inbox, runtime, deps)
    return {
        "execute_action": ours.execute_action,
        "wait_for_event": inbox.wait_for_event,
        "runtime": ours.operations,
        "recorder": ours,
        "execution_id": inbox.execution_id,
        "deps": deps,
    }


def create_durable(
    machine: Machine,
    *,
    step: inngest.Step,
    event: str,
    timeout: Duration,
    if_exp: str | None = None,
    runtime: Extension | None = None,
    instance_id: str | None = None,
    execution_id: str | None = None,
    retry: Retry | None = None,
    deps: Any = None,
) -> durable.Durable:
    """Run a machine inside an Inngest function, with its actions and waits as steps.

    Args:
        machine: The machine to run.
        step: The `ctx.step` of an Inngest function that is defined with `async def`.
        event: The name of the Inngest events that carry the chart's events.
        timeout: How long each wait may last, in whole seconds. After that the run raises `WaitTimeoutError`.
        if_exp: An Inngest expression that an event has to pass.
        runtime: A function of `(meta, effect)` that gives operations to replace the adapter's own or add to them.
        instance_id: If given, a wait takes only events that have this as their `data.actorId`.
        execution_id: Begins every idempotency key. The default is the run's id.
        retry: The policy for whatever has no `retry` in its chart. The default is `Retry()`.
        deps: What functions get as their `deps` parameter.

    Returns:
        The execution. Await its `run(input)`, or drive it with the explicit loop.

    Raises:
        ChartError: A name in a chart has no function, or one that does not fit.
        UsageError: The function is not async, or `runtime` cannot be called.
        DataError: `timeout` is not a whole number of seconds.

    Example:
        ```python
        durable = create_durable(machine, step=ctx.step, event="order/event", timeout="7d", instance_id="o-1")
        output = await durable.run({"cents": 500})
        ```
    """
    refuse_unfit([machine])
    adapter = create_adapter(
        step=step,
        event=event,
        timeout=timeout,
        if_exp=if_exp,
        runtime=runtime,
        instance_id=instance_id,
        execution_id=execution_id,
        retry=retry,
        deps=deps,
    )
    return durable.create_durable(machine, **adapter)
