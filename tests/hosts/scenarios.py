"""What is run on every host beside the contract: traces recorded from XState, and the demo's order.

`open_host(machines, deps=None)` is a context manager that gives a `perdure.testing.Host`.
"""

import asyncio
import threading
import time

import pytest

import perdure
from perdure.demo import CHART, functions
from perdure.demo.provider import Provider
from perdure.testing import Simulator
from tests.conformance.traces import TRACES
from tests.waiting import until

# The traces with timers turn on single milliseconds, so they need a virtual clock, which real servers lack.
TIMED = [trace for trace in TRACES if trace.kind == "timers"]
UNTIMED = [trace for trace in TRACES if trace.kind != "timers"]


def replay(open_host, trace, clock=None):
    """Each invoked function waits for the step that resolves or rejects it. A host on a `clock` has `advance`."""
    runs, lock = [], threading.Lock()

    async def task(input, effect):
        with lock:
            runs.append(run := {"name": input["name"], "id": tuple(map(int, effect.id.split(":"))), "end": None})
        while not (run["end"] or effect.cancelled):
            await asyncio.sleep(0.005)
        if run["end"] == "reject":
            raise perdure.Failure("failed")
        return "result"

    def gist(snapshot):
        # The tokens of actors and timers tell whether an event with no other trace was applied.
        return snapshot.value, snapshot.context, snapshot.ledger.actors, snapshot.ledger.timers

    def agrees():
        return gist(host.snapshot("t")) == gist(model.snapshot) and len(actions) >= len(model.actions)

    def advance(goal):
        while clock.now() < goal:
            leap = min([goal, *(timer["due"] for timer in model.snapshot.ledger.timers.values())]) - clock.now()
            model.advance(leap), host.advance(leap)
            until(agrees)

    machine, actions = trace.machine(task)
    model, started = Simulator(trace.machine()[0], now=clock and clock.now()), {}
    with open_host([machine]) as host:
        host.start(machine.id, "t")
        try:
            for step in trace.steps:
                match step.do:
                    case {"send": event}:
                        model.send(event), host.send("t", event)
                    case {"advance": milliseconds}:
                        advance(clock.now() + milliseconds)
                    case {"resolve": name} | {"reject": name}:
                        until(lambda: sum(run["name"] == name for run in runs) >= len(started[name]))  # noqa: B023
                        latest = max((run for run in runs if run["name"] == name), key=lambda run: run["id"])
                        latest["end"] = verb = next(iter(step.do))
                        model.resolve(name, "result") if verb == "resolve" else model.reject(name, RuntimeError())
                for name, actor in model.snapshot.ledger.actors.items():
                    started.setdefault(name, set()).add(actor["token"])
                until(agrees)
                step.check(host.snapshot("t"), actions)
        finally:
            for run in runs:
                run["end"] = run["end"] or "resolve"


ORDERS = {
    "shipped": ({"card": "flaky"}, ["PACKED"]),
    "cancelled": ({}, ["CANCEL"]),
    "overdue": ({"ship_within": "3s"}, []),
    "declined": ({"card": "declined"}, None),
}


def _order():
    """The demo's chart, and a list of the functions it calls with their contexts."""
    calls = []

    def watched(name):
        function = getattr(functions, name)

        def call(context, input, effect, deps):
            calls.append((name, {**context, "ship_by": bool(context["ship_by"])}))
            given = {"context": context, "input": input, "effect": effect, "deps": deps}
            return function(
                **{key: given[key] for key in function.__code__.co_varnames[: function.__code__.co_argcount]}
            )

        return call

    table = {name: watched(name) for name in ("charge", "refund", "ask_warehouse", "write_invoice")}
    return perdure.load(CHART, actions=table, actors=table), calls


