"""The stories that Inngest can play, on the real SDK and a double of the server. Never change one; add another."""

import asyncio
import json

import inngest

import perdure
from perdure.hosts.inngest import create_durable, message
from tests.compatibility.hosts.charts import EXACT, MACHINES, RETRY
from tests.compatibility.hosts.stories import ending_of
from tests.hosts.inngest.double import Run
from tests.waiting import until

RUN = "a-run"


def sent(type, id=None, reply_to=None, **fields):
    return {"event": {"type": type, **fields}, "id": id, "reply_to": reply_to}


_FIRED = {"type": "xstate.after.1h.own-timer.waiting", "token": 1}

# Each has its input, the events that end its waits, and its ending.
STORIES = {
    "steps": (None, [], [2, [10, 20], "Declined", "TimeoutError", True]),
    "events": (
        {"exact": EXACT},
        [
            sent("ADD", "e1", n=1),
            sent("ADD", "e1", n=-1),
            sent("ADD", "e2", n=-2, divisor=0),
            sent("ADD", "e2", n=2),
            sent("SHIP", n="first"),
            sent("SHIP", n="second"),
            sent("ADD", reply_to="another-run:0:0", n=-3),
            sent("PAY", cents="many"),
            sent("PAY", cents="5"),
            sent("GO"),
        ],
        [1, 2, 5, "first", "second", EXACT],
    ),
    "failing-step": (None, [sent("UNKNOWN"), sent("GO")], "Outage"),
    "idle": (None, [sent("xstate.stop")], "cancelled"),
    "unfit": (None, [sent("GO")], "DataError"),
    "own-timer": (None, [sent("ADD", n=1), sent(**_FIRED, reply_to=f"{RUN}:0:1")], [1, "fired"]),
}


def own_timers(step):
    """The application's runtime takes the timers, as steps of its own."""

    async def nothing():
        pass

    def runtime(meta, effect):
        return dict.fromkeys(("schedule_timer", "cancel_timer"), lambda effect: step.run(meta.id, nothing))

    return runtime


def play(server, name, world, memos, events):
    """Go on from these memoised steps, and give the run once it has ended."""

    @server.client.create_function(fn_id="chart", trigger=inngest.TriggerEvent(event="start"), retries=0)
    async def chart(ctx):
        runtime = own_timers(ctx.step) if name == "own-timer" else None
        options = {"event": "inbox", "timeout": "1h", "instance_id": name, "retry": RETRY, "runtime": runtime}
        durable = create_durable(MACHINES[name], step=ctx.step, deps={name: world}, **options)
        try:
            return json.dumps(await durable.run(STORIES[name][0]))
        except perdure.DataError:
            return json.dumps("DataError")
        except (perdure.Failure, perdure.InstanceCancelledError) as error:
            return json.dumps(ending_of(error))

    server.reset()
    server.serve(chart)
    server.runs.append(run := Run(server.functions[0], {"name": "start", "data": {}}, RUN, memos))
    # The double has no public way to take up a run.
    server.tasks.append(asyncio.run_coroutine_threadsafe(server._drive(run), server.loop))
    for event in events:
        until(lambda: run.at_rest)
        server.receive(message("inbox", to=name, **event).model_dump())
    until(lambda: run.at_rest)
    assert (run.status, run.error) == ("completed", None)
    return run


def published(server, name):
    """The events that the run sent, with the ids by which a repeat is dropped."""
    ours = [each for each in server.events if each["data"].get("actorId") != name]
    return [[each["name"], each["data"].get("event_id", each["id"]), each["data"]["event_json"]] for each in ours]
