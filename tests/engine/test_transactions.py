"""`connection=`: the application's rows and the engine's commit or roll back together."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager

import aiosqlite
import django
import psycopg
import pytest
import sqlalchemy
from django.conf import settings
from django.db import connections, transaction
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import perdure
from tests.engine.charts import counter


class Undo(Exception):
    pass


def is_sqlite(url):
    return url.startswith("sqlite")


def driver(url, **options):
    return sqlite3.connect(url.removeprefix("sqlite:///"), **options) if is_sqlite(url) else psycopg.connect(url)


@contextmanager
def with_driver(url):
    with closing(driver(url)) as connection, connection:
        connection.row_factory = (lambda *row: "mine") if is_sqlite(url) else psycopg.rows.dict_row
        yield connection, connection.execute


@contextmanager
def with_sqlalchemy(url, orm=False):
    database = sqlalchemy.create_engine(url.replace("postgresql", "postgresql+psycopg"), poolclass=sqlalchemy.NullPool)
    with Session(database) if orm else database.connect() as connection:
        yield connection, lambda sql: connection.execute(sqlalchemy.text(sql))
        connection.commit()


@contextmanager
def with_django(url):
    if not settings.configured:
        settings.configure()
        django.setup()
    it = sqlalchemy.make_url(url)
    backend = {"ENGINE": f"django.db.backends.{'sqlite3' if is_sqlite(url) else 'postgresql'}", "NAME": it.database}
    given = {"default": {**backend, "USER": it.username, "HOST": it.host, "PORT": it.port}}
    connections["default"] = django.db.ConnectionHandler(given)["default"]
    with closing(connections["default"]), transaction.atomic():
        yield django.db.connection, django.db.connection.cursor().execute


LIBRARIES = {
    "driver": with_driver,
    "sqlalchemy": with_sqlalchemy,
    "session": lambda url: with_sqlalchemy(url, orm=True),
    "django": with_django,
}


@pytest.fixture
def rows(url):
    """The application's table, and a function that counts its rows."""
    with closing(driver(url)) as connection, connection:
        connection.execute("CREATE TABLE orders (id TEXT)")

    def count():
        with closing(driver(url)) as connection:
            return connection.execute("SELECT count(*) FROM orders").fetchone()[0]

    return count


