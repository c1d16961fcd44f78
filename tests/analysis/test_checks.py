import pytest

import perdure
from perdure.analysis import check
from perdure.analysis.reach import Reach
from perdure.analysis.tree import transitions_of
from perdure.chart.data import path_text
from perdure.testing import Simulator
from tests.conformance.traces import TRACES, each_trace

END = {"type": "final"}
COUNT = {"n": {"@expr": "context.n + 1"}}
FEW = {"@expr": "context.n < 3"}


def compound(**states):
    return {"initial": next(iter(states)), "states": states}


def parallel(**states):
    return {"type": "parallel", "states": states}


def found(chart, **options):
    return sorted((each.rule, each.path) for each in check(perdure.load(chart), **options))


@each_trace
def test_nothing_that_xstate_did_is_reported(trace):
    machine = perdure.load(trace.chart)
    findings, done = check(machine), set(trace.steps[-1].actions_so_far)
    unreachable = tuple(f"{each.path}." for each in findings if each.rule == "unreachable")
    never = {each.path for each in findings if each.rule in ("never-taken", "beaten-timer")}
    active = set().union(*(machine.program.configurations.of_value(s.expected["value"]).active for s in trace.steps))
    for state in machine.chart.states:
        if state.index in active or any(getattr(act, "name", None) in done for act in state.entry):
            assert not f"{path_text(state.place)}.".startswith(unreachable)
        for transition in transitions_of(state):
            if any(getattr(act, "name", None) in done for act in transition.actions):
                assert path_text(transition.place) not in never


def test_the_traces_have_faults_to_be_wrong_about():
    rules = {each.rule for trace in TRACES for each in check(perdure.load(trace.chart))}
    assert {"unreachable", "never-taken", "beaten-timer"} <= rules


@pytest.mark.parametrize(
    ("state", "place", "cause"),
    [
        ({"on": {"GO": ["end", "end"]}}, "on.GO[1]", "earlier one is always"),
        ({"on": {"GO": [{"target": "end", "guard": FEW}] * 2}}, "on.GO[1]", "same guard"),
        ({"on": {"GO": [{"guard": {"@expr": "1 > 2"}}, "end"]}}, "on.GO[0]", "always false"),
        ({"on": {"GO": [{"guard": "never"}, "end"]}}, "on.GO[0]", "always false"),
        ({"always": "end", "on": {"GO": "end"}}, "on.GO", "left at once"),
        ({**compound(x={}), "onDone": "end", "on": {"GO": "end"}}, "onDone", "never finishes"),
        ({**parallel(x=compound(f=END), y={}), "onDone": "end", "on": {"GO": "end"}}, "onDone", "never finishes"),
        ({**compound(x={"on": {"GO": {}}}), "on": {"GO": "end", "QUIT": "end"}}, "on.GO", "states inside"),
    ],
)
def test_a_transition_that_is_never_taken(state, place, cause):
    [only] = check(perdure.load({**compound(a=state, end=END), "guards": {"never": False}}))
    assert (only.rule, only.path) == ("never-taken", f"states.a.{place}")
    assert cause in only.message


def test_a_function_replaces_a_declared_guard():
    chart = {**compound(a={"on": {"GO": {"target": "end", "guard": "open"}}}, end=END), "guards": {"open": False}}
    assert ("unreachable", "states.end") in found(chart)
    assert check(perdure.load(chart, guards={"open": lambda: True})) == []


def test_a_state_that_only_shallow_history_enters_is_reachable():
    inner = compound(start={"on": {"IN": "deep.second"}}, deep=compound(first={}, second={}), back={"type": "history"})
    chart = compound(a={**inner, "on": {"OUT": "b"}}, b={"on": {"BACK": "a.back"}})
    simulator = Simulator(perdure.load(chart))
    assert [simulator.send(event).state for event in ("IN", "OUT", "BACK")][-1] == "a.deep.first"
    assert found(chart) == []


