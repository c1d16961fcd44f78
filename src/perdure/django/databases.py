"""An entry of `DATABASES`, as the engine needs it: the calling thread's connection, or a URL for a worker's own."""

import os
from typing import Any
from urllib.parse import quote, urlencode

from django import db

from perdure.errors import StoreError, UsageError


def connection_of(alias: str) -> Any:
    """The calling thread's connection, open."""
    connection = db.connections[alias]
    try:
        # The engine uses the driver's connection, so Django has not seen it fail, and would keep it for ever.
        if not connection.in_atomic_block and getattr(connection.connection, "closed", False):
            connection.close()
        # Django connects for a cursor, checks the connection's health, and refuses a test that has no database.
        connection.cursor().close()
    except db.Error as error:
        raise StoreError(f"the database {alias!r} cannot be used: {error}") from error
    return connection


def scheme_of(alias: str) -> str:
    vendor: str = db.connections[alias].vendor
    if vendor not in ("sqlite", "postgresql"):
        raise UsageError(f"the database {alias!r} is {vendor}; name one on SQLite or PostgreSQL in PERDURE['DATABASE']")
    return vendor


def _refuse_if_blocked(alias: str) -> None:
    """Raise as the ORM does in a test that may not use the database, whose settings may still name the real one."""
    # The test runners put their refusal in `ensure_connection`. A worker must start while the database is down.
    probe = db.connections[alias].copy()
    probe.connect = lambda: None
    probe.ensure_connection()


def url_of(alias: str) -> str:
    _refuse_if_blocked(alias)
    connection = db.connections[alias]
    if scheme_of(alias) == "sqlite":
        if connection.is_in_memory_db():
            raise UsageError(
                f"the database {alias!r} is in memory, where no worker or command can reach it; "
                "in a test, call perdure.django.testing.run_until_idle()"
            )
        name = os.fspath(connection.settings_dict["NAME"])
        return f"sqlite:///{name if name.startswith('file:') else quote(name)}"
    # The others are Django's own adapters and cursors.
    parameters = connection.get_connection_params()
    given = {name: it for name, it in parameters.items() if isinstance(it, str | int | os.PathLike)}
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        given["options"] = f"{given.get('options', '')} -c role={escaped}"
    return f"postgresql://?{urlencode(given, quote_via=quote)}"
