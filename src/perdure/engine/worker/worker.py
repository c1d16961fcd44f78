"""A worker: it starts what commits claim, enforces time limits, keeps leases alive, and stops in good order.

The thread that does the last three never waits for the database or for a user's function.
"""

import asyncio
import threading
import time

from perdure.engine.commit.batch import Commit
from perdure.engine.commit.committer import Committer
from perdure.engine.commit.requests import Renew, Visit
from perdure.engine.worker.event_loop import current_job
from perdure.engine.worker.health import Health
from perdure.engine.worker.jobs import Job
from perdure.engine.worker.poller import Fire, Poller
from perdure.engine.worker.slots import Slots
from perdure.errors import InstanceNotFoundError, UsageError
from perdure.processes import start_thread

# In seconds: how soon a running actor hears that another process stopped it, at the latest.
_RENEWAL_INTERVAL = 0.5
# In seconds: how long after its grace a worker still waits for its last reports to be committed.
_LAST_COMMIT = 1.0
_SPARSE = 0.005


class Worker:
    def __init__(
        self, committer: Committer, loop: asyncio.AbstractEventLoop | None, fire: Fire, polled: set[str]
    ) -> None:
        """`polled` has the definitions whose due transitions this process has polled before, and is added to."""
        self.committer = committer
        self.slots = slots = Slots(committer, loop)
        self.stop, self.fail, self.capacity = slots.stop, slots.fail, slots.capacity
        self.poller = Poller(slots, fire, polled)
        self.health = Health(slots)
        self.has_cut_off = False
        self.has_ended = threading.Event()
        self.thread: int | None = None
        self.renew_at = self.noticed_at = 0.0
        self.renewal_interval = min(_RENEWAL_INTERVAL, committer.settings.lease / 6000)

    def run(self, until_idle: bool) -> None:
        self.thread, self.slots.until_idle = threading.get_ident(), until_idle
        unlisten = None
        try:
            settings = self.committer.settings
            routed = (*(settings.only_functions or ()), *settings.exclude_functions)
            self.committer.catalog.warn_of_misspelt(settings.limits, routed)
            self.committer.worker = self
            unlisten = self.committer.store.listen(self.notice)
            self._start_poller()
            while True:
                self.slots.alarm.reset()
                if self.slots.is_stopping:
                    break
                self.slots.alarm.sleep(self.supervise())
            self.drain()
        finally:
            self.stop(0)
            try:
                deadline = time.monotonic() + _LAST_COMMIT
                self.committer.flush(_LAST_COMMIT)
                self.poller.has_ended.wait(deadline - time.monotonic())
            finally:
                self.committer.dismiss_worker()
                self.has_cut_off = bool(self.slots.jobs)
                for job in list(self.slots.jobs.values()):
                    job.abandon()
                if unlisten is not None:
                    unlisten()
                self.slots.threads.close()
                self.has_ended.set()
        if self.slots.error is not None:
            raise self.slots.error

    def _start_poller(self) -> None:
        if not start_thread("poller", self.poller.run):
            self.fail(UsageError("the worker cannot start a thread; this process has too many"))

    def take(self, commit: Commit) -> None:
        """A commit that ends after the worker has leaves its claims to run out."""
        if self.committer.worker is self:
            self.slots.take(commit)

    def replace_poller(self, thread: int) -> None:
        """If the poller's thread is the one that a user's function holds up, another takes its place."""
        if thread == self.poller.thread:
            self.poller = self.poller.successor()
            self._start_poller()

    def drain(self) -> None:
        """An idle worker drains too, since a sender's commit may have claimed work for it at the last moment."""
        while True:
            self.slots.alarm.reset()
            left = self.slots.stop_by - time.monotonic()
            if left <= 0 or self.slots.is_quiet(min(left, 0.1)):
                return
            self.slots.alarm.sleep(min(self.supervise(), left, 0.02))

    def await_end(self) -> None:
        """The wait has a bound, since a signal handler's own thread may hold what the worker needs in order to end."""
        self.has_ended.wait(min(self.slots.stop_by - time.monotonic() + 10 * _LAST_COMMIT, threading.TIMEOUT_MAX))

    @property
    def is_failing(self) -> bool:
        return bool(self.slots.error or (self.health.problem and not self.has_ended.is_set()))

    def is_own_job(self) -> bool:
        """Whether the caller is one of this worker's functions."""
        job = current_job.get()
        return isinstance(job, Job) and job.owner is self.slots

    def is_own_thread(self) -> bool:
        """Whether the worker's end would have to wait for the calling thread."""
        is_ours = threading.get_ident() in (self.thread, self.poller.thread) or self.committer.is_committing()
        return is_ours or self.is_own_job() or self.slots.loop.is_current()

    def notice(self, seconds: float, instance: str | None) -> None:
        """An idle worker goes straight for a lone instance. When more is coming, a poll takes it in batches."""
        if self.slots.is_stopping:
            return  # the listener outlives the worker for a moment, and must not reopen a closed store
        now, last = time.monotonic(), self.noticed_at
        self.noticed_at = now
        is_busy = self.slots.jobs or self.slots.has_backlog or now - last <= _SPARSE
        if instance is not None and not (seconds or is_busy or self.slots.settings.bounds):
            self.committer.post([Visit(instance)], is_urgent=True)
        elif seconds or self.slots.standby.hear():
            self.slots.poll_alarm.wake_by(now + seconds)

    def supervise(self) -> float:
        """Enforce time limits, renew leases and send progress. Returns the seconds until that is next needed."""
        now, jobs = time.monotonic(), list(self.slots.jobs.values())
        for job in jobs:
            job.time_out(now)
        if now >= self.renew_at:
            self.renew_at = now + self.renewal_interval
            self.renew(now, jobs)
        sends = [steps.send_due(now) for job in jobs if (steps := job.steps)]
        return min([self.renew_at, *sends, *(job.deadline or float("inf") for job in jobs)]) - now

    def renew(self, now: float, jobs: list[Job]) -> None:
        """A job that cannot go on is given back if it has not started, and otherwise left to lose its lease."""
        is_stuck = self.health.check(now, jobs)
        if is_stuck is None:
            self.slots.renewed = self.slots.jobs
        else:
            for job in filter(is_stuck, jobs):
                job.give_back()
            jobs = [job for job in jobs if not is_stuck(job)]
            self.slots.renewed = {job.claim.lease for job in jobs}
        due = [job for job in jobs if now - job.began >= self.renewal_interval / 2 and not job.is_renewing]
        if due:
            self.committer.post([_renewal(job) for job in due], is_urgent=True)


def _renewal(job: Job) -> Renew:
    def renewed(request: object) -> None:
        job.is_renewing = False
        if renewal.result is False or isinstance(renewal.error, InstanceNotFoundError):
            job.abandon()

    job.is_renewing = True
    renewal = Renew(job.claim.instance, job.claim.lease)
    renewal.on_done = renewed
    return renewal
