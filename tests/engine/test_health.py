"""A worker that cannot work lets go of its work, says so, and takes work again once it can."""

import asyncio
import logging
import threading
from contextlib import contextmanager

import pytest

import perdure
from perdure.engine.worker import health
from perdure.web import create_app
from tests.engine.charts import Gate, counter, job
from tests.waiting import until, working
from tests.web.serving import problem, serving


@pytest.fixture(autouse=True)
def impatience(monkeypatch):
    monkeypatch.setattr(health, "_LEAST_PATIENCE", 0.3)
    monkeypatch.setattr(health, "_MOST_PATIENCE", 0.3)


@pytest.fixture
def refusing_threads(monkeypatch):
    """While the event is set, the engine's threads fail to start as they do when the system has no more."""
    is_refusing, start = threading.Event(), threading.Thread.start

    def refuse(thread):
        if is_refusing.is_set() and thread.name.startswith("perdure-"):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    return is_refusing


@contextmanager
def readiness(engine):
    """Yields what tells whether /readyz finds the worker fit."""
    with serving(create_app(engine)) as client:

        def is_ready():
            response = client.get("/readyz")
            assert response.status_code in (200, 503)
            return response.json()["checks"].get("worker", True)

        yield is_ready


def says(caplog, words):
    return any(words in message for message in caplog.messages)


def statuses(engine, id):
    return [(each.status, each.attempts) for each in engine.get(id).effects]


def test_a_blocked_loop_keeps_only_the_function_that_blocks_it_and_the_worker_recovers(engines, caplog):
    gate, started = Gate(), []

    async def work(input, effect):
        started.append(input)
        if input == "blocks":
            gate.wait()
        while input == "waits" and not gate.opened.is_set():
            await asyncio.sleep(0.01)
        return effect.attempt

    engine = engines(job(work), lease="1s")
    with working(engine), readiness(engine) as is_ready:
        try:
            for id in ("waits", "blocks"):
                engine.start("job", id, id)
                until(lambda: id in started)  # noqa: B023
            engine.start("job", "unstarted")
            until(lambda: not is_ready() and says(caplog, "event loop is blocked"))
            until(lambda: statuses(engine, "unstarted") == [("waiting", 0)])
            # A plain function stands for another process, whose loop is free.
            with working(engines(job(lambda effect: effect.attempt), lease="1s")) as rival:
                assert [rival.result(id, 15) for id in ("unstarted", "waits")] == [1, 2]
        finally:
            gate.opened.set()
        assert engine.result("blocks", 15) == 1
        until(lambda: is_ready() and says(caplog, "can work again"))
        engine.start("job", "later", "later")
        assert engine.result("later", 15) == 1
    assert started == ["waits", "blocks", "later"]


def test_a_worker_whose_loop_was_closed_under_it_lets_go_of_its_work(url, engines, caplog):
    started = []

    async def work(effect):
        started.append(effect.instance_id)
        await asyncio.Event().wait()

    async def begin():
        await engine.start("job", "started")
        while not started:
            await asyncio.sleep(0.01)

    engine, loop = perdure.AsyncEngine(url, [job(work)], lease="1s"), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *details: None)
    task = loop.create_task(engine.work())
    loop.run_until_complete(begin())
    loop.close()
    with engine._engine, readiness(engine) as is_ready:
        engine._engine.start("job", "unstarted")
        until(lambda: not is_ready() and says(caplog, "blocked or closed"))
        with working(engines(job(lambda effect: effect.attempt))) as rival:
            assert [rival.result(id, 15) for id in ("unstarted", "started")] == [1, 2]
        engine._engine.stop(0)
    assert (started, task.done()) == (["started"], False)
    for each in asyncio.all_tasks(loop):
        each.get_coro().close()  # or that happens in a collection, in the middle of another test


