import threading
import time
from contextlib import contextmanager


def until(condition, timeout=30):
    """Wait for a condition to give something true, and return that."""
    deadline, pause, spent = time.monotonic() + timeout, 0.0005, time.thread_time()
    while not (found := condition()):
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout} seconds"
        cost = time.thread_time() - spent
        time.sleep(pause)
        # A costly condition is asked less often, or it would take the processor from the work that it waits for.
        pause, spent = min(pause * 1.5, max(0.05, 5 * cost), 1), time.thread_time()
    return found


@contextmanager
def working(engine, grace="5s"):
    """Have the engine work in a thread of its own."""
    thread = threading.Thread(target=engine.work, daemon=True)
    thread.start()
    try:
        yield engine
    finally:
        engine.stop(grace)
        thread.join(30)
        assert not thread.is_alive()
