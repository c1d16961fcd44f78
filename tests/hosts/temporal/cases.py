"""What both the real server and the double have to show, beyond the contract."""

import asyncio
import threading
import time

import pydantic
import pytest

import perdure
from perdure.testing import HostContract
from tests.hosts import scenarios
from tests.waiting import until

END = {"type": "final", "output": {"@expr": "context"}}
COUNT = {"context": {"n": {"@expr": "context.n + 1"}}}
QUICKLY = perdure.Retry(max_retries=1, base_delay=1)


def machine(states, id="subject", **functions):
    chart = {"id": id, "initial": next(iter(states)), "context": {"n": 0}, "states": {**states, "end": END}}
    return perdure.load(chart, **functions)


class Cases(HostContract, scenarios.Identity, scenarios.Relatives, scenarios.NoSteps):
    @pytest.fixture(autouse=True)
    def _host(self, open_host):
        self.host = open_host

    @pytest.mark.parametrize("story", scenarios.ORDERS)
    def test_the_order_goes_as_on_the_simulator(self, story, tmp_path):
        scenarios.order_agrees_with_the_simulator(self.host, story, tmp_path)

    def test_an_event_whose_guard_fails_is_a_dead_letter_and_can_be_sent_again(self):
        world = {}
        subject = machine(
            {"idle": {"on": {"GO": {"guard": "ok", "target": "end"}}}}, guards={"ok": lambda: world["ok"]}
        )
        with self.host([subject], retry=QUICKLY) as host:
            host.start("subject", "a")
            host.send("a", "GO", "e1")
            (letter,) = until(lambda: host.dead_letters("a"))
            assert (letter["event"], letter["error"]["type"]) == ({"type": "GO"}, "TransitionError")
            world["ok"] = True
            host.send("a", "GO", "e1")
            assert host.result("a") == {"n": 0}

    def test_a_timer_whose_guard_fails_fails_the_instance(self):
        subject = machine({"idle": {"after": {"1": {"guard": "no", "target": "end"}}}}, guards={"no": lambda: 1 / 0})
        with self.host([subject], retry=QUICKLY) as host:
            host.start("subject", "a")
            with pytest.raises(perdure.Failure, match="division by zero"):
                host.result("a")

    def test_an_attempt_past_its_time_limit_is_cancelled_and_retried(self):
        attempts = []

        async def hang(effect):
            attempts.append(effect)
            await asyncio.Event().wait()

        on_error = {"target": "end", "context": {"n": {"@expr": "event.error.type"}}}
        subject = machine(
            {"work": {"invoke": {"src": "hang", "timeout": 20, "onError": on_error}}}, actors={"hang": hang}
        )
        with self.host([subject], retry=QUICKLY) as host:
            host.start("subject", "a")
            assert host.result("a") == {"n": "TimeoutError"}
        assert [(each.attempt, each.cancelled) for each in attempts] == [(1, True), (2, True)]

    @pytest.mark.parametrize("src", ["charge", "child"])
    def test_a_refund_waits_for_the_charge_to_settle(self, src):
        calls, release = [], threading.Event()

        def charge(effect):
            calls.append(effect)
            release.wait(30)
            calls.append("charged")

        child = machine({"work": {"invoke": {"src": "charge"}}}, "child", actors={"charge": charge})
        work = {"invoke": {"src": src, "settle": True}, "on": {"GO": {"target": "end", "actions": "refund"}}}
        actors = {"charge": charge, "child": child}
        with self.host(
            [machine({"work": work}, actors=actors, actions={"refund": lambda: calls.append("refund")})]
        ) as host:
            host.start("subject", "a")
            until(lambda: calls)
            host.send("a", "GO")
            until(lambda: calls[0].cancelled)
            assert (host.snapshot("a").state, calls[1:]) == ("end", [])
            release.set()
            host.result("a")
        assert calls[1:] == ["charged", "refund"]

    def test_an_instance_keeps_its_definition_after_a_deploy(self):
        def version(word):
            go = {"target": "end", "actions": [word, {"type": "@xstate.emit", "event": word}]}
            return machine(
                {"idle": {"on": {"GO": go}}}, actions={"old": lambda: calls.append(1), "new": lambda: calls.append(2)}
            )

        calls = []
        with self.host([version("old")], on_emit=lambda event: calls.append(event["type"])) as host:
            host.start("subject", "a")
            host.snapshot("a")
            host.machines = [version("new")]
            host.restart()
            host.start("subject", "b")
            for id in "ab":
                host.send(id, "GO")
                host.result(id)
        assert calls == [1, "old", 2, "new"]

    def test_a_timer_that_was_due_comes_before_a_later_event(self):
        began, release = threading.Event(), threading.Event()
        idle = {"entry": "slow", "after": {"1": {"target": "end", **COUNT}}, "on": {"GO": "end"}}
        with self.host([machine({"idle": idle}, actions={"slow": lambda: (began.set(), release.wait(30))})]) as host:
            host.start("subject", "a")
            until(began.is_set)
            due = next(iter(host.snapshot("a").ledger.timers.values()))["due"]
            until(lambda: time.time() * 1000 > due + 1)
            host.send("a", "GO")
            release.set()
            assert host.result("a") == {"n": 1}

    def test_a_send_to_a_missing_instance_fails(self):
        send = {"type": "@perdure.send", "to": {"instance": "nobody"}, "event": "HELLO"}
        with self.host([machine({"idle": {"entry": send}})], retry=QUICKLY) as host:
            host.start("subject", "a")
            with pytest.raises(perdure.Failure, match="nobody"):
                host.result("a")

    def test_events_are_fitted_to_their_models(self):
        class Pay(pydantic.BaseModel):
            cents: int

        idle = {"on": {"PAY": {"target": "end", "context": {"n": {"@expr": "event.cents"}}}}}
        chart = {"id": "subject", "initial": "idle", "schemas": {"events": {"PAY": "Pay"}}}
        with self.host([perdure.load({**chart, "states": {"idle": idle, "end": END}}, models={"Pay": Pay})]) as host:
            host.start("subject", "a")
            for cents in ("many", "5"):
                host.send("a", {"type": "PAY", "cents": cents})
            assert host.result("a") == {"n": 5}
            assert [letter["error"]["type"] for letter in host.dead_letters("a")] == ["DataError"]

    def test_assignments_are_validated_by_the_contexts_model(self):
        class Count(pydantic.BaseModel):
            n: int = 0

        idle = {"on": {"SET": {"target": "end", "context": {"n": {"@expr": "event.to"}}}}}
        chart = {"id": "subject", "initial": "idle", "schemas": {"context": Count}}
        with self.host([perdure.load({**chart, "states": {"idle": idle, "end": END}})], retry=QUICKLY) as host:
            host.start("subject", "a")
            for to in ("many", 5):
                host.send("a", {"type": "SET", "to": to})
            assert host.result("a") == {"n": 5}
            [letter] = host.dead_letters("a")
            assert "does not fit Count: n" in letter["error"]["message"]

    def test_a_tables_detached_sub_machine_is_a_child(self):
        calls = []
        row = {"from": "open", "event": "close", "to": "closed", "actions": ["note()", "raise('closed')"]}
        audit = {"detached": True, "states": {"open": {}, "closed": {"final": True}}, "transitions": [row]}
        states = {"idle": {"children": {"audit": audit}}, "end": {"final": True}}
        chart = {"id": "subject", "states": states, "transitions": [{"from": "idle", "event": "closed", "to": "end"}]}
        with self.host(
            [perdure.load(chart, actions={"note": lambda effect: calls.append(effect.instance_id)})]
        ) as host:
            host.start("subject", "a")
            host.send("a", "close")
            host.result("a")
        assert ["audit" in id for id in calls] == [True]