@pytest.mark.parametrize("has_committer", [False, True])
def test_a_process_that_cannot_start_threads_gives_work_back_and_recovers(
    engines, caplog, refusing_threads, has_committer
):
    gate = Gate()
    engine = engines(job(gate), job(lambda effect: effect.attempt, "quick"), poll_interval="50ms")
    with working(engine):
        worker = until(lambda: engine._runtime.worker)
        until(lambda: worker.poller.quiet_rounds)
        if has_committer:
            engine.start("job", "running")
            until(lambda: engine._runtime.committer.background)
        refusing_threads.set()
        engine.start("quick", "unstarted")
        until(lambda: says(caplog, "cannot start a thread") and worker.health.problem, 15)
        until(lambda: statuses(engine, "unstarted") == [("waiting", 0)], 15)
        refusing_threads.clear(), gate.opened.set()
        assert engine.result("unstarted", 15) == 1
        until(lambda: says(caplog, "can work again"))
    assert len(gate.calls) == has_committer


def test_without_threads_work_and_async_reads_fail_instead_of_hanging(url, refusing_threads):
    async def main():
        async with perdure.AsyncEngine(url, [counter()]) as engine:
            refusing_threads.set()
            for call in (engine.list, engine.work):
                with pytest.raises(perdure.PerdureError, match="cannot start a thread"):
                    await asyncio.wait_for(call(), 15)
            with pytest.raises(perdure.UsageError, match="cannot start a thread"):
                engine._engine.work()
            refusing_threads.clear()
            await engine.work(until_idle=True)
            assert await engine.list() == []

    asyncio.run(main())


@pytest.mark.parametrize("is_async", [False, True])
def test_slots_that_all_wait_for_results_are_reported(url, engines, caplog, is_async):
    def wait(input):
        return engine.result(input, 30)

    async def await_it(input):
        async with perdure.AsyncEngine(url) as client:
            return await client.result(input, 30)

    engine = engines(job(await_it if is_async else wait), job(lambda: "ok", "inner"), max_concurrent_jobs=2)
    other = engines(job(lambda: "ok", "inner"))
    other.start("inner", "inner"), other.pause("inner")
    with working(engine), readiness(engine) as is_ready:
        for id in "ab":
            engine.start("job", id, "inner")
        until(lambda: [statuses(engine, id) for id in "ab"] == [[("running", 1)]] * 2)
        assert is_ready()
        engine.resume("inner")
        until(lambda: not is_ready() and says(caplog, "all 2 of its slots wait for the results"))
        other.work(until_idle=True)
        assert [engine.result(id, 15) for id in "ab"] == ["ok"] * 2
        until(is_ready)


def test_slots_that_are_only_slow_get_a_warning_and_leave_the_worker_ready(engines, caplog):
    gate = Gate()
    engine = engines(job(gate), max_concurrent_jobs=1, lease="2s")
    engine.start("job", "a"), engine.start("job", "b")
    with working(engine), readiness(engine) as is_ready:
        until(lambda: says(caplog, "If 'work' wait for queued work"))
        assert is_ready()
        gate.opened.set()


def test_a_log_handler_that_blocks_on_the_report_stops_no_time_limit(engines):
    gate, is_logging = Gate(), threading.Event()

    def hold(record):
        if "slots" in record.getMessage():
            is_logging.set()
            gate.wait()
        return True

    engine = engines(job(gate, timeout="1500ms", retry=False), max_concurrent_jobs=1, lease="1s")
    engine.start("job", "a"), engine.start("job", "b")
    logging.getLogger("perdure").addFilter(hold)
    with working(engine):
        try:
            until(is_logging.is_set)
            assert engine.result(gate.calls[0].instance_id, 15)["type"] == "TimeoutError"
        finally:
            logging.getLogger("perdure").removeFilter(hold)
            gate.opened.set()


def test_a_process_without_threads_is_not_ready(engines, refusing_threads):
    with serving(create_app(engines())) as client:
        refusing_threads.set()
        assert problem(client.get("/readyz"), 503) == "not ready: database"
        refusing_threads.clear()
        assert client.get("/readyz").status_code == 200


def test_without_threads_an_async_send_fails_instead_of_hanging(url, refusing_threads):
    async def main():
        async with perdure.AsyncEngine(url, [counter()], store_timeout="100ms") as engine:
            refusing_threads.set()
            try:
                with pytest.raises(perdure.StoreError, match="cannot start a thread.*nothing was written"):
                    await asyncio.wait_for(engine.start("counter"), 10)
            finally:
                refusing_threads.clear()
            assert await engine.list() == []

    asyncio.run(main())
