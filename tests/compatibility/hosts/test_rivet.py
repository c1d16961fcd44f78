"""What real actors stored and asked is taken up by today's app, with a double of the actor."""

import asyncio

import pytest

from tests.compatibility.hosts.fixtures import recordings
from tests.compatibility.hosts.rivet_stage import Stage, calls_in
from tests.compatibility.hosts.stories import DEAD_LETTERS, STORIES
from tests.compatibility.hosts.world import in_order

RECORDINGS = recordings("rivet")


def finished_in(log):
    answered = {entry["number"] for entry in log if "answer" in entry}
    return calls_in(entry for entry in log if "call" not in entry or entry["in"] in answered)


async def take_up(name, log, cut, was_posted):
    stage = Stage(name, log[:cut])
    if was_posted:
        stage.post(log[cut]["answer"])
    where = f"cut before entry {cut}"
    try:
        assert repr(await asyncio.wait_for(stage.finish(), 30)) == repr(STORIES[name].ending), where
    finally:
        stage.world.gate.set()  # After a failure, a function that ignores its stop would keep the loop open.
    assert [letter["error"]["type"] for letter in stage.dead_letters(name)] == DEAD_LETTERS.get(name, []), where
    calls = stage.world.calls
    assert in_order(dict.fromkeys(stage.world.past + calls)) == in_order(dict.fromkeys(calls_in(log))), where
    assert (len(set(calls)), set(calls) & set(finished_in(log[:cut]))) == (len(calls), set()), where


@pytest.mark.parametrize("recording", RECORDINGS)
def test_it_finishes_from_every_saved_state_with_the_same_keys_and_repeats_nothing_finished(recording):
    name, log = recording.partition("/")[2], RECORDINGS[recording]
    # An execution's id is random, so the cuts begin once every start was delivered.
    first = max(index for index, entry in enumerate(log) if entry.get("delivery", {}).get("creates"))
    cuts = [(index + 1, False) for index, entry in enumerate(log) if index >= first and "call" not in entry]
    # A crash can also come after a turn has posted its message, and before its state is saved.
    cuts += [(index, True) for index, entry in enumerate(log) if index > first and entry.get("answer", {}).get("post")]

    async def take_all():
        return await asyncio.gather(*(take_up(name, log, *cut) for cut in cuts), return_exceptions=True)

    for failure in filter(None, asyncio.run(take_all())):
        raise failure
