"""Work on many instances: changing all that match a filter, and verifying them against their journals."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from perdure.chart.data import dumps
from perdure.core.snapshot import Snapshot, frame
from perdure.engine import journal, listing, snapshots, views
from perdure.engine.pages import REFERS, OvertakenError, Pages
from perdure.engine.records import Instance, Report
from perdure.engine.requests import Operate
from perdure.engine.run import Run, place_of
from perdure.engine.runtime import Runtime
from perdure.engine.snapshots import consistently, row_of
from perdure.engine.store.base import Change, DatabaseError, Row, Session
from perdure.errors import ConflictError, InstanceNotFoundError, MigrationError, PerdureError, UsageError

Progress = Callable[[int, int], object]
_PAGE = 200
_STRETCH = 20_000
_LAST_ID = "\U0010ffff" * 600
_MAX_CONFLICTS = 20


def _stretches(runtime: Runtime) -> Iterator[tuple[str, str]]:
    """Bounds on ids that together cover them all. A statement on one stretch ends within `store_timeout`."""
    after = ""
    while last := runtime.read(partial(Session.id_after, id=after, distance=_STRETCH)):
        yield after, last
        after = last
    yield after, _LAST_ID


def pages(
    runtime: Runtime, condition: str, values: tuple[Any, ...], progress: Progress | None, has_index: bool = False
) -> Iterator[list[Row]]:
    """Rows in the order of their ids, which live traffic cannot change. `has_index` is said of the condition."""
    within, done, total = f"id <= ? AND {condition}", 0, 0
    for after, last in _stretches(runtime) if progress else ():
        total += runtime.read(partial(Session.count, condition=f"id > ? AND {within}", values=(after, last, *values)))
    if progress:
        progress(0, total)
    for after, last in [("", _LAST_ID)] if has_index else _stretches(runtime):
        scan = partial(Session.scan, condition=within, values=(last, *values), limit=_PAGE)
        while rows := runtime.read(partial(scan, after=after)):
            yield rows
            done, after = done + len(rows), rows[-1].id
            if progress:
                progress(done, max(total, done))


def findings_of(
    runtime: Runtime, rows: list[Row], examine: Callable[[Session, Row], list[str]]
) -> dict[str, list[str]]:
    def examined(session: Session, row: Row) -> list[str]:
        try:
            return consistently(session, row, partial(examine, session))
        except InstanceNotFoundError:
            return []  # it was purged meanwhile
        except DatabaseError:
            raise
        except MigrationError as error:
            return list(error.reasons)
        except Exception as error:
            return [str(error) if isinstance(error, PerdureError) else f"it is unreadable: {error!r}"]

    return runtime.read(lambda session: {row.id: examined(session, row) for row in rows})


def tally(report: Report, findings: dict[str, list[str]]) -> None:
    report.passed += sum(not reasons for reasons in findings.values())
    report.problems.update((id, reasons) for id, reasons in findings.items() if reasons)


def for_each(runtime: Runtime, filters: dict[str, Any], operation: Callable[[Run], None]) -> Report:
    """An instance that has stopped matching the filters since it was listed is left alone, and not counted."""

    def apply(listed: Instance, run: Run) -> bool:
        matches = (
            run.row.execution == listed.execution_id
            and (filters.get("state") is None or views.is_in(run.snapshot.state, filters["state"]))
            and filters.get("status") in (None, run.snapshot.status)
            and (filters.get("older_than") is None or run.entered_at == listed.entered_at)
            and (filters.get("version") is None or run.hash == listed.definition)
            and not (filters.get("incident") and run.agenda.incident is None)
        )
        if matches:
            operation(run)
        return matches

    if filters.keys() & {"limit", "after"}:
        raise UsageError("limit and after are not filters; all that the filters find is changed")
    report, after = Report(), None
    while found := listing.outlines(runtime, **filters, after=after):
        requests = [Operate(each.id, partial(apply, each), False) for each in found]
        runtime.submit(requests)
        tried = [each for each in requests if each.error or each.outcome()]
        tally(report, {each.instance: [str(each.error)] if each.error else [] for each in tried})
        after = found[-1].cursor
    return report


def _text(snapshot: Snapshot) -> str:
    return dumps([frame(snapshot), snapshot.context])


def _stored_text(runtime: Runtime, session: Session, row: Row) -> str:
    return _text(views.snapshot_of(session, row, runtime.catalog.get(session, row.definition).machine))


def _chosen(runtime: Runtime, id: str | None, progress: Progress | None) -> Iterator[list[Row]]:
    return pages(runtime, "TRUE", (), progress) if id is None else iter([[runtime.read(lambda it: row_of(it, id))]])


def verify(runtime: Runtime, id: str | None, progress: Progress | None) -> Report:
    def examine(session: Session, row: Row) -> list[str]:
        # The pages are read first, since a commit may remove them at any time.
        stored = _stored_text(runtime, session, row)
        for moment in journal.replay(session, runtime.catalog, row.id, 1, row.version):
            checkpoint = moment.detail.get("checkpoint")
            if moment.snapshot.state != moment.entry.state or (
                checkpoint and dumps(checkpoint[1:]) != _text(moment.snapshot)
            ):
                return [f"version {moment.entry.version} does not replay to what the journal recorded"]
        told = (moment.definition, moment.snapshot.status, moment.snapshot.state, _text(moment.snapshot))
        if told != (row.definition, row.status, row.state, stored):
            return [f"the stored state is not what the journal gives for version {row.version}"]
        is_behind = session.journal(row.id, row.version, 1) and row_of(session, row.id).version == row.version
        return [f"the journal goes past the stored version {row.version}"] if is_behind else []

    report = Report()
    for rows in _chosen(runtime, id, progress):
        tally(report, findings_of(runtime, rows, examine))
    return report


def _has_snapshot(runtime: Runtime, session: Session, row: Row, snapshot: Snapshot) -> bool:
    try:
        return _stored_text(runtime, session, row) == _text(snapshot)
    except (DatabaseError, OvertakenError):
        raise
    except Exception:
        return False


def _rewritten(session: Session, row: Row, snapshot: Snapshot) -> Change:
    """Store a snapshot afresh, trusting nothing that the row says about its pages."""
    pages = Pages(session, row._replace(frame="", context=""))
    for group, number in session.page_keys(row.id):
        if group == snapshots.LEDGER or group.startswith(REFERS):
            pages.remove(group, number)
    frame = snapshots.write_frame(pages, snapshot, None, 0)
    context = snapshots.write_context(pages, snapshot, dumps(snapshot.context))
    change = Change(row._replace(frame=frame, context=context, revision=row.revision + 1))
    pages.add_to(change)
    return change


def rebuild(runtime: Runtime, id: str | None, progress: Progress | None) -> Report:
    """Unfinished effects and waiting events stay as they are, so nothing runs again."""

    def examine(session: Session, row: Row) -> list[str]:
        for _ in range(_MAX_CONFLICTS):
            version = session.last_version(row.id)
            if version < row.version:
                # Going back would lose transitions, and give new effects the keys of those that have run.
                return [f"the journal ends at version {version}, before the stored version {row.version}"]
            moment = journal.moment_at(session, runtime.catalog, row.id, version)
            it, definition = moment.snapshot, moment.definition
            facts = {"definition": definition, "status": it.status, "state": it.state, "version": version}
            rebuilt = row._replace(**facts, place=place_of(definition, it.status, it.state))  # type: ignore[arg-type]
            if rebuilt == row and _has_snapshot(runtime, session, row, it):
                return []
            if not session.write([_rewritten(session, rebuilt._replace(wake_at=runtime.now(session)), it)]):
                report.repaired.append(row.id)
                return []
            row = row_of(session, row.id)
        raise ConflictError("it keeps changing; pause it, and rebuild it again")

    report = Report()
    for rows in _chosen(runtime, id, progress):
        tally(report, findings_of(runtime, rows, examine))
    return report
