"""A clock that moves only when it is told to."""

from datetime import datetime

from perdure.chart.durations import Duration, instant, milliseconds


class VirtualClock:
    """A clock that moves only when it is told to, for `Engine(clock=...)`.

    Args:
        now: The time at the start: epoch milliseconds, ISO 8601 text or a `datetime`. By default the epoch.

    Example:
        ```python
        engine = perdure.Engine(url, [order], clock=(clock := VirtualClock()))
        clock.advance("30 days")
        engine.work(until_idle=True)
        ```
    """

    def __init__(self, now: int | str | datetime | None = None) -> None:
        self._now = 0 if now is None else instant(now)

    def now(self) -> int:
        """The time in epoch milliseconds."""
        return self._now

    def advance(self, duration: Duration) -> None:
        """Move the clock on. This runs nothing; an engine's worker finds what has fallen due.

        Args:
            duration: Milliseconds, a `timedelta`, or text such as `"30 days"`.

        Raises:
            DataError: `duration` is not a duration.
        """
        self._now += milliseconds(duration)
