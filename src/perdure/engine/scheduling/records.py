"""What a worker and its commits tell each other."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure.chart.rank import Rank
from perdure.core.machine import Machine
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.scheduling.lines import Line
from perdure.engine.scheduling.permits import Pace, Permit, Permits
from perdure.engine.store.rows import Lane

# A lane's place among those that take turns, or the start of one.
Path = tuple[object, ...]


@dataclass(slots=True)
class Poll:
    """Where a worker's survey saw work: definitions with something due, and lanes from which it may take some."""

    definitions: list[str]
    lanes: list[Lane]
    # The lanes whose limits allow nothing now. A poll adds those in which it finds every key held.
    held: set[Lane] = field(default_factory=set)
    # Whether a lane is held by attempts that are running, and not only by time.
    is_crowded: bool = False
    # In seconds: how soon more work is due, or a rate allows more.
    next_due: float = float("inf")
    # The definitions that this process has not polled before. Their due transitions are leased before they are taken.
    untried: Collection[str] = ()
    # The instances that this process is dealing with in other commits.
    excluded: Collection[str] = ()
    progress: int = 0

    @property
    def due_definitions(self) -> set[str]:
        return {*self.definitions, *(lane.definition for lane in self.lanes if lane.kind == "transitions")}


@dataclass(slots=True)
class Turns:
    """What a worker remembers of whose turn it was. Each worker keeps its own, so taking turns costs no write."""

    # For each start of a path, the number of the turn in which it last had work taken.
    served: OrderedDict[Path, int] = field(default_factory=OrderedDict)
    count: int = 0
    # For each lane, and each tenant in one with limit keys: the text after which its next flow is looked for.
    cursors: OrderedDict[str, str] = field(default_factory=OrderedDict)
    # By function, priority and key.
    lines: OrderedDict[tuple[str | None, int, str], Line] = field(default_factory=OrderedDict)
    pace: Pace = field(default_factory=Pace)


@dataclass(slots=True, eq=False)
class Quota:
    """How many more jobs the instances that were picked together may start. It keeps a fan-out to its turn."""

    left: int


class Allowance(NamedTuple):
    """How many transitions a picked instance may take in this commit, and with what priority."""

    priority: int
    steps: int


@dataclass(slots=True)
class Capacity:
    """What a worker can take on in one commit. `renewed` has the leases that it is to renew."""

    count_slots: Callable[[], int]
    new_lease: Callable[[], str]
    renewed: Container[str]
    takes_recovered: bool
    turns: Turns
    # By lease: the jobs that have ended since the survey, which cannot have seen what they lead to.
    ended: dict[str, "Claim"]
    slots: int = 0
    # Whether work that no poll has picked may start. It may not while work with a tenant or priority is waiting.
    is_open: bool = True
    # A poll sets these. The quotas go by instance and function, and the waits that it read by instance and flow.
    quotas: dict[tuple[str, str | None], Quota] | None = None
    permits: Permits | None = None
    waits: dict[str, dict[str, int]] | None = None
    allowances: dict[str, Allowance] | None = None


@dataclass(slots=True)
class Claim:
    """Tasks of one instance that run one after another under one lease."""

    instance: str
    execution: str
    parent: str | None
    machine: Machine
    lease: str
    tasks: list[StoredTask]
    permit: Permit | None
    # What the children that it starts inherit.
    rank: Rank | None
    is_unwanted: bool = False
    priority: int = 0
