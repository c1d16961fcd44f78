"""The queries of schedules and delayed events."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perdure.engine.store.base import Session

_SELECT = "SELECT name, chart, due, body FROM {p}schedules"


class Found(NamedTuple):
    name: str
    due: int
    body: str


class Move(NamedTuple):
    """A schedule as it was read, and what it is to become. With no `next_due` it ends."""

    name: str
    due: int
    body: str
    next_due: int | None
    next_body: str


def _found(session: Session, rows: list[tuple[str, str, int, str]]) -> list[Found]:
    return [Found(name, due, body) for name, _, due, body in session.decrypted("schedules", rows)]


def find(session: Session, name: str) -> Found | None:
    return next(iter(_found(session, session.query(f"{_SELECT} WHERE name = ?", (name,)))), None)


def following(session: Session, after: str, limit: int) -> Iterator[Found]:
    sql = f"{_SELECT} WHERE name > ? ORDER BY name LIMIT ?"
    while limit > 0 and (page := _found(session, session.page(sql, (after, limit), ["body"]))):
        yield from page
        after, limit = page[-1].name, limit - len(page)


def due(session: Session, chart: str, now: int, after: tuple[int, str], limit: int) -> list[Found]:
    """In the order of their times and names, from the one that follows `after`."""
    sql = f"{_SELECT} WHERE chart = ? AND due <= ? AND due >= ? AND (due, name) > (?, ?) ORDER BY due, name LIMIT ?"
    return _found(session, session.page(sql, (chart, now, after[0], *after, limit), ["body"]))


def last_started(session: Session, chart: str, first: str, end: str) -> tuple[str, str] | None:
    """The id and status of the chart's last instance that has no parent, among the ids from `first` to `end`."""
    sql = """SELECT id, status FROM {p}instances WHERE id >= ? AND id < ? AND chart = ? AND parent IS NULL
        ORDER BY id DESC LIMIT 1"""
    return next(iter(session.query(sql, (first, end, chart))), None)


def put(session: Session, name: str, chart: str, due: int, body: str) -> None:
    session.lock(())
    sql = """INSERT INTO {p}schedules VALUES (?, ?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET chart = excluded.chart, due = excluded.due, body = excluded.body"""
    session.query(sql, session.encrypted("schedules", (name, chart, due, body)))
    session.commit()


def remove(session: Session, name: str) -> bool:
    return bool(session.query("DELETE FROM {p}schedules WHERE name = ? RETURNING name", (name,)))


def move(session: Session, moves: Iterable[Move]) -> set[str]:
    """Make each move, unless its schedule has been moved or changed meanwhile. Returns the names of those made."""
    session.lock(())
    moved, condition = set[str](), " WHERE name = ? AND due = ? AND body = ? RETURNING name"
    for name, due, body, next_due, next_body in sorted(moves, key=lambda each: each.name):
        change = "DELETE FROM {p}schedules" if next_due is None else "UPDATE {p}schedules SET due = ?, body = ?"
        values = () if next_due is None else session.encrypted("schedules", (name, "", next_due, next_body))[2:]
        was = _as_stored(session, name, body)
        moved.update(row[0] for row in session.query(change + condition, (*values, name, due, was)))
    session.commit()
    return moved


def _as_stored(session: Session, name: str, body: str) -> str:
    """The text that the schedule has for this body, which is another each time that it is encrypted."""
    rows = session.query(f"{_SELECT} WHERE name = ?", (name,)) if session.store.cipher.keys else []
    return str(rows[0][-1]) if rows and _found(session, rows)[0].body == body else body
