"""One SQLite file, which several processes on one machine may share."""

import os
import shutil
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from operator import itemgetter, methodcaller
from typing import Any

from perdure.engine.store.base import Session, Store
from perdure.engine.store.errors import (
    CallerConflictError,
    DatabaseError,
    UnavailableError,
    UnknownOutcomeError,
    UnusableError,
)
from perdure.engine.store.lent import Lent, lent
from perdure.engine.store.rows import (
    COLUMNS,
    FIRST_MUTABLE,
    FIRST_PLAN,
    PAGE_BYTES,
    Change,
    Loaded,
    Precondition,
    Row,
    size_of,
)
from perdure.engine.store.schema import CONTEXT, ON_CONFLICT, TABLES
from perdure.engine.store.sqlite_pool import SqlitePool
from perdure.engine.store.upgrade import upgrade
from perdure.engine.store.urls import MEMORY, SqliteUrl
from perdure.errors import StoreError, UsageError

_WORDS = {
    "p": "perdure_",
    "key": "TEXT",
    "among": "IN (SELECT * FROM (",
    "clustered": "WITHOUT ROWID",
    "unless_locked": "",
    "now": "CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS INTEGER)",
}
_EXTRA_MIGRATIONS = [
    [
        """CREATE VIEW {p}state AS SELECT id, state, context AS data, version,
            strftime('%Y-%m-%dT%H:%M:%fZ', updated_at / 1000.0, 'unixepoch') AS updated_at, chart, status
            FROM {p}instances"""
    ],
    [
        "DROP VIEW IF EXISTS {p}state",
        f"""CREATE VIEW {{p}}state AS SELECT id, state, {CONTEXT} AS data, version,
            strftime('%Y-%m-%dT%H:%M:%fZ', updated_at / 1000.0, 'unixepoch') AS updated_at, chart, status
            FROM {{p}}instances it""",
    ],
]
_BUSY_SECONDS = 0.5
# RETURNING came with this version.
_LEAST_VERSION = (3, 35)
_IDS_A_QUERY = 50
_ENTRIES_A_STATEMENT = 25

_NOW = f"SELECT {_WORDS['now']}"
_INSERT = f"INSERT INTO perdure_instances VALUES ({', '.join('?' * len(Row._fields))}) ON CONFLICT DO NOTHING"
_HOLDS = {
    "lease": "SELECT 1 FROM perdure_instances WHERE id = ? AND instr(agenda, ?)",
    "schedule": "SELECT 1 FROM perdure_schedules WHERE name = ? AND CAST(due AS TEXT) = ?",
}
_ADD = {
    table: f"INSERT INTO perdure_{table} VALUES ({', '.join('?' * len(columns))}) {ON_CONFLICT.get(table, '')}"
    for table, (columns, _) in TABLES.items()
}
_REMOVE = {
    table: f"DELETE FROM perdure_{table} WHERE {' AND '.join(f'{name} = ?' for name in columns[:key])}"
    for table, (columns, key) in TABLES.items()
}


@cache
def _spelled(sql: str) -> str:
    return sql.format_map(_WORDS)


@cache
def _update(first: int, *is_null: bool) -> tuple[str, Callable[[Row], tuple[Any, ...]]]:
    """A statement and what picks its parameters. Binding `None` is slow, so the statement has the NULLs."""
    nulls = {name for name, null in zip(Row._fields[FIRST_PLAN + 1 :], is_null, strict=True) if null}
    names = [name for name in Row._fields[first:] if name not in nulls]
    assignments = [f"{name} = ?" for name in names] + [f"{name} = NULL" for name in nulls]
    pick = itemgetter(*map(Row._fields.index, (*names, "id", "revision")))
    return f"UPDATE perdure_instances SET {', '.join(assignments)} WHERE id = ? AND revision = ? - 1", pick


@cache
def _journal(count: int) -> str:
    head, _, values = _ADD["journal"].partition(" VALUES ")
    return f"{head} VALUES {', '.join([values] * count)}"


@cache
def _load(count: int) -> str:
    return f"SELECT {COLUMNS} FROM perdure_instances WHERE id IN ({','.join('?' * count)})"


def _take_page(cursor: Any, texts: Sequence[str], size: int) -> list[Any]:
    """SQLite reads a row only when it is asked for."""
    columns, rows = [each[0] for each in cursor.description], []
    places = [columns.index(name) for name in texts]
    for row in cursor:
        rows.append(row)
        for place in places:
            size -= len(row[place] or "")
        if size <= 0:
            break
    return rows


_fetch_all = methodcaller("fetchall")


