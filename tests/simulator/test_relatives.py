"""Messages between a chart and its relatives, in XState's spellings."""

import json

import pytest

import perdure
from perdure.analysis import check, draw
from perdure.core.snapshot import Ledger
from perdure.testing import Simulator
from tests.chart.shorthand import chart, expr, send, spawn

COUNT = {"context": {"n": expr("context.n + 1")}}
UP = {"type": "xstate.sendParent", "event": {"type": "PONG", "n": expr("get(event, 'n')")}}
ECHO = perdure.load({"id": "echo", "context": {"n": 0}, "on": {"PING": {"actions": UP, **COUNT}, "IDLE": {}}})
HEAR = {"PONG": {"context": {"heard": expr("context.heard + [event.n]")}}}
SEE = {"context": {"heard": expr("context.heard + [event.snapshot.context.n]")}}
AGAIN = {"target": "a", "reenter": True}


def send_to(to, event="PING", **options):
    return {"type": "xstate.sendTo", "to": to, "event": event, **options}


def parent(on=None, invoke=None, top=None, child=ECHO, **state):
    state = {
        "invoke": {"id": "k", "src": "echo", **(invoke or {})},
        "on": {**HEAR, "AGAIN": AGAIN, **(on or {})},
        **state,
    }
    return perdure.load(chart({"a": state}, context={"heard": []}, **(top or {})), actors={"echo": child})


def heard(machine, *moves):
    """The export has to do the same."""
    results = []
    for each in (machine, perdure.load(json.loads(draw(machine, "xstate")), actors={"echo": machine.child("echo")})):
        simulator = Simulator(each)
        for move in moves:
            simulator.advance(move) if isinstance(move, int) else simulator.send(move)
        results.append(simulator.snapshot.context["heard"])
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    "action",
    [
        send_to("k", {"type": "PING", "n": 1}),
        send_to("#_k", expr("event")),
        send_to("named", expr("event")),
        send_to({"system": "named"}, expr("event")),
        {"type": "xstate.sendTo", "params": {"actorRef": expr("'k'"), "event": expr("event"), "delay": 5}},
        {"type": "xstate.forwardTo", "to": "k"},
    ],
)
def test_each_spelling_reaches_the_child(action):
    machine = parent({"PING": {"actions": action}}, {"systemId": "named"})
    assert heard(machine, {"type": "PING", "n": 1}, 5) == [1]
    assert [each for each in check(machine) if each.rule == "no-receiver"] == []


def test_a_send_on_entry_is_worked_out_at_its_place_and_waits_for_the_start():
    ping = send_to("k", {"type": "PING", "n": expr("len(context.heard)")})
    entry = ["ping", {"type": "xstate.assign", "context": {"heard": ["later"]}}]
    assert heard(parent(entry=entry, top={"actions": {"ping": ping}})) == ["later", 0]


def test_the_machines_own_events_are_not_forwarded():
    machine = parent({"*": {"actions": {"type": "xstate.forwardTo", "to": "k"}}}, {"onSnapshot": {"guard": False}})
    assert heard(machine, {"type": "PING", "n": 1}) == [1]


def test_auto_forward_passes_on_what_is_sent_and_not_what_is_raised():
    machine = parent({"RAISE": {"actions": {"type": "xstate.raise", "event": "PING"}}}, {"autoForward": True})
    assert heard(machine, {"type": "PING", "n": 1}, "RAISE", {"type": "PING", "n": 2}) == [1, 2]


def test_a_parent_sees_the_first_snapshot_and_each_change():
    machine = parent({"PONG": {}}, {"autoForward": True, "onSnapshot": SEE})
    assert heard(machine, "PING", "IDLE", "PING", "AGAIN") == [0, 1, 2, 0]
    assert "snapshot" in draw(machine, "mermaid")


def test_a_snapshot_of_a_child_that_was_stopped_is_late():
    on = {"GO": {**AGAIN, "actions": []}, "PONG": {}}
    assert heard(parent(on, {"onSnapshot": SEE}, exit=send_to("k")), "GO") == [0, 0]


def test_a_spawn_may_be_watched_and_stopped_in_xstates_spelling():
    on = {
        "xstate.snapshot.w": SEE,
        "START": {"actions": {"type": "xstate.spawnChild", "src": "echo", "id": "w", "syncSnapshot": True}},
        "STOP": {"actions": {"type": "@xstate.stop", "id": "w"}},
        "GO": {"actions": send_to("w")},
        "PONG": {},
    }
    assert heard(parent(on), "START", "GO", "STOP", "GO") == [0, 1]


def test_two_running_children_cannot_share_a_system_id():
    machine = parent({"GO": {"actions": spawn("echo", systemId="s")}}, {"systemId": "s"})
    with pytest.raises(perdure.TransitionError, match="systemId 's' is running already"):
        Simulator(machine).send("GO")


