"""`receipt.reason`, `can` and `strict`."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pydantic
import pytest

import perdure
from perdure import Message, Refusal
from perdure.testing import Simulator
from tests.engine.charts import Flaky
from tests.engine.test_transactions import driver


class Approve(pydantic.BaseModel):
    limit: int


def within_authority(event):
    if event["limit"] < 500:
        raise Refusal("over your authority")
    return True


def claim(version="1", guard=within_authority, ring=lambda: None):
    on = {"APPROVE": {"target": "approved", "guard": "authority"}, "RING": {"actions": "ring"}, "DROP": "dropped"}
    states = {
        "open": {"on": on, "defer": ["NOTE"], "after": {"1h": "expired"}},
        "approved": {"on": {"PAY": "dropped", "NOTE": {}}},
        "expired": {"on": {"REOPEN": "open"}},
        "dropped": {"type": "final"},
    }
    chart = {"id": "claim", "version": version, "initial": "open", "states": states}
    chart["schemas"] = {"events": {"APPROVE": "Approve"}}
    return perdure.load(chart, guards={"authority": guard}, actions={"ring": ring}, models={"Approve": Approve})


LOW, HIGH = {"type": "APPROVE", "limit": 100}, {"type": "APPROVE", "limit": 900}


@pytest.fixture
def engine(engines, clock):
    engine = engines(claim(), clock=clock)
    engine.start("claim", "c")
    return engine


def everything(engine):
    engine.export_to(file := io.StringIO())
    return file.getvalue()


def refusal_of(engine, event):
    """The reason, once `can` and a strict send are seen to agree on it and to store nothing."""
    before, verdict = everything(engine), engine.can("c", event)
    with pytest.raises(Refusal) as caught:
        engine.send("c", event, "unused", strict=True)
    assert not verdict and vars(verdict.reason) == vars(caught.value)
    assert everything(engine) == before
    return caught.value


def test_an_ignored_event_has_the_reason_for_which_a_strict_send_is_refused(engine):
    for event, kind in ("APROVE", "unknown"), ("PAY", "state"), (LOW, "guard"):
        refusal, receipt = refusal_of(engine, event), engine.send("c", event)
        assert (receipt.outcome, refusal.kind, vars(receipt.reason)) == ("ignored", kind, vars(refusal))
    assert (receipt.reason.guard, receipt.reason.message) == ("authority", "over your authority")
    assert [engine.send("c", event).reason for event in ("NOTE", "DROP")] == [None, None]
    assert refusal_of(engine, HIGH).kind == engine.send("c", HIGH).reason.kind == "finished"
    assert engine.send("c", {"type": "xstate.stop", "token": 1}).reason.kind == "finished"


def test_the_journal_of_a_refusal_replays_without_the_guard(engine, engines):
    engine.send_many([("c", LOW), ("c", HIGH)])
    reader = engines()
    assert [reader.snapshot_at("c", version).state for version in (2, 3)] == ["open", "approved"]
    assert (reader.verify().passed, reader.verify().problems) == (1, {})


def test_a_corrected_event_may_use_the_same_id_and_number_and_its_repeat_is_a_duplicate(engine, caplog):
    with pytest.raises(Refusal, match="over your authority"):
        engine.send("c", LOW, "click", 1, strict=True)
    assert [engine.send("c", HIGH, "click", 1, strict=True).outcome for _ in range(2)] == ["applied", "duplicate"]
    assert (engine.get("c").version, caplog.messages) == (2, [])


def test_can_writes_nothing_and_runs_no_effect(engines):
    engine = engines(claim(ring=(ring := Flaky(0))))
    engine.start("claim", "c")
    before = everything(engine)
    assert all(engine.can("c", event) for event in (HIGH, "RING", "NOTE", "DROP"))
    engine.work(until_idle=True)
    assert (everything(engine), ring.attempts) == (before, [])
    assert engine.send("c", "NOTE", strict=True).outcome == "deferred"


def test_a_refused_event_starts_no_instance(engine):
    with pytest.raises(Refusal):
        engine.send("new", LOW, start="claim", strict=True)
    with pytest.raises(perdure.InstanceNotFoundError):
        engine.can("new", HIGH)
    assert engine.send("new", HIGH, start="claim", strict=True).version == 2


def test_a_timer_that_is_due_comes_first(engine, clock):
    clock.advance("1h")
    assert engine.can("c", "REOPEN") and engine.can("c", HIGH).reason.state == "expired"
    assert engine.get("c").state == "open"
    with pytest.raises(Refusal, match="not taken in state 'expired'"):
        engine.send("c", HIGH, strict=True)
    assert [each.state for each in engine.history("c")] == ["open", "expired"]


def test_stored_events_come_first_even_from_pages_and_with_no_worker(engines):
    engine = engines(claim(), lease="1h")
    engine.start("claim", "c")
    engine.send_many([*[("c", "RING")] * 40, ("c", HIGH)], queued=True)
    before = everything(engine)
    assert engine.can("c", "PAY") and engine.can("c", HIGH).reason.kind == "state"
    assert everything(engine) == before
    assert (engine.send("c", "PAY", strict=True).version, engine.get("c").waiting_events) == (43, 0)


def test_it_does_not_overtake_a_stored_event_that_is_being_retried(engines):
    engine = engines(claim(guard=lambda: 1 / 0), retry=perdure.Retry(base_delay="1h"))
    engine.enqueue("c", HIGH, start="claim")
    with pytest.raises(Refusal, match="earlier events are waiting"):
        engine.send("c", "DROP", strict=True)
    assert refusal_of(engine, "DROP").kind == "waiting"


def test_a_pause_or_an_incident_refuses_what_would_wait(engines):
    engine = engines(claim(ring=Flaky()))
    engine.start("claim", "c")
    engine.pause("c")
    assert refusal_of(engine, HIGH).message == "'APPROVE' cannot be taken now: the instance is paused"
    engine.resume("c")
    engine.send("c", "RING")
    engine.work(until_idle=True)
    refusal = refusal_of(engine, HIGH)
    assert refusal.kind == "waiting" and "incident" in refusal.message
    assert engine.send("c", HIGH).outcome == "waiting"


def test_an_early_or_a_stale_event_is_refused(engine):
    engine.send("c", "RING", timestamp=2000)
    before = everything(engine)
    for options, kind in ({"sequence_id": 2}, "waiting"), ({"timestamp": 1000}, "stale"):
        with pytest.raises(Refusal) as caught:
            engine.send("c", HIGH, strict=True, **options)
        assert (caught.value.kind, everything(engine)) == (kind, before)


@pytest.mark.parametrize("event", ["xstate.stop", "xstate.init", {"type": "APPROVE", "limit": "much"}])
def test_an_unfit_event_is_an_error_and_no_refusal(engine, event):
    for call in engine.can, lambda *arguments: engine.send(*arguments, strict=True):
        with pytest.raises(perdure.DataError):
            call("c", event)
    assert engine.get("c").version == 1


def test_a_process_that_is_too_old_does_not_judge(engine, engines):
    engines(claim("2")).start("claim", "later")
    for call in engine.can, lambda *arguments: engine.send(*arguments, strict=True):
        with pytest.raises(perdure.ConflictError, match="cannot judge"):
            call("later", HIGH)
    assert engine.get("later").waiting_events == 0
    assert engine.send("later", HIGH).outcome == "waiting"


def test_an_adapter_applies_before_the_event_is_judged(engine, engines):
    adapted = engines(claim(), adapters={"claim": perdure.Migration(events={"OK": "APPROVE"})})
    assert adapted.can("c", {"type": "OK", "limit": 900})
    assert refusal_of(adapted, {"type": "OK", "limit": 1}).guard == "authority"


def test_among_many_a_refusal_fails_only_its_own_message(engine):
    receipts = engine.send_many(Message("c", event, "click", strict=True) for event in (LOW, HIGH, HIGH))
    assert [each.outcome for each in receipts] == ["failed", "applied", "duplicate"]
    assert (receipts[0].error.kind, receipts[0].reason) == ("guard", None)
    [queued] = engine.send_many([Message("c", "PAY", strict=True)], queued=True)
    assert isinstance(queued.error, perdure.UsageError)


def test_of_strict_sends_that_race_one_wins_and_the_others_leave_nothing(engine, engines, clock):
    def approve(sender):
        try:
            return sender.send("c", HIGH, strict=True).outcome
        except Refusal as refusal:
            return refusal.kind

    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(approve, [engine, engines(claim(), clock=clock)] * 3))
    assert (sorted(outcomes), engine.get("c").version) == (["applied", *["state"] * 5], 2)


def test_in_the_callers_transaction_can_sees_its_writes_and_a_refusal_leaves_it_usable(engine, url):
    with closing(driver(url)) as connection, connection:
        with pytest.raises(Refusal):
            engine.send("c", LOW, "click", connection=connection, strict=True)
        engine.send("c", HIGH, "click", connection=connection, strict=True)
        assert engine.can("c", "PAY", connection=connection) and not engine.can("c", "PAY")
        with pytest.raises(Refusal):
            engine.send("c", HIGH, connection=connection, strict=True)
    assert [each.state for each in engine.history("c")] == ["open", "approved"]


def test_the_async_engine_has_them_all(url):
    async def main():
        async with perdure.AsyncEngine(url, [claim()]) as engine:
            assert (await engine.send("c", LOW, start="claim")).reason.guard == "authority"
            assert await engine.can("c", HIGH) and not await engine.can("c", LOW)
            with pytest.raises(Refusal, match="over your authority"):
                await engine.send("c", LOW, "click", strict=True)
            assert (await engine.send("c", HIGH, "click", strict=True)).outcome == "applied"

    asyncio.run(main())


def test_a_client_cannot_say_that_a_sub_machine_has_ended(engines):
    check = {
        "states": {"open": {}, "ok": {"final": True}},
        "transitions": [{"from": "open", "event": "ok", "to": "ok"}],
    }
    states = {"review": {"children": {"check": check}}, "paid": {"final": True}}
    table = perdure.load(
        {"id": "t", "states": states, "transitions": [{"from": "review", "event": "review.done", "to": "paid"}]}
    )
    engine = engines(table)
    engine.start("t", "c")
    assert [refusal_of(engine, type).kind for type in ("review.done", "check.done")] == ["unknown"] * 2
    assert not Simulator(table).can("review.done")
    assert engine.send("c", "ok", strict=True).snapshot.state == "paid"


def test_a_process_without_the_contexts_model_cannot_judge(engines):
    chart = {"id": "claim", "on": {"SET": {"context": {"limit": {"@expr": "event.limit"}}}}}
    newer = perdure.load({**chart, "version": 2, "schemas": {"context": "Approve"}}, models={"Approve": Approve})
    engines(newer).start("claim", "c", {"limit": 1})
    with pytest.raises(perdure.ConflictError, match="cannot judge"):
        engines(perdure.load({**chart, "version": 1})).send("c", {"type": "SET", "limit": "lots"}, strict=True)
