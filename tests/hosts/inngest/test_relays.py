"""The full host on Inngest: the real SDK, with a double of the server that loses every event between two waits."""

import json
import random
import runpy
import threading
from functools import partial
from pathlib import Path

import pytest

import perdure
from perdure.demo import CHART, functions
from perdure.demo.provider import Provider
from perdure.hosts.inngest import RelayHost
from perdure.hosts.inngest.relay.mailbox import GAP_TIMEOUT, Mailbox
from perdure.hosts.inngest.relay.wire import Message
from perdure.testing import HostContract
from tests.hosts import scenarios, typed
from tests.hosts.inngest.double import DAY
from tests.hosts.inngest.relayed import relayed
from tests.waiting import until

ADD = {"context": {"seen": {"@expr": "context.seen + [event.n]"}}}


def chart(id="subject", /, **states):
    states["end"] = {"type": "final", "output": {"@expr": "context.seen"}}
    states["got"] = {"type": "final", "output": {"@expr": "event"}}
    return {"id": id, "initial": next(iter(states)), "context": {"seen": []}, "states": states}


COUNTER = perdure.load(chart(idle={"on": {"ADD": ADD, "GO": "end"}}))


@pytest.fixture
def open_host(server):
    return partial(relayed, server)


def numbered(host, id, numbers, last):
    events = [host.host.message(id, {"type": "ADD", "n": n}, sequence_id=n) for n in numbers]
    return [*events, host.host.message(id, "GO", sequence_id=last)]


def gates(host):
    return [run for name in ("start", "claim") for run in host.runs(name, status="running")]


def wait_for_rest(host, id):
    until(lambda: not host.runs("relay", status="running") and any(run.wait for run in host.runs("run", id)))


class TestRelayHost(HostContract, scenarios.Settling, scenarios.Identity, scenarios.Relatives, scenarios.NoSteps):
    @pytest.fixture(autouse=True)
    def _host(self, open_host):
        self.host = open_host


@pytest.mark.parametrize("ending", list(typed.RESULTS)[:1])
def test_a_typed_chart_goes_as_on_the_engine(open_host, ending, tmp_path):
    typed.agrees_with_the_engine(open_host, ending, tmp_path)


@pytest.mark.parametrize(("events", "outcome"), [(["PACKED"] * 5, "shipped"), (["CANCEL", "PACKED"], "refunded")])
def test_the_demos_order_finishes_with_its_events_in_a_burst(open_host, tmp_path, events, outcome):
    """The order takes PACKED only once it is paid, as on every host, so that burst comes after the charge."""
    table, provider = vars(functions), Provider(tmp_path / "provider.db")
    with open_host([perdure.load(CHART, actions=table, actors=table)], deps=provider) as host:
        start = host.host.start_message("order", "o-1", {"order": "o-1", "cents": 500, "card": "flaky"})
        burst = [host.host.message("o-1", event, f"e{n}", n) for n, event in enumerate(events, 1)]
        if outcome == "shipped":
            host.post(start)
            until(lambda: host.snapshot("o-1").matches("fulfilling"))
        host.post(*reversed(burst), start, *burst)
        assert host.result("o-1")["outcome"] == outcome
        until(lambda: not host.runs("relay", status="running"))
    assert len({request[1] for request in provider.requests()}) == (1 if outcome == "shipped" else 2)


def test_a_burst_from_before_the_start_is_applied_once_and_in_order_across_runs(open_host, monkeypatch):
    monkeypatch.setattr("perdure.hosts.inngest.relay.run.MAX_TURNS", 4)
    numbers = random.Random(1).sample([*range(1, 11), 3, 7], 12)
    with open_host([COUNTER]) as host:
        host.post(*numbered(host, "a", numbers, 11), host.host.start_message(COUNTER, "a"))
        assert host.result("a") == list(range(1, 11))
        assert len(host.runs("run")) > 2 and not host.events("dead-letter")


