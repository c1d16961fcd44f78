"""Temporal's reset, on the real server."""

import uuid

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

import perdure
from perdure.hosts.temporal import create_replayer
from perdure.hosts.temporal.workflow import WorkflowPort
from tests.hosts.temporal.cases import machine
from tests.waiting import until


def events_of(host, id, kind):
    events = host.run(host.handle(id).fetch_history()).events
    return [each for each in events if each.HasField(f"{kind}_event_attributes")]


def reset(host, id, to):
    """Do the first workflow task again, or the one that scheduled the last activity."""
    if to == "start":
        task = events_of(host, id, "workflow_task_completed")[0].event_id
    else:
        last = events_of(host, id, "activity_task_scheduled")[-1]
        task = last.activity_task_scheduled_event_attributes.workflow_task_completed_event_id
    execution = WorkflowExecution(workflow_id=host.id(id), run_id=host.run(host.handle(id).describe()).run_id)
    request = ResetWorkflowExecutionRequest(
        namespace="default",
        workflow_execution=execution,
        workflow_task_finish_event_id=task,
        request_id=uuid.uuid4().hex,
    )
    return host.run(host.server.client.workflow_service.reset_workflow_execution(request)).run_id


def shop(keys):
    """It charges at each `PAY`, and ends after two children in turn, each of which ends at `GO`."""
    actions = {"charge": lambda effect: keys.append(effect.idempotency_key)}
    child = machine({"idle": {"on": {"GO": "end"}}}, "child")
    pay = {"PAY": {"actions": "charge"}}
    states = {
        "first": {"invoke": {"id": "kid", "src": "child", "onDone": "second"}, "on": pay},
        "second": {"invoke": {"id": "kid", "src": "child", "onDone": "end"}, "on": pay},
    }
    return machine(states, actions=actions, actors={"child": child})


def is_idle(host):
    return not host.run(host.handle("a").describe()).raw_description.HasField("pending_workflow_task")


def pay(host, keys):
    """The signal comes in a workflow task of its own, with which a reset then begins."""
    until(lambda: is_idle(host))
    count, finished = len(keys), len(events_of(host, "a", "activity_task_completed"))
    host.send("a", "PAY")
    until(lambda: len(keys) > count and len(events_of(host, "a", "activity_task_completed")) > finished)


def has_children(host, count):
    return len(events_of(host, "a", "child_workflow_execution_started")) == count


def finish_child(host, token):
    until(lambda: has_children(host, token))
    host.send(f"a:kid:{token}", "GO")
    host.result(f"a:kid:{token}", "20s")


class Resets:
    @pytest.mark.parametrize("to", ["start", "activity"])
    def test_a_charge_that_runs_again_keeps_its_key_and_so_does_a_childs(self, open_host, to):
        keys, bugs = [], [perdure.Failure("charged, then a bug")] * 2

        def charge(effect):
            label = "child" if ":" in effect.instance_id else "parent"
            keys.append((label, effect.idempotency_key))
            if label == "parent" and bugs:
                raise bugs.pop()

        child = machine({"idle": {"entry": "charge", "always": "end"}}, "child", actions={"charge": charge})
        work = {"invoke": {"src": "child", "onDone": {"target": "end", "actions": "charge"}}}
        with open_host([machine({"work": work}, actions={"charge": charge}, actors={"child": child})]) as host:
            host.start("subject", "a")
            for _ in range(2):
                with pytest.raises(perdure.Failure, match="then a bug"):
                    host.result("a", "20s")
                reset(host, "a", to)
            assert host.result("a", "20s") == {"n": 0}
            host.run(create_replayer().replay_workflow(host.run(host.handle("a").fetch_history())))
        assert [label for label, _ in keys] == (
            ["child", "parent"] * 3 if to == "start" else ["child", *["parent"] * 3]
        )
        assert len(set(keys)) == 2

    def test_a_parent_hears_its_children_from_before_and_after_the_point_of_a_reset(self, open_host):
        keys = []
        with open_host([shop(keys)]) as host:
            host.start("subject", "a")
            finish_child(host, 1)
            until(lambda: has_children(host, 2))
            pay(host, keys)
            reset(host, "a", "activity")
            finish_child(host, 2)
            assert host.result("a", "20s") == {"n": 0}
        assert keys == [keys[0]] * 2

    @pytest.mark.parametrize("was_reset", ["before", "after", "both"])
    def test_an_instance_from_before_an_upgrade_keeps_the_keys_that_it_last_had(
        self, open_host, monkeypatch, was_reset
    ):
        """A port that is never upgraded records no patch, and makes its keys from the run's id, as perdure 0.1 did."""
        keys = []
        monkeypatch.setattr(WorkflowPort, "_is_upgraded", lambda port: False)
        with open_host([shop(keys)]) as host:
            host.start("subject", "a")
            until(lambda: has_children(host, 1))
            pay(host, keys)
            if was_reset != "after":
                reset(host, "a", "activity")
                until(lambda: events_of(host, "a", "activity_task_completed"))
            until(lambda: is_idle(host))
            execution, run = keys[-1].partition(":")[0], host.run(host.handle("a").describe()).run_id
            host.stop()
            monkeypatch.undo()
            host.restart()
            if was_reset == "after":
                reset(host, "a", "activity")
            until(lambda: events_of(host, "a", "activity_task_completed"))
            pay(host, keys)
            if was_reset == "both":
                reset(host, "a", "activity")
                until(lambda: len(keys) == 4)
            for token in (1, 2):
                finish_child(host, token)
            assert host.result("a", "20s") == {"n": 0}
        assert (execution, keys[1:3], keys[-1]) == (run, [f"{run}:1:0", f"{run}:2:0"], f"{run}:2:0")
