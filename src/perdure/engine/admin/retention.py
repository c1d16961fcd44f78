"""Purging finished instances, and trimming the journals of those that go on."""

from dataclasses import replace

from perdure.chart.data import dumps
from perdure.core.machine import Machine
from perdure.core.snapshot import frame
from perdure.engine.admin.sweeps import pages_of
from perdure.engine.arguments import chart_id, identifier
from perdure.engine.instance import codec, entries, journal, views
from perdure.engine.instance.journal import Checkpoint
from perdure.engine.instance.snapshots import row_of
from perdure.engine.queries import backfill
from perdure.engine.runtime import Runtime
from perdure.engine.store import audit, removal, scans
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row
from perdure.engine.store.scans import Scan

# How many journal entries one commit deletes.
_TRIMMED_AT_ONCE = 2000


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
    until = runtime.now() - age
    finished = Scan(finished_by=until)

    def sweep(scan: Scan) -> int:
        return sum(remove(runtime.read(_idle, rows)) for rows in pages_of(runtime, scan))

    def remove(rows: list[Row]) -> int:
        if not rows:
            return 0
        ids = tuple(row.id for row in rows)
        children = sweep(replace(finished, parents=ids)) if runtime.read(scans.having_children, ids) else 0
        kept = runtime.read(scans.having_children, ids)
        return children + runtime.read(lambda session: session.remove([row for row in rows if row.id not in kept]))

    while id is None and runtime.read(audit.remove_some_without_instance, until):
        pass
    return sweep(replace(finished, chart=id))


def trim(runtime: Runtime, id: str | None, chart: str | None, age: int | None, keep: int, forgets_ids: bool) -> int:
    """Returns how many entries were dropped."""
    since, dropped = None if age is None else runtime.now() - age, 0

    def cut(session: Session, row: Row) -> int:
        first, version = journal.first_version(session, row.id), row.version - keep + 1
        if session.revision(row.id) is None:
            return 0
        if since is not None and version > first:
            version = min(version, journal.version_at(session, row.id, since, row.version))
        if (version := min(version, first + _TRIMMED_AT_ONCE)) <= first:
            return 0
        configuration = views.configuration_of(session, runtime.catalog, row.definition, row.frame)
        if first == 1 and row.place > 0 and entries.lasting(configuration, row.status):
            backfill.add_state_times(runtime, session, [row.place])  # Until then only the journal has those times.
        it = journal.moment_at(session, runtime.catalog, row.id, version)
        detail = replace(it.detail, checkpoint=Checkpoint(it.definition, frame(it.snapshot), it.snapshot.context))
        entry = (row.id, version, it.entry.at, it.entry.outcome, it.entry.state, dumps(it.event), detail.text())
        old = journal.entries(session, row.id, first - 1, version - first) if forgets_ids else ()
        event_ids = [each.detail.event_id for each in old if each.detail.event_id is not None]
        return version - first if removal.cut_journal(session, row, entry, event_ids) else 0

    for rows in pages_of(runtime, Scan(chart=chart)) if id is None else [[runtime.read(row_of, id)]]:
        for row in rows:
            while row.version > keep and chart in (None, row.chart) and (count := runtime.read(cut, row)):
                dropped += count
    return dropped