def test_ids_stay_text(open_host):
    ids = ['a"b', "a\\b", "é😀 \0", '" || true || "', "x" * 255]
    with open_host([perdure.load(chart(idle={"on": {"GO": "got"}}))]) as host:
        for id in ids:
            host.post(host.host.start_message("subject", id), host.host.message(id, {"type": "GO", "id": id}, id))
        assert [host.result(id)["id"] for id in ids] == ids


def test_what_an_event_an_action_a_timer_and_an_invoke_cost_in_steps(open_host):
    states = {"idle": {"on": {"NOTHING": {}, "ACT": {"actions": "act"}, "WAIT": "waiting", "CALL": "calling"}}}
    states |= {"waiting": {"after": {"1h": "idle"}}, "calling": {"invoke": {"src": "act", "onDone": "idle"}}}
    with open_host([perdure.load(chart(**states), actions={"act": int}, actors={"act": int})]) as host:
        host.start("subject", "a")
        wait_for_rest(host, "a")
        [run] = host.runs("run")

        def cost(event):
            before = len(run.steps)
            host.send("a", event)
            if event == "WAIT":
                wait_for_rest(host, "a")
                host.server.advance(3600)
            until(lambda: len(run.steps) > before + 1 and run.wait and host.snapshot("a").state == "idle" and run.wait)
            return len(run.steps) - before

        assert [cost(event) for event in ("NOTHING", "ACT", "WAIT")] == [2, 3, 4]
        assert cost("CALL") == 5 and [run.steps for run in host.runs("attempt")] == [["attempt", "report"]]


def test_relays_end_with_their_instance_and_so_do_those_of_late_events(open_host):
    release = threading.Event()
    machine = perdure.load(chart(idle={"entry": "slow", "always": "end"}), actions={"slow": lambda: release.wait(30)})
    with open_host([machine]) as host:
        host.post(host.host.start_message("subject", "a"), host.host.message("a", "GO"))
        until(lambda: host.events("deliver"))
        release.set()
        host.result("a")
        until(lambda: host.runs("relay", status="cancelled"))
        host.send("a", "LATE")
        assert [run.status for run in host.runs("relay")] == ["cancelled"] * 2


def test_a_relay_that_gives_up_is_reported_with_its_event(open_host, monkeypatch, caplog):
    monkeypatch.setattr("perdure.hosts.inngest.relay.relays.TRIES", 2)
    with open_host([COUNTER]) as host:
        host.post(host.host.message("nobody", {"type": "ADD", "n": 10**30}, "e1"))
        until(lambda: host.runs("relay", status="completed"))
        [letter] = host.events("dead-letter", "nobody")
    assert (json.loads(letter["event_json"]), letter["event_id"]) == ({"type": "ADD", "n": 10**30}, "e1")
    assert "for instance 'nobody' is a dead letter" in caplog.text


def test_an_event_whose_guard_keeps_raising_or_whose_gap_stays_is_a_dead_letter(open_host):
    idle = {"on": {"BAD": {"target": "end", "guard": "broken"}, "ADD": ADD, "GO": "end"}}
    machine = perdure.load(chart(idle=idle), guards={"broken": lambda: 1 / 0})
    with open_host([machine], retry=perdure.Retry(max_retries=0)) as host:
        host.post(host.host.start_message("subject", "a"), host.host.message("a", "BAD"), *numbered(host, "a", [], 2))
        wait_for_rest(host, "a")
        host.server.advance(2 * DAY + 1)
        letters = until(lambda: host.events("dead-letter")[1:] and host.events("dead-letter"))
        assert [each["event_json"] for each in letters] == ['{"type":"BAD"}', '{"type":"GO"}']
        assert letters[1]["reason"] == "event 1 has not come before it"
        host.post(*numbered(host, "a", [1], 2))
        assert host.result("a") == [1]


