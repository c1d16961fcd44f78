import asyncio
import inspect
import threading
from collections.abc import AsyncIterator

import pytest

import perdure
from tests.engine.charts import counter, job


def test_it_has_every_call_of_the_plain_engine():
    names = [name for name in dir(perdure.Engine) if not name.startswith("_")]
    assert [name for name in names if not inspect.iscoroutinefunction(getattr(perdure.AsyncEngine, name))] == ["stream"]
    assert isinstance(perdure.AsyncEngine("sqlite://").stream("a"), AsyncIterator)


def test_async_functions_run_on_the_callers_loop_and_plain_ones_in_threads(url):
    places = {}

    async def work():
        places["loop"] = asyncio.get_running_loop()

    async def main():
        machines = [job(work), counter(["note"], note=lambda: places.update(thread=threading.get_ident()))]
        async with perdure.AsyncEngine(url, machines) as engine:
            await engine.start("job", "j")
            await engine.send("c", "ADD", start="counter")
            await engine.work(until_idle=True)
            assert [each.state for each in await engine.history("j")] == ["working", "done"]
        assert places["loop"] is asyncio.get_running_loop() and places["thread"] != threading.get_ident()

    asyncio.run(main())


def test_concurrent_callers_each_get_their_own_receipt_or_error(url):
    async def main():
        async with perdure.AsyncEngine(url, [counter()]) as engine:
            worker = asyncio.create_task(engine.work())
            await engine.start("counter", "c")
            sends = [engine.send("c" if n % 50 else "gone", {"type": "ADD", "tag": n}) for n in range(200)]
            found = await asyncio.gather(*sends, return_exceptions=True)
            assert all(isinstance(each, perdure.InstanceNotFoundError) for each in found[::50])
            assert [each.snapshot.context["tags"][-1] for n, each in enumerate(found) if n % 50] == (
                await engine.get("c")
            ).context["tags"]
            await engine.enqueue("c", "CLOSE")
            assert await engine.result("c", 30) == 196
            await engine.stop()
            await worker

    asyncio.run(main())


def test_cancelling_work_cancels_its_functions_and_fails_none(url):
    async def main():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def work():
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        async with perdure.AsyncEngine(url, [job(work, retry=False)]) as engine:
            await engine.start("job", "j")
            worker = asyncio.create_task(engine.work())
            await started.wait()
            worker.cancel()
            with pytest.raises(asyncio.CancelledError):
                await worker
            await cancelled.wait()
            assert (await engine.get("j")).state == "working"

    asyncio.run(main())


def test_stop_ends_work_that_has_only_just_been_scheduled(url):
    async def main():
        engine = perdure.AsyncEngine(url, [counter()])
        worker = asyncio.create_task(engine.work())
        await engine.close()
        assert await asyncio.wait_for(worker, 30) is None

    asyncio.run(main())
