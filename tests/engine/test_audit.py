"""Who did what and why, and operators' calls that must not claim or cause what was not meant."""

import asyncio
import io
import os

import pytest

import perdure
from perdure.engine.backend import Backend, Window
from perdure.engine.queries import timeline
from tests.engine.charts import counter, expr
from tests.inspector.depot import Depot, send
from tests.long_work.private import SECRET, exported, is_stored, sql

WHO = {"by": "Ada", "reason": "the outage"}


@pytest.fixture
def engine(engines, clock):
    return engines(Depot().machine, clock=clock)


def effects(engine, id):
    steps = Backend(engine).timeline(instance := engine.get(id), Window(instance.version, 50)).steps
    return [it for step in reversed(steps) for it in step.effects.values()]


def test_every_action_records_who_and_why(engine, clock):
    send(engine, "MAIL", "a", "b", "many")
    engine.send_later("nobody", "PAY", after=0), engine.send_later("a", "PAY", after="1d", name="later")
    engine.start("depot", "c"), engine.enqueue("c", {"type": "NOTE", "bad": 1})
    engine.work(until_idle=True)
    letters = {each.instance_id: each.id for each in engine.dead_letters()}
    calls = [
        ("retry", ["a"], {}),
        ("skip", ["b"], {}),
        ("retry_many", [], {"id_prefix": "many"}),
        ("cancel_many", [], {"id_prefix": "many"}),
        ("retry_dead_letter", [letters["nobody"], perdure.Message("a", "SHIP")], {}),
        ("send", ["c", {"type": "NOTE", "note": 1}], {}),
        ("pause", ["c"], {}),
        ("resume", ["c"], {}),
        ("edit", ["c", {"note": 2}], {}),
        ("rollback", ["c", 1], {}),
        ("skip_dead_letter", [letters["c"]], {}),
        ("fork", ["c"], {"id": "d"}),
        ("trim", ["b"], {"keep": 1}),
        ("unschedule", ["later"], {}),
        ("cancel", ["c"], {}),
    ]
    for name, args, options in calls:
        getattr(engine, name)(*args, **options, **WHO)
    found = engine.audit()[::-1]
    assert [(it.action, it.by, it.reason) for it in found] == [
        (n.removesuffix("_many"), *WHO.values()) for n, *_ in calls
    ]
    assert [each.by for each in engine.history("c")] == [None, *["Ada"] * 6]
    assert engine.audit(after=found[2].id, limit=1) == [found[1]] and engine.verify().problems == {}

    engine.erase("d", **WHO)
    assert [(each.action, each.instance_id) for each in engine.audit("d")] == [("erase", None)]
    assert '"d"' not in exported(engine)
    clock.advance("1m")
    assert engine.purge("1s", **WHO) == 1
    assert (engine.audit("c"), engine.audit("d"), len(engine.audit("a"))) == ([], [], 3)
    assert engine.audit()[0].details["count"] == 1


def test_a_repeated_action_and_one_that_does_nothing_leave_no_trace(engine):
    send(engine, "MAIL", "a")
    for _ in range(2):
        engine.skip("a", action_id="click", expected_version=2)
        engine.work(until_idle=True)
    assert (engine.get("a").incident.name, len(engine.audit())) == ("fax", 1)
    assert engine.fork("a", action_id="click").id == engine.fork("a", action_id="click").id
    send(engine, "SHIP", "done")
    for call in engine.cancel, engine.pause, engine.resume:
        after = call("done", **WHO)
        assert (after.status, after.paused, after.version, engine.audit("done")) == ("done", False, 2, [])
    engine.rollback("done", 1), engine.pause("done")
    assert not engine.rollback("done", 2).paused
    for unfit in {"by": 7}, {"reason": "x" * 2001}, {"action_id": ""}:
        with pytest.raises(perdure.DataError):
            engine.cancel("a", **unfit)


def test_records_are_encrypted_exported_and_erased(engines, url):
    old, new = os.urandom(32), os.urandom(32)
    engine = engines(Depot().machine, encryption_keys=[old])
    engine.start("depot", "a", {"note": SECRET})
    send(engine, "MAIL", "a")
    engine.skip("a", by=SECRET, reason=SECRET)
    engines(encryption_keys=[new, old]).reencrypt()
    assert not is_stored(url)
    with perdure.Engine("sqlite://", encryption_keys=[new]) as other:
        other.import_from(io.StringIO(exported(engine := engines(encryption_keys=[new]))))
        assert other.audit() == engine.audit() and other.audit()[0].by == SECRET
        assert SECRET in effects(other, "a")[1].attempts[0].error
    engine.erase("a")
    assert sql(engine, "SELECT 1 FROM {p}notes UNION ALL SELECT 1 FROM {p}audit") == []


