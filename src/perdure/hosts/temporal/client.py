"""Starting instances on Temporal, and talking to them."""

import asyncio
import base64
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from temporalio import exceptions
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.converter import WorkflowSerializationContext
from temporalio.service import RPCError, RPCStatusCode

from perdure.chart.data import check, dumps, loads
from perdure.chart.durations import Duration, patience
from perdure.chart.records import AnyEvent
from perdure.core.events import outside_event
from perdure.core.machine import Machine
from perdure.core.operations import name_of
from perdure.core.snapshot import STOP, Snapshot
from perdure.errors import Failure, InstanceCancelledError, InstanceNotFoundError, ResultTimeoutError, UsageError
from perdure.hosts.temporal.state import MAX_PAYLOAD, Data, State, bare_machine
from perdure.hosts.temporal.wire import encoded_size, output_of, pack, refuse_oversize
from perdure.hosts.temporal.workflow import DESCRIBE, SEND, WORKFLOW, outcome_in

_CUT_SHORT = (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT)
# A payload of this size is used to measure a codec, and a smaller one is taken to fit under any.
_SAMPLE_SIZE = 50_000


def _workflow_id(id: Any) -> str:
    return name_of(id, "an instance's id")


@contextmanager
def _finding(id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        raise InstanceNotFoundError(f"no instance has the id {id!r}") from None


async def largest_payload(client: Client, id: str) -> int:
    """How many bytes stay under Temporal's limit after the client's payload codec, which a workflow cannot call."""
    converter = client.data_converter.with_context(WorkflowSerializationContext(client.namespace, id))
    if converter.payload_codec is None or converter.external_storage:
        return MAX_PAYLOAD
    incompressible = base64.b85encode(random.Random(0).randbytes(_SAMPLE_SIZE))[:_SAMPLE_SIZE].decode()
    encoded = sum(each.ByteSize() for each in await converter.encode([incompressible]))
    return min(MAX_PAYLOAD, 2_000_000 * _SAMPLE_SIZE // encoded)


async def _checked(client: Client, id: str, text: str, name: str) -> str:
    if (size := encoded_size(text)) > _SAMPLE_SIZE:
        refuse_oversize(size, name, await largest_payload(client, id))
    return text


async def signal(client: Client, id: str, message: Data) -> bool:
    """Say whether the instance took the message, which it does unless it has ended."""
    handle, text = client.get_workflow_handle(id), await _checked(client, id, dumps(message), "the event")
    while True:
        try:
            with _finding(id):
                await handle.signal(SEND, text)
            return True
        except InstanceNotFoundError:
            # Temporal answers alike for a workflow that has ended and one that is missing, and may have started since.
            with _finding(id):
                if (await handle.describe()).close_time is not None:
                    return False


class MachineClient:
    """Starts instances on Temporal, sends events to them and reads them. An instance's id is its workflow's id.

    Args:
        client: A connected Temporal client.
        task_queue: The queue that the workers from `create_worker` serve.

    Example:
        ```python
        instances = MachineClient(client, task_queue="orders")
        await instances.start("order", "o-1", {"cents": 500})
        await instances.send("o-1", "PAY", event_id="click-1")
        print(await instances.result("o-1", "1m"))
        ```
    """

    def __init__(self, client: Client, *, task_queue: str) -> None:
        self._client = client
        self._task_queue = task_queue

    async def start(self, chart: str | Machine, id: str, input: Any = None) -> bool:
        """Start an instance as a workflow.

        Args:
            chart: A chart's id, or its machine. With a machine, the input is checked against its model here.
            id: The new instance's id.
            input: The chart's input, as JSON data.

        Returns:
            Whether the instance is new. An id that is started again keeps its first run.

        Raises:
            DataError: The input is invalid, or too large.
        """
        if isinstance(chart, Machine):
            chart.accept_input(input)
        chart = chart.id if isinstance(chart, Machine) else name_of(chart, "a chart's id")
        state, id = pack(State(chart, check(input, "input"))), _workflow_id(id)
        try:
            await self._client.start_workflow(
                WORKFLOW,
                await _checked(self._client, id, state, "the input"),
                id=id,
                task_queue=self._task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                static_summary=chart[:50],
            )
        except exceptions.WorkflowAlreadyStartedError:
            return False
        return True

    async def send(self, id: str, event: AnyEvent, event_id: str | None = None) -> bool:
        """Store an event, for a worker to apply.

        Args:
            id: The instance's id.
            event: The event, or only its type.
            event_id: An event is dropped if its id is among the instance's last 10,000.

        Returns:
            `False` if the instance has ended, and otherwise `True`.

        Raises:
            InstanceNotFoundError: No instance has this id.
            DataError: The event is invalid, or too large.
        """
        event_id = None if event_id is None else name_of(event_id, "an event's id")
        return await signal(self._client, _workflow_id(id), {"event": outside_event(event), "id": event_id})

    async def cancel(self, id: str) -> bool:
        """Stop an instance, after the events that were sent before.

        Args:
            id: The instance's id.

        Returns:
            `False` if the instance has ended already, and otherwise `True`.

        Raises:
            InstanceNotFoundError: No instance has this id.
        """
        return await self.send(id, STOP)

    async def snapshot(self, id: str) -> Snapshot:
        """Read an instance's state and context. This needs a running worker, and waits for the first transition.

        Args:
            id: The instance's id.

        Returns:
            The latest snapshot.

        Raises:
            InstanceNotFoundError: No instance has this id.
            UsageError: No worker has the instance's chart.
            Failure: The instance failed before its first snapshot.
            InstanceCancelledError: It was stopped before its first snapshot.
        """
        while not (found := await self._describe(id))["snapshot"]:
            if found["ending"]:
                output_of(found["ending"])
            if found["waiting_for"]:
                raise UsageError(f"instance {id!r} cannot start yet: {found['waiting_for']}")
            with _finding(id):
                if (await self._client.get_workflow_handle(_workflow_id(id)).describe()).status in _CUT_SHORT:
                    await self.result(id)
            await asyncio.sleep(0.05)
        return bare_machine(found["definition"]).restore(found["snapshot"])

    async def dead_letters(self, id: str) -> list[dict[str, Any]]:
        """Read the latest events that an instance could not apply. This needs a running worker.

        Args:
            id: The instance's id.

        Returns:
            Up to 20 entries, oldest first. Each has its `error`, and the `event` or the malformed `signal`.

        Raises:
            InstanceNotFoundError: No instance has this id.
        """
        return list((await self._describe(id))["dead_letters"])

    async def result(self, id: str, timeout: Duration | None = None) -> Any:
        """Wait until an instance has ended.

        Args:
            id: The instance's id.
            timeout: How long to wait. A number is seconds, and `None` is without end.

        Returns:
            The chart's output.

        Raises:
            InstanceNotFoundError: No instance has this id.
            Failure: The instance failed. If its workflow was terminated, the `type` is `TerminatedError`.
            InstanceCancelledError: The instance was stopped.
            ResultTimeoutError: It did not end in time.
        """
        try:
            async with asyncio.timeout(None if timeout is None else patience(timeout)):
                with _finding(id):
                    return loads(await self._client.get_workflow_handle(_workflow_id(id)).result())
        except TimeoutError:
            raise ResultTimeoutError(f"instance {id!r} has not finished") from None
        except WorkflowFailureError as error:
            cause = error.cause
        if ending := outcome_in(cause):
            return output_of(ending)
        if isinstance(cause, exceptions.TerminatedError):
            raise Failure(f"instance {id!r} was terminated: {cause}", "TerminatedError") from cause
        if isinstance(cause, exceptions.CancelledError):
            raise InstanceCancelledError(f"instance {id!r} was cancelled") from cause
        raise Failure(str(cause), type(cause).__name__) from cause

    async def _describe(self, id: str) -> Data:
        with _finding(id):
            return dict(loads(await self._client.get_workflow_handle(_workflow_id(id)).query(DESCRIBE)))
