"""The loop that looks for a worker's work in the database."""

import threading
import time
from collections.abc import Callable
from itertools import chain, count

from perdure.engine.commit.request_queue import backoff
from perdure.engine.commit.requests import Visit
from perdure.engine.commit.scheduler import Poll
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError, UnavailableError
from perdure.engine.worker.served import ServedDefinitions
from perdure.engine.worker.slots import Slots
from perdure.logs import logger

# Fires the due schedules of some charts, unless the worker stops, and says whether none had to be left for later.
Fire = Callable[[list[str], Slots], bool]

# All in seconds. Stores do not notify of timers that are further off than the longest poll.
_SHORTEST_WAIT = 0.001
_POLL_WHEN_NOTIFIED = 1.0
_LONGEST_POLL = 60.0
_FAILURES_BEFORE_WARNING = 8


class Poller:
    """It has a thread of its own, because it waits for the database and runs guards, and either may hang."""

    def __init__(self, slots: Slots, fire: Fire, polled: set[str]) -> None:
        """`polled` has the definitions whose due transitions this process has polled before, and is added to."""
        self.slots = slots
        self.fire = fire
        self.polled = polled
        self.committer = slots.committer
        self.settings = slots.settings
        self.alarm = slots.poll_alarm
        self.served = ServedDefinitions(slots.committer.catalog, slots.settings)
        self.is_replaced = False
        self.thread: int | None = None
        self.has_ended = threading.Event()
        # How many surveys in a row have failed, and how many rounds in a row have found nothing to do.
        self.failures = self.quiet_rounds = 0

    @property
    def is_wanted(self) -> bool:
        return not (self.is_replaced or self.slots.is_stopping)

    def successor(self) -> "Poller":
        self.is_replaced = True
        return Poller(self.slots, self.fire, self.polled)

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
            self.slots.fail(error)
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
        while not self.is_replaced:
            self.alarm.reset()
            if not self.is_wanted:
                return
            if (pause := self.make_round()) is not None and not self.is_replaced:
                self.alarm.sleep(pause)

    def make_round(self) -> float | None:
        """Survey, and poll what that found. Returns the seconds to sleep, or `None` to go straight on."""
        slots, store = self.slots, self.committer.store
        # Checked before the survey, which then sees all that the last job did.
        was_idle = slots.until_idle and slots.is_quiet(0.1) and not self.has_leased_transitions()
        try:
            with store.session() as session:
                taken = slots.jobs_taken
                poll, next_due = self.survey(session)
                was_idle = was_idle and not slots.is_firing and taken == slots.jobs_taken
                if was_idle and not (poll.definitions or poll.lanes or self.served.awaits_leases(session)):
                    slots.stop(float("inf"))
                    return None
        except DatabaseError as error:
            self.failures += 1
            if self.failures == _FAILURES_BEFORE_WARNING:
                logger.warning("The worker cannot reach the database, and goes on trying: %r", str(error))
            return backoff(self.failures + 2, 1.0)
        self.failures, slots.has_backlog = 0, bool(poll.lanes)
        # If no thread could be started to commit the worker's reports, this one has to.
        has_stranded = self.committer.background is None and bool(self.committer.queue.requests)
        if poll.definitions or (poll.lanes and slots.free_slots() > 0) or has_stranded:
            self.served.foreign = None
            self.committer.poll(poll)
            if poll.progress:
                self.polled.update(poll.definitions)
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
        slots, survey = self.slots, session.survey()
        now = self.settings.clock.now() if self.settings.clock else survey.now
        wakes = {hash: at for hash, at in survey.wakes.items() if self.served.serves(session, hash)}
        lanes = [lane for lane in survey.lanes if self.served.serves(session, lane.definition)]
        charts = self.committer.catalog.current
        schedules = {chart: at for chart, at in survey.schedules.items() if not chart or chart in charts}
        if not slots.is_firing and (due := [chart for chart, at in schedules.items() if at <= now]):
            slots.is_firing = True
            slots.threads.submit(lambda: self.fire_schedules(due))
        next_due = min((at - now for at in (*wakes.values(), *schedules.values()) if at > now), default=float("inf"))
        definitions = [hash for hash, at in wakes.items() if at <= now]
        return Poll(definitions, lanes, set(definitions) - self.polled), next_due / 1000

    def fire_schedules(self, charts: list[str]) -> None:
        slots = self.slots
        try:
            if not self.fire(charts, slots):
                time.sleep(self.committer.store.poll_interval)
        except Exception:
            logger.exception("Schedules could not be fired, and will be tried again")
            time.sleep(1)
        slots.jobs_taken += 1
        slots.is_firing = False
        self.alarm.ring()
