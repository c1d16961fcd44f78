"""The requests that wait for a commit, and which of them go into the next."""

import random
from collections.abc import Callable, Container

from perdure.engine.commit.requests import MAX_BATCH, Request

# After this many lost races a request's instance is locked before it is read.
LOCK_AFTER_CONFLICTS = 2
_LONGEST_CONFLICT_PAUSE = 0.05
_LONGEST_FAILURE_PAUSE = 5.0


def backoff(failures: int, longest: float) -> float:
    """The seconds to wait before another try."""
    return min(0.001 * (1 << min(failures, 20)), longest) * random.uniform(0.5, 1)


class RequestQueue:
    """First come, first served. It has no lock of its own."""

    def __init__(self) -> None:
        self.requests: list[Request] = []

    def split(self, now: float, busy: Container[str]) -> tuple[list[Request], list[Request]]:
        """The next batch, and the rest. No request is for a `busy` instance, or overtakes one of its own kind."""
        batch, rest, limit = list[Request](), list[Request](), MAX_BATCH
        held: set[tuple[str, bool]] = set()
        for request in self.requests:
            if request.batch_limit < limit and request.not_before <= now:
                limit = request.batch_limit
            # A long queue of callers must not let a worker's leases run out.
            has_room = len(batch) < limit or (request.is_bookkeeping and limit == MAX_BATCH)
            is_due = request.not_before <= now and request.instance not in busy
            if has_room and is_due and not (held and (request.instance, request.is_workers) in held):
                batch.append(request)
            else:
                held.add((request.instance, request.is_workers))
                rest.append(request)
        return batch, rest

    def pause(self, now: float, longest: float) -> float:
        """The seconds until a request that is backing off may be tried again."""
        return min([longest, *(each.not_before - now for each in self.requests if each.not_before > now)])

    def deciding(self, now: float) -> set[str]:
        """The instances with a request that is due and may run their guards."""
        return {each.instance for each in self.requests if each.may_decide and each.not_before <= now}

    def backing_off(self, now: float) -> set[str]:
        return {each.instance for each in self.requests if each.not_before > now}

    def remove(self, is_unwanted: Callable[[Request], bool]) -> list[Request]:
        removed, kept = list[Request](), list[Request]()
        for request in self.requests:
            (removed if is_unwanted(request) else kept).append(request)
        self.requests = kept
        return removed


def note_conflict(request: Request, now: float, took: float) -> None:
    """Another writer came first in a commit that `took` this many seconds."""
    request.conflicts, request.took = request.conflicts + 1, took
    if request.conflicts > LOCK_AFTER_CONFLICTS:
        request.not_before = now + backoff(request.conflicts - LOCK_AFTER_CONFLICTS, _LONGEST_CONFLICT_PAUSE)


def note_failure(request: Request, now: float) -> None:
    """The request failed in a commit of its own, and is tried again in one."""
    request.failures, request.batch_limit = request.failures + 1, 1
    request.not_before = now + backoff(request.failures + 5, _LONGEST_FAILURE_PAUSE)
