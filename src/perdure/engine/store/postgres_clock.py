"""The server's clock, as this process can tell it between two readings."""

import math
import time

# In seconds. A process that commits seldom gains nothing from an estimate, so it always asks.
_GOOD_FOR = 0.1
# In seconds. The estimate is wrong by up to the time that a reading took, so a distant server is always asked.
_SLOWEST_READING = 0.005
# In milliseconds: how far the server's clock may be from the estimate when a write arrives.
TOLERANCE = 100


class ServerClock:
    """It starts from this machine's clock, and moves only as far as a reading shows that to be wrong."""

    def __init__(self) -> None:
        self.offset = (time.time() - time.monotonic()) * 1000
        self.read_at = -math.inf

    def note(self, reading: int, asked_at: float) -> None:
        """The server rounded its time to `reading` at some moment between `asked_at` and now."""
        now = time.monotonic()
        self.offset = min(max(self.offset, reading - 0.5 - now * 1000), reading + 0.5 - asked_at * 1000)
        if now - asked_at < _SLOWEST_READING:
            self.read_at = now

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self.read_at < _GOOD_FOR

    def now(self) -> int:
        return round(time.monotonic() * 1000 + self.offset)
