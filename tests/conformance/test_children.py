"""Random charts with children, spawns and sends, and what XState 5.33.4 did with them. `recorder/` made the traces.

Set PERDURE_CHILD_TRACES to replay a file of fresh ones.
"""

import gzip
import json
import logging
import os
import re
import shutil
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

import perdure
from perdure.core.calling import Callee
from perdure.testing import Simulator
from tests.servers import SERVERS

HERE = Path(__file__).parent
XSTATE = SERVERS / "xstate"
with gzip.open(os.environ.get("PERDURE_CHILD_TRACES", HERE / "children.jsonl.gz"), "rt", encoding="utf-8") as _file:
    LINES = _file.read().splitlines()


class Log:
    """Each machine's actions, by the recorder's name for it: `k#2/w#1` is the first `w` of the second `k`."""

    def __init__(self):
        self.ran, self.names, self.starts = {}, {"simulation": ""}, Counter()

    def add(self, action, instance_id):
        if instance_id not in self.names:
            parent, id, _ = instance_id.rsplit(":", 2)
            self.starts[path := f"{self.names[parent]}/{id}".lstrip("/")] += 1
            self.names[instance_id] = f"{path}#{self.starts[path]}"
        self.ran.setdefault(self.names[instance_id], []).append(action)

    def take(self):
        ran, self.ran = self.ran, {}
        return ran


def shown(snapshot):
    return {"value": snapshot.value, "context": snapshot.context}


def children_of(simulator):
    running = {
        each.prefix[:-1]: each.snapshot for each in simulator._instances.values() if each.snapshot.status == "active"
    }
    return {each.id: None if each.src == "task" else shown(running[each.id]) for each in simulator.invocations}


def replay(line):
    trace, log, machines = json.loads(line), Log(), {}
    actions = {name: Callee(partial(log.add, name)) for name in set(re.findall(r'"(do\d+)"', line))}
    for id, chart in trace["charts"].items():
        machines[id] = perdure.load(chart, actions=actions, actors=machines)
    simulator = Simulator(machines["root"])
    for index, step in enumerate(trace["steps"]):
        match step["do"]:
            case {"send": event}:
                simulator.send(event)
            case {"advance": milliseconds}:
                simulator.advance(milliseconds)
            case {"resolve": path}:
                simulator.resolve(path, "result")
            case {"reject": path}:
                simulator.reject(path, RuntimeError("failed"))
        seen = {"do": step["do"], "status": simulator.snapshot.status, **shown(simulator.snapshot)}
        assert seen | {"children": children_of(simulator), "actions": log.take()} == step, f"{trace['name']}: {index}"


@pytest.mark.parametrize("part", range(10))
def test_the_simulator_does_what_xstate_did(part, caplog):
    caplog.set_level(logging.ERROR, "perdure")
    assert len(LINES) >= 300
    for line in LINES[part::10]:
        replay(line)


def test_the_recorder_makes_these_traces_from_xstate():
    if not shutil.which("node") or not (XSTATE / "node_modules/xstate5").exists():
        pytest.skip("needs Node, and `npm install --prefix .servers/xstate xstate5@npm:xstate@5.33.4`")
    seed = json.loads(LINES[0])["name"].removeprefix("children-")
    command = ["node", HERE / "recorder/record.mjs", "children", "2", seed]
    assert (
        subprocess.run(command, cwd=XSTATE, capture_output=True, text=True, check=True).stdout.splitlines() == LINES[:2]
    )
