"""PgQueuer on asyncpg: one process enqueues empty jobs and works them. It keeps no state for a workflow."""

import asyncio
import time

from benchmarks.measure import Counter, check


async def _measure(url, jobs, batch):
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries, QueueManager

    connections = [await asyncpg.connect(url) for _ in range(2)]
    sender, worker = (Queries(AsyncpgDriver(each)) for each in connections)
    await sender.install()
    manager, ran = QueueManager(worker), Counter()

    @manager.entrypoint("hit")
    async def hit(job):
        ran.hit()

    async def run(count, size):
        goal = ran.n + count
        for _ in range(count // size):
            await sender.enqueue(["hit"] * size, [b"{}"] * size, [0] * size)
        while ran.n < goal or await sender.queue_size():
            await asyncio.sleep(0.005)

    working = asyncio.create_task(manager.run(batch_size=100))
    await run(1, 1)  # so that the worker's start is not timed
    start = time.perf_counter()
    await run(jobs, batch)
    seconds = time.perf_counter() - start
    check(ran.n, jobs + 1, "jobs run")
    manager.shutdown.set()
    await working
    for each in connections:
        await each.close()
    return {"rate": jobs / seconds}


def empty_jobs(url, jobs, batch):
    """The clock stops when the last job has run and left the queue."""
    return asyncio.run(_measure(url, jobs, batch))
