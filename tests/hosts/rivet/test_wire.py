"""Saved states that format 1 allows, but that a turn no longer writes."""

import asyncio
import json

import perdure
from perdure.hosts import rivet
from tests.hosts.rivet.cases import chart

ERROR = {"type": "DataError", "message": "no", "data": None}
PARENT = {"id": "parent", "actor": "kid", "token": 1, "settle": False}


def turn_from(machine, edit):
    """Start a child, change its saved state, and give the answer of the next turn."""

    async def turns():
        adapter = rivet.create_adapter([machine])
        start = {"start": {"id": "a", "chart": machine.id, "execution": "e", "parent": PARENT}, "input": None}
        state = json.loads((await adapter.turn(None, {"text": json.dumps(start), "at": 1}, 1))["state"])
        return await adapter.turn(json.dumps({**state, **edit(state)}), None, 2)

    return asyncio.run(turns())


def reported_in(answer):
    return json.loads(answer["post"]["message"]["text"])["event"]


def test_an_unfit_output_in_the_inbox_fails_the_instance():
    machine = perdure.load(chart(work={"invoke": {"id": "make", "src": "make"}}), actors={"make": lambda: None})
    result = {"event": {"type": "xstate.done.actor.make", "output": None, "token": 1}, "at": 1, "unfit": ERROR}
    assert reported_in(turn_from(machine, lambda _: {"jobs": {}, "inbox": [result]}))["error"] == ERROR


def test_a_child_that_was_saved_as_failed_in_its_final_state_reports():
    machine = perdure.load(chart(first={"always": "end"}))
    answer = turn_from(machine, lambda state: {"failure": ERROR, "snapshot": {**state["snapshot"], "status": "error"}})
    assert (reported_in(answer)["error"], answer["ended"]) == (ERROR, True)
