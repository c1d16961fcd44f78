"""What XState 4, editors and other tools write."""

import json

import pytest
from jsonschema import Draft7Validator

import perdure
from perdure.analysis import check, draw
from perdure.core.definitions import binding_problems, from_definition
from perdure.durable.answers import unaided
from perdure.testing import Simulator
from tests.analysis.test_schema import SCHEMA
from tests.chart.shorthand import assign, chart, expr, names, problems, raise_

END = {"type": "final"}


def both(document, **functions):
    """The machine, and the one that its export gives."""
    Draft7Validator(SCHEMA).validate(document)
    machine = perdure.load(document, **functions)
    return machine, perdure.load(json.loads(draw(machine, "xstate")), **functions)


def warnings(document, rule, **functions):
    return [(each.path, each.fix) for each in check(perdure.load(document, **functions)) if each.rule == rule]


def test_xstate_4s_keys_mean_what_they_did():
    on = [
        {"event": "GO", "target": "b", "cond": {"type": "isAbove", "limit": 2}, "in": "#m.a"},
        {"event": "AGAIN", "target": "a", "internal": False},
        {"event": "STAY", "target": "a", "internal": True},
    ]
    states = {
        "a": {"onEntry": "enter", "onExit": "leave", "on": on},
        "b": {"on": {"": [{"target": "a", "cond": "never"}, "c"]}},
        "c": {"invoke": {"src": {"type": "echo"}, "data": {"n": 1}, "onDone": "d"}},
        "d": {**END, "data": expr("event.output")},
    }
    inert = {"predictableActionArguments": True, "preserveActionOrder": True, "schema": {}, "tsTypes": {}}
    guards = {"isAbove": lambda limit, event: event["n"] > limit, "never": lambda: False}
    for machine in both(chart(states, **inert), guards=guards, actors={"echo": lambda input: input}):
        simulator = Simulator(machine)
        for event in ("STAY", "AGAIN", {"type": "GO", "n": 2}):
            assert simulator.send(event).state == "a"
        assert names(simulator) == ["enter", "leave", "enter"]
        assert simulator.send({"type": "GO", "n": 3}).output == {"n": 1}


def test_an_editors_leftovers_change_nothing():
    final = {**END, "initial": "x", "states": {"x": {"entry": "never"}}}
    document = chart(
        {"a": {"type": "parallel", "initial": "p", "states": {"p": {}, "q": {}}, "on": {"E": "f"}}, "f": final}
    )
    simulator = Simulator(perdure.load(document))
    assert simulator.snapshot.state == "a.p,a.q"
    assert (simulator.send("E").status, simulator.snapshot.value, names(simulator)) == ("done", "f", [])
    assert warnings(document, "unreachable") == [("states.f.states", "remove them")]


def test_a_chart_with_no_id_is_also_called_as_xstate_calls_it():
    child = perdure.load(chart({"a": {"on": {"END": "b"}}, "b": END}, id="child"))
    end = {"type": "xstate.sendTo", "to": "0.(machine).a", "event": "END"}
    on = {"GO": {"actions": end}, "xstate.done.actor.0.(machine).a": "#(machine).b"}
    document = {"initial": "a", "states": {"a": {"invoke": {"src": "child"}, "on": on}, "b": {}}}
    machine = perdure.load(document, actors={"child": child})
    assert (machine.id, Simulator(machine).send("GO").state) == ("machine", "b")
    assert "no state '#(machine).b'" in str(problems({**document, "id": "m"})[0])


LONG = "{{({ input }) => ({\n" + "  field: input.field,\n" * 20 + "})}}"


@pytest.mark.parametrize(
    ("code", "name"),
    [("{{initialContext}}", "{{initialContext}}"), ("{{ initialContext }}", "initial_context"), (LONG, LONG)],
    ids=["whole", "inner", "long"],
)
def test_a_context_that_is_code_is_a_name_to_bind(code, name):
    document = chart({"a": {"on": {}}}, context=code)
    assert "nothing is bound to the function" in binding_problems(perdure.load(document))[0].message
    for machine in both(document, actions={name: lambda input: {"n": input + 1}}):
        assert Simulator(machine, 1).snapshot.context == {"n": 2}
    assert warnings(document, "code-as-text") == []


