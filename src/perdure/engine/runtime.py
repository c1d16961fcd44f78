"""What `Engine` and `AsyncEngine` share: it submits requests and reads, and owns the store and the worker."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Sequence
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
from perdure.engine.commit.requests import Refused, Request
from perdure.engine.instance import codec, views
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.snapshots import row_of
from perdure.engine.records import Instance, Key, Message, Receipt
from perdure.engine.scheduling import status
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session, Store
from perdure.engine.store.encryption import Cipher
from perdure.engine.store.lent import lent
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
    def __init__(
        self, store: Store, machines: Iterable[Machine], settings: Settings, committer: type[Committer] = Committer
    ) -> None:
        self.store = store
        store.use(Cipher(settings.encryption_keys, codec.delivery_leases))
        self.catalog = catalog = Catalog([machines] if isinstance(machines, Machine) else machines)
        self.settings = settings
        if settings.telemetry:
            from perdure.engine import telemetry

            telemetry.start_counters(each.machine.id for each in catalog.known.values())
        self.requests = RequestFactory(self.catalog, settings)
        self.stopped: tuple[float, set[threading.Thread]] = (0.0, set())
        # By queue, what reads the body of a malformed dead letter again. The one under "" is for any other queue.
        self.decoders: dict[str, Callable[[str], Message]] = {}
        self._process = PerProcess(lambda: _ProcessState(committer(store, catalog, settings)))

    @property
    def committer(self) -> Committer:
        return self._process.get().committer

    @property
    def worker(self) -> Worker | None:
        return self._process.get().worker

    def now(self) -> int:
        return self.read(self.settings.now)

    def on(self, connection: Any, writes: bool = True) -> "Runtime":
        """The runtime for one public call. With a `connection`, all that it does is in the caller's transaction."""
        return self if connection is None else _JoinedRuntime(self, connection, writes)

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.key is not None:
                return by_key.submit(requests, self.read, self._submit_by_id, self.catalog, self.settings)
        self._submit_by_id(requests)

    def _submit_by_id(self, requests: Sequence[Request]) -> None:
        committer, pending = self.committer, [each for each in requests if not each.is_done]
        deadline, context = committer.deadline(), copy_context()
        for request in pending:
            request.deadline, request.context = deadline, context
        self._commit(committer, pending)

    def _commit(self, committer: Committer, requests: list[Request]) -> None:
        committer.run(requests)

    def send_many(
        self, messages: Iterable[Any], queued: bool, connection: Any = None, waits_for_locks: bool = True
    ) -> list[Receipt]:
        """Unless it `waits_for_locks`, the events for a locked instance fail at once, with a `LockedError`."""
        receipts, refused, remaining, runtime = list[Receipt](), Refused(), iter(messages), self.on(connection)
        while requests := self.requests.posts(islice(remaining, self.committer.batch_size()), queued):
            for request in () if waits_for_locks else requests:
                request.waits_for_locks = False
            runtime.submit(refused.stop_overtakers(requests))
            receipts += map(_receipt_of, requests)
            refused.note(requests)
        return receipts

    def define(self, machine: Machine) -> None:
        """Store a machine's definition, ahead of the instances that are to run on it."""
        self.read(self.catalog.store, machine)

    def one(self, request: Request, connection: Any = None) -> Any:
        self.on(connection).submit([request])
        return request.outcome()

    def read(self, query: Callable[[Session, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Call `query` with a session and the arguments, and again if the database was unavailable."""
        return self.committer.read(lambda session: query(session, *arguments))

    def session(self) -> Session:
        """For work that cannot be repeated, as `read` may do."""
        return self.store.session()

    def read_all(self, query: Callable[[Session], Iterable[Result]]) -> list[Result]:
        return self.read(lambda session: list(query(session)))

    def get(self, id: str | Key, connection: Any = None) -> Instance:
        def describe(session: Session) -> Instance:
            scene = views.Scene(cache(partial(self.settings.now, session)), status.limit_finder(session, self.settings))
            row = row_of(session, by_key.id_of(session, self.catalog, id))
            return views.described(session, self.catalog, row, scene)

        return self.read_on(connection, describe)

    def read_on(self, connection: Any, query: Callable[[Session], Result]) -> Result:
        """As `read`, but in the caller's transaction if there is a `connection`."""
        return self.on(connection, writes=False).read(query)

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


class _JoinedRuntime(Runtime):
    """Reads and commits in the caller's transaction, for the length of one call.

    That may yet be rolled back, so nothing is claimed, and the committer and what it remembers are left out.
    """

    def __init__(self, own: Runtime, connection: Any, writes: bool) -> None:
        vars(self).update(vars(own))
        self._own = own
        self._lent = lent(connection)
        with self.session() as session:  # this refuses a connection to another database
            if writes:
                session.expect_writes()

    def read(self, query: Callable[[Session, *Arguments], Result], *arguments: *Arguments) -> Result:
        with self.session() as session:
            return query(session, *arguments)

    def session(self) -> Session:
        return self.store.session(self._lent)

    def define(self, machine: Machine) -> None:
        """Stored under the caller's row lock, a definition would block everyone else who starts that chart."""
        if not self.store.has_row_locks:
            super().define(machine)
        elif machine.hash not in self.catalog.stored and not self.read(Session.is_provisional, machine.hash):
            # A provisional one was imported by the caller's transaction, whose lock we would wait for.
            self._own.define(machine)

    def _commit(self, committer: Committer, requests: list[Request]) -> None:
        if self.store.has_row_locks:
            for machine in {each.creation.machine for each in requests if each.creation}:
                self.define(machine)
        conflicts = 0
        while requests:
            with self._lent.transaction(), self.session() as session:
                commit = Commit(session, self.catalog, self.settings)
                commit.perform(requests, sorted({each.instance for each in requests}))
            reporting.report(commit, self.session)
            requests = [each for each in requests if each.instance in commit.lost or each in commit.postponed]
            conflicts += bool(commit.lost)
            if conflicts >= _MAX_CALLER_CONFLICTS:
                raise ConflictError(f"instance {min(commit.lost)!r} changed during your transaction; run it again")
