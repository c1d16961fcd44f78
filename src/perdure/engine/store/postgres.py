"""PostgreSQL, for many workers on many machines."""

import contextlib
import math
import re
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from perdure.chart.data import dumps
from perdure.engine.store import postgres_sql
from perdure.engine.store.base import Session, Store, Wake
from perdure.engine.store.errors import CallerConflictError, DatabaseError, UnavailableError, UnknownOutcomeError
from perdure.engine.store.lent import Lent, lent
from perdure.engine.store.postgres_clock import ServerClock
from perdure.engine.store.postgres_identity import DatabaseCheck
from perdure.engine.store.postgres_listener import Listener
from perdure.engine.store.postgres_pool import READ_ONLY, Connection, PostgresPool, fault_of
from perdure.engine.store.rows import FIRST_MUTABLE, FIRST_PLAN, PAGE_BYTES, Change, Loaded, Precondition, Row
from perdure.engine.store.upgrade import upgrade
from perdure.engine.store.urls import PostgresUrl
from perdure.errors import StoreError, UsageError
from perdure.logs import logger
from perdure.processes import PerProcess, start_thread

_NOTIFY_WITHIN = 60_000
# For a few short rows, a second kind of update in the statement costs more than it saves.
_FEW, _SHORT = 8, 1000
# In seconds. However little time a call has left, a healthy server gets this long to answer.
_SHORTEST_TIMEOUT = 1.0
# An import waits for its file while it holds its lock.
_NAME_LOCK_LIMIT = 60.0


class SerializationConflictError(CallerConflictError, psycopg.errors.SerializationFailure):
    """Caught as well by the retry loop that an application has around its transactions."""