class SqliteSession(Session):
    def __init__(self, store: "SqliteStore", connection: Any = None) -> None:
        """It keeps to a `connection` that it is given, and otherwise borrows from the store's pool."""
        self.store = store
        self.connection = connection
        self.borrows = connection is None

    def __exit__(self, *details: Any) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            try:
                connection.rollback()
            finally:
                self.store.pool.give_back(connection)

    def run(self, sql: str, parameters: Sequence[Any] = (), read: Callable[[Any], list[Any]] = _fetch_all) -> list[Any]:
        connection = self.connection = self.connection or self.store.pool.take(self.store.path, self.store.connect)
        cursor = None
        try:
            cursor = connection.execute(sql, parameters)
            return read(cursor)
        except sqlite3.Error as error:
            raise self.fault(error) from error
        finally:
            # An interrupt's traceback keeps the cursor, and an unfinished one would hold its connection in the past.
            if cursor is not None:
                cursor.close()
            if self.borrows and not connection.in_transaction:
                self.connection = None
                self.store.pool.give_back(connection)

    def fault(self, error: sqlite3.Error) -> StoreError:
        return self.store.fault(error)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self.run(_spelled(sql), parameters)

    def in_transaction(self) -> bool:
        return self.connection is not None and bool(self.connection.in_transaction)

    def page(
        self, sql: str, parameters: Sequence[Any], texts: Sequence[str], size: int = PAGE_BYTES, lock: bool = False
    ) -> list[Any]:
        return self.run(_spelled(sql), parameters, partial(_take_page, texts=texts, size=size))

    def load(self, ids: Collection[str]) -> Loaded:
        wanted, rows, size = list(ids), list[Row](), 0

        def read(cursor: Any) -> list[Any]:
            nonlocal size
            for each in cursor:
                rows.append(row := tuple.__new__(Row, each))
                size += size_of(row)
                if size >= PAGE_BYTES:
                    cursor.close()
                    break
            return rows

        for start in range(0, len(wanted), _IDS_A_QUERY):
            some = wanted[start : start + _IDS_A_QUERY]
            self.run(_load(len(some)), some, read)
            if size >= PAGE_BYTES:
                found = {row.id for row in rows}
                return Loaded(self.run(_NOW)[0][0], rows, [id for id in wanted if id not in found])
        return Loaded(self.run(_NOW)[0][0], rows, [])

    def unmet(self, preconditions: Collection[Precondition]) -> set[Precondition]:
        return {each for each in preconditions if not self.run(_HOLDS[each.kind], (each.key, each.mark))}

    def seen(self, keys: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        return {key for key in keys if self.run("SELECT 1 FROM perdure_seen WHERE instance = ? AND event_id = ?", key)}

    def lock(self, ids: Collection[str]) -> None:
        if not self.in_transaction():
            self.run("BEGIN IMMEDIATE")

    def lock_name(self, name: str) -> None:
        self.lock(())

    def try_lock_name(self, name: str) -> bool:
        self.lock(())
        return True

    def write(self, changes: Sequence[Change]) -> set[str]:
        self.lock(())
        try:
            lost = self.apply(changes)
        except sqlite3.Error as error:
            raise self.fault(error) from error
        self.commit()
        return lost

    def commit(self) -> None:
        try:
            if self.in_transaction():
                self.run("COMMIT")
        except UnavailableError:
            raise
        except DatabaseError as error:
            raise UnknownOutcomeError(f"the outcome of the commit is unknown: {error}") from error

    def apply(self, changes: Sequence[Change]) -> set[str]:
        execute, lost, entries = self.connection.execute, set(), list[Any]()
        for change in changes:
            row = change.row
            if change.is_new:
                is_obsolete = change.precondition is not None and self.unmet([change.precondition])
                written = 0 if is_obsolete else execute(_INSERT, row).rowcount
            else:
                wake, lane, ready, until, incident, agenda = row[FIRST_PLAN + 1 :]
                first = FIRST_PLAN if change.is_light else FIRST_MUTABLE
                nulls = (wake is None, lane is None, ready is None, until is None, incident is None, agenda is None)
                sql, pick = _update(first, *nulls)
                written = execute(sql, pick(row)).rowcount
            if not written:
                lost.add(row.id)
                continue
            for table, key in change.removed:
                execute(_REMOVE[table], key)
            for table, values in change.added:
                if table == "journal":
                    entries += values
                else:
                    execute(_ADD[table], values)
        size = len(TABLES["journal"][0])
        for start in range(0, len(entries), size * _ENTRIES_A_STATEMENT):
            some = entries[start : start + size * _ENTRIES_A_STATEMENT]
            execute(_journal(len(some) // size), some)
        return lost

    def schema_version(self) -> int:
        if not self.run("SELECT 1 FROM sqlite_master WHERE name = 'perdure_migrations'"):
            return 0
        return int(self.run("SELECT coalesce(max(version), 0) FROM perdure_migrations")[0][0])


class JoinedSqliteSession(SqliteSession):
    """A savepoint in the caller's transaction. If there is none yet it begins one, as a write of theirs would."""

    def __init__(self, store: "SqliteStore", lent: Lent) -> None:
        super().__init__(store, lent)
        self.lent = lent
        self.is_open = self.has_begun = False

    def __exit__(self, *details: Any) -> None:
        if self.is_open and self.lent.raw.in_transaction:
            self.is_open = False
            for statement in ["ROLLBACK"] if self.has_begun else ["ROLLBACK TO perdure", "RELEASE perdure"]:
                self.run(statement)

    def fault(self, error: sqlite3.Error) -> StoreError:
        fault = self.store.fault(error)
        is_busy = isinstance(fault, UnavailableError)
        return CallerConflictError(f"{fault}; run your transaction again") if is_busy else fault

    def in_transaction(self) -> bool:
        return True

    def lock(self, ids: Collection[str]) -> None:
        if not self.is_open:
            self.has_begun = not self.lent.raw.in_transaction
            if self.has_begun:
                self.run("BEGIN IMMEDIATE")
            self.run("SAVEPOINT perdure")
            self.is_open = True
        if ids and not self.has_begun:
            # Asked for before anything is read, SQLite waits for the lock instead of refusing it.
            self.run("DELETE FROM perdure_migrations WHERE FALSE")

    def commit(self) -> None:
        if self.is_open:
            self.run("COMMIT" if self.has_begun and self.lent.commits_by_itself else "RELEASE perdure")
            self.is_open = False


class SqliteStore(Store):
    poll_interval = 0.1

    def __init__(self, url: SqliteUrl, migrate: bool) -> None:
        self.path = url.path
        self.must_exist = url.must_exist
        self.migrate = migrate
        self.pool = SqlitePool()
        self.scratch_lock = threading.Lock()
        self.is_checked = False

    def session(self, connection: Any = None, timeout: float | None = None) -> Session:
        """A statement waits for the file's lock only briefly, so `timeout` is left to the caller's retries."""
        if self.path == MEMORY:
            self.make_scratch_file()
        return SqliteSession(self) if connection is None else self.join(lent(connection))

    def make_scratch_file(self) -> None:
        """Connections cannot share a database in memory safely, so it is a file that goes with the engine."""
        with self.scratch_lock:
            if self.path == MEMORY:
                folder = tempfile.mkdtemp(prefix="perdure-")
                weakref.finalize(self, _remove_scratch_folder, folder, os.getpid())
                self.path = os.path.join(folder, "scratch.db")

    def join(self, given: Lent) -> Session:
        if given.dialect != "sqlite":
            raise UsageError("this engine is on SQLite, but the connection is not")
        session = JoinedSqliteSession(self, given)
        file = session.run("PRAGMA database_list")[0][2]
        if os.path.realpath(file) != os.path.realpath(self.path):
            raise UsageError(f"this engine is on {self.path}, but the connection is to {file or 'memory'}")
        if not self.is_checked:
            try:
                self.pool.give_back(self.pool.take(self.path, self.connect))
            except UnavailableError:
                # The caller may hold the lock that a connection of our own needs, so the tables are made in theirs.
                with session:
                    upgrade(session, self.migrate, _EXTRA_MIGRATIONS)
        return session

    def connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _LEAST_VERSION:
            least = ".".join(map(str, _LEAST_VERSION))
            raise UnusableError(f"perdure needs SQLite {least} or newer, and this Python has {sqlite3.sqlite_version}")
        if self.must_exist and not os.path.exists(self.path):
            raise UnusableError(f"there is no database at {self.path}, and the URL's mode=rw forbids making one")
        try:
            connection = sqlite3.connect(
                self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, cached_statements=256
            )
        except sqlite3.Error as error:
            raise self.fault(error) from error
        session = SqliteSession(self, connection)
        try:
            if session.run("PRAGMA journal_mode = WAL") != [("wal",)]:
                raise StoreError(f"{self.path} cannot use write-ahead logging; put it on a local disk")
            session.run("PRAGMA synchronous = FULL")
            session.run("PRAGMA fullfsync = ON")
            session.run("PRAGMA cache_size = -8000")
            if not self.is_checked:
                upgrade(session, self.migrate, _EXTRA_MIGRATIONS)
                self.is_checked = True
        except BaseException:
            connection.close()
            raise
        return connection

    def fault(self, error: sqlite3.Error) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        passes = code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_FULL)
        is_unusable = code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY)
        kind = UnavailableError if passes else UnusableError if is_unusable else DatabaseError
        return kind(f"{self.path}: {error}")

    def close(self) -> None:
        self.pool.close()


def _remove_scratch_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child that exits must leave its parent's database alone
        shutil.rmtree(folder, ignore_errors=True)
