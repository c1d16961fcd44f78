"""Erasing instances, and deleting the old parts of their journals."""

from collections.abc import Collection, Sequence

from perdure.chart.data import dumps
from perdure.engine.store import audit
from perdure.engine.store.audit import AuditRow
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row

_AT_ONCE = 200


def children(session: Session, ids: Collection[str]) -> list[str]:
    sql = "SELECT id FROM {p}instances WHERE parent {in_texts} AND parent IS NOT NULL"
    return [id for (id,) in session.query(sql, (dumps(list(ids)),))]


def remove_families(session: Session, ids: Sequence[str], keys: Collection[str], record: AuditRow | None) -> list[str]:
    """Delete, in one transaction, instances, all their descendants, and the events held for some keys."""
    session.lock_name("erase")
    session.query("DELETE FROM {p}held WHERE digest {in_texts}", (dumps(list(keys)),))
    waiting, removed = list(ids), list[str]()
    while waiting:
        some, waiting = waiting[:_AT_ONCE], waiting[_AT_ONCE:]
        found = session.query("DELETE FROM {p}instances WHERE id {in_texts} RETURNING id", (dumps(some),))
        session.remove_parts(some)
        removed += [id for (id,) in found]
        waiting += children(session, some)
    if removed and record:
        audit.add(session, record)
    session.commit()
    return removed


def cut_journal(session: Session, row: Row, first: Sequence[object], event_ids: Collection[str]) -> bool:
    """Make `first`, which is a whole row of the journal, its beginning. Says whether the instance is still there."""
    session.lock(())
    sql = """UPDATE {p}journal SET detail = ? WHERE instance = ? AND version = ?
        AND EXISTS (SELECT 1 FROM {p}instances WHERE id = ? AND execution = ?) RETURNING 1"""
    _, version, *_, detail = session.encrypted("journal", tuple(first))
    if is_there := bool(session.query(sql, (detail, row.id, version, row.id, row.execution))):
        session.query("DELETE FROM {p}journal WHERE instance = ? AND version < ?", (row.id, version))
        session.query("DELETE FROM {p}notes WHERE instance = ? AND version < ?", (row.id, version))
        session.query(
            "DELETE FROM {p}seen WHERE instance = ? AND event_id {in_texts}", (row.id, dumps(list(event_ids)))
        )
    session.commit()
    return is_there
