import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import perdure
from tests.engine.charts import counter, job
from tests.waiting import until, working


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/perdure.db"


@pytest.fixture
def raw(tmp_path):
    with closing(sqlite3.connect(tmp_path / "perdure.db", isolation_level=None, check_same_thread=False)) as connection:
        yield connection


def test_commits_are_synced_in_wal_mode(engines):
    with engines()._runtime.store.session() as session:
        assert (session.query("PRAGMA journal_mode"), session.query("PRAGMA synchronous")) == ([("wal",)], [(2,)])


def test_the_log_shrinks_after_a_long_read(engines, raw, tmp_path, monkeypatch):
    monkeypatch.setattr("perdure.engine.store.sqlite._MAX_IDLE_LOG", 1 << 20)
    engine, log = engines(counter()), tmp_path / "perdure.db-wal"
    engine.start("counter", "c")
    raw.execute("BEGIN")
    raw.execute("SELECT * FROM perdure_instances").fetchall()
    for _ in range(8):
        engine.send("c", {"type": "NOTE", "text": "x" * 900_000})
    assert log.stat().st_size > 7_000_000
    raw.execute("COMMIT")
    engine.send("c", "ADD"), engine.send("c", "ADD")
    assert log.stat().st_size == 1 << 20


def test_a_brief_lock_fails_nothing_and_costs_no_attempt(engines, raw):
    def work(effect):
        raw.execute("BEGIN IMMEDIATE")
        return effect.attempt

    engine = engines(job(work, retry=False), counter())
    engine.start("job", "j"), engine.start("counter", "c")
    with working(engine), ThreadPoolExecutor(1) as pool:
        until(lambda: raw.in_transaction)
        receipt = pool.submit(engine.send, "c", "ADD")
        until(lambda: engine._runtime.committer.outages >= 2)
        raw.rollback()
        assert (engine.result("j", 30), receipt.result().outcome) == (1, "applied")


def test_a_lock_that_outlasts_the_timeout_is_an_error_and_nothing_is_written(engines, raw):
    engine = engines(counter(), store_timeout="10ms")
    engine.start("counter", "c")
    raw.execute("BEGIN IMMEDIATE")
    with pytest.raises(perdure.StoreError, match="locked"):
        engine.send("c", "ADD")
    raw.rollback()
    assert engine.send("c", "ADD").version == 2


def test_a_damaged_row_harms_no_other_instance(engines, raw):
    engine = engines(job(lambda: "ok"))
    engine.start("job", "bad"), engine.start("job", "good")
    raw.execute("UPDATE perdure_instances SET frame = '{' WHERE id = 'bad'")
    assert [each.outcome for each in engine.send_many([("bad", "PING"), ("good", "PING")])] == ["failed", "applied"]
    engine.work(until_idle=True)
    assert engine.result("good", 0) == "ok"


@pytest.mark.parametrize(("name", "reason"), [("missing/x.db", "unable to open"), ("notes.txt", "not a database")])
def test_a_file_that_cannot_be_used_is_named(tmp_path, name, reason):
    (tmp_path / "notes.txt").write_text("shopping list\n" * 100)
    engine = perdure.Engine(f"sqlite:///{tmp_path}/{name}", [counter()])
    for call in (lambda: engine.start("counter"), engine.list, engine.work):
        with pytest.raises(perdure.StoreError, match=f"{name}.*{reason}"):
            call()


def test_a_database_in_memory_works_with_threads():
    with perdure.Engine("sqlite:///:memory:", [job(lambda: "ok")]) as engine:
        engine.start("job", "j")
        engine.work(until_idle=True)
        assert engine.result("j") == "ok"


@pytest.mark.parametrize("url", ["orders.db", "sqlite://orders.db", "mysql://me:secret@db/x"])
def test_a_bad_url_is_refused_with_the_right_form(url):
    with pytest.raises(perdure.UsageError, match="sqlite:///orders.db") as refusal:
        perdure.Engine(url)
    assert "secret" not in str(refusal.value)
