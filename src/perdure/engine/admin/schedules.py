"""Events for later, and starts and events on a cron expression: their rules, and the public calls that set them."""

import re
import secrets
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from datetime import timezone as fixed_zone
from itertools import starmap
from typing import Any, Unpack, get_args
from zoneinfo import ZoneInfo, available_timezones

from perdure.chart.data import Event, dumps, loads
from perdure.chart.durations import Duration, instant, milliseconds, to_datetime
from perdure.chart.problems import suggest
from perdure.chart.records import AnyEvent, as_text
from perdure.core.machine import Machine
from perdure.durable.ids import MAX_ID_LENGTH
from perdure.engine.admin import auditing
from perdure.engine.arguments import Attribution, identifier, instance_key, page_bounds
from perdure.engine.instance.audit import Act
from perdure.engine.records import Missed, Overlap, Schedule
from perdure.engine.runtime import Runtime
from perdure.engine.store import audit, timetable
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.errors import DataError, UsageError

MAX_NAME_LENGTH = MAX_ID_LENGTH - 55
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def zone_name(zone: Any) -> Any:
    """The name under which a `tzinfo` is stored. Anything that has none is left for `firings` to refuse."""
    if not isinstance(zone, fixed_zone):
        return getattr(zone, "key", None) or getattr(zone, "zone", None) or as_text(zone)  # pytz has `zone`.
    hours, rest = divmod(zone.utcoffset(None), timedelta(hours=1))
    # The signs of these names are the reverse of ISO 8601's.
    return zone if rest else f"Etc/GMT{-hours:+}" if hours else "UTC"


def firings(cron: str | None, timezone: str, after: int) -> Iterator[int]:
    """A time of day that the clocks skip fires right after the change, and one that they repeat fires once."""
    from cronsim import CronSim, CronSimError

    try:
        zone = ZoneInfo(timezone)
    except (LookupError, ValueError, OSError, TypeError):
        fix = suggest(str(timezone)[:100], available_timezones()) or "write it like 'Europe/Paris'"
        raise DataError(f"there is no time zone {timezone!r:.60}; {fix}") from None
    expression = _SHORTHANDS.get(cron.strip(), cron) if isinstance(cron, str) and len(cron) <= 500 else ""
    try:
        if len(expression.split()) != 5:
            raise CronSimError("it needs the five fields minute, hour, day, month and weekday")
        # The library would take a star in the minutes to mean no time of day, and Sunday for the first day only.
        expression = re.sub(r"^\*", "0-59", expression.strip().lower()).replace("sun-sun", "0").replace("-sun", "-7")
        moments: Iterator[datetime] = CronSim(expression, to_datetime(after).astimezone(zone))
    except (CronSimError, ValueError) as error:
        raise DataError(f"cannot read the cron expression {cron!r:.60}: {error}") from None
    return (moment for moment in map(instant, moments) if moment > after)


@dataclass(slots=True)
class Rule:
    """What a schedule does and when. Without `cron` it is a delayed event, which `token` tells from earlier ones."""

    cron: str | None = None
    timezone: str = "UTC"
    missed: Missed | None = None
    start: str | None = None
    input: Any = None
    to: str | None = None
    event: Event | None = None
    event_id: str | None = None
    token: str = ""
    # While a start is under way: when its lease ends, and how many leases on it were lost before.
    leased_until: int | None = None
    losses: int = 0
    overlap: Overlap = "allow"

    def text(self) -> str:
        timing = {"cron": self.cron, "timezone": self.timezone, "missed": self.missed} if self.cron else {}
        timing |= {} if self.overlap == "allow" else {"overlap": self.overlap}
        sends = {"to": self.to, "event": self.event, "id": self.event_id}
        work = {"start": self.start, "input": self.input} if self.start else sends
        lease = {} if self.leased_until is None else {"leased_until": self.leased_until, "losses": self.losses}
        return dumps({**timing, **work, "token": self.token, **lease})

    @staticmethod
    def parse(text: str) -> "Rule":
        data = loads(text)
        return Rule(**{"event_id" if key == "id" else key: value for key, value in data.items()})


def _record_of(name: str, due: int, body: str) -> Schedule:
    it = Rule.parse(body)
    zone = it.cron and it.timezone
    return Schedule(name, due, it.cron, zone, it.start, it.input, it.to, it.event, it.missed, it.overlap)


def select(after: Any, limit: Any) -> Callable[[Session], Iterator[Schedule]]:
    """Check a caller's arguments, and give the query."""
    start, count = page_bounds(after, limit)
    return lambda session: starmap(_record_of, timetable.following(session, start, count))


def _addressee(session: Session, name: str) -> str:
    """The instance that a schedule sends to, or "". One that cannot be read must still be removable."""
    try:
        stored = timetable.find(session, name)
        return (stored and Rule.parse(stored.body).to) or ""
    except DatabaseError:
        raise
    except Exception:
        return ""


