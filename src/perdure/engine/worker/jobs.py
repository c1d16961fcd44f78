"""Carrying out a claim: calling its functions and delivering its messages, in order, and reporting each end."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from perdure.core.calling import Callee, is_retryable
from perdure.core.effect_info import EffectInfo, attempt_info
from perdure.core.effects import Action, Emit, StartActor, StopActor
from perdure.durable.attempts import SUCCEEDED, AttemptOutcome, Supervision, time_limit
from perdure.engine.commit.requests import Finish, ObsoleteError, Request
from perdure.engine.instance.faults import fault_of
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.scheduling.records import Claim
from perdure.engine.settings import Settings
from perdure.engine.worker import deliveries
from perdure.engine.worker.event_loop import EventLoop, OwnedTask, current_job
from perdure.engine.worker.job_steps import JobSteps, StepsOwner
from perdure.engine.worker.threads import Threads
from perdure.errors import UsageError
from perdure.processes import exit_if_forked

_UNSTARTED = AttemptOutcome("unstarted")
_BARE = nullcontext()
# In seconds. A database that is slow to tell its time would otherwise leave no moment to start at.
_SHORTEST_WINDOW = 0.02


class JobOwner(StepsOwner, Protocol):
    """The worker's slots, as a job sees them."""

    settings: Settings
    on_emit: Callee | None
    threads: Threads
    loop: EventLoop
    abandoned: set["Job"]
    is_stopping: bool

    def is_contested(self, chart: str) -> bool: ...
    def report(self, job: "Job", reports: list[Finish]) -> None: ...


