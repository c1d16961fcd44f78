"""Short lists of what is latest. Each reads a bounded stretch of an index, however many instances there are."""

from collections.abc import Iterator

from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row

_MAX_CHILDREN_SORTED = 10_000
_MAX_LETTERS_SIZE = 32 << 20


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
