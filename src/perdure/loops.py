"""The event loop on which async functions run when the application gives none.

An async client stays tied to the loop that first used it. So a process has one such loop, and it is never closed.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from perdure.processes import PerProcess, start_thread

# The executor starts threads as they are needed. With asyncio's own bound, a few slow calls would hold up all others.
_MAX_EXECUTOR_THREADS = 10_000


class _SharedLoop:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> asyncio.AbstractEventLoop:
        with self.lock:
            if self.loop is None or self.loop.is_closed():
                loop = asyncio.new_event_loop()
                loop.set_default_executor(ThreadPoolExecutor(_MAX_EXECUTOR_THREADS, "perdure-executor"))
                # The executor is every function's, so no one of them may replace it or shut it down.
                vars(loop).update(set_default_executor=lambda executor: None, shutdown_default_executor=_do_nothing)
                if not start_thread("loop", _keep_running, loop):
                    loop.close()
                    raise RuntimeError("no thread can be started for the event loop")
                self.loop = loop
            return self.loop


async def _do_nothing(timeout: float | None = None) -> None:
    pass


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A function may stop the loop or raise `SystemExit` through it, and the other functions still need it."""
    while not loop.is_closed():
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


_SHARED = PerProcess(_SharedLoop)


def shared_loop() -> asyncio.AbstractEventLoop:
    return _SHARED.get().get()


def is_running_on(loop: asyncio.AbstractEventLoop | None) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
