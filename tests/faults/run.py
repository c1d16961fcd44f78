"""Deal faults to workers, senders and the database while events flow, and check the guarantees.

The run begins on the released version, upgrades its database beside it, turns encryption on and changes the key.
Processes are killed and frozen, and ids are reused. On PostgreSQL, connections also fall silent, and the database
crashes and fails over. Each round of events is checked once it has settled, and then purged.
The seed fixes the events, and how far the work has come at each fault. What a fault interrupts is up to the machine.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path

from tests.faults import check_ending, growth, release
from tests.faults.check_ending import LONGEST_STALL, Ending
from tests.faults.checker import Findings
from tests.faults.logs import Logs
from tests.faults.plan import FEWEST_ROUNDS, Sizes
from tests.faults.sender import OWN_TABLE
from tests.faults.stores import STORES
from tests.faults.supervisor import Supervisor

FAULTS = ("kills", "restarts", "failovers", "freezes", "silences")
SHOWN_VIOLATIONS = 30


@dataclass
class Result:
    """There is an `ending` only if every round passed."""

    store: str
    sizes: Sizes
    counts: Counter
    violations: list[str]
    seconds: float
    ending: Ending | None

    def summary(self):
        counts, sizes = self.counts, self.sizes
        kills = ", ".join(f"{counts[f'{role} kills']} of {role}s" for role in ("worker", "sender", "operator"))
        lines = {
            "run": f"{self.store}, {sizes.workers} workers and {sizes.senders} senders, seed {sizes.seed}",
            "events": f"{counts['events']:,} checked, and {counts['typed events']:,} more for typed charts; "
            f"{counts['duplicate']:,} answers of duplicate, {counts['stale']} of stale",
            "rate": f"{counts['events'] / self.seconds:,.0f} events a second, for {self.seconds:.0f} s",
            "instances": f"{counts['instances']:,}; the operator purged {counts['purged']:,} on the way, "
            f"and trimmed {counts['trimmed']:,} journal entries",
            "effect runs": f"{counts['effects'] + counts['repeats']:,}, of which {counts['repeats']:,} were repeats",
            "kills": f"{kills}, {counts['deploy kills']} in deploys and {counts['upgrade kills']} in the upgrade",
            "other faults": ", ".join(f"{counts[kind]} {kind}" for kind in FAULTS[1:]),
            "released": f"since the upgrade {counts['released calls']:,} calls, {counts['released effects']:,} effects "
            f"and {counts['released errors']:,} errors"
            if counts["upgraded"]
            else "left out",
            **(self._lines_of(self.ending) if self.ending else {}),
            "violations": f"{len(self.violations):,}",
        }
        return "\n".join([*(f"{name:14}{text}" for name, text in lines.items()), *self.violations[:SHOWN_VIOLATIONS]])

    def _lines_of(self, ending):
        turns = [f"the {kind} one in {it['ahead']} of {it.total()}" for kind, it in ending.findings.turns.items()]
        return {
            "reused ids": f"{len(ending.findings.lives):,} lives purged, which took {len(ending.touches):,} events",
            "jobs ahead": f"{', '.join(turns)} rounds",
            "stall": f"{max(ending.stalls.values()):.1f} s at the longest outside outages (limit {LONGEST_STALL})",
            **{name: growth.describe(name, samples) for name, samples in ending.series.items()},
        }


class Progress:
    """Prints a line now and then."""

    def __init__(self, seconds):
        self.seconds, self.began = seconds, time.monotonic()
        self.last, self.events = self.began, 0

    def __call__(self, events, counts, sizes):
        if (now := time.monotonic()) >= self.last + self.seconds:
            rate, faults = (events - self.events) / (now - self.last), sum(counts[kind] for kind in FAULTS)
            measures = ", ".join(f"{name} {size / 2**20:.1f}" for name, size in sizes.items())
            text = f"{now - self.began:4.0f} s {events:9,} events, {rate:5,.0f}/s, {faults:3} faults; MiB: {measures}"
            print(text, flush=True)
            self.last, self.events = now, events


def run(store_name, sizes, folder, upgrades, progress=lambda *state: None):
    released, logs, ending = release.unpack(folder) if upgrades else None, Logs(folder), None
    with STORES[store_name](folder) as store:
        sizes = replace(sizes, **dict.fromkeys(store.absent_faults, 0))
        store.query(OWN_TABLE)
        supervisor, began = Supervisor(sizes, store, folder, released, progress), time.monotonic()
        supervisor.run()
        seconds, findings = (
            time.monotonic() - began,
            Findings.of(logs) if (folder / "findings").exists() else Findings(),
        )
        if not (violations := supervisor.violations + findings.violations):
            ending = check_ending.gather(findings, supervisor.outages, supervisor.series, store, logs)
            violations = check_ending.violations(ending)
    counts = supervisor.counts + findings.counts
    counts.update({"upgraded": upgrades, "released errors": len(logs.released_errors.read()[1:])})
    for _, purged, trimmed in logs.retained.read():
        counts.update(purged=int(purged), trimmed=int(trimmed))
    return Result(store_name, sizes, counts, violations, seconds, ending)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.faults.run", description=__doc__)
    parser.add_argument("--store", choices=STORES, default="postgres", help="default: %(default)s")
    parser.add_argument("--no-upgrade", action="store_true", help="begin on the current version")
    for field in fields(Sizes):
        default = f"{field.default} for a million events" if field.name in FAULTS else field.default
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, help=f"default: {default}")
    given = {name: value for name, value in vars(parser.parse_args(arguments)).items() if value is not None}
    store, upgrades = given.pop("store"), not given.pop("no_upgrade")
    share = given.get("events", Sizes.events) / Sizes.events
    sizes = Sizes(**{kind: max(round(getattr(Sizes, kind) * share), 1) for kind in FAULTS} | given)
    if min(sizes.workers, sizes.senders) < 2 or min(getattr(sizes, kind) for kind in (*FAULTS, "upgrade_kills")) < 0:
        parser.error("workers and senders must be at least 2, and the numbers of faults at least 0")
    if not 50 * sizes.senders <= sizes.round_size <= 10_000:
        parser.error("a round must have at least 50 events for each sender, and at most 10,000")
    if sizes.rounds < FEWEST_ROUNDS or sizes.events % sizes.round_size:
        parser.error(f"the events must make {FEWEST_ROUNDS} or more whole rounds of {sizes.round_size:,}")
    if upgrades and not release.is_in_history():
        parser.error("this copy lacks the released commit; run `git fetch --unshallow`, or pass --no-upgrade")
    folder = Path(tempfile.mkdtemp(prefix="perdure-faults-"))
    result = run(store, sizes, folder, upgrades, Progress(seconds=10))
    print(result.summary())
    if result.violations:
        print(f"The records and the processes' logs are kept in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
