"""Holding the named limits across workers, with no lock that anyone waits for."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from perdure.engine.commit.requests import Finish, Request
from perdure.engine.commit.scheduler import Claim
from perdure.engine.store.base import Session


def free_those_of_locked(session: Session, requests: Iterable[Request]) -> None:
    """An attempt that has ended must not count against its limit for as long as its instance is locked."""
    for request in requests:
        if isinstance(request, Finish) and request.has_found_lock:
            session.release_permit(request.instance, request.lease)


def reserve(session: Session, claims: Iterable[Claim], limits: Mapping[str, int]) -> set[str]:
    """Count again under each limit's lock, which is thus held only for the write. Returns the instances refused."""
    wanted: dict[str, Counter[str]] = defaultdict(Counter)
    for claim in claims:
        if claim.limit is not None:
            wanted[claim.instance][claim.limit] += 1
    free, refused = Counter[str](), set()
    for name in sorted({name for names in wanted.values() for name in names}):
        if session.try_lock_name(name):
            free[name] = max(limits[name] - session.permits(name), 0)
    for id, names in wanted.items():
        if names <= free:
            free -= names
        else:
            refused.add(id)
    return refused
