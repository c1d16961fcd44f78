"""Functions that fork, applications that fork, and guards that kill their process."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import perdure
from perdure import Message, UsageError
from tests.engine.charts import counter, job
from tests.engine.unruly import DEADLY, FORKING, FORKS
from tests.waiting import until, working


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


def test_a_guard_that_kills_its_process_on_a_delayed_event_spares_other_events_and_effects(url, engines):
    engine = engines(*DEADLY)
    engine.start("job", "charge")
    for tag in ("poison", "sound"):
        engine.start("counter", tag)
        engine.send_later(tag, {"type": "ADD", "tag": tag}, after=0)
    assert 5 <= int(run("tests.engine.unruly", "restart", url, POISON="1")) <= 7
    [letter] = engine.dead_letters()
    assert (letter.instance_id, engine.get("sound").context["n"], engine.schedules()) == ("poison", 1, [])
    assert engine.get("charge").status == "done"


def test_a_scheduled_start_that_kills_its_process_is_set_aside(url, engines):
    engine = engines(*DEADLY, clock=SimpleNamespace(now=lambda: 0))
    for tag in ("a", "poison", "z"):
        engine.schedule(tag, "@yearly", start="eager", input={"tag": tag})
    engine.start("job", "charge")
    assert int(run("tests.engine.unruly", "restart", url, POISON="1")) == 5
    assert engine.get("charge").status == "done"
    [letter] = engine.dead_letters()
    assert (letter.body[:7], "lost in 5 attempts" in letter.error["message"]) == ("poison@", True)
    assert sorted(each.context["tag"] for each in engine.list(state="b")) == ["a", "z"]


def test_a_guard_that_outlasts_its_lease_is_not_taken_for_one_that_kills(engines):
    slow = counter(guard=lambda: not time.sleep(0.9))
    engine = engines(slow)
    engine.enqueue("c", "ADD", start="counter")
    with working(engines(slow, lease="600ms")), working(engines(slow, lease="600ms")):
        until(lambda: engine.get("c").context["n"] or engine.dead_letters())
    assert (engine.get("c").context["n"], engine.dead_letters()) == (1, [])


def interrupt():
    raise KeyboardInterrupt


@contextmanager
def signalled_in(function, handler):
    """Have a signal arrive as this thread next enters a function of that name."""

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name == function:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, before)


def test_a_signal_handler_that_interrupts_a_write_can_close_the_engine_but_not_write(engines):
    engine, handled = engines(counter()), []
    engine.start("counter", "c")

    def handle():
        with pytest.raises(UsageError, match="signal handler"):
            engine.send("c", "ADD")
        handled.append(engine.close())

    with working(engine), signalled_in("_await_batch", handle):
        engine.send("c", "ADD")
    assert (handled, engine.get("c").context["n"]) == ([None], 1)


@pytest.mark.parametrize("function", ["_take_turn", "_follow_up", "end_turn"])
def test_an_interrupted_sender_can_send_again(engines, function):
    engine = engines(counter())
    engine.start("counter", "c")
    with pytest.raises(KeyboardInterrupt), signalled_in(function, interrupt):
        engine.send("c", "ADD", "first")
    engine.send("c", "ADD", "first")
    assert engine.send("c", "ADD").snapshot.context["n"] == 2


def test_a_function_cannot_take_the_default_executor_from_the_others(engines):
    async def rude():
        with ThreadPoolExecutor(1) as own:
            asyncio.get_running_loop().set_default_executor(own)
        await asyncio.get_running_loop().shutdown_default_executor()
        return await asyncio.to_thread(lambda: 1)

    engine = engines(job(rude, retry=False))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert engine.result("j", 0) == 1


def test_a_slow_scheduled_start_that_raises_is_a_dead_letter_with_its_own_error(engines):
    calls = []

    def refuses():
        calls.append(time.sleep(0.7))
        raise ValueError("no")

    chart = {"id": "eager", "initial": "a", "states": {"a": {"always": {"guard": "refuses", "target": "b"}}, "b": {}}}
    machine = perdure.load(chart, guards={"refuses": refuses})
    engines(machine, clock=SimpleNamespace(now=lambda: 0)).schedule("s", "@yearly", start="eager")
    engine = engines(machine, lease="1h")
    engine.work(until_idle=True)
    [letter] = engine.dead_letters()
    assert (len(calls), "ValueError" in letter.error["message"]) == (1, True)


def test_an_interrupted_read_does_not_keep_its_connection_in_the_past(engines):
    engine, other = engines(counter()), engines(counter())
    engine.send_many([Message(id, "ADD", start="counter") for id in "ab"])
    with pytest.raises(KeyboardInterrupt) as kept, signalled_in("size_of", interrupt):
        engine.send_many([("a", "ADD"), ("b", "ADD")])
    version = other.send("a", "ADD").version
    assert (engine.get("a").version, kept.tb is not None) == (version, True)


def test_work_that_an_interrupted_sender_claimed_is_still_done(engines):
    engine = engines(job(lambda: "done"))
    with working(engine):
        until(lambda: engine._runtime.committer.worker)
        with pytest.raises(KeyboardInterrupt), signalled_in("starts_on_loop", interrupt):
            # A poll may commit a start on the worker's thread, and then the sender has claimed nothing.
            for id in range(100):
                engine.start("job", id)
        assert engine.result(id, 30) == "done"


def test_each_event_that_a_working_process_queues_lets_those_before_it_apply(engines):
    engine = engines(counter(guard=lambda: True))
    engine.start("counter", "c")
    # A worker that never polls leaves it to the senders' own commits.
    engine._runtime.committer.worker = engine._create_worker(None)
    for _ in range(5):
        engine.enqueue("c", "ADD")
    assert (engine.get("c").context["n"], engine.get("c").waiting_events) == (4, 1)
    engine._runtime.worker.has_ended.set()
