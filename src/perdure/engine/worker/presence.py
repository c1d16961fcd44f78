"""How a worker lets other processes know that it is alive, and how they find out."""

import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress

from perdure.chart.data import dumps, loads
from perdure.engine.records import WorkerStatus
from perdure.engine.store import heartbeats
from perdure.engine.store.base import Session, Store
from perdure.errors import StoreError

# In seconds: how often a worker reports, and after how long a silence it is taken for dead.
INTERVAL = 10.0
PATIENCE = 30.0
_MAX_LISTED = 1000


class Presence:
    """A report that fails is left for the next, since no work depends on it."""

    def __init__(self, store: Store, charts: Iterable[str]) -> None:
        self.store = store
        self.serial = time.time_ns() // 1000
        self.body = dumps([socket.gethostname(), os.getpid(), sorted(charts)])
        self.began = time.monotonic()
        self.reported_at: float | None = None

    def report(self, is_brief: bool) -> float:
        """Report if that is due, and return the seconds until it next is. A run that `is_brief` may never need to."""
        now, last = time.monotonic(), self.began if is_brief and self.reported_at is None else self.reported_at
        if last is not None and now < last + INTERVAL:
            return last + INTERVAL - now
        self.reported_at = now
        with suppress(StoreError), self.store.session() as session:
            heartbeats.beat(session, self.serial, self.body)
        return INTERVAL

    def withdraw(self) -> None:
        if self.reported_at is not None:
            with suppress(StoreError), self.store.session() as session:
                heartbeats.remove(session, self.serial)


def statuses(session: Session) -> list[WorkerStatus]:
    found = []
    for each in heartbeats.latest(session, _MAX_LISTED):
        host, pid, charts = loads(each.body)
        found.append(WorkerStatus(host, pid, charts, each.started_at, each.seen_at, each.silence < PATIENCE * 1000))
    return sorted(found, key=lambda it: (not it.is_alive, -it.started_at))
