"""Group commit: the requests of all threads wait in one queue, and whoever finds no commit under way makes the next.

So a lone sender commits on its own thread, with no hand-over, and concurrent senders share the cost of a sync. Requests
whose senders do not wait are committed by a background thread, and so is any batch that has several senders' events:
a caller must not be caught in another instance's guard. A watchdog sees to it that nobody waits for ever: it
fails requests whose time is up, and lets the others go past a commit that is held up in a user's function.
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Protocol, TypeVar

from perdure.engine import reporting
from perdure.engine.catalog import Catalog
from perdure.engine.commit import Commit, Poll, Recent
from perdure.engine.dispatch import Hands
from perdure.engine.request_queue import LOCK_AFTER_CONFLICTS, RequestQueue, backoff, note_conflict, note_failure
from perdure.engine.requests import MAX_BATCH, Request, Visit
from perdure.engine.settings import Settings
from perdure.engine.store.base import (
    DatabaseError,
    LockedError,
    Session,
    Store,
    UnavailableError,
    UnknownOutcomeError,
    UnusableError,
)
from perdure.errors import StoreError, UsageError
from perdure.logs import logger
from perdure.processes import exit_if_forked, start_thread

# In seconds: how long a worker's report waits for a sender's commit to ride on, and how long idle threads stay.
_LINGER, _IDLE = 0.002, 2.0
# In seconds. However short `store_timeout` is, a request may wait this long for a commit that is under way.
_SHORTEST_WAIT = 1.0
# Each may hold one of the store's connections.
MAX_STALLED = 8
_MANY = 16
_OUTAGES_BEFORE_WARNING = 8

Result = TypeVar("Result")


class Taker(Protocol):
    """A worker, as commits see it."""

    def hands(self, is_polling: bool) -> Hands: ...
    def take(self, commit: Commit) -> None: ...
    def replace_poller(self, thread: int) -> None: ...


@dataclass(eq=False, slots=True)
class Turn:
    """One thread's commit. `batch` has the requests that this thread has yet to settle."""

    batch: list[Request]
    thread: int
    began: float
    # If the thread is a caller's, the instances that it called for.
    own: set[str] | None
    commit: Commit | None = None
    # Set once the outcome is known and only logging is left: when that was, and the requests to try again.
    decided_at: float | None = None
    again: Sequence[Request] = ()
    # The instance in whose guard the commit is held up, once the others have gone past it.
    stalled_on: str | None = None


