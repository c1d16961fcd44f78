"""What `Engine` and `AsyncEngine` share: it submits requests and reads, and owns the store and the worker."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar, TypeVarTuple

from perdure.chart.durations import Duration, milliseconds
from perdure.core.machine import Machine
from perdure.engine.commit import by_key, reporting
from perdure.engine.commit.batch import Commit
from perdure.engine.commit.committer import Committer
from perdure.engine.commit.messages import RequestFactory
from perdure.engine.commit.requests import Request
from perdure.engine.instance import views
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.snapshots import row_of
from perdure.engine.records import Instance, Key, Message, Receipt
from perdure.engine.scheduling import status
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session, Store
from perdure.engine.store.errors import DatabaseError, LockedError
from perdure.engine.worker.poller import Fire
from perdure.engine.worker.worker import Worker
from perdure.errors import ConflictError, PerdureError, UsageError
from perdure.processes import PerProcess

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_MAX_CALLER_CONFLICTS = 10


def _receipt_of(request: Request) -> Receipt:
    if isinstance(request.error, PerdureError):
        return Receipt("failed", None, None, request.error)
    receipt: Receipt = request.outcome()
    return receipt


@dataclass(slots=True)
class _ProcessState:
    """What a forked process must not share with its parent."""

    committer: Committer
    lock: threading.Lock = field(default_factory=threading.Lock)
    worker: Worker | None = None
    # The definitions whose due transitions this process has polled before.
    polled: set[str] = field(default_factory=set)


class Runtime:
    def __init__(self, store: Store, machines: Iterable[Machine], settings: Settings) -> None:
        self.store = store
        self.catalog = catalog = Catalog([machines] if isinstance(machines, Machine) else machines)
        self.settings = settings
        self.requests = RequestFactory(self.catalog, settings)
        self.stopped: tuple[float, set[threading.Thread]] = (0.0, set())
        # By queue, what reads the body of a malformed dead letter again. The one under "" is for any other queue.
        self.decoders: dict[str, Callable[[str], Message]] = {}
        self._process = PerProcess(lambda: _ProcessState(Committer(store, catalog, settings)))

    @property
    def committer(self) -> Committer:
        return self._process.get().committer

    @property
    def worker(self) -> Worker | None:
        return self._process.get().worker

    def now(self) -> int:
        return self.read(self.settings.now)

    def submit(self, requests: Sequence[Request], connection: Any = None) -> None:
        for request in requests:
            if request.key is not None:
                read, commit = partial(self.read_on, connection), partial(self._commit, connection=connection)
                return by_key.submit(requests, read, commit, self.catalog, self.settings)
        self._commit(requests, connection)

    def _commit(self, requests: Sequence[Request], connection: Any) -> None:
        committer = self.committer
        deadline, context = committer.deadline(), copy_context()
        pending = [each for each in requests if not each.is_done]
        for request in pending:
            request.deadline, request.context = deadline, context
        if connection is None:
            committer.run(pending)
        elif pending:
            self.join(pending, connection)

    def send_many(
        self, messages: Iterable[Any], queued: bool, connection: Any = None, waits_for_locks: bool = True
    ) -> list[Receipt]:
        """Unless it `waits_for_locks`, the events for a locked instance fail at once, with a `LockedError`."""
        receipts: list[Receipt] = []
        # Later events must not overtake those that the database did not take.
        outage: DatabaseError | None = None
        locked: dict[str | Key, LockedError] = {}
        remaining = iter(messages)
        while requests := self.requests.posts(islice(remaining, self.committer.batch_size()), queued):
            for request in requests if outage or locked or not waits_for_locks else ():
                request.waits_for_locks = waits_for_locks
                if error := outage or locked.get(request.key or request.instance):
                    request.error, request.is_done = error, True
            self.submit(requests, connection)
            receipts += map(_receipt_of, requests)
            for request in requests:
                if isinstance(request.error, LockedError):
                    locked[request.instance] = locked[request.key or request.instance] = request.error
                elif isinstance(request.error, DatabaseError):
                    outage = request.error
        return receipts

    def join(self, requests: list[Request], connection: Any) -> None:
        """Apply requests in the caller's transaction. Nothing is claimed, since it may yet be rolled back."""
        if self.store.has_row_locks:
            # Stored in the caller's transaction, a definition would block everyone else who starts that chart.
            for machine in {each.creation.machine for each in requests if each.creation}:
                if machine.hash not in self.catalog.stored:
                    self.read(self.catalog.store, machine)
        conflicts = 0
        while requests:
            with self.store.session(connection) as session:
                commit = Commit(session, self.catalog, self.settings)
                commit.perform(requests, sorted({each.instance for each in requests}))
                reporting.report(commit, lambda: nullcontext(session))
            requests = [each for each in requests if each.instance in commit.lost or each in commit.postponed]
            conflicts += bool(commit.lost)
            if conflicts >= _MAX_CALLER_CONFLICTS:
                raise ConflictError(f"instance {min(commit.lost)!r} changed during your transaction; run it again")

    def one(self, request: Request, connection: Any = None) -> Any:
        self.submit([request], connection)
        return request.outcome()

    def read(self, query: Callable[[Session, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Call `query` with a session and the arguments, and again if the database was unavailable."""
        return self.committer.read(lambda session: query(session, *arguments))

    def read_all(self, query: Callable[[Session], Iterable[Result]]) -> list[Result]:
        return self.read(lambda session: list(query(session)))

    def get(self, id: str | Key, connection: Any = None) -> Instance:
        def describe(session: Session) -> Instance:
            scene = views.Scene(cache(partial(self.settings.now, session)), status.limit_finder(session, self.settings))
            return views.described(
                session, self.catalog, row_of(session, by_key.id_of(session, self.catalog, id)), scene
            )

        return self.read_on(connection, describe)

    def read_on(self, connection: Any, query: Callable[[Session], Result]) -> Result:
        """As `read`, but in the caller's transaction if there is a `connection`."""
        if connection is None:
            return self.read(query)
        with self.store.session(connection) as session:
            return query(session)

    def create_worker(self, loop: asyncio.AbstractEventLoop | None, fire: Fire) -> Worker:
        process = self._process.get()
        with process.lock:
            if process.worker is not None and not process.worker.has_ended.is_set():
                raise UsageError("this engine is working already; raise max_concurrent_jobs, or start another process")
            worker = process.worker = Worker(process.committer, loop, fire, process.polled)
        # `Thread(target=engine.work).start()` and then `stop()` must stop it, even if the thread was slow to get here.
        moment, threads = self.stopped
        if threading.current_thread() in threads and time.monotonic() < moment + 1:
            worker.stop(0)
        self.stopped = (0.0, set())
        return worker

    def stop_worker(self, grace: Duration) -> Worker | None:
        """Tell the worker to stop, and return it if the caller can wait for that. A signal handler may call this."""
        seconds = milliseconds(grace) / 1000
        if self.worker is None or self.worker.has_ended.is_set():
            self.stopped = (time.monotonic(), set(threading.enumerate()) - {threading.current_thread()})
        worker = self.worker
        if worker is None or worker.has_ended.is_set():
            return None
        worker.stop(seconds)
        return worker
