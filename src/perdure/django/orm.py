"""Looking after the ORM's connections in a worker's threads, where no request begins or ends.

The rule is that a connection lasts no longer than the attempt, commit or read that opened it. So none goes stale,
and idle threads hold none.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django import db

from perdure.engine.backend import is_attempt_given_up
from perdure.errors import StoreError
from perdure.logs import logger

# In seconds: how long an attempt waits for a permit before that is logged.
_PATIENCE = 10.0


@contextmanager
def closing_connections() -> Iterator[None]:
    """Close the connections that this thread opens in the block."""
    kept = [each for each in db.connections.all(initialized_only=True) if each.connection is not None]
    try:
        yield
    finally:
        for connection in db.connections.all(initialized_only=True):
            if connection.connection is not None and connection not in kept:
                connection.queries_log.clear()
                connection.errors_occurred = False
                with suppress(db.Error):
                    connection.close()


@contextmanager
def preceded(target: Any, method: str, first: Callable[[], object]) -> Iterator[None]:
    """Within the block, a method of this one object calls `first` before it does its own work."""
    original = getattr(target, method)

    def replacement(*arguments: Any) -> Any:
        first()
        return original(*arguments)

    setattr(target, method, replacement)
    try:
        yield
    finally:
        delattr(target, method)


class _Permit:
    """An attempt's right to connect. It is taken at the first connection, so a function that needs none never waits."""

    def __init__(self, permits: threading.Semaphore) -> None:
        self.permits = permits
        self.lock = threading.Lock()
        self.is_taken = self.is_waived = False

    def take(self) -> None:
        """An attempt that is given up while it waits goes no further. One that is cleaning up after that may."""
        was_given_up, has_warned = is_attempt_given_up(), False
        with self.lock:
            while not (self.is_taken or self.is_waived):
                self.is_taken = self.permits.acquire(timeout=_PATIENCE)
                if is_attempt_given_up() and not was_given_up:
                    self.release()
                    raise StoreError("the attempt timed out or was cancelled while it waited for a connection")
                if not (self.is_taken or has_warned):
                    has_warned = True
                    message = "A function has waited %.0f seconds for one of PERDURE['MAX_CONNECTIONS'] to come free"
                    logger.warning(message, _PATIENCE)

    def release(self) -> None:
        if self.is_taken:
            self.is_taken = False
            self.permits.release()

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(closing_connections())
            for connection in db.connections.all():
                # Django has a signal only for a connection that has been made already.
                stack.enter_context(preceded(connection, "connect", self.take))
            yield


_permit: ContextVar[_Permit | None] = ContextVar("perdure_permit", default=None)


def waive_permit() -> None:
    """Stop counting the calling attempt. It keeps its connections, which may have a cursor, a lock or a transaction."""
    if permit := _permit.get():
        with permit.lock:
            permit.is_waived = True
            permit.release()


class _SyncThread(ThreadPoolExecutor):
    """Where an attempt's `sync_to_async` calls run, the async ORM's among them. It starts at the first of those."""

    def __init__(self, permit: _Permit) -> None:
        self.permit, self.stack, self.is_used = permit, ExitStack(), False
        super().__init__(1, "perdure-orm", lambda: self.stack.enter_context(permit.on_this_thread()))

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        self.is_used = True
        return super().submit(function, *arguments, **options)

    def end(self) -> None:
        """This does not wait, since a call may outlast an attempt that was cancelled. It keeps the permit meanwhile."""
        if self.is_used:
            self.submit(self.stack.close).add_done_callback(lambda _: self.permit.release())
        else:
            self.permit.release()
        self.shutdown(wait=False)


@contextmanager
def _attempt(permits: threading.Semaphore, inner: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    permit, context = _Permit(permits), ThreadSensitiveContext()
    # This is `async with context`, which would wait at its end, where a cancellation would lose the function's result.
    thread = SyncToAsync.context_to_thread_executor[context] = _SyncThread(permit)
    token, own_token = SyncToAsync.thread_sensitive_context.set(context), _permit.set(permit)
    try:
        with permit.on_this_thread(), inner():
            yield
    finally:
        thread.end()
        SyncToAsync.thread_sensitive_context.reset(token)
        _permit.reset(own_token)


def around_attempt(
    max_connections: int, inner: Callable[[], AbstractContextManager[Any]] | None
) -> Callable[[], AbstractContextManager[None]]:
    """The engine's option of that name, with the application's own inside it."""
    return partial(_attempt, threading.Semaphore(max_connections), inner or nullcontext)