class Committer:
    def __init__(self, store: Store, catalog: Catalog, settings: Settings) -> None:
        self.store = store
        self.catalog = catalog
        self.settings = settings
        self.worker: Taker | None = None
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.settled = threading.Condition(self.lock)
        self.posted = threading.Condition(self.lock)
        self.queue = RequestQueue()
        self.turn: Turn | None = None
        self.stalled: list[Turn] = []
        self.waiters = self.waiting_polls = 0
        self.recent = Recent()
        # How many commits in a row have found the database unavailable, and the last one's error.
        self.outages = 0
        self.outage: StoreError | None = None
        self.outage_began = self.outage_seen = 0.0
        self.resume_at = self.last_caller = 0.0
        self.is_urgent = False
        # A token of the background thread that commits, which ends when it finds another here.
        self.background: object | None = None
        self.background_thread = 0
        self.is_background_idle = self.has_watchdog = False

    def batch_size(self) -> int:
        """A working process claims effects in the commit that makes them, as long as it has slots for them."""
        return min(max(self.settings.max_concurrent_jobs, 100), MAX_BATCH) if self.worker else MAX_BATCH

    def deadline(self) -> float:
        return time.monotonic() + self.settings.store_timeout / 1000

    def read(self, query: Callable[[Session], Result]) -> Result:
        failures, deadline = 0, self.deadline()
        while True:
            try:
                with self.store.session(timeout=deadline - time.monotonic()) as session:
                    return query(session)
            except UnavailableError:
                failures += 1
                if (left := deadline - time.monotonic()) <= 0:
                    raise
                time.sleep(min(backoff(failures + 2, 1.0), left))

    def is_down(self, seconds: float) -> bool:
        """Whether commits have been failing, or one has been waiting for the database, for this long."""
        now, turn = time.monotonic(), self.turn
        if self.outages and now - self.outage_began > seconds and (turn or now - self.outage_seen < 2 * _IDLE):
            return True
        return turn is not None and now - turn.began > seconds + _SHORTEST_WAIT

    def is_committing(self) -> bool:
        """Whether this thread is inside a commit, and so in a guard, an assignment, a delay or a log handler."""
        thread, turn = threading.get_ident(), self.turn
        return (turn is not None and turn.thread == thread) or any(each.thread == thread for each in self.stalled[:])

    def run(self, requests: Sequence[Request]) -> None:
        """Return when all the requests are done."""
        if (self.turn or self.stalled) and self.is_committing():
            raise UsageError("a guard, assignment, delay or log handler cannot write to the engine; use an action")
        own = {each.instance for each in requests}
        if len(requests) > 1:
            last: dict[str, Request] = {}
            for request in requests:
                request.follows, last[request.instance] = last.get(request.instance), request
        try:
            self._add(requests, is_posted=False)
            for request in reversed(requests):
                while not request.is_done:
                    self._serve(lambda: request.is_done, own=own)  # noqa: B023
        except BaseException:
            with self.lock:
                self.queue.remove(set(requests).__contains__)
            raise

    def poll(self, poll: Poll) -> None:
        """Make the next commit, with the work that a survey found. It gets one try, and callers cannot pass it."""
        self._serve(lambda: self.worker is None, poll)

    def post(self, requests: Sequence[Request], is_urgent: bool = False) -> None:
        """Leave requests for the next commit. If no caller makes one soon, the background thread does."""
        self._add(requests, is_posted=True, is_urgent=is_urgent)

    def _add(self, requests: Sequence[Request], is_posted: bool, is_urgent: bool = False) -> None:
        with self.lock:
            is_wanted = self.worker is not None or not (requests and requests[0].is_workers)
            if is_wanted:
                self.queue.requests += requests
            if is_wanted and is_posted:
                self._wake_background(is_urgent)
            # A worker's poller commits its reports then, but nothing would commit a caller's request or end its wait.
            is_stranded = is_posted and self.background is None and bool(requests) and not requests[0].is_workers
            if is_stranded:
                self.queue.remove(set(requests).__contains__)
        if is_stranded:
            self._fail(requests, UnavailableError("the engine cannot start a thread; nothing was written"))
        elif not is_wanted:
            self._fail(requests, _stopped())

    def dismiss_worker(self) -> None:
        """Drop what the worker has not got committed, so that nothing reopens the store after it has stopped."""
        with self.lock:
            self.worker = None
            dropped = self.queue.remove(lambda request: request.is_workers)
        self._fail(dropped, _stopped())

    def flush(self, timeout: float) -> bool:
        """Wait for the commits under way and for what was posted so far, and say whether they were done in time."""
        deadline = time.monotonic() + timeout
        with self.lock:
            turns = self._turns()
            requests = [*(each for turn in turns for each in turn.batch), *self.queue.requests]
            if self.queue.requests:
                self._wake_background(is_urgent=True)
            while not (all(each.is_done for each in requests) and set(turns).isdisjoint(self._turns())):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._wait(left)
        return True

    def _turns(self) -> list[Turn]:
        return [self.turn, *self.stalled] if self.turn else self.stalled[:]

    def _wake_background(self, is_urgent: bool) -> None:
        self.is_urgent = self.is_urgent or is_urgent
        if self.background is None:
            token = object()
            self.background = token if start_thread("committer", self._commit_in_background, token) else None
        elif is_urgent or self.is_background_idle:
            self.posted.notify()
        self._start_watchdog()

    def _commit_in_background(self, token: object) -> None:
        self.background_thread = threading.get_ident()
        while self._awaits_commit(token):
            try:
                self._serve(lambda: not self.queue.requests)
            except BaseException:
                logger.exception("A commit was interrupted")

    def _awaits_commit(self, token: object) -> bool:
        with self.lock:
            while self.background is token:
                is_busy = self.turn is not None or time.monotonic() - self.last_caller < _LINGER
                if self.queue.requests and (self.is_urgent or not is_busy):
                    return True
                self.is_background_idle = not is_busy
                is_woken = self.posted.wait(_LINGER if is_busy else _IDLE)
                self.is_background_idle = False
                if not (is_busy or is_woken or self.queue.requests):
                    self.background, self.background_thread = None, 0
            return False

    def _wait(self, timeout: float) -> None:
        self._start_watchdog()
        self.waiters += 1
        try:
            self.settled.wait(timeout)
        finally:
            self.waiters -= 1

    def _serve(self, is_served: Callable[[], bool], poll: Poll | None = None, own: set[str] | None = None) -> None:
        """Make one commit, unless another thread's makes that needless. `own` has a caller's instances."""
        turn = None
        try:
            with self.lock:
                if (batch := self._await_batch(is_served, poll, own)) is None:
                    return
                turn = self.turn = Turn(batch, threading.get_ident(), time.monotonic(), own)
                self.is_urgent = self.is_urgent and bool(self.queue.requests)
                if poll is not None:
                    poll.excluded = self._stalled_instances() | self.queue.backing_off(turn.began)
                    self._start_watchdog()
            # No sender's context variables may reach the guards of another's event.
            Context().run(self._take_turn, turn, poll)
        finally:
            if turn is not None:
                self._end_turn(turn)

    def _await_batch(
        self, is_served: Callable[[], bool], poll: Poll | None, own: set[str] | None
    ) -> list[Request] | None:
        while not is_served():
            now, pause = time.monotonic(), _SHORTEST_WAIT
            if now < self.resume_at or len(self.stalled) >= MAX_STALLED:
                if poll is not None:
                    break
                pause = min(self.resume_at - now, pause) if now < self.resume_at else pause
            elif self.turn is None and (poll is not None or not self.waiting_polls):
                batch = self._next_batch(now, own)
                if batch or poll is not None:
                    return batch
                pause = self.queue.pause(now, pause)
            self.waiting_polls += poll is not None
            try:
                self._wait(pause)
            finally:
                self.waiting_polls -= poll is not None
        if poll is not None:
            self.settled.notify_all()  # callers may have been giving way to it
        return None

    def _next_batch(self, now: float, own: set[str] | None) -> list[Request]:
        busy = self._stalled_instances() if self.stalled else set()
        if own is not None and (others := self.queue.deciding(now) - own - busy):
            self._wake_background(is_urgent=True)
            if self.background_thread:
                return []
            busy |= others
        return self.queue.take(now, busy)

    def _stalled_instances(self) -> set[str]:
        return {turn.stalled_on for turn in self.stalled if turn.stalled_on is not None}

    def _take_turn(self, turn: Turn, poll: Poll | None) -> None:
        batch, worker, commit = turn.batch, self.worker, None
        contested, slowest, deadline, is_split = set(), 0.0, turn.began + self.settings.store_timeout / 1000, False
        for request in batch:
            if request.conflicts >= LOCK_AFTER_CONFLICTS:
                contested.add(request.instance)
                slowest = max(slowest, request.took)
            if request.deadline is not None and request.deadline < deadline:
                deadline = request.deadline
            is_split = is_split or request.batch_limit < MAX_BATCH
        # Polled instances would hide which request of a split batch is at fault.
        poll = poll if worker and not is_split else None
        try:
            with self.store.session(timeout=deadline - turn.began) as session:
                if contested:
                    session.lock_limit += 2 * slowest
                hands = worker.hands(poll is not None) if worker else None
                commit = turn.commit = Commit(session, self.catalog, self.settings, hands, poll, self.recent, self.pid)
                commit.perform(batch, contested, turn.own)
        except BaseException as error:
            exit_if_forked(self.pid, error)
            self._recover(turn, error)
            if not isinstance(error, Exception):
                raise
        else:
            self._follow_up(turn, commit, worker)

    def _follow_up(self, turn: Turn, commit: Commit, worker: Taker | None) -> None:
        now, outages, self.outages = time.monotonic(), self.outages, 0
        again: list[Request] = []
        for request in turn.batch if commit.lost or commit.postponed else ():
            if request.instance in commit.lost:
                note_conflict(request, now, now - turn.began)
                if request.gives_up_on_lock(now):
                    request.error = LockedError(
                        f"another transaction has kept the instance {request.instance!r} locked"
                    )
                else:
                    again.append(request)
            elif request in commit.postponed:
                # It waits for the engine's other work, not for the database.
                request.deadline = request.deadline and max(request.deadline, self.deadline())
                again.append(request)
        # Polls take no lock on SQLite, so they could lose to a busy sender every time.
        for visit in _visits(turn, commit.lost.intersection(commit.polled)) if commit.lost else ():
            note_conflict(visit, now, now - turn.began)
            again.append(visit)
        turn.again = [*again, *commit.visits]
        if worker:
            worker.take(commit)
        if commit.poll:
            commit.poll.progress = len(commit.changes)
            if commit.poll.progress >= _MANY:
                self.last_caller = now  # another poll follows, for the reports to ride on
        turn.decided_at = now
        if outages >= _OUTAGES_BEFORE_WARNING:
            logger.warning("The database is back")
        reporting.report(commit, lambda: self.store.session(timeout=0))

    def _recover(self, turn: Turn, error: BaseException) -> None:
        """Decide what becomes of the requests of a commit that failed. A worker's are safe to repeat."""
        now, batch, commit = time.monotonic(), turn.batch, turn.commit
        polled = [id for id in commit.polled if turn.stalled_on in (None, id)] if commit else []
        if not isinstance(error, StoreError):
            is_unknown = commit is not None and commit.is_writing
            message = f"the commit was cut short by {error!r}" + (", and its outcome is unknown" if is_unknown else "")
            cause, error = error, (UnknownOutcomeError if is_unknown else DatabaseError)(message)
            error.__cause__ = cause
        for request in batch:
            request.error = error
        if isinstance(error, UnavailableError):
            turn.again = [each for each in batch if each.deadline is None or each.deadline > now]
            if turn.stalled_on is not None:
                # The server has ended a transaction that a slow guard kept silent. The next one is given longer.
                turn.again = [*turn.again, *_visits(turn, polled)]
                for request in turn.again:
                    request.conflicts = max(request.conflicts, LOCK_AFTER_CONFLICTS)
                    request.took = now - turn.began
            self._note_outage(error, backoff(self.outages + 1, 1.0))
            if self.outages == _OUTAGES_BEFORE_WARNING:
                turn.decided_at = now
                logger.warning("The database is unavailable, and is being retried: %r", str(error))
            return
        suspects = [*batch, *_visits(turn, polled)]
        is_someones = isinstance(error, DatabaseError) and not isinstance(error, UnknownOutcomeError | UnusableError)
        if is_someones and len(suspects) > 1:
            for request in suspects:
                request.batch_limit = len(suspects) // 2
            turn.again = suspects
            return
        turn.again = [each for each in (suspects if is_someones else batch) if each.is_workers]
        if is_someones and turn.again:
            note_failure(turn.again[0], now)
        elif turn.again or not batch:
            self._note_outage(error, backoff(self.outages + 6, 5.0))
        if turn.again or not batch:
            turn.decided_at = now
            logger.error("A commit failed, and will be retried", exc_info=error)

    def _note_outage(self, error: StoreError, pause: float) -> None:
        now = self.outage_seen = time.monotonic()
        self.outage_began = self.outage_began if self.outages else now
        self.outages, self.outage, self.resume_at = self.outages + 1, error, now + pause

    def _end_turn(self, turn: Turn) -> None:
        """Settle the turn's requests. The watchdog does so first if a log handler holds the turn's own thread up."""
        with self.lock:
            done, again, turn.batch, turn.again = turn.batch, turn.again, [], ()
            if again and self.worker is None:
                for request in again:
                    request.error = _stopped() if request.is_workers else request.error
                again = [each for each in again if not each.is_workers]
            if again:
                self.queue.put_back(again)
                kept = set(again)
                done = [each for each in done if each not in kept]
                # Nobody may be waiting to commit those that were posted.
                self._wake_background(any(each.on_done for each in again))
            for request in done:
                request.is_done = True
                if request.deadline is not None:
                    self.last_caller = turn.decided_at or turn.began
            if self.turn is turn:
                self.turn = None
            elif turn in self.stalled:
                self.stalled.remove(turn)
            if self.waiters:
                self.settled.notify_all()
        _notify(done)

    def _fail(self, requests: Sequence[Request], error: StoreError) -> None:
        with self.lock:
            for request in requests:
                request.error, request.is_done = error, True
            self.settled.notify_all()
        _notify(requests)

    def _start_watchdog(self) -> None:
        self.has_watchdog = self.has_watchdog or start_thread("watchdog", self._watch)

    def _watch(self) -> None:
        busy_at = time.monotonic()
        while True:
            time.sleep(self.settings.time_slice / 2)
            self._bypass_stalled_turn(now := time.monotonic())
            self._expire_requests(now)
            with self.lock:
                if self.turn or self.queue.requests:
                    busy_at = now
                elif now - busy_at > _IDLE:
                    self.has_watchdog = False
                    return

    def _bypass_stalled_turn(self, now: float) -> None:
        """Give the turn to others if a user's function has held it for longer than a time slice."""
        with self.lock:
            turn, since = self.turn, now - self.settings.time_slice
            if turn is None:
                return
            is_logging = turn.decided_at is not None and turn.decided_at < since
            if not is_logging:
                turn.stalled_on = turn.commit.narrow_if_stalled(since) if turn.commit else None
                if turn.stalled_on is None:
                    return
                self.queue.put_back([each for each in turn.batch if each.instance != turn.stalled_on])
                turn.batch = [each for each in turn.batch if each.instance == turn.stalled_on]
                self.turn = None
                self.stalled.append(turn)
                self.settled.notify_all()
            if turn.thread == self.background_thread:
                self.background, self.background_thread = None, 0
            self._wake_background(is_urgent=True)
        if is_logging:
            self._end_turn(turn)
        if worker := self.worker:
            worker.replace_poller(turn.thread)

    def _expire_requests(self, now: float) -> None:
        """Fail the callers' requests whose time is up while something other than the queue keeps them waiting."""
        with self.lock:
            stalled = self._stalled_instances()
            if self.outages and self.outage:
                cause = str(self.outage)
            elif self.turn and now - self.turn.began > _SHORTEST_WAIT + 4 * self.settings.time_slice:
                cause = "the database has not answered"
            else:
                cause = f"{MAX_STALLED} guards, assignments or delays are hung" if len(stalled) >= MAX_STALLED else ""
            if not (cause or stalled):
                return
            # A message must not hold its slot for as long as a guard hangs.
            impatient = self.queue.remove(
                lambda it: it.instance in stalled and not it.waits_for_locks and not isinstance(it, Visit)
            )
            expired = self.queue.remove(
                lambda it: it.deadline is not None and it.deadline < now and (bool(cause) or it.instance in stalled)
            )
        held = LockedError("a slow guard, assignment or delay holds the instance; nothing was written")
        self._fail(impatient, held)
        self._fail(expired, UnavailableError(f"{cause}; nothing was written") if cause else held)


def _stopped() -> StoreError:
    return UnavailableError("the worker has stopped")


def _visits(turn: Turn, ids: Collection[str]) -> list[Request]:
    """Requests that stand for polled instances, so that those are retried as any other is."""
    named = {each.instance for each in turn.batch}
    return [Visit(id) for id in sorted(ids) if id not in named]


def _notify(requests: Sequence[Request]) -> None:
    for request in requests:
        if request.on_done:
            request.on_done(request)
