"""Requests that name their instance by a correlation key: looking it up, and what is done if no instance has it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from perdure.chart.problems import choices
from perdure.engine.commit import held
from perdure.engine.commit.requests import KeyMovedError, Refused, Request, SendEvent
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.correlation import digest_of
from perdure.engine.records import Key
from perdure.engine.settings import Settings
from perdure.engine.store import keys
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.errors import InstanceNotFoundError, PerdureError, UsageError
from perdure.logs import logger

_MAX_MOVES = 10
_FEW = 16

# Calls a query with a session.
Read = Callable[[Callable[[Session], Any]], Any]


def _refuse_undeclared(session: Session, catalog: Catalog, key: Key) -> None:
    """Of a chart that is not known yet, any key may be right."""
    current = catalog.current.get(str(key.chart))
    if current is None or key.name not in current.chart.correlation_keys:
        versions = catalog.versions(session, str(key.chart))
        names = {name for each in versions for name in each.chart.correlation_keys}
        if not versions:
            logger.warning("No chart %r is known yet, so its key %r cannot be checked", key.chart, key.name)
        elif key.name not in names:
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
    owners = keys.owners(session, {digest for pair in digests.values() for digest in pair}) if digests else {}
    for request, (digest, of_event) in digests.items():
        owner = owners.get(of_event) or owners.get(digest)
        request.instance = owner.instance if owner else ""


def _hold_or_refuse(session: Session, catalog: Catalog, settings: Settings, requests: Sequence[Request]) -> None:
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
        except DatabaseError:
            raise
        except PerdureError as error:
            request.error = error
    session.commit()


def _until_a_key_may_have_moved(requests: Iterable[Request]) -> Iterator[Request]:
    """Earlier requests may hand a key from one of their instances to another, and its event is then sent again.

    So the run ends before a request that could overtake that event at the new owner.
    """
    reached, old_owners = set[str](), set[str]()
    for request in requests:
        if request.instance in reached and old_owners - {request.instance}:
            return
        if request.key is not None and request.instance in reached:
            old_owners.add(request.instance)
        if not (isinstance(request, SendEvent) and request.queued):
            reached.add(request.instance)
        yield request


def submit(
    requests: Sequence[Request],
    read: Read,
    commit: Callable[[list[Request]], None],
    catalog: Catalog,
    settings: Settings,
) -> None:
    """The requests go in runs, so that they keep their order, and a key is found that an earlier one has set."""
    pending, moves, window = [each for each in requests if not each.is_done], Counter[Request](), len(requests)
    refused = Refused()
    try:
        while pending:
            read(partial(_look_up, requests=pending[:window]))
            is_found, group = next(groupby(pending[:window], lambda each: bool(each.instance)))
            run, moved = list(_until_a_key_may_have_moved(group) if is_found else group), []
            if is_found:
                commit(run)
                # An instance that a key was looked up to be may have been purged since.
                missed = [it for it in run if it.key and isinstance(it.error, KeyMovedError | InstanceNotFoundError)]
                moves.update(missed)
                moved = [each for each in missed if moves[each] < _MAX_MOVES]
            else:
                read(partial(_hold_or_refuse, catalog=catalog, settings=settings, requests=run))
            for request in run:
                request.is_done = True
            for request in moved:
                request.is_done, request.error, request.follows = False, None, None
            pending, window = moved + pending[len(run) :], 2 * len(run) + _FEW
            refused.note(run)
            pending = refused.stop_overtakers(pending)
    except DatabaseError as error:
        for request in pending:
            request.error, request.is_done = error, True
