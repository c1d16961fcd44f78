"""Correlation keys, and the events that are held for them."""

import io
from uuid import UUID

import pytest

import perdure
from perdure import Key, Message
from perdure.engine.commit import held
from perdure.hosts import rivet
from perdure.testing import VirtualClock
from tests.engine.charts import Flaky
from tests.finding.charts import claim, ids, note, set_fields

REF = Key("claim", "ref", "R-1")


@pytest.fixture
def engine(engines, clock):
    return engines(claim(), clock=clock)


def notes(engine, id="a"):
    return engine.get(id).context["notes"]


def test_a_key_finds_its_instance_while_that_is_live(engine):
    engine.start("claim", "a", {"ref": "R-1"})
    assert engine.get(REF).id == "a"
    assert engine.can(REF, "REVIEW") and not engine.can(REF, "NEXT")
    assert engine.send(REF, "REVIEW", strict=True).outcome == "applied"
    assert engine.enqueue(REF, "PAID").outcome == "waiting"
    engine.work(until_idle=True)
    with pytest.raises(perdure.InstanceNotFoundError, match="no live instance has the key ref 'R-1' of chart 'claim'"):
        engine.send(REF, "PAID")
    engine.start("claim", "b", {"ref": "R-1"})
    assert engine.get(REF).id == "b"


def test_a_value_stands_for_its_text(engine):
    engine.start("claim", "a", {"ref": 7}), engine.start("claim", "b", {"ref": str(UUID(int=1))})
    for id, empty in zip("cdef", (None, None, "", ""), strict=True):
        engine.start("claim", id, {"ref": empty})
    assert [engine.get(Key(claim(), "ref", value)).id for value in (7, "7", UUID(int=1))] == ["a", "a", "b"]


def test_a_second_live_instance_is_refused_however_it_would_take_the_key(engine):
    engine.start("claim", "b", {"ref": "R-1"})
    engine.send("b", set_fields(ref="R-2"))
    engine.start("claim", "a", {"ref": "R-1"})
    for call in (
        lambda: engine.start("claim", "c", {"ref": "R-1"}),
        lambda: engine.send("b", set_fields(ref="R-1"), "e"),
        lambda: engine.edit("b", {"ref": "R-1"}, reason="why not"),
        lambda: engine.rollback("b", 1),
    ):
        with pytest.raises(perdure.KeyTakenError, match="ref 'R-1' of chart 'claim', because instance 'a'") as raised:
            call()
        assert raised.value.instance_id == "a"
    assert (ids(engine.list(order_by="team")), engine.get("b").version) == (["a", "b"], 2)
    engine.enqueue("b", set_fields(ref="R-1"))
    engine.enqueue("b", "REGISTER")
    engine.work(until_idle=True)
    assert engine.dead_letters()[0].error["type"] == engine.get("b").incident.error["type"] == "KeyTakenError"
    engine.cancel("a")
    engine.retry("b")
    engine.work(until_idle=True)
    assert engine.get(REF).id == "b"


def test_one_batch_keeps_a_key_unique_and_can_hand_it_on(engine):
    starts = [Message(id, set_fields(ref="R-1"), start="claim") for id in "abc"]
    assert sorted(each.outcome for each in engine.send_many(starts)) == ["applied", "failed", "failed"]
    receipts = engine.send_many([(REF, "PAID"), Message("d", set_fields(ref="R-1"), start="claim")]) + engine.send_many(
        [("d", set_fields(ref="R-2")), (Key("claim", "ref", "R-2"), note(1)), (REF, note(2))]
    )
    assert [each.outcome for each in receipts] == ["applied"] * 4 + ["failed"]
    assert notes(engine, "d") == [1]


def test_a_migration_gives_keys_and_reports_a_clash(engines, engine):
    old = engines(claim(keys={}))
    for id in "ab":
        old.start("claim", id, {"ref": "R-1"})
    engine.send(REF, note(1), hold="1h")
    report = engine.migrate("claim")
    assert (report.passed, "because instance" in str(report.problems)) == (1, True)
    assert engine.get(REF).context["notes"] == [1]


