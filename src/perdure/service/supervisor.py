"""Running a process's parts side by side, so that they end together."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from perdure.errors import PerdureError
from perdure.logs import logger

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


@dataclass(frozen=True, slots=True)
class _Ended:
    part: Part
    error: BaseException | None


def supervise(parts: Sequence[Part], grace: float) -> bool:
    """Run until a signal, or until one part ends, then stop the rest. Say whether no part failed.

    Each part has a thread of its own, so that a signal handler never interrupts it and takes no lock.
    """
    events: queue.SimpleQueue[signal.Signals | _Ended] = queue.SimpleQueue()
    running, deadline, ended_well = list(parts), None, True
    with _handling_signals(lambda number, frame: events.put(signal.Signals(number))):
        for part in parts:
            threading.Thread(target=_run, args=(part, events.put), name=f"perdure-{part.name}", daemon=True).start()
        while running and (deadline is None or time.monotonic() < deadline):
            try:
                # A signal that another thread receives is handled only when this one wakes.
                item = events.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(item, _Ended):
                running.remove(item.part)
                if item.error is not None or not (deadline is not None or item.part.may_end):
                    ended_well = False
                    _log_failure(item)
                if deadline is not None:
                    continue
            left = grace if deadline is None else 0
            deadline = min(time.monotonic() + left + _EXIT_MARGIN, deadline or float("inf"))
            for part in running:
                part.stop(left)
            if not isinstance(item, _Ended):
                logger.info("Stopping %s, on %s", f"within {left:g}s" if left else "now", item.name)
    for part in running:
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


def _run(part: Part, report: Callable[[_Ended], None]) -> None:
    try:
        part.run()
    except BaseException as error:
        report(_Ended(part, error))
    else:
        report(_Ended(part, None))


def _log_failure(ended: _Ended) -> None:
    trace = None if isinstance(ended.error, PerdureError) else ended.error
    logger.error("The %s has failed: %s", ended.part.name, ended.error or "it ended unasked", exc_info=trace)
