"""The queries of correlation keys, and of the events that are held for them.

Neither side waits for the other's transaction, so an event can be held just as an instance takes its key, with neither
seeing the other. Each therefore leaves a `check_at`, and a worker looks again after whichever was committed last.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from perdure.chart.data import dumps
from perdure.engine.store import letters
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Held

_HELD = ", ".join(Held._fields)
_AT_ONCE = 500


class Owner(NamedTuple):
    instance: str
    since: int


def owners(session: Session, digests: Collection[str]) -> dict[str, Owner]:
    sql = "SELECT digest, instance, at FROM {p}keys WHERE digest {in_texts}"
    return {digest: Owner(*rest) for digest, *rest in session.query(sql, (dumps(list(digests)),))}


def having_held(session: Session, digests: Collection[str]) -> set[str]:
    sql = "SELECT DISTINCT digest FROM {p}held WHERE digest {in_texts}"
    return {digest for (digest,) in session.query(sql, (dumps(list(digests)),))}


def _held(session: Session, sql: str, *values: object) -> list[Held]:
    return list(map(Held._make, session.decrypted("held", session.page(sql, values, ["body"]))))


def held_for(session: Session, digest: str, since: int) -> Iterator[Held]:
    """The events whose time had not run out by `since`, in the order in which they came."""
    sql = f"""SELECT {_HELD} FROM {{p}}held WHERE digest = ? AND until > ? AND (number, id) > (?, ?)
        ORDER BY number, id LIMIT {_AT_ONCE}"""
    after = (0, "")
    while page := _held(session, sql, digest, since, *after):
        yield from page
        after = (page[-1].number, page[-1].id)


class Holding(NamedTuple):
    """How many events a key holds, the size of their texts, and the number of the last."""

    count_of_events: int
    size: int
    last: int


def holding(session: Session, digest: str) -> Holding:
    sql = "SELECT count(*), coalesce(sum(length(body)), 0), coalesce(max(number), 0) FROM {p}held WHERE digest = ?"
    return Holding._make(map(int, session.query(sql, (digest,))[0]))


def is_held(session: Session, id: str, now: int) -> bool:
    return bool(session.query("SELECT 1 FROM {p}held WHERE id = ? AND until > ?", (id, now)))


def hold(session: Session, held: Held, now: int) -> bool:
    """Says whether it was stored, which it is not while an event with its id is still waiting."""
    sql = """INSERT INTO {p}held AS old VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
        SET number = excluded.number, until = excluded.until, check_at = excluded.check_at, body = excluded.body
        WHERE old.until <= ? RETURNING 1"""
    return bool(session.query(sql, (*session.encrypted("held", held), now)))


def awaited_by(session: Session, instances: Collection[str]) -> dict[str, dict[str, int]]:
    """For each instance, the keys that still have held events, each with when it was taken."""
    sql = """SELECT instance, digest, at FROM {p}keys it WHERE instance {in_texts}
        AND (SELECT max(until) FROM {p}held WHERE digest = it.digest) > at"""
    found: dict[str, dict[str, int]] = {}
    for instance, digest, at in session.query(sql, (dumps(list(instances)),)):
        found.setdefault(instance, {})[digest] = at
    return found


def keys_to_check(session: Session, now: int, after: tuple[int, str]) -> list[tuple[int, str, str]]:
    """The time, digest and instance of each."""
    sql = f"""SELECT check_at, digest, instance FROM {{p}}keys WHERE check_at <= ? AND (check_at, digest) > (?, ?)
        ORDER BY check_at, digest LIMIT {_AT_ONCE}"""
    return session.query(sql, (now, *after))


def held_to_check(session: Session, now: int, after: tuple[int, str]) -> list[Held]:
    sql = f"""SELECT {_HELD} FROM {{p}}held WHERE check_at <= ? AND (check_at, id) > (?, ?)
        ORDER BY check_at, id LIMIT {_AT_ONCE}"""
    return _held(session, sql, now, *after)


def note_keys_checked(session: Session, keys: Collection[tuple[str, str]]) -> int:
    """Each is a digest and its instance. Returns how many of them were there, and not locked."""
    sql = """UPDATE {p}keys SET check_at = NULL WHERE digest {among} SELECT digest FROM {p}keys
        WHERE digest {in_texts} AND coalesce((digest || instance) {in_texts}, FALSE) {unless_locked})) RETURNING 1"""
    digests, pairs = [digest for digest, _ in keys], ["".join(each) for each in keys]
    return len(session.query(sql, (dumps(digests), dumps(pairs))))


def note_held_checked(session: Session, ids: Collection[str]) -> int:
    sql = """UPDATE {p}held SET check_at = until WHERE id {among}
        SELECT id FROM {p}held WHERE id {in_texts} {unless_locked})) RETURNING 1"""
    return len(session.query(sql, (dumps(list(ids)),)))


def expire(session: Session, late: Collection[tuple[Held, str, str]], now: int) -> list[str]:
    """Replace held events with dead letters, each with its id and body. Returns the ids of the new letters."""
    session.lock(())
    gone = drop(session, [held.id for held, *_ in late], now)
    return letters.add(session, ((id, now, body, id) for held, id, body in late if held.id in gone))


def drop(session: Session, ids: Collection[str], ended_by: int) -> set[str]:
    """Delete the held events whose time ends by then, unless they are locked. Returns their ids."""
    sql = """DELETE FROM {p}held WHERE id {among} SELECT id FROM {p}held
        WHERE id {in_texts} AND coalesce(until <= ?, FALSE) {unless_locked})) RETURNING id"""
    return {id for (id,) in session.query(sql, (dumps(list(ids)), ended_by))}
