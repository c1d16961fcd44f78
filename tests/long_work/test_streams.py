"""Progress, and following an instance."""

import asyncio
import io
import sqlite3
import threading

import pytest

import perdure
from perdure.engine.store.errors import UnknownOutcomeError
from perdure.engine.store.sqlite import SqliteSession
from perdure.engine.worker import job_steps
from perdure.testing import Simulator
from tests.engine.charts import Gate, job
from tests.waiting import until, working


def talker(work):
    emit = [{"type": "@xstate.emit", "event": {"type": name}} for name in ("ONE", "TWO")]
    states = {
        "working": {"invoke": {"src": "work", "onDone": {"target": "done", "actions": emit}}, "on": {"PING": {}}},
        "done": {"type": "final", "entry": "farewell"},
    }
    chart = {"id": "job", "initial": "working", "states": states}
    return perdure.load(chart, actors={"work": work}, actions={"farewell": lambda effect: effect.progress("bye")})


def two_attempts(effect):
    effect.progress({"after": effect.last_progress})
    for word in "abc"[: effect.attempt + 1]:
        effect.progress(word)
    if effect.attempt == 1:
        raise RuntimeError("down")


SAID = [{"after": None}, "a", "b", {"after": "b"}, "a", "b", "c", "bye"]


def test_a_stream_has_one_order_shows_a_new_attempt_and_resumes_anywhere(engines):
    engine, reader = engines(talker(two_attempts)), engines()
    engine.start("job", "j")
    with working(engine):
        items = list(reader.stream("j"))
    assert [each.kind for each in items] == ["change", *["progress"] * 7, "emit", "emit", "change", "progress"]
    said = [each for each in items if each.kind == "progress"]
    assert [each.data for each in said] == SAID
    assert [(each.attempt, each.number) for each in said] == [
        (1, 1),
        (1, 2),
        (1, 3),
        (2, 1),
        (2, 2),
        (2, 3),
        (2, 4),
        (1, 1),
    ]
    assert {each.function for each in said} == {"work", "farewell"}
    for position, item in enumerate(items, 1):
        assert list(reader.stream("j", item.cursor)) == items[position:]
    assert list(reader.stream("j", kinds=["emit", "progress"])) == [each for each in items if each.kind != "change"]
    assert len(engine.history("j")) == 2


def test_the_simulator_keeps_progress():
    simulator = Simulator(talker(two_attempts))
    simulator.advance("1 min")
    assert simulator.progress == SAID


def test_a_reader_sees_progress_while_the_function_runs_and_events_come(engines, url):
    gate = Gate()

    async def work(effect):
        effect.progress("before")
        await asyncio.to_thread(gate.wait)
        effect.progress("after")

    async def read(engine):
        async with perdure.AsyncEngine(url) as reader:
            stream = reader.stream("j", 1)
            assert (await anext(stream)).data == "before" == engine.get("j").effects[0].progress
            engine.send("j", "PING"), gate.opened.set()
            return [item.data if item.kind == "progress" else item.kind async for item in stream]

    with working(engines(talker(work))) as engine:
        engine.start("job", "j")
        assert asyncio.run(read(engine)) == ["change", "after", "emit", "emit", "change", "bye"]


def test_many_tokens_share_commits_and_wait_for_room(engines, monkeypatch):
    monkeypatch.setattr(job_steps, "MAX_UNSTORED", 50_000)
    most = []

    def work(effect):
        for number in range(10_000):
            effect.progress(number)
            most.append(effect._store.size_unstored)

    engine = engines(job(work))
    engine.start("job", "j")
    engine.work(until_idle=True)
    engine.export_to(text := io.StringIO())
    assert [each.data for each in engine.stream("j", kinds=["progress"])] == list(range(10_000))
    assert max(most) < 50_100 and text.getvalue().count('"table":"progress"') < 500


def test_progress_is_stored_once_though_a_commit_is_repeated(tmp_path, monkeypatch):
    write, doubts = SqliteSession.write, []

    def doubted(session, changes):
        lost = write(session, changes)
        if not doubts and any(table == "progress" for change in changes for table, _ in change.added):
            doubts.append(None)
            raise UnknownOutcomeError("the reply was lost")
        return lost

    def work(effect):
        effect.progress("once")
        until(lambda: not effect._store.size_unstored)

    monkeypatch.setattr(SqliteSession, "write", doubted)
    with perdure.Engine(tmp_path / "a.db", [job(work)]) as engine:
        engine.start("job", "j")
        engine.work(until_idle=True)
        assert doubts and [each.data for each in engine.stream("j", kinds=["progress"])] == ["once"]


def test_a_function_whose_progress_cannot_be_stored_hears_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(job_steps, "MAX_UNSTORED", 100)
    gate, failed = Gate(), threading.Event()

    def work(effect):
        gate(effect)
        with pytest.raises(perdure.StoreError, match="earlier progress"):
            for _ in range(5):
                effect.progress("token")
        failed.set()

    with perdure.Engine(tmp_path / "a.db", [job(work)], store_timeout=0) as engine, working(engine):
        engine.start("job", "j")
        until(lambda: gate.calls)
        holder = sqlite3.connect(tmp_path / "a.db")
        holder.execute("BEGIN IMMEDIATE")
        gate.opened.set()
        assert failed.wait(30)
        holder.close()


def test_a_worker_deletes_progress_after_an_hour(engines, clock):
    engine = engines(talker(two_attempts), clock=clock)
    engine.start("job", "j")
    for passed, count in ((0, 8), ("59 min", 8), ("2 min", 0)):
        clock.advance(passed)
        engine.work(until_idle=True)
        assert len(list(engine.stream("j", kinds="progress"))) == count


def test_a_stream_ends_with_its_patience_or_its_instance_and_refuses_nonsense(engines):
    engine = engines(talker(two_attempts))
    engine.start("job", "j")
    assert [each.cursor for each in engine.stream("j", timeout=0)] == ["1"]
    for options in ({"after": "x"}, {"after": -1}, {"after": True}, {"kinds": ["changes"]}):
        with pytest.raises(perdure.UsageError):
            engine.stream("j", **options)
    with pytest.raises(perdure.ConflictError, match="at version 1, before 9"):
        next(engine.stream("j", 9))
    next(stream := engine.stream("j"))
    engine.erase("j"), engine.start("job", "j")
    with pytest.raises(perdure.InstanceNotFoundError):
        next(stream)
