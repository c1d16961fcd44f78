"""A sleep that other threads can cut short."""

import queue
import time
from contextlib import suppress


class Alarm:
    """It takes no lock, so a signal handler may ring it."""

    def __init__(self) -> None:
        self.rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.sleeps_until = float("inf")
        self.is_rung = False

    def reset(self) -> None:
        """Call this before looking for work. Only a ring from then on ends the next sleep."""
        # The queue is emptied first, or a ring could be lost that keeps all later ones from being made.
        with suppress(queue.Empty):
            while not self.rings.empty():
                self.rings.get_nowait()
        self.sleeps_until, self.is_rung = float("inf"), False

    def ring(self) -> None:
        if not self.is_rung:
            self.is_rung = True
            self.rings.put(None)

    def wake_by(self, moment: float) -> None:
        if moment < self.sleeps_until:
            self.ring()

    def sleep(self, seconds: float) -> None:
        self.sleeps_until = time.monotonic() + seconds
        with suppress(queue.Empty):
            self.rings.get(timeout=max(seconds, 0))
