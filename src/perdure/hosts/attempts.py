"""Running one attempt of an action or an invoked function on asyncio. `durable.attempts` has the rules."""

import asyncio
import inspect
from collections.abc import Callable

from perdure.core.calling import is_retryable
from perdure.core.effect_info import EffectInfo
from perdure.core.effects import Action, StartActor
from perdure.durable.attempts import AttemptOutcome, Supervision
from perdure.errors import DataError, Failure
from perdure.hosts.common import in_thread
from perdure.logs import logger

# The event loop holds its tasks only weakly, and a function may run on after its attempt has ended.
_RUNNING: set[asyncio.Task[AttemptOutcome]] = set()


def log_failure(info: EffectInfo, error: BaseException) -> AttemptOutcome:
    """Log what a function raised, and give it as the attempt's outcome."""
    if not info.cancelled:
        logger.warning("Effect %s of instance %r failed", info.id, info.instance_id, exc_info=error)
    return AttemptOutcome.of_error(error, is_retryable(error))


class Attempt:
    """A call of the user's function, which begins at once and is interrupted by a stop or by its time limit.

    Interrupting sets `effect.cancelled`, and cancels an async function. A thread cannot be cancelled, so it is left to
    end by itself. The attempt waits for an interrupted function only if the work has `settle`.

    Args:
        work: The effect, with its function and `deps`.
        info: The function's `effect` parameter. If it is cancelled already, the function begins and is then stopped.
        limit: The milliseconds that the attempt may take.
        on_error: Turns what the function raised into an outcome.
    """

    def __init__(
        self,
        work: Action | StartActor,
        info: EffectInfo,
        limit: int | None,
        on_error: Callable[[EffectInfo, BaseException], AttemptOutcome] = log_failure,
    ) -> None:
        self._info = work.effect = info
        self._loop = asyncio.get_running_loop()
        self._supervision = Supervision(settles=isinstance(work, StartActor) and work.settle)
        self._can_cancel = False
        self._ended = asyncio.Event()
        self._timer = None if limit is None else self._loop.call_later(limit / 1000, self._time_out)
        self._task = self._loop.create_task(self._call(work, on_error))
        self._task.add_done_callback(lambda _: self._end())
        _RUNNING.add(self._task)
        self._task.add_done_callback(_RUNNING.discard)
        if info.cancelled:
            self.stop()

    def stop(self) -> None:
        """Say that the function's result is no longer wanted."""
        if self._supervision.stop():
            self._interrupt()

    async def outcome(self) -> AttemptOutcome:
        """Wait for the attempt's end. Cancelling the wait stops the attempt, which can then be awaited again."""
        try:
            await self._ended.wait()
        except asyncio.CancelledError:
            self.stop()
            raise
        is_cut_short = self._supervision.is_interrupted
        return self._supervision.outcome(AttemptOutcome("cancelled") if is_cut_short else self._task.result())

    def _time_out(self) -> None:
        if self._supervision.time_out():
            self._interrupt()

    def _interrupt(self) -> None:
        self._info.cancelled = True
        # These wait for the loop's next pass, so that the function begins even if it is stopped at once.
        self._loop.call_soon_threadsafe(self._cancel)
        if not self._supervision.settles:
            self._loop.call_soon_threadsafe(self._end)

    def _cancel(self) -> None:
        if self._can_cancel:
            self._can_cancel = False
            self._task.cancel()

    def _end(self) -> None:
        self._ended.set()
        if self._timer:
            self._timer.cancel()

    async def _call(
        self, work: Action | StartActor, on_error: Callable[[EffectInfo, BaseException], AttemptOutcome]
    ) -> AttemptOutcome:
        try:
            result = work.execute() if work.callee and work.callee.is_async else await in_thread(work.execute)
            if inspect.isawaitable(result):
                self._can_cancel = True
                if self._supervision.is_interrupted:
                    self._loop.call_soon(self._cancel)
                result = await result
        except asyncio.CancelledError:
            return on_error(self._info, Failure("the function was cancelled", "CancelledError", retry=True))
        except BaseException as error:
            return on_error(self._info, error)
        try:
            return AttemptOutcome("succeeded", work.output(result) if isinstance(work, StartActor) else None)
        except DataError as error:
            return AttemptOutcome.unfit(error)
