"""Deal faults to workers, senders and PostgreSQL while events flow, then check the guarantees.

Processes are killed and frozen, connections fall silent, the database crashes and fails over, and ids are reused.
The seed fixes the events, and how far the work has come at each fault. What a fault interrupts is up to the machine.
"""

import argparse
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from tests.faults import hearts
from tests.faults.application import AUDIT_EFFECTS, LEASE_SECONDS, OWN_TABLE, PARTS, engine_on
from tests.faults.check import LONGEST_STALL, Evidence, Watched, every, gather, planned, unfinished, violations
from tests.faults.lives import Keeper
from tests.faults.logs import Tail, acknowledgements_of, beats_of, effects_of
from tests.faults.plan import Plan, Sizes, marks
from tests.postgres import Cluster, url_of
from tests.proxy import Proxy

ROOT = Path(__file__).parents[2]
# Seconds without progress after which what is left counts as stuck.
PATIENCE = 90
SHOWN_VIOLATIONS = 30
OLD_TRANSACTIONS = """SELECT (now() - xact_start)::text, state, wait_event, left(query, 200) FROM pg_stat_activity
    WHERE xact_start < now() - interval '30s'"""


@dataclass
class Spell:
    """A freeze or a silence. It lasts until the others have shown that they get on, so it cannot hide a stall."""

    began: float
    life: int
    end: Callable[[], None]


