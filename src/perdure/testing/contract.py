"""What every host has to do, as tests that anyone can run on an adapter."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, Literal, Protocol

from perdure.chart.data import Event
from perdure.core.effect_info import EffectInfo
from perdure.core.loading import load
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.errors import Failure, InstanceCancelledError, Refusal, UnsupportedOperationError

Capability = Literal["timers", "children", "sends", "stopping_actors"]

_QUICKLY = {"max_retries": 2, "base_delay": 10}
_EXACT = {"z": 1, "a": 1.0, "big": 10**30, "text": "a\0é😀\u2028", "empty": {}}


class Host(Protocol):
    """A running host, as the contract drives it. The machines' functions have to run in this process."""

    def start(self, chart: str, id: str, input: Any = None) -> object:
        """Start an instance. An id that was started before starts nothing.

        Args:
            chart: The id of one of the host's machines.
            id: The instance's id.
            input: The machine's input.
        """

    def send(self, id: str, event: str | Event, event_id: str | None = None) -> object:
        """Send an event. A host that loses events between waits first waits until the instance is waiting.

        Args:
            id: The instance's id.
            event: Its type, or a mapping with `type`.
            event_id: If given, a later event with the same id is dropped.
        """

    def snapshot(self, id: str) -> Snapshot:
        """Return the current snapshot of the instance `id`."""

    def result(self, id: str) -> Any:
        """Wait for the instance `id` to end, and return its output.

        Raises:
            Failure: The instance had a failure that nothing handled.
            InstanceCancelledError: The instance was stopped.
        """

    def cancel(self, id: str) -> object:
        """Stop the instance `id` and its children."""

    def restart(self) -> object:
        """Drop all that is held in memory, so that instances go on from what the host has stored."""


def _expr(text: str) -> dict[str, str]:
    return {"@expr": text}


def _chart(id: str = "subject", /, **states: Any) -> dict[str, Any]:
    """Starts in the first state. It ends with the context in `end`, and with the event in `got`."""
    finals = {
        name: {"type": "final", "output": _expr(output)} for name, output in (("end", "context"), ("got", "event"))
    }
    return {"id": id, "initial": next(iter(states)), "context": {"n": 0}, "states": {**states, **finals}}


def _same(found: Any, expected: Any) -> None:
    if repr(found) != repr(expected):
        raise AssertionError(f"expected {expected!r}, but the host gave {found!r}")


