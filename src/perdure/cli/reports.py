"""Work on many instances: its progress, and what it found."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from perdure.cli import output
from perdure.cli.options import wants_json
from perdure.engine.records import Report

_MAX_REASONS, _MAX_IDS = 20, 5


def counted(count: int, noun: str = "instance") -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _by_reason(heading: str, reasons: Iterable[tuple[str, str]]) -> None:
    groups = defaultdict(list)
    for id, reason in reasons:
        groups[reason].append(id)
    output.line((heading, "red"))
    for reason, ids in sorted(groups.items(), key=lambda group: -len(group[1]))[:_MAX_REASONS]:
        output.line(f"  {counted(len(ids))}: {reason}")
        output.line("    ", ", ".join(ids[:_MAX_IDS]), ", ... (--json has all)" if len(ids) > _MAX_IDS else "")
    if len(groups) > _MAX_REASONS:
        output.line(f"  and {counted(len(groups) - _MAX_REASONS, 'other reason')} (--json has all)")


def describe(report: Report, passed: str, failed: str) -> None:
    output.line(f"{passed}: {counted(report.passed)}")
    if report.repaired:
        output.line(f"Repaired: {counted(len(report.repaired))}")
        output.table(["", id] for id in report.repaired)
    if report.problems:
        reasons = ((id, reason) for id, each in report.problems.items() for reason in each)
        _by_reason(f"{failed}: {counted(len(report.problems))}", reasons)
    if report.divergences:
        _by_reason(f"Would have gone another way: {counted(len(report.divergences))}", report.divergences.items())


def conclude(report: Report, passed: str, failed: str) -> None:
    """Print a report, and exit with 1 if it has problems."""
    if wants_json():
        output.as_json(report)
    else:
        describe(report, passed, failed)
    if report.problems:
        raise SystemExit(1)
