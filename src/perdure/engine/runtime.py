"""What `Engine` and `AsyncEngine` share: it makes requests and submits them, and owns the store and the worker."""

import asyncio
import secrets
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar

from perdure.chart.data import check
from perdure.chart.durations import Duration, instant, milliseconds
from perdure.core.machine import Machine, outside_event
from perdure.core.models import SENDER
from perdure.engine import reporting, schedules, strays, views
from perdure.engine.arguments import identifier, instance_key, whole
from perdure.engine.catalog import Catalog
from perdure.engine.commit import Commit
from perdure.engine.committer import Committer
from perdure.engine.records import Instance, Message, Receipt
from perdure.engine.requests import Birth, Post, Request, Start
from perdure.engine.settings import Settings
from perdure.engine.snapshots import row_of
from perdure.engine.store.base import DatabaseError, LockedError, Session, Store
from perdure.engine.worker import Worker
from perdure.errors import ConflictError, DataError, PerdureError, UsageError
from perdure.logs import logger
from perdure.processes import PerProcess

Result = TypeVar("Result")

_MAX_CALLER_CONFLICTS = 10
_OPTIONS = attrgetter(*(each.name for each in fields(Message)))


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


def _new_process_state(store: Store, catalog: Catalog, settings: Settings) -> _ProcessState:
    return _ProcessState(Committer(store, catalog, settings))