@contextmanager
def _raises(kind: type[Exception], text: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        if text not in str(error):
            raise
    else:
        raise AssertionError(f"expected {kind.__name__}")


_COUNT = {"context": {"n": _expr("context.n + 1")}}


class HostContract:
    """The tests that every host passes. Subclass it where pytest finds it, and define `host`.

    Attributes:
        gaps: What the host cannot do. A chart that needs one of these must raise `UnsupportedOperationError`.
        patience: The longest wait for anything, in seconds.

    Example:
        ```python
        class TestMyHost(HostContract):
            gaps = ("children",)

            @contextmanager
            def host(self, machines):
                yield MyHost(machines)
        ```
    """

    gaps: ClassVar[Collection[Capability]] = ()
    patience: ClassVar[float] = 60

    def host(self, machines: Sequence[Machine]) -> AbstractContextManager[Host]:
        """Open the host for one test.

        Args:
            machines: The machines that it has to run.

        Returns:
            A context manager that gives a `Host` with no instances.
        """
        raise NotImplementedError

    def _until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + self.patience
        while not condition():
            if time.monotonic() > deadline:
                raise AssertionError(f"the host did not get there in {self.patience} seconds")
            time.sleep(0.01)

    @contextmanager
    def _started(self, machine: Machine, input: Any = None) -> Iterator[Host]:
        with self.host([machine]) as host:
            host.start("subject", "a", input)
            yield host

    def _check(self, case: Callable[[Host], None], *machines: Machine, needs: Capability) -> None:
        """Run a case, or if the host has that gap, see that it refuses the chart."""
        if needs in self.gaps:
            with _raises(UnsupportedOperationError), self.host(machines) as host:
                host.start("subject", "a")
                host.result("a")
        else:
            with self.host(machines) as host:
                case(host)

    def test_output_and_data_come_back_exactly(self) -> None:
        go = {"target": "work", "context": {"sent": _expr("event.sent")}}
        work = {"src": "make", "onDone": {"target": "end", "context": {"made": _expr("event.output")}}}
        machine = load(_chart(idle={"on": {"GO": go}}, work={"invoke": work}), actors={"make": lambda: _EXACT})
        with self._started(machine, {"given": _EXACT}) as host:
            host.send("a", {"type": "GO", "sent": _EXACT})
            _same(host.result("a"), {"n": 0, "given": _EXACT, "sent": _EXACT, "made": _EXACT})

    def test_actions_run_in_order_under_stable_ids_and_keys_of_their_own(self) -> None:
        calls: list[tuple[str, int, str]] = []

        def plain(context: Any, effect: EffectInfo) -> None:
            calls.append((effect.id, context["n"], effect.idempotency_key))

        async def asynchronous(context: Any, effect: EffectInfo) -> None:
            plain(context, effect)

        go = {"target": "end", "actions": ["async", {"type": "@xstate.assign", **_COUNT}, "plain"]}
        chart = _chart(idle={"entry": "plain", "on": {"GO": go}})
        with self.host([load(chart, actions={"plain": plain, "async": asynchronous})]) as host:
            for id in "ab":
                host.start("subject", id)
                host.send(id, "UNKNOWN")
                host.send(id, "GO")
                host.result(id)
            _same([call[:2] for call in calls], [("0:0", 0), ("2:0", 0), ("2:1", 1)] * 2)
            _same([key.endswith(f":{id}") for id, _, key in calls], [True] * 6)
            _same(len({key for _, _, key in calls}), 6)

    def test_events_apply_in_order_and_once_for_each_id(self) -> None:
        add = {"context": {"seen": _expr("context.seen + [event.number]")}}
        with self._started(load(_chart(idle={"on": {"ADD": add, "GO": "end"}})), {"seen": []}) as host:
            for number in (1, 2, 1, 3, 2):
                host.send("a", {"type": "ADD", "number": number}, f"e{number}")
            host.send("a", "GO")
            _same(host.result("a")["seen"], [1, 2, 3])

    def test_a_deferred_event_is_released(self) -> None:
        machine = load(_chart(idle={"defer": "REPLY", "on": {"GO": "ready"}}, ready={"on": {"REPLY": "got"}}))
        with self._started(machine) as host:
            host.send("a", "REPLY")
            host.send("a", "GO")
            _same(host.result("a"), {"type": "REPLY"})

    def test_an_id_that_is_started_again_gives_the_first_run(self) -> None:
        calls: list[None] = []
        machine = load(_chart(go={"entry": "a", "always": "end"}), actions={"a": lambda: calls.append(None)})
        with self.host([machine]) as host:
            for number in (1, 2):
                host.start("subject", "a", {"n": number})
                _same((host.result("a"), len(calls)), ({"n": 1}, 1))

    def test_failures_are_retried_under_one_key(self) -> None:
        attempts: list[EffectInfo] = []

        def flaky(effect: EffectInfo) -> str:
            attempts.append(effect)
            if len(attempts) % 3:
                raise ConnectionError("not yet")
            return "at last"

        invoke = {"src": "flaky", "retry": _QUICKLY, "onDone": "got"}
        chart = _chart(work={"entry": {"type": "flaky", "retry": _QUICKLY}, "invoke": invoke})
        with self._started(load(chart, actions={"flaky": flaky}, actors={"flaky": flaky})) as host:
            _same(host.result("a")["output"], "at last")
            _same([(each.id, each.attempt) for each in attempts], [(id, n) for id in ("0:0", "0:1") for n in (1, 2, 3)])
            _same(len({each.idempotency_key for each in attempts}), 2)

    def test_a_failure_with_retry_after_costs_no_retry(self) -> None:
        attempts: list[int] = []

        def throttled(effect: EffectInfo) -> None:
            attempts.append(effect.attempt)
            if effect.attempt == 2:
                raise ConnectionError("the one retry")
            if effect.attempt < 5:
                raise Failure("slow down", retry_after="10ms")

        retry = {**_QUICKLY, "max_retries": 1}
        invoke = {"src": "throttled", "retry": retry, "onDone": "got"}
        chart = _chart(work={"entry": {"type": "throttled", "retry": retry}, "invoke": invoke})
        with self._started(load(chart, actions={"throttled": throttled}, actors={"throttled": throttled})) as host:
            host.result("a")
            _same(attempts, [1, 2, 3, 4, 5] * 2)

    def test_the_last_failure_goes_to_on_error_as_data(self) -> None:
        calls: list[str] = []

        def fail(input: str) -> None:
            calls.append(input)
            raise Failure("no funds", "Declined", _EXACT) if input == "final" else ConnectionError("down")

        invoke = {"src": "fail", "input": _expr("input"), "retry": _QUICKLY, "onError": "got"}
        with self._started(load(_chart(work={"invoke": invoke}), actors={"fail": fail}), "final") as host:
            _same(host.result("a")["error"], {"type": "Declined", "message": "no funds", "data": _EXACT})
            host.start("subject", "b", "passing")
            _same(host.result("b")["error"], {"type": "ConnectionError", "message": "down", "data": None})
            _same(calls, ["final", "passing", "passing", "passing"])

    def test_a_failure_that_nothing_handles_is_reported_and_nothing_later_runs(self) -> None:
        calls: list[None] = []

        def fail() -> None:
            raise Failure("for good")

        events = {"ACTION": {"target": "end", "actions": ["fail", "later"]}, "ACTOR": "work"}
        chart = _chart(idle={"on": events}, work={"invoke": {"src": "fail", "onDone": "end"}})
        actions = {"fail": fail, "later": lambda: calls.append(None)}
        with self.host([load(chart, actions=actions, actors={"fail": fail})]) as host:
            for event in ("ACTION", "ACTOR"):
                host.start("subject", event)
                host.send(event, event)
                with _raises(Failure, "for good"):
                    host.result(event)
            _same(calls, [])

    def test_cancelling_ends_the_instance(self) -> None:
        with self._started(load(_chart(idle={}))) as host:
            host.cancel("a")
            with _raises(InstanceCancelledError):
                host.result("a")

    def test_a_replay_repeats_no_effect_and_keeps_what_guards_answered(self) -> None:
        world, calls = {"open": True}, list[str]()
        chart = _chart(idle={"on": {"ADD": {**_COUNT, "guard": "open", "actions": "note"}, "GO": "end"}})
        actions = {"note": lambda effect: calls.append(effect.id)}
        with self._started(load(chart, actions=actions, guards={"open": lambda: world["open"]})) as host:
            host.send("a", "ADD")
            self._until(lambda: calls)
            world["open"] = False
            host.restart()
            host.send("a", "ADD")
            host.send("a", "GO")
            _same((host.result("a"), calls), ({"n": 1}, ["1:0"]))

    def test_a_guard_that_raises_a_refusal_is_false(self) -> None:
        def refuse() -> bool:
            raise Refusal("not today")

        refused = {"target": "got", "guard": "refuse"}
        chart = _chart(idle={"on": {"GO": refused, "ADD": [refused, _COUNT], "END": "end"}})
        with self._started(load(chart, guards={"refuse": refuse})) as host:
            host.send("a", "GO")
            host.send("a", "ADD")
            host.restart()
            host.send("a", "END")
            _same(host.result("a"), {"n": 1})

    def test_a_timer_fires_after_its_delay_across_a_restart(self) -> None:
        def case(host: Host) -> None:
            host.start("subject", "a")
            self._until(lambda: host.snapshot("a").state)
            host.restart()
            times = host.result("a")
            _same(times["to"] - times["from"] >= 1000, True)

        armed = {"type": "@xstate.assign", "context": {"from": _expr("now")}}
        fired = {"target": "end", "context": {"to": _expr("now")}}
        self._check(case, load(_chart(idle={"entry": armed, "after": {"1s": fired}})), needs="timers")

    def test_events_are_taken_while_a_timer_runs_and_can_cancel_it(self) -> None:
        def case(host: Host) -> None:
            host.start("subject", "a")
            host.send("a", "GO")
            _same(host.result("a"), {"n": 0})

        tick = {"type": "@xstate.raise", "event": "TICK", "id": "tick", "delay": 500}
        chart = _chart(
            idle={"after": {"1h": "got"}, "on": {"GO": {"target": "armed", "actions": tick}}},
            armed={"after": {"0": "quiet"}},
            quiet={"entry": {"type": "@xstate.cancel", "id": "tick"}, "on": {"TICK": _COUNT}, "after": {"1s": "end"}},
        )
        self._check(case, load(chart), needs="timers")

    def test_an_actor_is_stopped_with_its_state_and_its_result_is_not_taken(self) -> None:
        began, release = threading.Event(), threading.Event()

        def slow() -> None:
            began.set()
            release.wait(self.patience)

        def case(host: Host) -> None:
            host.start("subject", "a")
            self._until(began.is_set)
            host.send("a", "LEAVE")
            self._until(lambda: host.snapshot("a").state == "left")
            release.set()
            host.send("a", "GO")
            _same(host.result("a"), {"n": 0})

        work = {"invoke": {"src": "slow", "onDone": "got"}, "on": {"LEAVE": "left"}}
        chart = _chart(work=work, left={"on": {"GO": "end"}})
        self._check(case, load(chart, actors={"slow": slow}), needs="stopping_actors")

    def test_a_fan_out_gives_its_outputs_in_order(self) -> None:
        invoke = {"src": "double", "each": "range(5)", "concurrency": 2, "onDone": "got"}
        with self._started(load(_chart(work={"invoke": invoke}), actors={"double": lambda input: input * 2})) as host:
            _same(host.result("a")["output"], [0, 2, 4, 6, 8])

    def test_an_instance_sends_to_another(self) -> None:
        def case(host: Host) -> None:
            host.start("other", "b")
            host.send("b", "READY")
            host.start("subject", "a")
            _same((host.result("a"), host.result("b")), ({"n": 0}, {"type": "HELLO", "exact": _EXACT}))

        hello = {"type": "@perdure.send", "to": {"instance": "b"}, "event": {"type": "HELLO", "exact": _EXACT}}
        sender = load(_chart(go={"entry": hello, "always": "end"}))
        self._check(case, sender, load(_chart("other", idle={"on": {"HELLO": "got"}})), needs="sends")

    def test_a_child_takes_input_exchanges_messages_and_gives_its_output(self) -> None:
        def case(host: Host) -> None:
            host.start("subject", "a")
            _same(host.result("a")["output"], {"n": 6})

        ask = {"type": "@perdure.send", "to": "parent", "event": "ASK"}
        child = load(_chart("child", idle={"entry": ask, "on": {"ANSWER": {"target": "end", **_COUNT}}}))
        answer = {"actions": {"type": "@perdure.send", "to": {"child": "kid"}, "event": "ANSWER"}}
        work = {"invoke": {"id": "kid", "src": "child", "input": {"n": 5}, "onDone": "got"}, "on": {"ASK": answer}}
        self._check(case, load(_chart(work=work), actors={"child": child}), needs="children")

    def test_a_childs_failure_goes_to_its_parent(self) -> None:
        def fail() -> None:
            raise Failure("deep down", "Broken")

        def case(host: Host) -> None:
            host.start("subject", "a")
            _same(host.result("a")["error"], {"type": "Broken", "message": "deep down", "data": None})

        child = load(_chart("child", work={"invoke": {"src": "fail"}}), actors={"fail": fail})
        chart = _chart(work={"invoke": {"src": "child", "onError": "got"}})
        self._check(case, load(chart, actors={"child": child}), needs="children")

    def test_a_child_is_stopped_with_its_state(self) -> None:
        ids: list[str] = []

        def case(host: Host) -> None:
            host.start("subject", "a")
            self._until(lambda: ids)
            host.send("a", "GO")
            host.result("a")
            with _raises(InstanceCancelledError):
                host.result(ids[0])

        child = load(
            _chart("child", idle={"entry": "note"}), actions={"note": lambda effect: ids.append(effect.instance_id)}
        )
        chart = _chart(work={"invoke": {"src": "child"}, "on": {"GO": "end"}})
        self._check(case, load(chart, actors={"child": child}), needs="children")
