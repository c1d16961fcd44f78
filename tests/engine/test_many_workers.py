import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import perdure
from tests.engine.charts import Gate, counter, job
from tests.waiting import until, working


def test_many_may_start_at_once_on_an_empty_database(url, engines):
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: engines(counter()).start("counter", n).created, range(8)))


def test_a_newer_schema_is_refused_and_an_older_one_on_request(url, engines):
    with pytest.raises(perdure.StoreError, match="migrate=True"):
        engines(migrate=False).list()
    assert engines().list() == engines(migrate=False).list() == []
    with engines()._runtime.store.session() as session:
        session.query("INSERT INTO {p}migrations VALUES (999, 0)")
    with pytest.raises(perdure.StoreError, match="version 999.*upgrade"):
        engines().list()


def test_a_named_limit_holds_across_workers_and_holds_up_nothing_else(engines):
    running, peaks, release = set(), [], Gate()

    def work(effect):
        running.add(effect.instance_id)
        peaks.append(len(running))
        release.wait()
        running.remove(effect.instance_id)

    machines = [job(work), counter(["free"], free=lambda: None)]
    sender = engines(*machines)
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(working(engines(*machines, limits={"work": 2})))
        for number in range(30):
            sender.start("job", number)
        until(lambda: len(running) == 2)
        sender.send_many([perdure.Message("c", "ADD", start="counter"), ("c", "CLOSE")])
        assert sender.result("c", 30) == 1
        release.opened.set()
        assert [sender.result(number, 30) for number in range(30)] == [None] * 30
    assert (max(peaks), len(peaks)) == (2, 30)


def test_a_dead_workers_permit_comes_back_with_its_lease(engines):
    gate = Gate()
    engine = engines(job(gate), limits={"work": 1}, lease="200ms")
    engine.start("job", "a"), engine.start("job", "b")
    with working(engine, grace=0):
        until(lambda: gate.calls)
    gate.opened.set()
    engine.work(until_idle=True)
    assert sorted(engine.result(id, 0) for id in "ab") == [1, 2]


def test_a_function_that_hangs_does_not_starve_the_rest(engines):
    gate = Gate()
    with working(engines(job(gate, "stuck"), job(lambda: "ok"), max_concurrent_jobs=2), grace=0) as engine:
        engine.start("stuck", "s")
        for number in range(20):
            engine.start("job", number)
        assert [engine.result(number, 30) for number in range(20)] == ["ok"] * 20
    gate.opened.set()


def test_a_worker_whose_clock_is_fast_takes_no_live_lease(engines, monkeypatch):
    gate, wall, steady = Gate(), time.time, time.monotonic
    with working(engines(job(gate), lease="3s")) as engine:
        engine.start("job", "j")
        until(lambda: gate.calls)
        monkeypatch.setattr(time, "time", lambda: wall() + 3600)
        monkeypatch.setattr(time, "time_ns", lambda: int(wall() + 3600) * 10**9)
        monkeypatch.setattr(time, "monotonic", lambda: steady() + 3600)
        engines(job(gate)).work(until_idle=True)
        gate.opened.set()
        assert (engine.result("j", 30), len(gate.calls)) == (1, 1)
    assert engine.get("j").updated_at < (wall() + 60) * 1000


def test_a_worker_takes_only_the_charts_and_versions_it_has(engines):
    ran = []

    def version(number, action):
        chart = {"id": "m", "version": str(number), "entry": action}
        return engines(perdure.load(chart, actions={action: lambda effect: ran.append((number, effect.instance_id))}))

    first, second, third = version(1, "a"), version(2, "a"), version(3, "b")
    third.start("m", "3"), second.start("m", "2")
    engines(counter()).work(until_idle=True)
    first.work(until_idle=True)
    assert ran == []
    first.start("m", "1")
    third.work(until_idle=True)
    assert ran == [(3, "3")]
    second.work(until_idle=True)
    assert sorted(ran) == [(2, "1"), (2, "2"), (3, "3")]
