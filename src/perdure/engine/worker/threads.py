"""Threads for plain functions."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from perdure.errors import StoreError
from perdure.processes import fulfil, start_thread

Result = TypeVar("Result")

_IDLE_SECONDS = 30.0


class Threads:
    """Starts as many threads as there are jobs blocked, up to `most`. They are daemons, so a hung one stops no exit.

    Only one thread is woken at a time, and it wakes the next: jobs that end at once are then all run by the first.
    """

    def __init__(self, most: float = float("inf")) -> None:
        self.most = most
        self.lock = threading.Lock()
        self.jobs: deque[Callable[[], None]] = deque()
        self.sleepers: list[threading.Lock] = []
        self.count = 0
        self.is_waking = self.is_closed = False

    def submit(self, *jobs: Callable[[], None]) -> bool:
        """The jobs must not raise. The result is false if one has to wait because no thread could be started."""
        with self.lock:
            self.jobs += jobs
            return self._wake()

    async def run(self, call: Callable[[], Result]) -> Result:
        """Make a call in one of the threads, with the caller's context variables."""
        outcome = Future[Result]()
        if not self.submit(partial(fulfil, outcome, copy_context().run, call)) and outcome.cancel():
            raise StoreError("the engine cannot start a thread for this call; this process has too many")
        return await asyncio.wrap_future(outcome)

    def await_starts(self, seconds: float) -> None:
        """Wait until every job has been taken up by a thread."""
        deadline = time.monotonic() + seconds
        while self.jobs and time.monotonic() < deadline:
            time.sleep(0.0002)

    def _wake(self) -> bool:
        if self.jobs and not self.is_waking:
            if self.sleepers:
                self.sleepers.pop().release()
            elif self.count >= self.most:
                return True
            elif start_thread("job", self._serve):
                self.count += 1
            else:
                return False
            self.is_waking = True
        return True

    def _serve(self) -> None:
        bell, was_woken = threading.Lock(), True
        bell.acquire()
        while True:
            with self.lock:
                self.is_waking = self.is_waking and not was_woken
                job = self.jobs.popleft() if self.jobs else None
                self._wake()
                if job is None:
                    if self.is_closed:
                        return
                    self.sleepers.append(bell)
            was_woken = job is None
            if job is not None:
                job()
            elif not self._sleep(bell):
                return

    def _sleep(self, bell: threading.Lock) -> bool:
        """Say whether the thread was woken. Otherwise it is no longer needed."""
        if bell.acquire(timeout=_IDLE_SECONDS):
            return True
        with self.lock:
            if bell not in self.sleepers:
                return bell.acquire()
            self.sleepers.remove(bell)
            self.count -= 1
            return False

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            while self.sleepers:
                self.sleepers.pop().release()
