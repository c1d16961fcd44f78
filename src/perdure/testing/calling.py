"""Calling an action's or actor's function from the simulator, which is synchronous."""

import asyncio
import inspect
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

from perdure.core.effects import Action, StartActor
from perdure.loops import is_running_on, shared_loop


def call_to_end(work: Action | StartActor) -> Any:
    """Call a function, and if it is async wait for its end. Context variables that it sets do not leak out."""
    result = copy_context().run(work.execute)
    if result is None or not inspect.isawaitable(result):
        return result
    outcome, loop = Future[Any](), shared_loop()

    async def wait() -> None:
        try:
            outcome.set_result(await result)
        except BaseException as error:
            outcome.set_exception(error)

    if is_running_on(loop):
        # This simulator is itself inside an async function on the shared loop, and is blocking it.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, wait())
    else:
        Context().run(asyncio.run_coroutine_threadsafe, wait(), loop)
    return outcome.result()