class Supervisor:
    """Keeps the processes running, deals the faults as the work reaches their marks, and acts as the operator."""

    def __init__(self, plan, cluster, proxies, engine, folder):
        self.plan, self.cluster, self.proxies, self.engine, self.folder = plan, cluster, proxies, engine, folder
        self.processes, self.counts, self.violations = {}, Counter(), []
        sizes, chance = plan.sizes, random.Random(plan.sizes.seed)
        self.effect_log, self.started_effects = Tail(effects_of(folder)), set()
        self.sender_logs = [Tail(acknowledgements_of(folder, number)) for number in range(sizes.senders)]
        self.all_effects = sum(plan.steps.values()) * len(PARTS) + sizes.instances * len(AUDIT_EFFECTS)
        of_senders = sizes.kills // 2
        self.worker_marks = marks(sizes.kills - of_senders, self.all_effects, chance)
        self.sender_marks = [
            marks(len(range(number, of_senders, sizes.senders)), len(calls), chance)
            for number, calls in enumerate(plan.calls)
        ]
        self.faults = {
            "restarts": self.restart,
            "failovers": self.fail_over,
            "freezes": self.freeze,
            "silences": self.silence,
        }
        self.marks = {kind: marks(getattr(sizes, kind), 1, chance) for kind in self.faults}
        self.spells, self.frozen, self.outages = {}, None, []
        self.beat_log, self.last_beats = Tail(beats_of(folder)), dict.fromkeys(hearts.HEARTS, 0)
        self.keeper = Keeper(engine, sizes.senders, unfinished)
        self.unsettled, self.next_round = None, 0

    def run(self):
        hearts.start(self.engine)
        try:
            for role, count in (("worker", self.plan.sizes.workers), ("sender", self.plan.sizes.senders)):
                for number in range(count):
                    self.launch(role, number)
            self.watch()
            return Watched(self.keeper.lives, self.outages, time.monotonic())
        finally:
            for process in self.processes.values():
                process.kill()
                process.communicate()

    def launch(self, role, number):
        arguments = [role, str(number), url_of(*self.proxies), self.folder, json.dumps(asdict(self.plan.sizes))]
        with (self.folder / f"{role}-{number}.log").open("a") as log:
            command = [sys.executable, "-m", "tests.faults.application", *arguments]
            self.processes[role, number] = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stderr=log)

    def watch(self):
        reached, since = None, 0
        while self.unsettled != [] and not self.violations:
            time.sleep(0.005)
            progress = self.read_progress()
            self.kill_due()
            self.deal_due(progress)
            if time.monotonic() >= self.next_round:
                self.end_spells()
                self.make_round(progress)
                self.next_round = time.monotonic() + 0.25
            if (state := (progress, self.unsettled, self.counts.total())) != reached:
                reached, since = state, time.monotonic()
            elif time.monotonic() > since + PATIENCE:
                self.violations.append(f"stuck: nothing has moved for {PATIENCE} seconds, at {progress:.1%}")
                self.violations += [f"stuck: one of the {kind} has not ended" for kind in self.spells]
                self.violations += [f"stuck: {each} is open" for each in self.cluster.primary.execute(OLD_TRANSACTIONS)]

    def read_progress(self):
        """Sending and working count for half each."""
        self.started_effects.update((id, name) for id, name, _ in self.effect_log.read())
        for log in self.sender_logs:
            log.read()
        sent = sum(log.count for log in self.sender_logs) / sum(map(len, self.plan.calls))
        return (sent + len(self.started_effects) / self.all_effects) / 2

    def kill_due(self):
        for number, log in enumerate(self.sender_logs):
            is_over = log.count == len(self.plan.calls[number])
            self.kill_writer(self.sender_marks[number], log.count, log, ("sender", number) if is_over else None)
        done = len(self.started_effects)
        self.kill_writer(self.worker_marks, done, self.effect_log, ("worker", 0) if done >= self.all_effects else None)

    def last_writer(self, log):
        return next((key for key, each in self.processes.items() if each.pid == log.last_writer), None)

    def kill_writer(self, marks, done, log, idle):
        """Kill the process that wrote last, as it is at work. If the work has outrun its marks, `idle` stands in."""
        if not marks or done < marks[0]:
            return
        victim = idle or self.last_writer(log)
        if victim in (None, self.frozen):
            return
        del marks[0]
        process = self.processes[victim]
        process.kill()
        process.communicate()
        if process.returncode == -signal.SIGKILL:
            self.counts[f"{victim[0]} kills"] += 1
            self.counts["idle kills"] += idle is not None
            self.launch(*victim)

    def deal_due(self, progress):
        for kind, deal in self.faults.items():
            if self.marks[kind] and progress >= self.marks[kind][0] and kind not in self.spells:
                del self.marks[kind][0]
                if end := deal():
                    self.spells[kind] = Spell(time.monotonic(), self.keeper.number, end)
                self.counts[kind] += 1
                self.counts["late faults"] += progress >= 1
                return

    def restart(self):
        began = time.monotonic()
        self.cluster.primary.crash()
        self.cluster.primary.start()
        self.cluster.await_standby()
        self.outages.append((began, time.monotonic()))

    def fail_over(self):
        began = time.monotonic()
        self.cluster.primary.crash()
        self.cluster.promote()
        self.outages.append((began, time.monotonic()))
        self.cluster.renew_standby()

    def freeze(self):
        """Workers and senders take turns. The worker is the one that is at work."""
        turn, is_sender = divmod(self.counts["freezes"], 2)
        sender = ("sender", turn % self.plan.sizes.senders)
        self.frozen = sender if is_sender else self.last_writer(self.effect_log) or ("worker", 0)
        self.processes[self.frozen].send_signal(signal.SIGSTOP)
        return self.thaw

    def thaw(self):
        self.processes[self.frozen].send_signal(signal.SIGCONT)
        self.frozen = None

    def silence(self):
        """New connections work, so this is no outage. What the old ones hold arrives when the spell ends."""
        for proxy in self.proxies:
            proxy.silence()
        return self.resume

    def resume(self):
        for proxy in self.proxies:
            proxy.resume()

    def end_spells(self):
        """By its end a spell has outlasted the lease, every heart has beaten since, and the ids have new lives."""
        self.last_beats.update((heart, float(moment)) for heart, moment in self.beat_log.read())
        for kind, spell in list(self.spells.items()):
            if min(self.last_beats.values()) > spell.began + 1.5 * LEASE_SECONDS and self.keeper.number > spell.life:
                self.spells.pop(kind).end()
                self.counts["spells ended"] += 1

    def make_round(self, progress):
        for (role, number), process in self.processes.items():
            if process.poll() is not None:
                self.violations.append(f"crashed: {role} {number} ended by itself, with {process.returncode}")
        for it in every(self.engine, incident=True):
            if it.incident.error["type"] == "LeaseLostError":
                self.engine.retry(it.id)
                self.counts["retried incidents"] += 1
            else:
                self.violations.append(f"incident: {it.id} has {it.incident}")
        is_over = progress >= 1 and not any((self.worker_marks, *self.sender_marks, *self.marks.values(), self.spells))
        self.keeper.tend(is_over)
        if is_over and not self.keeper.is_living:
            # With every effect started, no instance can be new, and none that has settled can change.
            left = planned(self.engine) if self.unsettled is None else map(self.engine.get, self.unsettled)
            self.unsettled = [it.id for it in left if unfinished(it)]


