"""The one workflow that runs every chart, and its calls to the SDK."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import Priority, RetryPolicy, WorkflowIDReusePolicy

from perdure.chart.data import dumps, loads
from perdure.chart.rank import Rank
from perdure.durable.ids import digest
from perdure.hosts.temporal.execution import Execution
from perdure.hosts.temporal.state import Data
from perdure.hosts.temporal.wire import encoded_size, pack

WORKFLOW = "perdure.machine"
SEND = "perdure.send"
DESCRIBE = "perdure.describe"
DECIDE = "perdure.decide"
PERFORM = "perdure.perform"
# Marks the detail of an `ApplicationError` that holds an outcome or an ending.
OURS = "perdure"

MAX_LOSSES = 5
# The bytes that a command takes beside its payload, generously.
_COMMAND_SIZE = 1000
_YEAR = timedelta(days=365)


def as_error(outcome: Data) -> exceptions.ApplicationError:
    """A failure that Temporal shows as one, and from which `outcome_in` gets the exact data."""
    error = {"type": "InstanceCancelledError", "message": "cancelled"} if "stopped" in outcome else outcome["error"]
    return exceptions.ApplicationError(error["message"], OURS, dumps(outcome), type=error["type"], non_retryable=True)


def outcome_in(error: BaseException | None) -> Data | None:
    if isinstance(error, exceptions.ApplicationError) and list(error.details[:1]) == [OURS]:
        return dict(loads(error.details[1]))
    return None


class WorkflowPort:
    def __init__(self) -> None:
        self.id, self.run_id = workflow.info().workflow_id, workflow.info().run_id
        # The bytes that this workflow task will send.
        self.sent = 0
        # How often `_is_upgraded` has said no.
        self.patch = 0
        self.children = 0
        self.timer: asyncio.Task[None] | None = None
        self.due: int | None = None

    def _is_upgraded(self) -> bool:
        """False while replaying what perdure 0.1 did. The SDK keeps a patch's first answer, so a no changes the id."""
        is_upgraded = workflow.patched(f"perdure-1.{self.patch}")
        self.patch += not is_upgraded
        return is_upgraded

    async def execution_id(self) -> str | None:
        request = {"do": "identify", "original": workflow.info().original_execution_run_id}
        return (await self.decide(request))["execution"] if self._is_upgraded() else None

    def began_as(self, execution: str) -> bool:
        return execution == workflow.info().first_execution_run_id and self._is_upgraded()

    def has_room(self, largest: int) -> bool:
        """Temporal terminates a workflow whose task sends 4 MiB. This keeps a task within about 3 MB as encoded."""
        return self.sent < largest // 2 or not self._is_upgraded()

    def _count(self, text: str) -> None:
        self.sent += encoded_size(text) + _COMMAND_SIZE

    def now(self) -> int:
        return workflow.time_ns() // 1_000_000

    def chance(self) -> float:
        return workflow.random().random()

    def fullness(self) -> float:
        info = workflow.info()
        length, size = info.get_current_history_length(), info.get_current_history_size()
        return max(length / 4000, size / (4 << 20), self.children / 240)

    def warn(self, message: str, *arguments: object) -> None:
        workflow.logger.warning(message, *arguments)

    async def wait(self, condition: Callable[[], bool], until: int | None) -> None:
        # The timer stays from one wait to the next, or each event would add two entries to the history.
        if self.timer and (until != self.due or self.timer.done()):
            self.timer.cancel()
            self.timer = None
        if until is not None and self.timer is None:
            delay = min(timedelta(milliseconds=max(until - self.now(), 1)), _YEAR)
            self.timer, self.due = asyncio.create_task(workflow.sleep(delay)), until
        began = workflow.time_ns()
        await workflow.wait_condition(lambda: condition() or bool(self.timer and self.timer.done()))
        # No local activity runs during a wait, so only a new workflow task moves the clock.
        if workflow.time_ns() > began:
            self.sent = 0

    async def decide(self, request: Data) -> Data:
        policy = RetryPolicy(maximum_attempts=MAX_LOSSES if request["do"] == "ask" else 0)
        try:
            answer = await workflow.execute_local_activity(
                DECIDE, dumps(request), start_to_close_timeout=timedelta(minutes=1), retry_policy=policy
            )
        except exceptions.FailureError as error:
            message = f"the chart's functions gave no answer: {error.__cause__ or error}"
            return {"error": {"type": "TransitionError", "message": message, "data": None}, "retry": True}
        self._count(answer)
        return dict(loads(answer))

    def perform(
        self, job: Data, request: str, lease: int, rank: Rank, ended: Callable[[Data], None]
    ) -> Callable[[], object]:
        effect = job.get("effect", {})
        self._count(request)
        handle = workflow.start_activity(
            PERFORM,
            request,
            activity_id=job["id"],
            summary=(effect.get("type") or effect.get("src") or ("emit" if effect else "send"))[:50],
            # The activity keeps the chart's time limit itself, and Temporal retries only what a worker lost.
            start_to_close_timeout=_YEAR * 10,
            heartbeat_timeout=timedelta(milliseconds=lease),
            retry_policy=RetryPolicy(maximum_attempts=MAX_LOSSES if effect else 0),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            priority=_priority(rank),
        )
        handle.add_done_callback(lambda _: ended(_outcome_of(handle)))
        return handle.cancel

    async def start_child(self, id: str, state: str, rank: Rank, lost: Callable[[str], None]) -> None:
        def closed(handle: "asyncio.Future[Any]") -> None:
            self.children -= 1
            error = None if handle.cancelled() else handle.exception()
            if error and not outcome_in(error.__cause__):
                lost(f"the child ended with no report: {error.__cause__ or error}")

        try:
            handle = await workflow.start_child_workflow(
                WORKFLOW,
                state,
                id=id,
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                priority=_priority(rank),
            )
        except exceptions.FailureError as error:
            lost(f"the child {id!r} could not start: {error}")
        else:
            self.children += 1
            handle.add_done_callback(closed)
        self.sent = 0  # The server's answer has come in a new workflow task.


