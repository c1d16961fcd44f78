"""The public calls that find instances and read their past."""

import builtins
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Unpack

from perdure.chart.durations import Duration, instant, milliseconds
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot, Status
from perdure.engine.arguments import Filters, chart_id, identifier, instance_key, receiver
from perdure.engine.instance import journal
from perdure.engine.instance.snapshots import row_of
from perdure.engine.queries import listing, traffic
from perdure.engine.queries.selection import Selection
from perdure.engine.records import Instance, JournalEntry, Key, Traffic
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import Session
from perdure.errors import UsageError


class QueryCalls:
    """A part of `Engine`."""

    _runtime: Runtime

    def get(self, id: str | Key, *, connection: Any = None) -> Instance:
        """Read an instance as it is now.

        Args:
            id: The instance's id, or a `Key` that it has.
            connection: Your own connection to the same database, to see what your transaction has done.

        Raises:
            InstanceNotFoundError: There is no such instance.
        """
        return self._runtime.get(receiver(id), connection)

    def list(
        self,
        *,
        chart: str | Machine | None = None,
        state: str | None = None,
        status: Status | None = None,
        older_than: Duration | None = None,
        incident: bool = False,
        paused: bool = False,
        parent: str | None = None,
        version: str | None = None,
        id_prefix: str | None = None,
        search: str | None = None,
        where: Mapping[str, Any] | None = None,
        order_by: str | None = None,
        after: str | None = None,
        limit: int = 100,
        connection: Any = None,
    ) -> builtins.list[Instance]:
        """Find the instances that match all the filters given.

        Args:
            chart: A chart, or its id.
            state: A state's path. It also matches the states inside it.
            status: `active`, `done`, `error` or `stopped`.
            older_than: The least time spent in `state`, or without one the least time since any state changed.
            incident: Only those that have an incident.
            paused: Only those that are paused.
            parent: Only the children of this instance.
            version: A chart's declared version, or a definition's hash.
            id_prefix: The start of the id. At most 10,000 ids may have it.
            search: Any part of the id, in any case, or the value of an indexed field or a correlation key. It reads
                every id that the chart, state, status and version allow, and at most 10,000 may match.
            where: Conditions on the chart's indexed fields. A key is a field's name, for equality, or the name and one
                of `__gt`, `__gte`, `__lt`, `__lte`, `__in` and `__isnull`.
            order_by: An indexed field, `age` or `entered_at`, with `-` before it for the greatest first. The default
                is from the one that entered its state last.
            after: The `cursor` of the last instance of the page before.
            limit: The size of the page.
            connection: Your own connection to the same database, to see what your transaction has done.

        Returns:
            The instances. Fewer than `limit` means that there are no more.

        Raises:
            UsageError: A filter or the cursor is malformed, a field is not indexed, or too many match the search.
            DataError: A value in `where` is unfit for its field.

        Example:
            ```python
            engine.list(chart="claim", state="open", where={"team": "a", "cents__gte": 90}, order_by="-cents")
            ```
        """
        selection = Selection(
            self._runtime.on(connection, writes=False),
            order_by,
            chart=chart,
            state=state,
            status=status,
            older_than=older_than,
            incident=incident,
            paused=paused,
            parent=parent,
            version=version,
            id_prefix=id_prefix,
            search=search,
            where=where,
        )
        return selection.runtime.read_all(listing.select(selection, after, limit))

    def count(self, *, connection: Any = None, **filters: Unpack[Filters]) -> int:
        """Count the instances that `list` would find. It takes longer the more there are.

        Args:
            connection: Your own connection to the same database, to see what your transaction has done.
            **filters: Those of `list`.

        Raises:
            UsageError: A filter is malformed, or a field is not indexed.
            DataError: A value in `where` is unfit for its field.
        """
        runtime = self._runtime.on(connection, writes=False)
        return runtime.read(listing.count, Selection(runtime, **filters))

    def traffic(
        self, chart: str | Machine, *, version: str | None = None, within: Duration = "1h", connection: Any = None
    ) -> Traffic:
        """Count the changes of state that a chart's instances have made lately, from their journals.

        It reads those of the last 500 instances to move, up to 10,000 entries and 2,000 moves.

        Args:
            chart: A chart, or its id.
            version: Only the instances that are on this declared version, or this definition's hash.
            within: How far back to look. If there is too much to read, the result says how far it got.
            connection: Your own connection to the same database, to see what your transaction has done.

        Raises:
            DataError: An argument is malformed.
        """
        runtime = self._runtime.on(connection, writes=False)
        selection = Selection(runtime, chart=chart_id(chart) or identifier(chart, "chart"), version=version)
        return runtime.read(traffic.lately, selection, milliseconds(within))

    def history(
        self, id: str, *, after: int = 0, limit: int | None = None, connection: Any = None
    ) -> builtins.list[JournalEntry]:
        """Read an instance's journal.

        Args:
            id: The instance's id.
            after: The last version that is not wanted.
            limit: The most entries to return. The default is all.
            connection: Your own connection to the same database, to see what your transaction has done.

        Returns:
            An entry for each version, from the oldest.

        Raises:
            InstanceNotFoundError: There is no such instance.
        """
        return self._runtime.on(connection, writes=False).read_all(journal.history(id, after, limit))

    def snapshot_at(
        self, id: str, version: int | None = None, *, time: int | str | datetime | None = None, connection: Any = None
    ) -> Snapshot:
        """Rebuild a past snapshot from the journal. No function of yours is called.

        Args:
            id: The instance's id.
            version: The version that is wanted.
            time: In place of `version`, a moment, as epoch milliseconds, ISO text or a datetime.
            connection: Your own connection to the same database, to see what your transaction has done.

        Raises:
            UsageError: Both or neither were given, or the instance has no such version.
            InstanceNotFoundError: There is no such instance.
        """
        key = instance_key(id)
        if (version is None) == (time is None):
            raise UsageError("give either a version or a time")

        def query(session: Session) -> Snapshot:
            latest = row_of(session, key).version
            wanted = version if time is None else journal.version_at(session, key, instant(time), latest)
            if type(wanted) is not int or not 1 <= wanted <= latest:
                known = f"has the versions 1 to {latest}, not {version!r:.40}"
                too_early = "had not started by then, or its journal has been trimmed since"
                raise UsageError(f"instance {key!r} {known if time is None else too_early}")
            return journal.moment_at(session, self._runtime.catalog, key, wanted).snapshot

        return self._runtime.on(connection, writes=False).read(query)
