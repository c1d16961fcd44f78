"""A busy sender, a slow guard or a locked instance keeps nothing else waiting."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

import perdure
from perdure import Message
from tests.engine.charts import Gate, counter, job
from tests.waiting import until, working

TIMER = perdure.load({"id": "timer", "initial": "a", "states": {"a": {"after": {"50ms": "b"}}, "b": {"type": "final"}}})
QUICK = job(lambda: "ok", "quick")
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


def messenger(to):
    send = {"type": "@perdure.send", "event": {"type": "ADD"}, "to": {"instance": to}}
    return perdure.load({"id": "messenger", "initial": "sent", "states": {"sent": {"type": "final", "entry": send}}})


def tally(guard=lambda: True):
    """Counts ADD events in a context that does not grow."""
    add = {"guard": "allowed", "context": {"n": {"@expr": "context.n + 1"}}}
    return perdure.load({"id": "tally", "context": {"n": 0}, "on": {"ADD": add}}, guards={"allowed": guard})


@contextmanager
def repeating(call):
    """Make a call again and again on another thread. Yields the list of its results."""
    results, is_over = [], threading.Event()

    def repeat():
        while not is_over.is_set():
            results.append(call())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            until(lambda: results or future.done())
            yield results
        finally:
            is_over.set()
        future.result()


def outlast_a_lease(engine, id, lease):
    """Wait until the instance's lease has been renewed to beyond twice its length."""
    first = engine.get(id).due_at
    until(lambda: engine.get(id).due_at > first + lease)


def assert_others_go_on(engine):
    engine.start("timer", "timer"), engine.start("quick", "quick")
    engine.start("counter", "later"), engine.send_later("later", "CLOSE", after=10)
    assert [engine.result(id, 15) for id in ("timer", "quick", "later")] == [None, "ok", 0]


@pytest.mark.parametrize("batch", [1, 200])
def test_a_thread_that_sends_in_a_loop_holds_up_no_timer_time_limit_or_renewal(engines, batch):
    slow, hung = Gate(), Gate()
    machines = [tally(), TIMER, job(slow), job(hung, "limited", timeout="50ms", retry=False)]
    engine = engines(*machines, lease="1500ms")
    engine.start("tally", "busy")
    with working(engine), repeating(lambda: engine.send_many([("busy", "ADD")] * batch) and time.time()) as sends:
        engine.start("job", "slow"), engine.start("limited", "hung")
        due = engine.start("timer", "timer").timers[0].due
        assert (engine.result("timer", 15), engine.result("hung", 15)["type"]) == (None, "TimeoutError")
        outlast_a_lease(engine, "slow", 500)
        slow.opened.set(), hung.opened.set()
        assert engine.result("slow", 15) == 1
    # Commits are counted, since a loaded machine slows the sender as much as the timer.
    assert sum(due < each * 1000 < engine.get("timer").entered_at for each in sends) < 1000


def test_a_backlog_drains_while_another_engine_sends_to_it(engines):
    def check():
        # Each time the worker decides, the sender gets the chance to come first, unless the worker has the lock.
        count, deadline = len(sends), time.monotonic() + 0.005
        while len(sends) < count + 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        return True

    sender = engines(tally(check))
    sender.start("tally", "hot")
    sender.send_many([("hot", "ADD")] * 40, queued=True)
    with repeating(lambda: time.sleep(0.01) or sender.enqueue("hot", "ADD")) as sends, working(engines(tally(check))):
        until(lambda: sender.get("hot").context["n"] >= 40, 20)


class Guarded:
    """The chart `guarded`, whose one guard is reached in one of several ways."""

    WAYS = ("send", "async send", "queued event", "timer", "result", "message", "schedule")

    def __init__(self, url, engines, guard, **options):
        end = {"guard": "check", "target": "#end"}
        states = {
            "idle": {"on": {"ADD": end, "timer": "timed", "result": "busy"}},
            "timed": {"after": {"20ms": end}},
            "busy": {"invoke": {"src": "work", "onDone": end}},
            "end": {"id": "end", "type": "final", "output": "passed"},
        }
        chart = {"id": "guarded", "initial": "idle", "states": states}
        machine = perdure.load(chart, guards={"check": guard}, actors={"work": lambda: time.sleep(0.02)})
        self.slow = Gate()
        machines = [machine, TIMER, QUICK, counter(), messenger("g"), job(self.slow)]
        self.asynchronous = perdure.AsyncEngine(url, machines, **options)
        self.engine, self.other = self.asynchronous._engine, engines(*machines)
        self.engine.start("guarded", "g")

    def reach(self, way):
        if way == "send":
            self.engine.send("g", "ADD")
        elif way == "async send":
            asyncio.run(self.asynchronous.send("g", "ADD"))
        elif way == "queued event":
            self.other.enqueue("g", "ADD")
        elif way == "message":
            self.other.start("messenger")
        elif way == "schedule":
            self.other.send_later("g", "ADD", after=0)
        else:
            self.other.send("g", way)


