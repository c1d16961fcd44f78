"""Staying out of races that other workers win.

Every worker hears of new work, and all but the quickest then look for it in vain, at the database's expense. So one
that keeps losing answers late. If the others fall behind, it finds work then, and answers at once again.
"""

import time
from dataclasses import dataclass

# In seconds: how late it answers after each loss in a row. A single loss may only be a row that was locked.
_DELAYS = (0.002, 0.02, 0.1)


@dataclass(slots=True)
class Standby:
    # Whether a notification has come since the last round began, and whether one had before that round.
    is_called: bool = False
    was_called: bool = False
    losses: int = 0
    # The moment before which a notification wakes nobody.
    until: float = 0.0

    def hear(self) -> bool:
        """A notification has come. The result says whether to answer it now."""
        self.is_called = True
        return time.monotonic() >= self.until

    def begin_round(self) -> None:
        self.was_called, self.is_called = self.is_called, False

    def lose(self, has_seen_work: bool) -> None:
        """The round got nothing. Work that it never saw may be of another chart, so that begins no run of losses."""
        if self.was_called and (has_seen_work or self.losses > 1):
            self.until = time.monotonic() + _DELAYS[min(self.losses, len(_DELAYS) - 1)]
            self.losses += 1

    def win(self) -> None:
        self.losses, self.until = 0, 0.0

    def pause(self, otherwise: float) -> float:
        """The seconds to sleep. A notification that was not answered has to be, once the wait is over."""
        left = self.until - time.monotonic()
        return max(left, 0) if left > 0 or self.is_called else otherwise
