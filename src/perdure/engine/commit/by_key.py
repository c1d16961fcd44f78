"""Requests that name their instance by a correlation key: looking it up, and what is done if no instance has it."""

from collections.abc import Callable, Sequence
from typing import Any

from perdure.chart.problems import choices
from perdure.engine.commit import held
from perdure.engine.commit.requests import KeyMovedError, Request, SendEvent
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.correlation import digest_of
from perdure.engine.records import Key
from perdure.engine.settings import Settings
from perdure.engine.store import keys
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.errors import InstanceNotFoundError, PerdureError, UsageError

_MAX_MOVES = 10

# Calls a query with a session.
Read = Callable[[Callable[[Session], Any]], Any]


def _refuse_undeclared(session: Session, catalog: Catalog, key: Key) -> None:
    """Of a chart that is not known yet, any key may be right."""
    current = catalog.current.get(str(key.chart))
    if current is None or key.name not in current.chart.correlation_keys:
        versions = catalog.versions(session, str(key.chart))
        names = {name for each in versions for name in each.chart.correlation_keys}
        if versions and key.name not in names:
            fix = choices(key.name, names) or f"declare it as correlation_keys: {{{key.name}: context.{key.name}}}"
            raise UsageError(f"chart {key.chart!r} has no correlation key {key.name!r}; {fix}")


def _not_found(key: Key) -> InstanceNotFoundError:
    return InstanceNotFoundError(f"no live instance has the key {key}")


def id_of(session: Session, catalog: Catalog, given: str | Key) -> str:
    """Raises `InstanceNotFoundError` for a key that no instance has."""
    if isinstance(given, str):
        return given
    for owner in keys.owners(session, [digest_of(given)]).values():
        return owner.instance
    _refuse_undeclared(session, catalog, given)
    raise _not_found(given)


def _look_up(session: Session, requests: Sequence[Request]) -> None:
    """Set the instance of each, or "" if there is none. A repeat goes to the instance that took the first."""
    digests = {each: (digest_of(each.key), digest_of(each.key, each.event_id)) for each in requests if each.key}
    owners = keys.owners(session, {digest for pair in digests.values() for digest in pair})
    having_held = keys.having_held(session, owners) if owners else set()
    for request, (digest, of_event) in digests.items():
        owner = owners.get(of_event) or owners.get(digest)
        request.instance = owner.instance if owner else ""
        request.held = (digest, owners[digest].since) if digest in having_held else None


def _hold_or_refuse(
    session: Session, catalog: Catalog, settings: Settings, requests: Sequence[Request], anonymous: set[Request]
) -> None:
    if any(isinstance(each, SendEvent) and each.hold is not None for each in requests):
        session.lock(())
    now = settings.now(session)
    for request in requests:
        assert request.key and isinstance(request, SendEvent)
        request.error = None
        try:
            _refuse_undeclared(session, catalog, request.key)
            if request.hold is None:
                raise _not_found(request.key)
            chart = str(request.key.chart)
            if chart in catalog.current:  # The sender hears of a misfit now, and not by a dead letter.
                adapter = settings.adapters.get(chart)
                catalog.current[chart].accept(adapter.adapt(request.event) if adapter else request.event)
            request.result = held.store(session, request, request.key, now)
            if request in anonymous:
                request.result.outcome = "waiting"
        except DatabaseError:
            raise
        except PerdureError as error:
            request.error = error
    session.commit()


def submit(
    requests: Sequence[Request],
    read: Read,
    commit: Callable[[list[Request]], None],
    catalog: Catalog,
    settings: Settings,
) -> None:
    """Keys that nobody has are looked up again after the other requests, since those may have set them."""
    pending, moves = [each for each in requests if not each.is_done], 0
    try:
        while pending:
            read(lambda session: _look_up(session, pending))  # noqa: B023
            if not (ready := [each for each in pending if each.instance]):
                break
            commit(ready)
            # An instance that a key was looked up to be may have been purged since.
            moved = [it for it in ready if it.key and isinstance(it.error, KeyMovedError | InstanceNotFoundError)]
            moves, finished = moves + bool(moved), set(ready)
            for request in moved if moves < _MAX_MOVES else ():
                request.is_done, request.error, request.follows = False, None, None
                finished.remove(request)
            pending = [each for each in pending if each not in finished]
        if pending:
            anonymous: set[Request] = {
                it for it in pending if isinstance(it, SendEvent) and it.hold is not None and held.name(it)
            }
            read(lambda session: _hold_or_refuse(session, catalog, settings, pending, anonymous))
    except DatabaseError as error:
        for request in pending:
            request.error = error
    for request in pending:
        request.is_done = True
