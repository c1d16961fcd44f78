"""What really happened, as seen from outside the engine, and the guarantees that can be checked as it happens.

A moment is the length of the trace, so moments order all that happens. A time is the virtual clock's.
"""

from collections import Counter
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from tests.simulation.charts import LIMITS
from tests.simulation.lives import Attempt, Life

LEASE = 5000
MAX_RETRIES = 2


@dataclass(eq=False)
class Sent:
    """An event, however often it was sent. Its outcome is `failed` if its client gave up on a purged instance."""

    message: Any
    first_sent: float = inf
    time: float = inf
    acknowledged: float = inf
    outcome: str | None = None


def is_busy(instance):
    return bool(instance.incident or instance.unfinished_effects or instance.waiting_events or instance.timers)


class Record:
    def __init__(self, reader, clock):
        self.reader, self.clock = reader, clock
        self.trace, self.violations, self.counts = [], [], Counter()
        self.sent = {}
        # All lives, and by id those that are in the database now.
        self.lives, self.current, self.purged_ids = [], {}, set()
        self.running = []
        # By instance id and event id: the moment at which the event was first stored.
        self.first_stored = {}
        # Tags of dead letters, which lose their place in line, and of those that the operator gave up.
        self.buried, self.given_up = set(), set()

    @property
    def instances(self):
        return [life.instance for life in self.current.values()]

    def family(self, id):
        """An instance and its children, as far as they are in the database."""
        return [life for life in self.current.values() if id in (life.id, life.instance.parent)]

    def note(self, kind, *details):
        self.counts[kind] += 1
        self.trace.append(" ".join(map(str, (self.clock.now(), kind, *details))))
        return len(self.trace)

    def require(self, holds, guarantee, *details):
        if not holds:
            self.violations.append((guarantee, " ".join(map(str, details))))

    def committed(self, id, began, read):
        """`read` is the life that the writer had read, if it found one."""
        life, after = self.current.get(id), self.reader.get(id)
        moment = self.note("commit", id, after.version, after.state, [(it.id, it.status) for it in after.effects])
        self.require(read is life, "life", "a write that was meant for", read, "went to", life)
        before = life and life.instance
        if life:
            life.instance, life.writes = after, life.writes + 1
        else:
            life = self._started(after, moment)
        self.require(after.version >= len(life.journal), "once", life, "went back to version", after.version)
        if after.version > len(life.journal):
            for entry in self.reader.history(id, after=len(life.journal)):
                life.journal.append((moment, entry))
                self.note(entry.event["type"] if entry.outcome == "operator" else entry.outcome, id, entry.version)
        if after.incident and not (before and before.incident):
            self.note(f"{after.incident.kind} incident", id)
        errors = [each.error for each in (after.incident, *after.effects) if each and each.error]
        self.counts.update(error["type"] for error in errors)
        for effect in after.effects:
            if effect.status == "running":
                life.leases.setdefault((effect.id, effect.attempts), began + LEASE)
            elif effect.status == "held":
                life.held.add(effect.id)
        if before:
            self._check_finished_actions(life, before)
        for name in LIMITS.keys() & {each.name for each in after.effects}:
            self._check_limit(name)

    def overtaken(self, id, read):
        self.note("overtaken", id)
        life = self.current.get(id)
        if read and life and life is not read:
            self.note("write met an import" if life.origin else "write met a reused id", id)

    def stored(self, id, event_id):
        self.first_stored.setdefault((id, event_id), len(self.trace))

    def _started(self, instance, moment):
        id, parent = instance.id, self.current.get(instance.parent)
        life = self.current[id] = Life(instance, moment, parent)
        self.lives.append(life)
        if id in self.purged_ids:
            self.note("id reused", id)
        if instance.parent:
            self.require(parent, "life", life, "was started by a parent that had been purged")
        if parent:
            self.require(id not in parent.children, "life", life, "was started again after its purge")
            parent.children[id] = life
        return life

    def _check_limit(self, name):
        """An import brings its leases along, whatever the limit, so only those that were granted here count."""
        leased = sum(
            each.name == name and each.status == "running" and (each.id, each.attempts) not in life.imported_leases
            for life in self.current.values()
            for each in life.instance.effects
        )
        self.require(leased <= LIMITS[name], "limits", leased, "leases on", name)

    def _check_finished_actions(self, life, before):
        left = {each.id for each in life.instance.effects}
        for effect in before.effects:
            if effect.kind == "action" and effect.status == "running" and effect.id not in left:
                attempts = life.attempts(effect.id)
                is_done = any(each.has_succeeded and each.number == effect.attempts for each in attempts)
                is_discarded = any(entry.event["type"] == "perdure.cancel" for _, entry in life.journal)
                self.require(is_done or is_discarded, "lease", life, effect, "was not finished by its holder")

    def read_past(self, life):
        """Ask the engine what the audit needs, while the life is still there."""
        life.history = self.reader.history(life.id)
        versions = [entry.version for entry in life.history if entry.outcome == "operator"] + [life.instance.version]
        life.snapshots = {version: self.reader.snapshot_at(life.id, version) for version in versions}

    def purged(self, id, execution):
        """`execution` is that of the instance which the purge had found."""
        life = self.current.pop(id)
        self.note("purged", id)
        self.purged_ids.add(id)
        self.require(execution == life.instance.execution_id, "life", life, "was purged in place of another")
        self.require(life.instance.status != "active" and not is_busy(life.instance), "purge", life, "was not over")
        self.require(not self.family(id), "purge", life, "went before its children")

    def exported(self, id):
        """The lives that an import of this family would begin, from the parent."""
        moment = self.note("exported", id)
        return [life.as_exported(moment) for life in self.family(id)]

    def imported(self, family):
        moment, parent = self.note("imported", family[0].id), None
        for saved in family:
            copies = {name: getattr(saved, name).copy() for name in ("children", "journal", "held")}
            life = replace(saved, began=moment, parent=parent, own_attempts={}, leases={}, **copies)
            self.require(life.id not in self.current, "life", life, "was imported over another")
            self.require(self.reader.get(life.id) == life.instance, "import", life, "is not what was exported")
            if len(life.journal) < len(life.origin.journal):
                self.note("earlier point imported", life.id)
            self.current[life.id] = life
            self.lives.append(life)
            if parent:
                parent.children[life.id] = life
            parent = parent or life

    def is_surely_leased(self, attempt, time):
        return time < attempt.life.leases.get((attempt.effect, attempt.number), 0)

    def begin(self, name, effect, arguments, life, claimed):
        now, moment = self.clock.now(), self.note("begin", life.id, effect.id, name, effect.attempt)
        attempt = Attempt(
            life, effect.id, effect.idempotency_key, effect.attempt, name, arguments, claimed, moment, now
        )
        is_committed = effect.instance_id == life.id and int(effect.id.partition(":")[0]) < len(life.journal)
        self.require(is_committed, "effects", attempt, "ran before its commit")
        if any(each.ended == inf for each in life.attempts(effect.id)):
            self.note("overlap", life.id, effect.id)
        life.own_attempts.setdefault(effect.id, []).append(attempt)
        self.running.append(attempt)
        if name in LIMITS:
            leased = [each for each in self.running if each.name == name and self.is_surely_leased(each, now)]
            self.require(len(leased) <= LIMITS[name], "limits", leased, "run at once")
        return attempt

    def end(self, attempt, how):
        attempt.ended = self.note(how, attempt.life.id, attempt.effect, attempt.number)
        attempt.has_succeeded = how == "succeeded"
        self.running.remove(attempt)
        if self.current.get(attempt.life.id) is not attempt.life:
            self.note("attempt outlived its instance", attempt.life.id)