@pytest.mark.parametrize("type", ["xstate.route", "xstate.watch", "xstate.snapshot.k"])
def test_an_outsider_cannot_pass_for_a_relative(type):
    with pytest.raises(perdure.DataError, match="reserved"):
        Simulator(parent()).send(type)


@pytest.mark.parametrize("later", [send("PING", {"child": "k"}, delay=100), send_to("k", delay=100)])
def test_a_delayed_send_is_for_the_child_that_ran_when_it_was_made(later):
    assert heard(parent({"GO": {"actions": later}}), "GO", 100) == [None]
    assert heard(parent({"GO": {"actions": later}}), "GO", "AGAIN", 100) == []
    assert heard(parent(exit=later), "AGAIN", 100) == []
    assert heard(parent(entry=later), 50, "AGAIN", 100) == [None]
    assert heard(parent(entry="later", top={"actions": {"later": later}}), 100) == [None]


@pytest.mark.parametrize("later", [send("PING", {"child": "k"}, delay=100), send_to("k", delay=100)])
def test_a_delayed_send_that_is_made_with_no_child_reaches_the_one_that_runs_by_then(later):
    states = {"before": {"entry": later, "on": {"GO": "a"}}, "a": parent().chart.document["states"]["a"]}
    machine = perdure.load(chart(states, context={"heard": []}), actors={"echo": ECHO})
    assert heard(machine, "GO", 100) == heard(machine, "GO", "AGAIN", 100) == [None]


@pytest.mark.parametrize("to", ["k", "s", {"system": "s"}])
def test_a_delayed_send_on_entry_is_for_the_child_of_that_entry(to):
    a = parent(invoke={"systemId": "s"}).chart.document["states"]["a"]
    passing = {"entry": send_to(to, delay=100), "invoke": a["invoke"], "always": "a"}
    assert heard(perdure.load(chart({"b": passing, "a": a}, context={"heard": []}), actors={"echo": ECHO}), 100) == []
    assert heard(parent(invoke={"systemId": "s"}, entry=passing["entry"]), 100) == [None]


def test_a_delayed_send_to_a_child_that_has_finished_misses_the_next():
    done = {"a": {"on": {"END": "b", "PING": {"actions": UP}}}, "b": {"type": "final"}}
    on = {"GO": {"actions": [send_to("k", delay=100), send_to("k", "END")]}}
    assert heard(parent(on, {"onDone": AGAIN}, child=perdure.load(chart(done, id="echo"))), "GO", 100) == []


def test_a_journal_verifies_if_its_delayed_send_was_not_marked_as_in_the_first_release(monkeypatch):
    machine = parent({"GO": {"actions": send("PING", {"child": "k"}, delay="1h")}})
    with perdure.Engine("sqlite://", [machine]) as engine:
        with monkeypatch.context() as released:
            released.setattr(Ledger, "is_for_running_child", lambda self, timer: False)
            engine.start(machine.id, "i")
            engine.send_many([("i", "GO"), ("i", "AGAIN")])
        assert (engine.verify().problems, engine.rebuild().repaired) == ({}, [])


def test_a_delayed_send_is_stored_as_it_always_was():
    snapshot = Simulator(parent(entry=send("PING", {"child": "k"}, delay=100))).snapshot
    timer = {"token": 2, "due": 100, "event": {"type": "PING"}, "to": "child", "target": "k"}
    assert snapshot.to_json()["timers"] == {"xstate.timer.#2": timer}


def test_a_send_to_nobody_is_warned_of():
    def fixes(machine):
        return [each.fix for each in check(machine) if each.rule == "no-receiver"]

    def sending(to):
        return perdure.load({"id": "child", "on": {"GO": {"actions": send_to(to)}}})

    assert fixes(parent(entry=send_to("kk"))) == ["did you mean 'k'?"]
    assert fixes(parent(entry=send_to("parent"))) == ["write '#_parent'"]
    assert fixes(parent(entry=send_to("k"), child=print)) == ["bind a machine to it"]
    assert fixes(parent(invoke={"onSnapshot": {}}, child=print)) == ["bind a machine to it"]
    assert fixes(parent(invoke={"systemId": "hub"}, child=sending("hub"))) == ["write {'system': 'hub'}"]
    assert fixes(parent(invoke={"systemId": "hub"}, child=sending({"system": "hubb"}))) == ["did you mean 'hub'?"]
    assert fixes(parent(invoke={"systemId": "hub"}, child=sending({"system": "hub"}))) == []
    assert fixes(parent(entry=[spawn("echo", id=expr("'w'")), send_to("w")])) == []
    assert fixes(parent({"GO": {**AGAIN, "actions": send_to("k")}}))[0].startswith("send it in the entry")
    assert (
        fixes(
            parent(
                {"GO": {**AGAIN, "actions": send_to("k", delay=1)}, "STAY": {"target": "a", "actions": send_to("k")}}
            )
        )
        == []
    )
    assert len(fixes(ECHO)) == 1