@pytest.mark.parametrize("own_row", ["first", "last", "never"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_both_commit_or_neither_does(url, engines, rows, library, own_row):
    ran = []
    engine = engines(counter(["note"], note=lambda context: ran.append(context["n"])))

    def order(undo):
        with LIBRARIES[library](url) as (connection, execute):
            if own_row == "first":
                execute("INSERT INTO orders VALUES ('c')")
            assert engine.start("counter", "c", connection=connection).created
            assert engine.send("c", "ADD", "e", connection=connection).outcome == "applied"
            assert engine.enqueue("c", "ADD", "e", connection=connection).outcome == "duplicate"
            with pytest.raises(perdure.InstanceNotFoundError):
                engine.send("missing", "ADD", connection=connection)
            engine.enqueue("c", "ADD", connection=connection)
            assert engine.get("c", connection=connection).version == 2
            if own_row == "last":
                execute("INSERT INTO orders VALUES ('c')")
            if undo:
                raise Undo

    with pytest.raises(Undo):
        order(undo=True)
    engine.work(until_idle=True)
    assert (rows(), engine.list(), ran) == (0, [], [])
    order(undo=False)
    engine.work(until_idle=True)
    assert (rows(), engines().get("c").context["n"], ran) == (int(own_row != "never"), 2, [1, 2])


@asynccontextmanager
async def with_async(url, library):
    if library == "driver":
        opened = (
            aiosqlite.connect(url.removeprefix("sqlite:///"))
            if is_sqlite(url)
            else psycopg.AsyncConnection.connect(url)
        )
        connection = await opened
        execute = connection.execute
    else:
        address = url.replace("postgresql", "postgresql+psycopg").replace("sqlite:", "sqlite+aiosqlite:")
        database = create_async_engine(address, poolclass=sqlalchemy.NullPool)
        connection = AsyncSession(database) if library == "session" else await database.connect()

        def execute(sql):
            return connection.execute(sqlalchemy.text(sql))

    try:
        yield connection, execute
    finally:
        await connection.close()


@pytest.mark.parametrize("library", ["driver", "sqlalchemy", "session"])
def test_async_connections_join_too(url, rows, library):
    async def main():
        async with perdure.AsyncEngine(url, [counter()]) as engine:
            for count, end in enumerate(["rollback", "commit"]):
                async with with_async(url, library) as (connection, execute):
                    await engine.start("counter", "c", connection=connection)
                    await execute("INSERT INTO orders VALUES ('c')")
                    await engine.send("c", "ADD", connection=connection)
                    await engine.send_many([("c", "ADD")], connection=connection)
                    assert (await engine.get("c", connection=connection)).version == 3
                    await getattr(connection, end)()
                assert (rows(), [each.version for each in await engine.list()]) == (count, [3] * count)

    asyncio.run(main())


def test_a_connection_that_commits_by_itself_is_left_with_no_transaction(url, engines):
    engine = engines(counter())
    with closing(driver(url, isolation_level=None)) as connection:
        if not is_sqlite(url):
            connection.autocommit = True
        engine.send("c", "ADD", start="counter", connection=connection)
        assert engine.send("c", "ADD").version == 3


def test_a_serialisation_conflict_is_raised(url, engines):
    engine = engines(counter())
    engine.start("counter", "c")
    with closing(driver(url)) as connection:
        connection.execute("BEGIN" if is_sqlite(url) else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        assert engine.get("c", connection=connection).version == 1
        engine.send("c", "ADD")
        with pytest.raises(perdure.ConflictError, match="run your transaction again") as conflict:
            engine.send("c", "ADD", connection=connection)
    assert is_sqlite(url) or isinstance(conflict.value, psycopg.errors.SerializationFailure)
    assert engine.get("c").version == 2


def test_concurrent_transactions_take_turns(url, engines):
    engine = engines(counter())

    def add(number):
        with with_driver(url) as (connection, _):
            return engine.send("c", "ADD", start="counter", connection=connection).version

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(add, range(40))) == list(range(2, 42))


def test_the_wrong_kind_of_connection_is_refused(url, engines, tmp_path):
    engine = engines(counter())
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        for connection, reason in ((other, "but the connection is"), ("text", "takes a connection")):
            with pytest.raises(perdure.UsageError, match=reason):
                engine.start("counter", connection=connection)
        with pytest.raises(perdure.UsageError, match="async connection"):
            asyncio.run(perdure.AsyncEngine(url).get("c", connection=other))


def test_the_view_gives_the_state_to_plain_sql(url, engines, clock):
    engines(counter(), clock=clock).send("c", "ADD", start="counter")
    with closing(driver(url)) as connection:
        view, count = (
            ("perdure_state", "json_extract(data, '$.n')") if is_sqlite(url) else ("perdure.state", "data->'n'")
        )
        *found, updated_at = connection.execute(
            f"SELECT id, state, {count}, version, updated_at FROM {view}"
        ).fetchone()
    assert found == ["c", "open", 1, 2]
    assert perdure.testing.VirtualClock(updated_at).now() == clock.now()


def test_a_connection_that_commits_by_itself_keeps_the_instance_locked_until_it_has_written(postgres_url):
    def is_locked():
        return not other.execute("SELECT FROM perdure.instances FOR UPDATE SKIP LOCKED").fetchall()

    states = {"a": {"on": {"GO": {"guard": "is_locked", "target": "b"}}}, "b": {}}
    machine = perdure.load({"id": "m", "initial": "a", "states": states}, guards={"is_locked": is_locked})
    with (
        perdure.Engine(postgres_url, [machine]) as engine,
        psycopg.connect(postgres_url, autocommit=True) as connection,
        psycopg.connect(postgres_url, autocommit=True) as other,
    ):
        engine.start("m", "i")
        for outcome in ("applied", "ignored"):
            assert engine.send("i", "GO", connection=connection).outcome == outcome
            assert not is_locked()


def test_a_connection_may_have_raw_cursors(postgres_url):
    async def send():
        async with (
            perdure.AsyncEngine(postgres_url, [counter()]) as engine,
            await psycopg.AsyncConnection.connect(postgres_url, cursor_factory=psycopg.AsyncRawCursor) as connection,
        ):
            await engine.send("c", "ADD", connection=connection)

    with perdure.Engine(postgres_url, [counter()]) as engine:
        with psycopg.connect(postgres_url, cursor_factory=psycopg.RawCursor) as connection:
            engine.send("c", "ADD", start="counter", connection=connection)
        asyncio.run(send())
        assert engine.get("c").version == 3