def test_a_schedule_whose_start_is_refused_moves_on(engine, clock):
    engine.start("claim", "a", {"ref": "R-1"})
    engine.schedule("daily", "@daily", start="claim", input={"ref": "R-1"})
    clock.advance("1d")
    engine.work(until_idle=True)
    assert [each.error["type"] for each in engine.dead_letters()] == ["KeyTakenError"]


def test_held_events_come_once_and_in_order_with_the_key(engine):
    sends = [(1, "e1"), (2, None), (1, "e1"), (2, None), (3, "e3")]
    receipts = [engine.send(REF, note(tag), id, hold="1h") for tag, id in sends]
    assert [each.outcome for each in receipts] == ["waiting", "waiting", "duplicate", "waiting", "waiting"]
    assert receipts[0].snapshot is None
    engine.send("a", note(3), "e3", start="claim")
    engine.send("a", set_fields(ref="R-1"))
    assert notes(engine) == [3, 1, 2, 2]
    assert engine.send(REF, note(1), "e1", hold="1h").outcome == "duplicate"
    engine.work(until_idle=True)
    assert (notes(engine), engine.dead_letters()) == ([3, 1, 2, 2], [])


@pytest.mark.parametrize("queued", [True, False])
@pytest.mark.parametrize("is_started_with_it", [True, False])
def test_a_held_event_comes_straight_after_the_transition_that_takes_the_key(engine, queued, is_started_with_it):
    engine.send(REF, note(1), hold="1h")
    first = [] if is_started_with_it else [Message("a", set_fields(ref="R-1"), start="claim")]
    later = [Message("a", each, start="claim", input={"ref": "R-1"}) for each in (*map(note, range(2, 50)), "PAID")]
    engine.send_many(first + later, queued=queued)
    engine.work(until_idle=True)
    assert notes(engine) == list(range(1, 50))


@pytest.mark.parametrize("order", ["sequence_id", "timestamp"])
def test_a_held_event_stays_behind_only_the_events_of_its_own_source(engine, order):
    engine.send("a", note(1), start="claim", source="bank", **{order: 1})
    engine.send(REF, note(3), hold="1h", source="bank", **{order: 3})
    engine.enqueue("a", set_fields(ref="R-1"))
    engine.enqueue("a", note(2), source="bank", **{order: 2})
    engine.send_many([("a", note(4)), ("a", "PAID")], queued=True)
    engine.work(until_idle=True)
    assert notes(engine) == [1, 2, 3, 4]


def test_held_events_keep_their_order_ahead_of_what_an_incident_holds(engines):
    engine = engines(claim(keys={"ref": "context.ref", "alt": "context.alt"}, register=Flaky(output=None)))
    engine.send("a", "REGISTER", start="claim")
    engine.work(until_idle=True)
    engine.send_many([("a", note(3)), ("a", "PAID")])
    for tag, name in ((1, "ref"), (2, "alt")):
        engine.send(Key("claim", name, "R"), note(tag), hold="1h")
        engine.edit("a", {name: "R"}, reason="found by hand")
    engine.skip("a")
    engine.work(until_idle=True)
    assert notes(engine) == [1, 2, 3]


def test_a_batch_follows_a_key_that_it_hands_on(engine):
    engine.start("claim", "a", {"ref": "R-1"}), engine.start("claim", "b")
    batch = [
        (REF, "PAID"),
        ("b", set_fields(ref="R-1")),
        Message(REF, note(1), hold="1h"),
        ("b", note(2)),
        ("b", "PAID"),
    ]
    assert {each.outcome for each in engine.send_many(batch)} == {"applied"}
    assert notes(engine, "b") == [1, 2]


