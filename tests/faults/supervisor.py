"""Keeps a fault run's processes running, and deals the deploys and faults as the work reaches their marks."""

import os
import random
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tests.faults import checker, growth, hearts
from tests.faults.application import ENCRYPTING, LEASE_SECONDS, REENCRYPTED, REKEYED, RELEASED, UPGRADED
from tests.faults.logs import Logs
from tests.faults.plan import WINDOW, schedule
from tests.faults.processes import Processes

# The checker's patience ends first, since it can say what is stuck.
PATIENCE = checker.PATIENCE + 30
CHECKER, OPERATOR, STRAGGLER = ("checker", 0), ("operator", 0), ("straggler", 0)
# After the last deploy these are not killed, so that their memory can be watched.
SPARED = (("worker", 0), ("sender", 0))
_SHORT_RUN = 10_000


@dataclass
class Spell:
    """A freeze or a silence. It lasts until the others have shown that they get on, so it cannot hide a stall."""

    began: float
    life: int
    end: Callable[[], None]


class Supervisor:
    def __init__(self, sizes, store, folder, released, report):
        self.sizes, self.store, self.logs, self.report = sizes, store, Logs(folder), report
        self.processes, self.chance = Processes(store, folder, sizes, released), random.Random(sizes.seed)
        self.marks, self.stage, self.gate = schedule(sizes), RELEASED, None
        self.counts, self.violations, self.outages, self.series = Counter(), [], [], defaultdict(list)
        self.spells, self.frozen, self.last_beats = {}, None, dict.fromkeys(hearts.HEARTS, 0)
        self.checked = self.life = self.measured = self.position = self.next_replacement = 0
        # Each says whether it could be dealt now.
        self.deal = {
            "upgrade": self.upgrade,
            "deploy": self.deploy,
            "kills": self.kill,
            "restarts": lambda: self.interrupt(store.restart),
            "failovers": lambda: self.interrupt(store.fail_over),
            "freezes": self.freeze,
            "silences": self.silence,
        }

    def run(self):
        try:
            self.open_gate()
            for role, count in (("worker", self.sizes.workers), ("sender", self.sizes.senders), ("straggler", 1)):
                for number in range(count):
                    self.processes.launch((role, number), RELEASED)
            self.watch()
            if self.violations and CHECKER in self.processes:
                self.logs.gate.note(0, self.stage, "abandoned")
                self.processes[CHECKER].join(PATIENCE)
        finally:
            self.processes.kill_all()

    def watch(self):
        reached, since = None, 0
        while not self.violations and not self.has_checker_ended():
            time.sleep(0.04)
            self.checked, _, self.life, _ = self.logs.checker()
            callers = [*range(self.sizes.senders), *(["operator"] if OPERATOR in self.processes else [])]
            self.position = position = min(map(self.logs.position, callers))
            if self.marks and position >= self.marks[0][0] and self.deal[self.marks[0][1]]():
                self.counts[self.marks.pop(0)[1]] += 1
            self.end_spells()
            self.go_on_deploying()
            self.open_gate()
            self.measure()
            if (state := (position, self.checked, len(self.marks))) != reached:
                reached, since = state, time.monotonic()
            elif time.monotonic() > since + PATIENCE:
                self.violations.append(f"stuck: nothing has moved for {PATIENCE} seconds, at round {position:.2f}")
                self.violations += [f"stuck: one of the {kind} has not ended" for kind in self.spells]
                self.violations += [f"stuck: {each}" for each in self.store.suspects()]

    def has_checker_ended(self):
        ended = self.processes.ended()
        for key, status in ended.items():
            if (key, status) != (CHECKER, 0):
                words = self.processes.last_words(key)
                self.violations.append(f"crashed: {key[0]} {key[1]} ended with {status}: {words}")
        return CHECKER in ended

    def open_gate(self):
        """The work waits for a fault that is late, so that each comes while there is work to harm."""
        next_mark = self.marks[0][0] if self.marks else self.sizes.rounds
        position = min(self.checked + WINDOW, next_mark + self.sizes.rounds / 16)
        is_over = not (self.marks or self.spells) and self.stage == REENCRYPTED
        is_over = is_over and int(self.logs.retained.last(0)[0]) == self.sizes.rounds
        is_freeze_near = any(kind == "freezes" and at < self.position + 1 for at, kind in self.marks)
        is_tense = self.spells or is_freeze_near or self.sizes.events <= _SHORT_RUN
        if (gate := (position, self.stage, "over" if is_over else "tense" if is_tense else "calm")) != self.gate:
            self.logs.gate.note(*gate)
            self.gate = gate

    def measure(self):
        if self.checked == self.measured:
            return
        self.measured = self.checked
        sizes = self.store.sizes() | {key[0]: growth.memory_of(self.processes[key]) for key in SPARED}
        events = self.checked * self.sizes.round_size
        if self.stage == REENCRYPTED or self.checked == self.sizes.rounds:
            for name, size in sizes.items():
                self.series[name].append((events, size))
        self.report(events, self.counts, sizes)

    def upgrade(self):
        """Half of the released processes are killed at work and replaced. The others go on through it all."""
        if not self.logs.released_errors.last() or not self.logs.beats.last() or not self.logs.effects.last():
            return False
        replaced = [key for key in self.processes.of("worker", "sender") if key[1] % 2 == 0]
        for key in replaced:
            self.stop(key, "deploy kills")
        for number in range(self.sizes.upgrade_kills + 1) if self.processes.released else ():
            key, is_last = ("upgrader", number), number == self.sizes.upgrade_kills
            self.processes.launch(key, UPGRADED).join(PATIENCE)
            status, version = self.processes[key].exitcode, self.store.schema_version()
            self.processes.kill(key)
            if (status, version > 1) != ((0, True) if is_last else (-signal.SIGKILL, False)):
                words = self.processes.last_words(key)
                self.violations.append(f"upgrade: attempt {number} ended with {status} in format {version}: {words}")
            self.counts["upgrade kills"] += not is_last
        self.counts.subtract(self.released_work())
        self.stage = UPGRADED
        self.open_gate()
        for key in (*replaced, OPERATOR, CHECKER):
            self.processes.launch(key, UPGRADED)
        return True

    def released(self):
        return [key for key in self.processes.of("worker", "sender") if self.processes.stages[key] == RELEASED]

    def released_work(self):
        pids = [self.processes[key].pid for key in self.released()]
        logs = [self.logs.acknowledgements(number) for role, number in self.released() if role == "sender"]
        return {"released effects": self.logs.effects.count(pids), "released calls": sum(it.count(pids) for it in logs)}

    def outdated(self):
        """The operator is last, since it rewrites the data as soon as it has the last keys."""
        keys = self.processes.of("worker", "sender") + self.processes.of("operator")
        return [key for key in keys if self.processes.stages[key] < self.stage] if self.stage != REENCRYPTED else []

    def deploy(self):
        """Go on to the next keys. As the manual asks, released workers and senders stop before encryption."""
        if self.spells or self.logs.checker()[3] < self.stage or (self.stage == ENCRYPTING and self.outdated()):
            return False
        if self.stage == UPGRADED:
            self.counts.update(self.released_work())
        self.stage += 1
        replaced = self.released()
        for key in replaced:
            self.stop(key, "deploy kills")
        for key in replaced:
            self.processes.launch(key, self.stage)
        return True

    def go_on_deploying(self):
        if self.stage == REKEYED and self.logs.reencrypted.last():
            self.stage = REENCRYPTED
        is_due = self.stage >= ENCRYPTING and not self.spells and time.monotonic() > self.next_replacement
        if is_due and (keys := self.outdated()):
            self.stop(keys[0], "deploy kills")
            self.processes.launch(keys[0], self.stage)
            self.next_replacement = time.monotonic() + 0.2

    def stop(self, key, reason):
        if self.processes.kill(key):
            self.counts[reason] += 1
        else:
            self.violations.append(f"crashed: {key[0]} {key[1]}: {self.processes.last_words(key)}")

    def at_work(self, keys):
        """The worker that runs an effect within a moment, or else any of these."""
        before, deadline = self.logs.effects.last(), time.monotonic() + 0.2
        while keys[0][0] == "worker" and self.logs.effects.last() == before and time.monotonic() < deadline:
            time.sleep(0.002)
        pid = self.logs.effects.last_writer()
        return next((key for key in keys if self.processes[key].pid == pid), None) or self.chance.choice(keys)

    def kill(self):
        """Every other one is of a worker. A released process is left, since it could not open the database again."""
        # What a silenced caller has sent would arrive after its death, and might start a purged instance anew.
        roles = ["worker", "sender", "worker", "operator", "worker", "sender"]
        role = "worker" if "silences" in self.spells else roles[self.counts["kills"] % len(roles)]
        safe = [self.frozen, *self.released(), *(SPARED if self.stage == REENCRYPTED else ())]
        if not (keys := [key for key in self.processes.of(role) if key not in safe]):
            return False
        self.stop(key := self.at_work(keys), f"{role} kills")
        # The operator would begin to rewrite the data while others still write under the old key.
        self.processes.launch(key, self.processes.stages[key] if role == "operator" and self.outdated() else self.stage)
        return True

    def interrupt(self, fault):
        self.outages.append((time.monotonic(), fault()))
        return True

    def freeze(self):
        """Workers and callers take turns."""
        if not self.can_begin("freezes"):
            return False
        self.frozen = self.at_work(self.processes.of(*[["worker"], ["sender", "operator"]][self.counts["freezes"] % 2]))
        os.kill(self.processes[self.frozen].pid, signal.SIGSTOP)
        self.spells["freezes"] = Spell(time.monotonic(), self.life, self.thaw)
        return True

    def thaw(self):
        os.kill(self.processes[self.frozen].pid, signal.SIGCONT)
        self.frozen = None

    def silence(self):
        if not self.can_begin("silences"):
            return False
        self.store.silence()
        self.spells["silences"] = Spell(time.monotonic(), self.life, self.store.resume)
        return True

    def can_begin(self, kind):
        return kind not in self.spells and not (self.stage >= ENCRYPTING and self.outdated())

    def end_spells(self):
        """By its end a spell has outlasted the lease, every heart has beaten since, and the ids have new lives."""
        self.last_beats.update((heart, float(moment)) for heart, moment in self.logs.beats.read())
        now, beats = time.monotonic(), self.last_beats.values()
        for kind, spell in list(self.spells.items()):
            least = spell.began + 1.5 * LEASE_SECONDS
            # A process that froze while it had SQLite's lock stops all writers, as the guarantees say.
            is_outage = self.store.has_one_lock and now > least and max(beats) < now - LEASE_SECONDS
            if is_outage or (min(beats) > least and self.life > spell.life):
                self.spells.pop(kind).end()
                self.outages += [(spell.began, now)] if is_outage else []
