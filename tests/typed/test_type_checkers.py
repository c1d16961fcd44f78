"""mypy and pyright each report every planted mistake on its own line, and nothing in the correct programs."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tests.servers import SERVERS, program
from tests.typed import program as correct

ROOT = Path(__file__).parents[2]
PROGRAM = Path(correct.__file__).read_text(encoding="utf-8")

# What is right, and the mistake that takes its place. A handler is reported at its decorator, the line before.
MISTAKES = {
    "target_misspelt": ('"30 days", to=expired', '"30 days", to=expierd'),
    "target_as_text": ("Pay, to=paying", 'Pay, to="paying"'),
    "state_of_another_chart": ('"1h", to=expired', '"1h", to=asked'),
    "state_of_a_chart_with_a_subclass": ("Declined, to=waiting", "Declined, to=hurried"),
    "condition_of_another_chart": ("when=asking.is_active & ~waiting.is_active | is_free", "when=asked.is_active"),
    "update_for_the_wrong_event": ("@waiting.on(Pay, to=paying, when=is_positive)", "@waiting.on(Cancel, to=paying)"),
    "guard_for_the_wrong_event": ('when=lambda context, event: event.reason != ""', "when=is_positive"),
    "action_for_the_wrong_event": ("paying.defer(Cancel)", "paying.on(Pay).action(apologise)"),
    "event_on_a_timer": ("when=is_late", "when=is_positive"),
    "handler_for_the_wrong_output": (
        "def keep(context: Order, output: Charge)",
        "def keep(context: Order, output: Pay)",
    ),
    "handler_for_one_item": ("labels: list[str]) -> None", "labels: str) -> None"),
    "item_of_the_wrong_type": ("parcel: int", "parcel: str"),
    "action_for_another_context": ("def thank(context: Order", "def thank(context: Survey"),
    "actor_for_another_context": ("def charge(context: Order", "def charge(context: Survey"),
    "field_of_the_context": ("context.charge_id = output.id", "context.chargeid = output.id"),
    "field_of_the_event": ("return event.amount > 0", "return event.amuont > 0"),
    "field_in_a_lambda": ('event.reason != ""', 'event.raeson != ""'),
    "field_in_a_deadline": ("lambda context: context.due", "lambda context: context.deu"),
    "field_in_an_emit": ("Pay(amount=context.total)", "Pay(amount=context.totl)"),
    "type_of_a_field": ("context.total = event.amount", "context.total = str(event.amount)"),
    "type_of_a_deadline": ("lambda context: context.due", "lambda context: context.email"),
    "option_misspelt": ("retry=3", "retries=3"),
    "option_of_the_wrong_type": ("concurrency=2", 'concurrency="2"'),
    "option_of_a_transition": ("when=is_free, to=paid", "when=is_free, to=paid, re_enter=True"),
    "call_misspelt": ("order.parallel(", "order.paralel("),
    "callers_event": ('Pay(amount=Decimal("12.10"))', 'Pay(amuont=Decimal("12.10"))'),
    "callers_event_class": ('engine.send("o-1", Pay(amount=Decimal("12.10")))', 'engine.send("o-1", 12)'),
    "callers_field": ('engine.get("o-1")).total', 'engine.get("o-1")).totl'),
    "callers_type": ('engine.get("o-1")).total', 'engine.get("o-1")).email'),
    "direct_call": ("Pay(amount=Decimal(1)))", 'Cancel(""))'),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    (folder / "correct.py").write_text(PROGRAM, encoding="utf-8")
    shutil.copy(ROOT / "examples/claims/claims.py", folder)
    for name, (right, wrong) in MISTAKES.items():
        assert PROGRAM.count(right) == 1, name
        (folder / f"{name}.py").write_text(PROGRAM.replace(right, wrong), encoding="utf-8")
    return folder


def run(folder, *command):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run([*map(str, command), "."], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def mypy(folder):
    printed = run(folder, sys.executable, "-m", "mypy", "--strict")
    return [(name, int(line)) for name, line in re.findall(r"^(\w+)\.py:(\d+): error", printed, re.MULTILINE)]


def pyright(folder):
    command = program(
        "pyright", "run .ci/servers, or npm install --global pyright", SERVERS / "pyright/node_modules/.bin"
    )
    found = json.loads(run(folder, command, "--pythonpath", sys.executable, "--outputjson"))["generalDiagnostics"]
    return [(Path(each["file"]).stem, each["range"]["start"]["line"] + 1) for each in found]


@pytest.mark.long
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_every_mistake_is_reported_where_it_is_and_nothing_else(checker, folder):
    reported = defaultdict(set)
    for name, line in checker(folder):
        reported[name].add(line)
    assert sorted(reported) == sorted(MISTAKES)
    lines = {name: PROGRAM[: PROGRAM.index(right)].count("\n") + 1 for name, (right, _) in MISTAKES.items()}
    assert [name for name, line in lines.items() if not reported[name] & {line - 1, line}] == []


def test_the_correct_program_runs(engines):
    engine = engines(correct.order)
    assert str(correct.main(engine)) == "12.10"
    engine.work(until_idle=True)
    assert engine.result("o-1") == "12.10"
