import asyncio
import json

import pytest

import perdure
from perdure.durable import (
    DurableExecutionCancelledError,
    DurableExecutionResumeError,
    UnsupportedOperationError,
    create_durable,
)
from tests.conformance.traces import TRACES

CHART = {
    "id": "order",
    "initial": "open",
    "context": {"n": 0},
    "states": {
        "open": {"entry": ["note", "note"], "defer": "SHIP", "on": {"PAY": "paid", "NOTE": {"actions": "note"}}},
        "paid": {"on": {"SHIP": {"target": "shipped", "actions": "note"}}},
        "shipped": {"type": "final", "output": {"@expr": "context.n"}},
    },
}


class Host:
    """Takes its events from a list, and notes what it is asked to do."""

    def __init__(self, *events, chart=CHART, **options):
        self.events, self.trail, self.keys = list(events), [], []
        actions = {"note": lambda effect, deps: self.keys.append((effect.idempotency_key, deps))}
        self.machine = perdure.load(chart, actions=actions)
        callbacks = {"execute_action": self.execute_action, "wait_for_event": self.wait_for_event}
        self.durable = create_durable(self.machine, **{**callbacks, **options})

    def execute_action(self, action, meta, runtime):
        self.trail.append(meta.id)
        return action.execute(runtime)

    async def wait_for_event(self, meta):
        self.trail.append(meta.id)
        return self.events.pop(0)

    def run(self, input=None):
        return asyncio.run(self.durable.run(input))


def test_every_transition_takes_an_index_and_a_released_event_needs_no_wait():
    host = Host("UNKNOWN", "NOTE", "SHIP", "PAY", execution_id="x", deps="deps")
    assert host.run({"n": 7}) == 7
    assert host.trail == ["0:0", "0:1", "event:0", "event:1", "2:0", "event:2", "event:3", "5:0"]
    assert host.keys == [(f"x:{id}", "deps") for id in ("0:0", "0:1", "2:0", "5:0")]


def test_run_raises_when_the_machine_is_stopped_or_fails():
    with pytest.raises(DurableExecutionCancelledError):
        Host("xstate.stop").run()
    inbox = []
    runtime = {"start_actor": lambda actor: inbox.append(actor.failed({"type": "Broken", "message": "m", "data": 1}))}
    host = Host(chart={"invoke": {"src": "x"}}, runtime=lambda *_: runtime, wait_for_event=lambda _: inbox.pop())
    with pytest.raises(perdure.Failure, match="m") as failure:
        host.run()
    assert (failure.value.type, failure.value.data) == ("Broken", 1)


def test_run_starts_only_a_fresh_execution():
    used = Host()
    used.durable.initial_transition()
    for host in (used, Host(transition_index=3)):
        with pytest.raises(DurableExecutionResumeError):
            host.run()
        assert host.trail == []


@pytest.mark.parametrize("index", [-1, 1.5, "2", True])
def test_a_bad_index_is_refused(index):
    with pytest.raises(perdure.UsageError, match="transition_index"):
        Host(transition_index=index)


def test_the_explicit_loop_resumes_from_a_checkpoint_after_every_transition():
    events, trail, saved, index = ["UNKNOWN", "NOTE", "SHIP", "PAY"], [], None, 0

    async def step(host):
        if saved is None:
            snapshot, effects = host.durable.initial_transition()
        else:
            snapshot = host.machine.restore(json.loads(saved))
            snapshot, effects = host.durable.transition(snapshot, await host.durable.wait_for_event(snapshot))
        await host.durable.execute_effects(effects)
        return json.dumps(snapshot.to_json())

    while saved is None or json.loads(saved)["status"] == "active":
        host = Host(*events, transition_index=index)
        saved, index, events = asyncio.run(step(host)), host.durable.next_transition_index, host.events
        trail += host.trail
    whole = Host("UNKNOWN", "NOTE", "SHIP", "PAY")
    whole.run()
    assert trail == whole.trail


BUSY = {
    "initial": "a",
    "states": {
        "a": {
            "entry": [{"type": "@xstate.emit", "event": "E"}, {"type": "@perdure.send", "event": "S", "to": "parent"}],
            "after": {"1s": "b"},
            "invoke": {"src": "x"},
            "on": {"GO": "b"},
        },
        "b": {"type": "final"},
    },
}
OPERATIONS = ["emit_event", "send_event", "schedule_timer", "start_actor", "cancel_timer", "stop_actor"]


def test_operations_go_to_the_runtime_of_their_own_effect_and_not_to_execute_action():
    done = []

    class Runtime:
        def __init__(self, meta):
            self.meta = meta

        def __getattr__(self, name):
            async def operation(effect):
                done.append((self.meta.id, name, effect.kind))

            return operation

    async def runtime(meta, effect):
        return Runtime(meta)

    host = Host("GO", chart=BUSY, runtime=runtime)
    host.run()
    assert done == list(zip(["0:0", "0:1", "0:2", "0:3", "1:0", "1:1"], OPERATIONS, OPERATIONS, strict=True))
    assert host.trail == ["event:0"]


@pytest.mark.parametrize("missing", OPERATIONS)
def test_an_operation_that_the_runtime_lacks_raises(missing):
    runtime = {name: lambda effect: None for name in OPERATIONS if name != missing}
    with pytest.raises(UnsupportedOperationError, match=missing):
        Host("GO", chart=BUSY, runtime=lambda meta, effect: runtime).run()


@pytest.mark.parametrize("kind", [RuntimeError, type("Interrupt", (BaseException,), {})])
@pytest.mark.parametrize("callback", ["execute_action", "wait_for_event", "runtime"])
def test_what_a_host_raises_passes_through_untouched(callback, kind):
    raised = kind()

    def interrupt(*arguments):
        raise raised

    with pytest.raises(kind) as caught:
        Host(**{callback: interrupt}).run()
    assert caught.value is raised


