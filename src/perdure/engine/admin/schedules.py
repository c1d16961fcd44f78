"""Events for later, and starts and events on a cron expression."""

import re
import secrets
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from datetime import timezone as fixed_zone
from itertools import starmap
from typing import Any, get_args
from zoneinfo import ZoneInfo, available_timezones

from perdure.chart.data import Event, dumps, loads
from perdure.chart.durations import Duration, instant, milliseconds, to_datetime
from perdure.chart.problems import suggest
from perdure.chart.records import AnyEvent, as_text
from perdure.core.machine import Machine
from perdure.durable.ids import MAX_ID_LENGTH
from perdure.engine.arguments import identifier, instance_key, page_bounds
from perdure.engine.records import Missed, Overlap, Schedule
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import Session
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
    return Schedule(
        name, due, it.cron, it.cron and it.timezone, it.start, it.input, it.to, it.event, it.missed, it.overlap
    )


def select(after: Any, limit: Any) -> Callable[[Session], Iterator[Schedule]]:
    """Check a caller's arguments, and give the query."""
    start, count = page_bounds(after, limit)
    return lambda session: starmap(_record_of, session.schedules(start, count))


def delay(
    runtime: Runtime, id: str, event: AnyEvent, after: Duration | None, at: Any, name: str | None, event_id: Any
) -> Schedule:
    if (after is None) == (at is None):
        raise UsageError("give either after or at")
    key = str(uuid.uuid4()) if name is None else identifier(name, "a schedule's name")
    post = runtime.requests.post(True, instance_key(id), event, event_id)
    rule = Rule(to=post.instance, event=post.event, event_id=post.event_id, token=secrets.token_hex(8))
    return _set(runtime, key, rule, lambda session, now: instant(at) if after is None else now + milliseconds(after))


def repeat(runtime: Runtime, name: str, rule: Rule, start: str | Machine | None, event: AnyEvent | None) -> Schedule:
    """Setting a cron schedule that is there already changes nothing, so a program may do that at every start."""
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
        raise UsageError(f"overlap is {rule.overlap!r:.60}, but must be 'allow' or, in a schedule with start, 'skip'")

    def find_due(session: Session, now: int) -> int:
        due, stored = next(firings(rule.cron, rule.timezone, now), None), session.schedule(key)
        if due is None:
            raise DataError(f"the cron expression {rule.cron!r} never fires")
        if stored and (old := Rule.parse(stored[2])).cron == rule.cron and old.timezone == rule.timezone:
            due, rule.leased_until, rule.losses = stored[1], old.leased_until, old.losses
        return due

    return _set(runtime, key, rule, find_due)


def _set(runtime: Runtime, name: str, rule: Rule, find_due: Callable[[Session, int], int]) -> Schedule:
    def put(session: Session) -> Schedule:
        due = find_due(session, runtime.settings.now(session))
        session.put_schedule(name, rule.start or "", due, rule.text())
        return _record_of(name, due, rule.text())

    if len(name) > MAX_NAME_LENGTH:
        raise DataError(f"a schedule's name may have at most {MAX_NAME_LENGTH} characters")
    schedule, worker = runtime.read(put), runtime.worker
    if worker is not None:  # Stores do not notify of schedules, so this process's worker is told.
        worker.slots.poll_alarm.ring()
    return schedule
