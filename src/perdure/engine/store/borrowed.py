"""A store with no connections of its own: each session joins the one that a framework has for the calling thread."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from perdure.engine.store import sqlite_sql
from perdure.engine.store.base import Session, Store
from perdure.engine.store.encryption import Cipher
from perdure.engine.store.lent import Lent, lent
from perdure.engine.store.schema import MIGRATIONS
from perdure.engine.store.sqlite import JoinedSqliteSession, SqliteStore
from perdure.engine.store.upgrade import upgrade
from perdure.errors import UsageError

_TABLES = re.findall(r"CREATE TABLE \{p\}(\w+)", " ".join(each for migration in MIGRATIONS for each in migration))


class BorrowedStore(Store):
    """It goes wherever the connection does, to a test database or one in memory too."""

    migrate = False

    def __init__(self, like: Store, connection: Callable[[], Any], name: str) -> None:
        """`like` gives the dialect and the schema, and is never connected. `name` is for errors."""
        self.connection, self.like = connection, like
        self.schema, self.poll_interval = like.schema, like.poll_interval
        self.is_checked = False
        self.join: Callable[[Lent], Session]
        self.spelled: Callable[[str], str]
        if isinstance(like, SqliteStore):
            self.join, self.spelled = partial(JoinedSqliteSession, like, name=name), sqlite_sql.spelled
        else:
            from perdure.engine.store import postgres

            assert isinstance(like, postgres.PostgresStore)
            self.join, self.spelled = partial(postgres.JoinedPostgresSession, like), like.spelled

    def use(self, cipher: Cipher) -> None:
        self.like.use(cipher)  # Its sessions are made as if they were that store's.

    def session(self, connection: Any = None, timeout: float | None = None) -> Session:
        given = lent(self.connection() if connection is None else connection)
        if connection is not None and given.checked_by is not self:
            if given.raw is not (own := lent(self.connection())).raw:
                raise UsageError(
                    f"this engine runs on the framework's connection to {own.describe()}, and was given another, to "
                    f"{given.describe()}; leave connection= out"
                )
            given.checked_by = self
        if not self.is_checked:
            self.upgrade(migrate=False)
            self.is_checked = True
        session = self.join(given)
        session.outside = None  # it would be on `like`, which is another database
        return session

    def upgrade(self, migrate: bool = True) -> None:
        with self.join(lent(self.connection())) as session:
            upgrade(session, migrate)

    def empty(self) -> None:
        """Delete every row, if the tables have been made."""
        with self.join(lent(self.connection())) as session:
            if session.query("{find_migrations}"):
                upgrade(session, False)
                session.lock(())
                for table in reversed(_TABLES):
                    session.query(f"DELETE FROM {{p}}{table}")
                session.commit()

    def ids_in(self, places: Sequence[int]) -> str:
        """A subquery for the application's own SQL. The places are our own numbers, so they need no parameters."""
        numbers = ", ".join(f"{each:d}" for each in places) or "NULL"
        return self.spelled("SELECT id FROM {p}instances WHERE place IN ") + f"({numbers})"

    def close(self) -> None:
        """The connections are the framework's to close."""
