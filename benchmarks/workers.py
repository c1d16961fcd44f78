"""A worker in this process or in another, behind the same calls."""

import multiprocessing
import threading
import time
from contextlib import contextmanager

import perdure
from benchmarks import charts
from benchmarks.measure import PATIENCE, peak_megabytes


def machines(hit, has_features=False):
    order = charts.ORDER_WITH_FEATURES if has_features else charts.ORDER
    return [perdure.load(chart, actions={"hit": hit}) for chart in (order, charts.REMINDER, charts.FLAT)]


def keys(has_features):
    return {"encryption_keys": [bytes(range(32))]} if has_features else {}


class Worker:
    """An engine that works in a thread. `on_action` is told when each action starts."""

    def __init__(self, url, on_action=None, has_features=False):
        self.starts = []
        note = on_action or self.starts.append
        charts = machines(lambda: note(time.perf_counter()), has_features)
        self.engine = perdure.Engine(url, charts, **keys(has_features))
        self.thread = threading.Thread(target=self.engine.work, daemon=True)

    def start(self):
        self.thread.start()

    def drain(self):
        self.engine.work(until_idle=True)

    def count(self):
        return len(self.starts)

    def cpu(self):
        return time.process_time()

    def megabytes(self):
        return peak_megabytes()

    def stop(self):
        """It returns once every action that has run is recorded."""
        self.engine.stop()


def _serve(pipe, url, announces):
    worker = Worker(url, pipe.send if announces else None)
    with worker.engine:
        while call := pipe.recv():
            pipe.send(getattr(worker, call)())


class _Remote:
    def __init__(self, pipe):
        self.pipe = pipe

    def receive(self):
        if not self.pipe.poll(PATIENCE):
            raise TimeoutError(f"the worker did not answer within {PATIENCE} seconds")
        return self.pipe.recv()

    def __getattr__(self, call):
        return lambda: self.pipe.send(call) or self.receive()


@contextmanager
def worker_process(url, announces=False):
    """With `announces`, `receive()` gives the time at which the next action starts."""
    spawner = multiprocessing.get_context("spawn")
    ours, theirs = spawner.Pipe()
    process = spawner.Process(target=_serve, args=(theirs, url, announces), daemon=True)
    process.start()
    theirs.close()
    try:
        yield _Remote(ours)
        ours.send(None)
        process.join(60)
    finally:
        process.kill()
        process.join()


def sender(url, **options):
    """An engine that knows the charts, and does no work."""
    return perdure.Engine(url, machines(lambda: None), **options)
