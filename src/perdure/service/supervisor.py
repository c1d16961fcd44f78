"""Running a process's parts side by side, so that they end together."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from perdure.errors import PerdureError
from perdure.logs import logger
from perdure.processes import fulfil

# In seconds: the time that parts get after the grace to make their last commit.
_EXIT_MARGIN = 3.0
# The handlers that were there before ours, and for each thread that is forking, the signals that it had blocked.
_replaced: dict[signal.Signals, Any] = {}
_forking = threading.local()


@dataclass(frozen=True, slots=True)
class Part:
    """`run` blocks until `stop`, which takes the grace in seconds and does not wait.

    A part that ends by itself has failed, unless it `may_end`.
    """

    name: str
    run: Callable[[], object]
    stop: Callable[[float], object]
    may_end: bool = False


def supervise(parts: Sequence[Part], grace: float) -> bool:
    """Run until a signal, or until one part ends, then stop the rest. Say whether no part failed.

    Each part has a thread of its own, so that a signal handler never interrupts it and takes no lock.
    """
    events: queue.SimpleQueue[signal.Signals | Future[object]] = queue.SimpleQueue()
    running, deadline, ended_well = {Future[object](): part for part in parts}, None, True
    with _handling_signals(lambda number, frame: events.put(signal.Signals(number))):
        for end, part in running.items():
            end.add_done_callback(events.put)
            threading.Thread(target=fulfil, args=(end, part.run), name=f"perdure-{part.name}", daemon=True).start()
        while running and (deadline is None or time.monotonic() < deadline):
            try:
                # A signal that another thread receives is handled only when this one wakes.
                item = events.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(item, Future):
                part, error = running.pop(item), item.exception()
                if error is not None or (deadline is None and not part.may_end):
                    ended_well, trace = False, None if isinstance(error, PerdureError) else error
                    logger.error("The %s has failed: %s", part.name, error or "it ended unasked", exc_info=trace)
                if deadline is not None:
                    continue
            left = grace if deadline is None else 0
            deadline = min(time.monotonic() + left + _EXIT_MARGIN, deadline or float("inf"))
            for part in running.values():
                part.stop(left)
            if isinstance(item, signal.Signals):
                logger.info("Stopping %s, on %s", f"within {left:g}s" if left else "now", item.name)
    for part in running.values():
        logger.warning("The %s did not stop in time, and is cut off", part.name)
    return ended_well


@contextmanager
def _handling_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    try:
        for kind in (signal.SIGTERM, signal.SIGINT):
            _replaced[kind] = signal.getsignal(kind)
            signal.signal(kind, handler)
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _before_fork() -> None:
    """Block signals until a forked child has the default handlers back, or Python would drop one sent to end it."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _restore_handlers()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


def exit_soon(status: int) -> None:
    """Force the exit after a margin, since Python would wait for ever for a thread that cut-off work still holds."""
    watchdog = threading.Timer(_EXIT_MARGIN, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()
