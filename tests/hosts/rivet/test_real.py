import asyncio
import os
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.request import Request

import pytest

import perdure
from perdure.hosts import rivet
from tests.hosts import scenarios, typed
from tests.hosts.rivet.cases import RivetCases, chart
from tests.hosts.rivet.rig import EXAMPLE, TOKEN, Rivet
from tests.hosts.rivet.workflows import WorkflowCases, running
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("rivet")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Rivet(tmp_path_factory.mktemp("rivet"))
    server.endpoint.start()
    try:
        server.start()
        yield server
    finally:
        server.kill()
        server.endpoint.stop()


class TestRivet(RivetCases, WorkflowCases):
    @pytest.fixture(autouse=True)
    def _host(self, server):
        self.host = server.open_host


@pytest.mark.parametrize("trace", scenarios.UNTIMED[::20], ids=lambda trace: trace.name)
def test_it_does_what_xstate_did(server, trace):
    scenarios.replay(server.open_host, trace)


def test_the_example_runs(server, monkeypatch, capsys):
    monkeypatch.setenv("PERDURE_TOKEN", TOKEN)
    monkeypatch.setenv("RIVET_URL", server.url)
    server.endpoint.apps["default"] = runpy.run_path(str(EXAMPLE / "app.py"))["app"]
    runpy.run_path(str(EXAMPLE / "app.py"), run_name="__main__")
    charged, result = capsys.readouterr().out.splitlines()
    assert (charged.startswith("Charging 500 cents"), result) == (True, "receipt-1")


