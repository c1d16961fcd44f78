from functools import partial, wraps

import pytest
from pydantic import BaseModel

import perdure
from perdure.analysis import check, shortest_paths
from perdure.testing import Simulator
from tests.chart.shorthand import chart, expr, row


def guarded(guard):
    return perdure.load(chart({"a": {"on": {"GO": {"target": "b", "guard": "ok"}}}, "b": {}}), guards={"ok": guard})


def test_a_transition_has_the_id_that_it_is_given_and_says_if_there_is_none():
    machine = guarded(lambda instance_id: instance_id == "j-1")
    snapshot, _ = machine.initial_transition()
    assert machine.transition(snapshot, "GO", instance_id="j-1")[0].state == "b"
    with pytest.raises(perdure.TransitionError, match="the host gave no id"):
        machine.transition(snapshot, "GO")


def test_a_child_has_its_own_id():
    child = perdure.load(chart({"end": {"type": "final", "output": expr("instance_id")}}, id="child"))
    states = {
        "a": {"invoke": {"id": "k", "src": "c", "onDone": "b"}},
        "b": {"type": "final", "output": expr("event.output")},
    }
    assert Simulator(perdure.load(chart(states), actors={"c": child}), instance_id="o-1").snapshot.output == "o-1:k:1"


def test_a_tables_field_of_that_name_comes_first():
    rows = [row("a", "GO", "b", actions=["assign(seen=instance_id)"])]
    machine = perdure.load({"states": {"a": {}, "b": {"final": True}}, "transitions": rows})
    assert Simulator(machine).send("GO").context == {"seen": "simulation"}
    assert Simulator(machine).send({"type": "GO", "instance_id": "i-7"}).context == {"seen": "i-7"}
    assert check(machine) == []
    assert shortest_paths(machine).states["b"].snapshot.context == {"seen": "simulation"}


def test_a_function_that_has_the_parameter_from_elsewhere_keeps_it():
    def is_mine(instance_id):
        return instance_id == "mine"

    @wraps(is_mine)
    def supplied(*args, **params):
        return is_mine(*args, instance_id="mine", **params)

    for guard in (partial(is_mine, instance_id="mine"), supplied, lambda instance_id="mine": is_mine(instance_id)):
        assert Simulator(guarded(guard)).send("GO").state == "b"


def test_a_typed_chart_has_it():
    class Job(BaseModel):
        id: str = ""

    job = perdure.Chart("job", Job)

    @job.state("a").on("GO")
    def note(context: Job, instance_id: str) -> None:
        context.id = instance_id

    assert Simulator(job, instance_id="j-1").send("GO").context == {"id": "j-1"}
