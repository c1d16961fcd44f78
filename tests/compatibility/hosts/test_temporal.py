"""What ran on a real server replays, and what was in flight there finishes on one."""

import asyncio
import json
import time
from datetime import timedelta
from functools import cache

import pytest
from temporalio import exceptions, workflow
from temporalio.client import WorkflowHistory
from temporalio.common import RetryPolicy
from temporalio.worker import Interceptor, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from perdure.hosts.temporal import create_replayer
from tests.compatibility.hosts.charts import A_WHILE
from tests.compatibility.hosts.fixtures import recordings
from tests.compatibility.hosts.stories import DEAD_LETTERS, PAUSE, STORIES
from tests.compatibility.hosts.temporal_stage import PERFORM, WORKFLOW, Stage, eventually
from tests.compatibility.hosts.world import World, in_order
from tests.hosts.temporal.real import serving

pytestmark = pytest.mark.xdist_group("kept temporal")
RECORDINGS = recordings("temporal")
CARRIED = [name for name, recording in RECORDINGS.items() if "carried" in recording]


def histories(runs):
    return [WorkflowHistory.from_json(run["id"], run["history"]) for run in runs]


def value_of(payloads):
    return json.loads(payloads.payloads[0].data)


def requests_in(history):
    scheduled = (each.activity_task_scheduled_event_attributes for each in history.events)
    return [value_of(each.input) for each in scheduled if each.activity_id]


def key_and_length(request):
    return json.loads(request)["key"], len(request)


def ending_in(history):
    """The result, the type of the failure, or the length of the history at which it continued as new."""
    last = history.events[-1]
    if last.HasField("workflow_execution_continued_as_new_event_attributes"):
        return max(each.event_id for each in history.events if each.HasField("workflow_task_started_event_attributes"))
    if last.HasField("workflow_execution_completed_event_attributes"):
        return value_of(last.workflow_execution_completed_event_attributes.result)
    return last.workflow_execution_failed_event_attributes.failure.application_failure_info.type or None


class Watcher(Interceptor):
    """A replay compares only the kinds and ids of commands. This keeps the requests and the ending too."""

    def __init__(self):
        self.requests, self.endings = {}, {}

    def workflow_interceptor_class(self, input):
        watcher = self

        class Outbound(WorkflowOutboundInterceptor):
            def start_activity(self, input):
                watcher.requests.setdefault(workflow.info().run_id, []).append(input.args[0])
                return super().start_activity(input)

            def continue_as_new(self, input):
                watcher.endings[workflow.info().run_id] = workflow.info().get_current_history_length()
                return super().continue_as_new(input)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

            async def execute_workflow(self, input):
                run = workflow.info().run_id
                try:
                    watcher.endings[run] = await super().execute_workflow(input)
                except exceptions.ApplicationError as error:
                    watcher.endings[run] = error.type
                    raise
                return watcher.endings[run]

        return Inbound


async def replay(runs):
    async def each():
        for history in runs:
            yield history

    # Outside debug mode, Temporal takes a pause of two seconds on a busy machine for a deadlock.
    await create_replayer(interceptors=[watcher := Watcher()], debug_mode=True).replay_workflows(each())
    return watcher


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_history_replays_with_the_same_requests_and_ending(name):
    """The lengths of requests decide how many activities start at once, so a replay has to give the same lengths."""
    for part in {"runs", "unfinished"} & RECORDINGS[name].keys():
        watcher = asyncio.run(replay(runs := histories(RECORDINGS[name][part])))
        for history in runs:
            assert watcher.endings.get(history.run_id) == ending_in(history)
            # An activity that is cancelled in the task that starts it never reaches the history.
            requests = iter(map(key_and_length, watcher.requests.get(history.run_id, [])))
            assert [each for each in map(key_and_length, requests_in(history)) if each not in requests] == []


