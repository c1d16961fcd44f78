"""Purging and trimming beside a fault run's work, without taking away what the checker has yet to see."""

from functools import partial

import perdure
from perdure.testing import VirtualClock

CHARTS_WITHOUT_END = ("ledger", "timed", "scheduled", "pacer")


class Retention:
    """Its engine's clock stands at the checker's time. With an age, a freeze before the call would purge too much."""

    def __init__(self, url, logs, **options):
        self.logs, self.time, self.clock = logs, 0, VirtualClock(0)
        self.engine = perdure.Engine(url, clock=self.clock, **options)

    def advance(self):
        """Returns how many rounds have been checked."""
        checked, time, *_ = self.logs.checker()
        if time > self.time:
            self.clock.advance(time - self.time)
            self.time = time
        return checked

    def purge_and_trim(self):
        """Returns how many instances and how many journal entries went."""
        trim = partial(self.engine.trim, older_than=0, forget_event_ids=True)
        return self.engine.purge(0), sum(trim(chart=chart) for chart in CHARTS_WITHOUT_END)
