"""Connections to PostgreSQL on which every wait has an end, and which follow the writable server.

psycopg's own pool cannot serve: it hides why connecting failed, and neither it nor libpq bounds a statement.
"""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_attempts

from perdure.engine.store import postgres_sql
from perdure.engine.store.errors import DatabaseError, UnavailableError, UnusableError
from perdure.engine.store.urls import PostgresUrl
from perdure.processes import fulfil, start_thread

MAX_CONNECTIONS = 10
_DEFAULTS = {"keepalives_idle": 15, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
# In seconds. Connecting takes less patience when there is another server to try.
_CONNECT_TIMEOUT, _CONNECT_TIMEOUT_OF_SEVERAL = 5, 2
_FIRST_INQUIRY, _INQUIRY_TIMEOUT = 1.0, 3.0
# A cancellation has a thread of its own, so it can afford to wait for a busy server or pooler.
_CANCEL_TIMEOUT, _CANCEL_INTERVAL, _CANCEL_REPEATS = 10.0, 0.05, 20
_LONGEST_IDLE, _LONGEST_IDLE_IF_READ_ONLY = 600.0, 2.0
_REFUSAL = re.compile(
    "authentication|no password|does not exist|pg_hba|permission denied|no such database|invalid \\w+ value"
)
READ_ONLY, _IDLE_TOO_LONG = "25006", "25P03"

Result = TypeVar("Result")


def fault_of(error: psycopg.Error) -> DatabaseError:
    message = f"PostgreSQL: {' '.join(str(error).split())}"
    if error.sqlstate is None and _REFUSAL.search(message):
        return UnusableError(message)
    passes = isinstance(error, psycopg.OperationalError) or error.sqlstate in (READ_ONLY, _IDLE_TOO_LONG)
    is_too_large = (error.sqlstate or "").startswith("54")
    return UnavailableError(message) if passes and not is_too_large else DatabaseError(message)


class SilenceError(psycopg.OperationalError):
    """The server has not answered, and the connection is given up."""


class Connection(psycopg.Connection[Any]):
    """`timeout` is the seconds that a statement may go unanswered."""

    timeout: float | None = _CONNECT_TIMEOUT
    # Asks the server, on another connection, whether it is still running this one's statement.
    inquire: Callable[["Connection", float], bool] | None = None
    is_direct = is_writable = is_silent = False
    generation = 0
    expires_at = 0.0
    shared_cursor: psycopg.Cursor[Any]

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(gen if self.timeout is None else self._watched(gen, self.timeout), *arguments, **options)

    def _watched(self, statement: Generator[Any, Any, Result], timeout: float) -> Generator[Any, Any, Result]:
        """psycopg resumes this whenever the socket is ready, and ten times a second while it is not."""
        heard_at, inquire_after, is_lost = time.monotonic(), _FIRST_INQUIRY, False
        try:
            wanted = next(statement)
            while True:
                if ready := (yield wanted):
                    heard_at, is_lost = time.monotonic(), False
                elif is_lost or (silence := time.monotonic() - heard_at) >= timeout:
                    self.is_silent = True
                    raise SilenceError(f"no answer came in {time.monotonic() - heard_at:.1f} seconds")
                elif silence >= inquire_after and self.inquire:
                    # The answer may come during the inquiry, so the connection gets one more look before it is lost.
                    is_lost = not self.inquire(self, min(timeout - silence, _INQUIRY_TIMEOUT))
                    inquire_after = silence + min(silence, _INQUIRY_TIMEOUT)
                wanted = statement.send(ready)
        except StopIteration as end:
            result: Result = end.value
            return result

    @property
    def is_broken(self) -> bool:
        return self.is_silent or self.closed

    @property
    def is_idle(self) -> bool:
        return self.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE


class PostgresPool:
    """One process's connections. When one of them breaks the others usually have too, so all are replaced."""

    def __init__(self, url: PostgresUrl) -> None:
        self.url = url
        # A signal handler may close the engine, or read from it, while its thread has the lock.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.idle: list[Connection] = []
        self.count = self.waiters = self.generation = 0
        # The generation that began when the engine was last closed. Older work may end, but opens no connection.
        self.closed_at = 0
        self.last_writable: dict[str, Any] | None = None

    def take(self, timeout: float) -> Connection:
        deadline = time.monotonic() + timeout
        with self.lock:
            # One to a read-only server expires soon, wherever in the list it is.
            for expired in [each for each in self.idle if each.expires_at < deadline - timeout]:
                self.idle.remove(expired)
                expired.close()
                self.count -= 1
            while not self.idle and self.count >= MAX_CONNECTIONS:
                self.waiters += 1
                try:
                    if not self.changed.wait(deadline - time.monotonic()):
                        raise UnavailableError(f"PostgreSQL: all {MAX_CONNECTIONS} connections of this engine are busy")
                finally:
                    self.waiters -= 1
            if self.idle:
                return self.idle.pop()
            self.count += 1
        # A connection that is made too late for this caller serves the next.
        return self.connect(deadline - time.monotonic(), self.give_back)

    def give_back(self, connection: Connection | None) -> None:
        if connection is not None and connection.is_broken:
            self.reset(connection.generation)
        with self.lock:
            if connection is not None and connection.generation == self.generation and connection.is_idle:
                if connection.is_writable:
                    connection.expires_at = time.monotonic() + _LONGEST_IDLE
                self.idle.append(connection)
                connection = None
            else:
                self.count -= 1
            if self.waiters:
                self.changed.notify()
        discard(connection)

    def reset(self, generation: int | None = None) -> None:
        """Close the idle connections, and the others when they come back. A `generation` is reset only once.

        Without one, the engine is being closed.
        """
        with self.lock:
            if generation in (None, self.generation):
                self.generation += 1
                if generation is None:
                    self.closed_at = self.generation
                self.count -= len(self.idle)
                while self.idle:
                    self.idle.pop().close()
                self.changed.notify_all()

    def connect(self, timeout: float, if_unused: Callable[[Connection | None], None]) -> Connection:
        """Connecting has a thread of its own, since looking up a name cannot be given a time limit."""
        made = Future[Connection]()
        run = partial(fulfil, made, self._connect_to_best, self.generation)
        try:
            if not start_thread("connect", run):
                run()
            return made.result(timeout)
        except BaseException as error:
            made.add_done_callback(lambda _: if_unused(None if made.exception() else made.result()))
            if isinstance(error, TimeoutError):
                raise UnavailableError(f"PostgreSQL: no connection was made in {timeout:.1f} seconds") from None
            if isinstance(error, psycopg.Error):
                raise fault_of(error) from None
            raise

    def _connect_to_best(self, generation: int) -> Connection:
        """The first server that takes writes, or else one that can at least be read."""
        options = {**_DEFAULTS, "fallback_application_name": "perdure", **self.url.options, "client_encoding": "utf8"}
        servers = sorted(conninfo_attempts(options), key=lambda server: server != self.last_writable)
        patience = _CONNECT_TIMEOUT if len(servers) == 1 else _CONNECT_TIMEOUT_OF_SEVERAL
        readable, errors = None, list[psycopg.Error]()
        for server in servers:
            try:
                connection = self._connect_to({"connect_timeout": patience, **server}, generation)
            except psycopg.Error as error:
                errors.append(error)
                continue
            discard(readable)
            if connection.is_writable:
                self.last_writable = server
                return connection
            readable = connection
        if readable is None:
            raise psycopg.OperationalError("; ".join(dict.fromkeys(map(str, errors))))
        return readable

    def _connect_to(self, options: dict[str, Any], generation: int) -> Connection:
        connection = Connection.connect(autocommit=True, prepare_threshold=None, **options)
        try:
            connection.shared_cursor, connection.generation = connection.cursor(), generation
            [(pid, read_only)] = connection.execute(postgres_sql.ABOUT_CONNECTION).fetchall()
            connection.is_writable = read_only == "off"
            connection.expires_at = time.monotonic() + _LONGEST_IDLE_IF_READ_ONLY
            # A pooler makes up process ids. Behind one the next statement may run in another session of the server.
            connection.is_direct = pid == connection.info.backend_pid and not self.url.is_pooled
            if connection.is_direct:
                connection.execute(postgres_sql.SESSION_SETTINGS)
                connection.prepare_threshold = 1
            connection.inquire = self._is_running
        except BaseException:
            discard(connection)
            raise
        return connection

    def _is_running(self, silent: Connection, timeout: float) -> bool:
        """A slow statement and a dead connection look alike, except from the server's side."""
        if silent.generation < self.closed_at:
            return True  # its time limit still ends the wait
        pid = silent.info.backend_pid if silent.is_direct else None
        try:
            with contextlib.closing(self.connect(timeout, discard)) as other:
                other.timeout, other.inquire = timeout, None
                return bool(other.execute(postgres_sql.IS_RUNNING, (pid,)).fetchall())
        except (psycopg.Error, DatabaseError) as error:
            return "too many" in str(error) or "connection slots" in str(error)  # the server is there, but full


def discard(connection: Connection | None) -> None:
    """Closing alone would leave the server running the statement, or waiting for its lock."""

    def cancel_and_close(connection: Connection) -> None:
        with contextlib.suppress(psycopg.Error):
            connection.cancel_safe(timeout=_CANCEL_TIMEOUT)
            # A pooler drops the cancel of a statement that is in its queue, and may then still pass the statement on.
            for _ in range(0 if connection.is_direct else _CANCEL_REPEATS):
                time.sleep(_CANCEL_INTERVAL)
                connection.pgconn.consume_input()
                if not connection.pgconn.is_busy():
                    break
                connection.cancel_safe(timeout=_CANCEL_TIMEOUT)
        connection.close()

    if connection is not None and not (connection.is_silent and start_thread("cancel", cancel_and_close, connection)):
        connection.close()
