"""The latest changes of state. No index has the journal's times, so they are found through their instances."""

from collections.abc import Collection
from typing import Any, NamedTuple

from perdure.chart.data import dumps
from perdure.engine.store.base import Session


class Moved(NamedTuple):
    """A row of the journal from its version on, and the state of the row before it, if there is one."""

    entry: tuple[Any, ...]
    source: str | None


def latest_movers(session: Session, place: int, since: int, limit: int) -> list[tuple[int, str]]:
    """When each entered the place, and its id."""
    sql = """SELECT entered_at, id FROM {p}instances WHERE place = ? AND entered_at >= ?
        ORDER BY entered_at DESC, id DESC LIMIT ?"""
    return session.query(sql, (place, since, limit))


def time_at_depth(session: Session, ids: Collection[str], depth: int) -> int | None:
    """The latest time of an entry that has `depth` more after it, in any of these journals."""
    sql = """SELECT max((SELECT at FROM {p}journal WHERE instance = it.id AND version = it.version - ?))
        FROM {p}instances it WHERE id {in_texts}"""
    time: int | None = session.query(sql, (depth, dumps(list(ids))))[0][0]
    return time


def latest(session: Session, ids: Collection[str], depth: int, since: int, limit: int) -> tuple[list[Moved], bool]:
    """The changes of state among each journal's last `depth` entries, from the latest, and whether there are more."""
    # A cross join keeps SQLite to this order of the tables.
    sql = """SELECT instance, version, at, outcome, state, event, detail, source, count(*) OVER () FROM (
        SELECT entry.*, (
            SELECT state FROM {p}journal WHERE instance = entry.instance AND version = entry.version - 1
        ) AS source FROM {p}instances it CROSS JOIN {p}journal entry
        WHERE it.id {in_texts} AND entry.instance = it.id AND entry.version > it.version - ? AND entry.at >= ?
    ) entries WHERE outcome = 'applied' AND (version = 1 OR source <> state) ORDER BY at DESC LIMIT ?"""
    rows = session.page(sql, (dumps(list(ids)), depth, since, limit), ["event", "detail"])
    entries = session.decrypted("journal", (row[:7] for row in rows))
    found = [Moved(entry[1:], row[7]) for entry, row in zip(entries, rows, strict=True)]
    return found, bool(rows) and rows[0][8] > len(rows)
