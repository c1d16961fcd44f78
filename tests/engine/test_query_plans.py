"""Every statement of a busy engine is explained, and none may read a whole table."""

import re

import psycopg

import perdure
from perdure.engine.store import lookup, postgres, sqlite
from tests.engine.charts import counter, expr, job
from tests.finding.charts import claim
from tests.flow.charts import RANKED, task

LARGE = "instances|journal|seen|pages|waits|entries|keys"


def exercise(engines, clock):
    timed = {"id": "timed", "initial": "a", "states": {"a": {"after": {"1s": "b"}}, "b": {}}}
    machines = [counter(["a"], a=lambda: None), job(job(lambda: 1, "kid"), each="input", input=expr("item"))]
    engine = engines(*machines, perdure.load(timed), limits={"a": 5}, clock=clock)
    engine.start("job", "j", [1, 2]), engine.start("timed", "t")
    engine.send("c", "ADD", "e", start="counter")
    engine.send_many([perdure.Message("c", "ADD", sequence_id=number) for number in range(70, 0, -1)], queued=True)
    clock.advance("1s")
    engine.work(until_idle=True)
    engines(*machines).work(until_idle=True)
    limits = {"work": [perdure.Limit(rate="1/s", per="context.key"), perdure.Limit(2, per="context.tenant")]}
    ranked = engines(task(lambda: None, **RANKED), limits=limits, clock=clock, max_concurrent_jobs=2)
    for key in range(6):
        ranked.start("task", f"ranked-{key}", {"tenant": key % 2, "key": key})
    ranked.work(until_idle=True), ranked.limits()
    claims, key = engines(claim(), clock=clock), perdure.Key("claim", "ref", "R")
    claims.send(key, "REVIEW", "e", hold="1h"), claims.start("claim", "keyed", {"ref": "R", "team": 1})
    claims.send(key, "NEXT", "f"), claims.work(until_idle=True)
    claims.list(where={"team": 1}, order_by="-amount"), claims.list(state="review", older_than=0)
    (
        claims.list(where={"amount__gte": 0}),
        claims.list(chart="claim", order_by="amount"),
        claims.count(where={"team": 1}),
    )
    claims.list(chart="claim", search="key"), claims.list(paused=True), claims.traffic("claim")
    engine.get("c"), engine.history("c"), engine.snapshot_at("c", 3)
    engine.list(), engine.list(state="open", older_than="1s"), engine.list(parent="j"), engine.list(incident=True)


def test_every_hot_path_uses_an_index(url, engines, clock, monkeypatch):
    # A stretch is a small part of a large table, and has to be of this one.
    monkeypatch.setattr(lookup, "STRETCH", 100)
    filler = engines(counter(), clock=clock)
    filler.send_many([perdure.Message(number, "ADD", "e", 2, start="counter") for number in range(5000)])
    waiting = engines(task(lambda: None, "waiting", **RANKED), clock=clock)
    waiting.send_many([perdure.Message(f"w{n}", "X", start="waiting", input={"tenant": n % 50}) for n in range(5000)])
    fields = ({"team": n % 500, "amount": n, "ref": n} for n in range(3000))
    claims = engines(claim(), clock=clock)
    claims.send_many(perdure.Message(f"c{it['ref']}", "REVIEW", start="claim", input=it) for it in fields)
    claims.work(until_idle=True)
    statements = {}
    if url.startswith("sqlite"):
        connect = sqlite.sqlite3.connect

        def traced(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.set_trace_callback(lambda sql: statements.setdefault(re.sub(r"'.*'|\d+", "", sql), (sql,)))
            return connection

        monkeypatch.setattr(sqlite.sqlite3, "connect", traced)
        exercise(engines, clock)
        connection, prefix, scan = (
            connect(url.removeprefix("sqlite:///")),
            "EXPLAIN QUERY PLAN",
            f"SCAN perdure_({LARGE})",
        )
    else:
        query = postgres.PostgresSession.query

        def noted(session, sql, parameters=()):
            statements.setdefault(sql, (session.store.spelled(sql), parameters))
            return query(session, sql, parameters)

        monkeypatch.setattr(postgres.PostgresSession, "query", noted)
        exercise(engines, clock)
        # With the planner's usual settings, as behind a pooler or in the caller's transaction.
        connection, prefix, scan = psycopg.connect(url, autocommit=True), "EXPLAIN", f"Seq Scan on ({LARGE})"
        connection.execute("ANALYZE")
    checked = [each for each in statements.values() if re.search(f"perdure.{{1,2}}({LARGE})", each[0])]
    assert len(checked) > 12
    for sql, *parameters in checked:
        plan = "\n".join(map(str, connection.execute(f"{prefix} {sql}", *parameters).fetchall()))
        assert not re.search(scan, plan), f"{sql}\n{plan}"
    connection.close()