def order_agrees_with_the_simulator(open_host, story, folder):
    input, events = ORDERS[story]
    input = {"order": "o-1", "cents": 500, **input}
    (machine, expected), theirs = _order(), Provider(folder / "simulated.db")
    simulator = Simulator(machine, input, deps=theirs)
    states = [simulator.advance("1s").state, *(simulator.send(event).state for event in events or ())]
    final = simulator.advance("1h")

    (machine, calls), ours = _order(), Provider(folder / "real.db")
    with open_host([machine], deps=ours) as host:
        host.start("order", "o-1", input)
        until(lambda: host.snapshot("o-1").state == states[0])
        for event, state in zip(events or (), states[1:], strict=True):
            host.send("o-1", event)
            until(lambda: host.snapshot("o-1").state == state)  # noqa: B023
        assert (host.result("o-1"), host.snapshot("o-1").state) == (final.output, final.state)
    assert calls == expected
    assert [each[2:] for each in ours.requests()] == [each[2:] for each in theirs.requests()]


def a_time_out_waits_to_settle(open_host, src):
    """The `src` is the function "charge", or the "child" that invokes it. An async "lookup" is simply cancelled."""
    calls = []

    def charge(effect):
        until(lambda: effect.cancelled)
        time.sleep(0.2)  # a refund that did not wait would come now
        calls.append("charged")

    async def lookup():
        await asyncio.sleep(60)

    def invoking(id, invoke, **options):
        failed = {"target": "end", "context": {"error": {"@expr": "event.error.type"}}}
        end = {"type": "final", "output": {"@expr": "context.error"}, **options}
        states = {"work": {"invoke": {**invoke, "onDone": "end", "onError": failed}}, "end": end}
        return {"id": id, "initial": "work", "context": {"error": None}, "states": states}

    limit, actors = {"timeout": 50, "retry": False}, {"charge": charge, "lookup": lookup}
    actors["child"] = perdure.load(invoking("child", {"src": "charge", **limit}), actors=actors)
    chart = invoking("subject", {"src": src, "settle": True, **({} if src == "child" else limit)}, entry="refund")
    with open_host([perdure.load(chart, actors=actors, actions={"refund": lambda: calls.append("refund")})]) as host:
        host.start("subject", "a")
        assert host.result("a") == (None if src == "child" else "TimeoutError")
    assert calls == (["refund"] if src == "lookup" else ["charged", "refund"])


CHILD_ENDINGS = {
    "by itself": {"after": {50: "end"}},
    "by a failure": {"invoke": [{"src": "charge"}, {"src": "fail", "retry": False}]},
    "after a time-out and a stop": {
        "invoke": {"src": "finish", "timeout": 30, "retry": False, "onError": "end"},
        "after": {100: "end"},
    },
}


def a_settled_child_outlasts_its_charge(open_host, ending):
    calls, began = [], threading.Event()

    def charge(effect):
        began.set()
        until(lambda: effect.cancelled)
        time.sleep(0.3)  # a refund that did not wait would come now
        calls.append("charged")

    async def finish():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.5)
            calls.append("charged")

    def fail():
        began.wait(30)
        raise perdure.Failure("no")

    work = {"invoke": {"src": "charge"}, **CHILD_ENDINGS[ending]}
    child = {"id": "child", "initial": "work", "states": {"work": work, "end": {"type": "final"}}}
    invoke = {"src": "child", "settle": True, "onDone": "end", "onError": "end"}
    states = {"work": {"invoke": invoke}, "end": {"type": "final", "entry": "refund"}}
    machine = perdure.load(
        {"id": "subject", "initial": "work", "states": states},
        actors={"child": perdure.load(child, actors={"charge": charge, "finish": finish, "fail": fail})},
        actions={"refund": lambda: calls.append("refund")},
    )
    with open_host([machine]) as host:
        host.start("subject", "a")
        host.result("a")
    assert calls == ["charged", "refund"]


class Settling:
    """For a host that has children, and a fixture `open_host`."""

    @pytest.mark.parametrize("src", ["charge", "lookup", "child"])
    def test_a_time_out_waits_for_the_function(self, open_host, src):
        a_time_out_waits_to_settle(open_host, src)

    @pytest.mark.parametrize("ending", CHILD_ENDINGS)
    def test_however_a_settled_child_ends_the_refund_waits(self, open_host, ending):
        a_settled_child_outlasts_its_charge(open_host, ending)


