import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import find, settings

import perdure
from perdure.analysis import Coverage, random_paths, shortest_paths
from perdure.cli.steps import parse_step
from perdure.core.program import Program
from perdure.testing import Simulator
from tests.conformance.traces import TRACES

ROOT = Path(__file__).parents[2]
ORDER = perdure.load(ROOT / "src/perdure/demo/order.yaml")
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=500)
DOOR = {
    "id": "door",
    "initial": "shut",
    "context": {"n": 0},
    "states": {
        "shut": {"on": {"OPEN": "open", "KICK": {"context": {"n": {"@expr": "context.n + event.force"}}}}},
        "open": {"entry": "ring", "on": {"SHUT": "shut"}, "after": {"1s": "stuck"}},
        "stuck": {"always": {"target": "shut", "guard": {"@expr": "context.n < 0"}}},
    },
}


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/checking.md").read_text(encoding="utf-8")
    Path("account.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert len(names["coverage"].missed) == 3


@pytest.mark.parametrize("trace", TRACES[::3], ids=lambda trace: trace.name)
def test_a_path_replays_to_its_goal_also_as_text(trace):
    machine = perdure.load(trace.chart)
    paths = shortest_paths(machine, limit=300)
    for label, path in paths.transitions.items():
        with Coverage(machine) as coverage:
            assert path.replay().snapshot == path.snapshot
        assert f"{label} was never taken" not in [each.message for each in coverage.missed]
    for path in paths.states.values():
        simulator = Simulator(machine)
        for step in path.steps:
            parse_step(str(step)).take(simulator)
        assert simulator.snapshot == path.snapshot


def test_samples_open_the_way_and_no_actor_is_called():
    calls = []
    machine = ORDER.provide(actors={"charge": lambda: calls.append("charge")})
    without = shortest_paths(machine)
    assert [each.path for each in without.missed] == ["states.declined", "states.paying.invoke.onError"]
    assert (without.hit_limit, without.failures) == (False, [])
    paths = shortest_paths(machine, outputs={"charge": ["c-1", perdure.Failure("no", "CardDeclined")]})
    assert paths.missed == []
    assert len(paths.states["shipped"].steps) == 3
    assert paths.states["shipped"].replay().snapshot.output["charge"] == "c-1"
    assert calls == []


def test_the_search_is_bounded_and_says_what_went_wrong():
    door = perdure.load(DOOR)
    assert "no field 'force'" in shortest_paths(door).failures[0]
    endless = shortest_paths(door, events=[{"type": "KICK", "force": 1}], limit=100)
    assert endless.hit_limit
    assert [each.message for each in endless.missed] == ["no path reaches stuck --always--> shut"]
    for samples in ({"events": ["KIK"]}, {"events": "KICK"}, {"outputs": {"nobody": [1]}}):
        with pytest.raises(perdure.UsageError):
            shortest_paths(door, **samples)


def test_a_failure_shrinks_to_few_steps():
    paths = random_paths(perdure.load(DOOR), events=[{"type": "KICK", "force": 1}])
    path = find(paths, lambda path: path.snapshot.state == "stuck" and path.snapshot.context["n"] > 1, settings=SEEDED)
    assert list(map(str, path.steps)) == ['KICK {"force": 1}'] * 2 + ["OPEN", "advance 1000ms"]


def test_a_step_that_raises_is_kept_for_the_replay():
    path = find(random_paths(perdure.load(DOOR)), lambda path: "KICK" in repr(path), settings=SEEDED)
    with pytest.raises(perdure.TransitionError, match="force"):
        path.replay()


def test_hypothesis_is_optional():
    code = "import sys; sys.modules['hypothesis'] = None; import perdure as p, perdure.analysis as a; "
    code += "a.random_paths(p.load({'initial': 'a', 'states': {'a': {}}}))"
    assert (
        "pip install '.[testing]'" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr.decode()
    )


def test_coverage_sees_transitions_the_simulator_and_the_engine(engines, clock):
    door, methods = perdure.load(DOOR), dict(vars(Program))
    start, _ = door.initial_transition()
    door.transition(start, "OPEN")  # so that the next takes the fast way
    with Coverage(door) as coverage:
        shortest_paths(door)
        with pytest.raises(perdure.TransitionError):
            door.transition(start, "KICK")
        assert len(coverage.missed) == 5
        door.transition(start, "OPEN")
        assert len(coverage.missed) == 4
        Simulator(perdure.load(DOOR)).send({"type": "KICK", "force": 1})
        assert len(coverage.missed) == 3
        engine = engines(door.provide(actions={"ring": lambda: None}), clock=clock)
        engine.start("door", id="d")
        engine.send("d", "OPEN")
        clock.advance("1s")
        engine.work(until_idle=True)
    door.transition(door.transition(start, "OPEN")[0], "SHUT")
    assert [each.path for each in coverage.missed] == ["states.open.on.SHUT", "states.stuck.always"]
    assert dict(vars(Program)) == methods
