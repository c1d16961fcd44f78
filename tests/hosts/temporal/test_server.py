import asyncio
import copy
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

import perdure
from perdure.hosts.temporal import create_replayer
from perdure.hosts.temporal.workflow import MachineWorkflow
from tests.hosts import scenarios, typed
from tests.hosts.temporal import budgets, cases, resets
from tests.hosts.temporal.cases import COUNT, machine
from tests.hosts.temporal.real import RealHost, serving
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("temporal")
ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


@pytest.fixture
def open_host(server):
    @contextmanager
    def open_host(machines, **options):
        host = RealHost(server, machines, **options)
        host.restart()
        try:
            yield host
        finally:
            host.stop()

    return open_host


class TestTemporal(cases.Cases):
    pass


class TestResets(resets.Resets):
    pass


class TestBudgets(budgets.Budgets):
    pass


@pytest.mark.parametrize("trace", scenarios.UNTIMED[:: len(scenarios.UNTIMED) // 5], ids=lambda trace: trace.name)
def test_it_does_what_xstate_did(open_host, trace):
    scenarios.replay(open_host, trace)


def test_another_worker_takes_over_from_one_that_was_killed(server):
    host = RealHost(server, [])
    host.start("subject", "a")
    command, calls = [sys.executable, "-m", "tests.hosts.temporal.killed", server.address, host.queue], []
    for lines in (2, 1):
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as worker:
            try:
                calls += [worker.stdout.readline().strip() for _ in range(lines)]
                if len(calls) == 3:
                    assert host.result("a") == {"n": 0}
            finally:
                worker.kill()
    execution = calls[0].removesuffix(":0:0")
    assert calls == [f"{execution}:{id}" for id in ("0:0", "0:1", "0:1")]


def test_5000_events_cross_continue_as_new_with_a_timer_and_a_child(open_host):
    keys = []
    child = machine({"idle": {"on": {"GO": {"target": "end", **COUNT}}}}, "child")
    go = {"actions": {"type": "@perdure.send", "to": {"child": "kid"}, "event": "GO"}}
    done = {"target": "end", "actions": "note", "context": {"kid": {"@expr": "event.output"}}}
    work = {
        "entry": "note",
        "invoke": {"id": "kid", "src": "child", "onDone": done},
        "after": {"1h": "end"},
        "on": {"ADD": COUNT, "GO": go},
    }
    actions = {"note": lambda effect: keys.append(effect.idempotency_key)}

    async def send(numbers):
        for number in numbers:
            await host.client.send(host.id("a"), "ADD", f"e{number}")

    async def flood():
        await asyncio.gather(*(send(range(first, 5000, 10)) for first in range(10)))
        await send(range(10))

    with open_host([machine({"work": work}, actors={"child": child}, actions=actions)]) as host:
        host.start("subject", "a")
        timers, first = host.snapshot("a").ledger.timers, host.run(host.handle("a").describe()).run_id
        host.run(flood())
        until(lambda: host.snapshot("a").context["n"] >= 5000)
        assert host.snapshot("a").ledger.timers == timers
        host.send("a", "GO")
        assert host.result("a") == {"n": 5000, "kid": {"n": 1}}
        assert host.run(host.handle("a", run_id=first).describe()).status == WorkflowExecutionStatus.CONTINUED_AS_NEW
        history = host.run(host.handle("a").fetch_history())
        assert any(event.HasField("timer_started_event_attributes") for event in history.events)
        for run in (host.run(host.handle("a", run_id=first).fetch_history()), history):
            host.run(create_replayer().replay_workflow(run))
    assert keys[0] == f"{first}:0:0"
    assert keys[1].startswith(f"{first}:5002:")


def test_a_history_replays_after_a_guard_changed_its_answer(open_host):
    answers = [True]
    idle = {"on": {"GO": [{"guard": "open", "target": "work"}, {"target": "end"}]}}
    states = {"idle": idle, "work": {"entry": "note", "after": {"10": "end"}}}

    async def replay():
        await create_replayer().replay_workflow(await host.handle("a").fetch_history())

    with open_host([machine(states, guards={"open": answers.pop}, actions={"note": lambda: None})]) as host:
        host.start("subject", "a")
        host.send("a", "GO")
        host.result("a")
        answers.append(False)
        host.run(replay())
    assert answers == [False]


def test_it_runs_and_replays_in_the_untouched_sandbox(open_host):
    child = machine(
        {"idle": {"after": {"10": {"guard": "open", "target": "end"}}}}, "child", guards={"open": lambda: True}
    )
    states = {"idle": {"on": {"GO": "work"}}, "work": {"entry": "note", "invoke": {"src": "child", "onDone": "end"}}}
    subject = machine(states, actions={"note": lambda: None}, actors={"child": child})

    async def replay():
        await Replayer(workflows=[MachineWorkflow]).replay_workflow(await host.handle("a").fetch_history())

    with open_host([subject], workflow_runner=SandboxedWorkflowRunner()) as host:
        host.start("subject", "a")
        host.send("a", "GO", "e1")
        assert host.result("a") == {"n": 0}
        host.run(replay())


def test_bad_signals_become_dead_letters_and_temporals_own_cancel_works(open_host):
    bad = ["{", 5, None, {"event": "xstate.done.actor.x"}, {"event": "GO", "id": 7}, {"report": 1}]
    with open_host([machine({"idle": {"on": {"GO": "end"}}})]) as host:
        host.start("subject", "a")
        for message in bad:
            host.run(host.handle("a").signal("perdure.send", message))
        until(lambda: len(host.dead_letters("a")) == len(bad))
        host.run(host.handle("a").cancel())
        with pytest.raises(perdure.InstanceCancelledError):
            host.result("a")
        assert host.snapshot("a").status == "stopped"
        assert host.send("a", "GO") is False


def test_a_termination_is_reported_as_one_with_its_reason(server):
    host = RealHost(server, [])
    host.start("subject", "a")
    host.run(host.handle("a").terminate(reason="by the operator"))
    with pytest.raises(perdure.Failure, match="was terminated: by the operator") as raised:
        host.result("a")
    assert raised.value.type == "TerminatedError"


def test_mistakes_are_named(open_host):
    with open_host([machine({"idle": {}})]) as host:
        for call in (host.snapshot, host.result, host.cancel):
            with pytest.raises(perdure.InstanceNotFoundError):
                call("nobody")
        host.start("subjetc", "a")
        with pytest.raises(perdure.UsageError, match="no chart 'subjetc'"):
            host.snapshot("a")
        with pytest.raises(perdure.ResultTimeoutError):
            host.result("a", "50ms")
        with pytest.raises(perdure.DataError, match="Temporal can carry"):
            host.send("a", {"type": "GO", "text": "é" * 500_000})
        host.cancel("a")
        with pytest.raises(perdure.InstanceCancelledError):
            host.result("a")


def test_the_example_runs(server):
    command = [sys.executable, ROOT / "examples/temporal/order.py", server.address]
    assert subprocess.check_output(command, text=True, timeout=60).splitlines() == ["Charging 500 cents", "shipped"]


class TestSettling(scenarios.Settling):
    pass


@pytest.mark.parametrize("ending", typed.RESULTS)
def test_a_typed_chart_goes_as_on_the_engine_and_replays_without_its_models(open_host, ending, tmp_path):
    host = typed.agrees_with_the_engine(open_host, ending, tmp_path)

    async def replay():
        await create_replayer().replay_workflow(await host.handle("o").fetch_history())

    host.run(replay())


def test_priority_and_tenant_become_temporals_own_and_children_inherit_them(open_host):
    def work():
        found = activity.info().priority
        return [found.priority_key, found.fairness_key]

    def chart(id, actor, **rank):
        done = {"type": "final", "output": {"@expr": "event.output"}}
        states = {"a": {"invoke": {"src": "work", "onDone": "b"}}, "b": done}
        return perdure.load({"id": id, "initial": "a", "states": states, **rank}, actors={"work": actor})

    rank = {"tenant": "context.customer", "priority": "context.urgency"}
    with open_host([chart("own", work, **rank), chart("parent", chart("child", work), **rank)]) as host:
        host.start("own", "a", {"customer": 7, "urgency": 9})
        host.start("parent", "b", {"customer": "acme", "urgency": -1})
        assert [host.result("a"), host.result("b")] == [[1, "7"], [4, "acme"]]


class Encrypting(PayloadCodec):
    cipher = AESGCM(b"k" * 32)

    async def encode(self, payloads):
        sealed = ((os.urandom(12), each.SerializeToString()) for each in payloads)
        texts = (nonce + self.cipher.encrypt(nonce, text, None) for nonce, text in sealed)
        return [Payload(metadata={"encoding": b"binary/encrypted"}, data=text) for text in texts]

    async def decode(self, payloads):
        return [Payload.FromString(self.cipher.decrypt(each.data[:12], each.data[12:], None)) for each in payloads]


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_payload_codec_keeps_data_out_of_the_history(server, is_encrypted):
    secret = "hunter2"

    def fail(input):
        raise RuntimeError(input)

    def leave(event):
        raise perdure.Failure(event["text"], data=event["text"])

    text = {"@expr": "context.text"}
    child = machine({"a": {"invoke": {"src": "fail", "input": text, "onError": "end"}}}, "child", actors={"fail": fail})
    states = {
        "a": {"invoke": {"src": "child", "input": {"text": text}, "onDone": "b"}},
        "b": {"on": {"GO": {"guard": "fits", "actions": "leave"}}},
    }
    subject = machine(states, actors={"child": child}, guards={"fits": lambda: True}, actions={"leave": leave})
    failures = DefaultFailureConverterWithEncodedAttributes
    converter = (
        DataConverter(payload_codec=Encrypting(), failure_converter_class=failures) if is_encrypted else DataConverter()
    )
    own = copy.copy(server)
    own.client = server.run(Client.connect(server.address, data_converter=converter))
    host = RealHost(own, [subject], retry=cases.QUICKLY)
    host.restart()
    try:
        host.start("subject", "a", {"text": secret})
        until(lambda: host.snapshot("a").state == "b")
        host.send("a", {"type": "GO", "text": secret})
        with pytest.raises(perdure.Failure, match=secret):
            host.result("a")
    finally:
        host.stop()
    for id in ("a", "a:0.subject.a:1"):
        events = server.run(server.client.get_workflow_handle(host.id(id)).fetch_history()).events
        assert any(secret.encode() in each.SerializeToString() for each in events) != is_encrypted
