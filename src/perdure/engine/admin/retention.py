"""Purging finished instances."""

from dataclasses import replace

from perdure.core.machine import Machine
from perdure.engine.admin.sweeps import pages_of
from perdure.engine.arguments import chart_id, identifier
from perdure.engine.instance import codec
from perdure.engine.runtime import Runtime
from perdure.engine.store import scans
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row
from perdure.engine.store.scans import Scan


def _is_busy(row: Row) -> bool:
    agenda = codec.decode(row)
    return bool(agenda.has_effects or agenda.actors or agenda.inbox or agenda.incidents) or row.wake_at is not None


def _idle(session: Session, rows: list[Row]) -> list[Row]:
    # A parent that repeats its start of a child has to find that child.
    parents = session.load_all({row.parent for row in rows if row.parent})
    starting = {row.id for row in parents if codec.decode(row).has_effects}
    return [row for row in rows if row.parent not in starting and not _is_busy(row)]


def purge(runtime: Runtime, age: int, chart: str | Machine | None) -> int:
    """A parent goes only after its children. If its id were started again, it would take them for its own."""
    id = None if chart is None else identifier(chart_id(chart), "chart")
    finished = Scan(finished_by=runtime.now() - age)

    def sweep(scan: Scan) -> int:
        return sum(remove(runtime.read(_idle, rows)) for rows in pages_of(runtime, scan))

    def remove(rows: list[Row]) -> int:
        if not rows:
            return 0
        ids = tuple(row.id for row in rows)
        children = sweep(replace(finished, parents=ids)) if runtime.read(scans.having_children, ids) else 0
        kept = runtime.read(scans.having_children, ids)
        return children + runtime.read(lambda session: session.remove([row for row in rows if row.id not in kept]))

    return sweep(replace(finished, chart=id))
