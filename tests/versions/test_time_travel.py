import pytest

import perdure
from perdure import Message
from tests.engine.charts import Flaky, counter, job
from tests.versions.charts import MIGRATION, first, second


def test_the_state_at_a_time(engines, clock):
    engine, began = engines(counter(), clock=clock), clock.now()
    engine.start("counter", "c")
    for _ in range(5):
        clock.advance("1h")
        engine.send("c", "ADD")
    times = ["2030-01-01T00:59Z", "2030-01-01T03:00Z", "2031-01-01"]
    assert [engine.snapshot_at("c", time=time).context["n"] for time in times] == [0, 3, 5]
    with pytest.raises(perdure.UsageError, match="had not started"):
        engine.snapshot_at("c", time=began - 1)


def test_a_rollback_is_a_new_version_and_duplicates_and_sequences_stay_known(engines):
    ran = []
    engine = engines(counter(["note"], note=lambda effect: ran.append(effect.id)))
    engine.send_many(
        [Message("c", "ADD", f"e{number}", number, start="counter") for number in (1, 2)] + [("c", "CLOSE")]
    )
    with pytest.raises(perdure.UsageError, match="unfinished effects"):
        engine.rollback("c", to=2)
    engine.work(until_idle=True)
    it = engine.rollback("c", to=2)
    assert (it.version, it.status, it.context["n"], engine.history("c")[-1].event["to"]) == (5, "active", 1, 2)
    repeats = [Message("c", "ADD", "e2"), Message("c", "ADD", sequence_id=2), Message("c", "ADD", sequence_id=3)]
    assert [each.outcome for each in engine.send_many(repeats)] == ["duplicate", "duplicate", "applied"]
    engine.work(until_idle=True)
    assert (ran, engine.verify().problems) == (["1:0", "2:0", "5:0"], {})


def test_a_rollback_restores_timers_and_the_definition(engines, clock):
    old, new = engines(first(), clock=clock), engines(second(), clock=clock)
    timers = old.start("order", "o").timers
    clock.advance("1 day")
    old.send("o", "PAY")
    new.migrate("order", MIGRATION)
    new.work(until_idle=True)
    it = new.rollback("o", to=1)
    assert (it.timers, it.chart_version) == (timers, "1")
    clock.advance("29 days")
    new.work(until_idle=True)
    assert (new.get("o").state, new.verify().problems) == ("lapsed", {})


def test_a_rollback_restarts_an_actor_only_on_request_and_under_a_new_key(engines):
    calls = []
    engine = engines(job(lambda input, effect: calls.append((input, effect.idempotency_key))))
    engine.start("job", "j", "input")
    engine.send_many([("j", "PING")] * 205)
    engine.work(until_idle=True)
    with pytest.raises(perdure.UsageError, match="'work'.*restart_actors"):
        engine.rollback("j", to=203)
    for version in (203, 208):
        engine.rollback("j", to=version, restart_actors=True)
        engine.work(until_idle=True)
    assert ([input for input, _ in calls], len(set(calls)), engine.get("j").status) == (["input"] * 3, 3, "done")


def test_a_rollback_keeps_a_child_that_ran_then_and_stops_a_later_one(engines):
    engine = engines(job(counter()))
    engine.start("job", "j")
    engine.send("j", "PING")
    engine.work(until_idle=True)
    engine.rollback("j", to=1)
    engine.send_many([("j", "ABORT"), ("j", "AGAIN")])
    engine.work(until_idle=True)
    assert engine.get("j:work:2").status == "active"
    engine.rollback("j", to=4)
    engine.work(until_idle=True)
    assert [each.status for each in engine.list(parent="j")] == ["stopped"] * 2


@pytest.mark.parametrize("end", ["done", "cancelled", "left by its parent", "parent cancelled"])
def test_a_child_that_has_ended_is_not_rolled_back(engines, end):
    engine, child = engines(job(counter())), "j:work:1"
    engine.start("job", "j")
    engine.work(until_idle=True)
    if end.endswith("cancelled"):
        engine.cancel(child if end == "cancelled" else "j")
    else:
        engine.send(*((child, "CLOSE") if end == "done" else ("j", "ABORT")))
    engine.work(until_idle=True)
    before = engine.get(child)
    with pytest.raises(perdure.UsageError, match="child that has ended.*roll back the parent 'j'"):
        engine.rollback(child, to=1)
    assert engine.get(child) == before and before.status != "active"


def test_a_child_that_runs_is_rolled_back_and_still_reports(engines):
    engine = engines(job(counter()))
    engine.start("job", "j")
    engine.work(until_idle=True)
    engine.send_many([("j:work:1", "ADD")] * 2)
    engine.rollback("j:work:1", to=2)
    engine.send("j:work:1", "CLOSE")
    engine.work(until_idle=True)
    assert engine.result("j", 0) == 1


