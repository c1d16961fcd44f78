import asyncio
import dataclasses
import json
import time

import inngest
import pytest

import perdure
from perdure import durable as loop
from perdure.errors import ChartError, DataError, TransitionError, UnsupportedOperationError, UsageError
from perdure.hosts.inngest import WaitTimeoutError, create_adapter, create_durable, message
from tests.hosts.inngest.host import InngestHost
from tests.hosts.inngest.test_double import ended, start
from tests.waiting import until

AT_ONCE = perdure.Retry(max_retries=1, base_delay=0)
END = {"type": "final", "output": {"@expr": "context"}}
COUNT = {"context": {"n": {"@expr": "context.n + 1"}}}


def chart(**states):
    return {"id": "m", "initial": next(iter(states)), "context": {"n": 0}, "states": {**states, "end": END}}


def started(server, machine, id="a", **options):
    host = InngestHost(server, [machine], **options)
    host.start("m", id)
    return host


def test_steps_have_the_stable_ids_and_repeats_never_collide(server):
    def flaky(effect):
        if effect.attempt == 1:
            raise ConnectionError

    go = {"target": "end", "actions": {"type": "flaky", "retry": {"base_delay": 20}}}
    states = chart(idle={"entry": "a", "on": {"ADD": COUNT, "GO": go}})
    host = started(server, perdure.load(states, actions={"a": lambda: object(), "flaky": flaky}))
    host.send("a", "ADD", "e1"), host.send("a", "ADD", "e1"), host.send("a", "GO")
    assert host.result("a") == {"n": 1}
    assert host.run("a").steps == ["0:0", "event:0", "event:1", "event:1/2", "2:0", "2:0/pause", "2:0/2"]


def test_a_crash_repeats_a_step_under_its_key_and_too_many_never_reach_on_error(server):
    keys = []
    states = chart(work={"invoke": {"src": "f", "onDone": "end", "onError": "end"}})
    server.crashes += ["0:0"]
    host = started(server, perdure.load(states, actors={"f": lambda effect: keys.append(effect.idempotency_key)}))
    assert (host.result("a"), keys) == ({"n": 0}, [f"{host.run('a').id}:0:0"] * 2)

    async def exhausted(ctx):
        async def run(id, *arguments):
            raise inngest.StepError("gave up", "Error", None)

        ctx.step.run = run
        return await create_durable(host.machines["m"], step=ctx.step, event="e", timeout="1s").run()

    assert ended(start(server, exhausted)).error["message"] == "gave up"


def test_now_is_the_same_in_every_replay(server):
    seen, before = [], time.time() * 1000 - 1
    stamp = {"target": "next", "context": {"at": {"@expr": "now"}}, "actions": "note"}
    states = chart(idle={"entry": "note", "on": {"GO": stamp}}, next={"on": {"GO": "end"}})
    host = started(server, perdure.load(states, actions={"note": lambda now: seen.append(now)}))
    host.send("a", "GO")
    until(lambda: time.time() * 1000 > seen[1] + 5)
    host.send("a", "GO")
    assert before <= seen[0] <= seen[1] == host.result("a")["at"]


@pytest.mark.parametrize(
    "data",
    [
        {},
        {"event": 5},
        {"event_json": "{"},
        {"event_json": 5},
        {"event": "xstate.done.actor.x"},
        {"event": "ADD", "reply_to": "earlier:0:0"},
        {"event": "PICKY"},
    ],
)
def test_a_bad_event_is_logged_and_the_wait_goes_on(server, data, caplog):
    picky = {"target": "end", "guard": {"@expr": "event.missing"}}
    host = started(server, perdure.load(chart(idle={"on": {"ADD": COUNT, "PICKY": picky, "GO": "end"}})))
    host.deliver("a", {"name": "inbox", "id": "e1", "data": {"actorId": "a", **data}})
    host.deliver("a", {"name": "inbox", "id": "e1", "data": {"actorId": "a", "event": {"type": "ADD"}}})
    host.deliver("a", {"name": "inbox", "id": "e1", "data": {"actorId": "a", "event": "ADD"}})
    host.send("a", "GO")
    assert host.result("a") == {"n": 1}
    assert len([each for each in caplog.records if each.name.startswith("perdure")]) == 1


