"""The loop that looks for a worker's work in the database."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, count

from perdure.engine.commit.request_queue import backoff
from perdure.engine.commit.requests import Visit
from perdure.engine.scheduling import lanes, status
from perdure.engine.scheduling.records import Poll
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError, UnavailableError
from perdure.engine.store.rows import Lane
from perdure.engine.worker.presence import Presence
from perdure.engine.worker.served import ServedDefinitions
from perdure.engine.worker.slots import Slots
from perdure.logs import logger

# Fires the due schedules of some charts, unless the worker stops, and says whether none had to be left for later.
Fire = Callable[[list[str], Slots], bool]

# All in seconds. Stores do not notify of timers that are further off than the longest poll.
_SHORTEST_WAIT = 0.001
_POLL_WHEN_NOTIFIED = 1.0
_LONGEST_POLL = 60.0
_MEASURE_INTERVAL = 2.0
# A look that finds every key held is followed by a rest of this many times its length.
_REST = 40
_FAILURES_BEFORE_WARNING = 8


class Poller:
    """It has a thread of its own, because it waits for the database and runs guards, and either may hang."""

    def __init__(self, slots: Slots, fire: Fire, polled: set[str]) -> None:
        """`polled` has the definitions whose due transitions this process has polled before, and is added to."""
        self.slots = slots
        self.fire = fire
        self.polled = polled
        self.presence = Presence(slots.committer.store, slots.committer.catalog.current)
        self.committer = slots.committer
        self.settings = slots.settings
        self.alarm = slots.poll_alarm
        self.served = ServedDefinitions(slots.committer.catalog, slots.settings)
        self.is_replaced = False
        self.thread: int | None = None
        self.has_ended = threading.Event()
        # How many surveys in a row have failed, and how many rounds in a row have found nothing to do.
        self.failures = self.quiet_rounds = 0
        # The lanes in which the last poll found nothing that could start.
        self.held: set[Lane] = set()
        self.rest_until = self.measure_at = 0.0
        # What the last survey found, which tells an engine on virtual time when more is due.
        self.last_poll = Poll([], [])

    @property
    def is_wanted(self) -> bool:
        return not (self.is_replaced or self.slots.is_stopping)

    def successor(self) -> "Poller":
        self.is_replaced = True
        successor = Poller(self.slots, self.fire, self.polled)
        successor.presence = self.presence
        return successor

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
            # A poller that outlives its worker must not reopen a closed store.
            if not self.is_replaced and self.committer.worker is not None:
                self.presence.withdraw()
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
                    status.publish(
                        session, self.settings, [each.machine for each in list(catalog.known.values()) if each.works]
                    )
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
            report_in = self.presence.report(is_brief=self.slots.until_idle)
            if (pause := self.make_round()) is not None and not self.is_replaced:
                self.alarm.sleep(min(pause, report_in))

    def make_round(self) -> float | None:
        """Survey, and poll what that found. Returns the seconds to sleep, or `None` to go straight on."""
        slots, store = self.slots, self.committer.store
        slots.standby.begin_round()
        # Checked before the survey, which then sees all that the last job did.
        was_idle = slots.until_idle and slots.is_quiet(0.1) and not self.has_leased_transitions()
        try:
            with store.session() as session:
                taken = slots.jobs_taken
                slots.begin_survey()
                poll = self.last_poll = self.survey(session)
                was_idle = was_idle and not (slots.is_firing or slots.turns.pace.unused) and taken == slots.jobs_taken
                if was_idle and self.is_out_of_work(poll) and not self.served.awaits_leases(session):
                    slots.stop(float("inf"))
                    return None
                self.measure_limits(session)
        except DatabaseError as error:
            self.failures += 1
            if self.failures == _FAILURES_BEFORE_WARNING:
                logger.warning("The worker cannot reach the database, and goes on trying: %r", str(error))
            return backoff(self.failures + 2, 1.0)
        self.failures, due = 0, poll.due_definitions
        self.note_backlog(poll)
        # If no thread could be started to commit the worker's reports, this one has to.
        has_stranded = self.committer.background is None and bool(self.committer.queue.requests)
        if due or (poll.lanes and slots.free_slots() > 0) or has_stranded or slots.turns.pace.unused:
            self.served.foreign = None
            began = time.monotonic()
            self.committer.poll(poll)
            self.held = poll.held
            # Others leave a share unused for a worker that has a ticket, so that one must not rest.
            may_rest = not (poll.progress or self.settings.clock or slots.turns.pace.tickets.wanted)
            if may_rest and any(lane.kind == "keyed" for lane in poll.lanes):
                self.rest_until = began + min(_REST * (time.monotonic() - began), poll.next_due, _POLL_WHEN_NOTIFIED)
            if poll.progress:
                self.polled.update(due)
                self.quiet_rounds = 0
                slots.standby.win()
                return None
            if was_idle and taken == slots.jobs_taken and self.settings.clock and self.is_out_of_work(poll):
                slots.stop(float("inf"))
                return None
            self.note_backlog(poll)
        if not (poll.held or poll.is_crowded) and slots.free_slots() > 0:
            slots.standby.lose(has_seen_work=bool(due or poll.lanes))
        return min(poll.next_due, slots.standby.pause(self.pause(poll, was_idle)))

    def is_out_of_work(self, poll: Poll) -> bool:
        """A test's clock stands still, so work that waits only for a rate is then like a timer that is not due."""
        waits_for_time = self.settings.clock is not None and not poll.is_crowded
        return not poll.definitions and poll.held.issuperset(poll.lanes) and (waits_for_time or not poll.held)

    def note_backlog(self, poll: Poll) -> None:
        open = [it for it in poll.lanes if it.kind != "transitions" and (it.kind != "keyed" or it not in self.held)]
        self.slots.has_backlog, self.slots.has_ranked_backlog = bool(open), any(lane.kind != "row" for lane in open)
        self.slots.charts_in_backlog = {self.committer.catalog.known[lane.definition].machine.id for lane in open}
        effects = (lane for lane in (*poll.lanes, *poll.held) if lane.kind != "transitions")
        self.slots.lowest_waiting = min((lane.priority for lane in effects), default=math.inf)
        self.slots.awaits_permits = bool(poll.lanes or poll.is_crowded) or any(it.kind == "keyed" for it in poll.held)

    def pause(self, poll: Poll, was_idle: bool) -> float:
        """The seconds to sleep after a round that has changed nothing."""
        store = self.committer.store
        self.quiet_rounds += 1
        if not (poll.definitions or poll.lanes or poll.held):
            if store.notifies and not was_idle:
                return self.interval
            longest = self.interval
        else:
            # One locked instance that is due hides when the next one is, and no worker says that it has freed a permit.
            longest = min(self.interval, store.poll_interval)
            if (
                not (poll.definitions or poll.is_crowded)
                and poll.held.issuperset(poll.lanes)
                and poll.next_due < math.inf
            ):
                return longest  # A rate says when it allows more.
        # Work tends to come soon after other work.
        return min(longest, _SHORTEST_WAIT * 1.2 ** min(self.quiet_rounds, 100))

    def measure_limits(self, session: Session) -> None:
        if self.settings.telemetry and self.settings.bounds and time.monotonic() >= self.measure_at:
            from perdure.engine import telemetry

            self.measure_at = time.monotonic() + _MEASURE_INTERVAL
            for each in status.statuses(session, self.settings):
                telemetry.measure_limit(each.function, each.running, each.waiting)

    def has_leased_transitions(self) -> bool:
        """One may lead to the next under a new lease, which a survey would take for another worker's."""
        committer = self.committer
        with committer.lock:
            batches = [turn.batch for turn in (committer.turn, *committer.stalled) if turn]
            return any(isinstance(each, Visit) and each.lease for each in chain(committer.queue.requests, *batches))

    def survey(self, session: Session) -> Poll:
        """Find the work that this worker can do now, and have the schedules fired that are due."""
        slots, survey, catalog = self.slots, session.survey(), self.committer.catalog
        now = self.settings.clock.now() if self.settings.clock else survey.now
        poll = lanes.poll_for(
            session, survey, catalog, self.settings, slots.turns, partial(self.served.serves, session)
        )
        schedules = {chart: at for chart, at in survey.schedules.items() if not chart or chart in catalog.current}
        if not slots.is_firing and (due := [chart for chart, at in schedules.items() if at <= now]):
            slots.is_firing = True
            slots.threads.submit(lambda: self.fire_schedules(due))
        poll.next_due = min([poll.next_due, *((at - now) / 1000 for at in schedules.values() if at > now)])
        if (tickets := slots.turns.pace.tickets).wanted:
            waiting = {lane.function for lane in (*poll.lanes, *poll.held) if slots.free_slots() > 0}
            tickets.renew(session, waiting, now * 1000)
        self.leave_held_keys(poll)
        poll.untried = poll.due_definitions - self.polled
        return poll

    def leave_held_keys(self, poll: Poll) -> None:
        """Looking through keys that are all held is dear, so it is put off unless this worker has changed something."""
        if self.slots.has_news:
            self.slots.has_news, self.rest_until = False, 0.0
        elif (rest := self.rest_until - time.monotonic()) > 0:
            poll.held |= {lane for lane in poll.lanes if lane.kind == "keyed" and lane in self.held}
            poll.lanes, poll.next_due = [it for it in poll.lanes if it not in poll.held], min(poll.next_due, rest)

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
