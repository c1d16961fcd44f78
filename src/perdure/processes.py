"""Threads and per-process state that are safe beside an application that forks."""

import os
import threading
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

Value = TypeVar("Value")


class PerProcess(Generic[Value]):
    """A value that each process makes for itself, since threads, locks and connections do not survive a fork.

    It takes no lock, which a fork could copy while it is held. Racing threads may each call `make`, and one wins.
    """

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._by_pid: dict[int, Value] = {}
        # The values of ancestors are kept, because finalising a parent's connection could end it for the parent too.
        self._inherited: list[Value | None] = []

    def get(self) -> Value:
        pid = os.getpid()
        if (found := self._by_pid.get(pid)) is None:
            self._inherited += [self._by_pid.pop(other, None) for other in list(self._by_pid) if other != pid]
            found = self._by_pid.setdefault(pid, self._make())
        return found


def start_thread(name: str, target: Callable[..., object], *arguments: Any) -> bool:
    """Start a daemon thread with no context variables. The result is false if the system has no thread to give."""
    try:
        threading.Thread(target=Context().run, args=(target, *arguments), name=f"perdure-{name}", daemon=True).start()
    except RuntimeError:
        return False
    return True


def fulfil(future: "Future[Value]", call: Callable[..., Value], *arguments: Any) -> None:
    """Unless the future was cancelled, make the call, and give the future its result or whatever it raises."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)


def may_be_signal(error: BaseException) -> bool:
    """Whether a signal's handler may have raised the error, to end the program. They run only on the main thread."""
    return isinstance(error, KeyboardInterrupt | SystemExit) and threading.current_thread() is threading.main_thread()


def exit_if_forked(pid: int, error: BaseException | None = None) -> None:
    """End a child that a user's function forked and let return, since it would repeat its parent's work."""
    if os.getpid() != pid:
        code = error.code if isinstance(error, SystemExit) else int(error is not None)
        os._exit(code if isinstance(code, int) else int(code is not None))
