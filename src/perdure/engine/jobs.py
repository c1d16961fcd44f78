"""Carrying out a claim: calling its functions and delivering its messages, in order, and reporting each end."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from perdure.chart.data import check
from perdure.chart.durations import milliseconds
from perdure.chart.retry import overridden
from perdure.core.calling import Callee, EffectInfo, is_retryable
from perdure.core.effects import Action, Emit, StartActor, StopActor
from perdure.durable.failures import timed_out
from perdure.engine import deliveries
from perdure.engine.dispatch import Claim, Verdict
from perdure.engine.event_loop import OwnedTask, current_job
from perdure.engine.requests import Finish, ObsoleteError, Request
from perdure.engine.run import fault_of
from perdure.engine.tasks import Task
from perdure.errors import UsageError
from perdure.processes import exit_if_forked

if TYPE_CHECKING:
    from perdure.engine.worker import Worker


class Job:
    """A job is `over` once it has given its slot back. A function that is still running then is not listened to."""

    def __init__(self, claim: Claim, worker: "Worker") -> None:
        self.claim = claim
        self.worker = worker
        self.settings = worker.settings
        self.position = 0
        self.lock = threading.Lock()
        self.is_over = self.is_renewing = self.is_overdue = False
        # Of the task at `position`: whether its function has been called, and whether it is the event loop's to run.
        self.has_started = self.is_on_loop = False
        # How many calls of `result` its function is waiting in.
        self.awaited_results = 0
        self.began = time.monotonic()
        self.info: EffectInfo | None = None
        self.future: OwnedTask | None = None
        self.deadline: float | None = None
        first = claim.tasks[0].effect
        function = first if isinstance(first, StartActor) and not claim.machine.child(first.src) else None
        self.token: int | None = function.token if function else None
        self.settles = function is not None and function.settle

    def callee(self, task: Task) -> Callee | None:
        effect, compiled = task.effect, self.claim.machine.program.compiled
        if isinstance(effect, Action):
            return compiled.actions.get(effect.type)
        if isinstance(effect, StartActor):
            return compiled.actor_callee(effect.src)
        return self.worker.on_emit if isinstance(effect, Emit) else None

    @property
    def starts_on_loop(self) -> bool:
        callee = self.callee(self.claim.tasks[self.position])
        return callee is not None and callee.is_async

    def begin(self) -> None:
        if self.starts_on_loop:
            self.move_to_loop(self.new_context())
        else:
            self.worker.threads.submit(self.in_thread)

    def new_context(self) -> Context:
        """Each attempt starts with no context variables, whoever sent its event and whatever ran before it."""
        context = Context()
        context.run(current_job.set, self)
        return context

    def start_task(self) -> bool:
        """Say whether the task at `position` may start, which it may not once the job was given up."""
        with self.lock:
            self.has_started = not self.is_over
            return self.has_started

    def in_thread(self) -> None:
        while not self.is_over:
            position, task = self.position, self.claim.tasks[self.position]
            callee = self.callee(task)
            if callee is not None and callee.is_async:
                return self.move_to_loop(self.new_context())
            if not self.start_task():
                break
            if callee is None and not isinstance(task.effect, Action):
                self.deliver()
                continue
            context, is_wrapped = self.new_context(), self.settings.around_attempt or self.settings.telemetry
            try:
                result = context.run(self.call_within if is_wrapped else self.call, task, callee)
                exit_if_forked(self.worker.committer.pid)
                if result is not None and inspect.isawaitable(result):
                    return self.move_to_loop(context, result)
            except BaseException as error:
                self.failed(position, error)
            else:
                self.returned(position, result)
        self.worker.abandoned.discard(self)

    def move_to_loop(self, context: Context, started: Awaitable[Any] | None = None) -> None:
        self.is_on_loop = True
        self.worker.loop.call(partial(self.on_loop, context, started))

    def on_loop(self, context: Context, started: Awaitable[Any] | None) -> None:
        if started is None and not self.start_task():
            return
        self.future = self.worker.loop.start(self.awaited(started), self, context)
        self.future.add_done_callback(self.left_loop)
        if self.claim.unwanted:
            # The function runs up to its first wait: a start that was committed is attempted.
            asyncio.get_running_loop().call_soon(self.future.cancel)

    async def awaited(self, started: Awaitable[Any] | None) -> None:
        position, task = self.position, self.claim.tasks[self.position]
        try:
            result = await self.await_within(task, started)
            exit_if_forked(self.worker.committer.pid)
        except asyncio.CancelledError as error:
            assert self.future
            if self.claim.unwanted or self.is_overdue:
                self.report(position, "cancelled", None)
            elif self.future.cancelling() and not self.future.is_cancelled_by_owner:
                self.abandon()  # the loop is closing, which is no failure of the function
            else:
                self.failed(position, error)
        except BaseException as error:
            self.failed(position, error)
        else:
            self.returned(position, result)

    def left_loop(self, future: "asyncio.Future[None]") -> None:
        if self.has_started:  # nothing was reported, so the task was cancelled before it could call the function
            self.report(self.position, "unstarted", None)
        self.future, self.is_on_loop = None, False
        self.worker.abandoned.discard(self)
        if not self.is_over:
            self.begin()

    async def await_within(self, task: Task, started: Awaitable[Any] | None) -> Any:
        with self.surroundings(task):
            return await (started or self.call(task, self.callee(task)))
        raise UsageError("around_attempt swallowed the attempt's failure")

    @contextmanager
    def surroundings(self, task: Task) -> Iterator[None]:
        with ExitStack() as stack:
            if self.settings.telemetry:
                from perdure.engine import telemetry

                about = {"instance_id": self.claim.instance, "effect_id": task.id, "attempt": task.attempts or 1}
                stack.enter_context(telemetry.attempt(task.name, task.trace, **about))
            if self.settings.around_attempt:
                stack.enter_context(self.settings.around_attempt())
            yield

    def call_within(self, task: Task, callee: Callee | None) -> Any:
        with self.surroundings(task):
            return self.call(task, callee)
        raise UsageError("around_attempt swallowed the attempt's failure")

    def call(self, task: Task, callee: Callee | None) -> Any:
        claim, effect = self.claim, task.effect
        if callee is not None and "effect" in callee.filled:
            self.info = EffectInfo(task.id, f"{claim.execution}:{task.id}", task.attempts or 1, claim.instance)
            self.info.cancelled = claim.unwanted
        if isinstance(effect, Emit):
            effect = Action("emit", [effect.event], {}, {}, effect.event)
        assert isinstance(effect, (Action, StartActor))
        timeout = overridden(self.settings.retry, effect.retry).timeout if effect.retry else self.settings.retry.timeout
        if timeout is not None:
            self.deadline = time.monotonic() + milliseconds(timeout) / 1000
            self.worker.alarm.wake_by(self.deadline)
        effect.callee, effect.deps, effect.effect = callee, self.settings.deps, self.info
        return effect.execute()

    def returned(self, position: int, result: Any) -> None:
        try:
            output = None if self.token is None else check(result, "output")
        except Exception as error:
            self.report(position, "unfit", fault_of(error))
        else:
            self.report(position, "done", output)

    def failed(self, position: int, error: BaseException) -> None:
        exit_if_forked(self.worker.committer.pid, error)
        self.report(position, "failed" if is_retryable(error) else "refused", fault_of(error))

    def give_back(self) -> None:
        """Let another worker have the task at once, if its function has not been called."""
        self.report(self.position, "unstarted", None, unless_started=True)

    def report(self, position: int, verdict: Verdict, value: Any, unless_started: bool = False) -> None:
        claim = self.claim
        with self.lock:
            if self.is_over or position != self.position or (unless_started and self.has_started):
                return
            if self.is_overdue:
                verdict, value = "failed", fault_of(timed_out())
            self.position, self.deadline, self.has_started = position + 1, None, False
            reports = [Finish(claim.instance, claim.lease, claim.tasks[position].id, self.token, verdict, value)]
            self.is_over = verdict != "done" or self.position == len(claim.tasks)
            if self.worker.is_stopping and not self.is_over:
                self.is_over = True
                following = claim.tasks[self.position].id
                reports.append(Finish(claim.instance, claim.lease, following, None, "unstarted", None))
            self.worker.report(self, reports)

    def time_out(self, now: float) -> None:
        position, deadline = self.position, self.deadline
        if deadline is None or deadline > now:
            return
        if self.settles:
            self.is_overdue, self.deadline = True, None
            if not self.claim.unwanted:
                self.interrupt()
        else:
            self.worker.abandoned.add(self)
            self.failed(position, timed_out())
            if self.is_over and self.position == position + 1:
                self.interrupt()
            else:
                self.worker.abandoned.discard(self)

    def stop(self) -> None:
        """The actor's state was left."""
        if not self.claim.unwanted:
            self.claim.unwanted = True
            if not self.is_overdue:  # a second cancellation would cut its clean-up short
                self.interrupt()

    def abandon(self) -> None:
        """Give the job up without a report. Whoever holds the lease next runs it again."""
        with self.lock:
            if self.is_over:
                return
            self.is_over = True
            self.worker.report(self, [])
        self.interrupt()

    def interrupt(self) -> None:
        if self.info is not None:
            self.info.cancelled = True
        if future := self.future:
            # As this job's own doing, it does not spread to another job's task that the function is awaiting.
            self.worker.loop.call(partial(self.new_context().run, future.cancel))

    def deliver(self) -> None:
        """Messages that follow each other go in one commit."""
        position, requests = self.position, list[Request]()
        for task in self.claim.tasks[position:]:
            if self.callee(task) is not None or isinstance(task.effect, Action):
                break
            requests.append(deliveries.request_for(self.claim, task))
            if requests[-1].error or (isinstance(task.effect, StopActor) and task.effect.settle):
                break
        self.worker.committer.run([each for each in requests if not each.is_done])
        for index, request in enumerate(requests, position):
            if isinstance(request.error, ObsoleteError):
                return self.abandon()
            self.report(index, *deliveries.verdict_of(self.claim, self.claim.tasks[index].effect, request))


@contextmanager
def awaiting_result() -> Iterator[None]:
    """Tell the worker, if the caller is one of its functions, that this slot now depends on other work."""
    job = current_job.get()
    if not isinstance(job, Job):
        yield
        return
    job.awaited_results += 1
    try:
        yield
    finally:
        job.awaited_results -= 1
