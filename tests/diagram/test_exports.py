import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import perdure
from perdure.analysis import draw
from perdure.analysis.diagram.captions import arrows, printable
from perdure.analysis.diagram.graphviz import _backend
from perdure.testing import Simulator
from tests.diagram.charts import HOSTILE, MACHINES, tangle
from tests.servers import SERVERS
from tests.typed_order import order

XSTATE = SERVERS / "xstate"
EVERY = [*MACHINES.values(), *(perdure.load(tangle(seed)) for seed in range(10))]

INITIAL_VALUES = """
const {createMachine, initialTransition} = require("xstate5");
const configs = JSON.parse(require("fs").readFileSync(0, "utf8"));
console.log(JSON.stringify(configs.map(config => initialTransition(createMachine(config))[0].value)));
"""


def reloaded(machine, **functions):
    return perdure.load(json.loads(draw(machine, "xstate")), **functions)


@pytest.mark.parametrize("machine", EVERY)
def test_graphviz_reads_the_dot(machine):
    graph = json.loads(_backend().render(draw(machine, "dot"), format="dot_json"))
    assert len(graph["edges"]) == len(arrows(machine.chart))
    assert len(graph["objects"]) - graph["_subgraph_cnt"] == len(machine.chart.states)


def test_names_stay_text_in_dot():
    drawn = ElementTree.fromstring(_backend().render(draw(MACHINES["hostile"], "dot")))
    assert set(map(printable, HOSTILE)) <= {each.text for each in drawn.iter()}


def test_names_stay_text_in_mermaid():
    text = draw(MACHINES["hostile"], "mermaid")
    assert not any(each in text for each in ("<script", "%%", "direction LR", "**", "`", "$", "#36;#36;", "&", "\x1b"))
    assert 'state "∗∗bold∗∗ ˍitˍ' in text
    assert "#60;script#62;" in text
    assert text.count("-->") == len(arrows(MACHINES["hostile"].chart))


def test_mermaid_has_regions_ends_and_marks():
    machine = MACHINES["call"]
    lines = [line.strip() for line in draw(machine, "mermaid", snapshot=machine.initial_transition()[0]).splitlines()]
    assert lines.count("--") == 5
    assert {"[*] --> s4", "s8 --> [*]", "s4 --> s5 : NEXT", "class s4,s7,s11,s15,s18,s21 active"} <= set(lines)


@pytest.mark.parametrize("machine", EVERY)
def test_xstate_json_loads_back_with_the_same_arrows(machine):
    def shape(chart):
        return sorted((chart.states[each.source].path, chart.states[each.target].path) for each in arrows(chart))

    assert shape(reloaded(machine).chart) == shape(machine.chart)
    assert json.loads(draw(reloaded(machine), "xstate")) == json.loads(draw(machine, "xstate"))


def test_a_table_behaves_the_same_as_xstate_json():
    simulator = Simulator(reloaded(MACHINES["loan"], guards={"is_member": lambda: True}))
    for event in ("borrow", "renew", "renew", "renew"):
        simulator.send(event)
    simulator.advance("14 days")
    assert (simulator.snapshot.state, simulator.snapshot.context) == ("late", {"renewals": 2})
    assert [action.params for action in simulator.actions] == [{"days": 14}] * 3


def test_built_in_actions_declarations_and_timeouts_survive():
    child = perdure.load({"initial": "idle", "states": {"idle": {"on": {"GO": "done"}}, "done": {"type": "final"}}})
    chart = {
        "initial": "outer.inner",
        "context": {"count": 0, "items": [1, 2]},
        "actions": {"bump": {"type": "@xstate.assign", "context": {"count": {"@expr": "context.count + 1"}}}},
        "guards": {"bumped": {"@expr": "context.count > 0"}},
        "delays": {"soon": "2s"},
        "states": {
            "outer": {
                "initial": "unused",
                "entry": ["bump", {"type": "@xstate.raise", "event": {"type": "TICK", "n": 1}, "delay": "soon"}],
                "on": {"TICK": {"target": "waiting", "matches": {"n": 1}, "guard": "bumped"}},
                "states": {"unused": {}, "inner": {}},
            },
            "waiting": {"timeout": {"@expr": "context.count * 1000"}, "onTimeout": "spawning"},
            "spawning": {
                "entry": [
                    {"type": "@perdure.spawn", "src": "child", "id": "c"},
                    {"type": "@perdure.send", "to": {"child": "c"}, "event": "GO", "delay": 1000},
                ],
                "on": {"xstate.done.actor.c": "fanning"},
            },
            "fanning": {"invoke": {"src": "double", "each": "context.items", "onDone": "done"}},
            "done": {"type": "final", "output": {"@expr": "event.output"}},
        },
    }
    actors = {"child": child, "double": lambda input: input * 2}
    simulator = Simulator(reloaded(perdure.load(chart), actors=actors))
    seen = []
    for _ in range(5):
        seen.append(simulator.snapshot.state)
        simulator.advance("1s")
    assert seen == ["outer.inner", "outer.inner", "waiting", "spawning", "done"]
    assert simulator.snapshot.output == [2, 4]


def test_xstate_5_starts_in_the_same_states():
    if not shutil.which("node") or not (XSTATE / "node_modules/xstate5").exists():
        pytest.skip("needs Node, and `npm install --prefix .servers/xstate xstate5@npm:xstate@5.33.4`")
    configs = f"[{','.join(draw(machine, 'xstate') for machine in (order, *EVERY))}]"
    ran = subprocess.run(["node", "-e", INITIAL_VALUES], input=configs.encode(), cwd=XSTATE, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    assert json.loads(ran.stdout) == ["waiting", *(machine.initial_transition()[0].value for machine in EVERY)]