@pytest.fixture
def guarded(url, engines):
    with ExitStack() as stack:

        def make(guard, **options):
            made = Guarded(url, engines, guard, poll_interval="50ms", **options)
            stack.enter_context(made.engine)
            return made

        yield make


@contextmanager
def hanging(guarded, way, **options):
    """Yields once a working engine is in the guard, and checks afterwards that the transition is still taken."""
    gate, entered = Gate(), threading.Event()
    it = guarded(lambda: entered.set() or gate.wait() or True, **options)
    with working(it.engine), ThreadPoolExecutor(1) as pool:
        try:
            it.other.start("job", "slow")
            until(lambda: it.slow.calls)
            reached = pool.submit(it.reach, way)
            until(entered.is_set)
            yield it
        finally:
            gate.opened.set(), it.slow.opened.set()
        reached.result()
    it.other.work(until_idle=True)
    assert it.other.result("g", 0) == "passed"


@pytest.mark.parametrize("way", Guarded.WAYS)
def test_a_hung_guard_stops_no_other_instance_no_renewal_and_not_the_workers_end(guarded, way):
    with hanging(guarded, way, lease="1s") as it:
        assert_others_go_on(it.engine)
        outlast_a_lease(it.engine, "slow", 0)
        it.slow.opened.set()
        assert it.engine.result("slow", 15) == 1
        if way in ("send", "timer", "schedule"):
            it.engine.stop("50ms")
            assert it.engine._runtime.worker.has_ended.is_set()


def test_a_send_to_the_instance_of_a_hung_guard_fails_after_store_timeout(guarded):
    with hanging(guarded, "timer", store_timeout="300ms") as it:
        for send in (lambda: it.engine.send("g", "PING"), lambda: asyncio.run(it.asynchronous.send("g", "PING"))):
            with pytest.raises(perdure.StoreError, match="slow guard.*nothing was written"):
                send()
    assert "PING" not in [each.event["type"] for each in it.other.history("g")]


def test_a_delayed_event_for_the_instance_of_a_hung_guard_delays_no_other(guarded):
    with hanging(guarded, "timer", lease="1s") as it:
        it.engine.send_later("g", "PING", after=0)
        assert_others_go_on(it.engine)
    assert [each.event["type"] for each in it.other.history("g")].count("PING") == 1


@on_postgres
def test_guards_that_outlast_the_servers_patience_with_a_transaction_still_pass(engines):
    """The server ends a transaction that is silent for 2 seconds, and a poll's is while its guards run."""
    states = {"a": {"after": {"1ms": {"guard": "slow", "target": "b"}}}, "b": {"type": "final", "output": "passed"}}
    calls = []
    slow = perdure.load(
        {"id": "slow", "initial": "a", "states": states},
        guards={"slow": lambda: calls.append(1) or time.sleep(2.3) or True},
    )
    engine = engines(slow, TIMER, QUICK, counter())
    with working(engine):
        # The first poll of a definition only leases its transitions, and the later ones take them.
        until(lambda: engine._runtime.worker).poller.polled.add(slow.hash)
        engines(slow).start("slow", "slow")
        until(lambda: calls)
        assert_others_go_on(engine)
        assert engine.result("slow", 30) == "passed"
    assert len(calls) <= 3


@contextmanager
def locking(url, engine, id, event="ADD"):
    with psycopg.connect(url) as connection:
        engine.send(id, event, connection=connection)
        yield


@on_postgres
def test_a_locked_instance_delays_no_other_instance_and_no_schedule(url, engines):
    engine = engines(counter(), TIMER, QUICK)
    engine.start("counter", "locked"), engine.enqueue("locked", "ADD")
    for _ in range(120):
        engine.send_later("locked", "ADD", after=0)
    with ExitStack() as stack:
        with locking(url, engine, "locked"):
            stack.enter_context(working(engine))
            assert_others_go_on(engine)
            assert (len(engine.schedules(limit=200)) >= 120, engine.get("locked").context["n"]) == (True, 0)
        until(lambda: not engine.schedules() and not engine.get("locked").waiting_events)
    assert engine.get("locked").context["n"] == 122


