"""Telling whether the caller's connection is to the engine's PostgreSQL database.

Addresses cannot say, because of aliases, poolers and failover. A server's system identifier can: it is made with the
server's files, and its standbys have the same.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from perdure.engine.store.base import Session
from perdure.engine.store.errors import UnavailableError
from perdure.engine.store.lent import Lent, other_database, postgres_name
from perdure.engine.store.urls import PostgresUrl

# A call that is not allowed would abort the caller's transaction, so the right to it is asked for first.
_DATABASE = "SELECT current_database()::text, has_function_privilege('pg_catalog.pg_control_system()', 'EXECUTE')"
_SERVER = "SELECT system_identifier FROM pg_catalog.pg_control_system()"


class _Identity(NamedTuple):
    database: str
    # It is unknown to a role that may not ask for it.
    server: int | None

    def fits(self, other: "_Identity") -> bool:
        return self.database == other.database and (self.server == other.server or None in (self.server, other.server))


def _identify(open_session: Callable[[], Session]) -> _Identity:
    with open_session() as session:
        [(database, may_ask)] = session.query(_DATABASE)
        return _Identity(database, session.query(_SERVER)[0][0] if may_ask else None)


class DatabaseCheck:
    """It remembers the addresses that lead to the database, so an application's new connections cost no query."""

    def __init__(self, url: PostgresUrl) -> None:
        self.name = postgres_name(*map(url.options.get, ("dbname", "host", "port")))
        self.addresses: set[tuple[bytes, ...]] = set()

    def admit(self, given: Lent, joined: Callable[[], Session], own: Callable[[], Session]) -> None:
        """Raises `UsageError` for another database. `joined` opens a session on `given`, and `own` one of ours."""
        if given.dialect != "postgres":
            raise other_database(self.name, given)
        it = given.raw.pgconn
        # Some poolers choose the server by the user or by the options.
        address = (it.host, it.hostaddr, it.port, it.db, it.user, it.options)
        if address in self.addresses:
            return
        theirs, ours = _identify(joined), None
        # After a failover our idle connections are dead. The first that is found so has them all replaced.
        with suppress(UnavailableError):
            ours = _identify(own)
        ours = ours or _identify(own)
        if not ours.fits(theirs):
            note = ", which is on another server" if ours.database == theirs.database else ""
            raise other_database(self.name, given, note)
        self.addresses.add(address)