def test_a_guard_that_raises_is_retried_and_at_the_start_ends_the_run(server):
    answers = [True, None, None, None]

    def world():
        if (answer := answers.pop()) is None:
            raise ConnectionError("down")
        return answer

    machine = perdure.load(chart(idle={"always": {"target": "end", "guard": "world"}}), guards={"world": world})
    host = started(server, machine, retry=AT_ONCE)
    with pytest.raises(TransitionError, match="down"):
        host.result("a")
    host.start("m", "b")
    assert host.result("b") == {"n": 0}


def test_a_wait_that_times_out_is_an_error(server):
    host = started(server, perdure.load(chart(idle={})))
    server.end_wait(host.rest("a"))
    with pytest.raises(WaitTimeoutError, match="no 'inbox' event came in 3,600 s, at the wait event:0"):
        host.result("a")


def test_an_attempt_has_a_time_limit(server):
    async def slow():
        await asyncio.sleep(60)

    failed = {"target": "end", "context": {"error": {"@expr": "event.error.type"}}}
    states = chart(work={"invoke": {"src": "slow", "timeout": 10, "onError": failed}})
    host = started(server, perdure.load(states, actors={"slow": slow}), retry=AT_ONCE)
    assert (host.result("a")["error"], host.run("a").steps) == ("TimeoutError", ["0:0", "0:0/2"])


@pytest.mark.parametrize("output", [(1, 2), "é" * 900_000], ids=["tuple", "large"])
def test_an_output_that_cannot_be_stored_ends_the_run(server, output):
    states = chart(work={"invoke": {"src": "f", "onDone": "end", "onError": "end"}})
    host = started(server, perdure.load(states, actors={"f": lambda: output}))
    with pytest.raises(DataError, match="step 0:0, the actor 'f'"):
        host.result("a")


@pytest.mark.parametrize(
    ("state", "text"),
    [
        ({"entry": ["a"] * 951}, "more than 950 steps"),
        ({"entry": "a", "after": {"1s": "end"}}, "schedule_timer"),
        ({"entry": "a", "invoke": {"src": "a"}, "on": {"CANCEL": "end"}}, "cannot take 'CANCEL'"),
        ({"entry": ["a", {"type": "@perdure.send", "to": "parent", "event": "X"}]}, "no parent"),
    ],
)
def test_a_transition_that_cannot_be_finished_is_not_begun(server, state, text):
    calls = []
    table = {"a": lambda: calls.append(None)}
    host = started(server, perdure.load(chart(idle=state), actions=table, actors=table))
    with pytest.raises(UnsupportedOperationError, match=text):
        host.result("a")
    assert calls == []


def test_a_long_run_fails_before_the_servers_limit(server, monkeypatch):
    monkeypatch.setattr("perdure.hosts.inngest.steps.MAX_STEPS", 19)
    monkeypatch.setattr("tests.hosts.inngest.double.MAX_STEPS", 20)
    states = chart(work={"invoke": {"src": "f", "onDone": {"target": "work", "reenter": True}}})
    host = started(server, perdure.load(states, actors={"f": lambda: None}))
    with pytest.raises(UnsupportedOperationError, match="more than 19 steps"):
        host.result("a")
    assert len(host.run("a").steps) == 19


def test_a_runtime_adds_timers_and_keeps_emits_and_sends(server):
    timers = []

    class Timers:
        def __init__(self, meta, effect):
            self.meta = meta

        async def schedule_timer(self, effect):
            await host.step.run(self.meta.id, timers.append, (effect, self.meta.idempotency_key))

    id = 'a" || "\\é'
    entry = [
        {"type": "@xstate.emit", "event": "LATE"},
        {"type": "@perdure.send", "to": {"instance": id}, "event": "GO"},
    ]
    machine = perdure.load(chart(idle={"after": {"1h": "late"}}, late={"entry": entry, "on": {"GO": "end"}}))
    host = InngestHost(server, [machine], runtime=Timers)
    host.start("m", id), host.rest(id)
    [(timer, key)] = timers
    assert timer.due > time.time() * 1000
    host.send(id, timer.event, reply_to=key)
    assert host.result(id) == {"n": 0}
    [emitted] = [each["data"] for each in server.events if each["name"] == "inbox.emitted"]
    assert (emitted["source"], emitted["event"]) == (id, {"type": "LATE"})