def test_dead_ends():
    assert found(compound(a={"on": {"GO": "b"}}, b={})) == [("dead-end", "states.b")]
    region = compound(x={"on": {"GO": "y"}}, y={})
    assert found(parallel(one=region, two={})) == [("dead-end", "states.one.states.y")]
    assert found(compound(both=parallel(one=region, two={"on": {"QUIT": "#end"}}), end={**END, "id": "end"})) == []


@pytest.mark.parametrize(
    ("states", "severity"),
    [
        ({"a": {"always": "b"}, "b": {"always": "a"}}, "error"),
        ({"a": {"always": {"context": COUNT}}}, "error"),
        ({"a": {"always": {"target": "b", "guard": FEW}}, "b": {"always": "a"}}, "warning"),
        ({"a": {"always": {"target": "b", "guard": FEW}}, "b": {"always": {"target": "a", "context": COUNT}}}, None),
        ({"a": {"always": {"actions": "note"}}}, None),
    ],
)
def test_a_loop_is_reported_when_it_does_not_settle(states, severity):
    machine = perdure.load({**compound(**states), "context": {"n": 0}})
    assert [(each.rule, each.severity) for each in check(machine)] == [("eventless-loop", severity)] * bool(severity)
    if severity:
        with pytest.raises(perdure.LoopError):
            machine.initial_transition()
    else:
        assert machine.initial_transition()[0].state == "a"


def test_an_error_path_may_be_above_or_beside_the_invoke():
    working = {"invoke": {"src": "work"}}
    assert found(parallel(a=working, b={})) == [("no-error-path", "states.a.invoke")]
    assert found({**parallel(a=working, b={}), "onError": {}}) == []
    assert found(parallel(a=working, b={"onError": {}})) == []
    assert found(compound(a={**working, "on": {"GO": "b"}}, b={"onError": {}})) == [
        ("no-error-path", "states.a.invoke")
    ]


def test_a_target_in_a_sibling_region_restarts_the_timer_and_is_reported():
    left = compound(waiting={"after": {"10s": "late"}, "on": {"POKE": "#poked"}}, late=END)
    chart = parallel(left=left, right=compound(idle={}, poked={**END, "id": "poked"}))
    assert found(chart) == [("restarts-regions", "states.left.states.waiting.on.POKE")]
    simulator = Simulator(perdure.load(chart))
    simulator.advance("9s")
    simulator.send("POKE")
    assert simulator.advance("9s").matches("left.waiting")


def test_tables_and_children_are_checked():
    rows = [{"from": "x", "event": "go", "to": "y"}]
    good = {"states": {"x": {}, "y": {"final": True}}, "transitions": rows}
    bad = {**good, "transitions": rows * 2, "detached": True}
    table = {"states": {"a": {"children": {"good": good, "bad": bad}}}, "transitions": []}
    assert found(table) == [("never-taken", "states.a.children.bad.transitions[1]")]
    child = perdure.load({"id": "child", **compound(a=END, lost=END)})
    [only] = check(perdure.load(compound(a={"invoke": {"src": child, "onError": {}}})))
    assert (only.file, only.rule) == ("child", "unreachable")


def test_unbound_names_count_only_when_asked():
    chart = compound(a={**END, "entry": "greet"})
    assert found(chart) == []
    assert found(chart, require_functions=True) == [("unbound", "states.a.entry")]


def test_a_long_chart_and_one_with_countless_configurations():
    chain = {f"s{n}": {"on": {"GO": f"s{n + 1}"}} for n in range(10_000)}
    assert found(compound(**chain, s10000=END, lost=END)) == [("unreachable", "states.lost")]
    tree = compound(up={"on": {"FLIP": "down"}}, down={"on": {"FLIP": "up"}})
    for _ in range(10):
        tree = parallel(left=tree, right=tree)
    machine = perdure.load(tree)
    assert check(machine) == []
    assert len(Reach(machine).entered) == len(machine.chart.states)
