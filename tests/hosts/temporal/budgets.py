"""Work that is too large for one workflow task, on the real server, which terminates a workflow that sends 4 MiB."""

import base64
import copy
import random
from contextlib import contextmanager

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec

import perdure
from perdure.hosts.temporal import create_replayer
from perdure.hosts.temporal.workflow import WorkflowPort
from tests.hosts.temporal.cases import COUNT, machine
from tests.hosts.temporal.real import RealHost
from tests.hosts.temporal.resets import events_of, is_idle
from tests.waiting import until

DONE = {"type": "final", "output": {"@expr": "context.n"}}


class Hexadecimal(PayloadCodec):
    """It doubles every payload."""

    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"hex"}, data=each.SerializeToString().hex().encode()) for each in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(bytes.fromhex(each.data.decode())) for each in payloads]


@contextmanager
def stopped_host(server, machines, codec=None):
    """Its worker has yet to start, so that what is sent meanwhile comes in one workflow task."""
    own = copy.copy(server)
    own.client = server.run(Client.connect(server.address, data_converter=DataConverter(payload_codec=codec)))
    host = RealHost(own, machines)
    try:
        yield host
    finally:
        host.stop()


def noise(size):
    return base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()


def edit(event):
    """Its answer takes `size` bytes as Temporal encodes it. Some of that is noise, so that a packed state is large."""
    return noise(event["size"] * 3 // 5) + "ж" * (event["size"] // 15)


def editor(last=DONE, **functions):
    assign = {"type": "@xstate.assign", "context": {"doc": edit}}
    idle = {"on": {"EDIT": {"actions": assign, **COUNT}, "GO": "last"}}
    return machine({"idle": idle, "last": last, "done": DONE}, **functions)


def send_edits(host, count, size):
    for _ in range(count):
        host.send("a", {"type": "EDIT", "size": size})
    host.send("a", "GO")


def fan_out(count):
    done = {"target": "done", "context": {"n": {"@expr": "len(event.output)"}}}
    invoke = {"src": "work", "each": f"range({count})", "onDone": done}
    return machine({"work": {"invoke": invoke}, "done": DONE}, actors={"work": lambda: 1})


class Budgets:
    @pytest.mark.parametrize(("count", "codec"), [(60, None), (32, Hexadecimal())], ids=["plain", "codec"])
    def test_a_fan_out_whose_context_grows_when_it_is_encoded(self, server, count, codec):
        with stopped_host(server, [fan_out(count)], codec) as host:
            host.start("subject", "a", {"text": "ж" * 12_000})
            host.restart()
            assert host.result("a", "60s") == count

    @pytest.mark.parametrize(("count", "codec"), [(16, None), (8, Hexadecimal())], ids=["plain", "codec"])
    def test_a_backlog_of_large_assignments(self, server, count, codec):
        with stopped_host(server, [editor()], codec) as host:
            host.start("subject", "a")
            send_edits(host, count, 300_000)
            first = host.run(host.handle("a").describe()).run_id
            host.restart()
            assert host.result("a", "60s") == count
            history = host.run(host.handle("a", run_id=first).fetch_history())
            host.run(create_replayer(data_converter=host.server.client.data_converter).replay_workflow(history))

    @pytest.mark.parametrize("last", ["activity", "child", "result", "next run"])
    def test_large_answers_leave_room_for_what_follows_them(self, server, last):
        """Each answer takes 1.7 MB, and what follows at least 1 MB. After three answers the history is full."""
        child = machine({"idle": {"always": "done"}, "done": DONE}, "child")
        follows = {
            "activity": {"entry": "note", "always": "done"},
            "child": {"invoke": {"src": "child", "input": {"doc": {"@expr": "context.doc"}}, "onDone": "done"}},
            "result": {"type": "final", "output": {"@expr": "context"}},
            "next run": {"always": "done"},
        }[last]
        subject = editor(follows, actions={"note": lambda: None}, actors={"child": child})
        with stopped_host(server, [subject]) as host:
            host.start("subject", "a")
            send_edits(host, 4 if last == "next run" else 2, 1_700_000)
            first = host.run(host.handle("a").describe()).run_id
            host.restart()
            result = host.result("a", "60s")
            assert (result["n"] if last == "result" else result) == (4 if last == "next run" else 2)
            assert last != "next run" or host.run(host.handle("a").describe()).run_id != first

    def test_a_payload_that_only_its_codec_makes_too_large_is_refused(self, server):
        text = "ж" * 200_000
        grow = {"type": "@xstate.assign", "context": {"copy": {"@expr": "context.text"}}}
        events = {"OUTPUT": "work", "EFFECT": {"actions": [grow, "note"]}}
        functions = {"actions": {"note": lambda: None}, "actors": {"make": lambda: text}}
        subject = machine({"idle": {"on": events}, "work": {"invoke": {"src": "make"}}}, **functions)
        with stopped_host(server, [subject], Hexadecimal()) as host:
            host.restart()
            with pytest.raises(perdure.DataError, match="Temporal can carry"):
                host.start("subject", "a", noise(1_030_000))
            for id in events:
                host.start("subject", id, {"text": text[:100_000]})
                with pytest.raises(perdure.DataError, match="Temporal can carry"):
                    host.send(id, {"type": id, "text": text})
                host.send(id, id)
                with pytest.raises(perdure.Failure, match="Temporal can carry"):
                    host.result(id, "60s")

    def test_an_instance_that_overspent_before_an_upgrade_replays_and_has_the_budget_afterwards(
        self, server, monkeypatch
    ):
        """A port that is never upgraded records no patch and has no budget, as in perdure 0.1."""
        monkeypatch.setattr(WorkflowPort, "_is_upgraded", lambda port: False)
        with stopped_host(server, [editor()]) as host:
            host.start("subject", "a")
            for size in (1_000_000, 1):
                host.send("a", {"type": "EDIT", "size": size})
            host.restart()
            until(lambda: len(events_of(host, "a", "marker_recorded")) == 3 and is_idle(host))
            host.stop()
            monkeypatch.undo()
            send_edits(host, 3, 1_500_000)
            host.restart()
            assert host.result("a", "60s") == 5
