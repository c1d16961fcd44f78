"""Running a process's parts side by side, so that they end together."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from perdure.errors import PerdureError
from perdure.logs import logger

# In seconds: what parts get beyond the grace to hand in their last commit.
_LAST_WORDS = 3.0
# The handlers that were there before ours, and for each thread that is forking, the signals that it had blocked.
_replaced: dict[signal.Signals, Any] = {}
_forking = threading.local()


@dataclass(frozen=True, slots=True)
class Part:
    """`run` blocks until `stop`, which takes the grace in seconds and does not wait. `may_end` by itself, or not."""

    name: str
    run: Callable[[], object]
    stop: Callable[[float], object]
    may_end: bool = False


@dataclass(frozen=True, slots=True)
class _Ended:
    part: Part
    error: BaseException | None


def supervise(parts: Sequence[Part], grace: float) -> bool:
    """Run until a signal, or until one part ends, then stop the rest. Says whether every part stayed sound.

    Each part has a thread of its own, so that a signal handler never interrupts it and takes no lock.
    """
    news: queue.SimpleQueue[signal.Signals | _Ended] = queue.SimpleQueue()
    running, deadline, is_sound = list(parts), None, True
    with _handling_signals(lambda number, frame: news.put(signal.Signals(number))):
        for part in parts:
            threading.Thread(target=_run, args=(part, news.put), name=f"perdure-{part.name}", daemon=True).start()
        while running and (deadline is None or time.monotonic() < deadline):
            item = None
            # A signal that another thread receives is handled only when this one wakes.
            with suppress(queue.Empty):
                item = news.get(timeout=0.2)
            if item is None:
                continue
            if isinstance(item, _Ended):
                running.remove(item.part)
                if item.error is not None or not (deadline is not None or item.part.may_end):
                    is_sound = False
                    _report(item)
                if deadline is not None:
                    continue
            left = grace if deadline is None else 0
            deadline = min(time.monotonic() + left + _LAST_WORDS, deadline or float("inf"))
            for part in running:
                part.stop(left)
            if not isinstance(item, _Ended):
                logger.info("Stopping %s, on %s", f"within {left:g}s" if left else "now", item.name)
    for part in running:
        logger.warning("The %s did not stop in time, and is cut off", part.name)
    return is_sound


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
    """A function expects a signal to end its child. Python drops one that comes before the child is ready."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _restore_handlers()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


def exit_soon(status: int) -> None:
    """Python would wait for a thread that cut-off work has left in an executor, or for a loop that it blocks."""
    watchdog = threading.Timer(_LAST_WORDS, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()


def _run(part: Part, tell: Callable[[_Ended], None]) -> None:
    try:
        part.run()
    except BaseException as error:
        tell(_Ended(part, error))
    else:
        tell(_Ended(part, None))


def _report(ended: _Ended) -> None:
    trace = None if isinstance(ended.error, PerdureError) else ended.error
    logger.error("The %s has failed: %s", ended.part.name, ended.error or "it ended unasked", exc_info=trace)
