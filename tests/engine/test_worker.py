import multiprocessing
import threading

import pytest

import perdure
from tests.engine.charts import Gate, counter, expr, job
from tests.waiting import until, working


def test_a_lease_is_renewed_while_its_work_runs(engines):
    gate = Gate()
    ticker = perdure.load(
        {"id": "tick", "initial": "a", "states": {"a": {"after": {"2s": "b"}}, "b": {"type": "final"}}}
    )
    with working(engines(job(gate), lease="900ms")) as engine:
        engine.start("job", "j")
        until(lambda: gate.calls)
        with working(engines(job(gate), ticker, lease="900ms")) as rival:
            rival.start("tick", "t")
            rival.result("t", 30)
            gate.opened.set()
            assert (engine.result("j", 30), len(gate.calls)) == (1, 1)


def test_work_whose_lease_was_lost_is_repeated_and_only_the_new_holder_finishes_it(engines, clock):
    slow, ahead = Gate(), type(clock)(clock.now() + 60_000)
    with working(engines(job(slow, retry=False), clock=clock)) as first:
        first.start("job", "j")
        until(lambda: slow.calls)
        second = Gate()
        with working(engines(job(second, retry=False), clock=ahead)):
            until(lambda: second.calls)
            slow.opened.set()
            first.stop()
            assert first.get("j").state == "working"
            second.opened.set()
            assert first.result("j", 30) == 2
    assert slow.calls[0].idempotency_key == second.calls[0].idempotency_key


def test_stop_lets_running_work_finish_and_starts_no_more(engines):
    gate, ran = Gate(), []
    engine = engines(counter(["gate", "next"], gate=gate, next=lambda effect: ran.append(effect.attempt)))
    engine.send("c", "ADD", start="counter")
    with working(engine):
        until(lambda: gate.calls)
        stopper = threading.Thread(target=engine.stop)
        stopper.start()
        until(lambda: engine._runtime.worker.slots.is_stopping)
        gate.opened.set()
        stopper.join()
    assert (ran, [(each.name, each.status) for each in engine.get("c").effects]) == ([], [("next", "waiting")])
    engine.work(until_idle=True)
    assert (ran, len(gate.calls)) == ([1], 1)


def test_work_that_outlasts_the_grace_is_told_and_then_run_again(engines):
    gate = Gate()
    engine = engines(job(gate), lease="200ms")
    engine.start("job", "j")
    with working(engine, grace="20ms"):
        until(lambda: gate.calls)
    assert gate.calls[0].cancelled
    gate.opened.set()
    engine.work(until_idle=True)
    assert engine.result("j", 0) == 2


def test_an_action_may_stop_its_own_worker(engines):
    engine = engines(counter(["stop"], stop=lambda: engine.stop()))
    engine.send("c", "ADD", start="counter")
    engine.work()
    assert engine.get("c").effects == []


def test_an_engine_works_only_once_at_a_time(engines):
    gate = Gate()
    with working(engines(job(gate)), grace=0) as engine:
        engine.start("job", "j")
        until(lambda: gate.calls)
        with pytest.raises(perdure.UsageError, match="working already"):
            engine.work()
    gate.opened.set()


@pytest.mark.parametrize("slots", [1, 4])
def test_instances_that_never_rest_do_not_starve_the_others(engines, slots):
    spin = {"invoke": {"src": "work", "onDone": {"target": "spin", "reenter": True}}}
    tick = {"after": {"0": {"target": "tick", "reenter": True, "context": {"n": expr("context.n + 1")}}}}
    chart = {"id": "busy", "type": "parallel", "context": {"n": 0}, "states": {"spin": spin, "tick": tick}}
    busy = perdure.load(chart, actors={"work": lambda: None})
    with working(engines(busy, job(lambda: "ok"), max_concurrent_jobs=slots)) as engine:
        for number in range(slots):
            engine.start("busy", number)
        until(lambda: engine.get(0).context["n"] > 300)
        engines(job(lambda: "ok")).start("job", "j")
        assert engine.result("j", 30) == "ok"


def test_making_an_engine_does_no_io_and_starts_no_thread(tmp_path):
    before = set(threading.enumerate())
    perdure.Engine(f"sqlite:///{tmp_path}/x.db", [counter()]).close()
    assert not list(tmp_path.iterdir()) and set(threading.enumerate()) <= before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_engine_connects_afresh_after_a_fork(engines):
    engine = engines(counter())
    engine.start("counter", "c")
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=lambda: [engine.send("c", "ADD") for _ in range(50)]) for _ in range(3)]
    for child in children:
        child.start()
    engine.send("c", "ADD")
    engine.close()
    for child in children:
        child.join()
    assert ([child.exitcode for child in children], engine.get("c").context["n"]) == ([0] * 3, 151)


def test_a_misspelt_limit_is_pointed_out(engines, caplog):
    engines(job(lambda: None), limits={"wokr": 1, "another_workers": 1}).work(until_idle=True)
    assert caplog.messages == ["The limit on 'wokr' holds for no action or actor of this worker; did you mean 'work'?"]


def test_while_work_waits_new_events_get_only_half_the_slots(engines, monkeypatch):
    first, later = Gate(), Gate()
    engine = engines(job(first), job(later, "later"), max_concurrent_jobs=4)
    for number in range(5):
        engine.start("job", number)
    with working(engine):
        until(lambda: len(first.calls) == 4 and engine._runtime.worker.slots.has_backlog)
        # With the poller held up, only the reserve keeps slots for the instance that waits.
        polls, is_held, worker = Gate(), threading.Event(), engine._runtime.worker
        monkeypatch.setattr(worker.poller, "make_round", lambda: is_held.set() or polls.wait())
        until(is_held.is_set)
        first.opened.set()
        until(lambda: len(engine.list(status="done")) == 4)
        for number in range(4):
            engine.start("later", f"later {number}")
        claimed = len(worker.slots.jobs)
        monkeypatch.undo()
        polls.opened.set(), later.opened.set()
        until(lambda: len(engine.list(status="done")) == 9)
    assert claimed == 2
