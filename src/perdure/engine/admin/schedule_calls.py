"""The public calls for schedules and delayed events."""

from datetime import date, tzinfo
from typing import Any

from perdure.chart.durations import Duration
from perdure.chart.records import AnyEvent
from perdure.core.machine import Machine
from perdure.engine.admin import schedules
from perdure.engine.admin.schedules import Rule
from perdure.engine.arguments import identifier
from perdure.engine.records import Missed, Overlap, Schedule
from perdure.engine.runtime import Runtime


class ScheduleCalls:
    """A part of `Engine`."""

    _runtime: Runtime

    def send_later(
        self,
        id: str,
        event: AnyEvent,
        *,
        after: Duration | None = None,
        at: int | str | date | None = None,
        name: str | None = None,
        event_id: str | None = None,
        connection: Any = None,
    ) -> Schedule:
        """Have a worker queue an event after a delay or at a time.

        Args:
            id: The instance's id.
            event: As for `send`.
            after: The delay.
            at: In place of `after`, the time, as epoch milliseconds, ISO text, a datetime, or a date for midnight UTC.
            name: A name for `unschedule`. One that is waiting under this name is replaced.
            event_id: As for `send`.
            connection: Your own connection to the same database, to join your transaction.

        Returns:
            The delayed event, with its name and due time.

        Raises:
            UsageError: Both or neither of `after` and `at` were given.
            DataError: The event is unfit.
        """
        return schedules.delay(self._runtime.on(connection), id, event, after, at, name, event_id)

    def schedule(
        self,
        name: str,
        cron: str,
        timezone: str | tzinfo = "UTC",
        *,
        start: str | Machine | None = None,
        input: Any = None,
        to: str | None = None,
        event: AnyEvent | None = None,
        missed: Missed = "once",
        overlap: Overlap = "allow",
        connection: Any = None,
    ) -> Schedule:
        """Start a chart or send an event on a cron expression. Setting the same schedule again changes nothing.

        Args:
            name: The schedule's name. One that has this name is replaced.
            cron: Five fields, or a shorthand such as `@daily`.
            timezone: The zone of the expression, such as `Europe/Paris` or a `ZoneInfo`.
            start: The chart to start at each firing.
            input: The input for `start`.
            to: In place of `start`, the id of the instance that is sent `event`.
            event: The event for `to`.
            missed: What to do about firings that no worker was there for: make one (`once`), none (`skip`) or
                `all`.
            overlap: With `skip`, a firing starts nothing while the instance that the schedule last started is active.
            connection: Your own connection to the same database, to join your transaction.

        Returns:
            The schedule, with its next due time.

        Raises:
            DataError: The expression or the zone cannot be read.
            UsageError: It has both or neither of `start` and `to`.
        """
        rule = Rule(cron, schedules.zone_name(timezone), missed, input=input, to=to, overlap=overlap)
        return schedules.repeat(self._runtime.on(connection), name, rule, start, event)

    def schedules(self, *, after: str | None = None, limit: int = 100, connection: Any = None) -> list[Schedule]:
        """List the schedules and delayed events, by name.

        Args:
            after: The name of the last one of the page before.
            limit: The size of the page.
            connection: Your own connection to the same database, to see what your transaction has done.
        """
        return self._runtime.on(connection, writes=False).read_all(schedules.select(after, limit))

    def unschedule(self, name: str, *, connection: Any = None) -> bool:
        """End the schedule, or withdraw the delayed event, that has this name.

        Args:
            name: The name of the schedule or the delayed event.
            connection: Your own connection to the same database, to join your transaction.

        Returns:
            Whether there was one.
        """
        key = identifier(name, "a schedule's name")
        return self._runtime.on(connection).read(lambda session: session.remove_schedule(key))
