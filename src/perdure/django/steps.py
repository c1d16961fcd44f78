"""What surrounds each transition, since its guards and updates may use the ORM in the middle of a commit."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from django import db

from perdure.engine.backend import ConnectionLostError
from perdure.errors import TransitionError


@contextmanager
def in_application(is_locking: bool) -> Iterator[None]:
    """A transition that fails leaves nothing in the application's transactions, and they can go on."""
    with ExitStack() as stack:
        for connection in db.connections.all(initialized_only=True):
            if connection.in_atomic_block and not connection.needs_rollback:
                stack.enter_context(_undone_on_failure(connection))
        yield


@contextmanager
def _undone_on_failure(connection: Any) -> Iterator[None]:
    """As `atomic`, but the savepoint waits for the first statement, since most transitions make none."""
    savepoint, is_used, callbacks = None, False, len(connection.run_on_commit)

    def after_savepoint(execute: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal savepoint, is_used
        if not is_used:
            is_used = True
            savepoint = connection.savepoint()
        return execute(*arguments)

    has_failed = True
    try:
        with connection.execute_wrapper(after_savepoint):
            yield
        # The function may have caught its statement's error. An aborted transaction on PostgreSQL counts as unusable.
        has_failed = connection.needs_rollback or (is_used and not connection.is_usable())
    finally:
        if has_failed:
            del connection.run_on_commit[callbacks:]
        if savepoint is not None:
            # If the connection is lost, the engine's next statement says so.
            with suppress(db.Error):
                if has_failed:
                    connection.needs_rollback = False
                    connection.savepoint_rollback(savepoint)
                connection.savepoint_commit(savepoint)


@contextmanager
def in_worker(alias: str, is_locking: bool) -> Iterator[None]:
    """The commit is on a connection of the engine's, and the ORM has others."""
    try:
        has_write_lock = is_locking and db.connections[alias].vendor == "sqlite"
        with _only_reading(db.connections[alias]) if has_write_lock else nullcontext():
            yield
    except TransitionError as error:
        if lost := [each for each in db.connections.all(initialized_only=True) if _is_lost(each)]:
            for connection in lost:
                connection.errors_occurred = False
                with suppress(db.Error):
                    connection.close()
            raise ConnectionLostError(str(error)) from error
        raise


def _is_lost(connection: Any) -> bool:
    """One that could not be made counts too."""
    return bool(connection.errors_occurred if connection.connection is None else not connection.is_usable())


@contextmanager
def _only_reading(connection: Any) -> Iterator[None]:
    """This thread has SQLite's one write lock, so the ORM would wait for that in vain, and keep everyone waiting."""
    connection.ensure_connection()
    raw, mode = connection.connection, connection.transaction_mode
    [(timeout,)] = raw.execute("PRAGMA busy_timeout")
    raw.execute("PRAGMA busy_timeout = 0")
    connection.transaction_mode = None  # an `atomic` that only reads needs no lock
    try:
        yield
    except TransitionError as error:
        if "database is locked" not in str(error):
            raise
        advice = "a guard or update cannot write while the worker has SQLite's lock; move the write to an action"
        raise TransitionError(f"{error}; {advice}") from error
    finally:
        connection.transaction_mode = mode
        if connection.connection is raw:
            raw.execute(f"PRAGMA busy_timeout = {timeout:d}")
