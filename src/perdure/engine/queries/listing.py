"""Finding instances by their filters, a page at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, get_args

from perdure.chart.durations import Duration, milliseconds
from perdure.core.machine import Machine
from perdure.core.snapshot import Status
from perdure.engine.arguments import MAX_NUMBER, chart_id, identifier, whole
from perdure.engine.instance import views
from perdure.engine.instance.catalog import Catalog
from perdure.engine.records import Instance
from perdure.engine.runtime import Runtime
from perdure.engine.store import lists
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Place, Row
from perdure.errors import InstanceNotFoundError, UsageError

# No index has both ids and times, so all that match a prefix are read to be sorted.
MAX_PREFIX_MATCHES = 10_000


def select(
    runtime: Runtime,
    chart: str | Machine | None = None,
    state: str | None = None,
    status: Status | None = None,
    older_than: Duration | None = None,
    incident: bool = False,
    parent: str | None = None,
    version: str | None = None,
    id_prefix: str | None = None,
    after: str | None = None,
    limit: int = 100,
    view: Callable[[Session, Catalog, Row], Instance] = views.described,
) -> Callable[[Session], Iterator[Instance]]:
    """Check the filters, and give the query. It reads each instance only when that is asked for."""
    if status is not None and status not in get_args(Status):
        raise UsageError(f"status is {status!r}, but must be one of {', '.join(get_args(Status))}")
    whole(limit, "limit")
    chart, state = chart_id(chart), state if state is None or isinstance(state, str) else identifier(state, "state")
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
            bound = min(before, (runtime.settings.now(session) - milliseconds(older_than) + 1, ""))
        if (chart, state, status, version) != (None, None, None, None):
            places = [
                each.place
                for each in _places(session, chart, state, status)
                if version in (None, each.definition)
                or version == runtime.catalog.get(session, each.definition).machine.version
            ]
        if prefix is not None and lists.has_more_with_prefix(session, prefix, MAX_PREFIX_MATCHES):
            raise UsageError(f"more than {MAX_PREFIX_MATCHES:,} ids start with {prefix!r}; give more of the id")
        left = limit
        # One that moves between the reads is left out. Others take its room, since a short page means the end.
        while room := left:
            if parent is None and prefix is None and not incident:
                every = [each.place for each in session.places()] if places is None else places
                found = [key for place in every for key in lists.latest_in(session, place, bound, room)]
            else:
                found = lists.narrowed(session, parent, incident, prefix)
                found = [key for key in found if key[:2] < bound and (places is None or key.place in places)]
            keys = sorted(found, reverse=True)[:room]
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


def _places(session: Session, chart: str | None, state: str | None, status: Status | None) -> list[Place]:
    return [
        each
        for each in session.places()
        if chart in (None, each.chart) and status in (None, each.status)
        if state is None or views.is_in(each.state, state)
    ]


def places(runtime: Runtime, chart: str | Machine, state: str | None, status: Status | None) -> list[int]:
    """The places of the instances that these filters find."""
    select(runtime, chart, state, status)  # this checks them
    return [each.place for each in runtime.read(_places, chart_id(chart), state, status)]


def outlines(runtime: Runtime, /, **filters: Any) -> list[Instance]:
    """As `Engine.list`, but with no contexts, so that large ones cost nothing."""
    return runtime.read_all(select(runtime, view=views.outline, **filters))
