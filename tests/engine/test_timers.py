from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import perdure
from perdure.engine.backend import Backend
from perdure.engine.store.errors import ConnectionLostError
from tests.engine.charts import expr
from tests.waiting import working


def approval(delay="1h", **functions):
    states = {
        "waiting": {"after": {"limit": "expired"}, "on": {"APPROVE": "approved", "MOVE": {"context": expr("event")}}},
        "approved": {"type": "final", "entry": list(functions), "output": "approved"},
        "expired": {"type": "final", "entry": list(functions), "output": "expired"},
    }
    chart = {"id": "approval", "initial": "waiting", "delays": {"limit": delay}, "states": states}
    return perdure.load(chart, actions=functions)


def test_the_first_deadline_holds_across_a_restart(engines, clock):
    first = engines(approval(), clock=clock)
    due = first.start("approval", "a").timers[0].due
    first.close()
    clock.advance("59m 59s")
    second = engines(approval(), clock=clock)
    second.work(until_idle=True)
    assert [timer.due for timer in second.get("a").timers] == [due] == [clock.now() + 1000]
    clock.advance("1s")
    second.work(until_idle=True)
    assert second.result("a") == "expired"


def test_an_overdue_timer_fires_once(engines, clock):
    tick = {"after": {"1s": {"target": "on", "reenter": True, "context": {"n": expr("context.n + 1")}}}}
    engine = engines(
        perdure.load({"id": "m", "initial": "on", "context": {"n": 0}, "states": {"on": tick}}), clock=clock
    )
    engine.start("m", "m")
    clock.advance("30 days")
    engine.work(until_idle=True)
    assert (engine.get("m").context, engine.get("m").timers[0].due) == ({"n": 1}, clock.now() + 1000)


def test_a_timer_fires_on_the_real_clock(engines):
    with working(engines(approval(30))) as engine:
        started = engine.start("approval", "a")
        assert engine.result("a", 30) == "expired"
    assert engine.history("a")[-1].at >= started.created_at + 30


def test_a_timer_that_is_due_comes_before_a_send_even_with_no_worker(engines, clock):
    engine = engines(approval(), clock=clock)
    engine.start("approval", "a")
    clock.advance("1h")
    receipt = engine.send("a", "APPROVE")
    assert (receipt.outcome, receipt.snapshot.state) == ("ignored", "expired")


@pytest.mark.parametrize(("accepted_after", "outcome"), [("59m", "approved"), ("61m", "expired")])
def test_a_queued_event_counts_from_when_it_was_accepted(engines, clock, accepted_after, outcome):
    engine = engines(approval(), clock=clock)
    engine.start("approval", "a")
    clock.advance(accepted_after)
    engine.enqueue("a", "APPROVE")
    clock.advance("1 day")
    engine.work(until_idle=True)
    assert engine.result("a") == outcome


def test_a_deadline_moves_with_its_value(engines, clock):
    engine = engines(approval({"at": "context.due"}), clock=clock)
    engine.start("approval", "a", {"due": "2030-01-02"})
    engine.send("a", {"type": "MOVE", "due": "2030-01-05"})
    for state in ("waiting", "expired"):
        clock.advance("3 days")
        engine.work(until_idle=True)
        assert engine.get("a").state == state


def test_an_approval_and_its_timeout_never_both_win(engines):
    ended = []
    machine = approval(20, note=lambda effect: ended.append(effect.instance_id))
    sender = engines(machine)

    def race(id):
        due = sender.start("approval", id).timers[0].due
        while sender.send(id, "LOOK").outcome and sender.get(id).updated_at < due - int(id) % 8:
            pass
        return sender.send(id, "APPROVE").outcome

    with working(engines(machine)), working(engines(machine)), ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(race, map(str, range(40))))
        results = [sender.result(id, 30) for id in range(40)]
    assert results == ["approved" if outcome == "applied" else "expired" for outcome in outcomes]
    assert sorted(map(int, ended)) == list(range(40))


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize(("early", "outcome"), [(1, "approved"), (0, "expired")])
def test_a_timer_wins_over_an_event_of_the_same_millisecond(engines, clock, is_queued, early, outcome):
    engine = engines(approval(), clock=clock)
    engine.start("approval", "a")
    clock.advance(3_600_000 - early)
    (engine.enqueue if is_queued else engine.send)("a", "APPROVE")
    clock.advance("1m")
    engine.work(until_idle=True)
    assert engine.result("a", 0) == outcome


def test_transitions_do_not_go_back_in_time_when_the_clock_does(engines, clock):
    states = {"idle": {"on": {"GO": "waiting"}}, "waiting": {"after": {"1m": "idle"}}}
    machine, began = perdure.load({"id": "m", "initial": "idle", "states": states}), clock.now()
    engines(machine, clock=clock).start("m", "m")
    behind = engines(machine, clock=type(clock)(began - 3_600_000))
    behind.send("m", "GO")
    assert [each.at for each in behind.history("m")] == [began, began]
    assert (behind.get("m").entered_at, behind.get("m").timers[0].due) == (began, began + 60_000)


def test_a_timer_whose_guard_has_lost_its_connection_is_retried_by_any_worker_and_then_held(engines, clock):
    def step(is_locking):
        raise ConnectionLostError("the ORM's connection was cut")

    machine = perdure.load({"id": "timed", "initial": "a", "states": {"a": {"after": {"1s": "b"}}, "b": {}}})
    engines(machine, clock=clock).start("timed", "t")
    for _ in range(3):
        engine = engines(machine, clock=clock, retry=perdure.Retry(max_retries=2, base_delay="1s"))
        assert engine.get("t").incident is None
        clock.advance("1 min")
        backend = Backend(engine)
        backend.derive([machine], replace(backend.settings, around_step=step)).work(until_idle=True)
    assert engine.get("t").incident.kind == "transition"
