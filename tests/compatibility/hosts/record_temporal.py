"""`python -m tests.compatibility.hosts.record_temporal NUMBER` adds a format's recordings from a real server.

Each story is played twice: straight through, and with all its instances made to continue as new at its pause.
"""

import asyncio
import json
import sys
from collections import defaultdict

import perdure
from tests.compatibility.hosts import charts
from tests.compatibility.hosts.fixtures import keep
from tests.compatibility.hosts.stories import PAUSE, STORIES
from tests.compatibility.hosts.temporal_stage import SEND, Stage, eventually
from tests.compatibility.hosts.world import ACTIONS, World
from tests.hosts.temporal.real import serving

# Four of these pass the 4 MiB at which a workflow continues as new, and eight the size at which it cannot wait.
BALLAST = "x" * 1_110_000
PAD = json.dumps({"event": "PAD"})


def cleaned(value):
    """Without paths, random ids that a replay does not read, and the ballast, whose size the history still tells."""
    if isinstance(value, list):
        return [cleaned(each) for each in value if len(str(each)) < len(BALLAST) or "metadata" not in each]
    if isinstance(value, dict):
        return {key: cleaned(each) for key, each in value.items() if key not in ("stackTrace", "requestId", "taskId")}
    return value


async def histories(stage, ids):
    return [{"id": id, "history": cleaned(run.to_json_dict())} for id in ids for run in await stage.runs(id)]


async def is_quiet(stage, id, world):
    found = (await stage.client.get_workflow_handle(id).describe()).raw_description
    waiting = sum(instance == id for instance, _ in world.waiting)
    return len(found.pending_activities) == waiting and not found.HasField("pending_workflow_task")


async def carry_over(stage, id, world):
    """Fill the history until the workflow continues as new, and give the argument with which it does."""
    handle = stage.client.get_workflow_handle(id)

    for _ in range(8 if any(instance == id for instance, _ in world.waiting) else 4):
        await eventually(lambda: is_quiet(stage, id, world))
        await handle.signal(SEND, args=[PAD, BALLAST])
    run = (await handle.describe()).raw_description.workflow_execution_info.first_run_id
    async for event in stage.client.get_workflow_handle(id, run_id=run).fetch_history_events(wait_new_event=True):
        last = event
    return json.loads(last.workflow_execution_continued_as_new_event_attributes.input.payloads[0].data)


async def record_story(stage, name, continues):
    (steps, ending), world, recording = STORIES[name], stage.worlds[name], {}
    roots, cut = [step[2] for step in steps if step[0] == "start"], steps.index(PAUSE)
    await stage.play(name, steps[:cut])
    for id in await stage.family(roots):
        await eventually(lambda id=id: is_quiet(stage, id, world))
    handles = [stage.client.get_workflow_handle(id) for id in await stage.family(roots)]
    running = [each.id for each in handles if not (await each.describe()).close_time]
    past, waiting = list(world.calls), len(world.waiting)
    if continues:
        carried = await asyncio.gather(*(carry_over(stage, id, world) for id in running))
        await eventually(lambda: len(world.waiting) == waiting and len(world.calls) >= len(past) + waiting)
        recording = {"carried": dict(zip(running, carried, strict=True)), "past": past, "waiting": waiting}
    else:
        recording["unfinished"] = await histories(stage, running)
    await stage.play(name, steps[cut:])
    family = await stage.family(roots, to_the_end=True)
    assert repr(await stage.ending(name)) == repr(ending), (name, await stage.ending(name))
    calls = world.calls[len(past) :] if continues else world.calls
    return {**recording, "story": name, "calls": calls, "runs": await histories(stage, family)}


async def backlog(stage):
    """It takes over 100 turns at once, and continues as new for the length of its history."""
    await stage.instances.start("backlog", "backlog")
    for number in range(120):
        await stage.instances.send("backlog", "ADD", f"e{number}")
    async with stage.worker():
        handle = stage.client.get_workflow_handle("backlog")
        for goal in (3950, 4000):
            while (missing := goal - (await handle.describe()).history_length) > 0:
                await asyncio.gather(*(stage.instances.send("backlog", "ADD", "e0") for _ in range(min(missing, 100))))
            await stage.instances.send("backlog", "ADD")
            await stage.instances.snapshot("backlog")
        await stage.instances.send("backlog", "GO")
        assert (await stage.ending("backlog"), len(await stage.runs("backlog"))) == ([122], 2)


async def wide(stage):
    """It has more functions than may run at once."""
    async with stage.worker():
        await stage.instances.start("wide", "wide")
        assert await stage.ending("wide") == [2050]


async def brood(stage):
    """It continues as new for the number of its children."""
    async with stage.worker([charts.MACHINES["brood"]]):
        await stage.instances.start("brood", "brood")
        assert (await stage.ending("brood"), len(await stage.runs("brood"))) == ([245], 2)


async def orphaned(stage):
    """Its child is terminated."""
    async with stage.worker():
        await stage.play("orphaned", [("start", "orphaned", "orphaned", None), ("called", "idle")])
        await stage.client.get_workflow_handle((await stage.family(["orphaned"]))[1]).terminate()
        assert await stage.ending("orphaned") == ["ChildLostError"]


async def mistreated(stage):
    """It gets malformed signals, and then Temporal's own cancellation."""
    async with stage.worker():
        await stage.play("mistreated", [("start", "cancelled", "mistreated", None), ("called", "running", "busy")])
        for message in ("{", {"event": "xstate.done.actor.x"}, {"report": {}, "execution": "another"}):
            await stage.client.get_workflow_handle("mistreated").signal(SEND, message)
        await stage.client.get_workflow_handle("mistreated").cancel()
        await stage.family(["mistreated"], to_the_end=True)
        assert await stage.ending("mistreated") == "cancelled"


async def redeployed(stage):
    """It waits for a worker with its chart, and ends on one that has another definition."""

    async def is_waiting():
        return any(
            each.HasField("timer_started_event_attributes") for each in (await stage.runs("redeployed"))[0].events
        )

    async with stage.worker([charts.MACHINES["busy"]]):
        await stage.instances.start("idle", "redeployed")
        await eventually(is_waiting)
    async with stage.worker():
        await stage.play("redeployed", [("called", "idle")])
        await eventually(lambda: is_quiet(stage, "redeployed", stage.worlds["redeployed"]))
    async with stage.worker([perdure.load(charts.chart("idle", {"other": {}}), actions=ACTIONS)]):
        await stage.instances.send("redeployed", {"type": "GO", "n": 1})
        assert await stage.ending("redeployed") == [1]


async def record_stories(address, continues):
    stage = await Stage.connect(address, defaultdict(lambda: World(charging=0.3)))
    room = asyncio.Semaphore(8)  # With more, the timers could fire before the pause is over.

    async def record(name):
        async with room:
            return f"{name}, continued" if continues else name, await record_story(stage, name, continues)

    async with stage.worker():
        return dict(await asyncio.gather(*map(record, STORIES)))


async def record_oddities(address):
    found = {}
    for play in (backlog, wide, brood, orphaned, mistreated, redeployed):
        await play(stage := await Stage.connect(address, defaultdict(World)))
        found[play.__name__] = {"runs": (await histories(stage, [play.__name__]))[:1]}  # The rest adds nothing.
    return found


def record():
    with serving() as first, serving() as second:
        return {
            **asyncio.run(record_stories(first.address, continues=False)),
            **asyncio.run(record_stories(second.address, continues=True)),
            **asyncio.run(record_oddities(first.address)),
        }


if __name__ == "__main__":
    keep(sys.argv[1], "temporal", record)
