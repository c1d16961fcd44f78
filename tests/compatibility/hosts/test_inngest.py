"""Runs go on from the steps that a released version memoised, on the real SDK and a double of the server."""

import json

import pytest

from tests.compatibility.hosts.fixtures import recordings
from tests.compatibility.hosts.inngest_stage import STORIES, play, published
from tests.compatibility.hosts.world import Call, World
from tests.hosts.inngest.double import Server

RECORDINGS = recordings("inngest")


@pytest.fixture(scope="module")
def server():
    server = Server()
    yield server
    server.close()


@pytest.mark.parametrize("recording", RECORDINGS)
def test_it_finishes_after_every_step_with_the_same_keys_and_repeats_none(server, recording):
    name, kept = recording.partition("/")[2], RECORDINGS[recording]
    _, events, ending = STORIES[name]
    for cut, last in enumerate(kept["steps"], 1):
        done, world, where = kept["steps"][:cut], World(), f"cut after {last['name']}"
        waits = sum("name" in (step["memo"] or {}) for step in done)
        run = play(server, name, world, {step["id"]: step["memo"] for step in done}, events[waits:])
        assert run.output == json.dumps(ending), where
        assert run.steps == [step["name"] for step in kept["steps"][cut:]], where
        assert world.calls == [Call(*call) for call in kept["calls"][last["calls"] :]], where
        assert published(server, name) == kept["published"][last["published"] :], where
