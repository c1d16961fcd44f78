"""An application's own connection, from whichever library, as one small interface that runs on the calling thread."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from perdure.engine.store.errors import CallerConflictError, DatabaseError
from perdure.errors import UsageError
from perdure.processes import fulfil

Result = TypeVar("Result")


@dataclass(slots=True)
class Answer:
    """What a statement gave, with as much of a cursor's interface as the stores use."""

    rowcount: int
    description: Any
    rows: list[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    def fetchall(self) -> list[Any]:
        return self.rows

    def close(self) -> None:
        self.rows = []


def _library(value: Any) -> set[str]:
    """Told by name, so that none of the libraries has to be imported."""
    return {each.__module__.partition(".")[0] for each in type(value).__mro__}


def _tuples(cursor: Any) -> Any:
    return tuple


class Lent:
    """`raw` is the driver's connection."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        # The store that has found this to be a connection to its database. A `Lent` lasts for one call.
        self.checked_by: object = None
        libraries = _library(raw)
        if not libraries & {"sqlite3", "aiosqlite", "psycopg"} or not hasattr(raw, "cursor"):
            raise UsageError(
                "connection= takes a connection of sqlite3, aiosqlite or psycopg 3, or one of SQLAlchemy or Django "
                f"that uses them, not {type(raw).__module__}.{type(raw).__name__}"
            )
        self.dialect: Literal["sqlite", "postgres"] = "postgres" if "psycopg" in libraries else "sqlite"
        if self.dialect == "postgres" and raw.closed:
            raise DatabaseError("PostgreSQL: the connection is closed")
        if self.dialect == "postgres" and raw.pgconn.pipeline_status:
            raise UsageError("connection= cannot be used inside a pipeline, since each answer is needed at once")

    def transaction(self) -> AbstractContextManager[None]:
        """What goes around a commit, if the connection's library has to know of each transaction."""
        return contextlib.nullcontext()

    def cursor(self) -> Any:
        """One of the connection's own kind, which may suit a pooler, unless that kind does not take `%s`."""
        if self.dialect == "postgres":
            import psycopg

            for raw, plain in ((psycopg.RawCursor, psycopg.Cursor), (psycopg.AsyncRawCursor, psycopg.AsyncCursor)):
                if raw in getattr(self.raw.cursor_factory, "__mro__", ()):
                    return plain(self.raw)
        return self.raw.cursor()

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Answer:
        with contextlib.closing(self.cursor()) as cursor:
            cursor.row_factory = _tuples if self.dialect == "postgres" else None
            cursor.execute(sql, parameters)
            return Answer(cursor.rowcount, cursor.description, [] if cursor.description is None else cursor.fetchall())

    def file(self) -> str:
        """The absolute path of a SQLite connection's database, which is empty for one in memory."""
        return os.fsdecode(self.execute("PRAGMA database_list").rows[0][2])

    def describe(self) -> str:
        """The database, for a message."""
        if self.dialect == "sqlite":
            return sqlite_name(self.file())
        return postgres_name(self.raw.info.dbname, self.raw.info.host, self.raw.info.port)

    @property
    def commits_by_itself(self) -> bool:
        """Whether a SQLite statement outside a transaction is committed at once."""
        return self.raw.isolation_level is None or getattr(self.raw, "autocommit", None) is True


class _DjangoLent(Lent):
    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper.connection)
        self.wrapper, self.name = wrapper, f"the database {wrapper.alias!r}"

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """A guard's `atomic` would fail inside a transaction that Django has not begun, or would commit it."""
        from django import db

        wrapper = self.wrapper
        if not wrapper.autocommit or wrapper not in db.connections.all(initialized_only=True):
            yield
            return
        try:
            with db.transaction.atomic(wrapper.alias):
                if self.dialect == "postgres" and self.raw.isolation_level is not None:
                    # At a higher level, a wait for the instance's lock would end in a conflict.
                    wrapper.cursor().execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                yield
                # Django would roll back without a word.
                if wrapper.needs_rollback:
                    raise DatabaseError("a statement of a guard or assignment has failed the transaction")
        except db.Error as error:
            is_busy = getattr(error.__cause__, "sqlite_errorname", "").startswith("SQLITE_BUSY")
            raise (CallerConflictError if is_busy else DatabaseError)(f"{self.name}: {error}") from error


