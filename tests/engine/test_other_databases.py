"""A connection to another database is refused by name, and another way to the same database is not."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pytest

import perdure
from tests.engine.charts import counter
from tests.engine.test_transactions import with_async
from tests.postgres import Postgres, pooler


def refusal(engine, connection):
    messages = set()
    for call in (engine.get, engine.cancel, engine.unschedule, lambda id, **on: engine.start("counter", id, **on)):
        with pytest.raises(perdure.UsageError) as refused:
            call("c", connection=connection)
        messages.add(str(refused.value))
    [message] = messages
    return message


def with_password(url):
    return url.replace("postgres@", "postgres:hunter2@")


def name_of(url):
    address, _, database = url.partition("@")[2].partition("/")
    return f"the PostgreSQL database {database!r} at {address}"


def between(ours, theirs):
    return f"this engine is on {ours}, but the connection is to {theirs}"


def test_another_file_or_memory_is_refused(tmp_path):
    ours, theirs = tmp_path / "ours.db", tmp_path / "theirs.db"
    for url, name in ((ours, f"the SQLite file {ours}"), ("sqlite://", "a temporary SQLite database of its own")):
        for path, other in ((theirs, f"the SQLite file {theirs}"), (":memory:", "a SQLite database in memory")):
            with perdure.Engine(url, [counter()]) as engine, closing(sqlite3.connect(path)) as connection:
                assert refusal(engine, connection) == between(name, other)
                assert not connection.in_transaction
                assert connection.execute("SELECT * FROM sqlite_master").fetchall() == []


def test_links_and_relative_paths_lead_to_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").symlink_to(tmp_path)
    (tmp_path / "link.db").symlink_to("real.db")
    paths = ["real.db", "link.db", "folder/real.db", f"{tmp_path}/./link.db"]
    for ours in paths:
        for theirs in paths:
            with perdure.Engine(f"sqlite:///{ours}", [counter()]) as engine, closing(sqlite3.connect(theirs)) as it, it:
                version = engine.send("c", "ADD", start="counter", connection=it).version
    assert version == 17


def test_the_other_kind_of_database_is_refused(postgres_url, tmp_path):
    path, secret = tmp_path / "file.db", with_password(postgres_url)
    with perdure.Engine(path, [counter()]) as engine, psycopg.connect(secret) as connection:
        assert refusal(engine, connection) == between(f"the SQLite file {path}", name_of(postgres_url))
    with perdure.Engine(secret, [counter()]) as engine, closing(sqlite3.connect(path)) as connection:
        assert refusal(engine, connection) == between(name_of(postgres_url), f"the SQLite file {path}")


def test_another_database_of_the_server_is_refused(postgres, postgres_url):
    expected = between(name_of(postgres_url), name_of(postgres.url()))
    with perdure.Engine(with_password(postgres_url), [counter()]) as engine:
        with psycopg.connect(with_password(postgres.url())) as connection:
            assert refusal(engine, connection) == expected
            assert connection.execute("SHOW lock_timeout").fetchone() == ("0",)
        assert engine.list() == []

    async def main():
        async with perdure.AsyncEngine(postgres_url) as engine, with_async(postgres.url(), "session") as (session, _):
            await engine.purge("1d", connection=session)

    with pytest.raises(perdure.UsageError, match=expected):
        asyncio.run(main())


def test_a_database_of_the_same_name_on_another_server_is_refused(postgres_url):
    with Postgres("fsync=off") as server, perdure.Engine(postgres_url, [counter()]) as engine:
        server.execute(f"CREATE DATABASE {(name := postgres_url.rpartition('/')[2])}")
        with perdure.Engine(server.url(name), [counter()]) as twin, psycopg.connect(server.url(name)) as connection:
            twin.start("counter", "c")
            expected = between(name_of(postgres_url), name_of(server.url(name)))
            assert refusal(engine, connection) == f"{expected}, which is on another server"


def test_an_alias_and_a_pooler_lead_to_the_same_database(postgres, postgres_url):
    with pooler(postgres) as port:
        alias = postgres_url.replace("127.0.0.1", "localhost")
        urls = [postgres_url, alias, postgres_url.replace(str(postgres.port), str(port))]
        for ours in urls:
            with perdure.Engine(ours, [counter()]) as engine:
                for theirs in urls:
                    with psycopg.connect(theirs, prepare_threshold=None) as connection:
                        version = engine.send("c", "ADD", start="counter", connection=connection).version
    assert version == 10


def test_an_address_is_asked_about_once(postgres_url):
    statements = []

    class Cursor(psycopg.Cursor):
        def execute(self, sql, *args, **options):
            statements.append(sql)
            return super().execute(sql, *args, **options)

    with perdure.Engine(postgres_url, [counter()]) as engine:
        for _ in range(3):
            with psycopg.connect(postgres_url, cursor_factory=Cursor) as connection:
                engine.send("c", "ADD", start="counter", connection=connection)
    assert sum("current_database" in each for each in statements) == 1


def test_a_role_that_may_not_identify_the_server_can_join(postgres, postgres_url):
    role = f"role_{postgres_url.rpartition('/')[2]}"
    with psycopg.connect(postgres_url) as connection:
        connection.execute(f"CREATE ROLE {role} LOGIN IN ROLE pg_read_all_data, pg_write_all_data")
        connection.execute("REVOKE EXECUTE ON FUNCTION pg_control_system() FROM PUBLIC")
    with perdure.Engine(postgres_url, [counter()]) as engine:
        with psycopg.connect(postgres_url, user=role) as connection:
            engine.start("counter", "c", connection=connection)
        assert engine.get("c").version == 1


def test_a_closed_connection_is_an_error_of_perdure(postgres_url):
    with perdure.Engine(postgres_url) as engine, psycopg.connect(postgres_url) as connection:
        connection.close()
        with pytest.raises(perdure.StoreError, match="closed"):
            engine.cancel("c", connection=connection)
