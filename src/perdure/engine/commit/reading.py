"""The rows that a commit starts from. Those that this process wrote last are assumed to be unchanged, and not read.

That is as safe as a row that was read a moment ago, since a write holds only if the row still has its revision. An
answer that writes nothing has no such check, so its row is read afterwards.
"""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from perdure.engine.commit.recent import Known, Recent
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row


@dataclass(slots=True)
class Reading:
    now: int
    rows: dict[str, Row]
    # The parsed parts of those rows that are as this process left them.
    known: dict[str, Known]
    # The rows that were not read.
    assumed: dict[str, Row]
    # Those for which the page had no room.
    left_out: Collection[str] = ()

    def disproved(self, session: Session, ids: Collection[str]) -> set[str]:
        """Those of the assumed instances that are not as they were taken to be."""
        current = {row.id: row.revision for row in session.load(ids).rows}
        return {id for id in ids if current.get(id) != self.assumed[id].revision}


def read(
    session: Session,
    recent: Recent,
    settings: Settings,
    asked: Collection[str],
    polled: dict[str, Row],
    must_read: Container[str],
) -> Reading:
    """The rows that are `asked` for, beside those that a poll has read already."""
    known = recent.take((*asked, *polled) if polled else asked)
    reading = Reading(0, {}, {}, {})
    trusted = [id for id in asked if id in known and id not in must_read and recent.trust_in(known[id].row).score > 0]
    estimate = session.estimate_now() if trusted else None
    if estimate is not None:
        reading.now = settings.clock.now() if settings.clock else estimate
        for id in trusted:
            if (it := known[id]).is_quiet(reading.now):
                reading.rows[id], reading.known[id], reading.assumed[id] = it.row, it, it.row
    if polled or len(reading.assumed) < len(asked):
        now, loaded, reading.left_out = session.load([id for id in asked if id not in reading.assumed])
        reading.now = settings.clock.now() if settings.clock else now
        _compare((*loaded, *polled.values()), known, reading, recent)
    elif estimate is not None and not settings.clock:
        session.rely_on_estimate(estimate)
    return reading


def _compare(rows: Iterable[Row], known: dict[str, Known], reading: Reading, recent: Recent) -> None:
    """Add the rows that were read, and learn from them whether they could have been assumed."""
    for row in rows:
        reading.rows[row.id] = row
        if it := known.get(row.id):
            if is_same := it.row == row:
                reading.known[row.id] = it
            if it.is_quiet(reading.now):
                recent.trust_in(it.row).learn(is_same)
