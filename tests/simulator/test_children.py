import pytest

import perdure
from perdure.errors import TransitionError
from perdure.testing import Simulator
from tests.chart.shorthand import assign, chart, expr, names, send, spawn

KEEP = {"target": "z", "actions": assign(result="get(event, 'output') or event.error")}
WORKER = perdure.load(
    chart(
        {
            "work": {
                "invoke": {"id": "step", "src": "step", "onDone": "z"},
                "after": {"1h": "z"},
                "on": {"PING": {"actions": send({"type": "PONG", "n": expr("context.n")}, "parent")}},
            },
            "z": {"type": "final", "entry": "finish", "output": expr("context.n * 2")},
        },
        id="worker",
        context={"n": expr("input.n")},
    )
)


def parent(a, input=None, **top):
    return Simulator(perdure.load(chart({"a": a, "z": {}}, **top), actors={"worker": WORKER}), input)


def invoke(**more):
    return {"id": "w", "src": "worker", "input": {"n": 4}, "onDone": KEEP, "onError": KEEP, **more}


def running(simulator):
    return [each.id for each in simulator.invocations]


def test_a_child_runs_on_the_same_clock_and_its_output_reaches_the_parent():
    simulator = parent({"invoke": invoke(src=WORKER)})
    assert running(simulator) == ["w", "w/step"]
    assert (simulator.advance("1h").context, names(simulator), running(simulator)) == ({"result": 8}, ["finish"], [])


def test_a_grandchilds_unhandled_failure_rises_to_the_first_handler():
    middle = perdure.load(chart({"a": {"invoke": {"id": "w", "src": WORKER, "input": {"n": 1}}}}, id="middle"))
    simulator = parent({"invoke": invoke(id="mid", src=middle)})
    assert simulator.reject("mid/w/step", OSError("down")).context["result"]["message"] == "down"


def test_a_child_that_cannot_start_fails_its_invoke():
    assert parent({"invoke": invoke(input={})}).snapshot.context["result"]["type"] == "TransitionError"


def test_a_parent_can_message_its_child_on_entry_and_get_a_reply():
    on = {"PONG": {"target": "z", "actions": assign(n="event.n")}}
    simulator = parent({"entry": send("PING", {"child": "w"}), "invoke": invoke(), "on": on})
    assert (simulator.snapshot.context, running(simulator)) == ({"n": 4}, [])
    simulator.advance("1h")
    assert names(simulator) == []


def test_child_machines_fan_out():
    simulator = parent({"invoke": invoke(each=[1, 2, 3], input={"n": expr("item")}, concurrency=2)})
    assert simulator.advance("1h").state == "a"
    assert simulator.resolve("step").context == {"result": [2, 4, 6]}


SPAWNER = {
    "HIRE": {"target": ".z", "actions": spawn("worker", id=expr("event.id"), input={"n": 1})},
    "FIRE": {"actions": {"type": "@perdure.stop", "id": expr("event.id")}},
    "ASK": {"actions": send("PING", {"child": expr("event.id")}, delay="1s")},
    "PONG": {"actions": "answered"},
    "xstate.done.actor.*": {"actions": assign(last="event.actorId")},
}


def test_spawned_children_outlive_states_and_are_messaged_and_stopped_by_id(caplog):
    simulator = parent({}, on=SPAWNER)
    for type, id in [("HIRE", "ann"), ("HIRE", "bob"), ("ASK", "ann"), ("ASK", "bob"), ("FIRE", "bob")]:
        simulator.send({"type": type, "id": id})
    assert running(simulator) == ["ann", "ann/step"]
    with pytest.raises(TransitionError, match="'ann' is running already"):
        simulator.send({"type": "HIRE", "id": "ann"})
    assert (simulator.advance("1h").context, names(simulator)) == ({"last": "ann"}, ["answered", "finish"])
    assert caplog.messages == ["Event 'PING' was not sent, because no child 'bob' is running"]


@pytest.mark.parametrize("more", [{}, {"each": [1]}])
def test_an_invoke_cannot_take_the_id_of_a_spawned_child(more):
    with pytest.raises(TransitionError, match="'w' is running already"):
        parent({"entry": spawn("worker", id="w"), "invoke": invoke(**more)})


@pytest.mark.parametrize(("detached", "actions"), [(False, []), (True, ["finish"])])
def test_only_a_detached_child_outlives_its_parent(detached, actions):
    simulator = parent({"entry": spawn("worker", input={"n": 1}, detached=detached), "on": {}})
    simulator.send("xstate.stop")
    assert (simulator.advance("1h").status, names(simulator)) == ("stopped", actions)


def test_messages_to_other_instances_are_kept_for_the_test():
    simulator = parent({"entry": send("HELLO", {"instance": expr("input")}), "on": {}}, "o-2")
    assert [(sent.target, sent.event) for sent in simulator.sent] == [("o-2", {"type": "HELLO"})]


def test_an_event_can_be_sent_to_a_child_machine_but_not_to_a_function():
    waiting = {"invoke": {"id": "kid", "src": "worker", "input": {"n": 2}}, "on": {"PONG": "answered"}}
    simulator = Simulator(perdure.load(chart({"waiting": waiting, "answered": {}}), actors={"worker": WORKER}))
    with pytest.raises(perdure.UsageError, match="takes no events"):
        simulator.send("PING", to="kid/step")
    with pytest.raises(perdure.UsageError, match="no actor 'kit'"):
        simulator.send("PING", to="kit")
    assert simulator.send("PING", to="kid").state == "answered"


def test_a_child_that_is_entered_again_starts_after_the_old_one_has_stopped_and_has_keys_of_its_own():
    calls = []

    def note(effect, event):
        calls.append((event["type"], effect.idempotency_key))

    child = perdure.load(chart({"a": {"entry": note, "on": {"BYE": {"actions": note}}}}, id="child"))
    again = {"target": "a", "reenter": True}
    a = {"invoke": {"id": "w", "src": child}, "exit": send("BYE", {"child": "w"}), "on": {"AGAIN": again}}
    parent(a).send("AGAIN")
    assert [key for _, key in calls] == ["simulation:w:1:0:0", "simulation:w:1:1:0", "simulation:w:2:0:0"]
    assert calls[1][0] == "BYE"