@on_postgres
@pytest.mark.parametrize("is_running", [False, True])
def test_a_locked_instance_does_not_keep_a_named_limit(url, engines, is_running):
    gate = Gate()
    engine = engines(job(gate), limits={"work": 1})
    engine.start("job", "locked")
    with ExitStack() as stack:
        if is_running:
            stack.enter_context(working(engine))
            until(lambda: gate.calls)
        with locking(url, engine, "locked", "PING"):
            if not is_running:
                stack.enter_context(working(engine))
            gate.opened.set()
            for id in "abc":
                engine.start("job", id)
            assert [engine.result(id, 15) for id in "abc"] == [1] * 3
        assert engine.result("locked", 15) == 1


@on_postgres
def test_a_purge_passes_over_a_locked_instance(url, engines):
    engine = engines(counter(), store_timeout="5s")
    engine.send_many(Message(id, "CLOSE", start="counter") for id in ("a", "locked", "z"))
    with locking(url, engine, "locked"):
        assert (engine.purge(0), [each.id for each in engine.list()]) == (2, ["locked"])
    assert engine.purge(0) == 1


@on_postgres
def test_a_locked_instance_fails_only_its_own_events_in_send_many(url, engines):
    engine = engines(tally(), store_timeout="500ms")
    engine.start("tally", "locked"), engine.start("tally", "free")
    with locking(url, engine, "locked"):
        receipts = engine.send_many([("locked", "ADD"), *[("free", "ADD")] * 999] * 3)
    assert [number for number, each in enumerate(receipts) if each.outcome != "applied"] == [0, 1000, 2000]
    assert "locked" in str(receipts[2000].error)
    assert [engine.get(id).context["n"] for id in ("locked", "free")] == [1, 2997]


@on_postgres
def test_messages_for_a_locked_instance_do_not_use_up_the_slots(url, engines):
    engine = engines(counter(), messenger("locked"), TIMER, QUICK, max_concurrent_jobs=2)
    engine.start("counter", "locked")
    with working(engine):
        with locking(url, engine, "locked"):
            for _ in range(10):
                engine.start("messenger")
            assert_others_go_on(engine)
        until(lambda: engine.get("locked").context["n"] == 11)
    assert engine.list(incident=True) == []


def test_messages_for_the_instance_of_a_hung_guard_do_not_use_up_the_slots(guarded):
    with hanging(guarded, "timer", max_concurrent_jobs=3) as it:
        for _ in range(6):
            it.engine.start("messenger")
        assert_others_go_on(it.engine)
    assert it.other.list(incident=True) == []


def test_a_busy_sender_is_not_caught_in_the_guard_of_another_instance(engines):
    gate, sent = Gate(), []
    invoke = {"src": "work", "onDone": {"guard": "hang", "target": "b"}}
    chart = {"id": "m", "initial": "a", "states": {"a": {"invoke": invoke}, "b": {}}}
    machine = perdure.load(
        chart, guards={"hang": lambda: gate(perdure.EffectInfo("", ""))}, actors={"work": lambda: None}
    )
    with working(engines(machine, tally())) as engine:
        engine.start("tally", "t")
        with repeating(lambda: sent.append(engine.send("t", "ADD"))):
            engine.start("m")
            until(lambda: gate.calls)
            before = len(sent)
            until(lambda: len(sent) > before + 20, 10)
            gate.opened.set()


def test_instances_that_have_been_slow_do_not_all_go_before_another(engines):
    calls = []
    slow = tally(lambda: calls.append("slow") or not time.sleep(0.15))
    engine = engines(slow, counter(guard=lambda: calls.append("quick") or True))
    messages = [Message(number, "ADD", start="tally") for number in range(6)]
    engine.send_many(messages)
    calls.clear()
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(engine.send_many, messages)
        until(lambda: calls)
        seen = len(calls)
        engine.send("c", "ADD", start="counter")
        assert {each.outcome for each in again.result()} == {"applied"}
    # One commit of the slow ones may be under way, and it has time for two.
    assert calls.index("quick") <= seen + 3
