"""The progress that functions have reported, which is kept for a while so that readers can catch up.

A row has the items of one attempt that were stored together. It comes after the journal entry `version`, and `number`
is that of its last item, which grows within a version.
"""

from perdure.engine.store.base import Session

# In milliseconds. Rows end on whole minutes, so that workers delete many at a time.
KEPT_FOR, _MINUTE = 3_600_000, 60_000
_AT_ONCE = 1000


def kept_until(now: int) -> int:
    return now + KEPT_FOR + -now % _MINUTE


def following(
    session: Session, instance: str, after: tuple[int, int], last_version: int, limit: int, size: int
) -> list[tuple[int, int, str]]:
    """The version, number and body of the rows that come after a version and number."""
    sql = """SELECT instance, version, number, until, body FROM {p}progress
        WHERE instance = ? AND (version, number) > (?, ?) AND version <= ? ORDER BY version, number LIMIT ?"""
    rows = session.decrypted("progress", session.page(sql, (instance, *after, last_version, limit), ["body"], size))
    return [(version, number, body) for _, version, number, _, body in rows]


def expire_some(session: Session, now: int) -> int:
    if not session.query("SELECT 1 FROM {p}progress WHERE until <= ? ORDER BY until LIMIT 1", (now,)):
        return 0
    sql = f"""DELETE FROM {{p}}progress WHERE (instance, version, number) IN (SELECT instance, version, number
        FROM {{p}}progress WHERE until <= ? ORDER BY until LIMIT {_AT_ONCE} {{unless_locked}}) RETURNING 1"""
    return len(session.query(sql, (now,)))
