"""What a process remembers from its last commits. Forgetting any of it costs only time."""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from perdure.engine.instance.agenda import StoredAgenda
from perdure.engine.instance.pages import REFERS, REMEMBERED_FOR, ValueCache
from perdure.engine.instance.snapshots import Stored
from perdure.engine.store.rows import Row

# In characters of JSON. An instance counts for its texts and `_OVERHEAD`, so there are at most 4,000.
_MAX_SIZE, _MAX_ROW_SIZE, _OVERHEAD = 4_000_000, 16_000, 1000
_MAX_SLOW = 300
# How many commits the other instances get for each that the slow ones get.
_TURNS_OF_OTHERS = 7
# A write from a row that has changed is wasted, and costs about as much as this many reads that were saved.
_COST_OF_MISS = 8
_MAX_TRUST = 32
# In milliseconds. Something that is due this soon has to be put in order with an event by the database's own time.
_SOON = 250


@dataclass(slots=True)
class Known:
    """An instance as a commit of this process left it, with the parts of its row parsed."""

    row: Row
    stored: Stored
    agenda: StoredAgenda
    # The time of its next transition, and the size of its row's texts.
    due: int | None
    size: int
    kept_at: float = 0.0

    def is_quiet(self, now: int) -> bool:
        """Whether no other worker has a reason to write it."""
        row = self.row
        return row.lane is None and row.ready_at is None and (row.wake_at is None or row.wake_at > now + _SOON)


@dataclass(slots=True)
class Trust:
    """Its `score` is positive while the quiet rows that this process has written mostly stay as they are."""

    score: int = 0

    def learn(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            self.score = max(self.score - _COST_OF_MISS, -_MAX_TRUST)
        elif self.score < _MAX_TRUST:
            self.score += 1


def is_worth_keeping(row: Row, size: int) -> bool:
    """A row that refers to pages has its large parts in the `ValueCache`."""
    if row.agenda is None and row.status != "active":
        return False
    refers_to_pages = row.context[:1] == REFERS or "\n" + REFERS in row.frame or (row.agenda or "")[:1] == REFERS
    return size < _MAX_ROW_SIZE and not refers_to_pages


class Recent:
    def __init__(self) -> None:
        # A commit that a guard holds up goes on beside the next.
        self.lock = threading.Lock()
        self.known: OrderedDict[str, Known] = OrderedDict()
        self.size = 0
        # A row may stay as it is while its effect runs, and yet be changed by others between its effects.
        self.trust_in_leased, self.trust_in_resting = Trust(), Trust()
        self.values = ValueCache()
        # The instances whose last transitions were slow. They take turns with the others, so delays do not add up.
        self.slow: OrderedDict[str, None] = OrderedDict()
        self.turns_of_others = 0

    def take(self, ids: Iterable[str]) -> dict[str, Known]:
        """A commit changes the parsed parts, so they are its own until it gives them back."""
        found, pop, since = {}, self.known.pop, time.monotonic() - REMEMBERED_FOR
        with self.lock:
            for id in ids:
                if known := pop(id, None):
                    self.size -= known.size + _OVERHEAD
                    if known.kept_at >= since:
                        found[id] = known
        return found

    def keep(self, committed: dict[str, Known]) -> None:
        """Remember what a commit has written, and forget what is oldest."""
        entries, now = self.known, time.monotonic()
        with self.lock:
            size = self.size if entries else 0
            for id, known in committed.items():
                if entries.setdefault(id, known) is known:
                    size, known.kept_at = size + known.size + _OVERHEAD, now
            while entries and (size > _MAX_SIZE or next(iter(entries.values())).kept_at < now - REMEMBERED_FOR):
                size -= entries.popitem(last=False)[1].size + _OVERHEAD
            self.size = size
            while len(self.slow) > _MAX_SLOW:
                self.slow.popitem(last=False)
        if self.values.entries:
            self.values.trim()

    def trust_in(self, row: Row) -> Trust:
        return self.trust_in_resting if row.leased_until is None else self.trust_in_leased

    def whose_turn(self, asked: Collection[str], polled: Collection[str]) -> set[str] | None:
        """The instances that may take transitions in the next commit, if some of them are slow and some are not."""
        slow = {id for id in asked if id in self.slow}
        others = {*asked, *polled} - slow
        if not (slow and others):
            return None
        is_turn_of_slow = self.turns_of_others >= _TURNS_OF_OTHERS and not polled
        self.turns_of_others = 0 if is_turn_of_slow else self.turns_of_others + 1
        return slow if is_turn_of_slow else others
