"""Overviews of a whole database. Each query reads a bounded stretch of an index, however many instances there are."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from perdure.engine import views
from perdure.engine.catalog import Catalog
from perdure.engine.records import DeadLetter, Instance
from perdure.engine.store.base import Place, Row, Session

MAX_COUNT = 10_000
_MAX_LETTERS_SIZE = 32 << 20


@dataclass(frozen=True, slots=True)
class Tally:
    """If it `is_capped`, there are more than `count`. `oldest` is the earliest of their times."""

    count: int = 0
    is_capped: bool = False
    oldest: int | None = None


class Crowd(NamedTuple):
    place: Place
    tally: Tally


def total(crowds: Iterable[Crowd]) -> Tally:
    tallies = [each.tally for each in crowds]
    oldest = min((each.oldest for each in tallies if each.oldest is not None), default=None)
    return Tally(sum(each.count for each in tallies), any(each.is_capped for each in tallies), oldest)


def _tally(session: Session, column: str, source: str, *values: int) -> Tally:
    sql = f"SELECT count(*) FROM (SELECT {column} FROM {{p}}{source} ORDER BY {column} LIMIT ?) AS few"
    [(count,)] = session.query(sql, (*values, MAX_COUNT + 1))
    return Tally(min(count, MAX_COUNT), count > MAX_COUNT)


def crowds(session: Session, chart: str | None = None) -> list[Crowd]:
    """How many instances share each definition, status and state, and since when the first of them has."""
    found = []
    for place in session.places():
        if chart in (None, place.chart):
            tally = _tally(session, "entered_at", "instances WHERE place = ?", place.place)
            [(oldest,)] = session.query("SELECT min(entered_at) FROM {p}instances WHERE place = ?", (place.place,))
            found.append(Crowd(place, Tally(tally.count, tally.is_capped, oldest)))
    return found


def count_incidents(session: Session) -> Tally:
    return _tally(session, "incident_at", "instances WHERE incident_at IS NOT NULL")


def count_dead_letters(session: Session) -> Tally:
    return _tally(session, "id", "dead_letters")


def latest_incidents(session: Session, catalog: Catalog, limit: int) -> list[Instance]:
    sql = "SELECT id FROM {p}instances WHERE incident_at IS NOT NULL ORDER BY incident_at DESC LIMIT ?"
    return _instances(session, catalog, session.load_all(id for (id,) in session.query(sql, (limit,))))


def some_children(session: Session, catalog: Catalog, parent: str, limit: int) -> list[Instance]:
    """The active ones first, then the latest; chosen from `MAX_COUNT` of them, if there are more."""
    sql = """SELECT id FROM (SELECT id, status, entered_at FROM {p}instances WHERE parent = ? LIMIT ?) AS few
        ORDER BY status <> 'active', entered_at DESC, id LIMIT ?"""
    ids = [id for (id,) in session.query(sql, (parent, MAX_COUNT, limit))]
    return _instances(session, catalog, session.load_all(ids))


def _instances(session: Session, catalog: Catalog, rows: Iterable[Row]) -> list[Instance]:
    return [views.outline(session, catalog, row) for row in rows]


def latest_dead_letters(session: Session, limit: int) -> list[DeadLetter]:
    sql = "SELECT instance, id, at, body FROM {p}dead_letters ORDER BY id DESC LIMIT ?"
    return [views.dead_letter_of(*each) for each in session.page(sql, (limit,), ["body"], _MAX_LETTERS_SIZE)]
