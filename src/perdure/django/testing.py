"""For a project's own tests, under `manage.py test` or pytest."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django import db
from django.test import TestCase

from perdure.django import engines
from perdure.errors import PerdureError, TransitionError
from perdure.testing import VirtualClock

__all__ = ["run_until_idle", "virtual_clock"]


def run_until_idle() -> None:
    """Run the effects, timers, schedules and stored events that are due, and all that they lead to.

    It all happens on the calling thread, so functions see a `TestCase`'s transaction, and are rolled back with it.
    They run one at a time, and neither a time limit nor leaving a state interrupts one. Each async function has a new
    event loop. In a `TestCase`, a function whose statement fails has its earlier writes undone too. Without
    `virtual_clock`, it sleeps in real time until a rate limit lets the next call through.

    Raises:
        StoreError: The database cannot be used.
    """
    engines.current().work_inline(_call, lambda call: sync_to_async(call)(), _around_step)


@contextmanager
def virtual_clock(now: int | str | datetime | None = None) -> Iterator[VirtualClock]:
    """Within the block, the engine's time stands still until the clock that it gives is advanced.

    Args:
        now: The time at the start, as for `VirtualClock`. By default the real time.

    Example:
        ```python
        clock = self.enterContext(virtual_clock())
        clock.advance("30 days")
        run_until_idle()
        ```
    """
    clock = VirtualClock(datetime.now(UTC) if now is None else now)
    with engines.on_clock(clock):
        yield clock


@contextmanager
def _as_in_worker() -> Iterator[None]:
    with ExitStack() as stack:
        for connection in db.connections.all(initialized_only=True):
            if connection.in_atomic_block:
                stack.enter_context(_like_autocommit(connection))
        yield


@contextmanager
def _around_step(is_locking: bool) -> Iterator[None]:
    try:
        with _as_in_worker():
            yield
    except PerdureError:
        raise
    except Exception as error:
        raise TransitionError(f"an on_commit callback raised {error!r}") from error


def _call(function: Callable[[], Any]) -> Any:
    with _as_in_worker():
        result = function()
        return async_to_sync(_awaited)(result) if inspect.isawaitable(result) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@contextmanager
def _like_autocommit(connection: Any) -> Iterator[None]:
    """As in a worker, what a function has written stays though it raises, and its `on_commit` callbacks run.

    Only a failed statement undoes its writes, since that would otherwise break the test's transaction.
    """
    error = None
    with (
        TestCase.captureOnCommitCallbacks(using=connection.alias, execute=True),
        db.transaction.atomic(connection.alias),
    ):
        try:
            yield
        except Exception as raised:
            error = raised
        # An aborted transaction on PostgreSQL counts as unusable.
        if not connection.is_usable():
            connection.set_rollback(True)
    if error is not None:
        raise error
