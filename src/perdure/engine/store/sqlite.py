"""One SQLite file, which several processes on one machine may share."""

import os
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

from perdure.engine.store import sqlite_sql
from perdure.engine.store.base import Session, Store
from perdure.engine.store.errors import CallerConflictError, DatabaseError, UnavailableError, UnknownOutcomeError
from perdure.engine.store.lent import Lent, lent, other_database, sqlite_name
from perdure.engine.store.rows import FIRST_MUTABLE, FIRST_PLAN, PAGE_BYTES, Change, Loaded, Precondition, Row, size_of
from perdure.engine.store.schema import TABLES
from perdure.engine.store.sqlite_pool import SqlitePool, fault_of, open_file
from perdure.engine.store.upgrade import upgrade
from perdure.engine.store.urls import MEMORY, SqliteUrl
from perdure.errors import StoreError

_IDS_A_QUERY = 50
# In seconds.
_WAIT_FOR_READERS = 10.0
_ENTRIES_A_STATEMENT = 25
_MAX_IDLE_LOG = 32 << 20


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
    store: "SqliteStore"
    extra_migrations = sqlite_sql.EXTRA_MIGRATIONS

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
        return fault_of(self.store.path, error)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self.run(sqlite_sql.spelled(sql), parameters)

    def in_transaction(self) -> bool:
        return self.connection is not None and bool(self.connection.in_transaction)

    def page(
        self, sql: str, parameters: Sequence[Any], texts: Sequence[str], size: int = PAGE_BYTES, lock: bool = False
    ) -> list[Any]:
        return self.run(sqlite_sql.spelled(sql), parameters, partial(_take_page, texts=texts, size=size))

    def load(self, ids: Collection[str], most: int = PAGE_BYTES) -> Loaded:
        wanted, rows, size, now = list(ids), list[Row](), 0, 0

        def read(cursor: Any) -> list[Any]:
            nonlocal size, now
            for each in cursor:
                rows.append(row := tuple.__new__(Row, each[1:]))
                now, size = each[0], size + size_of(row)
                if size >= most:
                    break
            return rows

        for start in range(0, len(wanted), _IDS_A_QUERY):
            some = wanted[start : start + _IDS_A_QUERY]
            self.run(sqlite_sql.load(len(some)), some, read)
            if size >= most:
                found = {row.id for row in rows}
                return Loaded(now, self.instances(rows), [id for id in wanted if id not in found])
        return Loaded(
            now or self.run(sqlite_sql.NOW)[0][0], self.instances(rows) if self.store.cipher.keys else rows, []
        )

    def unlocked(self, ids: Collection[str], size: int) -> list[Row]:
        """No row has a lock of its own, and `load` is the quickest way to read them."""
        return self.load(ids, size).rows

    def estimate_now(self) -> int | None:
        """It asks SQLite, since an application's tests may have set Python's clock."""
        return int(self.run(sqlite_sql.NOW)[0][0])

    def unmet(self, preconditions: Collection[Precondition]) -> set[Precondition]:
        return {each for each in preconditions if not self.run(sqlite_sql.HOLDS[each.kind], (each.key, each.mark))}

    def seen(self, keys: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        return {key for key in keys if self.run("SELECT 1 FROM perdure_seen WHERE instance = ? AND event_id = ?", key)}

    def heads(self, counts: Mapping[str, int], now: int) -> list[tuple[str, str, int]]:
        return [row for flow, count in counts.items() for row in self.run(sqlite_sql.HEADS, (flow, now, count))]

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
            lost = self.apply(self.encrypted_changes(changes))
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

    def remove_traces(self) -> bool:
        """Free pages, and the unused parts of the others, keep old bytes, so only a new copy of the file has none."""
        if self.may_block_writers:
            return False
        self.run("VACUUM")
        deadline = time.monotonic() + _WAIT_FOR_READERS
        while self.run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            if time.monotonic() > deadline:
                raise StoreError(f"an open transaction keeps deleted data in {self.store.path}-wal; try this again")
            time.sleep(0.01)
        return True

    def has_lost_race(self, change: Change) -> bool:
        assert change.race
        is_taken = any(self.run(sqlite_sql.IS_TAKEN, (key,)) for key in change.race.keys)
        return is_taken or not all(self.run(sqlite_sql.IS_HELD, (id,)) for id in change.race.held)

    def apply(self, changes: Sequence[Change]) -> set[str]:
        execute, lost, entries = self.connection.execute, set(), list[Any]()
        for change in changes:
            row = change.row
            if change.race and self.has_lost_race(change):
                written = 0
            elif change.is_new:
                is_obsolete = change.precondition is not None and self.unmet([change.precondition])
                written = 0 if is_obsolete else execute(sqlite_sql.INSERT, row).rowcount
            else:
                wake, lane, ready, until, incident, agenda = row[FIRST_PLAN + 1 :]
                first = FIRST_PLAN if change.is_light else FIRST_MUTABLE
                nulls = (wake is None, lane is None, ready is None, until is None, incident is None, agenda is None)
                sql, pick = sqlite_sql.update(first, *nulls)
                written = execute(sql, (*pick(row), change.base)).rowcount
            if not written:
                lost.add(row.id)
                continue
            for id in change.race.held if change.race else ():
                execute(sqlite_sql.UNHOLD, (id,))
            for table, key in change.removed:
                execute(sqlite_sql.REMOVE[table], key)
            for table, values in change.added:
                if table == "journal":
                    entries += values
                else:
                    execute(sqlite_sql.ADD[table], values)
        size = len(TABLES["journal"][0])
        for start in range(0, len(entries), size * _ENTRIES_A_STATEMENT):
            some = entries[start : start + size * _ENTRIES_A_STATEMENT]
            execute(sqlite_sql.journal(len(some) // size), some)
        return lost


class JoinedSqliteSession(SqliteSession):
    """A savepoint in the caller's transaction. If there is none yet it begins one, as a write of theirs would."""

    def __init__(self, store: "SqliteStore", lent: Lent, name: str | None = None) -> None:
        """`name` is what errors call the database, if that is not the store's file."""
        super().__init__(store, lent)
        self.name = name or store.path
        self.lent = lent
        self.outside = store.session
        self.is_open = self.has_begun = False

    def __exit__(self, *details: Any) -> None:
        if self.is_open and self.lent.raw.in_transaction:
            self.is_open = False
            for statement in ["ROLLBACK"] if self.has_begun else ["ROLLBACK TO perdure", "RELEASE perdure"]:
                self.run(statement)

    def fault(self, error: sqlite3.Error) -> StoreError:
        fault = fault_of(self.name, error)
        is_busy = isinstance(fault, UnavailableError)
        return CallerConflictError(f"{fault}; run your transaction again") if is_busy else fault

    @property
    def may_block_writers(self) -> bool:
        return bool(self.lent.raw.in_transaction)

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
            self.expect_writes()

    def expect_writes(self) -> None:
        if self.lent.raw.in_transaction:
            # Asked for before anything is read, SQLite waits for the lock instead of refusing it.
            self.run("DELETE FROM perdure_migrations WHERE FALSE")

    def commit(self) -> None:
        if self.is_open:
            self.run("COMMIT" if self.has_begun and self.lent.commits_by_itself else "RELEASE perdure")
            self.is_open = False


class SqliteStore(Store):
    poll_interval = 0.1

    def __init__(self, url: SqliteUrl, migrate: bool) -> None:
        self.path: str = url.path
        self.name = "a temporary SQLite database of its own" if url.path == MEMORY else sqlite_name(url.path)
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
        session = JoinedSqliteSession(self, given)
        if given.checked_by is self:
            return session
        try:
            file = given.file() if given.dialect == "sqlite" else ""
        except sqlite3.Error as error:
            raise session.fault(error) from error
        if file != self.path and not (file and os.path.realpath(file) == os.path.realpath(self.path)):
            raise other_database(self.name, given)
        if not self.is_checked:
            try:
                self.pool.give_back(self.pool.take(self.path, self.connect))
            except UnavailableError:
                # The caller may hold the lock that a connection of our own needs, so the tables are made in theirs.
                with session:
                    upgrade(session, self.migrate)
        given.checked_by = self
        return session

    def connect(self) -> sqlite3.Connection:
        connection = open_file(self.path, self.must_exist)
        session = SqliteSession(self, connection)
        try:
            if session.run("PRAGMA journal_mode = WAL") != [("wal",)]:
                raise StoreError(f"{self.path} cannot use write-ahead logging; put it on a local disk")
            session.run("PRAGMA synchronous = FULL")
            session.run("PRAGMA fullfsync = ON")
            session.run("PRAGMA cache_size = -8000")
            # The log grows while a long read holds up its checkpoints, and would otherwise keep that size for good.
            session.run(f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG}")
            if not self.is_checked:
                upgrade(session, self.migrate)
                self.is_checked = True
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        self.pool.close()


def _remove_scratch_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child that exits must leave its parent's database alone
        shutil.rmtree(folder, ignore_errors=True)
