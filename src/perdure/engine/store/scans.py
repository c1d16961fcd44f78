"""Going through the instances in the order of their ids, which live traffic cannot change."""

from dataclasses import dataclass
from typing import Any

from perdure.engine.store.base import Session
from perdure.engine.store.rows import COLUMNS, ROW_TEXTS, Row

# No id comes after this one.
LAST_ID = "\U0010ffff" * 600


@dataclass(frozen=True, slots=True)
class Scan:
    """Which instances are wanted. Each field that is set narrows them."""

    chart: str | None = None
    # The active instances that are on any other definition than this.
    outdated_by: str | None = None
    # The instances that have finished by this time, and have no incident.
    finished_by: int | None = None
    parents: tuple[str, ...] | None = None

    def where(self, after: str, last: str) -> tuple[str, list[Any]]:
        terms = {
            "id > ? AND id <= ?": (after, last),
            "chart = ?": (self.chart,),
            "status = 'active' AND definition <> ?": (self.outdated_by,),
            "status <> 'active' AND incident_at IS NULL AND entered_at <= ?": (self.finished_by,),
            _among_parents(self.parents or ()): self.parents or (None,),
        }
        chosen = {term: values for term, values in terms.items() if None not in values}
        return " AND ".join(chosen), [value for values in chosen.values() for value in values]


def _among_parents(ids: tuple[str, ...]) -> str:
    return f"parent IN ({', '.join('?' * len(ids))})"


def rows(session: Session, scan: Scan, after: str, last: str, limit: int) -> list[Row]:
    """One page, from the id that follows `after` up to the id `last`."""
    condition, values = scan.where(after, last)
    sql = f"SELECT {COLUMNS} FROM {{p}}instances WHERE {condition} ORDER BY id LIMIT ?"
    return session.instances(session.page(sql, (*values, limit), ROW_TEXTS))


def count(session: Session, scan: Scan, after: str, last: str) -> int:
    condition, values = scan.where(after, last)
    return int(session.query(f"SELECT count(*) FROM {{p}}instances WHERE {condition}", values)[0][0])


def id_after(session: Session, id: str, distance: int) -> str | None:
    found = session.query("SELECT id FROM {p}instances WHERE id > ? ORDER BY id LIMIT 1 OFFSET ?", (id, distance))
    return found[0][0] if found else None


def having_children(session: Session, ids: tuple[str, ...]) -> set[str]:
    sql = f"SELECT DISTINCT parent FROM {{p}}instances WHERE {_among_parents(ids)}"
    return {id for (id,) in session.query(sql, ids)}
