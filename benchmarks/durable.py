"""perdure on a database. The clock stops when the last action has run and been recorded."""

import asyncio
import random
import time
from contextlib import ExitStack

import perdure
from benchmarks.measure import EVENTS, check, family_cpu, order_ids, wait_for
from benchmarks.workers import Worker, keys, machines, sender, worker_process


def everything(engine, **filters):
    page = engine.list(limit=1000, **filters)
    while page:
        yield from page
        page = engine.list(limit=1000, after=page[-1].cursor, **filters)


def check_finished(url, chart, instances, events, has_features=False):
    """Nothing works by now, so an effect that was not recorded in time shows as unfinished."""
    with sender(url, **keys(has_features)) as engine:
        ends = [(each.status, each.context["n"], each.unfinished_effects) for each in everything(engine, chart=chart)]
    check((len(ends), set(ends)), (instances, {("done", events, 0)}), "instances, and their status, events and effects")


async def _start(url, ids, has_features):
    async with perdure.AsyncEngine(url, machines(lambda: None, has_features), **keys(has_features)) as engine:
        await asyncio.gather(*(engine.start("order", id) for id in ids))


def start_orders(url, count, has_features=False):
    ids = order_ids(count)
    asyncio.run(_start(url, ids, has_features))
    return ids


def warm_up(engine):
    """One effect from end to end, so that neither connecting nor the worker's start is timed."""
    engine.send("warm-up", "WAIT", start="reminder")
    engine.send("warm-up", "TICK")


def orders(url, instances, batch=None, processes=0, server=None, has_features=False):
    """One sender calls `send`, or `send_many` with `batch` events. With no `processes` it is the worker too.

    Then it can have the features, which are an index, a tenant and encryption.
    """
    ids = start_orders(url, instances, has_features)
    messages = [(id, event) for event in EVENTS for id in ids]
    with ExitStack() as stack:
        workers = [stack.enter_context(worker_process(url)) for _ in range(processes)]
        workers = workers or [Worker(url, has_features=has_features)]
        engine = stack.enter_context(sender(url) if processes else workers[0].engine)

        def ran():
            return sum(worker.count() for worker in workers)

        def cpu():
            spent = {"sender": time.process_time(), "workers": sum(worker.cpu() for worker in workers)}
            return {**spent, "server": server and family_cpu(server)}

        for worker in workers:
            worker.start()
        warm_up(engine)
        wait_for(ran)
        before, start = cpu(), time.perf_counter()
        if batch:
            for index in range(0, len(messages), batch):
                engine.send_many(messages[index : index + batch])
        else:
            for id, event in messages:
                engine.send(id, event)
        wait_for(lambda: ran() > len(messages))
        for worker in workers:
            worker.stop()
        seconds, after = time.perf_counter() - start, cpu()
        check(ran() - 1, len(messages), "actions run")
    check_finished(url, "order", instances, len(EVENTS), has_features)
    cores = {name: (after[name] - spent) / seconds for name, spent in before.items() if spent is not None}
    each = {f"{name}_each": share * seconds / len(messages) * 1e6 for name, share in cores.items()}
    return {"rate": len(messages) / seconds, **cores, **each, "cores": sum(cores.values())}


def callers(url, instances, concurrency):
    """Coroutines that each await one `send` at a time, on the loop that also works."""
    ids, starts = start_orders(url, instances), []
    events = instances * len(EVENTS)

    async def hit():
        starts.append(time.perf_counter())

    async def call(engine, own):
        for event in EVENTS:
            for id in own:
                await engine.send(id, event)

    async def main():
        async with perdure.AsyncEngine(url, machines(hit)) as engine:
            working = asyncio.create_task(engine.work())
            await engine.send("warm-up", "WAIT", start="reminder")
            await engine.send("warm-up", "TICK")
            await asyncio.to_thread(wait_for, lambda: starts)
            start = time.perf_counter()
            await asyncio.gather(*(call(engine, ids[index::concurrency]) for index in range(concurrency)))
            await asyncio.to_thread(wait_for, lambda: len(starts) > events)
            await engine.stop()
            await working
            return time.perf_counter() - start

    seconds = asyncio.run(main())
    check(len(starts) - 1, events, "actions run")
    check_finished(url, "order", instances, len(EVENTS))
    return {"rate": events / seconds}


def latency(url, instances):
    """Milliseconds from calling `send` to the action starting in another process, with one event in flight."""
    ids, samples, dice = start_orders(url, instances), [], random.Random(0)
    with worker_process(url, announces=True) as worker, sender(url) as engine:
        worker.start()
        warm_up(engine)
        worker.receive()
        for event in EVENTS:
            for id in ids:
                time.sleep(dice.uniform(0.005, 0.015))
                sent = time.perf_counter()  # all processes of a machine share this clock
                engine.send(id, event)
                samples.append((worker.receive() - sent) * 1e3)
        check(worker.stop(), None, "an action after the last")
    check_finished(url, "order", instances, len(EVENTS))
    return {"samples": samples}
