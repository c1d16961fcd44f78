"""Telling whether a worker can still do the work that it takes."""

import logging
from collections import Counter
from collections.abc import Callable

from perdure.engine.commit.group import MAX_STALLED
from perdure.engine.worker.jobs import Job
from perdure.engine.worker.slots import Slots
from perdure.logs import logger
from perdure.processes import start_thread

# In seconds. A third of a lease, within these bounds, is how long a loop may be silent or all slots be stuck.
_LEAST_PATIENCE, _MOST_PATIENCE = 1.0, 10.0


class Health:
    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.patience = min(max(slots.settings.lease / 3000, _LEAST_PATIENCE), _MOST_PATIENCE)
        # Why the worker cannot work, if it cannot.
        self.problem: str | None = None
        # When all slots were first seen taken while other work waited, with the count of jobs taken by then.
        self.full_since: tuple[float, int] | None = None
        self.has_reported_full = False

    def check(self, now: float, jobs: list[Job]) -> Callable[[Job], bool] | None:
        """Look for a problem, and log its beginning and end. Returns what tells the jobs that cannot go on, if any."""
        slots, is_stuck = self.slots, None
        if slots.loop.silence() > self.patience:
            # The function that blocks the loop is working, as a slow plain function is.
            blocker = slots.loop.running_job()
            problem: str | None = "its event loop is blocked or closed"
            is_stuck = lambda job: job.is_on_loop and job is not blocker  # noqa: E731
        elif not slots.threads.submit():
            problem, is_stuck = "it cannot start a thread", lambda job: not (job.is_on_loop or job.has_started)
        else:
            problem = self._commit_problem() or self._slot_problem(now, jobs)
        slots.refuses_work = is_stuck is not None
        if problem != self.problem:
            self.problem = problem
            slots.poll_alarm.ring()
            if problem is None:
                _log(logging.WARNING, "The worker can work again")
            else:
                _log(logging.ERROR, "The worker cannot work, because %s", problem)
        return is_stuck

    def _commit_problem(self) -> str | None:
        committer = self.slots.committer
        if len(committer.stalled) >= MAX_STALLED:
            return f"{MAX_STALLED} guards, assignments or delays are hung"
        return "the database does not take its commits" if committer.is_down(self.patience) else None

    def _slot_problem(self, now: float, jobs: list[Job]) -> str | None:
        """Functions that wait in `result` are surely stuck. Others may only be slow, and so get one warning."""
        slots = self.slots
        if slots.is_stopping or not slots.has_backlog or slots.free_slots() > 0:
            self.full_since = None
        elif self.full_since is None or self.full_since[1] != slots.jobs_taken:
            self.full_since, self.has_reported_full = (now, slots.jobs_taken), False
        if self.full_since is None or now - self.full_since[0] < self.patience:
            return None
        count, fix = slots.settings.max_concurrent_jobs, "invoke that work as a child, or raise max_concurrent_jobs"
        if not jobs:
            return f"functions that have timed out still hold all {count} of its slots"
        if all(job.awaited_results for job in jobs):
            return f"all {count} of its slots wait for the results of other instances, whose work needs a slot; {fix}"
        if not self.has_reported_full:
            self.has_reported_full = True
            names = [name for name, _ in Counter(job.claim.tasks[0].name for job in jobs).most_common(3)]
            message = "None of the worker's %d slots has come free in %.0f seconds. If %s wait for queued work, %s"
            _log(logging.WARNING, message, count, now - self.full_since[0], " or ".join(map(repr, names)), fix)
        return None


def _log(level: int, message: str, *arguments: object) -> None:
    """A log handler may block, and the thread that checks also enforces time limits and renews leases."""
    if not start_thread("log", logger.log, level, message, *arguments):
        logger.log(level, message, *arguments)