def test_a_start_that_is_refused_leaves_the_held_events_for_the_next(engine):
    engine.send(REF, note(1), hold="1h")
    starts = [Message("a", each, start="claim", input={"ref": "R-1"}, strict=True) for each in ("NEXT", note(2))]
    assert [each.outcome for each in engine.send_many(starts)] == ["failed", "applied"]
    assert notes(engine) == [1, 2]


def test_events_that_are_held_for_two_keys_keep_their_order(engines, clock):
    engine = engines(claim(keys={"ref": "context.ref", "alt": "context.alt"}), clock=clock)
    for tag in range(6):
        engine.send(Key("claim", "ref" if tag % 3 else "alt", "R"), note(tag), hold="1h")
    assert engine.start("claim", "a", {"ref": "R", "alt": "R"}).context["notes"] == list(range(6))


@pytest.mark.parametrize("hold", [None, "1h"])
def test_a_batch_keeps_its_order_between_keys_and_ids(engine, hold):
    engine.start("claim", "a"), engine.start("claim", "b")
    by_key = [Message(REF, note(tag), hold=hold) for tag in range(5)]
    batch = [("b", note(0)), ("a", set_fields(ref="R-1")), by_key[1], ("a", note(2)), by_key[3], ("a", "PAID")]
    batch += [("b", note(1)), ("b", set_fields(ref="R-1")), by_key[4]]
    assert {each.outcome for each in engine.send_many(batch)} == {"applied"}
    assert (notes(engine), notes(engine, "b")) == ([1, 2, 3], [0, 1, 4])
    batch = [Message("c", note(0), start="claim"), ("b", "PAID"), ("c", set_fields(ref="R-1"))]
    assert {each.outcome for each in engine.send_many(batch)} == {"applied"}


def test_a_repeat_of_an_event_whose_time_has_run_out_is_held_afresh(engine, clock):
    engine.send(REF, note(1), "e", hold="1m")
    clock.advance("2m")
    assert engine.send(REF, note(1), "e", hold="1h").outcome == "waiting"
    engine.work(until_idle=True)
    assert (engine.start("claim", "a", {"ref": "R-1"}).context["notes"], engine.dead_letters()) == ([1], [])


@pytest.mark.parametrize("table", ["entries", "keys"])
def test_lost_entries_and_keys_are_found_and_restored(engine, table):
    engine.start("claim", "a", {"ref": "R-1", "team": "x"})
    engine._runtime.read(lambda session: session.query(f"DELETE FROM {{p}}{table}"))
    assert (list(engine.verify().problems), engine.rebuild().repaired) == (["a"], ["a"])
    assert (engine.get(REF).id, engine.count(where={"team": "x"}), engine.verify().problems) == ("a", 1, {})


def test_a_webhook_may_come_before_the_actor_has_returned_its_reference(engines):
    engine = engines(claim(register=lambda: engine.send(REF, "PAID", "hook", hold="1h") and "R-1"))
    engine.send("a", "REGISTER", start="claim")
    engine.work(until_idle=True)
    assert engine.get("a").status == "done"


def test_a_repeat_is_a_duplicate_after_the_key_has_gone(engine):
    engine.send(REF, "PAID", "hook", hold="1h")
    assert engine.start("claim", "a", {"ref": "R-1"}).status == "done"
    assert engine.send(REF, "PAID", "hook", hold="1h").outcome == "duplicate"
    engine.start("claim", "b", {"ref": "R-1"})
    assert (engine.send(REF, "PAID", "hook").outcome, engine.get("b").status) == ("duplicate", "active")


def test_held_events_keep_their_sequence(engine):
    for number in (2, 1, 4):
        engine.send(REF, note(number), sequence_id=number, source="bank", hold="1h")
    engine.start("claim", "a", {"ref": "R-1"})
    assert notes(engine) == [1, 2]
    engine.send(REF, note(3), sequence_id=3, source="bank")
    assert notes(engine) == [1, 2, 3, 4]