def test_code_is_a_name_in_guards_assignments_and_sends():
    actions = [
        {"type": "xstate.assign", "assignment": {"n": "{{ctx => ctx.n + 1}}", "kept": "text"}},
        {"type": "xstate.assign", "assignment": "{{more}}"},
        {"type": "xstate.log", "expr": "{{more}}"},
        {"type": "xstate.send", "event": "{{next()}}", "id": "", "delay": 0},
    ]
    document = chart({"a": {"on": {"GO": {"guard": LONG, "actions": actions}, "NEXT": "b"}}, "b": {}}, context={"n": 1})
    functions = {
        "ctx => ctx.n + 1": lambda context: context["n"] + 1,
        "more": lambda: {"m": 1},
        "next()": lambda: "NEXT",
    }
    for machine in both(document, actions=functions, guards={LONG: lambda: True}):
        snapshot = Simulator(machine).send("GO")
        assert (snapshot.state, snapshot.context) == ("b", {"n": 2, "kept": "text", "m": 1})


def test_code_that_has_always_been_text_stays_text_with_a_warning():
    entry = {"type": "xstate.assign", "params": {"n": "{{ context.n + 1 }}", "greeting": "Hello {{name}}"}}
    document = chart({"a": {"entry": entry, "on": {}}})
    assert Simulator(perdure.load(document)).snapshot.context["n"] == "{{ context.n + 1 }}"
    assert [path for path, _ in warnings(document, "code-as-text")] == ["states.a.entry.params.n"]
    assert check(perdure.load({**document, "meta": {"noqa": "code-as-text"}})) == []


@pytest.mark.parametrize("name", ["PT1H", "PT30D", "2 hours", "2faTimeout"])
def test_a_delay_that_is_bound_comes_before_the_duration_that_its_name_spells(name):
    states = {"a": {"after": {name: "b"}}, "b": {"entry": raise_("E", delay=name), "on": {"E": "c"}}, "c": END}
    machine, exported = both(chart(states), delays={name: 1000})
    for each in (machine, exported, from_definition(machine.definition, machine)):
        simulator = Simulator(each)
        assert [simulator.advance(step).state for step in (999, 1, 1000)] == ["a", "b", "c"]


def test_a_duration_that_is_not_bound_keeps_its_definition():
    document = chart({"a": {"after": {"PT1H": "b"}}, "b": END})
    stored, bound = perdure.load(document), perdure.load(document, delays={"PT1H": 1000})
    assert json.loads(stored.definition)["shadowed"] == [] and stored.hash != bound.hash
    assert Simulator(from_definition(stored.definition, bound)).advance("59m").state == "a"
    assert "of fixed length" in binding_problems(perdure.load(chart({"a": {"after": {"P1M": "a"}}})))[0].fix


def test_expressions_in_javascript_are_warned_of():
    def found(guard, **top):
        return warnings(chart({"a": {"on": {"E": {"guard": guard}}}}, context={"items": []}, **top), "javascript")

    assert [path for path, _ in found(expr("context.items"), **{"@exprLang": "js"})] == ["['@exprLang']"]
    assert "remove '@lang'" in found({**expr("context.items"), "@lang": "js"})[0][1]
    assert found(expr("context.items.length > 0"))[0][1] == "write len(context.items)"
    assert found(expr("event.items.length > 0"))[0][1].startswith("write len(event.items)")
    assert found(expr("event.length > 0 and event.parcel['length'] > 0")) == []
    assert found(expr("event.parcel.length > 0"), **{"@exprLang": "python"}) == found("ok", **{"@exprLang": "js"}) == []


INNER = {"entry": assign(n="1"), "initial": "x", "states": {"x": {}}}


@pytest.mark.parametrize(
    ("state", "transition", "is_4", "warns"),
    [
        ({"after": {100: "b"}}, "a", False, True),
        ({"invoke": {"src": "f"}}, {"target": "#m.a"}, False, True),
        ({"after": {100: "b"}}, {"target": "a", "reenter": False}, False, False),
        ({"after": {100: "b"}}, {"target": "a", "internal": False}, True, False),
        ({"entry": "count"}, "a", False, False),
        ({"entry": "count"}, "a", True, True),
        (INNER, "a.x", True, True),
        (INNER, ".x", True, False),
        (INNER, [".x"], True, False),
        ({"entry": {"type": "xstate.assign", "assignment": {"n": 1}}}, "a", False, True),
        ({}, "a", True, False),
    ],
)
def test_a_self_transition_that_xstate_4_would_reenter_is_warned_of(state, transition, is_4, warns):
    document = chart({"a": {**state, "on": {"E": transition}}, "b": END}, **({"tsTypes": {}} if is_4 else {}))
    assert [path for path, _ in warnings(document, "xstate-4")] == ["states.a.on.E"] * warns


def test_what_only_xstate_4_runs_is_warned_of():
    document = chart({"a": {"activities": ["beep"], "on": {"done.invoke.job": "b"}}, "b": END})
    assert [fix for _, fix in warnings(document, "xstate-4")] == ["invoke them", "write 'xstate.done.actor.job'"]


