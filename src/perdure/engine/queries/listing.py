"""Listing the instances of a selection a page at a time, and counting them."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from perdure.engine import sortable
from perdure.engine.arguments import identifier, whole
from perdure.engine.instance import views
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.pages import Pages
from perdure.engine.instance.snapshots import consistently
from perdure.engine.queries.selection import Selection
from perdure.engine.records import Instance
from perdure.engine.store import search
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row
from perdure.engine.store.search import Hit, Position
from perdure.errors import InstanceNotFoundError, UsageError

View = Callable[[Session, Catalog, Row], Instance]


def _cursor(field: str, hit: Hit) -> str:
    """That of a list in the order of a field. In the order of age, the time stands before the colon."""
    return f"{field}.{urlsafe_b64encode(hit.value.encode()).decode().rstrip('=')}:{hit.id}"


def _position(cursor: Any, field: str | None) -> Position:
    head, _, id = str(cursor).partition(":")
    name, _, value = head.partition(".")
    with suppress(ValueError):
        if id and field is None and len(head) < 18:
            return sortable.of_moment(int(head)), identifier(id, "a cursor")
        if id and name == field and sortable.is_sortable(text := urlsafe_b64decode(f"{value}==").decode()):
            return text, identifier(id, "a cursor")
    raise UsageError(f"after must be the cursor of an instance from a list in the same order, not {cursor!r:.60}")


def _viewed(session: Session, selection: Selection, view: View, hit: Hit, row: Row) -> Instance | None:
    """`None` if the instance has changed since it was found, so that it no longer belongs there."""
    catalog, settings = selection.catalog, selection.runtime.settings
    if row.version != hit.version:
        loaded = LoadedInstance(
            Pages(session, row), catalog.get(session, row.definition), settings, settings.now(session)
        )
        if selection.value_of(loaded) != hit.value:
            return None
    instance = view(session, catalog, row)
    if selection.field is None and hit.entered_at == instance.entered_at:
        return instance
    return replace(instance, entered_at=hit.entered_at, _cursor=selection.field and _cursor(selection.field, hit))


def select(
    selection: Selection,
    after: str | None = None,
    limit: int = 100,
    view: View = views.described,
    gives_up: Callable[[int], bool] = lambda rows: False,
) -> Callable[[Session], Iterator[Instance]]:
    """Give the query. It reads each instance only when that is asked for."""
    whole(limit, "limit")

    def query(session: Session) -> Iterator[Instance]:
        searches, left = selection.searches(session), limit
        position = None if after is None else _position(after, selection.field)
        # One that moves between the reads is left out. Others take its room, since a short page means the end.
        while room := left:
            found = [
                hit
                for each in searches
                for hit in search.page(session, each, position, selection.is_descending, room, gives_up)
            ]
            found = sorted(found, reverse=selection.is_descending)[:room]
            hits = {each.id: each for each in found}
            for row in session.load_all(hits):
                with suppress(InstanceNotFoundError):
                    if instance := consistently(session, row, partial(_viewed, session, selection, view, hits[row.id])):
                        left -= 1
                        yield instance
            if len(found) < room:
                return
            position = found[-1].position

    return query


def count(session: Session, selection: Selection) -> int:
    return sum(search.count(session, each) for each in selection.searches(session, is_ordered=False))


def outlines(selection: Selection, after: str | None = None, limit: int = 100) -> list[Instance]:
    """As `Engine.list`, but with no contexts, so that large ones cost nothing."""
    return selection.runtime.read_all(select(selection, after, limit, views.outline))
