"""The commands, given a chart in typed Python."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests import typed_order

INPUT = typed_order.ORDER.model_dump_json()
PAY = 'Pay {"amount": "12.10", "method": "card"}'
FAULTY = """from dataclasses import dataclass
import perdure

@dataclass
class Door: ...

door = perdure.Chart("door", Door)
closed = door.state("closed")
lost = door.final("lost")
"""


@pytest.fixture(autouse=True)
def _orders(perdure):
    shutil.copy(typed_order.__file__, "orders.py")
    yield
    for name in ("orders", "doors", "house", "house.doors", "house.names"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("chart", ["orders:order", "orders.py", "./orders.py:order", "order --app orders:order"])
def test_every_command_takes_it(perdure, chart):
    assert perdure(f"check {chart} --strict").output == ""
    assert "note_payment" in perdure(f"diagram {chart} --format dot").stdout
    assert set(perdure.json(f"schema {chart}")["events"]) == {"Pay", "Ship", "Extend"}
    assert perdure.json(f"paths {chart}")["missed"] == []
    assert perdure.json(f"simulate {chart}", PAY, "--input", INPUT)[-1]["state"] == "packing"
    assert perdure.json(f"start {chart} --id o", "--input", INPUT)["state"] == "waiting"
    assert perdure.json(f"schedule daily '0 8 * * *' --start {chart}", "--input", INPUT)["start"] == "order"
    assert "active" in perdure(f"diagram {chart} --instance o --format mermaid").stdout
    assert perdure.json(f"migrate {chart}")["problems"] == {}
    assert perdure.json(f"check {chart} --against sqlite:///perdure.db --replay")["problems"] == {}


@pytest.mark.parametrize("setting", ["orders:order", "../orders.py"])
def test_the_settings_name_it(perdure, setting):
    Path("etc").mkdir()
    Path("etc/config.json").write_text(json.dumps({"charts": [setting]}))
    perdure("start orders:order --id o", "--input", INPUT)
    perdure("send o --queue", PAY)
    worker = perdure.spawn("worker --until-idle --config etc/config.json")
    assert worker.wait(60) == 0, worker.stderr.read()
    assert perdure.json("show o")["context"]["reserved"] == ["8.20", "14.00", "2"]


def test_paths_replay_on_a_dry_run_with_the_same_made_up_input(perdure):
    result = perdure("paths orders:order --json")
    assert '"email": "text"' in result.stderr.replace('":"', '": "')
    for state, steps in json.loads(result.stdout)["states"].items():
        assert perdure.json("simulate orders:order --dry-run", *steps)[-1]["state"] == state


def test_a_dry_run_calls_no_action(perdure):
    Path("doors.py").write_text(FAULTY + "closed.entry.action(lambda door: open('called', 'w').close())\n")
    assert perdure.json("simulate doors:door --dry-run")[0]["actions"]
    assert not Path("called").exists()
    perdure("simulate doors:door")
    assert Path("called").exists()


@pytest.mark.parametrize("chart", ["doors.py", "doors:door", "--app doors:door"])
@pytest.mark.parametrize(
    ("last_line", "line", "words"),
    [
        ("", 9, "'lost' is unreachable"),
        ("closed.on('GO', to='lost')", 10, "expected a state"),
        ("closed.on('GO', to=lost, when=lambda context, event, more: True)", 10, "cannot be called here"),
    ],
)
def test_faults_have_the_python_file_and_line(perdure, chart, last_line, line, words):
    Path("doors.py").write_text(FAULTY + last_line)
    found = [each for each in perdure.json(f"check {chart} --strict", status=1) if words in each["message"]]
    assert [(Path(each["file"]).name, each["line"]) for each in found] == [("doors.py", line)]


def test_a_file_in_a_package_is_imported_as_part_of_it(perdure):
    Path("house").mkdir()
    Path("house/__init__.py").touch()
    Path("house/names.py").write_text("NAME = 'front'")
    Path("house/doors.py").write_text("from .names import NAME\n" + FAULTY.replace('"door"', "NAME"))
    assert json.loads(perdure("diagram house/doors.py --format xstate").stdout)["id"] == "front"


@pytest.mark.parametrize(
    ("chart", "source", "status", "words"),
    [
        ("missing.py", None, 1, "there is no file 'missing.py'"),
        ("orders:delivry", None, 2, "did you mean 'delivery'"),
        ("orders:ORDER", None, 1, "not a chart"),
        ("doors.py", "x = 1", 1, "has no chart"),
        ("doors.py", "1 / 0", 1, 'doors.py", line 1'),
        ("doors.py", FAULTY + "from orders import delivery", 1, "as in doors.py:NAME"),
        ("json.py", FAULTY, 1, "names another module"),
    ],
)
def test_what_is_no_chart_is_refused_with_a_reason(perdure, chart, source, status, words):
    if source:
        Path(chart).write_text(source)
    assert words in perdure(f"diagram {chart} --format dot", status=status).stderr
