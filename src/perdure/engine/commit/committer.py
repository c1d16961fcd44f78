"""Making the commits of one process, and deciding what becomes of requests that did not get through."""

import math
import os
import time
from collections.abc import Callable, Collection
from typing import TypeVar

from perdure.engine.commit import reporting, watchdog
from perdure.engine.commit.batch import Commit
from perdure.engine.commit.group import Claimant, GroupCommit, Turn
from perdure.engine.commit.recent import Recent
from perdure.engine.commit.request_queue import LOCK_AFTER_CONFLICTS, backoff, note_conflict, note_failure
from perdure.engine.commit.requests import MAX_BATCH, Request, Visit
from perdure.engine.instance.catalog import Catalog
from perdure.engine.scheduling.records import Poll
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session, Store
from perdure.engine.store.errors import DatabaseError, LockedError, UnavailableError, UnknownOutcomeError, UnusableError
from perdure.errors import StoreError
from perdure.logs import logger
from perdure.processes import exit_if_forked

# A poll that changes this many instances is followed by another at once.
_MANY = 16
_OUTAGES_BEFORE_WARNING = 8

Result = TypeVar("Result")


class Committer(GroupCommit):
    _start_watchdog = watchdog.start

    def __init__(self, store: Store, catalog: Catalog, settings: Settings) -> None:
        super().__init__(settings)
        self.store = store
        self.catalog = catalog
        self.pid = os.getpid()
        self.recent = Recent()

    def batch_size(self) -> int:
        """A working process claims effects in the commit that makes them, as long as it has slots for them."""
        return min(max(self.settings.max_concurrent_jobs, 100), MAX_BATCH) if self.worker else MAX_BATCH

    def deadline(self) -> float:
        return time.monotonic() + self.settings.store_timeout / 1000

    def read(self, query: Callable[[Session], Result], seconds: float = math.inf) -> Result:
        failures, deadline = 0, min(self.deadline(), time.monotonic() + seconds)
        while True:
            try:
                with self.settings.around_session(), self.store.session(timeout=deadline - time.monotonic()) as session:
                    return query(session)
            except UnavailableError:
                failures += 1
                if (left := deadline - time.monotonic()) <= 0:
                    raise
                time.sleep(min(backoff(failures + 2, 1.0), left))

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
            capacity = worker.capacity(poll is not None) if worker else None
            if capacity and capacity.turns.pace.unused:
                with self.store.session(timeout=deadline - turn.began) as session:
                    capacity.turns.pace.cancel_unused(session)
            with self.store.session(timeout=deadline - turn.began) as session:
                if contested:
                    session.lock_limit += 2 * slowest
                commit = turn.commit = Commit(
                    session, self.catalog, self.settings, capacity, poll, self.recent, self.pid
                )
                commit.perform(batch, contested, turn.own)
        except BaseException as error:
            exit_if_forked(self.pid, error)
            if commit and commit.is_writing:
                commit.give_up_bookings(commit.changes)
            self._recover(turn, error)
            if not isinstance(error, Exception):
                raise
        else:
            self._follow_up(turn, commit, worker)

    def _follow_up(self, turn: Turn, commit: Commit, worker: Claimant | None) -> None:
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


def _visits(turn: Turn, ids: Collection[str]) -> list[Request]:
    """Requests that stand for polled instances, so that those are retried as any other is."""
    named = {each.instance for each in turn.batch}
    return [Visit(id) for id in sorted(ids) if id not in named]