class NoSteps:
    """For a host that stores no steps. The test's class opens it with `self.host`."""

    def test_steps_are_refused_and_progress_is_harmless(self):
        steps_are_refused_and_progress_is_harmless(self.host)


def steps_are_refused_and_progress_is_harmless(open_host):
    def work(effect):
        effect.progress("a token")
        return effect.step("one", int)

    invoke = {"src": "work", "retry": {"max_retries": 0}, "onDone": "end", "onError": "end"}
    end = {"type": "final", "output": {"@expr": "event.error.type"}}
    chart = {"id": "subject", "initial": "a", "states": {"a": {"invoke": invoke}, "end": end}}
    with open_host([perdure.load(chart, actors={"work": work})]) as host:
        host.start("subject", "a")
        assert host.result("a") == "UnsupportedOperationError"


class Identity:
    """For any host. The test's class opens it with `self.host`."""

    def test_functions_and_expressions_have_the_id(self):
        functions_and_expressions_have_the_id(self.host)


def functions_and_expressions_have_the_id(open_host):
    noted = []
    row = {"from": "idle", "event": "GO", "to": "end", "guards": ["is_mine(job_id)", "is_known"]}
    row["actions"] = ["assign(again=instance_id)", "note()"]
    states = {"idle": {}, "end": {"final": True, "output": {"@expr": "context"}}}
    chart = {"id": "subject", "context": {"job_id": {"@expr": "instance_id"}}, "states": states, "transitions": [row]}
    guards = {"is_mine": lambda job_id, instance_id: job_id == instance_id, "is_known": lambda instance_id: instance_id}
    machine = perdure.load(
        chart,
        guards=guards,
        actions={"note": lambda instance_id, effect: noted.append((instance_id, effect.instance_id))},
    )
    with open_host([machine]) as host:
        host.start("subject", "a")
        host.send("a", "GO")
        output = host.result("a")
        id = noted[0][1]  # A test's ids have a prefix on a shared server.
        assert id.endswith("a") and (output, noted[0][0]) == ({"job_id": id, "again": id}, id)


class Relatives:
    """For a host that has children. The test's class opens it with `self.host`."""

    def test_relatives_watch_forward_and_route(self):
        relatives_watch_forward_and_route(self.host)


def relatives_watch_forward_and_route(open_host):
    """An event is forwarded to a child, whose change its parent sees. A grandchild reaches the hub by its systemId."""
    tell = {"type": "xstate.sendTo", "to": {"system": "hub"}, "event": {"type": "NOTE", "n": {"@expr": "input"}}}
    leaf = perdure.load({"id": "leaf", "on": {}, "entry": tell})
    # The leaf starts in a later transition, so that its message cannot overtake the snapshot.
    states = {
        "idle": {"on": {"GO": "busy"}},
        "busy": {"after": {0: "last"}},
        "last": {"invoke": {"src": "leaf", "input": 7}},
    }
    kid = perdure.load({"id": "kid", "initial": "idle", "states": states}, actors={"leaf": leaf})
    states = {"open": {"on": {"NOTE": {"target": "end", "guard": {"@expr": "event.n == 7"}}}}, "end": {"type": "final"}}
    hub = perdure.load({"id": "hub", "initial": "open", "states": states})
    seen = {"context": {"seen": {"@expr": "context.seen + [event.snapshot.value]"}}}
    invokes = [
        {"src": "hub", "systemId": "hub", "onDone": "end"},
        {"src": "kid", "autoForward": True, "onSnapshot": seen},
    ]
    states = {"work": {"invoke": invokes}, "end": {"type": "final", "output": {"@expr": "context.seen"}}}
    chart = {"id": "subject", "initial": "work", "context": {"seen": []}, "states": states}
    with open_host([perdure.load(chart, actors={"hub": hub, "kid": kid})]) as host:
        host.start("subject", "a")
        host.send("a", "GO")
        assert host.result("a")[:2] == ["idle", "busy"]