@workflow.defn(sandboxed=False)
class Relay:
    @workflow.run
    async def run(self, requests: list[str]) -> None:
        options = {"start_to_close_timeout": timedelta(seconds=30), "retry_policy": RetryPolicy(maximum_attempts=1)}
        attempts = (workflow.execute_activity(PERFORM, request, **options) for request in requests)
        await asyncio.gather(*attempts, return_exceptions=True)


@pytest.mark.parametrize("format", sorted({name.partition("/")[0] for name in RECORDINGS}))
def test_an_activity_that_was_scheduled_before_an_upgrade_makes_the_same_call(format):
    async def serve(stage, name):
        recording = RECORDINGS[name]
        texts = [text for history in histories(recording["runs"]) for text in requests_in(history)]
        # A delivery has no receiver here, and an endless function nobody to stop it.
        texts = [text for text in texts if json.loads(text).get("effect", {"src": "endless"}).get("src") != "endless"]
        world = stage.worlds[recording["story"]] = World(recording["calls"])
        world.gate.set()
        await stage.client.execute_workflow(Relay.run, texts, id=name, task_queue=stage.queue)
        assert set(world.calls) == {call for call in world.past if call.function != "endless"}, name

    async def serve_all(address):
        stage = await Stage.connect(address, {})
        async with stage.worker(workflows=[Relay]):
            names = [name for name in RECORDINGS if name.startswith(f"{format}/") and "unfinished" in RECORDINGS[name]]
            await asyncio.gather(*(serve(stage, name) for name in names))

    with serving() as server:
        asyncio.run(serve_all(server.address))


async def take_up(stage, recording):
    name, carried = recording["story"], recording["carried"]
    world, steps = stage.worlds[name], STORIES[name].steps
    await eventually(lambda: len(world.waiting) == recording["waiting"], 20)
    await stage.play(name, steps[steps.index(PAUSE) :])
    await stage.family(carried, to_the_end=True)
    letters = [letter["error"]["type"] for letter in await stage.instances.dead_letters(name)]
    return await stage.ending(name), letters, world.calls


@cache
def finished(format):
    """How the carried states of one format ended. They run side by side, since each stop takes about a second."""
    chosen = {name: RECORDINGS[name] for name in CARRIED if name.startswith(f"{format}/")}
    latest = max(histories(each["runs"])[0].events[-1].event_time.seconds for each in chosen.values())
    if time.time() < latest + A_WHILE / 1000:
        pytest.skip("the recorded timers are not due yet; check this machine's clock")

    async def finish(address):
        worlds = {each["story"]: World(each["past"], charging=0.3) for each in chosen.values()}
        stage = await Stage.connect(address, worlds)
        # All exist before any runs, or a child's report could find no parent.
        for each in chosen.values():
            for id, state in each["carried"].items():
                await stage.client.start_workflow(WORKFLOW, state, id=id, task_queue=stage.queue)
        async with stage.worker(graceful_shutdown_timeout=timedelta(0)):
            plays = (asyncio.wait_for(take_up(stage, each), 40) for each in chosen.values())
            outcomes = await asyncio.gather(*plays, return_exceptions=True)
            for world in worlds.values():
                world.gate.set()
        return dict(zip(chosen, outcomes, strict=True))

    with serving() as server:
        return asyncio.run(finish(server.address))


@pytest.mark.parametrize("name", CARRIED)
def test_what_a_workflow_carried_over_finishes_with_the_same_keys(name):
    if isinstance(outcome := finished(name.partition("/")[0])[name], BaseException):
        raise outcome
    (ending, letters, calls), recording = outcome, RECORDINGS[name]

    def comparable(calls):
        """A child that starts after the pause has a new execution, so only the rest of its keys can be the same."""
        return [
            each if each.instance in recording["carried"] else each._replace(key=each.key.partition(":")[2])
            for each in in_order(calls)
        ]

    assert repr(ending) == repr(STORIES[recording["story"]].ending)
    assert letters == DEAD_LETTERS.get(recording["story"], [])
    assert comparable(calls) == comparable(recording["calls"])
