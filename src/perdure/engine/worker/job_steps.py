"""The steps and the progress of one attempt, on their way to the database."""

import os
import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from perdure.core.effect_info import NoSteps, StepStore
from perdure.engine.commit.committer import Committer
from perdure.engine.commit.step_requests import AddProgress, SaveStep
from perdure.engine.instance import steps
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.scheduling.records import Claim
from perdure.engine.worker.alarm import Alarm
from perdure.errors import ConflictError, DataError, InstanceNotFoundError, StoreError, UsageError

Result = TypeVar("Result")

# In seconds. All of a worker's progress is sent at the same moments, so that it shares commits.
_INTERVAL = 0.025
# How much progress may be on its way before a function has to wait, and what an item costs beside its text.
MAX_UNSTORED, _ITEM_COST = 1 << 20, 60


class StepsOwner(Protocol):
    committer: Committer
    # It wakes the thread that calls `send_due`.
    alarm: Alarm

    def off_loop(self, call: Callable[[], Result]) -> Awaitable[Result]: ...


class JobSteps(StepStore):
    def __init__(self, claim: Claim, task: StoredTask, owner: StepsOwner) -> None:
        self.place, self.attempt, self.owner = (claim.instance, claim.lease, task.id), task.attempts or 1, owner
        self.instance, self.effect_id = claim.instance, task.id
        # By name, the numbers of the stored steps. They are read when the first is asked for.
        self.numbers: dict[str, int] | None = None if task.steps else {}
        self.last, self.has_earlier_progress = None, task.reported is not None
        self.changed = threading.Condition()
        self.unsent: list[str] = []
        self.sender = self.count_sent = self.size_unstored = 0
        self.send_at = float("inf")
        self.is_over = False

    def find(self, name: str) -> str | None:
        read = self.owner.committer.read
        if os.getpid() != self.owner.committer.pid:
            return NoSteps().find(name)
        if self.is_over:
            raise _too_late(name)
        if self.numbers is None:
            self.numbers = read(lambda session: dict(steps.names(session, self.instance, self.effect_id)))
        if (number := self.numbers.get(name)) is None:
            if len(self.numbers) >= steps.MAX_STEPS:
                raise DataError(f"a function may have {steps.MAX_STEPS:,} steps; use a fan-out, or larger steps")
            return None
        if (text := read(lambda session: steps.result(session, self.instance, self.effect_id, number))) is None:
            raise _too_late(name)
        return text

    def save(self, name: str, result: str) -> None:
        """Another thread commits, since the function's own may be an event loop's, or be inside a transaction."""
        committer, request, is_done = self.owner.committer, SaveStep(*self.place), threading.Event()
        if committer.is_committing():
            raise UsageError("a guard, assignment, delay or log handler cannot store a step")
        request.name, request.text = name, result
        request.deadline, request.on_done = committer.deadline(), lambda _: is_done.set()
        if not self.is_over:
            committer.post([request], is_urgent=True)
            is_done.wait()
        if isinstance(request.error, InstanceNotFoundError) or (number := request.outcome()) is None:
            self.is_over = True
            raise _too_late(name)
        assert self.numbers is not None
        self.numbers[name] = number

    async def off_loop(self, call: Callable[[], Result]) -> Result:
        return await self.owner.off_loop(call)

    def last_progress(self) -> str | None:
        if self.last is None and self.has_earlier_progress:
            return self.owner.committer.read(lambda it: steps.last_progress(it, self.instance, self.effect_id))
        return self.last

    def report(self, progress: str) -> None:
        if os.getpid() != self.owner.committer.pid:
            return  # A process that the function has forked has no worker.
        with self.changed:
            if self.size_unstored >= MAX_UNSTORED:
                self._await_room()
            if not self.is_over:
                self.last = progress
                self.unsent.append(progress)
                self.size_unstored += len(progress) + _ITEM_COST
                if len(self.unsent) == 1:
                    self.send_at = (time.monotonic() // _INTERVAL + 1) * _INTERVAL
                    self.owner.alarm.wake_by(self.send_at)

    def _await_room(self) -> None:
        self._send(is_urgent=True)
        seconds = self.owner.committer.settings.store_timeout / 1000
        if not self.changed.wait_for(lambda: self.size_unstored < MAX_UNSTORED or self.is_over, max(seconds, 1)):
            raise StoreError("the database has not taken this attempt's earlier progress")

    def send_due(self, now: float) -> float:
        """Returns when to call again."""
        if self.send_at <= now:
            with self.changed:
                self._send(is_urgent=True)
        return self.send_at

    def close(self) -> None:
        """Call this before the attempt's end is posted, so that its last progress is still under its lease."""
        with self.changed:
            self._send(is_urgent=False)
            self.is_over = True
            self.changed.notify_all()

    def _send(self, is_urgent: bool) -> None:
        self.send_at = float("inf")
        if self.unsent:
            request = AddProgress(*self.place)
            request.attempt, request.before, request.items = self.attempt, self.count_sent, self.unsent
            request.sender = self.sender = self.sender or secrets.randbits(48)
            request.on_done = lambda _: self._stored(request.items)
            self.count_sent, self.unsent = self.count_sent + len(self.unsent), []
            self.owner.committer.post([request], is_urgent)

    def _stored(self, items: list[str]) -> None:
        with self.changed:
            self.size_unstored -= sum(map(len, items)) + _ITEM_COST * len(items)
            self.changed.notify_all()


def _too_late(name: str) -> ConflictError:
    return ConflictError(f"the step {name!r} cannot be stored, since its attempt has ended or has lost its lease")
