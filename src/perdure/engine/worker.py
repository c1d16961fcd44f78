"""A worker: it starts what commits claim, enforces time limits, keeps leases alive, and stops in good order.

The thread that does the last three never waits for the database or for a user's function.
"""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Container
from itertools import count

from perdure.core.calling import Callee
from perdure.engine import dispatch
from perdure.engine.alarm import Alarm
from perdure.engine.commit import Commit
from perdure.engine.committer import Committer
from perdure.engine.dispatch import Hands
from perdure.engine.event_loop import EventLoop, current_job
from perdure.engine.health import Health
from perdure.engine.jobs import Job
from perdure.engine.poller import Poller
from perdure.engine.pool import Threads
from perdure.engine.requests import Finish, Renew, Visit
from perdure.engine.scout import Scout
from perdure.errors import UsageError
from perdure.processes import start_thread

# In seconds: how soon a running actor hears that another process stopped it, at the latest.
_TEND_INTERVAL = 0.5
# In seconds: how long after its grace a worker still waits for its last reports to be committed.
_LAST_COMMIT = 1.0
_SPARSE = 0.005

# Fires the due schedules of some charts, unless told to stop, and says whether none had to be left for later.
Fire = Callable[[list[str], Callable[[], bool]], bool]


class Worker:
    def __init__(
        self, committer: Committer, loop: asyncio.AbstractEventLoop | None, fire: Fire, polled: set[str]
    ) -> None:
        """`polled` has the definitions whose due transitions this process has polled before, and is added to."""
        self.fire = fire
        self.polled = polled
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
        self.probation: tuple[Job, float] | None = None
        self.name = secrets.token_hex(6)
        self.leases = count(1)
        # Firings count too. If it has changed, a survey may have missed what that work led to.
        self.jobs_taken = 0
        self.alarm = Alarm()
        self.has_backlog = self.is_firing = self.until_idle = False
        self.stop_by = float("inf")
        self.is_stopping = self.has_cut_off = False
        self.has_ended = threading.Event()
        self.error: BaseException | None = None
        self.thread: int | None = None
        self.tend_at = self.noticed_at = 0.0
        self.tend_interval = min(_TEND_INTERVAL, settings.lease / 6000)
        self.scout = Scout(committer.catalog, settings)
        self.poller = Poller(self)
        self.health = Health(self)

    def run(self, until_idle: bool) -> None:
        self.thread, self.until_idle = threading.get_ident(), until_idle
        unlisten = None
        try:
            self.committer.catalog.warn_of_misspelt(self.settings.limits)
            self.committer.worker = self
            unlisten = self.committer.store.listen(self.notice)
            self._start_poller()
            while True:
                self.alarm.reset()
                if self.is_stopping:
                    break
                self.alarm.sleep(self.tend())
            self.drain()
        finally:
            self.stop(0)
            try:
                deadline = time.monotonic() + _LAST_COMMIT
                self.committer.flush(_LAST_COMMIT)
                self.poller.has_ended.wait(deadline - time.monotonic())
            finally:
                self.committer.dismiss_worker()
                self.has_cut_off = bool(self.jobs)
                for job in list(self.jobs.values()):
                    job.abandon()
                if unlisten is not None:
                    unlisten()
                self.threads.close()
                self.has_ended.set()
        if self.error is not None:
            raise self.error

    def _start_poller(self) -> None:
        if not start_thread("poller", self.poller.run):
            self.fail(UsageError("the worker cannot start a thread; this process has too many"))

    def replace_poller(self, thread: int) -> None:
        """If the poller's thread is the one that a user's function holds up, another takes its place."""
        if thread == self.poller.thread:
            self.poller = Poller(self)
            self._start_poller()

    def stop(self, grace: float) -> None:
        """A signal handler may call this."""
        self.stop_by = min(time.monotonic() + grace, self.stop_by)
        self.is_stopping = True
        self.alarm.ring()
        self.poller.alarm.ring()

    def fail(self, error: BaseException) -> None:
        """Stop, and have `run` raise the error."""
        self.error = self.error or error
        self.stop(0)

    def drain(self) -> None:
        """An idle worker drains too, since a sender's commit may have claimed work for it at the last moment."""
        while True:
            self.alarm.reset()
            left = self.stop_by - time.monotonic()
            if left <= 0 or self.is_quiet(min(left, 0.1)):
                return
            self.alarm.sleep(min(self.tend(), left, 0.02))

    def is_quiet(self, timeout: float) -> bool:
        """Whether no job runs and every report is committed. One that is claimed meanwhile may be over already."""
        taken = self.jobs_taken
        return not (self.jobs or self.is_firing) and self.committer.flush(timeout) and self.jobs_taken == taken

    def is_own_job(self) -> bool:
        """Whether the caller is one of this worker's functions."""
        job = current_job.get()
        return isinstance(job, Job) and job.worker is self

    def is_own_thread(self) -> bool:
        """Whether the worker's end would have to wait for the calling thread."""
        is_ours = threading.get_ident() in (self.thread, self.poller.thread) or self.committer.is_committing()
        return is_ours or self.is_own_job() or self.loop.is_current()

    def notice(self, seconds: float, instance: str | None) -> None:
        """An idle worker goes straight for a lone instance. When more is coming, a poll takes it in batches."""
        if self.is_stopping:
            return  # the listener outlives the worker for a moment, and must not reopen a closed store
        now, last = time.monotonic(), self.noticed_at
        self.noticed_at = now
        if instance is not None and not seconds and now - last > _SPARSE and not (self.jobs or self.has_backlog):
            self.committer.post([Visit(instance)], is_urgent=True)
        else:
            self.poller.alarm.wake_by(now + seconds)

    def free_slots(self) -> int:
        """Hung functions may hold as many threads again as there are slots. Beyond that they count."""
        if self.is_stopping or self.health.refuses_work:
            return 0
        most = self.settings.max_concurrent_jobs
        return most - len(self.jobs) - max(len(self.abandoned) - max(most, 100), 0)

    def hands(self, is_polling: bool) -> Hands:
        # Half the slots are reserved for polls. Otherwise instances that always have more to do would keep them all.
        reserve = (self.settings.max_concurrent_jobs + 1) // 2 if self.has_backlog and not is_polling else 0
        trial = self.probation
        takes_recovered = trial is None or trial[0].is_over or time.monotonic() > trial[1]
        return Hands(lambda: self.free_slots() - reserve, self.new_lease, self.renewed, takes_recovered)

    def new_lease(self) -> str:
        # The last character keeps one lease's name from being the beginning of another's.
        return f"{self.name}{next(self.leases):x}."

    def take(self, commit: Commit) -> None:
        """Start what a commit claimed, and act on what it changed."""
        in_threads = []
        for claim in commit.claims if self.committer.worker is self else ():
            job = self.jobs[claim.lease] = Job(claim, self)
            self.jobs_taken += 1
            if losses := claim.tasks[0].losses:
                # Work that kills its worker must not take other recovered work down with it, time after time.
                self.probation = (job, job.began + 0.25 * 4**losses)
            if job.starts_on_loop:
                job.begin()
            else:
                in_threads.append(job.in_thread)
        if in_threads:
            self.threads.submit(*in_threads)
        for run in commit.runs.values():
            for task in run.agenda.actors.loaded.values():
                if task.lease in self.jobs and not dispatch.is_wanted(run, task) and (it := self.jobs.get(task.lease)):
                    it.stop()
        now, alarm = time.monotonic(), self.poller.alarm
        for change in commit.changes.values():
            row = change.row
            if row.lane is not None or (self.has_backlog and change.removed):
                alarm.ring()
            elif row.wake_at is not None:
                alarm.wake_by(now + (row.wake_at - commit.now) / 1000)
        if self.until_idle and not self.jobs:
            alarm.ring()

    def report(self, job: Job, reports: list[Finish]) -> None:
        if reports:
            self.committer.post(reports)
        if job.is_over:
            del self.jobs[job.claim.lease]
            if self.is_stopping:
                self.alarm.ring()
            elif self.has_backlog or (self.until_idle and not self.jobs):
                self.poller.alarm.ring()

    def tend(self) -> float:
        """Enforce time limits and renew leases. Returns the seconds until that is next needed."""
        now, jobs = time.monotonic(), list(self.jobs.values())
        for job in jobs:
            job.time_out(now)
        if now >= self.tend_at:
            self.tend_at = now + self.tend_interval
            self.renew(now, jobs)
        return min([self.tend_at, *(job.deadline or float("inf") for job in jobs)]) - now

    def renew(self, now: float, jobs: list[Job]) -> None:
        """A job that cannot go on is given back if it has not started, and otherwise left to lose its lease."""
        is_stuck = self.health.check(now, jobs)
        if is_stuck is None:
            self.renewed = self.jobs
        else:
            for job in filter(is_stuck, jobs):
                job.give_back()
            jobs = [job for job in jobs if not is_stuck(job)]
            self.renewed = {job.claim.lease for job in jobs}
        due = [job for job in jobs if now - job.began >= self.tend_interval / 2 and not job.is_renewing]
        if due:
            self.committer.post([_renewal(job) for job in due], is_urgent=True)


def _renewal(job: Job) -> Renew:
    def renewed(request: object) -> None:
        job.is_renewing = False
        if renewal.result is False:
            job.abandon()

    job.is_renewing = True
    renewal = Renew(job.claim.instance, job.claim.lease)
    renewal.on_done = renewed
    return renewal