def test_a_detached_child_that_has_ended_is_rolled_back(engines):
    spawn = {"type": "@perdure.spawn", "src": "work", "id": "work", "detached": True}
    engine = engines(perdure.load({"id": "job", "entry": spawn}, actors={"work": counter()}))
    engine.start("job", "j")
    engine.work(until_idle=True)
    engine.cancel("j")
    engine.send("j:work:1", "CLOSE")
    engine.work(until_idle=True)
    assert engine.rollback("j:work:1", to=1).status == "active"
    assert engine.send("j:work:1", "ADD").outcome == "applied"


def test_a_paused_instance_takes_no_event_timer_or_effect_until_it_is_resumed(engines, clock):
    charge = Flaky(0)
    engine = engines(first(charge=charge), clock=clock)
    engine.send("o", "PAY", start="order")
    assert engine.pause("o").paused and engine.pause("o").version == 3
    assert engine.send("o", "NOTE").outcome == "waiting"
    clock.advance("21 days")
    engine.work(until_idle=True)
    assert (engine.get("o").version, engine.get("o").due_at, charge.attempts) == (3, None, [])
    engine.resume("o")
    engine.work(until_idle=True)
    assert (engine.get("o").state, engine.get("o").context["notes"], len(charge.attempts)) == ("lapsed", 1, 1)


def test_an_edit_is_audited_and_moves_a_deadline(engines, clock):
    states = {"a": {"after": {"due": "b"}}, "b": {}}
    chart = {"id": "m", "initial": "a", "delays": {"due": {"at": "context.due"}}, "states": states}
    engine = engines(perdure.load(chart), clock=clock)
    engine.start("m", "m", {"due": "2030-02-01", "junk": 1})
    with pytest.raises(perdure.ConflictError):
        engine.edit("m", {}, reason="late", expected_version=7)
    with pytest.raises(perdure.DataError, match="reason"):
        engine.edit("m", {}, reason=" ")
    it = engines(clock=clock).edit("m", {"due": "2030-01-02"}, drop=["junk"], reason="asked for")
    assert (it.context, it.timers[0].due) == ({"due": "2030-01-02"}, clock.now() + 86_400_000)
    assert engine.history("m")[-1].event == {
        "type": "perdure.edit",
        "reason": "asked for",
        "before": {"due": "2030-02-01", "junk": 1},
        "after": {"due": "2030-01-02"},
    }
    assert engine.snapshot_at("m", 2) == it.snapshot


def test_incidents_are_retried_and_instances_cancelled_by_filter(engines):
    work = Flaky()
    engine = engines(job(work, handled=False, retry=False), counter())
    engine.send_many(Message(number, "PING", start="job" if number % 2 else "counter") for number in range(460))
    engine.work(until_idle=True)
    work.mend()
    assert engine.retry_many(chart="job") == engine.cancel_many(state="open") == perdure.Report(passed=230)
    engine.work(until_idle=True)
    assert [len(engine.list(status=status, limit=999)) for status in ("done", "stopped")] == [230, 230]
    with pytest.raises(perdure.UsageError, match="filter"):
        engine.cancel_many()


@pytest.mark.parametrize("damage", ["context = '{\"n\": 99}'", "frame = 'oops'", "state = 'closed'", "version = 2"])
def test_verify_finds_a_damaged_state_and_rebuild_restores_it_running_nothing_again(engines, damage):
    ran = []
    engine = engines(counter(["note"], guard=lambda: ran.append("guard") or True, note=lambda: ran.append("note")))
    engine.send_many([Message(id, "ADD", start="counter") for id in "ab"] * 120)
    engine.work(until_idle=True)
    before, count = engine.get("a"), len(ran)
    with engine._runtime.store.session() as session:
        session.query("UPDATE {p}instances SET " + damage.replace("{", "{{").replace("}", "}}") + " WHERE id = 'a'")
    assert (list(engine.verify().problems), engine.verify("b").passed) == (["a"], 1)
    assert engine.rebuild() == perdure.Report(passed=2, repaired=["a"])
    engine.work(until_idle=True)
    assert (engine.get("a"), engine.verify().problems, len(ran)) == (before, {}, count)


def test_a_journal_with_a_hole_is_reported_and_rebuilds_nothing(engines):
    engine = engines(counter())
    engine.send_many([Message("c", "ADD", start="counter")] * 3)
    with engine._runtime.store.session() as session:
        session.query("DELETE FROM {p}journal WHERE version = 3")
    assert (
        engine.verify().problems == engine.rebuild().problems == {"c": ["the journal of instance 'c' lacks version 3"]}
    )
