"""What the adapters do alike."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

from perdure.durable.attempts import AttemptOutcome, Fault, RetryAfter
from perdure.errors import Failure

MAX_DEAD_LETTERS = 20
LARGEST_DEAD_LETTER = 10_000


def decode_outcome(answer: dict[str, Any]) -> AttemptOutcome:
    """How an attempt has ended, as Temporal and Rivet carry it. Temporal's word for `unfit` is `fatal`."""
    if "output" in answer:
        return AttemptOutcome("succeeded", answer["output"])
    if "error" in answer:
        fault, after = Fault(answer["error"]), RetryAfter(*answer["after"]) if "after" in answer else None
        return AttemptOutcome("failed" if answer.get("retry") else "refused", fault=fault, retry_after=after)
    if error := answer.get("unfit") or answer.get("fatal"):
        return AttemptOutcome("unfit", fault=Fault(error))
    return AttemptOutcome("cancelled" if "cancelled" in answer else "unstarted")


async def in_thread(function: Callable[[], Any]) -> Any:
    """Call a function in a new thread. Functions that never return would use up a pool, and block the exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            # A future cannot carry StopIteration, and SystemExit would end the server.
            is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if is_plain else Failure(str(error), type(error).__name__, retry=True))

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)
