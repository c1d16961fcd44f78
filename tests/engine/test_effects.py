import asyncio
import threading
from contextlib import contextmanager

import pytest

import perdure
from tests.engine.charts import Flaky, Gate, counter, expr, job
from tests.waiting import until, working


def test_only_work_runs_effects_and_they_run_in_order_with_their_own_context(engines):
    ran = []

    async def second(context, effect, deps):
        ran.append(("second", context["n"], effect.idempotency_key, deps))

    def first(context, effect, deps):
        ran.append(("first", context["n"], effect.idempotency_key, deps))

    double = {"type": "@xstate.assign", "context": {"n": expr("context.n * 10")}}
    machine = counter(["first", double, "second"], first=first, second=second)
    engine = engines(machine, deps="deps")
    key = engine.start("counter", "c").execution_id
    engine.send_many([("c", "ADD"), ("c", "NOTHING"), ("c", "ADD")])
    assert ran == [] and [each.id for each in engine.get("c").effects] == ["1:0", "1:1", "3:0", "3:1"]
    engine.work(until_idle=True)
    expected = [("first", 1, "1:0"), ("second", 10, "1:1"), ("first", 11, "3:0"), ("second", 110, "3:1")]
    assert ran == [(name, n, f"{key}:{id}", "deps") for name, n, id in expected]
    assert engine.get("c").unfinished_effects == 0


def test_a_long_backlog_of_effects_drains_in_order(engines):
    ran = []
    engine = engines(counter(["note"], note=lambda context: ran.append(context["n"])))
    engine.start("counter", "c")
    for size in (1, 40, 1, 1, 200, 3):
        engine.send_many([("c", "ADD")] * size)
    assert engine.get("c").unfinished_effects == 246
    engine.work(until_idle=True)
    assert ran == list(range(1, 247))


def test_retries_back_off_with_jitter_under_one_key(engines, clock):
    work = Flaky(3)
    engine = engines(job(work), retry=perdure.Retry(base_delay="10s", jitter=0.5), clock=clock)
    engine.start("job", "j")
    for longest in (10_000, 20_000, 40_000):
        engine.work(until_idle=True)
        (pending,) = engine.get("j").effects
        assert (pending.status, pending.error["message"]) == ("retrying", "down")
        assert longest / 2 <= pending.due - clock.now() <= longest
        clock.advance(pending.due - clock.now() - 1)
        engine.work(until_idle=True)
        assert len(work.attempts) == pending.attempts
        clock.advance(1)
    engine.work(until_idle=True)
    assert (engine.result("j"), [each.attempt for each in work.attempts], len(work.keys)) == ("ok", [1, 2, 3, 4], 1)


@pytest.mark.parametrize(
    ("error", "invoke", "attempts", "seen"),
    [
        (KeyError("k"), {}, 3, {"type": "KeyError", "message": "'k'", "data": None}),
        (SystemExit(3), {"retry": 4}, 5, {"type": "SystemExit", "message": "3", "data": None}),
        (perdure.Failure("no", "Declined", {"a": 1}), {}, 1, {"type": "Declined", "message": "no", "data": {"a": 1}}),
        (perdure.Failure("busy", retry=True), {"retry": 1}, 2, {"type": "Failure", "message": "busy", "data": None}),
    ],
)
def test_after_its_last_retry_a_failure_goes_to_on_error(engines, error, invoke, attempts, seen):
    work = Flaky(error=error)
    engine = engines(job(work, **invoke))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert (engine.result("j"), len(work.attempts)) == (seen, attempts)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_attempt_that_times_out_is_retried_and_its_outcome_called_unknown(engines, is_async):
    release, attempts = Gate(), []

    def hang(effect):
        attempts.append(effect)
        release.wait()

    async def wait(effect):
        attempts.append(effect)
        await asyncio.Event().wait()

    engine = engines(job(wait if is_async else hang, timeout=30), max_concurrent_jobs=1)
    engine.start("job", "j")
    engine.work(until_idle=True)
    release.opened.set()
    assert engine.result("j")["type"] == "TimeoutError" and "outcome is unknown" in engine.result("j")["message"]
    assert [each.cancelled for each in attempts] == [True] * 3


@pytest.mark.parametrize("is_async", [False, True])
def test_actors_run_side_by_side_up_to_the_limit(engines, is_async):
    running, peaks, release = set(), [], Gate()

    def plain(input):
        running.add(input)
        peaks.append(len(running))
        release.wait()
        running.remove(input)
        return input * 2

    async def asynchronous(input):
        return await asyncio.to_thread(plain, input)

    machine = job(asynchronous if is_async else plain, each="input", input=expr("item"))
    with working(engines(machine, max_concurrent_jobs=4)) as engine:
        engine.start("job", "j", list(range(50)))
        until(lambda: len(running) == 4)
        release.opened.set()
        assert engine.result("j", 30) == list(range(0, 100, 2))
    assert max(peaks) == 4


def test_a_plain_function_may_return_an_awaitable(engines):
    engine = engines(job(lambda: asyncio.sleep(0, "later")))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert engine.result("j") == "later"


@pytest.mark.parametrize("elsewhere", [False, True])
def test_stopping_an_actor_cancels_an_async_function(engines, elsewhere):
    seen = []

    async def work(effect):
        seen.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            seen.append(effect.cancelled)

    with working(engines(job(work))) as engine:
        engine.start("job", "j")
        until(lambda: seen)
        (engines() if elsewhere else engine).send("j", "ABORT")
        until(lambda: not engine.get("j").effects)
    assert (seen, engine.get("j").version) == (["started", True], 2)


