"""The loop that looks for a worker's work in the database."""

import threading
import time
from itertools import chain, count
from typing import TYPE_CHECKING

from perdure.engine.alarm import Alarm
from perdure.engine.commit import HASH_LENGTH, Poll
from perdure.engine.request_queue import backoff
from perdure.engine.requests import Visit
from perdure.engine.store.base import DatabaseError, Session, UnavailableError
from perdure.logs import logger

if TYPE_CHECKING:
    from perdure.engine.worker import Worker

# All in seconds. Stores do not notify of timers that are further off than the longest poll.
_SHORTEST_WAIT = 0.001
_POLL_WHEN_NOTIFIED = 1.0
_LONGEST_POLL = 60.0
_FAILURES_BEFORE_WARNING = 8


class Poller:
    """It has a thread of its own, because it waits for the database and runs guards, and either may hang."""

    def __init__(self, worker: "Worker") -> None:
        self.worker = worker
        self.committer = worker.committer
        self.settings = worker.settings
        self.alarm = Alarm()
        self.thread: int | None = None
        self.has_ended = threading.Event()
        # How many surveys in a row have failed, and how many rounds in a row have found nothing to do.
        self.failures = self.quiet_rounds = 0

    @property
    def is_wanted(self) -> bool:
        return self.worker.poller is self and not self.worker.is_stopping

    @property
    def interval(self) -> float:
        store, given = self.committer.store, self.settings.poll_interval
        interval = given / 1000 if given is not None else _POLL_WHEN_NOTIFIED if store.notifies else store.poll_interval
        return min(interval, 0.01 if self.settings.clock else _LONGEST_POLL)

    def run(self) -> None:
        self.thread = threading.get_ident()
        try:
            self.store_definitions()
            self.serve()
        except BaseException as error:
            self.worker.fail(error)
        finally:
            self.has_ended.set()

    def store_definitions(self) -> None:
        catalog = self.committer.catalog
        for failures in count(3):
            self.alarm.reset()
            if not self.is_wanted:
                return
            try:
                with self.committer.store.session() as session:
                    for machine in catalog.current.values():
                        catalog.store(session, machine)
                return
            except UnavailableError as error:
                if failures == _FAILURES_BEFORE_WARNING:
                    logger.warning("The database is unavailable, and is being retried: %r", str(error))
                self.alarm.sleep(backoff(failures, 1.0))

    def serve(self) -> None:
        while True:
            self.alarm.reset()
            if not self.is_wanted:
                return
            if (pause := self.make_round()) is not None:
                self.alarm.sleep(pause)

    def make_round(self) -> float | None:
        """Survey, and poll what that found. Returns the seconds to sleep, or `None` to go straight on."""
        worker, store = self.worker, self.committer.store
        # Checked before the survey, which then sees all that the last job did.
        was_idle = worker.until_idle and worker.is_quiet(0.1) and not self.has_leased_transitions()
        try:
            with store.session() as session:
                taken = worker.jobs_taken
                poll, next_due = self.survey(session)
                was_idle = was_idle and not worker.is_firing and taken == worker.jobs_taken
                if was_idle and not (poll.definitions or poll.lanes or worker.scout.awaits_leases(session)):
                    worker.stop(float("inf"))
                    return None
        except DatabaseError as error:
            self.failures += 1
            if self.failures == _FAILURES_BEFORE_WARNING:
                logger.warning("The worker cannot reach the database, and goes on trying: %r", str(error))
            return backoff(self.failures + 2, 1.0)
        self.failures, worker.has_backlog = 0, bool(poll.lanes)
        # If no thread could be started to commit the worker's reports, this one has to.
        has_stranded = self.committer.background is None and bool(self.committer.queue.requests)
        if poll.definitions or (poll.lanes and worker.free_slots() > 0) or has_stranded:
            worker.scout.foreign = None
            self.committer.poll(poll)
            if poll.progress:
                worker.polled.update(poll.definitions)
                self.quiet_rounds = 0
                return None
        self.quiet_rounds += 1
        if store.notifies and not (poll.definitions or poll.lanes or was_idle):
            return min(next_due, self.interval)
        # Work tends to come soon after other work. And one locked instance that is due hides when the next one is.
        longest = min(self.interval, store.poll_interval) if poll.definitions or poll.lanes else self.interval
        return min(next_due, longest, _SHORTEST_WAIT * 1.2 ** min(self.quiet_rounds, 100))

    def has_leased_transitions(self) -> bool:
        """One may lead to the next under a new lease, which a survey would take for another worker's."""
        committer = self.committer
        with committer.lock:
            batches = [turn.batch for turn in (committer.turn, *committer.stalled) if turn]
            return any(isinstance(each, Visit) and each.lease for each in chain(committer.queue.requests, *batches))

    def survey(self, session: Session) -> tuple[Poll, float]:
        """The work that this worker can do now, and the seconds until more is due."""
        worker, survey = self.worker, session.survey()
        now = self.settings.clock.now() if self.settings.clock else survey.now
        wakes = {hash: at for hash, at in survey.wakes.items() if worker.scout.serves(session, hash)}
        lanes = [lane for lane in survey.lanes if worker.scout.serves(session, lane[:HASH_LENGTH])]
        charts = self.committer.catalog.current
        schedules = {chart: at for chart, at in survey.schedules.items() if not chart or chart in charts}
        if not worker.is_firing and (due := [chart for chart, at in schedules.items() if at <= now]):
            worker.is_firing = True
            worker.threads.submit(lambda: self.fire_schedules(due))
        next_due = min((at - now for at in (*wakes.values(), *schedules.values()) if at > now), default=float("inf"))
        definitions = [hash for hash, at in wakes.items() if at <= now]
        return Poll(definitions, lanes, set(definitions) - worker.polled), next_due / 1000

    def fire_schedules(self, charts: list[str]) -> None:
        worker = self.worker
        try:
            if not worker.fire(charts, lambda: worker.is_stopping):
                time.sleep(self.committer.store.poll_interval)
        except Exception:
            logger.exception("Schedules could not be fired, and will be tried again")
            time.sleep(1)
        worker.jobs_taken += 1
        worker.is_firing = False
        worker.poller.alarm.ring()