def test_it_listens_only_on_loopback(server):
    sockets = set()
    for pid in server.processes():
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                sockets.add(os.readlink(descriptor))
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()[1:]]
    listening = {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
    assert listening == {"0100007F"}


def test_the_actor_refuses_a_client_with_another_token(server):
    machine = perdure.load(chart(idle={"on": {"GO": "end"}}))
    with server.open_host([machine]) as host:
        host.start("subject", "a")
        stranger = rivet.Client(server.url, [machine], token="not-the-right-token", scope=host.scope)
        for call in (lambda: stranger.send("a", "GO"), lambda: stranger.snapshot("a")):
            with pytest.raises(rivet.RivetError, match="the token is wrong"):
                call()
        assert host.snapshot("a").state == "idle"


def test_events_wait_in_the_inbox_while_python_is_down(server):
    calls = []
    machine = perdure.load(
        chart(idle={"on": {"ADD": {"actions": "note"}, "GO": "end"}}),
        actions={"note": lambda event: calls.append(event["n"])},
    )
    with server.open_host([machine]) as host:
        server.endpoint.stop()
        try:
            host.start("subject", "a")
            for n in range(5):
                host.send("a", {"type": "ADD", "n": n})
            host.send("a", "GO")
            until(lambda: "will try a step again" in (server.folder / "node.log").read_text())
        finally:
            server.endpoint.start()
        host.result("a")
    assert calls == [0, 1, 2, 3, 4]


def offer(host):
    """Gives nothing while Rivet's storage asks for a pause."""
    try:
        host.send("a", "PING")
    except rivet.RivetError as error:
        return "full" if "is full" in str(error) else None
    return "accepted"


def test_a_full_inbox_does_not_keep_out_the_result_that_settle_waits_for(server):
    began, release = threading.Event(), threading.Event()
    work = {"invoke": {"src": "charge", "settle": True}, "on": {"GO": "end"}}
    machine = perdure.load(chart(work=work), actors={"charge": lambda: began.set() or release.wait(170)})
    with server.open_host([machine]) as host:
        host.start("subject", "a")
        until(began.is_set)
        host.send("a", "GO")
        until(lambda: host.snapshot("a").state == "end")
        # A send that met a fault may have been stored too, so the count is not exact.
        accepted = next(count for count in range(3000) if until(lambda: offer(host)) == "full")
        assert accepted > 990
        release.set()
        assert host.result("a", timeout="45s") == {"type": "GO"}


def test_after_a_kill_timers_queued_events_and_functions_go_on_and_no_action_repeats(server):
    calls, keys, killed = [], [], threading.Event()

    def note(event, effect):
        calls.append((effect.instance_id, effect.id, event.get("n")))

    def gate(event):
        """Holds a transition open, so that the events behind it are still queued at the kill."""
        if event["n"] == 1:
            keys.append("gate")
            killed.wait(60)
        return True

    async def work(effect):
        keys.append(effect.idempotency_key)
        if not killed.is_set():
            await asyncio.Event().wait()

    ends = {"target": "end", "actions": "note"}
    charts = [
        chart("queued", idle={"on": {"ADD": {"guard": "gate", "actions": "note"}, "GO": "end"}}),
        chart("timed", idle={"entry": "note", "after": {"8s": ends}, "on": {"PING": {"context": {"pinged": True}}}}),
        chart("working", idle={"invoke": {"src": "work", "onDone": ends}}),
    ]
    bound = {"actions": {"note": note}, "guards": {"gate": gate}, "actors": {"work": work}}
    looped_calls = []
    looped = perdure.load(
        chart("looped", idle={"entry": "note", "after": {"8s": ends}}),
        actions={"note": lambda effect: looped_calls.append(effect.id)},
    )
    with server.open_host(
        [looped, *(perdure.load(each, **bound) for each in charts)], workflows=running(looped)
    ) as host:
        host.start("looped", "looped")
        # Reading saves the state, so the kill cannot come between the action and its record.
        until(lambda: '"schedule"' in (host._call("looped", "read", [], False)["text"] or ""))
        for each in charts:
            host.start(each["id"], each["id"])
        host.send("timed", "PING")
        for n in range(4):
            host.send("queued", {"type": "ADD", "n": n}, f"e{n}")
        until(lambda: len(keys) == 2 and host.snapshot("timed").context)
        server.kill()
        assert sorted(calls) == [("queued", "1:0", 0), ("timed", "0:0", None)]
        killed.set()
        server.start()
        until(lambda: len(calls) >= 7, 60)
        host.wake_all()  # Node has done so already, and a second time does no harm
        for n in (0, 3):
            host.send("queued", {"type": "ADD", "n": n}, f"e{n}")
        host.send("queued", "GO")
        for each in charts:
            host.result(each["id"])
        host.result("looped")
    assert [id.partition(":")[0] for id in looped_calls] == ["0", "1"]
    assert [call[1:] for call in calls if call[0] == "queued"] == [(f"{n + 1}:0", n) for n in range(4)]
    assert sorted(call[0] for call in calls if call[0] != "queued") == ["timed", "timed", "working"]
    first, second = (key for key in keys if key != "gate")
    assert first == second


def test_paging_skips_no_actor_that_shares_its_creation_time(server, monkeypatch):
    """The client and Node follow the same cursor. A Rivet whose cursor is only a time would skip some."""
    ids = []

    def start_some():
        ids.extend(batch := [f"a{len(ids) + number}" for number in range(16)])
        with ThreadPoolExecutor(len(batch)) as pool:
            list(pool.map(lambda id: host.start("subject", id), batch))
        url = f"{server.url}/actors?namespace=default&name=perdure&limit={len(batch)}"
        actors = host._fetch(Request(url, headers={"authorization": "Bearer default"}))["actors"]
        return len({each["create_ts"] for each in actors}) < len(actors)

    with server.open_host([perdure.load(chart(idle={}))]) as host:
        if not any(start_some() for _ in range(5)):
            pytest.skip("no two actors were created in the same millisecond")
        monkeypatch.setattr("perdure.hosts.rivet.client.PAGE_SIZE", 1)
        assert sorted(host._keys()) == sorted(ids)


@pytest.fixture
def open_host(server):
    return server.open_host


class TestSettling(scenarios.Settling):
    pass


@pytest.mark.parametrize("ending", typed.RESULTS)
def test_a_typed_chart_goes_as_on_the_engine(server, ending, tmp_path):
    typed.agrees_with_the_engine(server.open_host, ending, tmp_path)