def test_a_late_result_is_journaled_and_does_not_count_for_a_later_entry(engines):
    calls, releases = [], [Gate(), Gate()]

    def work(effect):
        calls.append(effect)
        number = len(calls)
        releases[number - 1].wait()
        return number

    with working(engines(job(work))) as engine:
        engine.start("job", "j")
        until(lambda: calls)
        engine.send_many([("j", "ABORT"), ("j", "AGAIN")])
        until(lambda: len(calls) == 2 and calls[0].cancelled)
        releases[0].opened.set()
        late = until(lambda: engine.history("j", after=3))[0]
        assert (late.outcome, late.event["output"], engine.get("j").state) == ("late", 1, "working")
        releases[1].opened.set()
        assert engine.result("j", 30) == 2


def test_a_start_that_was_committed_is_attempted_once_though_it_was_stopped(engines):
    work = Flaky()
    engine = engines(job(work))
    engine.start("job", "j")
    engine.send("j", "ABORT")
    engine.work(until_idle=True)
    assert [each.cancelled for each in work.attempts] == [True]
    assert (engine.get("j").effects, engine.get("j").incident) == ([], None)


def test_stopping_an_actor_ends_its_retries(engines, clock):
    work = Flaky()
    engine = engines(job(work), retry=perdure.Retry(base_delay="1h"), clock=clock)
    engine.start("job", "j")
    engine.work(until_idle=True)
    engine.send("j", "ABORT")
    clock.advance("1 day")
    engine.work(until_idle=True)
    assert (len(work.attempts), engine.get("j").effects) == (1, [])


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("settle", [False, True])
def test_with_settle_a_refund_cannot_overtake_the_charge(engines, settle, depth):
    order, release = [], Gate()

    def charge():
        order.append("charging")
        release.wait()
        order.append("charged")

    work = charge
    for level in range(depth):
        work = job(work, f"level {level}")
    with working(engines(job(work, after=lambda: order.append("refund"), settle=settle))) as engine:
        engine.start("job", "j")
        until(lambda: order)
        engine.send("j", "ABORT")
        if settle:
            engine.start("job", "other"), engine.send("other", "ABORT")
            until(lambda: order.count("charging") == 2)
        else:
            until(lambda: "refund" in order)
        release.opened.set()
        until(lambda: not engine.get("j").effects and "charged" in order)
    assert (order.index("charged") < order.index("refund")) == settle


def test_the_result_comes_after_the_last_effect(engines):
    chart = {"id": "m", "initial": "end", "states": {"end": {"type": "final", "entry": "mail", "output": 5}}}
    engine = engines(perdure.load(chart, actions={"mail": lambda: None}))
    assert engine.start("m", "m").status == "done"
    with pytest.raises(perdure.ResultTimeoutError):
        engine.result("m", timeout="10ms")
    engine.work(until_idle=True)
    assert engine.result("m", timeout=0) == 5


def test_emitted_events_are_journaled_and_reach_the_listener_in_order(engines):
    heard = []
    emit = {"type": "@xstate.emit", "event": {"type": "ADDED", "n": expr("context.n")}}
    engine = engines(counter([emit]), on_emit=lambda event, effect: heard.append((event["n"], effect.instance_id)))
    engine.start("counter", "c")
    engine.send_many([("c", "ADD")] * 2)
    engine.work(until_idle=True)
    assert (heard, engine.history("c")[2].emitted) == ([(1, "c"), (2, "c")], [{"type": "ADDED", "n": 2}])


def test_each_attempt_runs_inside_the_given_context_manager(engines):
    trail = []

    @contextmanager
    def around():
        trail.append(threading.get_ident())
        try:
            yield
        finally:
            trail.append("left")

    def work():
        trail.append(threading.get_ident())
        raise RuntimeError

    engine = engines(job(work, retry=1), around_attempt=around)
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert trail == [trail[0], trail[0], "left", trail[3], trail[3], "left"]


def test_an_action_may_send_to_the_engine(engines):
    engine = engines(counter(["close"], close=lambda effect: engine.send(effect.instance_id, "CLOSE")))
    engine.start("counter", "c")
    engine.send("c", "ADD")
    engine.work(until_idle=True)
    assert engine.result("c") == 1


def test_unbound_names_and_lambdas_are_refused_up_front_in_one_message(url):
    machine = perdure.load({"entry": ["mail", lambda: None], "invoke": {"src": "charge"}})
    with pytest.raises(perdure.ChartError) as refusal:
        perdure.Engine(url, [machine])
    assert all(word in str(refusal.value) for word in ("'mail'", "'charge'", "lambda"))


@pytest.mark.parametrize("depth", [0, 2])
def test_with_settle_a_refund_cannot_overtake_a_charge_that_has_timed_out(engines, depth):
    attempts, order, release = [], [], Gate()

    def charge(effect):
        attempts.append(effect)
        release.wait()
        order.append("charged")

    work, limit = charge, {"timeout": 10}
    for level in range(depth):
        work, limit = job(work, f"level {level}", **limit), {}
    with working(engines(job(work, after=lambda: order.append("refund"), settle=True, **limit))) as engine:
        engine.start("job", "j")
        until(lambda: attempts and attempts[0].cancelled)
        engine.send("j", "ABORT")
        with pytest.raises(perdure.ResultTimeoutError):
            engine.result("j", timeout=0.2)
        release.opened.set()
        until(lambda: len(order) == 2)
    assert order == ["charged", "refund"]
