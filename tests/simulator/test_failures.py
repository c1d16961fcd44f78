import pytest

import perdure
from perdure.testing import Simulator
from tests.chart.shorthand import assign, chart, names


def boom():
    raise perdure.Failure("for good")


def test_an_action_that_fails_for_good_raises_and_ends_the_machine():
    b = {"entry": [boom, "later"], "invoke": {"src": "never"}, "after": {1: "a"}}
    states = {"a": {"on": {"GO": "b"}}, "b": b}
    simulator = Simulator(perdure.load(chart(states, invoke={"src": "running"})))
    with pytest.raises(perdure.Failure, match="for good"):
        simulator.send("GO")
    snapshot = simulator.advance("1h")
    assert (snapshot.state, snapshot.status, snapshot.error["message"]) == ("b", "error", "for good")
    assert (names(simulator), simulator.invocations) == (["boom"], [])


def test_a_child_whose_final_entry_fails_gives_its_parent_on_error():
    child = perdure.load(chart({"end": {"type": "final", "entry": boom}}, id="child"))
    work = {"invoke": {"src": child, "onDone": "fine", "onError": "failed"}}
    simulator = Simulator(perdure.load(chart({"a": {"on": {"GO": "work"}}, "work": work, "fine": {}, "failed": {}})))
    with pytest.raises(perdure.Failure, match="for good"):
        simulator.send("GO")
    assert simulator.snapshot.state == "failed"


def test_an_output_that_is_not_data_raises_and_ends_the_machine():
    states = {"a": {"on": {"GO": "b"}}, "b": {"invoke": {"src": "odd", "onError": "a"}}}
    simulator = Simulator(perdure.load(chart(states), actors={"odd": lambda: {1}}))
    with pytest.raises(perdure.DataError, match="the output of 'odd'"):
        simulator.send("GO")
    assert (simulator.snapshot.state, simulator.snapshot.status, simulator.invocations) == ("b", "error", [])


def test_a_timer_whose_transition_raises_changes_nothing_and_the_test_can_go_on():
    a = {"after": {5: {"target": "b", "actions": assign(n="1 / 0")}, 9: "c"}, "on": {"STAY": {"actions": "stay"}}}
    simulator = Simulator(perdure.load(chart({"a": a, "b": {}, "c": {}})))
    before = simulator.snapshot
    with pytest.raises(perdure.TransitionError):
        simulator.advance(7)
    assert (simulator.snapshot, simulator.now) == (before, 5)
    assert (simulator.send("STAY").state, simulator.advance(4).state) == ("a", "c")


def test_an_actor_that_a_dropped_effect_would_have_stopped_is_stopped_too():
    a = {"invoke": {"src": "waiting"}, "exit": boom, "on": {"GO": "b"}}
    simulator = Simulator(perdure.load(chart({"a": a, "b": {}})))
    with pytest.raises(perdure.Failure, match="for good"):
        simulator.send("GO")
    assert simulator.invocations == []


def test_a_machine_whose_final_entry_failed_has_a_snapshot_that_can_be_restored():
    machine = perdure.load(chart({"a": {"on": {"GO": "end"}}, "end": {"type": "final", "entry": boom}}))
    simulator = Simulator(machine)
    with pytest.raises(perdure.Failure, match="for good"):
        simulator.send("GO")
    restored = machine.restore(simulator.snapshot.to_json())
    assert (restored, restored.state, restored.status) == (simulator.snapshot, "end", "error")
