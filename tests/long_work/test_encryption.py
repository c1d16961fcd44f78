"""Encryption of stored data, and changing its key."""

import base64
import io
import json
import sqlite3
from contextlib import closing

import psycopg
import pytest

import perdure
from perdure.engine.store import encryption, tables
from tests.engine.charts import counter, job
from tests.engine.outages import begin
from tests.long_work.private import PERSON, SECRET, everything, exported, is_stored, plant, sql
from tests.waiting import until, working

OLD, NEW = b"o" * 32, b"n" * 32


def test_no_table_has_a_secret_and_all_can_be_read(engines, url):
    engine = engines(PERSON, encryption_keys=[OLD])
    plant(engine, "p")
    rows = list(map(json.loads, exported(engine).splitlines()[1:-1]))
    assert {each["table"] for each in rows} >= encryption.COLUMNS.keys()
    assert not is_stored(url) and SECRET not in str(rows)
    assert everything(engines(encryption_keys=[NEW, base64.b64encode(OLD).decode()])).count(SECRET) > 5000
    assert engine.result("p") == f"{SECRET}!" and not engine.verify().problems
    assert set(sql(engine, "SELECT state, CAST(data AS TEXT) FROM {p}state")) == {("closed", None), ("a", None)}


def test_schedules_held_events_and_children_work(engines, clock):
    engine = engines(PERSON, counter(), job(job(lambda input: input, "inner")), encryption_keys=[OLD], clock=clock)
    engine.schedule("hourly", "@hourly", start="job", input=7)
    engine.send(perdure.Key("person", "ref", "R"), {"type": "NOTE", "note": 1}, hold="1h")
    engine.send(perdure.Key("person", "ref", "S"), {"type": "NOTE", "note": 2}, hold="1h")
    assert engine.start("person", "p", {"text": "", "ref": "R"}).context["note"] == 1
    for _ in range(2):
        clock.advance("1h")
        engine.work(until_idle=True)
    assert [each.output for each in engine.list(chart="job")] == [7, 7]
    assert [each.event["note"] for each in engine.dead_letters()] == [2]
    assert engine.fork("p", fields={"ref": "T"}, restart_actors=True).context["note"] == 1
    assert engine.trim("p", keep=1) and engine.snapshot_at("p", 2).context["note"] == 1


@pytest.mark.parametrize(("keys", "words"), [([], "has no encryption_keys"), ([NEW], "has only")])
def test_a_missing_or_wrong_key_is_refused_and_changes_nothing(engines, keys, words):
    plant(engine := engines(PERSON, encryption_keys=[OLD]), "p")
    before, other = exported(engine), engines(PERSON, encryption_keys=keys)
    for call in (other.list, lambda: other.start("person", "q", {"text": ""}), lambda: other.erase("p"), other.work):
        with pytest.raises(perdure.StoreError, match=f"encrypted, and needs the key with the id .*{words}"):
            call()
    assert exported(engine) == before


def test_a_process_that_connected_before_the_key_came_damages_nothing(engines, clock):
    stale, engine = engines(job(int), clock=clock), engines(job(int), clock=clock, encryption_keys=[OLD])
    stale.start("job", "plain"), engines(encryption_keys=[NEW]).list(), engine.start("job", "j")
    for call in (stale.get, stale.history, stale.cancel, stale.erase):
        with pytest.raises(perdure.StoreError, match=r"cannot be decrypted|needs the key"):
            call("j")
    stale.work(until_idle=True)
    clock.advance("1 min")
    engine.work(until_idle=True)
    assert engine.result("j", 0) == engine.result("plain", 0) == 0


@pytest.mark.parametrize(
    ("swap", "call"),
    [
        ("instances SET context = (SELECT context FROM {p}instances WHERE id = 'b') WHERE id = 'a'", "get"),
        ("instances SET agenda = context WHERE id = 'a'", "get"),
        ("journal SET event = (SELECT event FROM {p}journal WHERE instance = 'b') WHERE instance = 'a'", "history"),
        ("journal SET version = version + 1 WHERE instance = 'a'", "history"),
    ],
)
def test_a_text_cannot_be_read_in_another_place(engines, swap, call):
    engine = engines(counter(), encryption_keys=[OLD])
    engine.start("counter", "a"), engine.start("counter", "b")
    sql(engine, "UPDATE {p}" + swap)
    with pytest.raises(perdure.StoreError, match="changed or moved"):
        getattr(engine, call)("a")
    with pytest.raises(perdure.StoreError, match="1 rows were left"):
        engines(encryption_keys=[NEW, OLD]).reencrypt()
    assert engines(encryption_keys=[NEW, OLD]).erase("a") == 1


