import json
import random
from contextlib import suppress

import pytest

import perdure
from perdure.chart import data
from perdure.core.definitions import from_definition
from perdure.core.snapshot import next_timer
from perdure.errors import PerdureError, SnapshotError, TransitionError
from tests.chart.shorthand import assign, chart, expr, raise_, row, spawn
from tests.chart.test_errors import damaged


def round_trip(machine, snapshot):
    return machine.restore(json.loads(json.dumps(snapshot.to_json())))


def after(machine, *events):
    snapshot, _ = machine.initial_transition(now=0)
    for event in events:
        snapshot, _ = machine.transition(round_trip(machine, snapshot), event, now=0)
    return snapshot


@pytest.mark.parametrize(("kind", "state"), [("shallow", "on.b.x"), ("deep", "on.b.y")])
def test_history_survives_a_json_round_trip(kind, state):
    b = {"initial": "x", "states": {"x": {"on": {"NEXT": "y"}}, "y": {}}}
    on = {"initial": "a", "states": {"a": {"on": {"NEXT": "b"}}, "b": b, "h": {"history": kind}}, "on": {"OFF": "off"}}
    machine = perdure.load(chart({"on": on, "off": {"on": {"ON": "on.h"}}}))
    assert after(machine, "NEXT", "NEXT", "OFF", "ON").state == state


def test_a_parent_with_children_and_grandchildren_survives_any_number_of_round_trips():
    machines = [perdure.load(chart({"a": {"after": {5: "z"}}, "z": {"type": "final", "output": 7}}))]
    for _ in range(2):
        states = {"a": {"invoke": {"src": "below", "onDone": "z"}}, "z": {"type": "final", "output": 7}}
        machines.append(perdure.load(chart(states), actors={"below": machines[-1]}))
    output = None
    for machine in machines:
        first, (effect,) = machine.initial_transition(now=0)
        snapshot = first
        for _ in range(5):
            snapshot = round_trip(machine, snapshot)
            effect = machine.restore_effect(data.check(effect.to_json(), "effect"))
        assert snapshot.to_json() == first.to_json()
        output = machine.transition(snapshot, effect.done(output) if output else effect.event)[0].output
        assert output == 7


BUSY = perdure.load(
    chart(
        {
            "a": {"initial": "x", "states": {"x": {}, "y": {}, "h": {"type": "history"}}, "on": {"GO": "b"}},
            "b": {
                "type": "parallel",
                "states": {"p": {}, "q": {}},
                "entry": [raise_("LATER", delay=5, id="later"), spawn("job", id="side")],
                "invoke": {"id": "all", "src": "job", "each": [1, 2], "concurrency": 1, "onDone": "a.h"},
                "after": {"due": {"actions": assign(n="1")}},
                "defer": "WAIT",
            },
            "z": {"type": "final"},
        },
        version="3",
        delays={"due": {"at": "now + 9"}},
    )
)
SAVED = after(BUSY, "GO", "WAIT").to_json()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format": 2}, "format 2"),
        ({"chart": "other"}, "of chart 'other'"),
        ({"value": "bb"}, "version '3': 'm' has no state 'bb'; did you mean 'b'?"),
        ({"value": {"b": "p"}}, "needs 2 of its states active"),
        ({"value": {"a": "x", "z": {}}}, "needs 1 of its states active"),
        ({"value": {"a": "h"}}, "no state 'h'"),
        ({"value": {"a": "x"}}, "no active state has"),
        ({"value": "z"}, "cannot be active in 'z'"),
        ({"status": "done"}, "cannot be done"),
        ({"context": []}, "'context' cannot be a list"),
        ({"context": {"x": float("nan")}}, "context.x is nan"),
        ({"serial": 0}, "token"),
        ({"fans": {}}, "belongs to no invoke"),
        ({"history": {"m.a.h": ["m.z"]}}, "not in 'm.a'"),
        ({"history": {"m.a.h": ["m.a.x", "m.a.y"]}}, "cannot be active together"),
        ({"released": 1}, "points at no event"),
        ({"extra": 1}, "'extra' is unknown"),
    ],
)
def test_restore_refuses_an_illegal_snapshot(change, reason):
    with pytest.raises(SnapshotError, match=reason):
        BUSY.restore({**SAVED, **change})


