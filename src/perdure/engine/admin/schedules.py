"""Events for later, and starts and events on a cron expression.

A firing carries an id made of its schedule and its time. So any number of workers may make it, and it happens once.
"""

import re
import secrets
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice, starmap
from typing import Any, get_args
from zoneinfo import ZoneInfo, available_timezones

from perdure.chart.data import Event, dumps, loads
from perdure.chart.durations import Duration, instant, iso, milliseconds, to_datetime
from perdure.chart.problems import suggest
from perdure.durable.ids import MAX_ID_LENGTH
from perdure.engine.admin import dead_letters
from perdure.engine.admin.dead_letters import Undeliverable
from perdure.engine.arguments import MAX_NUMBER, identifier, page_bounds
from perdure.engine.commit.committer import Committer
from perdure.engine.commit.requests import ObsoleteError, Request
from perdure.engine.records import Message, Missed, Schedule
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Precondition
from perdure.errors import DataError, PerdureError, StoreError, UsageError
from perdure.logs import logger

MAX_NAME_LENGTH = MAX_ID_LENGTH - 55
# A firing that is later than this counts as missed.
GRACE = 60_000
_AT_ONCE = 100
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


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

    def text(self) -> str:
        timing = {"cron": self.cron, "timezone": self.timezone, "missed": self.missed} if self.cron else {}
        sends = {"to": self.to, "event": self.event, "id": self.event_id}
        return dumps(
            {**timing, **({"start": self.start, "input": self.input} if self.start else sends), "token": self.token}
        )

    @staticmethod
    def parse(text: str) -> "Rule":
        data = loads(text)
        timing = (data.get("cron"), data.get("timezone", "UTC"), data.get("missed"))
        return Rule(*timing, *map(data.get, ("start", "input", "to", "event", "id")), token=data["token"])  # type: ignore[misc]


def _record_of(name: str, due: int, body: str) -> Schedule:
    it = Rule.parse(body)
    return Schedule(name, due, it.cron, it.cron and it.timezone, it.start, it.input, it.to, it.event, it.missed)


def select(after: Any, limit: Any) -> Callable[[Session], Iterator[Schedule]]:
    """Check a caller's arguments, and give the query."""
    start, count = page_bounds(after, limit)
    return lambda session: starmap(_record_of, session.schedules(start, count))


def delay(
    runtime: Runtime, id: str, event: str | Event, after: Duration | None, at: Any, name: str | None, event_id: Any
) -> Schedule:
    if (after is None) == (at is None):
        raise UsageError("give either after or at")
    key = str(uuid.uuid4()) if name is None else identifier(name, "a schedule's name")
    post = runtime.requests.post(True, id, event, event_id)

    def put(session: Session) -> Schedule:
        now = runtime.now(session)
        due = instant(at) if after is None else now + milliseconds(after)
        return _put(session, key, now, due, Rule(to=post.instance, event=post.event, event_id=post.event_id))

    return _set(runtime, put)


def repeat(runtime: Runtime, name: str, rule: Rule, event: str | Event | None) -> Schedule:
    if rule.start is not None and rule.to is None and event is None:
        creation = runtime.requests.creation(rule.start, rule.input)
        rule.start, rule.input = creation.machine.id, creation.input
    elif rule.start is None and rule.input is None and rule.to is not None and event is not None:
        post = runtime.requests.post(True, rule.to, event)
        rule.to, rule.event = post.instance, post.event
    else:
        raise UsageError("a schedule has either start, with or without input, or else to and event")
    key = identifier(name, "a schedule's name")
    return _set(runtime, lambda session: _put(session, key, runtime.now(session), None, rule))


def _set(runtime: Runtime, put: Callable[[Session], Schedule]) -> Schedule:
    """Stores do not notify of schedules, so this process's worker is told."""
    schedule, worker = runtime.read(put), runtime.worker
    if worker is not None:
        worker.slots.poll_alarm.ring()
    return schedule


