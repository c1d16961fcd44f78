"""Going through many instances a page at a time, and collecting what is found."""

from collections.abc import Callable, Iterator
from functools import partial

from perdure.engine.instance.snapshots import consistently
from perdure.engine.records import Report
from perdure.engine.runtime import Runtime
from perdure.engine.store import scans
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.engine.store.rows import Row
from perdure.engine.store.scans import Scan
from perdure.errors import InstanceNotFoundError, MigrationError, PerdureError

Progress = Callable[[int, int], object]
_PAGE = 200
_STRETCH = 20_000


def _stretches(runtime: Runtime) -> Iterator[tuple[str, str]]:
    """Bounds on ids that together cover them all. A statement on one stretch ends within `store_timeout`."""
    after = ""
    while last := runtime.read(partial(scans.id_after, id=after, distance=_STRETCH)):
        yield after, last
        after = last
    yield after, scans.LAST_ID


def pages_of(runtime: Runtime, scan: Scan, progress: Progress | None = None) -> Iterator[list[Row]]:
    done = total = 0
    if progress:
        total = sum(runtime.read(partial(scans.count, scan=scan, after=a, last=b)) for a, b in _stretches(runtime))
        progress(0, total)
    # Children are found by an index, so they need no stretches.
    for after, last in _stretches(runtime) if scan.parents is None else [("", scans.LAST_ID)]:
        while rows := runtime.read(partial(scans.rows, scan=scan, after=after, last=last, limit=_PAGE)):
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