def _priority(rank: Rank) -> Priority:
    """Temporal has five priorities, of which 1 is first and 3 is usual, and keys of 64 bytes. It inherits the rest."""
    tenant = digest(dumps(rank.tenant)) if rank.tenant and len(dumps(rank.tenant).encode()) > 64 else rank.tenant
    return Priority(None if rank.priority is None else min(max(3 - rank.priority, 1), 5), tenant)


def _outcome_of(handle: "asyncio.Future[str]") -> Data:
    error = None if handle.cancelled() else handle.exception()
    # An attempt that has begun answers its cancellation with a result.
    if handle.cancelled() or (error and exceptions.is_cancelled_exception(error)):
        return {"unstarted": True}
    if error is None:
        return dict(loads(handle.result()))
    if getattr(error, "retry_state", None) == exceptions.RetryState.CANCEL_REQUESTED:
        return outcome_in(error.__cause__) or {"cancelled": True}
    message = f"the work was lost with its worker too often, so its outcome is unknown: {error.__cause__}"
    return outcome_in(error.__cause__) or {"fatal": {"type": "WorkLostError", "message": message, "data": None}}


@workflow.defn(name=WORKFLOW)
class MachineWorkflow:
    @workflow.init
    def __init__(self, state: str) -> None:
        self.execution = Execution(state, WorkflowPort())

    @workflow.run
    async def run(self, state: str) -> str:
        running, is_cancelled = asyncio.create_task(self.execution.run()), False
        while not running.done():
            try:
                await workflow.wait_condition(running.done)
            except asyncio.CancelledError:
                if is_cancelled or workflow.cancellation_reason() is None:
                    raise
                is_cancelled = True
                self.execution.receive({"event": "xstate.stop"})
        ending = running.result()
        if isinstance(ending, str):
            # The cancellation may have come just after the state was packed.
            workflow.continue_as_new(pack(self.execution.state) if is_cancelled else ending)
        if "output" in ending:
            return dumps(ending["output"])
        if is_cancelled and "stopped" in ending:
            raise asyncio.CancelledError
        raise as_error(ending)

    @workflow.signal(name=SEND)
    def send(self, message: Any = None, *_: Any) -> None:
        self.execution.receive(message)

    @workflow.query(name=DESCRIBE)
    def describe(self) -> str:
        return dumps(self.execution.describe())
