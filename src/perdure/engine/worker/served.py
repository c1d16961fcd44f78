"""Which of the work in a database is this worker's to do, or to wait for."""

from perdure.engine.instance.catalog import Catalog
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.errors import PerdureError
from perdure.logs import logger

_LONGEST_FOREIGN_LEASE = 600_000


class ServedDefinitions:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self.catalog = catalog
        self.settings = settings
        # Remembered, so that each is logged only once.
        self.unserved: set[str] = set()
        # The leases of others that have not been renewed since this worker last had work.
        self.foreign: set[tuple[str, int]] | None = None

    def serves(self, session: Session, hash: str) -> bool:
        if hash in self.unserved:
            return False
        try:
            definition = self.catalog.get(session, hash)
            if definition.works:
                return True
            if definition.machine.id in self.catalog.current:
                message = "Definition %s of chart %r has work, but is newer than this worker's or needs other functions"
                logger.warning(message, hash, definition.machine.id)
        except DatabaseError:
            raise
        except PerdureError as error:
            logger.error("The stored definition %s cannot be read: %r", hash, str(error))
        self.unserved.add(hash)
        return False

    def awaits_leases(self, session: Session) -> bool:
        """Whether work is leased to a worker that may be dead. One that renews is alive, and is not waited for."""
        if self.settings.clock:
            return False
        horizon = session.load(()).now + max(self.settings.lease, _LONGEST_FOREIGN_LEASE)
        served = [hash for hash, each in list(self.catalog.known.items()) if each.works]
        found = set().union(*(session.leases(hash, horizon) for hash in served))
        self.foreign = found if self.foreign is None else self.foreign & found
        return bool(self.foreign)
