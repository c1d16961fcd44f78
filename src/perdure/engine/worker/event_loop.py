"""The event loop that a worker's async functions share, and how they are kept from harming each other on it."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any, Protocol

from perdure.errors import Failure
from perdure.loops import is_running_on, shared_loop
from perdure.processes import exit_if_forked


class Owner(Protocol):
    is_over: bool


# The job whose function is running, also in the tasks and threads that the function passes its context to.
current_job: ContextVar[Owner | None] = ContextVar("perdure_job", default=None)


class OwnedTask(asyncio.Task[Any]):
    """A task of a job. Another job cannot cancel it, as a clean-up that goes through `asyncio.all_tasks()` would."""

    owner: Owner | None = None
    is_cancelled_by_owner = False

    def cancel(self, msg: Any = None) -> bool:
        canceller = current_job.get()
        if canceller is self.owner:
            self.is_cancelled_by_owner = True
        elif canceller is not None and self.owner is not None and not self.owner.is_over:
            return False
        return super().cancel(msg)


class GuardedWait(asyncio.Future[None]):
    """What a task awaits if no job may cancel it. Cancelling a task begins with what it awaits."""

    def __init__(self) -> None:
        super().__init__()
        self.task = asyncio.current_task()

    def cancel(self, msg: Any = None) -> bool:
        if current_job.get() is None or self.task is None or self.done():
            return super().cancel(msg)
        self.task.uncancel()
        return True  # or the task would cancel itself when it next runs

    def end(self) -> None:
        """Any thread may call this."""

        def settle() -> None:
            if not self.done():
                self.set_result(None)

        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            self.get_loop().call_soon_threadsafe(settle)


class _TaskFactory:
    """Makes the tasks that a job's function starts. Any other task is made as it was before."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        owner = current_job.get()
        wrapped = coroutine if owner is None else _without_exit(coroutine)
        if self.previous:
            task = self.previous(loop, wrapped, **options)
        elif owner is None:
            task = asyncio.Task(wrapped, loop=loop, **options)
        else:
            task = OwnedTask(wrapped, loop=loop, **options)
            task.owner = owner
        if owner is not None:
            # A task that is cancelled before it starts would leave the inner coroutine with a warning.
            task.add_done_callback(lambda _: coroutine.close())
        return task


async def _without_exit(coroutine: Any) -> Any:
    """asyncio lets an exit out of a task and through the loop. And a forked child would go on running the loop."""
    pid = os.getpid()
    try:
        result = await coroutine
    except BaseException as error:
        exit_if_forked(pid, error)
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise Failure(str(error), type(error).__name__, retry=True) from error
        raise
    exit_if_forked(pid)
    return result


class EventLoop:
    """The application's loop, or else the process's shared one, from when it is first needed."""

    def __init__(self, given: asyncio.AbstractEventLoop | None) -> None:
        self.loop = given
        self.is_used = False
        # When the loop was asked for a sign of life that it has yet to give.
        self.asked_at: float | None = None

    def call(self, *callbacks: Callable[[], object]) -> None:
        """They have no context variables, and must not raise. If the loop cannot take them, `silence` shows that."""

        def call_all() -> None:
            for callback in callbacks:
                callback()

        self.is_used = True
        with suppress(RuntimeError):
            self.loop = self.loop or shared_loop()
            self.loop.call_soon_threadsafe(call_all, context=Context())

    def start(self, coroutine: Coroutine[Any, Any, Any], owner: Owner, context: Context) -> OwnedTask:
        """Call this on the loop."""
        assert self.loop
        if not isinstance(factory := self.loop.get_task_factory(), _TaskFactory):
            self.loop.set_task_factory(_TaskFactory(factory))
        task = OwnedTask(coroutine, loop=self.loop, context=context)
        task.owner = owner
        return task

    def silence(self) -> float:
        """The seconds for which the loop has not answered. Each call asks again, if it has."""
        now, asked_at = time.monotonic(), self.asked_at
        if self.is_used and (asked_at is None or self.loop is None):
            self.asked_at = asked_at or now
            self.call(self._answer)
        return 0.0 if asked_at is None else now - asked_at

    def _answer(self) -> None:
        self.asked_at = None

    def running_job(self) -> Owner | None:
        """The job whose task the loop is in at this moment."""
        task = asyncio.current_task(self.loop) if self.loop else None
        return task.owner if isinstance(task, OwnedTask) else None

    def is_current(self) -> bool:
        return is_running_on(self.loop)
