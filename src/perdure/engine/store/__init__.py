"""Where instances are kept."""

from perdure.engine.store.base import Store
from perdure.engine.store.urls import SqliteUrl, read_url


def open_store(url: object, migrate: bool = True, schema: str = "perdure", timeout: int = 30_000) -> Store:
    """Nothing is connected yet. `timeout` is the milliseconds that a statement may take unless its session says."""
    address = read_url(url, schema)
    if isinstance(address, SqliteUrl):
        from perdure.engine.store.sqlite import SqliteStore

        return SqliteStore(address, migrate)
    from perdure.engine.store.postgres import PostgresStore

    return PostgresStore(address, migrate, schema, timeout)