def test_xstate_6s_stop_is_the_stop_event():
    machine = perdure.load(chart({"a": {"on": {"*": {}, "SAY": {"actions": raise_(expr("event.what"))}}}}))
    snapshot, _ = machine.initial_transition()
    assert machine.transition(snapshot, {"type": "@xstate.stop"})[0].status == "stopped"
    with pytest.raises(perdure.DataError, match="reserved"):
        Simulator(machine).send("@xstate.stop", strict=True)
    with pytest.raises(perdure.TransitionError, match="reserved"):
        Simulator(machine).send({"type": "SAY", "what": "@xstate.stop"})
    assert Simulator(machine).send("@xstate.stop").status == "stopped"


def test_a_chart_that_names_xstate_6s_stop_takes_it_as_an_event():
    named = {"on": {"@xstate.stop": "b", "SAY": {"actions": raise_("@xstate.stop")}}}
    for state, expected in ((named, ("b", "active")), ({"on": {}}, ("a", "stopped"))):
        machine = perdure.load(chart({"a": state, "b": {}}))
        with perdure.Engine("sqlite://", [machine]) as engine:
            sent = engine.send("i", "@xstate.stop", start=machine.id).snapshot
            assert engine.verify().problems == {}
        replayed = unaided(machine, machine.initial_transition()[0], {"type": "@xstate.stop"}, 0, False, "i").snapshot
        for snapshot in (sent, replayed, Simulator(machine).send("@xstate.stop")):
            assert (snapshot.state, snapshot.status) == expected
    assert Simulator(perdure.load(chart({"a": named, "b": {}}))).send("SAY").state == "b"


@pytest.mark.parametrize("path", ["r.on", {"r": "on"}])
def test_in_starts_at_the_grandparent(path):
    def region(*keys, **first):
        return {"initial": keys[0], "states": {keys[0]: first, keys[1]: {}}}

    inner = {"r": region("on", "off"), "q": region("a", "b", on={"X": {"target": "b", "in": path}})}
    document = {"type": "parallel", "states": {"r": region("off", "on"), "p": {"type": "parallel", "states": inner}}}
    for machine in both(document):
        assert Simulator(machine).send("X").matches("p.q.b")


def test_a_list_of_transitions_keeps_its_order():
    on = [{"event": "*", "target": "w", "cond": expr("event.wild")}, {"event": "X", "target": "x"}]
    for machine in both(chart({"a": {"on": on}, "w": {}, "x": {}})):
        assert [Simulator(machine).send({"type": "X", "wild": wild}).state for wild in (True, False)] == ["w", "x"]


@pytest.mark.parametrize("activity", ["k", {"id": "k"}])
def test_xstate_4s_written_out_actions_and_guards(activity):
    actions = [{"type": "notify", "msg": "hi"}, {"type": "xstate.stop", "activity": activity}]
    on = {"X": {"cond": {"type": "xstate.guard", "name": "ok"}, "actions": actions}}
    loaded = perdure.load(chart({"a": {"invoke": {"id": "k", "src": "f"}, "on": on}}), guards={"ok": lambda: True})
    Draft7Validator(SCHEMA).validate(chart({"a": {"entry": actions[1], "on": {}}}))
    for machine in both(json.loads(draw(loaded, "xstate")), guards={"ok": lambda: True}):
        simulator = Simulator(machine)
        simulator.send("X")
        assert ([each.params for each in simulator.actions], simulator.invocations) == ([{"msg": "hi"}], [])
    assert "unknown key 'parms'" in str(problems(chart({"a": {"entry": {"type": "notify", "parms": {}}, "on": {}}}))[0])


def test_what_is_read_as_it_always_was_but_may_surprise_is_warned_of():
    entry = {"type": "xstate.assign", "params": {"assignment": {"n": 1}}}
    on = dict.fromkeys(["error.platform", "done.invoke", "error.execution", "done.invoked"], "b")
    document = chart({"a": {"entry": entry, "on": on, "after": {"1000": "b"}}, "b": END})
    assert Simulator(perdure.load(document)).snapshot.context == {"assignment": {"n": 1}}
    assert {fix.split("'")[1] for _, fix in warnings(document, "xstate-4")} == {
        "context",
        "xstate.error.actor.*",
        "xstate.done.actor.*",
        "xstate.error.*",
    }
    assert [fix for _, fix in warnings(document, "never-taken", delays={"1000": 5})] == ["give the delay a name"]
    assert "is not a duration" in str(problems(chart({"a": {"after": {"5secnds": "a"}}}))[0])