class _Reads(Session):
    """What is the same on a connection of ours and on the caller's."""

    store: "PostgresStore"
    extra_migrations = postgres_sql.EXTRA_MIGRATIONS
    now = 0
    is_time_estimated = False

    def load(self, ids: Collection[str]) -> Loaded:
        asked_at = time.monotonic()
        if len(ids) == 1:
            found = self.query(postgres_sql.LOAD_ONE, tuple(ids))
        else:
            found = self.query(postgres_sql.LOAD, (dumps(list(ids)),))
        self.now = found[0][0]
        self.store.clock.note(self.now, asked_at)
        rows = [tuple.__new__(Row, each[1:]) for each in found if each[1] is not None]
        if left_out := [row.id for row in rows if row.frame is None]:
            rows = [row for row in rows if row.frame is not None]
        return Loaded(self.now, self.instances(rows) if self.store.cipher.keys else rows, left_out)

    def page(
        self, sql: str, parameters: Sequence[Any], texts: Sequence[str], size: int = PAGE_BYTES, lock: bool = False
    ) -> list[Any]:
        if lock:
            self.begin()
        return [row[:-1] for row in self.query(postgres_sql.page(sql, tuple(texts), lock), (*parameters, size))]

    def begin(self) -> None:
        """The caller's transaction is the caller's to begin."""

    def unmet(self, preconditions: Collection[Precondition]) -> set[Precondition]:
        return set(map(Precondition._make, self.query(postgres_sql.UNMET, (dumps(list(preconditions)),))))

    def seen(self, keys: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        return set(self.query(postgres_sql.SEEN, (dumps(list(keys)),)))

    def heads(self, counts: Mapping[str, int], now: int) -> list[tuple[str, str, int]]:
        self.begin()
        return self.query(postgres_sql.HEADS, (dumps(list(counts.items())), now))

    def try_lock_name(self, name: str) -> bool:
        self.begin()
        sql = "SELECT pg_try_advisory_xact_lock(hashtextextended(?, 0))"
        return bool(self.query(sql, (f"perdure {self.store.schema} {name}",))[0][0])

    def create_schema(self) -> None:
        # Even with IF NOT EXISTS, this needs a right that the owner of a schema may lack.
        if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = ?", (self.store.schema,)):
            self.query("CREATE SCHEMA {schema}")
        super().create_schema()

    def statement(self, changes: Sequence[Change], ticket: tuple[str, int] | None) -> tuple[str, list[Any]]:
        added: dict[str, list[Any]] = {}
        removed: dict[str, list[Any]] = {}
        rows: dict[str, list[Any]] = {}
        soonest = _NOTIFY_WITHIN
        for change in self.encrypted_changes(changes):
            row = change.row
            if change.is_new:
                rows.setdefault("new", []).append(row + (change.precondition or ()))
            elif change.is_light and (len(changes) > _FEW or self.store.cipher.keys or len(row.context) > _SHORT):
                rows.setdefault("light", []).append((change.base, row.id, *row[FIRST_PLAN:]))
            else:
                rows.setdefault("full", []).append((change.base, row.id, *row[FIRST_MUTABLE:]))
            if row.lane is not None:
                soonest = 0
            elif row.ready_at is not None:
                soonest = min(soonest, row.ready_at - self.now)
            if row.wake_at is not None and row.wake_at != row.leased_until:
                soonest = min(soonest, row.wake_at - self.now)
            for table, values in change.added:
                added.setdefault(table, []).append(values)
            for table, values in change.removed:
                removed.setdefault(table, []).append(values)
        # In a fixed order, so that there are few statements to prepare.
        rows, added, removed = (dict(sorted(each.items())) for each in (rows, added, removed))
        notifies = soonest < _NOTIFY_WITHIN
        parameters: list[Any] = [self.store.clock.now()] if self.is_time_estimated else []
        parameters += (*map(dumps, rows.values()), len(changes))
        parameters += map(dumps, (*added.values(), *removed.values()))
        held = [(change.row.id, id) for change in changes if change.race for id in change.race.held]
        parameters += [dumps(held)] if held else []
        parameters += ticket or ()
        if notifies:
            parameters += [self.store.schema, f"{max(soonest, 0)} {changes[0].row.id if len(changes) == 1 else ''}"]
        tables, is_own = (tuple(rows), tuple(added), tuple(removed)), ticket is not None
        shape = postgres_sql.Shape(self.is_time_estimated, *tables, bool(held), is_own, notifies)
        return postgres_sql.write(shape), parameters


class PostgresSession(_Reads):
    """Each statement is a transaction of its own, until something is locked."""

    def __init__(self, store: "PostgresStore", timeout: float) -> None:
        self.store = store
        self.pool = store.pools.get()
        self.generation = self.pool.generation
        self.timeout = max(timeout, _SHORTEST_TIMEOUT)
        self.connection: Connection | None = None
        self.is_begun = False
        # Whether the last statement may have reached the server, and its connection broke before the answer.
        self.lost_answer = False

    def __exit__(self, *details: Any) -> None:
        connection, self.connection, self.is_begun = self.connection, None, False
        if connection is not None:
            try:
                if not connection.is_broken:
                    connection.timeout = _SHORTEST_TIMEOUT
                    with contextlib.suppress(psycopg.Error):
                        connection.shared_cursor.execute("ROLLBACK")
            finally:
                self.pool.give_back(connection)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self.lost_answer = False
        if self.connection is None and self.is_after_close:
            raise UnavailableError("the engine was closed")
        connection = self.connection = self.connection or self.pool.take(self.timeout)
        connection.timeout = self.timeout
        try:
            # The server's limit on silence ends with a statement's first message. Sent apart, that one starts it again.
            prepare = True if self.is_begun and parameters and connection.is_direct else None
            cursor = connection.shared_cursor.execute(self.store.spelled(sql), parameters, prepare=prepare)
            return cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.Error as error:
            if error.sqlstate == READ_ONLY:
                self.pool.reset(connection.generation)  # another server, or a new session on this one, may take writes
            self.lost_answer = connection.is_broken
            raise (UnavailableError(str(fault_of(error))) if connection.is_broken else fault_of(error)) from error
        finally:
            if not self.is_begun:
                self.connection = None
                self.pool.give_back(connection)

    @property
    def is_after_close(self) -> bool:
        """Whether the engine was closed since this session began. Only a later call may connect again."""
        return self.generation < self.pool.closed_at

    def estimate_now(self) -> int | None:
        return self.store.clock.now() if self.store.clock.is_fresh else None

    def rely_on_estimate(self, now: int) -> None:
        self.is_time_estimated, self.now = True, now

    def in_transaction(self) -> bool:
        return self.is_begun

    def begin(self) -> None:
        if not self.is_begun:
            self.is_begun = True
            self.query(postgres_sql.begin(math.ceil(self.lock_limit)))

    def freeze(self) -> None:
        self.is_begun = True
        self.query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def commit(self) -> None:
        if self.is_begun:
            self.is_begun = False
            self.query("COMMIT")

    def lock(self, ids: Collection[str]) -> None:
        self.begin()
        if ids:
            self.query(postgres_sql.LOCK + " SKIP LOCKED", (dumps(list(ids)),))

    def lock_name(self, name: str) -> None:
        self.lock_limit = _NAME_LOCK_LIMIT
        self.begin()
        self.query(postgres_sql.LOCK_NAME, (f"perdure {self.store.schema} {name}",))

    def write(self, changes: Sequence[Change]) -> set[str]:
        tickets, began = self.store.tickets.get(), time.monotonic()
        ticket, is_committing = _next_ticket(tickets), not self.is_begun
        try:
            lost = set(self.query(*self.statement(changes, ticket))[0][0])
            is_committing = True
            self.commit()
            return lost
        except UnavailableError as error:
            if self.lost_answer and is_committing:
                return self.store.outcome(ticket, error, began + self.timeout, lambda: self.is_after_close)
            if not isinstance(error.__cause__, psycopg.errors.LockNotAvailable):
                raise
        except DatabaseError as error:
            if not _is_lost_race(error, changes):
                raise
        finally:
            tickets.append(ticket)
        if self.is_begun:
            self.__exit__()  # the transaction has failed, and the revisions make up for its locks on rows
            if any(table == "permits" for change in changes for table, _ in change.added):
                return {change.row.id for change in changes}
        return self.write_apart(changes)

    def write_apart(self, changes: Sequence[Change]) -> set[str]:
        """Another transaction has one of the new ids or keys, or a held event. The halves without it go ahead."""
        if len(changes) == 1:
            return {change.row.id for change in changes}
        first, second = changes[: len(changes) // 2], changes[len(changes) // 2 :]
        lost = self.write(first)
        try:
            return lost | self.write(second)
        except UnknownOutcomeError:
            raise
        except DatabaseError:
            return lost | {change.row.id for change in second}


def _is_lost_race(error: DatabaseError, changes: Sequence[Change]) -> bool:
    return getattr(error.__cause__, "sqlstate", None) in postgres_sql.LOST_RACE and any(it.race for it in changes)


def _next_ticket(unused: list[tuple[str, int]]) -> tuple[str, int]:
    """A writer's name, which has one commit under way at a time, and that commit's number."""
    try:
        name, serial = unused.pop()
    except IndexError:
        name, serial = secrets.token_hex(12), 0
    return name, serial + 1


class JoinedPostgresSession(_Reads):
    until_committed = "FOR SHARE"

    def __init__(self, store: "PostgresStore", given: Lent) -> None:
        self.store = store
        self.lent = given
        self.outside = store.session
        # Whether this session has set the limit on waits for locks, once it has looked.
        self.has_limited_waits: bool | None = None
        # What this session has opened, and has to end: a transaction, or a savepoint in the caller's.
        self.has_begun = self.has_savepoint = False

    @property
    def status(self) -> TransactionStatus:
        return TransactionStatus(self.lent.raw.pgconn.transaction_status)

    def __exit__(self, *details: Any) -> None:
        if self.status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            if self.has_begun:
                self.run("ROLLBACK")
            elif self.has_savepoint:
                self.run("ROLLBACK TO perdure")
                self.run("RELEASE perdure")
        if self.has_limited_waits and self.status == TransactionStatus.INTRANS:
            self.run(postgres_sql.UNLIMIT_LOCK_WAITS)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        if self.has_limited_waits is None:
            self.has_limited_waits = False
            limit = f"{math.ceil(min(max(self.store.timeout, _SHORTEST_TIMEOUT), 2e6))}s"
            self.has_limited_waits = bool(self.query(postgres_sql.LIMIT_LOCK_WAITS, (limit,)))
        return self.run(sql, parameters)

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            return self.lent.execute(self.store.spelled(sql), parameters).rows
        except psycopg.Error as error:
            if (error.sqlstate or "").startswith("40"):
                raise SerializationConflictError(f"{fault_of(error)}; run your transaction again") from error
            if isinstance(error, psycopg.errors.LockNotAvailable):
                raise CallerConflictError(f"{fault_of(error)}; run your transaction again") from error
            raise DatabaseError(str(fault_of(error))) from error

    def in_transaction(self) -> bool:
        return True

    def lock(self, ids: Collection[str]) -> None:
        """The caller's transaction stalls nobody else, so it waits its turn, for up to `store_timeout`."""
        if self.lent.raw.autocommit and self.status == TransactionStatus.IDLE:
            # The caller has no transaction, so a lock would end with its statement.
            self.has_begun, self.has_limited_waits = True, None
            self.run("BEGIN ISOLATION LEVEL READ COMMITTED")
        if ids:
            self.query(postgres_sql.LOCK, (dumps(list(ids)),))

    def lock_name(self, name: str) -> None:
        """What follows can be undone alone, as a failed import has to be. Savepoints are too dear for every call."""
        self.lock(())
        if not (self.has_begun or self.has_savepoint):
            self.query("SAVEPOINT perdure")
            self.has_savepoint = True
        self.query(postgres_sql.LOCK_NAME, (f"perdure {self.store.schema} {name}",))

    def commit(self) -> None:
        if self.has_begun or self.has_savepoint:
            self.run("COMMIT" if self.has_begun else "RELEASE perdure")
            self.has_begun = self.has_savepoint = False

    def write(self, changes: Sequence[Change]) -> set[str]:
        others = [change for change in changes if not change.race]
        lost = set(self.query(*self.statement(others, None))[0][0]) if others else set()
        lost.update(change.row.id for change in changes if change.race and not self.race(change))
        self.commit()
        return lost

    def race(self, change: Change) -> bool:
        """Say whether the change was written. Losing must not fail the caller's transaction, hence the savepoint."""
        if is_open := self.status == TransactionStatus.INTRANS:
            self.query("SAVEPOINT perdure_race")
        try:
            is_written = not self.query(*self.statement([change], None))[0][0]
        except DatabaseError as error:
            if not _is_lost_race(error, [change]):
                raise
            is_written = False
            if is_open:
                self.run("ROLLBACK TO perdure_race")
        if is_open:
            self.run("RELEASE perdure_race")
        return is_written


class PostgresStore(Store):
    poll_interval = 0.2
    has_row_locks = True

    def __init__(self, url: PostgresUrl, migrate: bool, schema: str, timeout: int) -> None:
        if not isinstance(schema, str) or not re.fullmatch(r"[\w-]+", schema) or len(schema.encode()) > 63:
            raise UsageError(f"schema must be up to 63 letters, digits, '_' and '-', not {schema!r:.80}")
        self.migrate = migrate
        self.schema = schema
        self.timeout = timeout / 1000
        self.words = postgres_sql.words(schema)
        self.spellings: dict[str, str] = {}
        self.is_checked = False
        self.clock = ServerClock()
        self.database_check = DatabaseCheck(url)
        self.pools = PerProcess(partial(PostgresPool, url))
        self.tickets = PerProcess(list[tuple[str, int]])

    def spelled(self, sql: str) -> str:
        if sql not in self.spellings:
            self.spellings[sql] = sql.format_map(self.words).replace("?", "%s")
        return self.spellings[sql]

    def session(self, connection: Any = None, timeout: float | None = None) -> Session:
        given = None if connection is None else lent(connection)
        timeout = self.timeout if timeout is None else timeout
        if given is not None:
            own = partial(PostgresSession, self, timeout)
            self.database_check.admit(given, partial(JoinedPostgresSession, self, given), own)
        if not self.is_checked:
            with PostgresSession(self, timeout) as session:
                if session.query("SHOW server_encoding")[0][0] not in ("UTF8", "SQL_ASCII"):
                    raise StoreError("the database's encoding must be UTF8")
                upgrade(session, self.migrate)
            self.is_checked = True
        return PostgresSession(self, timeout) if given is None else JoinedPostgresSession(self, given)

    def close(self) -> None:
        self.pools.get().reset()

    def outcome(
        self, ticket: tuple[str, int], cause: UnavailableError, deadline: float, is_closed: Callable[[], bool]
    ) -> set[str]:
        """Find out what became of a write whose reply was lost."""
        pause, has_warned = 0.005, False
        while True:
            if is_closed():
                raise UnknownOutcomeError(f"the engine was closed, and the outcome of the commit is unknown: {cause}")
            try:
                with self.session(timeout=deadline - time.monotonic()) as session:
                    lost = session.query(postgres_sql.FENCE, ticket)[0][0]
                break
            except StoreError as error:
                if time.monotonic() >= deadline:
                    raise UnknownOutcomeError(f"the outcome of the commit is unknown: {cause}") from error
                if pause == 0.5 and not has_warned:
                    has_warned = True
                    logger.warning("The outcome of a commit is unknown, and is being asked for again: %r", str(error))
                time.sleep(pause := min(pause * 2, 0.5))
        if lost is None:
            raise cause
        return set(lost)

    def listen(self, wake: Wake) -> Callable[[], None]:
        listener = Listener(self, self.pools.get(), self.spelled, wake)
        start_thread("listener", listener.run)
        return listener.ended.set
