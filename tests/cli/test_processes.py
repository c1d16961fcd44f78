import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from perdure.cli import COMMANDS

ROOT = Path(__file__).parents[2]


def busy_worker(perdure, grace):
    """A real worker, in the middle of a charge that lasts as long as the file `hold` does."""
    Path("hold").touch()
    perdure("--app shop:engine start order --id o")
    perdure("--app shop:engine send o PAY")
    worker = perdure.spawn(f"worker --app shop:engine --grace {grace}")
    while not Path("charges").exists():
        assert worker.poll() is None, worker.stderr.read()
        time.sleep(0.01)
    return worker


def interrupt(worker, kind):
    worker.send_signal(kind)
    assert any(f"on {kind.name}" in line for line in worker.stderr)


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_work_finish(perdure, kind):
    worker = busy_worker(perdure, "1h")
    assert "charge: running" in perdure("show o").stdout
    interrupt(worker, kind)
    Path("hold").unlink()
    assert worker.wait(60) == 0
    assert perdure.json("show o")["output"] == "receipt"


@pytest.mark.parametrize(("grace", "signals"), [("100ms", 1), ("1h", 2)])
def test_work_that_is_cut_off_runs_again_under_its_key(perdure, grace, signals):
    worker = busy_worker(perdure, grace)
    for _ in range(signals):
        interrupt(worker, signal.SIGTERM)
    assert worker.wait(60) == 0
    assert perdure.json("show o")["state"] == "paying"
    Path("hold").unlink()
    perdure("worker --app shop:engine --until-idle")
    first, second = Path("charges").read_text().split()
    assert (first, perdure.json("show o")["state"]) == (second, "paid")


def test_a_thread_that_an_async_function_waits_for_does_not_outlast_the_grace(perdure):
    Path("stuck.py").write_text(
        "import asyncio, sys, time, perdure\n"
        "async def hang():\n"
        "    print('hanging', file=sys.stderr, flush=True)\n"
        "    await asyncio.to_thread(time.sleep, 600)\n"
        "machine = perdure.load({'id': 'stuck', 'invoke': {'src': 'hang'}}, actors={'hang': hang})\n"
    )
    perdure("--app stuck:machine start stuck")
    worker = perdure.spawn("worker --app stuck:machine --grace 100ms")
    assert "hanging\n" in worker.stderr
    interrupt(worker, signal.SIGTERM)
    assert worker.wait(60) == 0


def test_a_workers_log_is_readable_and_harmless(perdure):
    Path("down").touch()
    perdure("--app shop:engine start order --id o")
    for event in ("NUDGE", "PAY"):
        perdure("send o --queue", event)
    _, log = perdure.spawn("worker --app shop:engine --until-idle").communicate(timeout=60)
    assert "WARNING No transition defined for event 'NUDGE' in state 'open' (instance 'o')" in log
    assert "ERROR   Instance 'o' has an incident" in log and "\n    context: {}" in log
    assert "hunter2" not in log and "\x1b" not in log


def test_a_failed_event_is_reported_once(perdure):
    perdure("start door.yaml --id front")
    send = perdure.spawn("send front DIVIDE")
    _, errors = send.communicate(timeout=60)
    assert (send.returncode, errors.count("\n")) == (1, 1)
    assert errors.startswith("Error: ") and "no field 'by'" in errors


def test_the_demo_charges_once_through_a_kill(perdure):
    demo = perdure.spawn("demo")
    text, errors = demo.communicate(timeout=150)
    assert (demo.returncode, errors) == (0, "")
    assert f"ended with status {-signal.SIGKILL}" in text
    keys = re.findall(r"charge \$42.00, key (\S+):", text)
    assert (len(keys), len(set(keys))) == (3, 1)
    assert "order-1 is shipped: 3 requests, 1 charge of $42.00\n" in text
    assert "order-2 is refunded: 2 requests, 1 charge of $18.50, 1 refund of $18.50\n" in text


@pytest.mark.parametrize(("arguments", "commands"), [(["--help"], set()), (["show", "front"], {"show"})])
def test_only_the_command_that_runs_is_imported(perdure, arguments, commands):
    perdure("start door.yaml --id front")
    script = f"import sys, perdure.cli; perdure.cli.main({arguments}, standalone_mode=False); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    modules = set(output.splitlines()[-1].split())
    assert {name.rpartition(".")[2] for name in modules if name.startswith("perdure.cli.commands.")} == commands
    assert not modules & {"pydantic", "ruamel.yaml", "perdure.demo", "perdure.testing"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_is_documented(perdure, name):
    assert "Usage:" in perdure(f"{name} --help").stdout
    assert f"`{name}`" in (ROOT / "docs/command.md").read_text(encoding="utf-8")


def saved_examples(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(content, encoding="utf-8")
    return text


def test_the_readmes_example_charges_once(perdure):
    saved_examples("README.md")
    first, second = (subprocess.check_output([sys.executable, "shop.py"], text=True) for _ in range(2))
    assert first.startswith("charging 42.00 under") and second == "42.00\n"
    assert perdure.json("--app shop:engine show o-1")["state"] == "paid"


def test_the_manuals_commands_run(perdure):
    text = saved_examples("docs/command.md")
    for line in re.findall(r"^perdure (.*)", text, re.MULTILINE):
        perdure("", *shlex.split(line))
    events = re.search(r"```json\n(.*?)```", text, re.DOTALL)[1]
    receipts = perdure.json("send front --file -", stdin=events)
    assert [each["outcome"] for each in receipts] == ["ignored", "applied", "applied"]