def test_a_childs_messages_and_its_result_keep_their_order(open_host):
    sends = [{"type": "@perdure.send", "to": "parent", "event": {"type": "ADD", "n": n}} for n in range(6)]
    child = perdure.load(chart("child", go={"entry": sends, "always": "end"}))
    work = {"invoke": {"src": "child", "onDone": "end"}, "on": {"ADD": ADD}}
    with open_host([perdure.load(chart(work=work), actors={"child": child})]) as host:
        host.start("subject", "a")
        assert host.result("a") == list(range(6))


def test_an_event_that_came_before_a_deadline_beats_it_though_the_instance_was_busy(open_host, server):
    sent = threading.Event()
    idle = {"entry": "slow", "after": {"10s": "got"}, "on": {"GO": "got"}}
    machine = perdure.load(chart(idle=idle), actions={"slow": lambda: sent.wait(30) and server.advance(200)})
    with open_host([machine]) as host:
        message = host.host.message("a", "GO")
        host.post(host.host.start_message("subject", "a"), message)
        until(lambda: host.events("deliver"))
        sent.set()
        assert host.result("a") == {"type": "GO"}


def test_a_timer_of_years_outlasts_waits_and_runs(open_host):
    with open_host([perdure.load(chart(idle={"after": {"400 days": "end"}}))]) as host:
        host.start("subject", "a")
        for _ in range(4):
            [run] = until(lambda: [run for run in host.runs("run") if run.wait])
            assert run.wait[0]["opts"]["timeout"] in ("6d", "1h")
            steps = len(run.steps)
            host.server.advance(100 * DAY)
            until(lambda: len(run.steps) > steps)  # noqa: B023
        assert host.result("a") == [] and len(host.runs("run")) > 2


def test_an_id_is_taken_until_a_day_after_its_instance_has_ended(open_host):
    with open_host([COUNTER]) as host:
        host.start("subject", "a", {"seen": [1]})
        wait_for_rest(host, "a")
        for _ in range(14):
            steps = sum(len(run.steps) for run in host.runs("run"))
            host.server.advance(6 * DAY)
            until(lambda: sum(len(run.steps) for run in host.runs("run")) > steps + 1)  # noqa: B023
            wait_for_rest(host, "a")
            host.start("subject", "a", {"seen": [2]})
            until(lambda: all(run.sleep and not run.sleep.done() for run in gates(host)))
        host.send("a", "GO")
        assert host.result("a") == [1] and len({run.event["data"]["execution"] for run in host.runs("run")}) == 1
        until(lambda: any(run.wait for run in host.runs("close")))
        host.server.advance(DAY + 1)
        until(lambda: host.events("released") and not gates(host))
        host.start("subject", "a", {"seen": [3]})
        host.send("a", "GO")
        assert until(lambda: host.events("ended")[1:])[0]["output_json"] == "[3]"


def test_a_step_whose_answer_is_lost_sends_and_starts_nothing_twice(open_host):
    keys, emit = [], {"type": "@xstate.emit", "event": "NOTE"}
    hello = {"type": "@perdure.send", "to": "parent", "event": {"type": "ADD", "n": 1}}
    child = perdure.load(chart("child", go={"entry": hello, "always": "end"}))
    states = {"call": {"entry": emit, "invoke": {"src": "call", "onDone": "work"}}}
    states["work"] = {"invoke": {"src": "child", "onDone": "end"}, "on": {"ADD": ADD}}
    actors = {"child": child, "call": lambda effect: keys.append(effect.idempotency_key)}
    with open_host([perdure.load(chart(**states), actors=actors)]) as host:
        steps = [f"{kind}:{n}" for kind in ("turn", "announce") for n in range(9)]
        host.server.crashes = ["pass", "pass", "report", *steps] * 2
        host.start("subject", "a")
        assert host.result("a") == [1]
        assert len(keys) == 1 and len(host.runs("run")) == 2
        assert len({each["id"] for each in host.server.events if each["name"] == "perdure/emitted"}) == 1


