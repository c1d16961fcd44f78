"""Running the schema's migrations, once, however many processes open the database together."""

from perdure.engine.store.base import Session
from perdure.engine.store.schema import MIGRATIONS
from perdure.errors import StoreError
from perdure.logs import logger


class OldSchemaError(Exception):
    """The cause of the `StoreError` for tables that are missing or out of date, which this engine may not change.

    It is no subclass of that, since HTTP clients know the error by its class's name.
    """

    def __init__(self, version: int) -> None:
        super().__init__(version)
        self.version = version


def _version(session: Session) -> int:
    if not session.query("{find_migrations}"):
        return 0
    return int(session.query("SELECT coalesce(max(version), 0) FROM {p}migrations")[0][0])


def upgrade(session: Session, migrate: bool) -> None:
    """Bring the schema up to date, and refuse a database whose data this store could not decrypt."""
    version = _version(session)
    if version < len(MIGRATIONS) and migrate:
        session.lock_name("schema")
        version = _version(session)
        if version == 0:
            session.create_schema()
        for number in range(version, len(MIGRATIONS)):
            for statement in (*MIGRATIONS[number], *session.extra_migrations[number]):
                session.query(statement)
            session.query("INSERT INTO {p}migrations VALUES (?, {now})", (number + 1,))
        session.commit()
        if 0 < version < len(MIGRATIONS):
            logger.warning(
                "Upgraded the database from schema version %d to %d; earlier releases of perdure can no longer open it",
                version,
                len(MIGRATIONS),
            )
    elif version < len(MIGRATIONS):
        raise StoreError(
            f"the database has schema version {version}, and this perdure needs {len(MIGRATIONS)}; "
            "open it once with migrate=True, or under Django run manage.py migrate"
        ) from OldSchemaError(version)
    if version > len(MIGRATIONS):
        raise StoreError(
            f"the database has schema version {version}, but this perdure knows only {len(MIGRATIONS)}; upgrade it"
        )
    session.refuse_unknown_keys()
