"""One life of an id: an instance from its start, or from its import, until it is purged."""

from dataclasses import dataclass, field
from math import inf
from typing import Any


@dataclass(eq=False)
class Attempt:
    """One call of a function. `claimed` is the moment at which its worker got the lease."""

    life: "Life"
    effect: str
    key: str
    number: int
    name: str
    arguments: Any
    claimed: int
    began: int
    time: int
    ended: float = inf
    has_succeeded: bool = False


@dataclass(eq=False, repr=False)
class Life:
    # Its last committed form.
    instance: Any
    began: float
    parent: "Life | None" = None
    # By id, those that have been purged too.
    children: dict = field(default_factory=dict)
    # Its entries, each with the moment of its commit.
    journal: list = field(default_factory=list)
    # How often it has been written, its start or import included.
    writes: int = 1
    # By effect id: the attempts that were claimed in this life.
    own_attempts: dict = field(default_factory=dict)
    # The ids of effects that an incident has held.
    held: set = field(default_factory=set)
    # By effect id and attempt: a time until which its lease surely stands.
    leases: dict = field(default_factory=dict)
    # Of an import: the life that was exported, the moment of that, and the leases that came along.
    origin: "Life | None" = None
    exported: float = inf
    imported_leases: frozenset = frozenset()
    # What the engine last said of its past: its history, and snapshots by version.
    history: list = field(default_factory=list)
    snapshots: dict = field(default_factory=dict)

    def __repr__(self):
        return f"{self.id}@{self.began}"

    @property
    def id(self):
        return self.instance.id

    def attempts(self, effect_id):
        """A lease from before the export stands again in the import, so what runs under it counts for both lives."""
        inherited = self.origin.attempts(effect_id) if self.origin else []
        return [each for each in inherited if each.claimed < self.exported] + self.own_attempts.get(effect_id, [])

    def was_undone(self, moment):
        """Whether the moment lies between an export and the import that went back to it."""
        return self.origin is not None and (self.exported < moment < self.began or self.origin.was_undone(moment))

    def as_exported(self, moment):
        """The life that an import of it would begin."""
        running = frozenset((each.id, each.attempts) for each in self.instance.effects if each.status == "running")
        kept = {"children": dict(self.children), "journal": self.journal[:], "held": set(self.held)}
        return Life(self.instance, inf, **kept, origin=self, exported=moment, imported_leases=running)
