"""What is asked of Rivet beyond the contract, of the real actor and of its double alike."""

import asyncio
import threading
import time

import pytest

import perdure
from perdure.errors import DataError, InstanceNotFoundError, ResultTimeoutError, UsageError
from perdure.testing import HostContract
from tests.hosts import scenarios
from tests.waiting import until

QUICKLY = perdure.Retry(max_retries=1, base_delay=10)


def chart(id="subject", /, **states):
    end = {"type": "final", "output": {"@expr": "event"}}
    return {"id": id, "initial": next(iter(states)), "states": {**states, "end": end}}


class RivetCases(HostContract, scenarios.Identity, scenarios.Relatives, scenarios.NoSteps):
    @pytest.mark.parametrize("story", scenarios.ORDERS)
    def test_the_order_goes_as_on_the_simulator(self, story, tmp_path):
        scenarios.order_agrees_with_the_simulator(self.host, story, tmp_path)

    def test_a_send_after_the_end_or_to_nobody_is_refused_but_a_repeat_is_not(self):
        with self.host([perdure.load(chart(idle={"on": {"GO": "end"}}))]) as host:
            for call in (lambda: host.send("a", "GO"), lambda: host.snapshot("a"), lambda: host.cancel("a")):
                with pytest.raises(InstanceNotFoundError):
                    call()
            host.start("subject", "a")
            with pytest.raises(ResultTimeoutError):
                host.result("a", timeout=0)
            with pytest.raises(DataError, match="reserved"):
                host.send("a", "xstate.done.actor.charge")
            host.send("a", "GO", "e1")
            host.result("a")
            host.send("a", "GO", "e1")
            with pytest.raises(UsageError, match="has ended"):
                host.send("a", "GO", "e2")

    def test_ids_stay_text(self):
        ids = ["a,b", "a/b?c&d=%2C", "é😀 \0", "x" * 255, "x" * 254]
        with self.host([perdure.load(chart(idle={"on": {"GO": "end"}}))]) as host:
            for id in ids:
                host.start("subject", id)
                host.send(id, {"type": "GO", "id": id}, id)
            assert [host.result(id)["id"] for id in ids] == ids

    def test_sizes_up_to_the_limits_pass_and_larger_ones_are_refused(self, caplog):
        add = {"context": {"kept": {"@expr": "context.kept + [event.text]"}}}
        with self.host([perdure.load(chart(idle={"on": {"ADD": add, "GO": "end"}}))]) as host:
            host.start("subject", "a", {"kept": []})
            with pytest.raises(DataError, match="a message on Rivet may take 60,000"):
                host.send("a", {"type": "ADD", "text": '"' * 20_000})
            for size in [59_900] * 6 + [39_000, 5_000]:
                host.send("a", {"type": "ADD", "text": "x" * size})
            host.send("a", "GO")
            host.result("a")
            assert len(host.snapshot("a").context["kept"]) == 7
            assert [len(letter["event"]["text"]) for letter in host.dead_letters("a")] == [5_000]
        assert "but Rivet keeps 400,000" in caplog.text

    @pytest.mark.parametrize("output", ["x" * 70_000, (1, 2)], ids=["large", "tuple"])
    def test_an_output_that_cannot_be_kept_fails_the_instance_and_never_reaches_on_error(self, output):
        work = {"invoke": {"src": "make", "onDone": "end", "onError": "end"}}
        with self.host([perdure.load(chart(work=work), actors={"make": lambda: output})]) as host:
            host.start("subject", "a")
            with pytest.raises(perdure.Failure, match="output"):
                host.result("a")
            assert host.snapshot("a").status == "error"

    def test_an_event_whose_guard_keeps_raising_is_a_dead_letter_and_later_ones_apply(self, caplog):
        idle = {"on": {"BAD": {"target": "end", "guard": "broken"}, "GO": "end"}}
        with self.host([perdure.load(chart(idle=idle), guards={"broken": lambda: 1 / 0})], retry=QUICKLY) as host:
            host.start("subject", "a")
            host.send("a", "BAD")
            host.send("a", "GO")
            assert host.result("a") == {"type": "GO"}
            (letter,) = host.dead_letters("a")
        assert (letter["event"], letter["error"]["type"]) == ({"type": "BAD"}, "TransitionError")
        assert "Event 'BAD' of instance 'a' was not applied" in caplog.text

    def test_a_send_to_an_instance_that_does_not_exist_fails_the_sender(self):
        send = {"type": "@perdure.send", "to": {"instance": "nobody"}, "event": "HELLO"}
        with self.host([perdure.load(chart(go={"entry": send, "always": "end"}))], retry=QUICKLY) as host:
            host.start("subject", "a")
            with pytest.raises(perdure.Failure, match="no instance has the id 'nobody'"):
                host.result("a")

    def test_a_child_whose_id_is_in_use_fails(self):
        child = perdure.load(chart("child", idle={}))
        work = {"invoke": {"id": "kid", "src": "child", "onError": "end"}}
        with self.host([perdure.load(chart(work=work), actors={"child": child})]) as host:
            host.start("child", "a:kid:1")
            host.start("subject", "a")
            assert "belongs to another instance" in host.result("a")["error"]["message"]

    def test_a_child_whose_final_state_has_a_failing_action_gives_its_parent_the_error(self):
        def decline():
            raise perdure.Failure("no", "Declined")

        states = {"last": {"type": "final", "entry": "decline"}}
        child = perdure.load({"id": "child", "initial": "last", "states": states}, actions={"decline": decline})
        work = {"invoke": {"id": "kid", "src": "child", "onDone": "end", "onError": "end"}}
        with self.host([perdure.load(chart(work=work), actors={"child": child})]) as host:
            host.start("subject", "a")
            assert host.result("a")["error"]["type"] == "Declined"
            with pytest.raises(perdure.Failure, match="no"):
                host.result("a:kid:1")
            assert host.snapshot("a:kid:1").status == "error"

    def test_an_attempt_is_cut_off_at_its_time_limit(self):
        async def hang():
            await asyncio.Event().wait()

        work = {"invoke": {"src": "hang", "timeout": 20, "onError": "end"}}
        with self.host([perdure.load(chart(work=work), actors={"hang": hang})], retry=QUICKLY) as host:
            host.start("subject", "a")
            assert "outcome is unknown" in host.result("a")["error"]["message"]

    def test_leaving_a_state_cancels_its_async_function(self):
        seen = []

        async def hang(effect):
            try:
                await asyncio.Event().wait()
            finally:
                seen.append(effect.cancelled)

        work = {"invoke": {"src": "hang"}, "on": {"GO": "end"}}
        with self.host([perdure.load(chart(work=work), actors={"hang": hang})]) as host:
            host.start("subject", "a")
            host.send("a", "GO")
            assert until(lambda: seen) == [True]

    @pytest.mark.parametrize("src", ["charge", "child"])
    def test_with_settle_a_refund_waits_for_the_charge(self, src):
        calls, release = [], threading.Event()

        def charge(effect):
            calls.append("began")
            until(lambda: effect.cancelled)
            calls.append("told")
            release.wait(30)
            calls.append("charged")

        child = perdure.load(chart("child", work={"invoke": {"src": "charge"}}), actors={"charge": charge})
        work = {"invoke": {"src": src, "settle": True}, "on": {"GO": "refunding"}}
        machine = perdure.load(
            chart(work=work, refunding={"entry": "refund", "always": "end"}),
            actors={"charge": charge, "child": child},
            actions={"refund": lambda: calls.append("refunded")},
        )
        with self.host([machine]) as host:
            host.start("subject", "a")
            until(lambda: calls)
            host.send("a", "GO")
            until(lambda: "told" in calls)
            with pytest.raises(ResultTimeoutError):
                host.result("a", timeout=0.2)
            release.set()
            host.result("a")
        assert calls == ["began", "told", "charged", "refunded"]

    def test_an_event_accepted_before_a_deadline_beats_it_however_late_it_is_read(self):
        sent = threading.Event()

        def slow(now):
            until(lambda: sent.is_set() and time.time() * 1000 > now + 1600)

        idle = {"entry": "slow", "after": {"1500": "end"}, "on": {"GO": "end"}}
        with self.host([perdure.load(chart(idle=idle), actions={"slow": slow})]) as host:
            host.start("subject", "a")
            host.send("a", "GO")
            sent.set()
            assert host.result("a") == {"type": "GO"}

    def test_a_timer_that_is_always_due_does_not_keep_events_out(self):
        idle = {"after": {"0": {"target": "idle", "reenter": True}}, "on": {"GO": "end"}}
        with self.host([perdure.load(chart(idle=idle))]) as host:
            host.start("subject", "a")
            until(lambda: host.snapshot("a").ledger.serial > 3)
            host.send("a", "GO")
            assert host.result("a") == {"type": "GO"}
