"""`python -m tests.compatibility.hosts.record_inngest NUMBER` adds a format's recordings of memoised steps."""

import json
import sys

from tests.compatibility.hosts.fixtures import keep
from tests.compatibility.hosts.inngest_stage import STORIES, play, published
from tests.compatibility.hosts.world import World
from tests.hosts.inngest.double import Server


def record_story(server, name):
    (_, events, ending), world, totals = STORIES[name], World(), []

    class Memos(dict):
        def __setitem__(self, id, memo):
            super().__setitem__(id, memo)
            totals.append({"calls": len(world.calls), "published": len(published(server, name))})

    run = play(server, name, world, Memos(), events)
    assert run.output == json.dumps(ending), (name, run.output)
    steps = [
        {"name": step, "id": id, "memo": memo, **total}
        for step, (id, memo), total in zip(run.steps, run.memos.items(), totals, strict=True)
    ]
    return {"steps": steps, "calls": world.calls, "published": published(server, name)}


def record():
    server = Server()
    try:
        return {name: record_story(server, name) for name in STORIES}
    finally:
        server.close()


if __name__ == "__main__":
    keep(sys.argv[1], "inngest", record)