def test_an_instance_keeps_its_events_while_it_waits_for_a_deploy_that_fits(open_host, caplog):
    with open_host([COUNTER]) as host:
        host.start("subject", "a")
        wait_for_rest(host, "a")
        host.machines = [perdure.load(chart(renamed={}))]
        host.restart()
        host.post(*numbered(host, "a", [1], 2))
        wait_for_rest(host, "a")
        assert "Instance 'a' waits for a deploy" in caplog.text
        host.machines = [COUNTER]
        host.restart()
        host.server.advance(301)
        assert host.result("a") == [1]


@pytest.mark.parametrize(("src", "function"), [("child", "run"), ("hang", "attempt")])
def test_a_run_that_inngest_ends_is_not_waited_for(open_host, src, function):
    release = threading.Event()
    actors = {"child": perdure.load(chart("child", idle={})), "hang": lambda: release.wait(30)}
    with open_host([perdure.load(chart(work={"invoke": {"id": "it", "src": src}}), actors=actors)]) as host:
        host.start("subject", "a")
        [run] = until(lambda: host.runs(function, "a:it:1" if src == "child" else "a"))
        host.server.cancel(run)
        with pytest.raises(perdure.Failure, match="it was cancelled"):
            host.result("a")
        release.set()


def test_large_states_and_events_keep_within_inngests_limits(open_host):
    dice = random.Random(1)
    texts = ["".join(chr(dice.randrange(0x400, 0x4FF)) for _ in range(120_000)) for _ in range(5)]
    with open_host([perdure.load(chart(idle={"on": {"ADD": ADD, "GO": "end"}}) | {"output": None})]) as host:
        with pytest.raises(perdure.DataError, match="a message on Inngest may take 250,000"):
            host.host.message("a", {"type": "ADD", "n": "x" * 250_000})
        host.start("subject", "a")
        for text in texts:
            host.send("a", {"type": "ADD", "n": text})
        assert "but Inngest keeps 1,000,000" in until(lambda: host.events("dead-letter"))[0]["reason"]
        assert host.snapshot("a").context["seen"] == texts[:4] and len(host.runs("run")) > 1


def test_a_full_mailbox_leaves_messages_with_their_relays_but_takes_the_one_that_is_awaited():
    mailbox, messages = Mailbox(), [Message("a", f"m{n}", "x" * 150_000, 0, sequence_id=n) for n in range(1, 5)]
    assert [mailbox.accept(each, ["inbox"]) for each in (*messages[1:], messages[0])] == [True, True, False, True]
    assert Mailbox.from_json(json.loads(json.dumps(mailbox.to_json()))).ready == messages[:3]


def test_an_instances_message_stops_waiting_for_one_that_was_given_up():
    mailbox, message = Mailbox(), Message("a", "second", "{}", 0, sender="b", follows="first")
    assert mailbox.accept(message, ["inbox"]) and not mailbox.ready
    mailbox.expire(GAP_TIMEOUT)
    assert (mailbox.ready, mailbox.rejected) == ([message], [])


def test_bad_arguments_are_refused_before_anything_is_sent(server):
    host = RelayHost(server.client, [COUNTER])
    for call in (
        lambda: RelayHost(server.client, [COUNTER], name='a"b'),
        lambda: host.start_message("other", "a"),
        lambda: host.start_message("subject", ""),
        lambda: host.message("a", "xstate.done.actor.charge"),
        lambda: host.message("a", "GO", sequence_id=0),
        lambda: host.message("a", "GO", sequence_id="1"),
    ):
        with pytest.raises(perdure.PerdureError):
            call()


def test_the_example(server, monkeypatch, capsys):
    monkeypatch.setenv("INNGEST_DEV", server.url)
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/inngest/app.py"))
    client, host, server.speed = example["client"], example["host"], 20
    assert client.event_api_origin.startswith(server.url)
    server.serve(*host.functions, example["tell"], app=example["app"])
    client.send_sync([host.start_message("claim", "c-1", {"cents": 4200}), host.message("c-1", "APPROVE", "a-7")])
    until(lambda: any(run.function.id == "expenses-tell" and run.status == "completed" for run in server.runs))
    paying, ended = capsys.readouterr().out.splitlines()
    assert paying.startswith("Paying 4200") and ended == """Claim 'c-1' has ended with {"paid":4200}"""


