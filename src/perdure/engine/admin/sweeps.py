"""Going through many instances a page at a time, to examine or change them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from perdure.engine.commit.requests import Operation
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.snapshots import consistently
from perdure.engine.queries import listing
from perdure.engine.queries.selection import Selection
from perdure.engine.records import Instance, Report
from perdure.engine.runtime import Runtime
from perdure.engine.store import scans
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.engine.store.rows import Row
from perdure.engine.store.scans import Scan
from perdure.errors import InstanceNotFoundError, MigrationError, PerdureError, UsageError

Progress = Callable[[int, int], object]
# Gives the problems of one instance, and may note more about it in the report.
Examine = Callable[[Session, Report, Row], list[str]]
_PAGE = 200
_STRETCH = 20_000


def _stretches(runtime: Runtime) -> Iterator[tuple[str, str]]:
    """Bounds on ids that together cover them all. A statement on one stretch ends within `store_timeout`."""
    after = ""
    while last := runtime.read(scans.id_after, after, _STRETCH):
        yield after, last
        after = last
    yield after, scans.LAST_ID


def pages_of(runtime: Runtime, scan: Scan, progress: Progress | None = None) -> Iterator[list[Row]]:
    done = total = 0
    if progress:
        total = sum(runtime.read(scans.count, scan, after, last) for after, last in _stretches(runtime))
        progress(0, total)
    # Children are found by an index, so they need no stretches.
    for after, last in _stretches(runtime) if scan.parents is None else [("", scans.LAST_ID)]:
        while rows := runtime.read(scans.rows, scan, after, last, _PAGE):
            yield rows
            done, after = done + len(rows), rows[-1].id
            if progress:
                progress(done, max(total, done))


def examine_all(runtime: Runtime, pages: Iterable[list[Row]], examine: Examine) -> Report:
    report = Report()

    def problems_of(session: Session, row: Row) -> list[str]:
        try:
            return consistently(session, row, partial(examine, session, report))
        except InstanceNotFoundError:
            return []  # it was purged meanwhile
        except DatabaseError:
            raise
        except Exception as error:
            return reasons_of(error)

    for page in pages:
        tally(report, runtime.read(lambda session, rows: {row.id: problems_of(session, row) for row in rows}, page))
    return report


def reasons_of(error: Exception) -> list[str]:
    if isinstance(error, MigrationError):
        return list(error.reasons)
    return [str(error) if isinstance(error, PerdureError) else f"it is unreadable: {error!r}"]


def tally(report: Report, findings: dict[str, list[str]]) -> None:
    report.passed += sum(not reasons for reasons in findings.values())
    report.problems.update((id, reasons) for id, reasons in findings.items() if reasons)


def apply_to(
    selection: Selection,
    found: Iterable[Instance],
    operation: Callable[[LoadedInstance], None],
    is_meant: Callable[[LoadedInstance], bool] = lambda instance: True,
) -> Report:
    """An instance that has stopped matching the filters since it was listed is left alone, and not counted."""

    def apply(listed: Instance, instance: LoadedInstance) -> bool:
        is_same = instance.row.execution == listed.execution_id
        matches = is_same and is_meant(instance) and selection.value_of(instance) is not None
        if matches:
            operation(instance)
        return matches

    report, requests = Report(), [Operation(each.id, partial(apply, each), False) for each in found]
    selection.runtime.submit(requests)
    tried = [each for each in requests if each.error or each.outcome()]
    tally(report, {each.instance: [str(each.error)] if each.error else [] for each in tried})
    return report


def for_each(runtime: Runtime, filters: dict[str, Any], operation: Callable[[LoadedInstance], None]) -> Report:
    if filters.keys() & {"limit", "after"}:
        raise UsageError("limit and after are not filters; all that the filters find is changed")
    report, after, selection = Report(), None, Selection(runtime, **filters)
    while found := listing.outlines(selection, after):
        part = apply_to(selection, found, operation)
        report.passed += part.passed
        report.problems |= part.problems
        after = found[-1].cursor
    return report
