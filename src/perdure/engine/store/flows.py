"""The queries of flow control.

A row of `waits` says that an instance has something in a lane from the time `due`. Its `flow` is the digests of the
lane and the tenant, then the limit keys, and a full stop. So one index has each lane's tenants in order, each tenant's
keys, and each flow's instances by age.

A row of `rates` has the time of a start under a rate, the end of a hold on it, or a worker's ticket, and `ends` when it
stops mattering. No worker changes another's row, so none waits for another.
"""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from perdure.chart.data import dumps
from perdure.durable.ids import digest
from perdure.engine.store.base import Session
from perdure.engine.store.counts import MAX_COUNT
from perdure.engine.store.rows import Lane

_DIGEST = 12
TENANT_END = 2 * _DIGEST
# In microseconds. A commit that read the clock this long ago has missed the starts that it books.
_KEPT_FOR = 5_000_000

# One probe gives a group's first flow and that flow's first wait. A recursive query can take them only as one text.
_FIRST = """SELECT flow || ' ' || due || ' ' || instance FROM {p}{first_waits}
    WHERE flow > %s AND flow < ? ORDER BY flow, due LIMIT 1"""
_START = "substr(value, 1, CAST(? AS INTEGER)) || '~'"
_GROUPS = f"""WITH RECURSIVE walk(value, number) AS (
        SELECT ({_FIRST % "?"}), 1
        UNION ALL SELECT ({_FIRST % _START}), number + 1 FROM walk WHERE value IS NOT NULL AND number < ?)
    SELECT value, CASE WHEN substr(value, {TENANT_END + 1}, 1) <> '.' THEN (
        SELECT max(flow) FROM {{p}}{{first_waits}} WHERE flow < {_START}
    ) END FROM walk WHERE value IS NOT NULL ORDER BY number"""


class Group(NamedTuple):
    """Flows that begin alike: the first of them, when its first work is due, and whether it is the only one."""

    flow: str
    due: int
    is_single: bool
    # The instance that has that work.
    instance: str


class Booking(NamedTuple):
    """A row of `rates`. One that stands for the start of a single `lease` can be cancelled."""

    name: str
    at: int
    ends: int
    lease: str | None = None


@lru_cache(maxsize=10_000)
def _digest(text: str) -> str:
    return digest(text.encode(errors="backslashreplace").decode())[:_DIGEST]


def prefix(lane: Lane) -> str:
    return _digest(lane.text)


def flow_of(lane: Lane, tenant: str | None, limit_keys: str) -> str:
    return f"{prefix(lane)}{_digest('' if tenant is None else '=' + tenant)}{limit_keys}."


def limit_keys(flow: str) -> str:
    return flow[TENANT_END:-1]


def after(start: str) -> str:
    """A text that comes right after all the flows with this start."""
    return f"{start}~"


def groups(session: Session, after: str, end: str, width: int, limit: int) -> list[Group]:
    """A flow without limit keys is its tenant's only one, so the group's last flow is looked up only for the others."""
    found = []
    for first, last in session.query(_GROUPS, (after, end, width, end, limit, width)):
        flow, due, instance = first.split(" ", 2)
        found.append(tuple.__new__(Group, (flow, int(due), last is None or last == flow, instance)))
    return found


def oldest(session: Session, lane: Lane, now: int, limit: int) -> list[str]:
    """The flow of each of a lane's first waits."""
    sql = "SELECT flow FROM {p}waits WHERE lane = ? AND due <= ? ORDER BY due LIMIT ?"
    return [flow for (flow,) in session.query(sql, (lane.text, now, limit))]


def count_waiting(session: Session, lane: Lane, now: int) -> int:
    """How many instances wait in a lane. It stops reading at one more than `MAX_COUNT`."""
    table, id, time = ("instances", "id", "ready_at") if lane.kind == "row" else ("waits", "instance", "due")
    sql = f"""SELECT count(*), count(DISTINCT {id}) FROM (
        SELECT {id} FROM {{p}}{table} WHERE lane = ? AND {time} <= ? ORDER BY {time} LIMIT ?) few"""
    [(rows, instances)] = session.query(sql, (lane.text, now, MAX_COUNT + 1))
    return int(rows if rows > MAX_COUNT else instances)


def latest_times(session: Session, names: Collection[str]) -> dict[str, int]:
    return session.by_name("SELECT name, max(at) FROM {p}rates", names)


def add_times(session: Session, rows: Iterable[Booking]) -> None:
    session.lock(())
    for row in sorted(set(rows)):
        session.query("INSERT INTO {p}rates VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", row)


def tickets(session: Session, names: Collection[str], now: int) -> list[tuple[str, int]]:
    sql = "SELECT name, at FROM {p}rates WHERE name {in_texts} AND coalesce(ends > ?, FALSE)"
    return session.query(sql, (dumps(list(names)), now))


def put_tickets(session: Session, rows: Collection[Booking], now: int) -> None:
    sql = "INSERT INTO {p}rates VALUES (?, ?, ?, ?) ON CONFLICT (name, at) DO UPDATE SET ends = excluded.ends"
    session.lock(())
    for row in sorted(rows):
        session.query(sql, row)
    forget_times(session, now, len(rows))
    session.commit()


def cancel_times(session: Session, rows: Iterable[Booking]) -> None:
    """It is safe to repeat, since a time that has been booked anew has another lease."""
    sql = """DELETE FROM {p}rates WHERE (name, at) IN (
        SELECT name, at FROM {p}rates WHERE name = ? AND at = ? AND lease = ? {unless_locked})"""
    session.lock(())
    for row in rows:
        session.query(sql, (row.name, row.at, row.lease))
    session.commit()


def forget_times(session: Session, now: int, added: int) -> None:
    """More rows may go than were `added`, so the table stays small."""
    sql = """DELETE FROM {p}rates WHERE ends < ? AND (name, at) IN (
        SELECT name, at FROM {p}rates WHERE ends < ? ORDER BY ends LIMIT ? {unless_locked})"""
    session.query(sql, (now - _KEPT_FOR, now - _KEPT_FOR, 2 * added + 10))


def published_limits(session: Session) -> dict[str, str]:
    """By function: the limits that the last worker to start had for it."""
    return dict(session.query("SELECT name, body FROM {p}limits"))


def publish_limits(session: Session, function: str, body: str | None) -> None:
    if body is None:
        session.query("DELETE FROM {p}limits WHERE name = ?", (function,))
    else:
        sql = "INSERT INTO {p}limits VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET body = excluded.body"
        session.query(sql, (function, body))
