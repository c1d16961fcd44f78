"""A worker that does everything on the calling thread, for tests whose data only that thread's transaction can see.

It makes the same polls, claims and commits as any worker. But functions run in turn, and nothing interrupts one.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from perdure.core.calling import Callee
from perdure.engine.commit.committer import Committer
from perdure.engine.commit.group import Turn
from perdure.engine.commit.requests import Request
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.worker.jobs import Job
from perdure.engine.worker.poller import Fire, Poller
from perdure.engine.worker.slots import Slots
from perdure.engine.worker.threads import Threads
from perdure.processes import may_be_signal

# Makes the call that it is given, and waits for the result if that is awaitable.
Caller = Callable[[Callable[[], Any]], Any]
# For an async function: makes the call on the worker's thread.
OffLoop = Callable[[Callable[[], Any]], Awaitable[Any]]


class InlineCommitter(Committer):
    """It starts no thread. What is posted waits for `flush`, unless it is urgent."""

    def wake_background(self, is_urgent: bool) -> None:
        pass

    def _start_watchdog(self) -> None:
        pass

    def post(self, requests: Sequence[Request], is_urgent: bool = False) -> None:
        self._add(requests, is_posted=not is_urgent)
        if is_urgent:
            self.flush(0)

    def flush(self, timeout: float) -> bool:
        while self.queue.requests:
            self._serve(lambda: not self.queue.requests)
        return True

    def _recover(self, turn: Turn, error: BaseException) -> None:
        """A test's transaction does not come back, so its failure is raised and not waited out."""
        raise error


class _Backlog(Threads):
    """Keeps the jobs for the calling thread."""

    def submit(self, *jobs: Callable[[], None]) -> bool:
        self.jobs += jobs
        return True

    def await_starts(self, seconds: float) -> None:
        pass


class _InlineJob(Job):
    owner: "InlineWorker"
    uses_loop = False

    def call(self, task: StoredTask, callee: Callee | None) -> Any:
        return self.owner.caller(partial(super().call, task, callee))

    def failed(self, position: int, error: BaseException) -> None:
        if may_be_signal(error):
            raise error
        super().failed(position, error)


class InlineWorker(Slots):
    job_class = _InlineJob

    def __init__(self, committer: InlineCommitter, caller: Caller, off_loop: OffLoop) -> None:
        super().__init__(committer, None)
        self.caller, self.threads, self.until_idle = caller, _Backlog(), True
        self.on_own_thread = off_loop

    def off_loop(self, call: Callable[[], Any]) -> Awaitable[Any]:
        return self.on_own_thread(call)

    def replace_poller(self, thread: int) -> None:
        pass

    def run(self, fire: Fire) -> None:
        """Return when nothing is due."""
        self.committer.worker = self
        poller, backlog = Poller(self, fire, set()), self.threads.jobs
        poller.store_definitions()
        while not self.is_stopping:
            self.committer.flush(0)
            if backlog:
                backlog.popleft()()
            elif (pause := poller.make_round()) and not backlog:
                if poller.failures:
                    self.committer.read(lambda session: session.survey())  # this raises what the poller would wait out
                time.sleep(pause)