class Job:
    """A job is `over` once it has given its slot back. A function that is still running then is not listened to."""

    # Whether async functions go to the event loop.
    uses_loop = True

    def __init__(self, claim: Claim, owner: JobOwner) -> None:
        self.claim = claim
        self.owner = owner
        self.settings = owner.settings
        self.is_wrapped = self.settings.around_attempt is not None or self.settings.telemetry
        self.position = 0
        self.lock = threading.Lock()
        self.is_over = self.is_renewing = False
        # Of the task at `position`: whether its function has been called, and whether it is the event loop's to run.
        self.has_started = self.is_on_loop = False
        # Whether any of its tasks has started.
        self.was_used = False
        # How many calls of `result` its function is waiting in.
        self.awaited_results = 0
        self.began = time.monotonic()
        # When the task at `position` started, by the engine's clock.
        self.started_at = 0.0
        self.info: EffectInfo | None = None
        self.steps: JobSteps | None = None
        self.future: OwnedTask | None = None
        self.deadline: float | None = None
        # Under a rate, when its call may start.
        self.window = claim.permit.window if claim.permit else None
        first = claim.tasks[0].effect
        function = first if isinstance(first, StartActor) and not claim.machine.child(first.src) else None
        self.token: int | None = function.token if function else None
        self.supervision = Supervision(settles=function is not None and function.settle, is_stopped=claim.is_unwanted)

    def callee(self, task: StoredTask) -> Callee | None:
        effect, compiled = task.effect, self.claim.machine.program.compiled
        if isinstance(effect, Action):
            return compiled.actions.get(effect.type)
        if isinstance(effect, StartActor):
            return compiled.actor_callee(effect.src)
        return self.owner.on_emit if isinstance(effect, Emit) else None

    @property
    def starts_on_loop(self) -> bool:
        callee = self.callee(self.claim.tasks[self.position])
        return callee is not None and callee.is_async and self.uses_loop

    def new_context(self) -> Context:
        """Each attempt starts with no context variables, whoever sent its event and whatever ran before it."""
        context = Context()
        context.run(current_job.set, self)
        return context

    def until_window(self) -> float:
        """The seconds to wait for the call's time. One that has missed it is given back, since others were booked."""
        window, now = self.window, self.settings.seconds()
        assert window
        if now < window.opens:
            return window.opens - now
        self.window = None
        if now > max(window.closes, window.opens + _SHORTEST_WINDOW):
            self.give_back()
        return 0

    def start_task(self) -> bool:
        """Say whether the task at `position` may start, which it may not once the job was given up."""
        with self.lock:
            self.has_started, self.started_at = not self.is_over, self.settings.seconds()
            self.was_used = self.was_used or self.has_started
            return self.has_started

    def in_thread(self) -> None:
        while not self.is_over:
            position, task = self.position, self.claim.tasks[self.position]
            callee = self.callee(task)
            if callee is not None and callee.is_async and self.uses_loop:
                return self.move_to_loop()
            while self.window and (pause := self.until_window()):
                time.sleep(pause)
            if not self.start_task():
                break
            if callee is None and not isinstance(task.effect, Action):
                self.deliver()
                continue
            context = self.new_context()
            try:
                result = context.run(self.call_within if self.is_wrapped else self.call, task, callee)
                exit_if_forked(self.owner.committer.pid)
                if result is not None and inspect.isawaitable(result):
                    return self.move_to_loop(context, result)
            except BaseException as error:
                self.failed(position, error)
            else:
                self.returned(position, result)
        self.owner.abandoned.discard(self)

    def move_to_loop(self, context: Context | None = None, started: Awaitable[Any] | None = None) -> None:
        self.is_on_loop = True
        self.owner.loop.call(partial(self.on_loop, context, started))

    def on_loop(self, context: Context | None = None, started: Awaitable[Any] | None = None) -> None:
        if self.window and (pause := self.window.opens - self.settings.seconds()) > 0:
            asyncio.get_running_loop().call_later(pause, self.on_loop, context, started)
            return
        if started is None and not self.window and not self.start_task():
            return
        context = self.new_context() if context is None else context
        self.future = self.owner.loop.start(self.awaited(started), self, context)
        self.future.add_done_callback(self.left_loop)
        if self.supervision.is_stopped:
            # The function runs up to its first wait: a start that was committed is attempted.
            asyncio.get_running_loop().call_soon(self.future.cancel)

    async def awaited(self, started: Awaitable[Any] | None) -> None:
        # The time is checked here, since another task may have blocked the loop since this one was made.
        if self.window and (self.until_window() or not self.start_task()):
            return
        position, task = self.position, self.claim.tasks[self.position]
        try:
            result = await self.await_within(task, started)
            exit_if_forked(self.owner.committer.pid)
        except asyncio.CancelledError as error:
            assert self.future
            if self.supervision.is_interrupted:
                self.report(position, AttemptOutcome("cancelled"))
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
            self.report(self.position, _UNSTARTED)
        self.future, self.is_on_loop = None, False
        self.owner.abandoned.discard(self)
        if not self.is_over and self.starts_on_loop:
            self.move_to_loop()
        elif not self.is_over:
            self.owner.threads.submit(self.in_thread)

    async def await_within(self, task: StoredTask, started: Awaitable[Any] | None) -> Any:
        with self.surroundings(task) if self.is_wrapped else _BARE:
            return await (started or self.call(task, self.callee(task)))
        raise UsageError("around_attempt swallowed the attempt's failure")

    @contextmanager
    def surroundings(self, task: StoredTask) -> Iterator[None]:
        with ExitStack() as stack:
            if self.settings.telemetry:
                from perdure.engine import telemetry

                about = {"instance_id": self.claim.instance, "effect_id": task.id, "attempt": task.attempts or 1}
                stack.enter_context(telemetry.attempt(task.name, task.trace, **about))
            if self.settings.around_attempt:
                stack.enter_context(self.settings.around_attempt())
            yield

    def call_within(self, task: StoredTask, callee: Callee | None) -> Any:
        with self.surroundings(task):
            return self.call(task, callee)
        raise UsageError("around_attempt swallowed the attempt's failure")

    def call(self, task: StoredTask, callee: Callee | None) -> Any:
        claim, effect = self.claim, task.effect
        if callee is not None and "effect" in callee.filled:
            self.steps = steps = JobSteps(claim, task, self.owner)
            steps.is_over = self.is_over
            self.info = attempt_info(steps, task.id, f"{claim.execution}:{task.id}", steps.attempt, claim.instance)
            self.info.cancelled = self.supervision.is_stopped
        if isinstance(effect, Emit):
            effect = Action("emit", [effect.event], {}, {}, effect.event)
        assert isinstance(effect, (Action, StartActor))
        if (limit := time_limit(self.settings.retry, effect.retry)) is not None:
            self.deadline = time.monotonic() + limit / 1000
            self.owner.alarm.wake_by(self.deadline)
        effect.callee, effect.deps, effect.effect = callee, self.settings.deps, self.info
        return effect.execute()

    def returned(self, position: int, result: Any) -> None:
        effect = self.claim.tasks[position].effect
        if not isinstance(effect, StartActor):
            return self.report(position, SUCCEEDED)
        try:
            output = effect.output(result)
        except Exception as error:
            self.report(position, AttemptOutcome("unfit", fault=fault_of(error)))
        else:
            self.report(position, AttemptOutcome("succeeded", output))

    def failed(self, position: int, error: BaseException) -> None:
        exit_if_forked(self.owner.committer.pid, error)
        self.report(position, AttemptOutcome.of_error(error, is_retryable(error), fault_of(error)))

    def give_back(self) -> None:
        """Let another worker have the task at once, if its function has not been called."""
        self.report(self.position, _UNSTARTED, unless_started=True)

    def report(self, position: int, outcome: AttemptOutcome, unless_started: bool = False) -> None:
        claim = self.claim
        with self.lock:
            if self.is_over or position != self.position or (unless_started and self.has_started):
                return
            outcome, task = self.supervision.outcome(outcome), claim.tasks[position]
            if self.steps:
                self.steps.close()
            duration = int((self.settings.seconds() - self.started_at) * 1000) if self.has_started else 0
            self.position, self.deadline, self.has_started = position + 1, None, False
            reports = [Finish(claim.instance, claim.lease, task.id, self.token, outcome, duration)]
            self.is_over = outcome.kind != "succeeded" or self.position == len(claim.tasks)
            if not self.is_over and (self.owner.is_stopping or self.must_give_way()):
                self.is_over = True
                following = claim.tasks[self.position].id
                reports.append(Finish(claim.instance, claim.lease, following, None, _UNSTARTED))
            self.owner.report(self, reports)

    def must_give_way(self) -> bool:
        """Functions that share a lease must not keep the slot while another tenant or chart waits for its turn."""
        claim = self.claim
        return self.owner.is_contested(claim.machine.id) and self.callee(claim.tasks[self.position]) is not None

    def time_out(self, now: float) -> None:
        with self.lock:
            position, deadline = self.position, self.deadline
            if deadline is None or deadline > now:
                return
            self.deadline, is_first = None, self.supervision.time_out()
            if not self.supervision.settles:
                self.owner.abandoned.add(self)
        if not self.supervision.settles:
            self.report(position, AttemptOutcome("cancelled"))  # the supervision makes that a time-out
        if is_first:
            self.interrupt()

    def stop(self) -> None:
        """The actor's state was left."""
        if self.supervision.stop():
            self.interrupt()

    def abandon(self) -> None:
        """Give the job up without a report. Whoever holds the lease next runs it again."""
        with self.lock:
            if self.is_over:
                return
            self.is_over = True
            if self.steps:
                self.steps.close()
            self.owner.report(self, [])
        self.interrupt()

    def interrupt(self) -> None:
        if self.info is not None:
            self.info.cancelled = True
        if future := self.future:
            # As this job's own doing, it does not spread to another job's task that the function is awaiting.
            self.owner.loop.call(partial(self.new_context().run, future.cancel))

    def deliver(self) -> None:
        """Messages that follow each other go in one commit."""
        position, requests = self.position, list[Request]()
        for task in self.claim.tasks[position:]:
            if self.callee(task) is not None or isinstance(task.effect, Action):
                break
            requests.append(deliveries.request_for(self.claim, task))
            if requests[-1].error or (isinstance(task.effect, StopActor) and task.effect.settle):
                break
        self.owner.committer.run([each for each in requests if not each.is_done])
        for index, request in enumerate(requests, position):
            if isinstance(request.error, ObsoleteError):
                return self.abandon()
            self.report(index, deliveries.outcome_of(self.claim, self.claim.tasks[index].effect, request))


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