@pytest.mark.parametrize(("before", "after"), [([], [NEW]), ([OLD], [NEW]), ([OLD], [])], ids=["on", "rotate", "off"])
def test_reencrypting_can_be_cut_short_and_taken_up_again(engines, url, monkeypatch, before, after):
    monkeypatch.setattr(tables, "ROWS_A_STATEMENT", 2)
    plant(engine := engines(PERSON, encryption_keys=before), "p")
    known, both = everything(engine), engines(encryption_keys=[*(after or [None]), *before])

    def interrupt(done):
        if done > 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        both.reencrypt(progress=interrupt)
    assert everything(both) == known
    assert both.reencrypt() > 0 == both.reencrypt()
    assert everything(engines(encryption_keys=after)) == known and is_stored(url) == (not after)


def test_reencrypting_beside_a_worker_loses_nothing(engines):
    engines(counter(), encryption_keys=[OLD]).send_many(
        [perdure.Message(str(n), "ADD", start="counter") for n in range(300)]
    )
    engine = engines(counter(), encryption_keys=[NEW, OLD])

    def traffic(done):
        engine.send_many([(str(n), "ADD") for n in range(0, 300, 10)], queued=True)
        rounds.append(done)

    rounds = []
    with working(engine):
        engines(encryption_keys=[NEW, OLD]).reencrypt(progress=traffic)
        until(lambda: not any(each.waiting_events for each in engine.list(limit=300)))
    fresh = engines(encryption_keys=[NEW])
    assert sum(each.context["n"] for each in fresh.list(limit=300)) == 300 + 30 * len(rounds)
    assert fresh.verify().passed == 300


@pytest.mark.parametrize("source_keys", [[], [OLD]], ids=["plain", "encrypted"])
def test_an_import_is_encrypted_with_the_importers_key(engines, url, source_keys):
    with perdure.Engine(
        "sqlite://", [PERSON], encryption_keys=source_keys, retry=perdure.Retry(max_retries=0)
    ) as source:
        plant(source, "p")
        text, known = exported(source), everything(source)
    if source_keys:
        with pytest.raises(perdure.StoreError, match="cannot be decrypted"):
            engines().import_from(io.StringIO(text))
    engines(encryption_keys=[NEW, *source_keys]).import_from(io.StringIO(text))
    assert everything(engines(encryption_keys=[NEW])) == known and not is_stored(url)


@pytest.mark.parametrize("keys", [b"k" * 32, "k" * 44, [b"kkk"], ["k" * 32], [None], [OLD, None], [5], {OLD}])
def test_an_unfit_key_is_refused_and_not_shown(keys):
    with pytest.raises(perdure.UsageError, match="encryption.key") as raised:
        perdure.Engine("sqlite://", encryption_keys=keys)
    assert "kkk" not in str(raised.value) and "ooo" not in str(raised.value)


def test_a_key_is_needed_again_whenever_it_has_written(engines, url):
    engine, newer = engines(counter(), encryption_keys=[OLD, NEW]), engines(encryption_keys=[NEW, OLD])
    is_file = url.startswith("sqlite")
    engine.list()
    with closing(sqlite3.connect(url.removeprefix("sqlite:///")) if is_file else psycopg.connect(url)) as connection:
        engine.start("counter", "a", connection=connection), engine.start("counter", "b", connection=connection)
        connection.rollback()
    for _ in range(2):
        engine.start("counter")
        with pytest.raises(perdure.StoreError, match="needs the key"):
            engines(encryption_keys=[NEW]).list()
        with pytest.raises(perdure.StoreError, match="a process still writes with the key"):
            newer.reencrypt(progress=lambda done: engine.send_later("a", "ADD", after="1h", name="one"))
        newer.reencrypt()
        assert engines(encryption_keys=[NEW]).list()


def test_reencrypting_notices_a_process_that_still_writes_plainly(engines):
    late = engines(counter(), encryption_keys=[None, NEW])
    with pytest.raises(perdure.StoreError, match="still writes without encryption"):
        engines(encryption_keys=[NEW]).reencrypt(progress=lambda done: late.start("counter"))


def test_reencrypting_waits_for_an_open_transaction_under_the_old_key(postgres_url):
    late, newer = (perdure.Engine(postgres_url, [counter()], encryption_keys=it) for it in ([OLD, NEW], [NEW, OLD]))
    with late, newer, psycopg.connect(postgres_url) as connection:
        late.start("counter"), late.start("counter", "c", connection=connection)
        done = begin(newer.reencrypt)
        until(lambda: done.done() or sql(late, "SELECT FROM pg_locks WHERE NOT granted"))
        connection.commit()
        assert done.result(30) == 4
