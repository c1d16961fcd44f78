"""Connections to SQLite files, none of which is open while the process forks.

A connection that crosses a fork makes the child believe that it has its parent's file locks, which can lose commits.
So a connection is borrowed only for a statement or a transaction, and a fork waits for those and closes the rest.
"""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable

from perdure.engine.store.errors import DatabaseError, UnavailableError, UnusableError
from perdure.errors import StoreError

_MAX_IDLE_CONNECTIONS = 4
_FORK_WAIT_SECONDS = 5.0
_BUSY_SECONDS = 0.5
# RETURNING came with this version.
_LEAST_VERSION = (3, 35)


def fault_of(path: str, error: sqlite3.Error) -> DatabaseError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    passes = code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_FULL)
    is_unusable = code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY)
    kind = UnavailableError if passes else UnusableError if is_unusable else DatabaseError
    return kind(f"{path}: {error}")


def open_file(path: str, must_exist: bool) -> sqlite3.Connection:
    if sqlite3.sqlite_version_info < _LEAST_VERSION:
        least = ".".join(map(str, _LEAST_VERSION))
        raise UnusableError(f"perdure needs SQLite {least} or newer, and this Python has {sqlite3.sqlite_version}")
    if must_exist and not os.path.exists(path):
        raise UnusableError(f"there is no database at {path}, and the URL's mode=rw forbids making one")
    try:
        return sqlite3.connect(
            path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, cached_statements=256
        )
    except sqlite3.Error as error:
        raise fault_of(path, error) from error


class _Pools:
    """All the pools of this process."""

    def __init__(self, unsafe: frozenset[str] = frozenset()) -> None:
        # A signal handler may close the engine, or read from it, while its thread has the lock.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.members: weakref.WeakSet[SqlitePool] = weakref.WeakSet()
        self.forks = 0
        # The files on which a connection did cross the fork that made this process.
        self.unsafe = unsafe


_pools = _Pools()


class SqlitePool:
    def __init__(self) -> None:
        self.path = ""
        self.idle: list[sqlite3.Connection] = []
        self.borrowed = 0

    def take(self, path: str, connect: Callable[[], sqlite3.Connection]) -> sqlite3.Connection:
        with _pools.lock:
            while _pools.forks:
                _pools.changed.wait()
            self.borrowed += 1
            if self.idle:
                return self.idle.pop()
            self.path = path
            _pools.members.add(self)
        try:
            if os.path.realpath(path) in _pools.unsafe:
                raise StoreError(
                    f"this process was forked in the middle of a transaction on {path}, so it cannot use it"
                )
            return connect()
        except BaseException:
            self.give_back(None)
            raise

    def give_back(self, connection: sqlite3.Connection | None) -> None:
        if connection is not None and len(self.idle) >= _MAX_IDLE_CONNECTIONS:
            connection.close()
            connection = None
        with _pools.lock:
            self.borrowed -= 1
            if connection is not None:
                self.idle.append(connection)
            if _pools.forks:
                _pools.changed.notify_all()

    def close(self) -> None:
        with _pools.lock:
            while self.idle:
                self.idle.pop().close()


def _before_fork() -> None:
    _pools.lock.acquire()
    _pools.forks += 1
    _pools.changed.wait_for(lambda: not any(pool.borrowed for pool in _pools.members), _FORK_WAIT_SECONDS)
    for pool in _pools.members:
        pool.close()


def _after_fork_in_parent() -> None:
    _pools.forks -= 1
    _pools.changed.notify_all()
    _pools.lock.release()


def _after_fork_in_child() -> None:
    global _pools
    crossed = {os.path.realpath(pool.path) for pool in _pools.members if pool.borrowed}
    for pool in _pools.members:
        pool.borrowed = 0
    _pools = _Pools(_pools.unsafe | crossed)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
