"""Following an instance: its changes, emitted events and progress, in one order.

A version's emitted events come first, then its change, and then the progress that was stored before the next version.
The caller does the sleeping, so that plain code, async code and HTTP share the rest.
"""

import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

from perdure.chart.data import loads
from perdure.chart.durations import Duration, patience
from perdure.chart.problems import choices
from perdure.engine.arguments import MAX_NUMBER, instance_key, names
from perdure.engine.instance import journal, views
from perdure.engine.instance.snapshots import not_found, row_of
from perdure.engine.records import JournalEntry, StreamItem, StreamKind
from perdure.engine.runtime import Runtime
from perdure.engine.store import progress
from perdure.engine.store.base import Session
from perdure.errors import ConflictError, UsageError

CURSOR = r"([0-9]{1,18})(?:\.([0-9]{1,9})|-([0-9]{1,18}))?"
# In seconds. With the wait before a worker sends progress, this keeps a reader within 100 ms.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.04
# A reader holds one page of each kind for as long as it does not take the items.
_PAGE, _PAGE_SIZE = 100, 256_000


class _Cursor(NamedTuple):
    """After the change `version` and its progress up to a number, and after some events that the next version emits."""

    version: int
    emitted: int = 0
    progress: int = 0

    @staticmethod
    def parse(given: Any) -> "_Cursor":
        match = re.fullmatch(CURSOR, str(given)) if type(given) in (int, str) else None
        if match is None:
            raise UsageError(f"after must be a version or the cursor of an item, not {given!r:.60}")
        return _Cursor(*(int(each or 0) for each in match.groups()))

    @property
    def text(self) -> str:
        return f"{self.version}{f'.{self.emitted}' if self.emitted else f'-{self.progress}' if self.progress else ''}"


class Follower:
    """Once it has given the last item, `ending` is the instance's status."""

    def __init__(
        self, runtime: Runtime, id: Any, after: Any, kinds: Iterable[str] | None, timeout: Duration | None = None
    ) -> None:
        self.runtime, self.id, self.cursor = runtime, instance_key(id), _Cursor.parse(0 if after is None else after)
        self.kinds = names(get_args(StreamKind) if kinds is None else kinds, "kinds")
        for kind in self.kinds.difference(get_args(StreamKind)):
            raise UsageError(f"{kind!r} is no kind of item; {choices(kind, get_args(StreamKind))}")
        self.patience = patience(timeout)
        self.ending: str | None = None
        self.execution: str | None = None
        # The revision of the instance's row when there was last nothing more to read.
        self.read_through: int | None = None
        self.moved_at = self.given_at = time.monotonic()

    @property
    def is_caught_up(self) -> bool:
        return self.read_through is not None

    def pauses(self) -> Iterator[float]:
        """The seconds to wait before each `read`, until the instance has ended or the reader's patience has."""
        while self.ending is None:
            now = time.monotonic()
            if not self.is_caught_up:
                yield 0
            elif now - self.given_at >= self.patience:
                return
            else:
                yield min(_SHORTEST_PAUSE + (now - self.moved_at) / 4, _LONGEST_PAUSE)

    def read(self) -> list[StreamItem]:
        """Raises `InstanceNotFoundError` once the instance is gone, even if another has its id."""
        items = [each for each in self.runtime.read(self._read) if each.kind in self.kinds]
        self.given_at = time.monotonic() if items else self.given_at
        return items

    def _read(self, session: Session) -> list[StreamItem]:
        if self.is_caught_up and session.revision(self.id) == self.read_through:
            return []
        row, start = row_of(session, self.id), self.cursor
        if self.execution not in (None, row.execution):
            raise not_found(self.id)
        if start.version > row.version:
            raise ConflictError(f"instance {self.id!r} is at version {row.version}, before {start.version}")
        if start == _Cursor(0):
            start = _Cursor(journal.first_version(session, self.id) - 1, 0, MAX_NUMBER)
        # The row was read first, so the progress of all its earlier versions is there.
        after, wanted = (start.version, MAX_NUMBER if start.emitted else start.progress), "progress" in self.kinds
        batches = progress.following(session, self.id, after, row.version, _PAGE, _PAGE_SIZE) if wanted else []
        last = batches[-1][0] if batches else row.version
        count = min(last - start.version, _PAGE)
        entries = (
            [journal.entry_of(*it).entry for it in session.journal(self.id, start.version, count, _PAGE_SIZE)]
            if count
            else []
        )
        if entries and entries[0].version > start.version + 1:
            raise ConflictError(f"the journal of instance {self.id!r} was trimmed to version {entries[0].version}")
        last = min(last, entries[-1].version if entries else start.version)
        placed = [each for entry in entries if entry.version <= last for each in _of_entry(entry, start)]
        placed += [each for batch in batches if batch[0] <= last for each in _of_progress(*batch, start)]
        placed.sort(key=lambda each: each[0])
        self.execution, self.read_through = row.execution, None if placed else row.revision
        if placed:
            self.cursor, self.moved_at = placed[-1][0], time.monotonic()
        elif views.is_settled(row):
            self.ending = row.status
        return [item for _, item in placed]


def _of_entry(entry: JournalEntry, start: _Cursor) -> Iterator[tuple[_Cursor, StreamItem]]:
    for number, event in enumerate(entry.emitted, 1):
        if (cursor := _Cursor(entry.version - 1, number)) > start:
            yield cursor, StreamItem("emit", cursor.text, event)
    yield _Cursor(entry.version), StreamItem("change", str(entry.version), entry)


def _of_progress(version: int, last: int, body: str, start: _Cursor) -> Iterator[tuple[_Cursor, StreamItem]]:
    (effect_id, function, attempt, before), items = loads(body)
    for count, data in enumerate(items, 1):
        if (cursor := _Cursor(version, 0, last - len(items) + count)) > start:
            yield cursor, StreamItem("progress", cursor.text, data, effect_id, function, attempt, before + count)
