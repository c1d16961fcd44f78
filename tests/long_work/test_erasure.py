"""Erasing one instance."""

import sqlite3

import psycopg
import pytest

import perdure
from perdure.engine.store import sqlite
from tests.engine.charts import Flaky, Gate, job
from tests.engine.outages import begin
from tests.long_work.private import PERSON, exported, is_stored, plant, sql
from tests.waiting import until, working


def test_all_of_one_instance_goes_and_nothing_of_another(engines, url):
    engine = engines(PERSON)
    if url.startswith("sqlite"):
        sql(engine, "PRAGMA secure_delete = OFF")  # as most builds have it
    plant(engine, "kept", "another text")
    engine.work(until_idle=True)
    before = exported(engine)
    plant(engine, "p")
    assert is_stored(url) and engine.erase("p") == 2
    assert not is_stored(url) and exported(engine) == before
    with pytest.raises(perdure.InstanceNotFoundError):
        engine.erase("p")


def test_what_is_left_of_a_purged_instance_can_be_erased(engines):
    engine = engines(job(int))
    engine.send_later("gone", "PING", after="1h")
    assert engine.erase("gone") == 0 and not engine.schedules()


def test_running_work_is_told_and_leaves_nothing(engines):
    gate = Gate()
    engine = engines(job(job(gate, "inner")))
    engine.start("job", "j")
    with working(engine):
        until(lambda: gate.calls)
        with pytest.raises(perdure.UsageError, match="is waiting for"):
            engine.erase(gate.calls[0].instance_id)
        assert engines().erase("j") == 2
        until(lambda: gate.calls[0].cancelled)
        gate.opened.set()
    assert engine.list() == []


def test_a_child_that_has_ended_can_go_alone(engines):
    engine = engines(job(job(int, "inner")))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert engine.erase(engine.list(parent="j")[0].id) == 1 and engine.result("j") == 0


def test_it_says_when_the_bytes_cannot_leave_the_file(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(sqlite, "_WAIT_FOR_READERS", 0)
    url, connection = f"sqlite:///{tmp_path}/a.db", sqlite3.connect(tmp_path / "a.db")
    with perdure.Engine(url, [PERSON], retry=perdure.Retry(max_retries=0)) as engine:
        plant(engine, "p")
        assert engine.erase("p", connection=connection) == 2 and "keeps the deleted bytes" in caplog.text
        connection.rollback()
        connection.executescript("BEGIN; SELECT * FROM perdure_state")
        with pytest.raises(perdure.StoreError, match="an open transaction keeps deleted data"):
            engine.erase("p")
        connection.close()
        with pytest.raises(perdure.InstanceNotFoundError):
            engine.erase("p")
        assert not is_stored(url)


def test_a_child_whose_start_is_being_committed_goes_too(postgres_url):
    machine = job(job(int, "inner"))
    with perdure.Engine(postgres_url, [machine]) as engine, psycopg.connect(postgres_url, autocommit=True) as admin:
        engine.start("job", "j")
        admin.execute("""CREATE FUNCTION held() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN WHILE NOT pg_try_advisory_xact_lock(1) LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER held AFTER INSERT ON perdure.instances INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION held(); SELECT pg_advisory_lock(1)""")
        waiting = """SELECT count(*) FROM pg_stat_activity
            WHERE wait_event_type IN ('Lock', 'Timeout') AND datname = current_database()"""
        with working(engine, 0):
            until(lambda: admin.execute(waiting).fetchone() == (1,))
            erased = begin(engine.erase, "j")
            until(lambda: erased.done() or admin.execute(waiting).fetchone() == (2,))
            admin.execute("SELECT pg_advisory_unlock(1)")
            assert erased.result(30) == 2
        assert engine.list() == []


def test_neither_damage_nor_a_parents_other_work_is_in_the_way(engines, caplog):
    spawns = [{"type": "@perdure.spawn", "src": "inner", "id": id, "detached": True} for id in "ab"]
    chart = {"id": "ward", "initial": "open", "states": {"open": {"entry": [*spawns, "bill"]}}}
    engine = engines(perdure.load(chart, actors={"inner": job(int, "inner")}, actions={"bill": Flaky()}))
    engine.start("ward", "w"), engine.send_later("other", "PING", after="1h", name="damaged")
    engine.work(until_idle=True)
    first, second = (each.id for each in engine.list(parent="w"))
    sql(engine, "UPDATE {p}schedules SET body = 'oops'")
    sql(engine, "UPDATE {p}instances SET agenda = 'oops' WHERE id = ?", second)
    assert engine.get("w").incident and engine.erase(first) == engine.erase(second) == 1
    assert "The schedule 'damaged' cannot be read" in caplog.text
