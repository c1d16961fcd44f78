"""Overviews of a whole database. Counts stop at a bound, so that they cost the same at any size."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from perdure.engine.instance import views
from perdure.engine.instance.catalog import Catalog
from perdure.engine.records import DeadLetter, Instance
from perdure.engine.store import lists
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Place

MAX_COUNT = 10_000
_MAX_LETTERS_SIZE = 32 << 20


@dataclass(frozen=True, slots=True)
class Tally:
    """If it `is_capped`, there are more than `count`. `oldest` is the earliest of their times."""

    count: int = 0
    is_capped: bool = False
    oldest: int | None = None


class PlaceCount(NamedTuple):
    place: Place
    tally: Tally


def total(by_place: Iterable[PlaceCount]) -> Tally:
    tallies = [each.tally for each in by_place]
    oldest = min((each.oldest for each in tallies if each.oldest is not None), default=None)
    return Tally(sum(each.count for each in tallies), any(each.is_capped for each in tallies), oldest)


def _capped(count: int, oldest: int | None = None) -> Tally:
    return Tally(min(count, MAX_COUNT), count > MAX_COUNT, oldest)


def by_place(session: Session, chart: str | None = None) -> list[PlaceCount]:
    """How many instances share each definition, status and state, and since when the first of them has."""
    return [
        PlaceCount(it, _capped(lists.count_in(session, it.place, MAX_COUNT + 1), lists.oldest_in(session, it.place)))
        for it in session.places()
        if chart in (None, it.chart)
    ]


def count_incidents(session: Session) -> Tally:
    return _capped(lists.count_incidents(session, MAX_COUNT + 1))


def count_dead_letters(session: Session) -> Tally:
    return _capped(lists.count_dead_letters(session, MAX_COUNT + 1))


def latest_incidents(session: Session, catalog: Catalog, limit: int) -> list[Instance]:
    return _outlines(session, catalog, lists.latest_incidents(session, limit))


def some_children(session: Session, catalog: Catalog, parent: str, limit: int) -> list[Instance]:
    """The active ones first, then the latest; chosen from `MAX_COUNT` of them, if there are more."""
    return _outlines(session, catalog, lists.some_children(session, parent, MAX_COUNT, limit))


def _outlines(session: Session, catalog: Catalog, ids: list[str]) -> list[Instance]:
    return [views.outline(session, catalog, row) for row in session.load_all(ids)]


def latest_dead_letters(session: Session, limit: int) -> list[DeadLetter]:
    return [views.dead_letter_of(*each) for each in lists.latest_dead_letters(session, limit, _MAX_LETTERS_SIZE)]