def test_an_instance_that_always_has_work_can_still_be_stopped(open_host):
    again = {"type": "@perdure.send", "to": {"instance": "a"}, "event": "NEXT"}
    with open_host(
        [perdure.load(chart(busy={"entry": again, "on": {"NEXT": {"target": "busy", "reenter": True}}}))]
    ) as host:
        host.start("subject", "a")
        host.cancel("a")
        with pytest.raises(perdure.InstanceCancelledError):
            host.result("a")


def test_an_event_from_long_before_the_start_beats_the_first_timer(open_host, monkeypatch):
    monkeypatch.setattr("perdure.hosts.inngest.relay.relays._EVEN_TRIES", 0)
    monkeypatch.setattr("perdure.hosts.inngest.relay.relays._pause", lambda tries: 3_600_000 if first else 1000)
    first = [True]
    with open_host([perdure.load(chart(idle={"after": {"10m": "got"}, "on": {"GO": "got"}}))]) as host:
        host.post(host.host.message("a", "GO"))
        until(lambda: host.runs("relay")[0].wait)
        first.clear()
        host.start("subject", "a")
        assert host.result("a") == {"type": "GO"}


def test_a_relay_that_inngest_gives_up_is_followed_by_another_and_then_reported(open_host):
    def lose(run):
        until(lambda: run.sleep)
        host.server.cancel(run)
        data = {"function_id": run.function.id, "run_id": run.id, "event": run.event, "error": {"message": "down"}}
        host.server.receive({"name": "inngest/function.failed", "data": data})

    with open_host([COUNTER]) as host:
        host.post(host.host.message("a", "GO"))
        lose(host.runs("relay")[0])
        lose(until(lambda: host.runs("relay")[1:])[0])
        assert until(lambda: host.events("dead-letter"))[0]["reason"].endswith(": down")


def test_a_retry_waits_from_the_end_of_its_attempt(open_host, server):
    times = []

    def slow(effect):
        if effect.attempt == 1:
            server.advance(400)
        times.append(server.now())
        if effect.attempt == 1:
            raise perdure.Failure("later", retry_after="10s")

    with open_host([perdure.load(chart(go={"entry": "slow", "always": "end"}), actions={"slow": slow})]) as host:
        host.start("subject", "a")
        host.result("a")
    assert times[1] - times[0] > 9.9


def test_a_relatives_message_follows_one_that_is_no_longer_among_those_seen(monkeypatch):
    monkeypatch.setattr("perdure.hosts.inngest.relay.mailbox.MAX_SEEN", 1)
    messages = [Message("a", "first", "{}", 1, sender="b"), Message("a", "other", "{}", 2)]
    mailbox, messages = Mailbox(), [*messages, Message("a", "second", "{}", 3, sender="b", follows="first")]
    assert all(mailbox.accept(each, ["inbox"]) for each in messages) and mailbox.ready == messages


def test_a_hold_on_an_id_that_was_skipped_or_has_failed_is_sent_again(open_host):
    with open_host([COUNTER]) as host:
        host.start("subject", "a")
        for _ in range(2):
            [run] = until(
                lambda: [run for run in host.runs("run") if run.wait and run.wait[0]["opts"]["timeout"] == "6d"]
            )
            steps = len(run.steps)
            host.server.advance(6 * DAY)
            until(lambda: len(run.steps) > steps + 1 and run.wait)  # noqa: B023
        [first] = until(lambda: host.runs("start", status="running"))
        host.server.cancel(first)
        host.server.advance(3601)
        [second] = until(lambda: host.runs("start", status="running"))
        host.server.cancel(second)
        data = {"function_id": second.function.id, "run_id": second.id, "event": second.event}
        host.server.receive({"name": "inngest/function.failed", "data": data})
        [third] = until(lambda: host.runs("start", status="running"))
        assert third.event["data"]["until"] == first.event["data"]["until"] and not host.events("dead-letter")