def test_the_async_engine_records_too(tmp_path):
    async def main():
        async with perdure.AsyncEngine(tmp_path / "a.db", [counter()]) as engine:
            await engine.send("c", "ADD", start="counter", **WHO)
            await engine.cancel("c", **WHO)
            return [(each.action, each.by) for each in await engine.audit("c")]

    assert asyncio.run(main()) == [("cancel", "Ada"), ("send", "Ada")]


def test_only_an_effect_with_something_to_tell_has_a_note(engines, clock):
    engine = engines(counter(["quick", "slow"], quick=lambda: None, slow=lambda: clock.advance("3s")), clock=clock)
    engine.send("c", "ADD", start="counter")
    engine.work(until_idle=True)
    told = [(it.name, it.ending, [each.duration for each in it.attempts]) for it in effects(engine, "c")]
    assert told == [("quick", "succeeded", []), ("slow", "succeeded", [3000])]
    assert len(sql(engine, "SELECT 1 FROM {p}notes UNION ALL SELECT 1 FROM {p}audit")) == 1


def test_an_effect_that_never_ran_is_not_called_done(engine, monkeypatch):
    send(engine, "MAIL", "skipped", "cancelled")
    engine.skip("skipped"), engine.cancel("cancelled")
    engine.work(until_idle=True)
    assert [it.ending or it.pending.status for it in effects(engine, "skipped")] == ["succeeded", "skipped", "held"]
    assert [it.ending for it in effects(engine, "cancelled")] == ["succeeded", "discarded", "discarded"]
    engine.send_many([perdure.Message("long", "MAIL", start="depot")] * 15)
    assert [it.pending.status for it in effects(engine, "long")] == ["waiting"] * 45
    monkeypatch.setattr(timeline, "MAX_NOTES", 1)
    assert [it.ending for it in effects(engine, "cancelled")] == [None] * 3


def test_waiting_events_are_listed_whatever_they_wait_for(engines):
    engine = engines(counter(), reorder_window="1h")
    engine.start("counter", "c"), engine.enqueue("c", "ADD")
    engine.enqueue("c", "ADD", sequence_id=3, source="till"), engine.enqueue("c", "ADD", timestamp="2030-01-01")
    assert [each.name for each in Backend(engine).waiting_events("c", 10)] == [
        "ADD",
        "Number 3 of till, which waits for 1",
        "Stamped 2030-01-01T00:00:00.000Z, and waits for earlier ones",
    ]


def test_skip_refuses_what_would_leave_an_instance_with_nothing_to_wait_for(engines):
    def work():
        raise perdure.Failure("down")

    done = {"guard": "is_good", "target": "done", "context": {"ref": expr("event.output.ref")}}
    states = {"busy": {"invoke": {"src": "work", "onDone": done}}, "done": {"type": "final"}}
    guards = {"is_good": lambda event: event["output"] != "bad"}
    engine = engines(
        perdure.load({"id": "m", "initial": "busy", "states": states}, actors={"work": work}, guards=guards)
    )
    engine.start("m", "m")
    engine.work(until_idle=True)
    for output in None, "bad":
        with pytest.raises(perdure.DataError, match="nothing was skipped"):
            engine.skip("m", output)
    assert (engine.get("m").incident.kind, engine.get("m").version) == ("actor", 1)

    engines().skip("m")  # It lacks the guard, so only the worker finds out.
    engine.work(until_idle=True)
    with pytest.raises(perdure.UsageError, match="nothing to wait for"):
        engines().skip("m")
    assert engine.get("m").incident.kind == "transition"
    engine.skip("m", {"ref": "R"})
    engine.work(until_idle=True)
    assert (engine.get("m").status, engine.get("m").context, engine.verify().problems) == ("done", {"ref": "R"}, {})


def test_the_name_of_a_schedule_is_erased_with_its_addressee(engine):
    engine.start("depot", "SECRET")
    engine.send_later("SECRET", "PAY", after="1h", name="remind SECRET", **WHO)
    engine.schedule("dun SECRET", "@daily", to="SECRET", event="PAY", **WHO)
    engine.unschedule("remind SECRET", **WHO)
    assert [each.action for each in engine.audit("SECRET")] == ["unschedule", "schedule", "send_later"]
    engine.erase("SECRET", **WHO)
    assert "SECRET" not in exported(engine)
