"""Checking stored states against their journals, and restoring them from those."""

from collections.abc import Iterable
from typing import Any

from perdure.chart.data import dumps
from perdure.core.snapshot import Snapshot, frame, unmarked
from perdure.engine.admin.sweeps import Progress, examine_all, pages_of
from perdure.engine.arguments import instance_key
from perdure.engine.instance import contexts, correlation, entries, journal, snapshots, views
from perdure.engine.instance.pages import OvertakenError, Pages
from perdure.engine.instance.rows import place_of
from perdure.engine.instance.snapshots import row_of
from perdure.engine.records import Report
from perdure.engine.runtime import Runtime
from perdure.engine.store import keys, search
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.engine.store.rows import Change, Race, Row
from perdure.engine.store.scans import Scan
from perdure.engine.store.schema import CONTEXT_PAGES
from perdure.errors import ConflictError

_MAX_CONFLICTS = 20


def _text(snapshot: Snapshot) -> str:
    return _comparable(frame(snapshot), snapshot.context)


def _comparable(frame: dict[str, Any], context: dict[str, Any]) -> str:
    """A replay marks timers that release 0.1.0 stored without a mark, which is no sign of damage."""
    return dumps([{**frame, "timers": unmarked(frame.get("timers", {}))}, context])


def _chosen(runtime: Runtime, id: str | None, progress: Progress | None) -> Iterable[list[Row]]:
    return pages_of(runtime, Scan(), progress) if id is None else [[runtime.read(row_of, instance_key(id))]]


def _missing_keys(session: Session, id: str, snapshot: Snapshot) -> list[str]:
    wanted = correlation.keys_of(snapshot)
    owners = keys.owners(session, wanted) if wanted else {}
    return [each for each in wanted if each not in owners or owners[each].instance != id]


def _can_be_found(session: Session, id: str, snapshot: Snapshot) -> bool:
    """Whether the instance has the entries and keys that its snapshot gives."""
    fields = entries.field_values(snapshot)
    has_entries = not fields or fields.items() <= search.entries_of(session, id).items()
    return has_entries and not _missing_keys(session, id, snapshot)


def verify(runtime: Runtime, id: str | None, progress: Progress | None) -> Report:
    def examine(session: Session, report: Report, row: Row) -> list[str]:
        # The pages are read first, since a commit may remove them at any time.
        stored = _text(views.snapshot_of(session, runtime.catalog, row))
        for moment in journal.replay_all(session, runtime.catalog, row):
            checkpoint = moment.detail.checkpoint
            fits_checkpoint = not checkpoint or _comparable(*checkpoint[1:]) == _text(moment.snapshot)
            if moment.snapshot.state != moment.entry.state or not fits_checkpoint:
                return [f"version {moment.entry.version} does not replay to what the journal recorded"]
        told = (moment.definition, moment.snapshot.status, moment.snapshot.state, _text(moment.snapshot))
        if told != (row.definition, row.status, row.state, stored):
            return [f"the stored state is not what the journal gives for version {row.version}"]
        if not _can_be_found(session, row.id, moment.snapshot) and row_of(session, row.id).version == row.version:
            return ["its indexed fields or correlation keys are not stored as its context gives them"]
        is_behind = session.journal(row.id, row.version, 1) and row_of(session, row.id).version == row.version
        return [f"the journal goes past the stored version {row.version}"] if is_behind else []

    return examine_all(runtime, _chosen(runtime, id, progress), examine)


def _has_snapshot(runtime: Runtime, session: Session, row: Row, snapshot: Snapshot) -> bool:
    try:
        return _text(views.snapshot_of(session, runtime.catalog, row)) == _text(snapshot)
    except (DatabaseError, OvertakenError):
        raise
    except Exception:
        return False


def _rewritten(session: Session, row: Row, snapshot: Snapshot) -> Change:
    """Store a snapshot afresh, trusting nothing that the row says about its pages."""
    pages = Pages(session, row._replace(frame="", context=""))
    for group, number in session.page_keys(row.id):
        if group in (snapshots.LEDGER, CONTEXT_PAGES):
            pages.remove(group, number)
    frame = snapshots.write_frame(pages, snapshot, None, 0)
    context = contexts.write(pages, snapshot.context, dumps(snapshot.context))
    change = Change(row._replace(frame=frame, context=context, revision=row.revision + 1), row.revision)
    change.added += entries.added(row.id, entries.field_values(snapshot))
    if missing := _missing_keys(session, row.id, snapshot):
        correlation.new_keys(session, row.id, None, snapshot)  # It raises if another instance has one.
        change.added += [("keys", (row.id, digest, row.updated_at, row.updated_at)) for digest in missing]
        change.race = Race(missing)
    pages.add_to(change)
    return change


def rebuild(runtime: Runtime, id: str | None, progress: Progress | None) -> Report:
    """Unfinished effects and waiting events stay as they are, so nothing runs again."""

    def examine(session: Session, report: Report, row: Row) -> list[str]:
        for _ in range(_MAX_CONFLICTS):
            version = session.last_version(row.id)
            if version < row.version:
                # Going back would lose transitions, and give new effects the keys of those that have run.
                return [f"the journal ends at version {version}, before the stored version {row.version}"]
            moment = journal.moment_at(session, runtime.catalog, row.id, version)
            it, definition = moment.snapshot, moment.definition
            facts = {"definition": definition, "status": it.status, "state": it.state, "version": version}
            rebuilt = row._replace(**facts, place=place_of(definition, it.status, it.state))  # type: ignore[arg-type]
            is_whole = rebuilt == row._replace(place=abs(row.place)) and _has_snapshot(runtime, session, row, it)
            if is_whole and _can_be_found(session, row.id, it):
                return []
            if not session.write([_rewritten(session, rebuilt._replace(wake_at=runtime.settings.now(session)), it)]):
                report.repaired.append(row.id)
                return []
            row = row_of(session, row.id)
        raise ConflictError("it keeps changing; pause it, and rebuild it again")

    return examine_all(runtime, _chosen(runtime, id, progress), examine)
