"""The queries of dead letters."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perdure.engine.store import audit
from perdure.engine.store.audit import AuditRow
from perdure.engine.store.base import Session

_SELECT = "SELECT instance, id, at, body FROM {p}dead_letters"
_MAX_SIZE_OF_LATEST = 32 << 20


class Letter(NamedTuple):
    # The instance that holds it, or "".
    instance: str
    id: str
    at: int
    body: str


def _letters(session: Session, rows: list[tuple[str, str, int, str]]) -> list[Letter]:
    return list(map(Letter._make, session.decrypted("dead_letters", rows)))


def following(session: Session, instance: str | None, after: str, limit: int) -> Iterator[Letter]:
    condition, values = ("TRUE", ()) if instance is None else ("instance = ?", (instance,))
    sql = f"{_SELECT} WHERE {condition} AND id > ? ORDER BY id LIMIT ?"
    while limit > 0 and (page := _letters(session, session.page(sql, (*values, after, limit), ["body"]))):
        yield from page
        after, limit = page[-1].id, limit - len(page)


def latest(session: Session, limit: int) -> list[Letter]:
    return _letters(
        session, session.page(f"{_SELECT} ORDER BY id DESC LIMIT ?", (limit,), ["body"], _MAX_SIZE_OF_LATEST)
    )


def find(session: Session, id: str) -> Letter | None:
    return next(iter(_letters(session, session.query(f"{_SELECT} WHERE id = ?", (id,)))), None)


def add(session: Session, letters: Iterable[tuple[str, int, str, str]]) -> list[str]:
    """Those of no instance, each with its id, time, body and origin. Returns the ids of the new origins."""
    session.lock(())
    sql = "INSERT INTO {p}dead_letters VALUES (?, ?, ?, ?, ?) ON CONFLICT (origin) DO NOTHING RETURNING id"
    rows = [session.encrypted("dead_letters", ("", *each)) for each in sorted(letters, key=lambda each: each[3])]
    added = [id for row in rows for (id,) in session.query(sql, row)]
    session.commit()
    return added


def remove(session: Session, id: str, record: AuditRow | None = None) -> bool:
    """Says whether it was there. Only then is the `record` kept."""
    session.lock(())
    was_there = bool(session.query("DELETE FROM {p}dead_letters WHERE id = ? RETURNING 1", (id,)))
    if was_there and record:
        audit.add(session, record)
    session.commit()
    return was_there
