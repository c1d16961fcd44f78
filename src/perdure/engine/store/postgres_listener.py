"""Hearing from PostgreSQL that another process has made work."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psycopg

from perdure.engine.store import postgres_sql
from perdure.engine.store.base import Store, Wake
from perdure.engine.store.postgres_pool import Connection, PostgresPool, discard
from perdure.errors import StoreError
from perdure.logs import logger

_CHECK_INTERVAL = 5.0


@dataclass(slots=True)
class Listener:
    """It keeps the store's `notifies` true for as long as it can hear."""

    store: Store
    pool: PostgresPool
    spelled: Callable[[str], str]
    wake: Wake
    ended: threading.Event = field(default_factory=threading.Event)

    def run(self) -> None:
        while not self.ended.is_set():
            connection = None
            try:
                connection = self.pool.connect(_CHECK_INTERVAL, discard)
                connection.execute(self.spelled(postgres_sql.FORGET_WRITERS))
                if not connection.is_direct:
                    return
                self.hear(connection)
            except (psycopg.Error, StoreError) as error:
                logger.debug("Listening for notifications failed: %r", str(error))
            finally:
                self.store.notifies = False
                discard(connection)
            self.wake(0, None)
            self.ended.wait(0.25)

    def hear(self, connection: Connection) -> None:
        """Listen until the pool replaces its connections. Repeating LISTEN shows whether this one has gone silent."""
        check_at = 0.0
        while not self.ended.is_set() and connection.generation == self.pool.generation:
            if time.monotonic() >= check_at:
                connection.timeout = _CHECK_INTERVAL
                connection.execute(self.spelled("LISTEN {schema}"))
                connection.timeout, check_at = None, time.monotonic() + _CHECK_INTERVAL
                self.store.notifies = True
                self.wake(0, None)
            for notice in connection.notifies(timeout=1):
                delay, _, id = notice.payload.partition(" ")
                self.wake(int(delay) / 1000 if delay.isdecimal() else 0, id or None)
