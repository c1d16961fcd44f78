"""Giving the instances that release 0.1.0 wrote the entries of their states, from their journals.

It is done when a query first needs them, in commits of a page each, so it can be cut short and taken up again.
"""

from collections.abc import Callable
from functools import partial

from perdure.engine.instance import entries, views
from perdure.engine.instance.catalog import Catalog
from perdure.engine.runtime import Runtime
from perdure.engine.store import search
from perdure.engine.store.base import Session
from perdure.engine.store.rows import PAGE_BYTES, Change, size_of
from perdure.engine.store.search import Position, Search

_PAGE = 200


def add_state_times(runtime: Runtime, session: Session, places: list[int]) -> None:
    """An instance that another transaction holds is left for a later query."""
    for place in places:
        after, is_done = None, False
        while not is_done:
            step = partial(_add_page, catalog=runtime.catalog, place=place, after=after)
            after = _take(step, runtime, session)
            is_done = after is None


def _take(step: Callable[[Session], Position | None], runtime: Runtime, session: Session) -> Position | None:
    """A query leaves no write in the caller's transaction, unless that transaction is in the way of any other."""
    if session.outside is None or session.may_block_writers:
        return runtime.read(step)
    with session.outside() as own:
        return step(own)


def _add_page(session: Session, catalog: Catalog, place: int, after: Position | None) -> Position | None:
    """Returns the position to go on from, if there may be more."""
    hits = {each.id: each for each in search.page(session, Search([place]), after, False, _PAGE)}
    changes, size, last = [], 0, next(reversed(hits), None)
    for row in session.load_all(hits):
        if row.place == place:
            times = entries.state_times(
                session, row, views.configuration_of(session, catalog, row.definition, row.frame)
            )
            timed = row._replace(place=-place, revision=row.revision + 1)
            changes.append(Change(timed, row.revision, list(entries.added(row.id, entries.time_values(times)))))
        if (size := size + size_of(row)) >= PAGE_BYTES:
            last = row.id
            break
    if changes:
        session.write(changes)
    return None if last is None else hits[last].position
