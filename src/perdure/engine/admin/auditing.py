"""Leaving a record of an operator's action, and reading the records."""

from collections.abc import Callable, Iterator
from heapq import merge
from itertools import islice
from typing import Any

from perdure.engine.arguments import instance_key, page_bounds
from perdure.engine.instance.audit import Act, entry_of, erased
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.records import AuditEntry
from perdure.engine.runtime import Runtime
from perdure.engine.store import audit
from perdure.engine.store.base import Session

Change = Callable[[LoadedInstance], None]


def recorded(act: Act, change: Change, expected_version: int | None = None) -> Change:
    """The change, with its record in the same commit. A repeat does nothing, and what does nothing is not recorded."""

    def apply(instance: LoadedInstance) -> None:
        if instance.has_done(act):
            return
        instance.expect_version(expected_version)
        before = instance.version
        change(instance)
        if instance.version > before:
            instance.audit(act, range(before + 1, instance.version + 1))

    return apply


def record(runtime: Runtime, act: Act, instance: str = "", **details: Any) -> None:
    """For work that is not done in an instance's commit, once it is done."""
    if act.is_recorded and (row := act.row(runtime.now(), instance, **details)):
        runtime.read(audit.add, row)


def select(instance_id: Any, after: Any, limit: Any) -> Callable[[Session], Iterator[AuditEntry]]:
    """Check a caller's arguments, and give the query."""
    key, (before, count) = None if instance_id is None else instance_key(instance_id), page_bounds(after, limit)
    instances: list[str | None] = [None] if key is None else [key, erased(key)]

    def query(session: Session) -> Iterator[AuditEntry]:
        found = (audit.latest(session, each, before, count) for each in instances)
        return map(entry_of, islice(merge(*found, key=lambda row: row.id, reverse=True), count))

    return query
