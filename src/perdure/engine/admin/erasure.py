"""Erasing one instance, whatever it is doing, with all that the database has about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from perdure.core.effects import StartActor
from perdure.durable.ids import child_id
from perdure.engine.admin.schedules import Rule
from perdure.engine.instance import codec, correlation, views
from perdure.engine.instance.audit import Act, erased
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.snapshots import consistently, not_found
from perdure.engine.runtime import Runtime
from perdure.engine.store import letters, removal, tables, timetable
from perdure.engine.store.base import Session
from perdure.engine.store.encryption import Values
from perdure.engine.store.errors import DatabaseError
from perdure.errors import UsageError
from perdure.logs import logger


def erase(runtime: Runtime, id: str, vacuum: bool, act: Act) -> int:
    """The instances go last, so that a call which is cut short finds everything when it is made again."""
    runtime.read(lambda session: session.refuse_unknown_keys())  # Data under those would be taken for damaged.
    if runtime.read(act.was_done, erased(id)):
        return 0
    if parent := runtime.read(_waiting_parent, id):
        raise UsageError(f"instance {id!r} is a child that {parent!r} is waiting for; erase that, or let the child end")
    family, keys = runtime.read(_family, runtime.catalog, id)
    has_found = _remove_messages(runtime, family, keys)
    removed = runtime.read(removal.remove_families, [id], keys, act.row(runtime.now(), erased(id), count=len(family)))
    if vacuum:
        remove_traces(runtime)
    if not (removed or has_found):
        raise not_found(id)
    return len(removed)


def remove_traces(runtime: Runtime) -> None:
    if not runtime.read(lambda session: session.remove_traces()):
        logger.warning("The SQLite file keeps the deleted bytes, since it cannot be vacuumed inside a transaction")


@contextmanager
def _despite_damage(message: str, name: str) -> Iterator[None]:
    """What cannot be read must not stand in the way of an erasure."""
    try:
        yield
    except DatabaseError:
        raise
    except Exception:
        logger.warning(message, name)


def _waiting_parent(session: Session, id: str) -> str | None:
    for row in session.load([id]).rows:
        for parent in session.load([row.parent]).rows if row.parent else ():
            with _despite_damage("Instance %r or its parent cannot be read, so the parent may wait for it", id):
                link, queued = codec.decode(row).parent, (task.effect for task in codec.decode(parent).queue.front)
                is_awaited = parent.status == "active" and not (views.is_settled(row) or (link and link.is_detached))
                # A parent that repeats its start of a child would make that child again.
                if is_awaited or any(
                    isinstance(it, StartActor) and child_id(parent.id, it.id, it.token) == id for it in queued
                ):
                    return parent.id
    return None


def _family(session: Session, catalog: Catalog, id: str) -> tuple[set[str], set[str]]:
    """The ids of an instance and its descendants, and the digests of their last correlation keys."""
    ids, keys, generation = set[str](), set[str](), [id]
    while generation:
        ids.update(generation)
        for row in session.load_all(generation):
            with _despite_damage("Instance %r cannot be read, so events that are held for its keys stay", row.id):
                if catalog.get(session, row.definition).machine.chart.correlation_keys:
                    snapshot = consistently(session, row, partial(views.snapshot_of, session, catalog))
                    keys.update(correlation.keys_of(snapshot, even_if_finished=True))
        generation = removal.children(session, generation)
    return ids, keys


def _remove_messages(runtime: Runtime, family: set[str], keys: set[str]) -> bool:
    """Delete the schedules and the dead letters that are addressed to them. Says whether there were any."""
    names, ids, cipher = list[str](), list[str](), runtime.store.cipher
    for row in _rows(runtime, "schedules"):
        with _despite_damage("The schedule %r cannot be read, so it stays, whoever it is for", name := row[0]):
            names += [name] if Rule.parse(cipher.decrypt("schedules", row)[-1]).to in family else []
    for row in _rows(runtime, "dead_letters"):
        with _despite_damage("The dead letter %r cannot be read, so it stays unless one of them holds it", row[1]):
            letter = views.dead_letter_of(*cipher.decrypt("dead_letters", row)[:-1])
            is_theirs = letter.instance_id in family or (letter.key and correlation.digest_of(letter.key) in keys)
            ids += [letter.id] if is_theirs else []
    for name in names:
        runtime.read(timetable.remove, name)
    for id in ids:
        runtime.read(letters.remove, id)
    return bool(names or ids)


def _rows(runtime: Runtime, table: str) -> Iterator[Values]:
    after: Values = ()
    while page := runtime.read(tables.page_after, table, after):
        yield from page
        after = page[-1]
