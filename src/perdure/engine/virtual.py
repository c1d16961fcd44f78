"""The engine on virtual time, for tests."""

import math
import os
from collections.abc import Iterable
from typing import Any

from perdure.chart.durations import Duration, milliseconds
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.engine.engine import Engine
from perdure.testing.clock import VirtualClock


class VirtualEngine(Engine):
    """An `Engine` whose time passes, and whose work runs, only when a test says so.

    Args:
        url: As for `Engine`, but the default is a temporary database.
        machines: As for `Engine`.
        clock: The clock, which engines may share. The default is a new one at the epoch.
        **options: The other options of `Engine`.

    Example:
        ```python
        with VirtualEngine(machines=[order]) as engine:
            engine.start("order", "o-1")
            engine.advance("30 days")
        ```
    """

    @checks_arguments
    def __init__(
        self,
        url: str | os.PathLike[str] = "sqlite://",
        machines: Iterable[Machine] = (),
        *,
        clock: VirtualClock | None = None,
        **options: Any,
    ) -> None:
        self.clock = clock or VirtualClock()
        super().__init__(url, machines, clock=self.clock, **options)

    def run_until_idle(self) -> None:
        """Run all that is due now, and all that it leads to. The clock stands still."""
        self.work(until_idle=True)

    def advance(self, duration: Duration) -> None:
        """Move the clock on, and run each timer, retry, schedule and rate-limited call at its own time.

        Args:
            duration: Milliseconds, a `timedelta`, or text such as `"30 days"`.

        Raises:
            DataError: `duration` is not a duration.
        """
        end = self.clock.now() + milliseconds(duration)
        while True:
            worker = self._create_worker(None)
            worker.run(until_idle=True)
            if (left := end - self.clock.now()) <= 0:
                return
            # Rounding comes first, so that a float's error cannot add a millisecond.
            step = math.ceil(round(min(worker.poller.last_poll.next_due * 1000, left), 3))
            self.clock.advance(max(step, 1))
