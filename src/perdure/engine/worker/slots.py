"""The jobs that a worker has, and how many more it can take. All the worker's threads share this."""

import asyncio
import math
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import TypeVar

from perdure.core.calling import Callee
from perdure.durable import rules
from perdure.engine.commit.batch import Commit
from perdure.engine.commit.committer import Committer
from perdure.engine.commit.requests import Finish
from perdure.engine.scheduling.permits import next_lead
from perdure.engine.scheduling.records import Capacity, Claim, Turns
from perdure.engine.worker.alarm import Alarm
from perdure.engine.worker.event_loop import EventLoop
from perdure.engine.worker.jobs import Job
from perdure.engine.worker.standby import Standby
from perdure.engine.worker.threads import Threads

# In seconds.
_WAIT_FOR_STARTS = 0.01

Result = TypeVar("Result")


class Slots:
    job_class = Job

    def __init__(self, committer: Committer, loop: asyncio.AbstractEventLoop | None) -> None:
        self.committer = committer
        self.settings = settings = committer.settings
        self.on_emit = Callee(settings.on_emit) if settings.on_emit else None
        self.threads = Threads()
        self.loop = EventLoop(loop)
        self.jobs: dict[str, Job] = {}
        # The leases that commits renew: those of all jobs, unless some cannot go on.
        self.renewed: Container[str] = self.jobs
        # Jobs that timed out and whose functions still run.
        self.abandoned: set[Job] = set()
        # The recovered work that was started last: whether each is over, and until when it keeps other such work back.
        self.on_trial: list[tuple[Callable[[], bool], float]] = []
        self.name = secrets.token_hex(6)
        self.leases = count(1)
        # Firings of schedules count too. If it has changed, a survey may have missed what that work led to.
        self.jobs_taken = 0
        # These wake the thread that supervises, and the one that polls.
        self.alarm, self.poll_alarm = Alarm(), Alarm()
        self.standby = Standby()
        self.turns = Turns()
        # From the last survey: whether work may wait for a permit, and whether some that is ranked waits for a slot.
        self.awaits_permits = self.has_ranked_backlog = False
        # Whether a commit has filed work or freed a permit since then.
        self.has_news = False
        # The lowest priority that the last survey saw waiting.
        self.lowest_waiting = math.inf
        # By lease: the jobs of a higher priority whose ends no survey has seen, and their last reports.
        self.ended: dict[str, Claim] = {}
        self.last_reports: dict[str, Finish] = {}
        self.charts_in_backlog: set[str] = set()
        self.has_backlog = self.is_firing = self.until_idle = self.refuses_work = self.is_stopping = False
        self.stop_by = float("inf")
        self.error: BaseException | None = None

    def stop(self, grace: float) -> None:
        """A signal handler may call this."""
        self.stop_by = min(time.monotonic() + grace, self.stop_by)
        self.is_stopping = True
        self.alarm.ring()
        self.poll_alarm.ring()

    def fail(self, error: BaseException) -> None:
        """Stop, and have `run` raise the error."""
        self.error = self.error or error
        self.stop(0)

    def is_quiet(self, timeout: float) -> bool:
        """Whether no job runs and every report is committed. One that is claimed meanwhile may be over already."""
        taken = self.jobs_taken
        return not (self.jobs or self.is_firing) and self.committer.flush(timeout) and self.jobs_taken == taken

    def free_slots(self) -> int:
        """Hung functions may hold as many threads again as there are slots. Beyond that they count."""
        if self.is_stopping or self.refuses_work:
            return 0
        most = self.settings.max_concurrent_jobs
        return most - len(self.jobs) - max(len(self.abandoned) - max(most, 100), 0)

    def is_contested(self, chart: str) -> bool:
        """Whether work that is not simply later work of this chart waits for a slot."""
        others_wait = self.has_ranked_backlog or any(each != chart for each in self.charts_in_backlog)
        return others_wait and self.free_slots() <= 0

    def capacity(self, is_polling: bool) -> Capacity:
        # Half the slots are reserved for polls. Otherwise instances that always have more to do would keep them all.
        reserve = (self.settings.max_concurrent_jobs + 1) // 2 if self.has_backlog and not is_polling else 0
        takes_recovered = not (self.on_trial and self._unended_trials())
        count_slots = partial(self._count_slots, reserve)
        is_open = not self.has_ranked_backlog
        return Capacity(
            count_slots, self.new_lease, self.renewed, takes_recovered, self.turns, self.ended, is_open=is_open
        )

    def _count_slots(self, reserve: int) -> int:
        """Quick jobs are given a moment to end. An effect that finds no slot costs its instance one more write."""
        if len(self.jobs) > self.settings.max_concurrent_jobs // 4:
            self.threads.await_starts(_WAIT_FOR_STARTS)
        return self.free_slots() - reserve

    def _unended_trials(self) -> list[tuple[Callable[[], bool], float]]:
        now = time.monotonic()
        for ended in [each for each in self.on_trial if now > each[1] or each[0]()]:
            with suppress(ValueError):  # another thread has removed it
                self.on_trial.remove(ended)
        return self.on_trial

    def _put_on_trial(self, is_over: Callable[[], bool], losses: int) -> None:
        """Work that kills its worker must not take other recovered work down with it, time after time."""
        self.on_trial.append((is_over, time.monotonic() + 0.25 * 4**losses))

    @contextmanager
    def trial(self, losses: int) -> Iterator[bool]:
        """For recovered work that no commit claims. Says whether it may start, which it may only if it is alone."""
        is_over = threading.Event()
        self._put_on_trial(is_over.is_set, losses)
        try:
            # A commit that is under way may yet claim other recovered work.
            yield self.committer.flush(self.settings.time_slice) and len(self._unended_trials()) <= 1
        finally:
            is_over.set()

    def off_loop(self, call: Callable[[], Result]) -> Awaitable[Result]:
        return self.threads.run(call)

    def new_lease(self) -> str:
        # The last character keeps one lease's name from being the beginning of another's.
        return f"{self.name}{next(self.leases):x}."

    def take(self, commit: Commit) -> None:
        """Start what a commit claimed, and act on what it changed."""
        if self.has_backlog:  # The jobs have to know of this before the next survey does.
            waiting = {it.row.chart for it in commit.changes.values() if it.row.lane}
            self.charts_in_backlog = self.charts_in_backlog | waiting
        try:
            self._start_jobs(commit)
        except BaseException:
            # A sender's thread was interrupted. A job that never starts must not have its lease renewed for ever.
            for claim in commit.claims:
                if job := self.jobs.get(claim.lease):
                    job.give_back()
            raise
        self._act_on_changes(commit)

    def _start_jobs(self, commit: Commit) -> None:
        in_threads, on_loop = [], []
        for claim in commit.claims:
            job = self.jobs[claim.lease] = self.job_class(claim, self)
            self.jobs_taken += 1
            if losses := claim.tasks[0].losses:
                self._put_on_trial(partial(getattr, job, "is_over"), losses)
            if job.window:
                settings, pace = self.settings, self.turns.pace
                pace.lead = next_lead(pace.lead, job.window, settings.seconds(), most=settings.lease / 4000)
            job.is_on_loop = job.starts_on_loop
            if job.is_on_loop:
                on_loop.append(job.on_loop)
            else:
                in_threads.append(job.in_thread)
        for visit in commit.visits:
            if visit.losses:
                self._put_on_trial(partial(getattr, visit, "is_done"), visit.losses)
        if in_threads:
            self.threads.submit(*in_threads)
        if on_loop:
            self.loop.call(*on_loop)

    def _act_on_changes(self, commit: Commit) -> None:
        for instance in commit.instances.values():
            for task in instance.agenda.actors.loaded.values():
                if task.lease and (running := self.jobs.get(task.lease.name)) and not rules.is_wanted(instance, task):
                    running.stop()
        now, alarm = time.monotonic(), self.poll_alarm
        for change in commit.changes.values():
            row = change.row
            self.has_news = self.has_news or row.ready_at is not None or bool(change.removed)
            if row.lane is not None or (self.awaits_permits and change.removed):
                alarm.ring()
                continue
            if row.wake_at is not None:
                alarm.wake_by(now + (row.wake_at - commit.now) / 1000)
            if row.ready_at is not None:
                alarm.wake_by(now + (row.ready_at - commit.now) / 1000)
        if self.until_idle and not self.jobs:
            alarm.ring()

    def begin_survey(self) -> None:
        """It will see what the committed reports led to. One that waits for a locked instance keeps nothing back."""
        for lease, report in list(self.last_reports.items()):
            if report.is_done or report.conflicts or report.failures:
                self.ended.pop(lease, None)
                self.last_reports.pop(lease, None)

    def report(self, job: Job, reports: list[Finish]) -> None:
        if job.is_over and not job.was_used:
            self.turns.pace.give_up([job.claim.permit])
        if job.is_over and reports and job.claim.priority > self.lowest_waiting:
            self.ended[job.claim.lease], self.last_reports[job.claim.lease] = job.claim, reports[-1]
            reports[-1].on_done = lambda report: self.poll_alarm.ring()
        if reports:
            self.committer.post(reports)
        if job.is_over:
            del self.jobs[job.claim.lease]
            if self.is_stopping:
                self.alarm.ring()
            elif self.has_backlog or (self.until_idle and not self.jobs):
                self.poll_alarm.ring()
