"""The queries of the audit log, which says who did what and why, and of the inspector's logins that were ended."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perdure.engine.store.base import Session

_SELECT = "SELECT instance, id, at, body, after_version, version, action_id FROM {p}audit"
_AT_ONCE = 1000


class AuditRow(NamedTuple):
    # The instance that was acted on, or "".
    instance: str
    id: str
    at: int
    body: str
    # It made the versions after the first of these, up to the second.
    after_version: int
    version: int
    action_id: str | None


def add(session: Session, row: AuditRow) -> None:
    session.query("INSERT INTO {p}audit VALUES (?, ?, ?, ?, ?, ?, ?)", session.encrypted("audit", row))


def _backwards(
    session: Session, condition: str, values: Sequence[object], before: str, limit: int
) -> Iterator[AuditRow]:
    sql = f"{_SELECT} WHERE {condition} AND id < ? ORDER BY id DESC LIMIT ?"
    while limit > 0 and (page := session.page(sql, (*values, before or "~", limit), ["body"])):
        yield from map(AuditRow._make, session.decrypted("audit", page))
        before, limit = page[-1][1], limit - len(page)


def latest(session: Session, instance: str | None, before: str, limit: int) -> Iterator[AuditRow]:
    """From the newest. An empty `before` is no bound."""
    condition, values = ("TRUE", ()) if instance is None else ("instance = ?", (instance,))
    return _backwards(session, condition, values, before, limit)


def of_versions(session: Session, instance: str, first: int, last: int) -> Iterator[AuditRow]:
    """Those that made any of these versions."""
    condition = "instance = ? AND version >= ? AND after_version < ?"
    return _backwards(session, condition, (instance, max(first, 1), last), "", last - first + 1)


def has(session: Session, action_id: str, instance: str | None) -> bool:
    condition, values = ("TRUE", ()) if instance is None else ("instance = ?", (instance,))
    sql = f"SELECT 1 FROM {{p}}audit WHERE action_id = ? AND {condition} LIMIT 1"
    return bool(session.query(sql, (action_id, *values)))


def count(session: Session, action_id: str) -> int:
    """With those whose name goes on after a space, as it does for each dead letter."""
    sql = "SELECT count(*) FROM {p}audit WHERE action_id >= ? AND action_id < ?"
    return int(session.query(sql, (action_id, f"{action_id}!"))[0][0])


def remove_some_without_instance(session: Session, until: int) -> int:
    sql = f"""DELETE FROM {{p}}audit WHERE id IN (SELECT id FROM {{p}}audit old WHERE id < ? AND at <= ?
        AND NOT EXISTS (SELECT 1 FROM {{p}}instances it WHERE it.id = old.instance) LIMIT {_AT_ONCE}) RETURNING 1"""
    return len(session.query(sql, (id_prefix(max(until, 0) + 1), until)))


def id_prefix(at: int) -> str:
    """Rows are listed in the order of their ids, so the time comes first."""
    return f"{at:011x}"


def add_logout(session: Session, id: str, until: int, now: int) -> None:
    """A login is remembered until it would have ended by itself."""
    session.query("DELETE FROM {p}logouts WHERE until < ?", (now,))
    session.query("INSERT INTO {p}logouts VALUES (?, ?) ON CONFLICT DO NOTHING", (id, until))


def has_logout(session: Session, id: str) -> bool:
    return bool(session.query("SELECT 1 FROM {p}logouts WHERE id = ?", (id,)))
