"""The engine on virtual time, and the pytest fixtures that make one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from tests.engine.charts import Flaky, counter, job

DOCS = Path(__file__).parents[2] / "docs"


def test_advancing_runs_each_timer_retry_and_schedule_at_its_own_time(url):
    times = {"tick": [], "note": [], "work": []}

    def record(name):
        times[name].append(engine.clock.now())

    def work(effect):
        record("work")
        return flaky(effect)

    ticking = {"after": {"7s": {"target": "ticking", "reenter": True, "actions": ["tick"]}}}
    chart = {"id": "ticker", "initial": "ticking", "states": {"ticking": ticking}}
    ticker, flaky = perdure.load(chart, actions={"tick": lambda: record("tick")}), Flaky(2)
    machines = [ticker, counter(["note"], note=lambda: record("note")), job(work)]
    with perdure.VirtualEngine(url, machines, retry=perdure.Retry(base_delay="2s", jitter=0)) as engine:
        for machine in machines:
            engine.start(machine, machine.id)
        engine.send_later("counter", "ADD", after=12_345)
        engine.run_until_idle()
        assert times == {"tick": [], "note": [], "work": [0]}
        engine.advance("21s")
        assert times == {"tick": [7000, 14_000, 21_000], "note": [12_345], "work": [0, 2000, 6000]}
        assert (engine.clock.now(), engine.get("job").status) == (21_000, "done")


@pytest.mark.parametrize("per", [None, "input"])
def test_advancing_lets_rate_limited_calls_start_in_their_turn(url, per):
    times, limit = [], perdure.Limit(rate="1/m", per=per)
    with perdure.VirtualEngine(url, [job(lambda: times.append(engine.clock.now()))], limits={"work": limit}) as engine:
        for id in range(4):
            engine.start("job", id, "key")
        engine.advance("150s")
    assert times == [0, 60_000, 120_000]


def test_a_clock_that_is_not_virtual_is_refused():
    with pytest.raises(perdure.UsageError, match="clock"):
        perdure.VirtualEngine(clock="2030-01-01")


USERS_TESTS = """
def test_each_test_has_a_fresh_database_and_clock(perdure_engine, perdure_clock):
    first, second = perdure_engine(machine.provide(actions={"sendEmail": lambda subject: None})), perdure_engine()
    assert (first.list(), first.clock.now()) == ([], perdure.testing.VirtualClock("2030-01-01").now())
    first.start("order", "o-1", {"total": 1})
    assert second.get("o-1").state == "paying" and first.clock is second.clock is perdure_clock
"""


def run_pytest(folder):
    code = "import sys, pytest; sys.exit(pytest.main(['-q', '-p', 'pytest_perdure', '-W', 'error']))"
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": paths}
    return subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, capture_output=True, text=True).stdout


def test_the_manuals_test_passes_under_the_plugin(tmp_path):
    [chart] = re.findall(r"```yaml\n# order.yaml\n(.*?)```", (DOCS / "charts.md").read_text("utf-8"), re.DOTALL)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "testing.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "order.yaml").write_text(chart, "utf-8")
    (tmp_path / "test_orders.py").write_text("\n".join([*examples, USERS_TESTS]), "utf-8")
    assert re.search(r"^2 passed in", output := run_pytest(tmp_path), re.MULTILINE), output


def test_the_plugin_leaves_other_projects_alone(tmp_path):
    test = "import sys\ndef test():\n    assert 'perdure' not in sys.modules"
    (tmp_path / "test_other.py").write_text(test)
    assert re.search(r"^1 passed in", output := run_pytest(tmp_path), re.MULTILINE), output
