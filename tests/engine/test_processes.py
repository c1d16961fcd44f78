"""Functions that fork, applications that fork, and guards that kill their process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from perdure import Message
from tests.engine.unruly import DEADLY, FORKING, FORKS


def run(*arguments, **variables):
    """Run a module in a group of its own, so that no child of it outlives the test."""
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, **variables}, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    return output


def test_functions_and_guards_that_fork_at_the_same_time_harm_neither_the_worker_nor_each_other(url, engines):
    engine = engines(*FORKING)
    counts = {"process": 20, "terminate_at_once": 5}
    expected = {
        engine.start(function.__name__, f"{function.__name__} {number}").id: result
        for function, result in FORKS.items()
        for number in range(counts.get(function.__name__, 1))
    }
    engine.send_many([Message("c", "ADD", start="counter")] * 2, queued=True)
    run("perdure", "worker", "--until-idle", "--app", "tests.engine.unruly:FORKING", "--db", url)
    assert {id: engine.result(id, 0) for id in expected} == expected
    assert {engine.get(id).version for id in expected} == {2}
    assert (engine.get("c").context["n"], engine.dead_letters()) == (2, [])


def test_forked_web_workers_start_cleanly_and_leave_the_work_to_their_master(url, engines):
    run("tests.engine.unruly", "preload", url)
    assert len(engines().list(status="done")) == 65


@pytest.mark.parametrize(("url", "remedy"), [("sqlite", "retry"), ("postgres", "skip")], indirect=["url"])
def test_a_guard_that_kills_its_process_on_a_timer_is_set_aside(url, engines, remedy):
    engine = engines(*DEADLY)
    for tag in (*range(5), "poison", *range(5, 10)):
        engine.start("timed", tag, {"tag": tag})
    assert 5 <= int(run("tests.engine.unruly", "restart", url, POISON="1")) <= 7
    [held] = engine.list(incident=True)
    assert (held.id, held.incident.kind, held.incident.error["type"]) == ("poison", "transition", "LeaseLostError")
    assert len(engine.list(state="b")) == 10
    getattr(engine, remedy)("poison")
    engine.work(until_idle=True)
    mended = engine.get("poison")
    assert (mended.state, mended.incident, mended.due_at) == ("b" if remedy == "retry" else "a", None, None)


def test_a_guard_that_kills_its_process_in_the_middle_of_a_backlog_is_set_aside(url, engines):
    engine, tags = engines(*DEADLY), [*range(10), "poison", *range(10, 20)]
    engine.send_many([Message("c", {"type": "ADD", "tag": tag}, start="counter") for tag in tags], queued=True)
    engine.send_many([Message(id, "ADD", start="counter") for id in "ab"] * 3, queued=True)
    assert 5 <= int(run("tests.engine.unruly", "restart", url, POISON="1")) <= 7
    [letter] = engine.dead_letters()
    assert (engine.get("c").context["tags"], letter.error["type"]) == (list(range(20)), "LeaseLostError")
    assert ([engine.get(id).context["n"] for id in "ab"], engine.list(incident=True)) == ([3, 3], [])
    engine.retry_dead_letter(letter.id)
    engine.work(until_idle=True)
    assert (engine.get("c").context["tags"][-1], engine.dead_letters()) == ("poison", [])
