"""The least that a durable event costs: read a row, update it under a version check, add journal and outbox rows.

The second floor also marks each outbox row as done. That rides on the next commit, as the end of an effect does.
"""

import json
import sqlite3
import time
from contextlib import closing

from benchmarks.measure import EVENTS, check, order_ids

NEW = '{"value": "new", "n": 0}'
SCHEMA = """DROP TABLE IF EXISTS instance; DROP TABLE IF EXISTS journal; DROP TABLE IF EXISTS outbox;
CREATE TABLE instance(id text PRIMARY KEY, version int, snapshot text);
CREATE TABLE journal(id text, seq int, event text, PRIMARY KEY(id, seq));
CREATE TABLE outbox(n {serial} PRIMARY KEY, id text, effect text, is_done bool);"""
READ = "SELECT version, snapshot FROM instance WHERE id=%s"
UPDATE = "UPDATE instance SET version=version+1, snapshot=%s WHERE id=%s AND version=%s"
JOURNAL = "INSERT INTO journal VALUES(%s, %s, %s)"
OUTBOX = "INSERT INTO outbox(id, effect) VALUES(%s, %s)"
DONE = "UPDATE outbox SET is_done=true WHERE n > %s AND n <= %s"
INSERTS = """, j AS (INSERT INTO journal SELECT id, version, body FROM u)
INSERT INTO outbox(id, effect) SELECT id, body FROM u"""
ONE = f"WITH u AS ({UPDATE} RETURNING id, version, %s::text body){INSERTS}"
MANY = f"""WITH u AS (UPDATE instance i SET version=i.version+1, snapshot=w.snapshot
FROM unnest(%b::text[], %b::int[], %b::text[]) w(id, version, snapshot)
WHERE i.id=w.id AND i.version=w.version RETURNING i.id, i.version, %s::text body){INSERTS}"""
ON_SQLITE = [statement.replace("%s", "?") for statement in (READ, UPDATE, JOURNAL, OUTBOX, DONE)]


def step(snapshot, event):
    return json.dumps({"value": event, "n": json.loads(snapshot)["n"] + 1})


def on_sqlite(db, ids, event, done):
    read, update, journal, outbox, mark = ON_SQLITE
    db.execute("BEGIN IMMEDIATE")
    if done:
        db.execute(mark, done)
    for id in ids:
        (version, old), body = db.execute(read, (id,)).fetchone(), json.dumps({"type": event})
        db.execute(update, (step(old, event), id, version))
        db.execute(journal, (id, version + 1, body))
        db.execute(outbox, (id, body))
    db.commit()


def pipelined(db, ids, event, done):
    """The writes share one implicit transaction, which a lost version check would abort on the journal's key."""
    (version, old), body = db.execute(READ, ids).fetchone(), json.dumps({"type": event})
    with db.pipeline():
        if done:
            db.execute(DONE, done)
        db.execute(UPDATE, (step(old, event), ids[0], version))
        db.execute(JOURNAL, (ids[0], version + 1, body))
        db.execute(OUTBOX, (ids[0], body))


def marking(statement, done):
    return statement.replace("WITH", f"WITH d AS ({DONE}),", 1) if done else statement


def one_statement(db, ids, event, done):
    version, old = db.execute(READ, ids).fetchone()
    db.execute(marking(ONE, done), (*done, step(old, event), ids[0], version, json.dumps({"type": event})))


def unnested(db, ids, event, done):
    rows = db.execute("SELECT * FROM instance WHERE id=ANY(%b::text[])", (ids,)).fetchall()
    keys, versions, olds = map(list, zip(*rows, strict=True))
    news = [step(old, event) for old in olds]
    db.execute(marking(MANY, done), (*done, keys, versions, news, json.dumps({"type": event})))


def measure(db, apply, ids, batch, finishes):
    start, last = time.perf_counter(), (0, 0)
    for event in EVENTS:
        for index in range(0, len(ids), batch):
            apply(db, some := ids[index : index + batch], event, last if finishes else ())
            last = last[1], last[1] + len(some)
    seconds, events = time.perf_counter() - start, len(ids) * len(EVENTS)
    totals = ("sum(version) FROM instance", "count(*) FROM journal", "count(*) FROM outbox")
    check([db.execute(f"SELECT {total}").fetchone()[0] for total in totals], [events] * 3, "rows written")
    check(db.execute("SELECT count(is_done) FROM outbox").fetchone()[0], last[0] * finishes, "rows marked")
    return events / seconds


def floor(url, instances, batch, finishes=False):
    """The rate of the best way to commit `batch` events at a time."""
    ids = order_ids(instances)
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;" + SCHEMA.format(serial="integer"))
            with db:
                db.executemany("INSERT INTO instance VALUES(?, 0, ?)", [(id, NEW) for id in ids])
            return {"rate": measure(db, on_sqlite, ids, batch, finishes)}

    import psycopg

    rates = []
    with psycopg.connect(url, autocommit=True) as db:
        for apply in (pipelined, one_statement) if batch == 1 else (unnested,):
            db.execute(SCHEMA.format(serial="bigserial"))
            db.execute("INSERT INTO instance SELECT unnest(%s::text[]), 0, %s", (ids, NEW))
            rates.append(measure(db, apply, ids, batch, finishes))
    return {"rate": max(rates)}
