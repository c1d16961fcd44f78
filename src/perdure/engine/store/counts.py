"""Overviews of a whole database. Counts and lists stop at a bound, so that they cost the same at any size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from perdure.engine.store.base import Session
from perdure.engine.store.rows import Lane, Place, Row

MAX_COUNT = 10_000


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
    return summed(each.tally for each in by_place)


def summed(given: Iterable[Tally]) -> Tally:
    tallies = list(given)
    oldest = min((each.oldest for each in tallies if each.oldest is not None), default=None)
    return Tally(sum(each.count for each in tallies), any(each.is_capped for each in tallies), oldest)


def _tally(session: Session, column: str, source: str, *values: int | str, has_times: bool = False) -> Tally:
    """Count along the index on `column`."""
    sql = f"SELECT count(*), min({column}) FROM (SELECT {column} FROM {{p}}{source} ORDER BY {column} LIMIT ?) AS few"
    [(count, first)] = session.query(sql, (*values, MAX_COUNT + 1))
    return Tally(min(count, MAX_COUNT), count > MAX_COUNT, first if has_times else None)


def by_place(session: Session, chart: str | None) -> list[PlaceCount]:
    """How many instances share each definition, status and state, and since when the first of them has."""
    return [
        PlaceCount(it, _tally(session, "entered_at", "instances WHERE place = ?", it.place, has_times=True))
        for it in session.places()
        if chart in (None, it.chart)
    ]


def incidents_by_place(session: Session) -> dict[int, Tally]:
    """If there are very many, the latest are counted, and every tally is capped."""
    sql = """SELECT place, count(*) FROM (
        SELECT place FROM {p}instances WHERE incident_at IS NOT NULL ORDER BY incident_at DESC LIMIT ?
    ) AS few GROUP BY place"""
    found = dict(session.query(sql, (MAX_COUNT + 1,)))
    is_capped = sum(found.values()) > MAX_COUNT
    return {place: Tally(min(count, MAX_COUNT), is_capped) for place, count in found.items()}


def overdue(session: Session, definition: str, now: int) -> Tally:
    """The instances that have a timer, a stored event or a retry which is due."""
    source = "instances WHERE definition = ? AND wake_at <= ?"
    return _tally(session, "wake_at", source, definition, now, has_times=True)


def waiting(session: Session, lane: Lane, now: int) -> Tally:
    table, time = ("instances", "ready_at") if lane.kind == "row" else ("waits", "due")
    return _tally(session, time, f"{table} WHERE lane = ? AND {time} <= ?", lane.text, now, has_times=True)


def definition_dates(session: Session, chart: str) -> dict[str, int]:
    """By hash, when each of a chart's definitions was first stored."""
    return dict(session.query("SELECT hash, stored_at FROM {p}definitions WHERE chart = ?", (chart,)))


def troubles(session: Session) -> tuple[Tally, Tally]:
    incidents = _tally(session, "incident_at", "instances WHERE incident_at IS NOT NULL")
    return incidents, _tally(session, "id", "dead_letters")


_MAX_CHILDREN_SORTED = 10_000
_CHILDREN = "SELECT id, status, entered_at, incident_at FROM {p}instances WHERE parent = ? LIMIT ?"


def latest_incidents(session: Session, limit: int) -> Iterator[Row]:
    sql = "SELECT id FROM {p}instances WHERE incident_at IS NOT NULL ORDER BY incident_at DESC LIMIT ?"
    return session.load_all(id for (id,) in session.query(sql, (limit,)))


def some_children(session: Session, parent: str, limit: int) -> Iterator[Row]:
    """Those with an incident, then the active ones from the longest wait, then those that failed, then the latest.

    If there are very many, they are chosen from some of them.
    """
    sql = f"""SELECT id FROM ({_CHILDREN}) AS few ORDER BY incident_at IS NULL, status <> 'active', status <> 'error',
        CASE status WHEN 'active' THEN entered_at ELSE -entered_at END, id LIMIT ?"""
    return session.load_all(id for (id,) in session.query(sql, (parent, _MAX_CHILDREN_SORTED, limit)))


class ChildCounts(NamedTuple):
    """If it `is_capped`, only some of the children were counted."""

    by_status: dict[str, int]
    incidents: int
    is_capped: bool


def children(session: Session, parent: str) -> ChildCounts:
    sql = f"SELECT status, count(*), count(incident_at) FROM ({_CHILDREN}) AS few GROUP BY status"
    found = session.query(sql, (parent, _MAX_CHILDREN_SORTED + 1))
    by_status = {status: count for status, count, _ in found}
    return ChildCounts(by_status, sum(each[2] for each in found), sum(by_status.values()) > _MAX_CHILDREN_SORTED)
