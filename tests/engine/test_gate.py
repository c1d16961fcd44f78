import subprocess
import sys
from pathlib import Path

TESTS = """
from tests.engine.charts import Gate, job
import perdure

def test_forgotten():
    gate = Gate()
    gate.patience = 0.01
    with perdure.Engine("sqlite:///:memory:", [job(gate, retry=False)]) as engine:
        engine.start("job", "j")
        engine.work(until_idle=True)

def test_next():
    gate = Gate()
    gate.opened.set()
    gate.wait()
"""


def test_a_gate_that_is_never_opened_fails_its_own_test_though_the_engine_handles_the_error(tmp_path):
    (tmp_path / "test_gates.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "tests.conftest", "-q", tmp_path]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output and "a gate was not opened in time" in output
