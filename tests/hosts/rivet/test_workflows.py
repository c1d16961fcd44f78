import asyncio
import json

import pytest

import perdure
from perdure.hosts import rivet
from tests.hosts.rivet.cases import chart
from tests.hosts.rivet.double import open_double
from tests.hosts.rivet.workflows import WorkflowCases

MACHINE = perdure.load(chart(idle={"on": {"GO": "end"}}))
START = {"start": {"id": "a", "chart": "subject", "execution": "x"}, "input": None}


class TestDouble(WorkflowCases):
    host = staticmethod(open_double)


def turn(workflow, answer=None, body=None, now=0, at=None):
    """One turn on an adapter of its own, as after a restart. With no earlier answer, it is the start."""
    adapter = rivet.create_adapter([MACHINE], workflows=workflow and {"subject": workflow})
    body = body if answer else START
    message = None if body is None else {"text": json.dumps(body), "at": now if at is None else at}
    return asyncio.run(adapter.turn(answer and answer["state"], message, now))


def ending_in(answer):
    assert answer["ended"]
    return json.loads(answer["state"])["ending"]


def test_a_scheduled_event_waits_for_those_that_were_accepted_before_it_was_due():
    async def workflow(context, input):
        await context.schedule("timer", "TIMER", 100)
        return [(await context.receive(f"event:{n}"))["type"] for n in range(3)]

    answer = turn(workflow)
    assert (answer["queues"], answer["due"]) == (["inbox", "results"], 100)
    for type, at in (("EARLY", 99), ("LATE", 101)):
        answer = turn(workflow, answer, {"event": {"type": type}}, now=500, at=at)
    assert ending_in(answer)[1] == ["EARLY", "TIMER", "LATE"]


def test_a_step_runs_only_once_all_before_it_is_saved_and_a_sleep_starts_after_it():
    calls = []

    async def workflow(context, input):
        event = await context.receive("event:0")
        await context.step("note", lambda: calls.append(event.pop("type")))
        await context.sleep("pause", 100)

    answer = turn(workflow, turn(workflow), {"event": {"type": "GO"}})
    assert (calls, answer["queues"]) == ([], [])
    answer = turn(workflow, turn(workflow, answer), now=5000)
    assert (calls, answer["queues"], answer["due"]) == (["GO"], [], 5100)
    assert not turn(workflow, answer, now=5099)["ended"]
    assert (turn(workflow, answer, now=5100)["ended"], calls) == (True, ["GO"])


def test_a_deploy_that_does_not_fit_the_log_leaves_the_instance_alone():
    async def workflow(context, input):
        await context.step("one", lambda: 1)
        await context.receive("event:0")

    async def renamed(context, input):
        await context.step("two", lambda: 1)

    async def broken(context, input):
        raise KeyError

    async def shortened(context, input):
        pass

    answer = turn(workflow)
    for changed, reason in ((renamed, "step 'two'"), (broken, "KeyError"), (shortened, "returns"), (None, "workflows")):
        with pytest.raises(perdure.UsageError, match=reason):
            turn(changed, answer)


def test_an_instance_that_began_without_a_workflow_goes_on_without_it():
    async def workflow(context, input):
        raise AssertionError

    answer = turn(workflow, turn(None), {"event": {"type": "GO"}})
    assert json.loads(answer["state"])["snapshot"]["status"] == "done"


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda context: context.step("inner", print), "one call at a time"),
        (lambda context: {1, 2}, "set"),
        (lambda context: "x" * 400_000, "but Rivet keeps 400,000"),
    ],
)
def test_a_step_that_cannot_be_kept_fails_the_instance(function, reason):
    async def workflow(context, input):
        return await context.step("outer", lambda: function(context))

    assert reason in ending_in(turn(workflow))[2]["message"]


def test_a_workflow_that_is_no_function_is_refused():
    with pytest.raises(perdure.UsageError, match="must be an async function"):
        rivet.create_adapter([MACHINE], workflows={"subject": MACHINE})