@pytest.mark.parametrize("is_worker_on_time", [True, False])
def test_an_event_that_waits_too_long_is_a_dead_letter(engine, clock, is_worker_on_time):
    engine.send(REF, note(1), hold="1h"), engine.send(REF, note(2), hold="2h")
    clock.advance("1h")
    if is_worker_on_time:
        engine.work(until_idle=True)
    engine.start("claim", "a", {"ref": "R-1"})
    engine.work(until_idle=True)
    [letter] = engine.dead_letters()
    assert (letter.key, letter.instance_id, letter.event, notes(engine)) == (REF, None, note(1), [2])
    engine.retry_dead_letter(letter.id)
    engine.work(until_idle=True)
    assert (notes(engine), engine.dead_letters()) == ([2, 1], [])


def test_an_export_has_keys_and_held_events(engine, tmp_path, clock):
    engine.start("claim", "a", {"ref": "R-1"})
    engine.send(Key("claim", "ref", "R-2"), note(2), hold="1h")
    engine.work(until_idle=True)
    engine.export_to(export := io.StringIO())
    with perdure.Engine(tmp_path / "copy.db", [claim()], clock=clock) as copy:
        copy.start("claim", "b", {"ref": "R-2"})
        copy.send(REF, note(1), hold="1h")
        copy.work(until_idle=True)
        copy.import_from(export.getvalue().splitlines())
        copy.work(until_idle=True)
        assert (notes(copy, "a"), notes(copy, "b")) == ([1], [2])
    with (
        perdure.Engine(tmp_path / "clash.db", [claim()]) as copy,
        pytest.raises(perdure.DataError, match="correlation key of 'a'"),
    ):
        copy.start("claim", "b", {"ref": "R-1"})
        copy.import_from(export.getvalue().splitlines())


def test_what_a_key_holds_has_a_limit(engine, monkeypatch):
    monkeypatch.setattr(held, "MAX_HELD", 2)
    receipts = engine.send_many([Message(REF, note(tag), hold="1h") for tag in range(3)])
    assert [each.outcome for each in receipts] == ["waiting", "waiting", "failed"]


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        (Key("claim", "reff", "R"), {"hold": "1h"}, "no correlation key 'reff'; did you mean 'ref'"),
        (Key("claim", "ref", None), {}, "text or a number"),
        (REF, {"start": "claim"}, "cannot start"),
        (REF, {"hold": "1h", "strict": True}, "without strict"),
        (REF, {"hold": "soon"}, "soon"),
        ("a", {"hold": "1h"}, "sent to a Key"),
    ],
)
def test_a_bad_send_is_explained(tmp_path, to, options, message):
    with perdure.Engine(tmp_path / "it.db", [claim()]) as engine, pytest.raises(perdure.PerdureError, match=message):
        engine.send(to, "PAID", **options)


def test_another_host_refuses_keys_and_takes_an_index():
    assert rivet.create_adapter([claim(keys={})])
    with pytest.raises(perdure.UsageError, match="correlation_keys"):
        rivet.create_adapter([claim()])


def test_held_events_keep_their_order_though_a_later_one_has_an_earlier_time(engines):
    """A batch on PostgreSQL reads the time once, and another sender may hold an event meanwhile."""
    note = {"context": {"seen": {"@expr": "context.seen + [event.n]"}}}
    chart = {"id": "noted", "correlation_keys": {"ref": "context.ref"}, "context": {"seen": []}, "on": {"NOTE": note}}
    machine, key = perdure.load({**chart, "initial": "a", "states": {"a": {}}}), perdure.Key("noted", "ref", "R")
    for number, now in enumerate([2000, 1000]):
        engine = engines(machine, clock=VirtualClock(now))
        engine.send(key, {"type": "NOTE", "n": number}, hold="1h")
    assert engine.start("noted", "n", {"ref": "R"}).context["seen"] == [0, 1]