class Runtime:
    def __init__(self, store: Store, machines: Iterable[Machine], settings: Settings) -> None:
        self.store = store
        self.catalog = Catalog([machines] if isinstance(machines, Machine) else machines)
        self.settings = settings
        self.stopped: tuple[float, set[threading.Thread]] = (0.0, set())
        # By queue, what reads the body of a malformed dead letter again. The one under "" is for any other queue.
        self.decoders: dict[str, Callable[[str], Message]] = {}
        self._process = PerProcess(partial(_new_process_state, store, self.catalog, settings))

    @property
    def committer(self) -> Committer:
        return self._process.get().committer

    @property
    def worker(self) -> Worker | None:
        return self._process.get().worker

    def birth(self, chart: Any, input: Any) -> Birth:
        machine = self.catalog.named(chart)
        return Birth(machine, machine.accept_input(input), secrets.token_hex(16))

    def start(self, chart: Any, id: Any, input: Any) -> Start:
        start = Start(str(uuid.uuid4()) if id is None else instance_key(id), self.birth(chart, input))
        if self.settings.telemetry:
            self.trace(start, "perdure.start", None)
        return start

    def trace(self, request: Request, name: str, parent: Any) -> None:
        from perdure.engine import telemetry

        request.trace = telemetry.sent(name, request.instance, parent if isinstance(parent, str) else None)

    def now(self, session: Session) -> int:
        return self.settings.now(session)

    def bury(self, given: Sequence[strays.Stray]) -> None:
        for id, stray in self.read(lambda session: strays.bury(session, given, self.now(session))) if given else ():
            logger.error("A message is now the dead letter %s: %r", id, str(stray.error)[:500])
            if self.settings.telemetry:
                from perdure.engine import telemetry

                telemetry.count("", (), [("dead letter", 1)])

    def post(
        self,
        queued: bool,
        id: Any,
        event: Any,
        event_id: Any = None,
        sequence_id: Any = None,
        source: Any = None,
        timestamp: Any = None,
        expected_version: Any = None,
        start: Any = None,
        input: Any = None,
        traceparent: Any = None,
    ) -> Post:
        event_id = None if event_id is None else identifier(event_id, "event_id")
        post = Post(instance_key(id), outside_event(event), event_id)
        if SENDER in post.event:
            raise DataError(f"the field {SENDER!r} is reserved for a machine's own events")
        post.queued = queued
        if sequence_id is not None and timestamp is not None:
            raise UsageError("order events by sequence_id or by timestamp, not by both")
        if sequence_id is not None:
            post.sequence_id = whole(sequence_id, "sequence_id")
        if timestamp is not None:
            post.timestamp = instant(timestamp)
        if source is not None:
            post.source = identifier(source, "source")
        if expected_version is not None:
            post.expected_version = whole(expected_version, "expected_version")
        if start is not None:
            post.birth = Birth(
                self.catalog.named(start), check(input, "input"), secrets.token_hex(16), is_checked=False
            )
        elif input is not None:
            raise UsageError("input is for an instance that the event starts; name its chart in start=")
        if self.settings.telemetry:
            self.trace(post, "perdure.send", traceparent)
        return post

    def post_message(self, queued: bool, message: Message) -> Post:
        return self.post(queued, *_OPTIONS(message))

    def posts(self, messages: Iterable[Any], queued: bool) -> list[Request]:
        """A request for each message. One that is malformed is done already, with its error."""
        requests: list[Request] = []
        for message in messages:
            try:
                if isinstance(message, Message):
                    requests.append(self.post(queued, *_OPTIONS(message)))
                elif isinstance(message, tuple | list) and len(message) == 2:
                    requests.append(self.post(queued, message[0], message[1]))
                else:
                    raise UsageError(f"expected (instance_id, event) or a perdure.Message, not {message!r:.60}")
            except PerdureError as error:
                requests.append(Request.settled(error))
        return requests

    def submit(self, requests: Sequence[Request], connection: Any = None) -> None:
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
        locked: dict[str, LockedError] = {}
        remaining = iter(messages)
        while requests := self.posts(islice(remaining, self.committer.batch_size()), queued):
            for request in requests if outage or locked or not waits_for_locks else ():
                request.waits_for_locks = waits_for_locks
                if error := outage or locked.get(request.instance):
                    request.error, request.is_done = error, True
            self.submit(requests, connection)
            receipts += map(_receipt_of, requests)
            for request in requests:
                if isinstance(request.error, LockedError):
                    locked[request.instance] = request.error
                elif isinstance(request.error, DatabaseError):
                    outage = request.error
        return receipts

    def join(self, requests: list[Request], connection: Any) -> None:
        """Apply requests in the caller's transaction. Nothing is claimed, since it may yet be rolled back."""
        if self.store.has_row_locks:
            # Stored in the caller's transaction, a definition would block everyone else who starts that chart.
            for machine in {each.birth.machine for each in requests if each.birth}:
                if machine.hash not in self.catalog.stored:
                    self.read(partial(self.catalog.store, machine=machine))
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

    def read(self, query: Callable[[Session], Result], connection: Any = None) -> Result:
        if connection is None:
            return self.committer.read(query)
        with self.store.session(connection) as session:
            return query(session)

    def read_all(self, query: Callable[[Session], Iterable[Result]]) -> list[Result]:
        return self.read(lambda session: list(query(session)))

    def get(self, session: Session, id: str) -> Instance:
        return views.described(session, self.catalog, row_of(session, id))

    def hire(self, loop: asyncio.AbstractEventLoop | None) -> Worker:
        process = self._process.get()
        with process.lock:
            if process.worker is not None and not process.worker.has_ended.is_set():
                raise UsageError("this engine is working already; raise max_concurrent_jobs, or start another process")
            worker = process.worker = Worker(process.committer, loop, partial(schedules.fire, self), process.polled)
        # `Thread(target=engine.work).start()` and then `stop()` must stop it, even if the thread was slow to get here.
        moment, threads = self.stopped
        if threading.current_thread() in threads and time.monotonic() < moment + 1:
            worker.stop(0)
        self.stopped = (0.0, set())
        return worker

    def dismiss(self, grace: Duration) -> Worker | None:
        """Tell the worker to stop, and return it if the caller can wait for that. A signal handler may call this."""
        seconds = milliseconds(grace) / 1000
        if self.worker is None or self.worker.has_ended.is_set():
            self.stopped = (time.monotonic(), set(threading.enumerate()) - {threading.current_thread()})
        worker = self.worker
        if worker is None or worker.has_ended.is_set():
            return None
        worker.stop(seconds)
        return worker
