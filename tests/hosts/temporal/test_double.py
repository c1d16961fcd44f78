import asyncio
import json
import random
from contextlib import contextmanager
from functools import partial

import pytest
from temporalio.exceptions import ActivityError, RetryState, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeout

import perdure
from perdure.core.snapshot import CHILD_ENDED
from perdure.hosts.temporal.execution import MAX_SEEN
from perdure.hosts.temporal.jobs import MAX_RUNNING
from perdure.hosts.temporal.workflow import _outcome_of
from perdure.testing import VirtualClock
from tests.hosts import scenarios
from tests.hosts.temporal import cases
from tests.hosts.temporal.cases import COUNT, machine
from tests.hosts.temporal.double import DoubleHost, Workflow
from tests.hosts.temporal.real import event_loop
from tests.waiting import until


@pytest.fixture
def open_host():
    @contextmanager
    def open_host(machines, **options):
        with event_loop() as run:
            yield DoubleHost(run, machines, **options)

    return open_host


class TestDouble(cases.Cases):
    pass


@pytest.mark.parametrize("trace", scenarios.UNTIMED[::8], ids=lambda trace: trace.name)
def test_it_does_what_xstate_did(open_host, trace):
    scenarios.replay(open_host, trace)


@pytest.mark.parametrize("trace", scenarios.TIMED[::2], ids=lambda trace: trace.name)
def test_its_timers_do_what_those_of_xstate_did(open_host, trace):
    clock = VirtualClock()
    scenarios.replay(partial(open_host, clock=clock), trace, clock)


def test_a_wide_fan_out_keeps_within_the_limit_across_runs(open_host):
    async def double(input):
        return input * 2

    done = {"target": "end", "context": {"n": {"@expr": "event.output"}}}
    invoke = {"src": "double", "each": "range(2100)", "concurrency": 2100, "onDone": done}
    with open_host([machine({"work": {"invoke": invoke}}, actors={"double": double})]) as host:
        host.fullness = lambda workflow: min(workflow.history / 2, 2)
        host.start("subject", "a")
        assert host.result("a") == {"n": list(range(0, 4200, 2))}
        assert 1 < host.most_pending <= MAX_RUNNING
        assert host.workflows["a"].runs > 1


def test_a_function_that_outlasts_the_history_runs_again_under_its_key(open_host):
    attempts = []

    async def watch(effect):
        attempts.append(effect)
        if len(attempts) == 1:
            await asyncio.Event().wait()

    work = {"invoke": {"src": "watch", "retry": False, "onDone": "end"}, "on": {"ADD": COUNT}}
    with open_host([machine({"work": work}, actors={"watch": watch})]) as host:
        host.start("subject", "a")
        until(lambda: attempts)
        host.fullness = lambda workflow: 2 if workflow.runs == 1 else 0
        host.send("a", "ADD")
        assert host.result("a") == {"n": 1}
    assert [each.cancelled for each in attempts] == [True, False]
    assert attempts[0].idempotency_key == attempts[1].idempotency_key


def test_only_the_latest_event_ids_are_kept(open_host):
    async def send():
        for number in (*range(MAX_SEEN + 1), 1, 0):
            await host.signal("a", {"event": "ADD", "id": str(number)})

    with open_host([machine({"idle": {"on": {"ADD": COUNT, "GO": "end"}}})]) as host:
        host.start("subject", "a")
        host.run(send())
        host.send("a", "GO")
        assert host.result("a") == {"n": MAX_SEEN + 2}


def test_a_state_too_large_to_carry_goes_on_in_its_run_and_fails_only_near_the_limit(open_host):
    add = {"context": {"n": {"@expr": "context.n + 1"}, "kept": {"@expr": "context.kept + [event.text]"}}}
    with open_host([machine({"idle": {"on": {"ADD": add}}})]) as host:
        host.fullness = lambda workflow: 0
        host.start("subject", "a", {"kept": []})
        for seed in range(3):
            host.send("a", {"type": "ADD", "text": random.Random(seed).randbytes(450_000).hex()})
        until(lambda: host.snapshot("a").context["n"] == 3)
        host.fullness = lambda workflow: 1
        host.send("a", {"type": "ADD", "text": ""})
        until(lambda: host.snapshot("a").context["n"] == 4)
        assert host.workflows["a"].runs == 1
        assert "cannot continue as new yet" in host.warnings[0]
        host.fullness = lambda workflow: 8
        host.send("a", {"type": "ADD", "text": ""})
        with pytest.raises(perdure.Failure, match="state is larger"):
            host.result("a")


