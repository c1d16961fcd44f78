"""The records that a store takes and gives. All data in them is opaque text."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

# A page of rows ends with the one that takes their texts past this size, so it always has at least one.
PAGE_BYTES = 4 << 20


class Row(NamedTuple):
    id: str
    chart: str
    execution: str
    parent: str | None
    created_at: int
    definition: str
    status: str
    state: str
    # A digest of definition, status and state, since those may be too long for an index. It is negative if the
    # instance has entries that say since when its states have been active.
    place: int
    entered_at: int
    version: int
    updated_at: int
    frame: str
    context: str
    # Grows with every write, also those that make no version. See `first_revision` and `revision_step`.
    revision: int
    # When a worker next has to look at the instance, which takes none of its slots.
    wake_at: int | None
    # The text of a `Lane`, while an effect waits for a slot.
    lane: str | None
    # Since when it waits there. With no lane, when its first row in `waits` is due.
    ready_at: int | None
    leased_until: int | None
    incident_at: int | None
    agenda: str | None


COLUMNS = ", ".join(Row._fields)
FIRST_MUTABLE = Row._fields.index("definition")
FIRST_PLAN = Row._fields.index("revision")


ROW_TEXTS = ("frame", "context", "agenda")


def first_revision() -> int:
    """Each life of an id counts from a point of its own, so a write that was meant for an earlier life matches none."""
    return secrets.randbits(60)


def revision_step() -> int:
    """What a commit adds to the revisions that it writes.

    A database that is restored, or fails over, goes back to earlier revisions. With steps of one it would come to the
    same numbers again, and a process that remembers a row would take another row for it.
    """
    return 1 + secrets.randbits(28)


def size_of(row: Row) -> int:
    return len(row.frame) + len(row.context) + len(row.agenda or "")


class Loaded(NamedTuple):
    """The database's time, and the instances that were found. `left_out` are ids for which the page had no room."""

    now: int
    rows: list[Row]
    left_out: list[str]


class Precondition(NamedTuple):
    """That the instance `key` still has the lease `mark`, or that the schedule `key` is still due at `mark`."""

    kind: Literal["lease", "schedule"]
    key: str
    mark: str


class Held(NamedTuple):
    """An event that waits, `until` a time, for an instance to take the key `digest`. A worker looks at `check_at`."""

    id: str
    digest: str
    number: int
    until: int
    check_at: int
    body: str


@dataclass(slots=True)
class Race:
    """What a change has to be the first to do: take these keys, and deliver the held events with these ids."""

    keys: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Change:
    """All or nothing, and only if the stored row has the revision `base` or, if it `is_new`, there is none."""

    row: Row
    base: int
    added: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    removed: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    # Whether the columns before `revision` are as they were, so that they need not be written.
    is_light: bool = False
    is_new: bool = False
    # A new row has no revision that would show that another worker has made it, and a purge removed it, meanwhile.
    precondition: Precondition | None = None
    race: Race | None = None


class Place(NamedTuple):
    place: int
    chart: str
    definition: str
    status: str
    state: str
    # The state's value, as JSON.
    value: str


# row          Effects that wait in the instances' own rows, which is all that a chart without flow control needs.
# effects      Effects that wait in the table `waits`, as those of the other kinds do.
# keyed        Effects whose function has a limit for each key.
# transitions  Timers and stored events.
LaneKind = Literal["row", "effects", "keyed", "transitions"]


class Lane(NamedTuple):
    """The work of one definition that waits for the same thing. Without a `function`, any worker can take it."""

    definition: str
    # Whether the work has lost a lease, and so is started one piece at a time.
    is_recovered: bool
    function: str | None
    kind: LaneKind = "row"
    priority: int = 0

    @property
    def text(self) -> str:
        """The form that a column has."""
        call = "" if self.function is None else f"={self.function}"
        text = f"{self.definition}{'!' if self.is_recovered else ''}{call}"
        return text if self.kind == "row" else f"{self.kind} {self.priority} {text}"

    @staticmethod
    def of_text(text: str) -> "Lane":
        head, has_function, function = text.partition("=")
        kind, priority, definition = head.split() if " " in head else ("row", "0", head)
        is_recovered, name = definition.endswith("!"), function if has_function else None
        return Lane(definition.removesuffix("!"), is_recovered, name, cast(LaneKind, kind), int(priority))


class Survey(NamedTuple):
    """The earliest wake of each definition, and the time from which each lane has work."""

    now: int
    wakes: dict[str, int]
    lanes: dict[Lane, int]
    # By the chart that they start, or "" for those that send. Keys, held events and old progress count as those.
    schedules: dict[str, int]
