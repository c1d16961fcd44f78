"""An event loop with no waiting, on which a host's double takes the same course in every run."""

import asyncio
import selectors
import threading


class VirtualLoop(asyncio.SelectorEventLoop):
    """When nothing is ready its time leaps ahead, but not while a thread that a host has started is running."""

    def __init__(self):
        loop, self.seconds, earlier = self, 0.0, set(threading.enumerate())

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                for thread in set(threading.enumerate()) - earlier:
                    thread.join(30)
                if not loop._ready:
                    assert timeout is not None, "the loop waits for something that nothing on it will do"
                    loop.seconds += timeout
                return super().select(0)

        super().__init__(Selector())
        self._clock_resolution = 1e-6

    def time(self):
        return self.seconds

    def run_until_idle(self):
        """Three seconds are enough for every time limit and clean-up that the charts have."""
        self.run_until_complete(asyncio.sleep(3))