@dataclass
class Result:
    plan: Plan
    evidence: Evidence
    counts: Counter
    violations: list[str]
    run_seconds: float
    check_seconds: float

    @property
    def kills(self):
        return self.counts["worker kills"] + self.counts["sender kills"]

    @property
    def repeats(self):
        return len(self.evidence.effects) - len(set(self.evidence.effects))

    def summary(self):
        counts, evidence, sizes = self.counts, self.evidence, self.plan.sizes
        events = len({tag for tag, _, _ in evidence.acknowledged})
        duplicates = sum(outcome == "duplicate" for _, outcome, _ in evidence.acknowledged)
        children = sum(it.parent is not None for it in evidence.instances.values())
        lines = {
            "processes": f"{sizes.workers} workers and {sizes.senders} senders, seed {sizes.seed}",
            "events": f"{events:,} acknowledged; {duplicates:,} answers of duplicate",
            "instances": f"{len(evidence.instances) - children:,}, and {children:,} children",
            "kills": f"{self.kills}: {counts['worker kills']} of workers and {counts['sender kills']} of senders; "
            f"{counts['idle kills']} came after the work",
            **{kind: counts[kind] for kind in ("restarts", "failovers", "freezes", "silences")},
            "late faults": f"{counts['late faults']} of those four kinds came after the work",
            "reused ids": f"{len(evidence.watched.lives):,} lives purged, which took {len(evidence.touches):,} events",
            "stall": f"{max(evidence.stalls.values()):.1f} s at the longest outside outages (limit {LONGEST_STALL}); "
            f"{len(evidence.beats):,} beats",
            "effect runs": f"{len(evidence.effects):,}, of which {self.repeats:,} were repeats",
            "incidents": f"{counts['retried incidents']} of LeaseLostError, retried",
            "time": f"{self.run_seconds:.0f} s to run, {self.check_seconds:.0f} s to check",
            "violations": f"{len(self.violations):,}",
        }
        return "\n".join([*(f"{name:12}{text}" for name, text in lines.items()), *self.violations[:SHOWN_VIOLATIONS]])


def run(sizes, folder):
    plan = Plan(sizes)
    with (
        Cluster("fsync=on") as cluster,
        Proxy(cluster.primary.port) as first,
        Proxy(cluster.standby.port) as second,
        engine_on(cluster.url(), folder) as engine,
    ):
        cluster.primary.execute(OWN_TABLE)
        supervisor, began = Supervisor(plan, cluster, (first, second), engine, folder), time.monotonic()
        watched = supervisor.run()
        ended = time.monotonic()
        evidence = gather(plan, engine, cluster.primary.url(), folder, watched)
    found = supervisor.violations + violations(plan, evidence)
    return Result(plan, evidence, supervisor.counts, found, ended - began, time.monotonic() - ended)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.faults.run", description=__doc__)
    for field in fields(Sizes):
        parser.add_argument(f"--{field.name}", type=int, default=field.default, help="default: %(default)s")
    sizes = Sizes(**vars(parser.parse_args(arguments)))
    faults = (sizes.kills, sizes.restarts, sizes.failovers, sizes.freezes, sizes.silences)
    if min(sizes.instances, sizes.workers, sizes.senders) < 1 or min(faults) < 0:
        parser.error("instances, workers and senders must be at least 1, and the numbers of faults at least 0")
    if sizes.freezes and sizes.workers < 2:
        parser.error("freezes need a second worker, to go on with the work")
    if sizes.events < sizes.instances:
        parser.error("there must be at least as many events as instances")
    folder = Path(tempfile.mkdtemp(prefix="perdure-faults-"))
    result = run(sizes, folder)
    print(result.summary())
    if result.violations:
        print(f"The records and the processes' logs are kept in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