@pytest.mark.parametrize(("kind", "go"), [("actions", {"actions": "old"}), ("guards", {"guard": "old"})])
def test_an_instance_waits_for_a_function_that_a_deploy_took_away(open_host, kind, go):
    calls = []
    old = machine({"idle": {"on": {"GO": {"target": "end", **go}}}}, **{kind: {"old": lambda: not calls.append(1)}})
    with open_host([old]) as host:
        host.start("subject", "a")
        host.snapshot("a")
        host.machines = [machine({"idle": {"on": {"GO": "end"}}})]
        host.restart()
        host.send("a", "GO")
        assert "waits for a worker" in until(lambda: host.warnings)[0]
        assert calls == []
        host.machines = [old]
        host.restart()
        assert host.result("a") == {"n": 0}
    assert calls == [1]


def test_a_retry_that_is_asked_again_with_its_definition_is_otherwise_as_long_as_it_was(open_host, monkeypatch):
    """The lengths of requests decide how many start at once, and no kept history has a retry that met a new deploy."""
    answers = iter([{"error": {"type": "Down", "message": "", "data": None}, "retry": True}, {"unknown": True}])
    requests = []

    async def perform(request):
        requests.append(json.loads(request))
        return next(answers, {"output": None})

    entry = {"type": "charge", "retry": {"base_delay": 1}}
    with open_host([machine({"work": {"entry": entry, "always": "end"}}, actions={"charge": lambda: None})]) as host:
        monkeypatch.setattr(host.services, "perform", perform)
        host.start("subject", "a")
        host.result("a")
    first, retry, again = requests
    assert retry.keys() - first.keys() == {"failures", "due", "tried"}
    assert again == {**retry, "definition": again["definition"]}


def test_work_that_lost_all_its_workers_fails_the_instance_and_never_reaches_on_error(open_host, monkeypatch):
    """The double has no workers to lose, so it reports the error that the SDK gives after the last attempt."""
    names = dict.fromkeys(("identity", "activity_type", "activity_id"), "")
    error = ActivityError(
        "failed", scheduled_event_id=1, started_event_id=2, retry_state=RetryState.MAXIMUM_ATTEMPTS_REACHED, **names
    )
    error.__cause__ = TemporalTimeout("no heartbeat", type=TimeoutType.HEARTBEAT, last_heartbeat_details=[])
    attempts = []

    async def lose(request):
        attempts.append(request)
        handle = asyncio.Future()
        handle.set_exception(error)
        return _outcome_of(handle)

    work = {"invoke": {"src": "charge", "onError": "end"}}
    with open_host([machine({"work": work}, actors={"charge": lambda: None})]) as host:
        monkeypatch.setattr(host.services, "perform", lose)
        host.start("subject", "a")
        with pytest.raises(perdure.Failure, match="outcome is unknown") as raised:
            host.result("a")
    assert (raised.value.type, len(attempts)) == ("WorkLostError", 1)


@pytest.mark.parametrize("is_replay", [False, True])
def test_a_delayed_send_misses_a_later_child_except_in_a_replay_of_the_first_release(open_host, monkeypatch, is_replay):
    async def execution_id(workflow):
        return None if is_replay else workflow.run_id

    monkeypatch.setattr(Workflow, "execution_id", execution_id)
    later = {"type": "@perdure.send", "to": {"child": "k"}, "event": "PING", "delay": "1h"}
    states = {"a": {"entry": later, "invoke": {"id": "k", "src": "kid"}, "on": {"GO": "b"}}, "b": {}}
    with open_host([machine(states, actors={"kid": perdure.load({"id": "kid", "on": {"PING": {}}})})]) as host:
        host.fullness = lambda workflow: 0  # A replay is of one run.
        host.start("subject", "a")
        host.send("a", "GO")
        until(lambda: host.snapshot("a").state == "b")
        [timer] = host.snapshot("a").ledger.timers.values()
        assert (CHILD_ENDED in timer) != is_replay