def finish(snapshot):
    while timer := next_timer(snapshot):
        snapshot, _ = BUSY.transition(snapshot, timer[1], now=timer[0])
    for id in ("all[0]", "all[1]"):
        snapshot, _ = BUSY.transition(snapshot, {"type": f"xstate.done.actor.{id}", "output": 1}, now=9)
    return BUSY.transition(snapshot, "xstate.stop")[0].state


def test_junk_anywhere_in_a_snapshot_raises_only_our_errors():
    assert finish(BUSY.restore(SAVED)) == "a.x"
    for saved in (None, json.dumps(SAVED), *damaged(SAVED)):
        with suppress(PerdureError):
            finish(BUSY.restore(saved))


def test_a_snapshot_shares_nothing_with_its_saved_form():
    saved = json.loads(json.dumps(SAVED))
    snapshot = BUSY.restore(saved)
    saved["deferred"][0]["type"] = snapshot.to_json()["deferred"][0]["type"] = "CHANGED"
    assert snapshot.to_json() == SAVED


def fickle_xstate(chance):
    def start():
        return {"n": chance()}

    def roll(context):
        return {"n": context["n"] + chance()}

    a = {
        "entry": {"type": "note", "params": {"n": chance}},
        "on": {"GO": [{"guard": "lucky", "target": "b"}, {"actions": {"type": "@xstate.assign", "context": roll}}]},
        "after": {"soon": "b", "fixed": "b", "due": "b"},
    }
    b = {"always": {"guard": "declared", "target": "a"}, "on": {"GO": "a"}, "invoke": {"src": "job", "input": chance}}
    document = chart({"a": a, "b": b}, context=start, guards={"declared": expr("false")}, delays={"fixed": 1})
    guards = {"lucky": lambda: chance() < 0.4, "declared": lambda: chance() < 0.5}
    delays = {"soon": lambda: chance() * 99, "fixed": 0, "due": lambda context: {"at": context["n"] * 99}}
    return perdure.load(document, guards=guards, delays=delays)


def fickle_table(chance):
    side = {"detached": True, "states": ["x"], "transitions": [row("x", "GO", guards="lucky()", actions="log(1)")]}
    rows = [row("a", "GO", "b", guards="len(id)", actions="assign(n=1)"), row("b", "GO", "a", guards="not lucky()")]
    guards = {"lucky": lambda: chance() < 0.5, "len": lambda value: chance() < 0.5}
    document = {"states": {"a": {"children": {"side": side}}, "b": {}}, "transitions": rows}
    return perdure.load(document, guards=guards, actions={"assign": lambda n: None, "log": lambda n: None})


@pytest.mark.parametrize(
    "build", [fickle_xstate, fickle_table, lambda chance: fickle_table(chance).child("machine.a.side")]
)
def test_the_definition_and_the_recorded_answers_repeat_a_run_with_no_function(build):
    source = random.Random(1)

    def chance():
        return source.random()

    machine = build(chance)
    bare = from_definition(machine.definition)
    assert bare.hash == machine.hash
    first = machine.begin({"id": "i"}, 0)
    again = bare.begin({"id": "i"}, 0, replay=data.loads(data.dumps(first.answers)))
    for now in range(40):
        assert (again.snapshot, again.effects, again.outcome) == (first.snapshot, first.effects, first.outcome)
        first = machine.step(first.snapshot, {"type": "GO"}, now)
        again = bare.step(again.snapshot, {"type": "GO"}, now, replay=data.loads(data.dumps(first.answers)))
    assert again.snapshot.context["id"] == "i"


def test_a_replay_with_an_answer_missing_is_an_error():
    bare = from_definition(fickle_xstate(lambda: 0.5).definition)
    with pytest.raises(TransitionError, match="no answer for 'start'"):
        bare.begin(None, 0, replay=[])


def test_a_stored_definition_takes_todays_functions_but_keeps_what_its_names_meant():
    document = chart({"a": {"after": {"kept": {}, "bound": {}}}}, delays={"kept": 1, "bound": 2})
    stored = perdure.load(document, delays={"bound": 3}).definition
    rebuilt = from_definition(stored, perdure.load(document, delays={"kept": 4, "bound": 0}))
    assert [timer.delay for timer in rebuilt.initial_transition()[1]] == [1, 0]