def _put(session: Session, name: str, now: int, due: int | None, rule: Rule) -> Schedule:
    """Setting a cron schedule that is there already changes nothing, so a program may do that at every start."""
    if len(name) > MAX_NAME_LENGTH:
        raise DataError(f"a schedule's name may have at most {MAX_NAME_LENGTH} characters")
    if due is None:
        if rule.missed not in get_args(Missed):
            raise UsageError(f"missed is {rule.missed!r:.60}, but must be 'once', 'skip' or 'all'")
        due = next(firings(rule.cron, rule.timezone, now), None)
        if due is None:
            raise DataError(f"the cron expression {rule.cron!r} never fires")
        if (
            (old := session.schedule(name))
            and (it := Rule.parse(old[2])).cron == rule.cron
            and it.timezone == rule.timezone
        ):
            due = old[1]
    else:
        rule.token = secrets.token_hex(8)
    session.put_schedule(name, rule.start or "", due, rule.text())
    return _record_of(name, due, rule.text())


def _due_times(rule: Rule, due: int, now: int) -> tuple[list[int], int | None]:
    """The firings to make now, and the next one."""
    if rule.cron is None:
        return [due], None
    after = partial(firings, rule.cron, rule.timezone)
    if rule.missed == "all":
        times = [due, *islice(after(due), _AT_ONCE)]
        past = [each for each in times[:_AT_ONCE] if each <= now]
        return past, next(iter(times[len(past) :]), None)
    if rule.missed == "skip" and now - due > GRACE:
        return [], next(after(now - GRACE - 1), None)
    return [due], next(after(now), None)


def fire(runtime: Runtime, charts: list[str], is_stopping: Callable[[], bool]) -> bool:
    """Go once through the schedules that are due. The result says whether none had to be left for later."""
    now, is_complete = runtime.read(runtime.now), True
    for chart in charts:
        after = (-MAX_NUMBER, "")
        while not is_stopping():
            found = runtime.read(partial(Session.due_schedules, chart=chart, now=now, after=after, limit=_AT_ONCE))
            if not found:
                break
            is_complete &= _fire_page(runtime, found, now)
            after = (found[-1][1], found[-1][0])
    return is_complete


def _fire_page(runtime: Runtime, found: list[tuple[str, int, str]], now: int) -> bool:
    """Make the firings, and only then move their schedules on. One whose instance is held up stays due."""
    firings: list[tuple[str, str, Message | None, Request]] = []
    moves = {}
    for name, first, body in found:
        rule = Rule.parse(body)
        times, following = _due_times(rule, first, now)
        moves[name] = (name, first, body, following)
        if not times:
            logger.warning("Schedule %r skips what it has missed since %s", name, iso(first))
        for time in times:
            message, request = _firing(runtime, name, rule, time)
            request.waits_for_locks, request.precondition = False, Precondition("schedule", name, str(first))
            firings.append((name, f"{name}{rule.token}@{iso(time)}", message, request))
    _commit(runtime.committer, [request for *_, request in firings])
    undeliverable = []
    for name, key, message, request in firings:
        if not request.is_done or isinstance(request.error, StoreError):
            moves.pop(name, None)
        elif request.error and not isinstance(request.error, ObsoleteError):
            undeliverable.append(Undeliverable(key, request.error, message, None if message else key))
    dead_letters.add(runtime, undeliverable)
    if moves:
        runtime.read(lambda session: session.move_schedules(moves.values()))
    return len(moves) == len(found)


def _commit(committer: Committer, requests: list[Request]) -> None:
    """Wait for the requests, except where a slow guard holds the instance. Another thread commits, and runs guards."""

    def awaited(among: list[Request]) -> list[Request]:
        held = {turn.stalled_on for turn in committer.stalled[:]}
        return [each for each in among if not each.is_done and each.instance not in held]

    has_news, posted = threading.Event(), awaited(requests)
    for request in posted:
        request.on_done = lambda _: has_news.set()
    if posted:
        committer.post(posted, is_urgent=True)
    while awaited(posted):
        has_news.wait(committer.settings.time_slice)
        has_news.clear()


def _firing(runtime: Runtime, name: str, rule: Rule, time: int) -> tuple[Message | None, Request]:
    if rule.to is not None and rule.event is not None:
        message = Message(rule.to, rule.event, rule.event_id or f"{name}{rule.token}@{iso(time)}")
        return message, runtime.requests.posts([message], queued=True)[0]
    try:
        return None, runtime.requests.start(rule.start, f"{name}@{iso(time)}", rule.input)
    except PerdureError as error:
        return None, Request.settled(error)
