"""Group commit: the requests of all threads wait in one queue, and whoever finds no commit under way makes the next.

So a lone sender commits on its own thread, with no hand-over, and concurrent senders share the cost of a sync. Requests
whose senders do not wait are committed by a background thread, and so is any batch that has several senders' events:
a caller must not be caught in another instance's guard.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Protocol

from perdure.engine.commit.batch import Commit
from perdure.engine.commit.request_queue import RequestQueue
from perdure.engine.commit.requests import Request
from perdure.engine.scheduling.records import Capacity, Poll
from perdure.engine.settings import Settings
from perdure.engine.store.errors import UnavailableError, UnknownOutcomeError
from perdure.errors import StoreError, UsageError
from perdure.logs import logger
from perdure.processes import start_thread

# In seconds: how long a worker's report waits for a sender's commit to ride on, and how long idle threads stay.
_LINGER, IDLE = 0.002, 2.0
# In seconds. However short `store_timeout` is, a request may wait this long for a commit that is under way.
SHORTEST_WAIT = 1.0
# Each may hold one of the store's connections.
MAX_STALLED = 8
_INTERRUPTED = "the commit was interrupted; its outcome is unknown"

# A batch, and the requests that stay in the queue.
_Split = tuple[list[Request], list[Request]]


class Claimant(Protocol):
    """A worker, as commits see it."""

    def capacity(self, is_polling: bool) -> Capacity: ...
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


class GroupCommit(ABC):
    """Whose turn it is to commit, and with which requests. A subclass makes the commit."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.worker: Claimant | None = None
        # It is never taken twice, but it can tell a signal handler that its own thread has it.
        self.lock = threading.RLock()
        self.settled = threading.Condition(self.lock)
        self.posted = threading.Condition(self.lock)
        self.queue = RequestQueue()
        self.turn: Turn | None = None
        self.stalled: list[Turn] = []
        self.waiters = self.waiting_polls = 0
        # How many commits in a row have found the database unavailable, and the last one's error.
        self.outages = 0
        self.outage: StoreError | None = None
        self.outage_began = self.outage_seen = 0.0
        self.resume_at = self.last_caller = 0.0
        self.is_urgent = self.is_watched = False
        # A token of the background thread that commits, which ends when it finds another here.
        self.background: object | None = None
        self.background_thread = 0
        self.is_background_idle = False

    @abstractmethod
    def _take_turn(self, turn: Turn, poll: Poll | None) -> None:
        """Make the commit, and set each request's outcome or put it among those to try `again`."""

    @abstractmethod
    def _start_watchdog(self) -> None: ...

    def is_down(self, seconds: float) -> bool:
        """Whether commits have been failing, or one has been waiting for the database, for this long."""
        now, turn = time.monotonic(), self.turn
        if self.outages and now - self.outage_began > seconds and (turn or now - self.outage_seen < 2 * IDLE):
            return True
        return turn is not None and now - turn.began > seconds + SHORTEST_WAIT

    def is_committing(self) -> bool:
        """Whether this thread is inside a commit: in a guard, an assignment, a delay, or a log or signal handler."""
        if self.lock._is_owned():  # type: ignore[attr-defined]
            return True
        return bool(self.turn or self.stalled) and any(each.thread == threading.get_ident() for each in self._turns())

    def run(self, requests: Sequence[Request]) -> None:
        """Return when all the requests are done."""
        if self.is_committing():
            raise UsageError(
                "a guard, assignment, delay or log handler cannot write to the engine; use an action. "
                "Nor can a signal handler that has interrupted a write; use a thread"
            )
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
            # An interrupt may have landed in `end_turn` itself.
            for turn in self._turns():
                if turn.thread == threading.get_ident():
                    self.end_turn(turn)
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
                self.wake_background(is_urgent)
            # A worker's poller commits its reports then, but nothing would commit a caller's request or end its wait.
            is_stranded = is_posted and self.background is None and bool(requests) and not requests[0].is_workers
            if is_stranded:
                self.queue.remove(set(requests).__contains__)
        if is_stranded:
            self.fail(requests, UnavailableError("the engine cannot start a thread; nothing was written"))
        elif not is_wanted:
            self.fail(requests, _stopped())

    def dismiss_worker(self) -> None:
        """Drop what the worker has not got committed, so that nothing reopens the store after it has stopped."""
        with self.lock:
            self.worker = None
            dropped = self.queue.remove(lambda request: request.is_workers)
        self.fail(dropped, _stopped())

    def flush(self, timeout: float) -> bool:
        """Wait for the commits under way and for what was posted so far, and say whether they were done in time."""
        deadline = time.monotonic() + timeout
        with self.lock:
            turns = self._turns()
            requests = [*(each for turn in turns for each in turn.batch), *self.queue.requests]
            if self.queue.requests:
                self.wake_background(is_urgent=True)
            while not (all(each.is_done for each in requests) and set(turns).isdisjoint(self._turns())):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._wait(left)
        return True

    def _turns(self) -> list[Turn]:
        turn = self.turn
        return [turn, *self.stalled] if turn else self.stalled[:]

    def wake_background(self, is_urgent: bool) -> None:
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
                is_woken = self.posted.wait(_LINGER if is_busy else IDLE)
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
                if (split := self._await_batch(is_served, poll, own)) is None:
                    return
                turn = Turn(split[0], threading.get_ident(), time.monotonic(), own)
                # One statement with no call, as in `end_turn`.
                self.turn, self.queue.requests = turn, split[1]
                self.is_urgent = self.is_urgent and bool(self.queue.requests)
                if poll is not None:
                    poll.excluded = self.stalled_instances() | self.queue.backing_off(turn.began)
                    self._start_watchdog()
            # No sender's context variables may reach the guards of another's event.
            with self.settings.around_session():
                Context().run(self._take_turn, turn, poll)
        except BaseException:
            # Other senders must not take a commit that was cut short for a success.
            for request in turn.batch if turn and turn.decided_at is None else ():
                request.error = request.error or UnknownOutcomeError(_INTERRUPTED)
            raise
        finally:
            if turn is not None:
                self.end_turn(turn)

    def _await_batch(self, is_served: Callable[[], bool], poll: Poll | None, own: set[str] | None) -> _Split | None:
        while not is_served():
            now, pause = time.monotonic(), SHORTEST_WAIT
            if now < self.resume_at or len(self.stalled) >= MAX_STALLED:
                if poll is not None:
                    break
                pause = min(self.resume_at - now, pause) if now < self.resume_at else pause
            elif self.turn is None and (poll is not None or not self.waiting_polls):
                split = self._next_batch(now, own)
                if split[0] or poll is not None:
                    return split
                pause = self.queue.pause(now, pause)
            self.waiting_polls += poll is not None
            try:
                self._wait(pause)
            finally:
                self.waiting_polls -= poll is not None
        if poll is not None:
            self.settled.notify_all()  # callers may have been giving way to it
        return None

    def _next_batch(self, now: float, own: set[str] | None) -> _Split:
        busy = self.stalled_instances() if self.stalled else set()
        if own is not None and (others := self.queue.deciding(now) - own - busy):
            self.wake_background(is_urgent=True)
            if self.background_thread:
                return [], self.queue.requests
            busy |= others
        return self.queue.split(now, busy)

    def stalled_instances(self) -> set[str]:
        return {turn.stalled_on for turn in self.stalled if turn.stalled_on is not None}

    def end_turn(self, turn: Turn) -> None:
        """Settle the turn's requests. The watchdog does so first if a log handler holds the turn's own thread up."""
        with self.lock:
            if again := turn.again:
                for request in again if self.worker is None else ():
                    request.error = _stopped() if request.is_workers else request.error
                again = [each for each in again if self.worker is not None or not each.is_workers]
                kept = set(again)
                rest = [each for each in turn.batch if each not in kept]
                # One statement with no call, so that an interrupt cannot leave a request in both places, or in neither.
                turn.batch, turn.again, self.queue.requests[:0] = rest, (), again
                # Nobody may be waiting to commit those that were posted.
                if again:
                    self.wake_background(any(each.on_done for each in again))
            done = turn.batch
            for request in done:
                request.is_done = True
                if request.deadline is not None:
                    self.last_caller = turn.decided_at or turn.began
            turn.batch = []
            if self.turn is turn:
                self.turn = None
            elif turn in self.stalled:
                self.stalled.remove(turn)
            if self.waiters:
                self.settled.notify_all()
        _notify(done)

    def fail(self, requests: Sequence[Request], error: StoreError) -> None:
        with self.lock:
            for request in requests:
                request.error, request.is_done = error, True
            self.settled.notify_all()
        _notify(requests)


def _stopped() -> StoreError:
    return UnavailableError("the worker has stopped")


def _notify(requests: Sequence[Request]) -> None:
    for request in requests:
        if request.on_done:
            request.on_done(request)