def _set(runtime: Runtime, name: str, rule: Rule, act: Act, find_due: Callable[[Session, int], int]) -> Schedule:
    """The entry belongs to the addressee, so that a name which has its id is erased with it."""

    def put(session: Session) -> Schedule:
        due = find_due(session, now := runtime.settings.now(session))
        if row := act.row(now, rule.to or "", name=name):
            stored = timetable.find(session, name) if rule.cron else None
            if stored is None or stored.body != rule.text():
                session.lock(())
                audit.add(session, row)
        timetable.put(session, name, rule.start or "", due, rule.text())
        return _record_of(name, due, rule.text())

    if len(name) > MAX_NAME_LENGTH:
        raise DataError(f"a schedule's name may have at most {MAX_NAME_LENGTH} characters")
    schedule, worker = runtime.read(put), runtime.worker
    if worker is not None:  # Stores do not notify of schedules, so this process's worker is told.
        worker.slots.poll_alarm.ring()
    return schedule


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
        by: str | None = None,
        reason: str | None = None,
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
            by: Who sets it, for `audit`.
            reason: Why, for `audit`.

        Returns:
            The delayed event, with its name and due time.

        Raises:
            UsageError: Both or neither of `after` and `at` were given.
            DataError: The event is unfit.
        """
        runtime = self._runtime.on(connection)
        if (after is None) == (at is None):
            raise UsageError("give either after or at")
        key = str(uuid.uuid4()) if name is None else identifier(name, "a schedule's name")
        post = runtime.requests.post(True, instance_key(id), event, event_id)
        rule = Rule(to=post.instance, event=post.event, event_id=post.event_id, token=secrets.token_hex(8))
        act = Act.of("send_later", by, reason)
        return _set(
            runtime, key, rule, act, lambda session, now: instant(at) if after is None else now + milliseconds(after)
        )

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
        by: str | None = None,
        reason: str | None = None,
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
            by: Who sets it, for `audit`.
            reason: Why, for `audit`.

        Returns:
            The schedule, with its next due time.

        Raises:
            DataError: The expression or the zone cannot be read.
            UsageError: It has both or neither of `start` and `to`.
        """
        rule = Rule(cron, zone_name(timezone), missed, input=input, to=to, overlap=overlap)
        runtime = self._runtime.on(connection)
        if start is not None and rule.to is None and event is None:
            creation = runtime.requests.creation(start, rule.input)
            rule.start, rule.input = creation.machine.id, creation.input
        elif start is None and rule.input is None and rule.to is not None and event is not None:
            post = runtime.requests.post(True, instance_key(rule.to), event)
            rule.to, rule.event = post.instance, post.event
        else:
            raise UsageError("a schedule has either start, with or without input, or else to and event")
        key = identifier(name, "a schedule's name")
        if rule.missed not in get_args(Missed):
            raise UsageError(f"missed is {rule.missed!r:.60}, but must be 'once', 'skip' or 'all'")
        if rule.overlap not in get_args(Overlap) or (rule.overlap == "skip" and start is None):
            raise UsageError(
                f"overlap is {rule.overlap!r:.60}, but must be 'allow' or, in a schedule with start, 'skip'"
            )

        def find_due(session: Session, now: int) -> int:
            due, stored = next(firings(rule.cron, rule.timezone, now), None), timetable.find(session, key)
            if due is None:
                raise DataError(f"the cron expression {rule.cron!r} never fires")
            if stored and (old := Rule.parse(stored.body)).cron == rule.cron and old.timezone == rule.timezone:
                due, rule.leased_until, rule.losses = stored.due, old.leased_until, old.losses
            return due

        return _set(runtime, key, rule, Act.of("schedule", by, reason), find_due)

    def schedules(self, *, after: str | None = None, limit: int = 100, connection: Any = None) -> list[Schedule]:
        """List the schedules and delayed events, by name.

        Args:
            after: The name of the last one of the page before.
            limit: The size of the page.
            connection: Your own connection to the same database, to see what your transaction has done.
        """
        return self._runtime.on(connection, writes=False).read_all(select(after, limit))

    def unschedule(self, name: str, *, connection: Any = None, **who: Unpack[Attribution]) -> bool:
        """End the schedule, or withdraw the delayed event, that has this name.

        Args:
            name: The name of the schedule or the delayed event.
            connection: Your own connection to the same database, to join your transaction.
            **who: `by`, `reason` and `action_id`, for `audit`.

        Returns:
            Whether there was one.
        """
        act, key = Act.of("unschedule", **who), identifier(name, "a schedule's name")
        runtime = self._runtime.on(connection)
        to = runtime.read(_addressee, key) if act.is_recorded else ""
        if was_there := runtime.read(timetable.remove, key):
            auditing.record(runtime, act, to, name=key)
        return was_there
