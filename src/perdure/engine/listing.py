"""Listing instances, dead letters and schedules, a page at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import starmap
from typing import Any, get_args

from perdure.chart.durations import Duration, milliseconds
from perdure.core.snapshot import Status
from perdure.engine import views
from perdure.engine.arguments import MAX_NUMBER, identifier, instance_key, page_bounds, whole
from perdure.engine.catalog import Catalog
from perdure.engine.records import DeadLetter, Instance, Schedule
from perdure.engine.runtime import Runtime
from perdure.engine.schedules import record_of
from perdure.engine.store.base import Row, Session
from perdure.errors import InstanceNotFoundError, UsageError

# No index has both ids and times, so all that match a prefix are read to be sorted.
MAX_PREFIX_MATCHES = 10_000

Condition = tuple[str, list[Any]]


def select(
    runtime: Runtime,
    *,
    chart: str | None = None,
    state: str | None = None,
    status: Status | None = None,
    older_than: Duration | None = None,
    incident: bool = False,
    parent: str | None = None,
    after: str | None = None,
    limit: int = 100,
    version: str | None = None,
    id_prefix: str | None = None,
    view: Callable[[Session, Catalog, Row], Instance] = views.described,
) -> Callable[[Session], Iterator[Instance]]:
    """Check the filters, and give the query. It reads each instance only when that is asked for."""
    if status is not None and status not in get_args(Status):
        raise UsageError(f"status is {status!r}, but must be one of {', '.join(get_args(Status))}")
    whole(limit, "limit")
    parent = None if parent is None else identifier(parent, "parent")
    prefix = None if id_prefix is None else identifier(id_prefix, "id_prefix")
    version = None if version is None else identifier(version, "version")
    before = (MAX_NUMBER, "")
    if after is not None:
        moment, _, id = str(after).partition(":")
        if not (moment.removeprefix("-").isdecimal() and len(moment) < 18 and id):
            raise UsageError(f"after must be the cursor of an instance, not {after!r:.60}")
        before = (int(moment), identifier(id, "a cursor"))

    def query(session: Session) -> Iterator[Instance]:
        bound, places = before, None
        if older_than is not None:
            bound = min(before, (runtime.now(session) - milliseconds(older_than) + 1, ""))
        if (chart, state, status, version) != (None, None, None, None):
            places = [
                each.place
                for each in session.places()
                if chart in (None, each.chart) and status in (None, each.status)
                if state is None or views.is_in(each.state, state)
                if version in (None, each.definition)
                or version == runtime.catalog.get(session, each.definition).machine.version
            ]
        narrowing: list[Condition] = [] if parent is None else [("parent = ?", [parent])]
        narrowing += [("incident_at >= ?", [-MAX_NUMBER])] if incident else []
        narrowing += [] if prefix is None else [_starting_with(session, prefix)]
        left = limit
        # One that moves between the reads is left out. Others take its room, since a short page means the end.
        while room := left:
            keys = sorted(_keys(session, places, narrowing, bound, room), reverse=True)[:room]
            wanted = set(keys)
            for row in session.load_all(id for _, id, _ in keys):
                if (row.entered_at, row.id, row.place) in wanted:
                    with suppress(InstanceNotFoundError):
                        instance = view(session, runtime.catalog, row)
                        if instance.entered_at == row.entered_at:
                            left -= 1
                            yield instance
            if len(keys) < room:
                return
            bound = keys[-1][:2]

    return query


def outlines(runtime: Runtime, /, **filters: Any) -> list[Instance]:
    """As `Engine.list`, but with no contexts, so that large ones cost nothing."""
    return runtime.read_all(select(runtime, view=views.outline, **filters))


def dead_letters(instance_id: Any, after: Any, limit: Any) -> Callable[[Session], Iterator[DeadLetter]]:
    key, (start, count) = None if instance_id is None else instance_key(instance_id), page_bounds(after, limit)
    return lambda session: starmap(views.dead_letter_of, session.dead_letters(key, start, count))


def schedules(after: Any, limit: Any) -> Callable[[Session], Iterator[Schedule]]:
    start, count = page_bounds(after, limit)
    return lambda session: starmap(record_of, session.schedules(start, count))


def _keys(
    session: Session, places: list[int] | None, narrowing: list[Condition], before: tuple[int, str], limit: int
) -> list[tuple[int, str, int]]:
    """The time, id and place of instances, among which are the last `limit` to come before `before`."""
    head = "SELECT entered_at, id, place FROM {p}instances WHERE "
    if narrowing:
        wanted = None if places is None else set(places)
        sql = head + " AND ".join(condition for condition, _ in narrowing)
        found = session.query(sql, [value for _, values in narrowing for value in values])
        return [key for key in found if key[:2] < before and (wanted is None or key[2] in wanted)]
    sql = head + "place = ? AND (entered_at, id) < (?, ?) ORDER BY entered_at DESC, id DESC LIMIT ?"
    every = [each.place for each in session.places()] if places is None else places
    return [key for place in every for key in session.query(sql, (place, *before, limit))]


def _starting_with(session: Session, prefix: str) -> Condition:
    condition, ends = "id BETWEEN ? AND ?", [prefix, prefix + "\U0010ffff" * 255]
    sql = f"SELECT id FROM {{p}}instances WHERE {condition} ORDER BY id LIMIT 1 OFFSET ?"
    if session.query(sql, (*ends, MAX_PREFIX_MATCHES)):
        raise UsageError(f"more than {MAX_PREFIX_MATCHES:,} ids start with {prefix!r}; give more of the id")
    return condition, ends
