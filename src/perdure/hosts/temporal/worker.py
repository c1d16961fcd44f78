"""A Temporal worker for machines."""

import asyncio
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client
from temporalio.worker import Replayer, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from perdure.chart.data import dumps, loads
from perdure.chart.durations import Duration
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.hosts.temporal.client import largest_payload, signal
from perdure.hosts.temporal.services import Services
from perdure.hosts.temporal.workflow import DECIDE, PERFORM, MachineWorkflow, as_error

# A function hears of its cancellation in the answer to a heartbeat.
_HEARTBEAT = timedelta(milliseconds=500)
_USE_THE_EXECUTION_ID = (
    EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED,
    EventType.EVENT_TYPE_START_CHILD_WORKFLOW_EXECUTION_INITIATED,
)


@checks_arguments
def create_worker(
    client: Client,
    *,
    task_queue: str,
    machines: Iterable[Machine],
    deps: Any = None,
    retry: Retry | None = None,
    lease: Duration = "30s",
    on_emit: Callable[..., Any] | None = None,
    **options: Any,
) -> Worker:
    """Make a Temporal worker that runs charts.

    Args:
        client: A connected Temporal client.
        task_queue: The queue to serve.
        machines: The machines to run. Their children are included.
        deps: What functions get as their `deps` parameter.
        retry: The policy for whatever has no `retry` in its chart. The default is `Retry()`. An instance keeps the
            policy that it started with.
        lease: How long a worker may be silent before its work goes to another.
        on_emit: Called, like an action, with each event that a chart emits.
        **options: Go to Temporal's `Worker`. Your own `workflows` and `activities` are added to perdure's.

    Returns:
        A worker that has not started yet.

    Raises:
        ChartError: A name in a chart has no function, or one that does not fit.
        UsageError: `lease` is under a second, or two different charts have one id.

    Example:
        ```python
        async with create_worker(client, task_queue="orders", machines=[machine]):
            await MachineClient(client, task_queue="orders").result("o-1")
        ```
    """
    services = Services(
        machines, lambda id, message: signal(client, id, message), deps, retry or Retry(), lease, on_emit
    )

    @activity.defn(name=DECIDE)
    async def decide(text: str) -> str:
        request = loads(text)
        if request["do"] == "identify":
            return dumps({"execution": await _execution_id(client, request["original"])})
        if request["do"] == "define":
            request["largest"] = await largest_payload(client, str(activity.info().workflow_id))
        return dumps(await services.decide(request))

    @activity.defn(name=PERFORM)
    async def perform(request: str) -> str:
        beating = asyncio.create_task(_beat())
        try:
            outcome = await services.perform(request, activity.info().attempt - 1)
        finally:
            beating.cancel()
        if "error" in outcome:
            raise as_error(outcome)
        return dumps(outcome)

    settings: dict[str, Any] = {
        "workflow_runner": _sandbox(),
        "max_heartbeat_throttle_interval": _HEARTBEAT,
        "graceful_shutdown_timeout": timedelta(seconds=10),
        **options,
        "workflows": [MachineWorkflow, *options.get("workflows", ())],
        "activities": [decide, perform, *options.get("activities", ())],
    }
    return Worker(client, task_queue=task_queue, **settings)


def create_replayer(**options: Any) -> Replayer:
    """Make a replayer, to check that this version of perdure can take up recorded instances.

    Args:
        **options: Go to Temporal's `Replayer`.

    Returns:
        A replayer for instances' histories. It needs no machines, because a history holds its chart.

    Example:
        ```python
        await create_replayer().replay_workflow(await handle.fetch_history())
        ```
    """
    settings: dict[str, Any] = {"workflow_runner": _sandbox(), **options}
    return Replayer(workflows=[MachineWorkflow], **settings)


async def _execution_id(client: Client, original: str) -> str:
    """The run's id before any reset, unless perdure 0.1 has made keys since one. It made them from the new run's id."""
    info, execution, run = activity.info(), original, original
    if info.workflow_run_id != original:
        handle = client.get_workflow_handle(str(info.workflow_id), run_id=info.workflow_run_id)
        async for event in handle.fetch_history_events():
            run = event.workflow_task_failed_event_attributes.new_run_id or run
            if event.event_type in _USE_THE_EXECUTION_ID:
                execution = run
    return execution


def _sandbox() -> SandboxedWorkflowRunner:
    """The default sandbox, except that perdure is not imported again for each run."""
    return SandboxedWorkflowRunner(restrictions=SandboxRestrictions.default.with_passthrough_modules("perdure"))


async def _beat() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(_HEARTBEAT.total_seconds() / 2)