def sqlite_name(path: str) -> str:
    return f"the SQLite file {path}" if path else "a SQLite database in memory"


def postgres_name(database: object, host: object, port: object) -> str:
    """The parts that are not given are libpq's defaults."""
    name = f"the PostgreSQL database {database!r}" if database else "the default PostgreSQL database"
    return f"{name} at {host or 'the default host'}{f':{port}' if port else ''}"


def other_database(ours: str, given: Lent, note: str = "") -> UsageError:
    return UsageError(f"this engine is on {ours}, but the connection is to {given.describe()}{note}")


def lent(connection: Any) -> Lent:
    if isinstance(connection, Lent):
        return connection
    libraries = _library(connection)
    if "sqlalchemy" in libraries and "asyncio" not in type(connection).__module__:
        if hasattr(connection, "get_bind"):
            connection = connection.connection()
        if hasattr(connection, "exec_driver_sql"):
            connection.exec_driver_sql("SELECT 1").close()  # or SQLAlchemy would think it has nothing to commit
            connection = connection.connection.driver_connection
    elif "django" in libraries and hasattr(connection, "ensure_connection"):
        connection.ensure_connection()
        connection.validate_no_broken_transaction()
        return _DjangoLent(connection)
    if hasattr(connection, "__aenter__"):
        raise UsageError("this connection is async, so it needs perdure.AsyncEngine")
    return Lent(connection)


class _Bridge(Lent):
    """Hands each statement from a thread to the loop that the connection belongs to."""

    def __init__(self, raw: Any, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(raw)
        self.loop = loop
        self.is_abandoned = False

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Answer:
        return asyncio.run_coroutine_threadsafe(self._execute(sql, parameters), self.loop).result()

    async def _execute(self, sql: str, parameters: Sequence[Any]) -> Answer:
        if self.is_abandoned and not sql.startswith(("ROLLBACK", "RELEASE")):
            raise DatabaseError("the call was cancelled")
        async with self.cursor() as cursor:
            cursor.row_factory = _tuples if self.dialect == "postgres" else None
            await cursor.execute(sql, parameters)
            count, columns = cursor.rowcount, cursor.description
            return Answer(count, columns, [] if columns is None else list(await cursor.fetchall()))


async def with_async(connection: Any, call: Callable[[Lent], Result]) -> Result:
    """Run plain code on an async connection. A pool of threads could deadlock on row locks, so it gets its own."""
    if "sqlalchemy" in _library(connection) and "asyncio" in type(connection).__module__:
        if hasattr(connection, "get_bind"):
            connection = await connection.connection()
        if hasattr(connection, "exec_driver_sql"):
            await connection.exec_driver_sql("SELECT 1")
            connection = (await connection.get_raw_connection()).driver_connection
    if not hasattr(connection, "__aenter__"):
        raise UsageError("AsyncEngine takes an async connection; with a plain one, use perdure.Engine")
    bridge, outcome = _Bridge(connection, asyncio.get_running_loop()), Future[Result]()
    run = partial(copy_context().run, fulfil, outcome, call, bridge)
    threading.Thread(target=run, name="perdure-connection", daemon=True).start()
    ended = asyncio.wrap_future(outcome)
    try:
        return await asyncio.shield(ended)
    except asyncio.CancelledError:
        # Nothing may be written after the caller has gone on to roll back.
        bridge.is_abandoned = True
        if bridge.dialect == "postgres":
            await connection.cancel_safe()
        await asyncio.gather(ended, return_exceptions=True)
        raise
