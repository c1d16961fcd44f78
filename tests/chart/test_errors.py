import copy
from contextlib import suppress
from datetime import date

import pytest

import perdure
from perdure.errors import PerdureError
from perdure.testing import Simulator
from tests.chart.shorthand import assign, chart, expr, problems, raise_, row, send, spawn


def state(**config):
    return chart({"a": {"on": {}, **config}, "b": {}})


def table(*rows, **config):
    return {"states": {"a": config, "b": {}}, "transitions": list(rows)}


DOUBLING = {f"a{n}": [f"a{n + 1}", f"a{n + 1}"] for n in range(15)}
FAULTS = [
    (chart({"a": {"on": {}}}, contxt={}), "contxt: unknown key 'contxt'; did you mean 'context'?"),
    (chart({"a": {"on": {}}}, schemas={"event": {}}), "did you mean 'events'?"),
    (state(on={"GO": {"traget": "b"}}), "states.a.on.GO.traget: unknown key 'traget'; did you mean 'target'?"),
    (state(on={"GO": {"internal": False, "reenter": True}}), "'internal' is another name for 'reenter'"),
    (state(invoke={"src": "x", "each": [1], "systemId": "s"}), "'each' cannot go with"),
    (state(entry={"type": "xstate.forwardTo"}), "'to' is missing"),
    (state(entry={"type": "xstate.pure"}), "name an action, and bind a function to it"),
    (chart({"a": {}}, context="text"), "context: expected a mapping"),
    (state(on={"GO": {"guard": {"@code": "() => true"}}}), "'@code' is not supported"),
    (state(on={"GO": {"guard": expr("event.n === 1")}}), "write '==' for '==='"),
    (state(on={"GO": {"guard": {"type": "xstate.stateIn", "params": {"stateId": "#m.c"}}}}), "no state '#m.c'"),
    (state(on={"GO": {"target": ["a", "b"]}}), "cannot be active together"),
    (state(on={"GO": "x"}, initial="x", states={"x": {}}), "did you mean '.x'?"),
    (state(on={"jo*": "b"}), "not a wildcard"),
    (state(states={"x": {}}), "'initial' is missing; add initial: 'x'"),
    (state(type="finall"), "did you mean 'final'?"),
    (state(id="m.b"), "two states have the id"),
    (state(output=1), "belongs on a final state"),
    (state(context={}), "one context"),
    (state(timeout="1s"), "'onTimeout' is missing"),
    (state(after={"1 month": "b"}), "no fixed length"),
    (state(entry={"type": "@xstate.asign"}), "did you mean '@xstate.assign'?"),
    (state(entry={"type": "xstate.sendPerent"}), "did you mean '@xstate.sendParent'?"),
    (state(entry={"type": "notify", "param": {}}), "did you mean 'params'?"),
    (state(entry=send("X", "parnet")), "did you mean 'parent'?"),
    (state(entry={"type": "notify", "retry": {"max_retry": 1}}), "did you mean 'max_retries'?"),
    (state(invoke={"id": "x"}), "'src' is missing"),
    (state(invoke={"src": "x", "concurrency": 2}), "needs 'each'"),
    (state(invoke={"src": "x", "retry": -1}), "max_retries is -1"),
    (state(invoke=[{"src": "x", "id": "i"}, {"src": "y", "id": "i"}]), "two invokes"),
    (state(meta={"day": date(2030, 1, 1)}), "states.a.meta.day: value is a date"),
    (chart({"a": {}}, delays={"due": {"at": "2030-01-31T09:00"}}), "has no time zone"),
    (chart({"a": {}}, actions={"x": "y", "y": "x"}), "refers to itself"),
    (chart({"a": {}}, actions=DOUBLING), "expands to more than"),
    (table(row("a", "go", "bb")), "transitions[0].to: no state 'bb'; did you mean 'b'?"),
    (table(row("a", "go", guard="ok()")), "did you mean 'guards'?"),
    (table({"event": "go", "to": "b"}), "'from' is missing"),
    (table(row("a", "go", after="1s")), "either 'event' or 'after'"),
    (table(row("a", None, queued=True)), "needs an 'event'"),
    (table(row("a", "g*o")), "not a wildcard"),
    (table(row("a", "go", retryable="no")), "expected a boolean"),
    (table(row("a", "go", guards="ok(name.lower())")), "write lower(value, …)"),
    (table(entry="one(); two()"), "states.a.entry: cannot read"),
    (table(entry="count + 1"), "is not a call"),
    (table(chidren={}), "did you mean 'children'?"),
    ({"states": {"a": {}}, "transition": [row("a", "go")]}, "did you mean 'transitions'?"),
    ({"transitions": []}, "'states' is missing"),
]