def test_a_deploy_that_changes_a_step_is_noticed(server):
    table = {"a": lambda: None, "b": lambda: None}
    host = started(server, perdure.load(chart(idle={"entry": "a"}), actions=table))
    host.rest("a")
    host.machines["m"] = perdure.load(chart(idle={"entry": ["b", "a"]}), actions=table)
    host.send("a", "GO")
    with pytest.raises(UsageError, match="was the action 'a' and is now the action 'b'"):
        host.result("a")


@pytest.mark.parametrize("prepares", [True, False])
def test_the_explicit_loop_on_an_adapter(server, prepares):
    states = chart(
        start={"always": {"target": "idle", "guard": "g"}}, idle={"on": {"GO": {"target": "end", "guard": "g"}}}
    )
    machine = perdure.load(states, guards={"g": lambda: True})

    async def handler(ctx):
        mine = "async.data.actorId == event.data.actorId"
        durable = loop.create_durable(machine, **create_adapter(step=ctx.step, event="e", timeout="1d", if_exp=mine))
        if prepares:
            await durable.prepare()
        snapshot, effects = durable.initial_transition()
        while snapshot.status == "active":
            await durable.execute_effects(effects)
            snapshot, effects = durable.transition(snapshot, await durable.wait_for_event())
        return snapshot.state

    run = start(server, handler, data={"actorId": "a"})
    until(lambda: run.at_rest)
    server.client.send_sync([message("e", "xstate.stop", to="b"), message("e", "GO", to="a")])
    if prepares:
        assert (ended(run).output, run.steps) == ("end", ["transition:0", "event:0", "transition:1"])
    else:
        assert "await prepare(input) first" in run.error["message"]


def test_what_cannot_work_is_refused_up_front():
    options = {"step": None, "event": "e", "timeout": "1s", "execution_id": "x"}
    with pytest.raises(ChartError, match="nothing is bound"):
        create_durable(perdure.load(chart(idle={"entry": "a"})), **options)
    with pytest.raises(DataError, match="whole number of seconds"):
        create_adapter(**{**options, "timeout": 1500})
    with pytest.raises(UsageError, match="must be text"):
        create_adapter(**options, instance_id=7)
    with pytest.raises(DataError, match="reserved"):
        message("e", "xstate.done.actor.x", to="a")
    assert json.loads(message("e", "GO", to="a").data["event_json"]) == {"type": "GO"}


def test_a_function_that_raises_stop_iteration_fails_and_does_not_hang(server):
    on_error = {"target": "end", "context": {"n": {"@expr": "event.error.type"}}}
    states = chart(work={"invoke": {"src": "first", "retry": False, "onError": on_error}})
    host = started(server, perdure.load(states, actors={"first": lambda: next(iter(()))}))
    assert host.result("a") == {"n": "StopIteration"}


def test_the_contexts_model_judges_an_assignment_in_a_recorded_step(server):
    @dataclasses.dataclass
    class Count:
        n: int

    states = chart(idle={"on": {"SET": {"target": "end", "context": {"n": {"@expr": "event.to"}}}}})
    host = started(server, perdure.load({**states, "schemas": {"context": Count}}))
    host.send("a", {"type": "SET", "to": "many"}), host.send("a", {"type": "SET", "to": 5})
    assert host.result("a") == {"n": 5}
    assert "transition:0" in host.run("a").steps


@pytest.mark.parametrize("id", ['say "hi"', "back\\slash", "new\nline"])
def test_an_id_that_an_expression_cannot_hold_gets_its_events(server, id):
    host = started(server, perdure.load(chart(idle={"on": {"GO": "end"}})), id)
    host.send(id, "GO")
    assert host.run(id).status == "completed"
