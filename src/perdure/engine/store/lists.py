"""The queries behind lists. Each reads a bounded stretch of an index, however many instances there are."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row

_KEYS = "SELECT entered_at, id, place FROM {p}instances WHERE "
_STARTS_WITH = "id BETWEEN ? AND ?"
_MAX_CHILDREN_SORTED = 10_000
_MAX_LETTERS_SIZE = 32 << 20


class Key(NamedTuple):
    """Instances are listed in the order of the first two."""

    entered_at: int
    id: str
    place: int


def latest_in(session: Session, place: int, before: tuple[int, str], limit: int) -> list[Key]:
    sql = _KEYS + "place = ? AND (entered_at, id) < (?, ?) ORDER BY entered_at DESC, id DESC LIMIT ?"
    return list(map(Key._make, session.query(sql, (place, *before, limit))))


def narrowed(session: Session, parent: str | None, has_incident: bool, id_prefix: str | None) -> list[Key]:
    """All the instances that fit these filters, of which there must be one, in no order."""
    terms: dict[str, tuple[Any, ...]] = {} if parent is None else {"parent = ?": (parent,)}
    if has_incident:
        terms["incident_at >= ?"] = (-(1 << 62),)
    if id_prefix is not None:
        terms[_STARTS_WITH] = _ends_of(id_prefix)
    return list(map(Key._make, session.query(_KEYS + " AND ".join(terms), sum(terms.values(), ()))))


def _ends_of(prefix: str) -> tuple[str, str]:
    return prefix, prefix + "\U0010ffff" * 255


def has_more_with_prefix(session: Session, prefix: str, count: int) -> bool:
    sql = f"SELECT id FROM {{p}}instances WHERE {_STARTS_WITH} ORDER BY id LIMIT 1 OFFSET ?"
    return bool(session.query(sql, (*_ends_of(prefix), count)))


def latest_incidents(session: Session, limit: int) -> Iterator[Row]:
    sql = "SELECT id FROM {p}instances WHERE incident_at IS NOT NULL ORDER BY incident_at DESC LIMIT ?"
    return session.load_all(id for (id,) in session.query(sql, (limit,)))


def some_children(session: Session, parent: str, limit: int) -> Iterator[Row]:
    """The active ones first, then the latest. If there are very many, they are chosen from some of them."""
    sql = """SELECT id FROM (SELECT id, status, entered_at FROM {p}instances WHERE parent = ? LIMIT ?) AS few
        ORDER BY status <> 'active', entered_at DESC, id LIMIT ?"""
    return session.load_all(id for (id,) in session.query(sql, (parent, _MAX_CHILDREN_SORTED, limit)))


def latest_dead_letters(session: Session, limit: int) -> list[tuple[str, str, int, str]]:
    sql = "SELECT instance, id, at, body FROM {p}dead_letters ORDER BY id DESC LIMIT ?"
    return session.page(sql, (limit,), ["body"], _MAX_LETTERS_SIZE)
