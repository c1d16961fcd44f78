"""Rows of figures, as text or as Markdown. Where a figure is absent, text that says why stands in its place."""

import os
import platform
import shutil
import sqlite3
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from json import loads
from pathlib import Path

from benchmarks.harness import HERE

HEADINGS = ("Workload", "perdure", "Beside", "Ratio", "Target", "Met")


@dataclass
class Row:
    """`least` and `most` bound the ratio to `reference`, or the figure itself if there is none."""

    workload: str
    figure: float | str
    unit: str
    beside: str = ""
    reference: float | str | None = None
    least: float | None = None
    most: float | None = None

    def amount(self, value):
        if isinstance(value, str):
            return f"({value})"
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"

    def cells(self):
        is_known = not (isinstance(self.figure, str) or isinstance(self.reference, str))
        is_ratio = self.reference is not None
        value = self.figure / self.reference if is_known and is_ratio else self.figure
        sign, bound = ("≤", self.most) if self.least is None else ("≥", self.least)
        target = met = ""
        if bound is not None:
            target = f"{sign} {bound:.3g}×" if is_ratio else f"{sign} {self.amount(bound)}"
            met = "unknown" if not is_known else "yes" if (value <= bound if sign == "≤" else value >= bound) else "no"
        beside = f"{self.beside}: {self.amount(self.reference)}" if is_ratio else self.beside
        ratio = f"{value:.2f}×" if is_known and is_ratio else ""
        return self.workload, self.amount(self.figure), beside, ratio, target, met


def text(rows):
    lines = [HEADINGS, *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def markdown(rows):
    lines = [HEADINGS, ("---", "--:", "---", "--:", "--:", "---"), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _printed(*command):
    return subprocess.check_output(command, text=True).strip()


def setting(bench):
    """The hardware, the versions and the method."""
    processor, memory = platform.machine(), ""
    with suppress(OSError, IndexError):
        memory = f", {int(Path('/proc/meminfo').read_text().split()[1]) / 2**20:.0f} GiB"
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    versions = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
    if bench.server:
        versions.append(f"PostgreSQL {_printed(bench.server.bin / 'postgres', '--version').split()[2]}")
    for package in ("perdure", "psycopg", "dbos", "pgqueuer", "transitions", "xstate-statemachine"):
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    if shutil.which("node"):
        versions.append(f"Node.js {_printed('node', '--version').removeprefix('v')}")
    for manifest in sorted(HERE.glob("node_modules/xstate*/package.json")):
        versions.append(f"XState {loads(manifest.read_bytes())['version']}")
    method = f"Medians of {bench.rounds} rounds" if bench.rounds > 1 else "One round"
    if bench.rounds > 1:
        method += "; the drains, and DBOS with 100 callers, run in one round of three"
    if bench.is_quick:
        method += ", at sizes too small to judge by"
    return f"{os.cpu_count()} cores of {processor}{memory}, {platform.system()}.\n{', '.join(versions)}.\n{method}."