@pytest.mark.parametrize(("document", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named_with_its_fix(document, message):
    assert message in str(problems(document)[0])


def test_the_list_of_problems_is_bounded():
    found = problems(state(on={f"E{n}": f"nowhere{n}" for n in range(1000)}))
    assert (len(found), found[-1].message) == (201, "stopped after 200 problems")


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


def damaged(document, junk=(None, True, -1, "", "x", [], [[]], {}, {"x": {}})):
    """The document with each of its values in turn replaced by each piece of junk."""
    for *path, last in places(document):
        for value in junk:
            result = inner = copy.deepcopy(document)
            for key in path:
                inner = inner[key]
            inner[last] = value
            yield result


EVERY_XSTATE_KEY = chart(
    {
        "a": {
            "initial": {"target": "x"},
            "states": {"x": {"type": "final", "output": 1}, "h": {"history": "deep", "target": "x"}},
            "entry": [assign(n="1"), raise_("R", delay=1, id="r"), spawn("s", id="s"), send("E", {"child": "s"})],
            "invoke": {"src": "f", "each": [1], "concurrency": 1, "failures": "collect", "retry": {"jitter": 0}},
            "after": {"due": {"guard": {"type": "xstate.not", "params": {"guard": "g"}}}},
            "on": {"GO": {"target": "b", "matches": {"k": 1}, "context": {"n": 2}, "reenter": True}},
            "exit": {"type": "@perdure.stop", "id": "s"},
            "defer": ["D"],
        },
        "b": {"choice": [{"when": expr("true"), "target": "a.h"}], "timeout": 1, "onTimeout": "a", "tags": ["t"]},
    },
    guards={"g": {"when": {"type": "xstate.stateIn", "params": {"stateValue": {"a": "x"}}}}},
    delays={"due": {"at": "now + 1"}},
    schemas={"input": "In"},
)
EVERY_TABLE_KEY = table(
    row(["a"], "GO", "b", guards=["k > 0"], actions=["assign(n=1)"], queued=True, retry=1),
    row("b", None, "a", after=expr("5")),
    children={"c": {"detached": True, "initial": "x", "states": ["x"]}, "d": {"states": {"y": {"final": True}}}},
)


@pytest.mark.parametrize("document", [EVERY_XSTATE_KEY, EVERY_TABLE_KEY], ids=["xstate", "table"])
def test_junk_anywhere_in_a_chart_raises_only_our_errors(document):
    ran = []
    for each in (document, *damaged(document)):
        with suppress(PerdureError):
            machine = perdure.load(each)
            snapshot, _ = machine.initial_transition(now=0)
            machine.transition(snapshot, {"type": "GO", "k": 1}, now=0)
            ran.append(each)
    assert ran[0] is document


def test_a_state_may_be_called_zero():
    document = {"initial": 0, "states": {0: {"on": {"UP": 1}}, 1: {"on": {"DOWN": {"target": 0}}}}}
    simulator = Simulator(perdure.load(document))
    assert [simulator.send(event).state for event in ("UP", "DOWN")] == ["1", "0"]


def test_an_xstate_chart_without_transitions_is_not_taken_for_a_table():
    assert Simulator(perdure.load(chart({"a": {"entry": assign(n="len('ab')")}}))).snapshot.context == {"n": 2}
