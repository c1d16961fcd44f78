"""Each worker's last sign of life.

It is a row of `rates`, as a worker's ticket is: only that worker writes it, and it is deleted after it `ends`.
Its `at` is when the worker started, and its `lease` describes the worker. Times there are in microseconds.
"""

from typing import NamedTuple

from perdure.engine.store.base import Session

# Every name of a rate has a space in it.
_NAME = "heartbeat"
_KEPT_FOR = 86_400_000


class Heartbeat(NamedTuple):
    started_at: int
    seen_at: int
    # The milliseconds since then, by the database's clock.
    silence: int
    body: str


def beat(session: Session, serial: int, body: str) -> None:
    """`serial` is the microsecond at which the worker started."""
    sql = """INSERT INTO {p}rates VALUES (?, ?, ({now} + ?) * 1000, ?)
        ON CONFLICT (name, at) DO UPDATE SET ends = excluded.ends"""
    session.query(sql, (_NAME, serial, _KEPT_FOR, body))


def remove(session: Session, serial: int) -> None:
    """Those of workers that died long ago go too."""
    session.query("DELETE FROM {p}rates WHERE name = ? AND (at = ? OR ends / 1000 < {now})", (_NAME, serial))


def latest(session: Session, limit: int) -> list[Heartbeat]:
    sql = """SELECT at / 1000, ends / 1000, {now}, lease FROM {p}rates
        WHERE name = ? AND ends / 1000 >= {now} ORDER BY ends + 0 DESC LIMIT ?"""
    rows = session.query(sql, (_NAME, limit))
    return [Heartbeat(at, ends - _KEPT_FOR, now - ends + _KEPT_FOR, body) for at, ends, now, body in rows]
