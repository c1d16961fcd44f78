"""Flow control: what choosing a job costs, what held work costs, and how closely a rate is kept."""

import multiprocessing
import statistics
import threading
import time

import perdure
from benchmarks.measure import PATIENCE, check, timed, wait_for
from benchmarks.scale import send_all
from perdure.engine.scheduling import choosing

PAYOUT = {
    "id": "payout",
    "tenant": "context.tenant",
    "initial": "new",
    "states": {"new": {"on": {"PAY": "paid"}}, "paid": {"type": "final", "entry": "pay"}},
}


def _engine(url, pay=lambda: None, **options):
    return perdure.Engine(url, [perdure.load(PAYOUT, actions={"pay": pay})], **options)


def populate(url, tenants, jobs, prefix="p", **options):
    messages = (
        perdure.Message(f"{prefix}-{n}", "PAY", start="payout", input={"tenant": n % tenants}) for n in range(jobs)
    )
    with _engine(url, **options) as engine:
        send_all(engine, messages)
    return {}


def choice(url, tenants, jobs, earlier=0):
    """Microseconds for each of some jobs of a backlog: to choose it, and in all. It adds as many as it runs.

    The worker runs the `earlier` jobs before those, since a new connection also pays for the memory that it first uses.
    """
    populate(url, tenants, earlier + jobs, prefix=time.time_ns())
    choose, polls, calls = choosing.choose_rows, [], []

    def measured(session, poll, capacity, *arguments):
        capacity.count_slots()  # It lets the last jobs run first, which is no part of choosing.
        start, rows = time.perf_counter(), choose(session, poll, capacity, *arguments)
        polls.append((time.perf_counter() - start, len(rows)))
        return rows

    def pay():
        calls.append(time.perf_counter())
        if len(calls) == earlier + jobs:
            engine.stop()

    choosing.choose_rows = measured
    try:
        with _engine(url, pay) as engine:
            engine.work()
    finally:
        choosing.choose_rows = choose
    check(len(calls) >= earlier + jobs, True, "jobs run")
    each = [seconds / count for seconds, count in polls for _ in range(count)][earlier : earlier + jobs]
    in_vain = sum(seconds for seconds, count in polls if not count) / len(calls)
    whole = (calls[earlier + jobs - 1] - calls[earlier]) / jobs
    return {"choice": (statistics.fmean(each) + in_vain) * 1e6, "job": whole * 1e6}


def held(url, seconds, rate, keys=None):
    """The share of a core that a worker uses while a rate holds its backlog. With `keys`, it makes that backlog."""
    calls, limits = [], {"pay": perdure.Limit(rate=rate, per="context.tenant" if keys else None)}
    if keys:
        populate(url, keys, 2 * keys, limits=limits)
    with _engine(url, lambda: calls.append(None), limits=limits) as engine:
        threading.Thread(target=engine.work, daemon=True).start()
        wait_for(lambda: len(calls) >= (keys or 1))
        time.sleep(seconds / 4)
        before, idled = time.process_time(), timed(time.sleep, seconds)
        return {"core": (time.process_time() - before) / idled * 100}


def _pay_out(url, rate, calls):
    def pay():
        calls.send_bytes(str(time.monotonic()).encode())  # One short write is whole, even if the worker is killed.
        time.sleep(0.05)

    _engine(url, pay, lease="2s", limits={"pay": perdure.Limit(rate=f"{rate}/s")}).work()


def payouts(url, count, rate):
    """The rate of two worker processes, of which one is killed a third of the way, and their busiest second."""
    populate(url, 1, count)
    spawner, times = multiprocessing.get_context("spawn"), []
    received, calls = spawner.Pipe(duplex=False)
    workers = [spawner.Process(target=_pay_out, args=(url, rate, calls), daemon=True) for _ in range(2)]
    try:
        for worker in workers:
            worker.start()
        while len(times) < count and received.poll(PATIENCE):
            times.append(float(received.recv_bytes()))
            if len(times) == count // 3:
                workers[0].kill()
        with _engine(url) as engine:
            check({engine.result(f"p-{n}", PATIENCE) for n in range(count)}, {None}, "results")
        while received.poll():
            times.append(float(received.recv_bytes()))
    finally:
        for worker in workers:
            worker.kill(), worker.join()
    busiest = max(sum(first <= each < first + 1 for each in times) for first in times)
    return {"rate": (len(times) - 1) / (max(times) - min(times)), "busiest": busiest}