def test_an_action_can_be_run_elsewhere_by_its_name():
    chart, ran = {"context": {"a": 1}, "entry": {"type": "mail", "params": {"to": "x"}}}, []
    durable = create_durable(perdure.load(chart), execute_action=print, wait_for_event=print, execution_id="e")
    wire = json.loads(json.dumps(durable.initial_transition()[1][0].to_json()))
    elsewhere = perdure.load(chart, actions={"mail": lambda to, context: ran.append((to, context))})
    elsewhere.restore_effect(wire["effect"]).execute()
    assert (wire["idempotency_key"], ran) == ("e:0:0", [("x", {"a": 1})])


def test_time_comes_from_the_host_or_is_an_error():
    chart = {"initial": "end", "states": {"end": {"type": "final", "output": {"@expr": "now"}}}}
    assert Host(chart=chart, now=lambda: 42).run() == 42
    with pytest.raises(perdure.TransitionError, match="time"):
        Host(chart=chart).run()


@pytest.mark.parametrize("trace", [each for each in TRACES if each.kind == "structure"], ids=lambda trace: trace.name)
def test_the_loop_does_what_xstate_did(trace):
    async def main():
        machine, actions = trace.machine()
        durable = create_durable(machine, execute_action=lambda action, *_: action.execute(), wait_for_event=print)
        snapshot, effects = durable.initial_transition()
        for step in trace.steps:
            if "send" in step.do:
                snapshot, effects = durable.transition(snapshot, step.do["send"])
            await durable.execute_effects(effects)
            step.check(snapshot, actions)

    asyncio.run(main())


QUEUED = {
    "states": {"open": {}, "paid": {}, "shipped": {"final": True}},
    "transitions": [
        {"from": "open", "event": "PAY", "to": "paid", "actions": ["note()"]},
        {"from": "paid", "event": "SHIP", "to": "shipped", "queued": True, "actions": ["note()"]},
    ],
}


@pytest.mark.parametrize("chart", [CHART, QUEUED])
@pytest.mark.parametrize("steps", range(4))
def test_a_bare_wait_after_a_resume_does_what_an_unbroken_run_does(chart, steps):
    async def loop(durable, snapshot, until=None):
        while snapshot.status == "active" and durable.next_transition_index != until:
            snapshot, effects = durable.transition(snapshot, await durable.wait_for_event())
            await durable.execute_effects(effects)
        return snapshot

    whole, first = (Host("NOTE", "SHIP", "PAY", chart=chart) for _ in range(2))
    whole.run()
    snapshot, effects = first.durable.initial_transition()
    asyncio.run(first.durable.execute_effects(effects))
    saved = asyncio.run(loop(first.durable, snapshot, steps + 1)).to_json()
    second = Host(*first.events, chart=chart, transition_index=steps + 1)
    assert asyncio.run(loop(second.durable, second.machine.restore(saved))).state == "shipped"
    assert first.trail + second.trail == whole.trail
    assert second.durable.next_transition_index == whole.durable.next_transition_index


@pytest.mark.parametrize(
    ("events", "restores_first", "states"), [("ABC", True, "bcz"), ("ABC", False, "bcz"), ("BAC", True, "abcz")]
)
def test_a_bare_wait_advances_with_one_transition_for_each_resume(events, restores_first, states):
    steps = {"a": {"defer": "B", "on": {"A": "b"}}, "b": {"on": {"B": "c"}}, "c": {"on": {"C": "z"}}, "z": {}}
    machine, inbox = perdure.load({"initial": "a", "states": steps}), list(events)

    async def run():
        saved = machine.initial_transition()[0].to_json()
        for index, state in enumerate(states, 1):
            durable = create_durable(
                machine, execute_action=print, wait_for_event=lambda meta: inbox.pop(0), transition_index=index
            )
            snapshot = machine.restore(saved) if restores_first else None
            event = await durable.wait_for_event()
            saved = durable.transition(snapshot or machine.restore(saved), event)[0].to_json()
            assert saved["value"] == state

    asyncio.run(run())


def test_a_release_that_was_another_instances_changes_nothing():
    host = Host("PAY", chart=QUEUED, transition_index=1)
    snapshot = host.machine.initial_transition()[0]
    assert host.machine.transition(host.machine.transition(snapshot, "SHIP")[0], "PAY")[0].release
    assert host.durable.transition(snapshot, asyncio.run(host.durable.wait_for_event())) == (snapshot, [])
    assert (host.durable.next_transition_index, asyncio.run(host.durable.wait_for_event())) == (1, "PAY")


def test_a_bare_wait_after_a_resume_asks_the_host_if_the_chart_defers_nothing():
    host = Host("GO", chart={"on": {"GO": {}}}, transition_index=3)
    assert (asyncio.run(host.durable.wait_for_event()), host.trail) == ("GO", ["event:2"])


def test_effects_are_numbered_as_the_manual_compares_them_with_xstates():
    work = {"invoke": {"src": "x"}, "after": {"1000": "b"}}
    inner = {"initial": "c", "states": {"c": {"entry": "note"}}}
    states = {
        "a": {"entry": "note", "exit": "note", "on": {"GO": "b"}, **work, **inner},
        "b": {"always": "d", **work},
        "d": {"type": "final", "entry": "note"},
    }
    durable = Host(chart={"initial": "a", "states": states}).durable
    snapshot, entered = durable.initial_transition()
    left = durable.transition(snapshot, "GO")[1]
    assert [each.effect.kind for each in entered] == ["action", "schedule_timer", "start_actor", "action"]
    assert [each.effect.kind for each in left] == ["action", "cancel_timer", "stop_actor", "action"]
