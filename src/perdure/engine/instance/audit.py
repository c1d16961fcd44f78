"""An operator's action, as the audit log keeps it. One that says neither who nor why leaves no entry."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

from perdure.chart.data import dumps, is_unicode, loads
from perdure.durable.ids import MAX_ID_LENGTH, digest
from perdure.engine.arguments import identifier
from perdure.engine.records import AuditEntry
from perdure.engine.store import audit
from perdure.engine.store.audit import AuditRow
from perdure.engine.store.base import Session
from perdure.errors import DataError

MAX_REASON = 2000
NO_VERSIONS = range(1, 1)


def _words(value: Any, name: str, longest: int) -> str | None:
    if value is not None and not (isinstance(value, str) and len(value) <= longest and is_unicode(value)):
        raise DataError(f"{name} must be text of up to {longest:,} characters, not {value!r:.60}")
    return (value or "").strip() or None


def stored_id(action: str, action_id: str) -> str:
    """One name may be used for different actions."""
    return f"{action} {action_id}"


def erased(id: str) -> str:
    """What stands for an instance in the entry of its erasure, which must not keep the id itself."""
    return f"erased {digest(id)}"


@dataclass(frozen=True, slots=True)
class Act:
    """`action` is the name of the public call."""

    action: str
    by: str | None
    reason: str | None
    id: str | None

    @staticmethod
    def of(action: str, /, by: Any = None, reason: Any = None, action_id: Any = None) -> "Act":
        id = None if action_id is None else stored_id(action, identifier(action_id, "action_id"))
        return Act(action, _words(by, "by", MAX_ID_LENGTH), _words(reason, "reason", MAX_REASON), id)

    @property
    def is_recorded(self) -> bool:
        return bool(self.by or self.reason or self.id)

    def was_done(self, session: Session, instance: str | None = None) -> bool:
        return self.id is not None and audit.has(session, self.id, instance)

    def row(self, now: int, instance: str = "", versions: range = NO_VERSIONS, **details: Any) -> AuditRow | None:
        if not self.is_recorded:
            return None
        # This process's clock keeps the order of actions within one of the database's milliseconds.
        id = f"{audit.id_prefix(now)}{time.time_ns():016x}{secrets.token_hex(3)}"
        body = dumps({"action": self.action, "by": self.by, "reason": self.reason, "details": details})
        return AuditRow(instance, id, now, body, versions.start - 1, versions.stop - 1, self.id)


def entry_of(row: AuditRow) -> AuditEntry:
    body = loads(row.body)
    instance = None if body["action"] == "erase" else row.instance or None
    versions = list(range(row.after_version + 1, row.version + 1))
    return AuditEntry(row.id, row.at, instance_id=instance, versions=versions, **body)


def by_version(session: Session, id: str, first: int, last: int) -> dict[int, AuditEntry]:
    """The action that made each of these versions of an instance, where one did."""
    entries = map(entry_of, audit.of_versions(session, id, first, last))
    return {version: entry for entry in entries for version in entry.versions}
