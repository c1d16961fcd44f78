"""Making the firings of schedules that are due.

A firing carries an id made of its schedule and its time. So any number of workers may make it, and it happens once.
A start may run a function that kills its worker, so it is leased first, as other work is.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

from perdure.chart.durations import iso
from perdure.engine.admin import dead_letters
from perdure.engine.admin.dead_letters import Undeliverable
from perdure.engine.admin.schedules import Rule, firings
from perdure.engine.arguments import MAX_NUMBER
from perdure.engine.commit.committer import Committer
from perdure.engine.commit.requests import ObsoleteError, Request
from perdure.engine.instance.leases import MAX_LOST_LEASES
from perdure.engine.instance.transition_leases import may_kill
from perdure.engine.records import Message
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Precondition, ScheduleMove
from perdure.errors import PerdureError, StoreError, TransitionError
from perdure.logs import logger

# A firing that is later than this counts as missed.
GRACE = 60_000
_AT_ONCE = 100

# A schedule's name, when it is due, and its body.
Found = tuple[str, int, str]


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
        after, is_safe = (-MAX_NUMBER, ""), not (chart and may_kill(runtime.catalog.named(chart)))
        while not is_stopping():
            found = runtime.read(partial(Session.due_schedules, chart=chart, now=now, after=after, limit=_AT_ONCE))
            if not found:
                break
            is_complete &= _fire_page(runtime, found, now) if is_safe else _fire_leased(runtime, found, now)
            after = (found[-1][1], found[-1][0])
    return is_complete


def _fire_leased(runtime: Runtime, found: list[Found], now: int) -> bool:
    """Those that have lost a lease are fired one at a time, so that the culprit is found alone."""
    ends = {each: Rule.parse(each[2]).leased_until for each in found}
    fresh = [each for each, end in ends.items() if end is None]
    lost = [[each] for each, end in ends.items() if end is not None and end <= now]
    fired = 0
    for group in filter(None, (fresh, *lost)):
        leased = runtime.read(partial(_lease, runtime, group))
        fired += len(leased) if _fire_page(runtime, leased, now) else 0
    return fired == len(found)


def _lease(runtime: Runtime, group: list[Found], session: Session) -> list[Found]:
    moves, until = [], runtime.now(session) + runtime.settings.lease
    for name, due, body in group:
        rule = Rule.parse(body)
        leased = replace(rule, leased_until=until, losses=0 if rule.leased_until is None else rule.losses + 1)
        moves.append(ScheduleMove(name, due, body, due, leased.text()))
    taken = session.move_schedules(moves)
    return [(each.name, each.due, each.next_body) for each in moves if each.name in taken]


def _fire_page(runtime: Runtime, found: list[Found], now: int) -> bool:
    """Make the firings, and only then move their schedules on. One whose instance is held up stays due."""
    firings: list[tuple[str, str, Message | None, Request]] = []
    moves = {}
    for name, first, body in found:
        rule = Rule.parse(body)
        times, following = _due_times(rule, first, now)
        moves[name] = ScheduleMove(name, first, body, following, replace(rule, leased_until=None).text())
        if not times:
            logger.warning("Schedule %r skips what it has missed since %s", name, iso(first))
        for time in times:
            message, request = _firing(runtime, name, rule, time)
            request.waits_for_locks, request.precondition = False, Precondition("schedule", name, str(first))
            firings.append((name, f"{name}{rule.token}@{iso(time)}", message, request))
    _commit(runtime.committer, [request for *_, request in firings])
    undeliverable, held = [], set()
    for name, key, message, request in firings:
        if not request.is_done or isinstance(request.error, StoreError):
            held.add(name)
        elif request.error and not isinstance(request.error, ObsoleteError):
            undeliverable.append(Undeliverable(key, request.error, message, None if message else key))
    dead_letters.add(runtime, undeliverable)
    for name in held:
        # This worker is alive, so it gives its lease back. One that is still running keeps it.
        move, is_running = moves.pop(name), any(name == each[0] and not each[3].is_done for each in firings)
        if move.body != move.next_body and not is_running:
            moves[name] = move._replace(next_due=move.due)
    if moves:
        runtime.read(lambda session: session.move_schedules(moves.values()))
    return not held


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
        event = Message(rule.to, rule.event, rule.event_id or f"{name}{rule.token}@{iso(time)}")
        return event, runtime.requests.posts([event], queued=True)[0]
    if rule.losses >= MAX_LOST_LEASES:
        message = f"the worker was lost in {rule.losses} attempts to start it; a guard or assignment may kill it"
        return None, Request.settled(TransitionError(message))
    try:
        return None, runtime.requests.start(rule.start, f"{name}@{iso(time)}", rule.input)
    except PerdureError as error:
        return None, Request.settled(error)
