"""The pages of one instance: numbered texts, in named groups, for whatever would make its row large.

Pages are read after the row and written only with it, so the check of the row's revision covers them.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure.engine.store.base import Session
from perdure.engine.store.rows import PAGE_BYTES, Change, Row
from perdure.errors import StoreError

# A text in a row that begins with this refers to pages. It is not JSON, so format 1's code refuses such a row.
REFERS = "@"
_CACHE_BYTES = 32 << 20
# In seconds. An instance that has been still for this long may well have finished or been erased elsewhere.
REMEMBERED_FOR = 10.0


class OvertakenError(Exception):
    """Another commit changed the instance while it was being read."""


@dataclass(slots=True)
class Budget:
    """What a commit may still spend on a group of its instances, so that the others get their turn soon."""

    ends_at: float = float("inf")
    bytes_left: int = PAGE_BYTES
    is_used: bool = False

    def is_spent(self) -> bool:
        return self.bytes_left <= 0 or time.monotonic() > self.ends_at


class Cached(NamedTuple):
    """`name` is unique to the content, so an entry is right for whoever refers to it, committed or not."""

    name: Any
    value: Any
    size: int


@dataclass(slots=True)
class ValueCache:
    """The large values that commits used last, parsed. Nothing may change them."""

    # Each has the moment at which it was last used.
    entries: dict[tuple[str, str], tuple[Cached, float]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    size: int = 0

    def get(self, instance: str, role: str) -> Cached | None:
        found = self.entries.get((instance, role))
        return found[0] if found else None

    def put(self, instance: str, role: str, entry: Cached) -> None:
        with self.lock:
            replaced = self.entries.pop((instance, role), None)
            self.entries[instance, role] = entry, time.monotonic()
            self.size += entry.size - (replaced[0].size if replaced else 0)
        self.trim()

    def trim(self) -> None:
        with self.lock:
            since = time.monotonic() - REMEMBERED_FOR
            while self.entries:
                key, (oldest, used_at) = next(iter(self.entries.items()))
                if self.size <= _CACHE_BYTES and used_at >= since:
                    break
                del self.entries[key]
                self.size -= oldest.size


class Pages:
    __slots__ = ("budget", "cache", "removed", "row", "session", "written")

    def __init__(self, session: Session, row: Row, budget: Budget | None = None, cache: ValueCache | None = None):
        """Without a `cache`, the values that are read belong to the reader alone."""
        self.session = session
        self.row = row
        self.budget = budget or Budget()
        self.cache = cache or ValueCache()
        self.written: dict[tuple[str, int], str] = {}
        self.removed: set[tuple[str, int]] = set()

    def read(self, group: str, first: int, end: int, size: int = PAGE_BYTES) -> list[tuple[int, str]]:
        """The page `first`, and those that follow it before `end` until their texts reach `size`."""
        if (group, first) in self.written:
            return [(first, self.written[group, first])]
        found = self.session.pages(self.row.id, group, first, end, size)
        if not found or found[0][0] != first:
            raise self.missing(group)
        self.budget.bytes_left -= sum(len(body) for _, body in found)
        return found

    def missing(self, group: str) -> Exception:
        """The error for a page that is not as the row says."""
        if [row.revision for row in self.session.load([self.row.id]).rows] != [self.row.revision]:
            return OvertakenError()
        return StoreError(f"instance {self.row.id!r} is damaged: a page of its {group!r} is missing")

    def take(self, group: str, first: int, end: int, size: int = PAGE_BYTES) -> list[str]:
        """Read pages, and remove them."""
        found = self.read(group, first, end, size)
        for number, _ in found:
            self.remove(group, number)
        return [body for _, body in found]

    def write(self, group: str, number: int, body: str) -> None:
        self.removed.discard((group, number))
        self.written[group, number] = body
        self.budget.bytes_left -= len(body)

    def remove(self, group: str, number: int) -> None:
        self.written.pop((group, number), None)
        self.removed.add((group, number))

    def add_to(self, change: Change) -> None:
        change.added += [("pages", (self.row.id, *key, body)) for key, body in self.written.items()]
        change.removed += [("pages", (self.row.id, *key)) for key in sorted(self.removed)]
