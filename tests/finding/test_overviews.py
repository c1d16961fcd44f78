"""The latest moves, the arrows that they took, and which workers are alive."""

import os

import pytest

import perdure
from perdure import Move
from perdure.analysis.diagram.taken import arrows_taken
from perdure.engine.queries import traffic
from perdure.engine.worker import presence
from tests.waiting import until, working

DOOR = {
    "id": "door",
    "initial": "closed",
    "on": {"KNOCK": {"context": {"knocked": True}}},
    "states": {"closed": {"on": {"OPEN": "open"}}, "open": {"on": {"CLOSE": "closed"}}},
}


def test_the_moves_of_the_last_hour_are_counted(engines, clock):
    engine = engines(perdure.load(DOOR), clock=clock, encryption_keys=[bytes(32)])
    for id in "abc":
        engine.send(id, "OPEN", start="door")
    clock.advance("2h")
    for id, event in ("a", "CLOSE"), ("b", "KNOCK"), ("b", "CLOSE"), ("b", "CLOSE"), ("b", "OPEN"):
        engine.send(id, event)
    engine.rollback("c", 1)
    newer = engines(perdure.load({**DOOR, "version": "2"}), clock=clock, encryption_keys=[bytes(32)])
    newer.start("door", "d")
    start, moves = (
        Move(None, "xstate.init", "closed", 1),
        [Move("open", "CLOSE", "closed", 2), Move("closed", "OPEN", "open", 1)],
    )
    assert engine.traffic("door") == perdure.Traffic([moves[0], start, moves[1]], clock.now() - 3_600_000, False)
    assert engine.traffic("door", version="2").moves == [start]
    assert Move("closed", "OPEN", "open", 4) in engine.traffic("door", within="3h").moves
    assert engine.traffic("window").moves == []


@pytest.mark.parametrize(("bound", "size"), [("MAX_INSTANCES", 2), ("MAX_ENTRIES", 8), ("MAX_MOVES", 3)])
def test_a_bound_shortens_the_time_and_leaves_the_counts_exact(engines, clock, monkeypatch, bound, size):
    engine, times = engines(perdure.load(DOOR), clock=clock), []
    for id in "abcd":
        engine.start("door", id)
    for id, event in [(id, event) for event in ("OPEN", "CLOSE", "OPEN") for id in "abcd"]:
        clock.advance("1s")
        engine.send(id, event)
        times.append(clock.now())
    monkeypatch.setattr(traffic, bound, size)
    found = engine.traffic("door")
    later = sum(at > found.since for at in times)
    assert found.is_capped and 2 <= later <= sum(each.count for each in found.moves) <= later + 1 < len(times)


def test_a_move_is_traced_along_the_arrows_that_it_must_have_taken():
    either = [{"guard": "big", "target": "check"}, {"target": "work"}]
    states = {
        "new": {"on": {"GO": "route", "EITHER": either, "BACK": "work.last"}},
        "route": {"always": [{"guard": "big", "target": "check"}, {"target": "held"}]},
        "check": {"entry": {"type": "@xstate.raise", "event": {"type": "OK"}}, "on": {"OK": "work"}},
        "held": {},
        "work": {
            "initial": "one",
            "onDone": "held",
            "states": {"one": {"on": {"END": "end"}}, "two": {}, "end": {"type": "final"}, "last": {"type": "history"}},
        },
    }
    machine = perdure.load({"id": "m", "initial": "new", "states": states}, guards={"big": lambda: True})

    def taken(*move):
        keys = [state.key for state in machine.chart.states]
        return {f"{keys[source]} {keys[target]}" for source, target, _ in arrows_taken(machine, *move)}

    assert taken("new", "GO", "held") == {"new route", "route held"}
    assert taken("new", "GO", "work.one") == {"new route", "route check", "check work"}
    assert taken("work.one", "END", "held") == {"one end", "work held"}
    assert taken("new", "BACK", "work.two") == {"new last"}
    # Two ways lead there, which share no arrow. The others are moves of some other version.
    assert taken("new", "EITHER", "work.one") == taken("gone", "GO", "held") == taken("new", "STOP", "held") == set()


def test_a_worker_is_listed_while_it_works_and_is_known_to_have_died(engines, monkeypatch):
    monkeypatch.setattr(presence, "INTERVAL", 0.02)
    engine, reader = engines(perdure.load(DOOR)), engines()
    with working(engine):
        [first] = until(reader.workers)
        assert (first.pid, first.charts, first.is_alive) == (os.getpid(), ["door"], True)
        until(lambda: reader.workers()[0].seen_at > first.seen_at)
    assert reader.workers() == []
    # A worker that is killed has no time to withdraw.
    monkeypatch.setattr(presence.Presence, "withdraw", lambda self: None)
    with working(engine):
        until(reader.workers)
    monkeypatch.setattr(presence, "PATIENCE", 0.05)
    until(lambda: [each.is_alive for each in reader.workers()] == [False])


def test_a_brief_run_writes_no_heartbeat(engines, monkeypatch):
    monkeypatch.setattr(presence.Presence, "withdraw", lambda self: None)
    engine = engines(perdure.load(DOOR))
    engine.work(until_idle=True)
    assert engine.workers() == []
