"""Making the firings of schedules that are due.

A firing carries an id made of its schedule and its time. So any number of workers may make it, and it happens once.
A start may run a function that kills its worker, so it is leased first, as other work is.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from perdure.chart.durations import iso
from perdure.engine.admin import dead_letters, held_events
from perdure.engine.admin.dead_letters import Undeliverable
from perdure.engine.admin.schedules import Rule, firings
from perdure.engine.arguments import MAX_NUMBER
from perdure.engine.commit.committer import Committer
from perdure.engine.commit.requests import ObsoleteError, Request
from perdure.engine.instance.leases import MAX_LOST_LEASES
from perdure.engine.instance.transition_leases import may_kill
from perdure.engine.records import Message
from perdure.engine.runtime import Runtime
from perdure.engine.settings import Settings
from perdure.engine.store import progress, timetable
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Precondition
from perdure.engine.store.timetable import Found, Move
from perdure.engine.worker.slots import Slots
from perdure.errors import KeyTakenError, PerdureError, StoreError, TransitionError
from perdure.logs import logger

# A firing that is later than this counts as missed.
GRACE = 60_000
_AT_ONCE = 100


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


def _without_overlap(runtime: Runtime, name: str, rule: Rule, moments: list[int]) -> list[int]:
    """The last instance is found by its id, so workers that fire together need agree on nothing else.

    Of several firings that were missed only the first is made, since its instance would be active at the others.
    """
    last = runtime.read(timetable.last_started, rule.start or "", _instance_id(name, 0), _instance_id(name, moments[0]))
    if last is None or last[1] != "active":
        return moments[:1]
    logger.warning("Schedule %r skips %s, since instance %r is still active", name, iso(moments[0]), last[0])
    return []


def _instance_id(name: str, at: int) -> str:
    return f"{name}@{iso(at)}"


class _Firing(NamedTuple):
    key: str
    message: Message | None
    request: Request


@dataclass(eq=False, slots=True)
class _Due:
    """The firings that one schedule has due, and where it moves after them."""

    firings: list[_Firing]
    move: Move

    @staticmethod
    def of(runtime: Runtime, found: Found, now: int) -> "_Due":
        name, first, body = found
        rule = Rule.parse(body)
        moments, following = _due_times(rule, first, now)
        if not moments:
            logger.warning("Schedule %r skips what it has missed since %s", name, iso(first))
        elif rule.overlap == "skip":
            moments = _without_overlap(runtime, name, rule, moments)
        firings = [_firing(runtime, name, rule, at) for at in moments]
        for _, _, request in firings:
            request.waits_for_locks, request.precondition = False, Precondition("schedule", name, str(first))
        return _Due(firings, Move(name, first, body, following, replace(rule, leased_until=None).text()))

    @property
    def is_leased(self) -> bool:
        return self.move.body != self.move.next_body

    @property
    def is_running(self) -> bool:
        return not all(each.request.is_done for each in self.firings)


def fire(runtime: Runtime, charts: list[str], slots: Slots) -> bool:
    """Go once through the schedules that are due. The result says whether none had to be left for later."""
    now, is_complete = runtime.now(), True
    if "" in charts:
        is_complete = held_events.check(runtime, slots, partial(_commit, runtime.committer), now)
        while not slots.is_stopping and runtime.read(progress.expire_some, now):
            pass
    for chart in charts:
        after, is_safe = (-MAX_NUMBER, ""), not (chart and may_kill(runtime.catalog.named(chart)))
        while not slots.is_stopping and (found := runtime.read(timetable.due, chart, now, after, _AT_ONCE)):
            is_complete &= (_fire_page if is_safe else _fire_leased)(runtime, slots, found, now)
            after = (found[-1].due, found[-1].name)
    return is_complete


def _fire_leased(runtime: Runtime, slots: Slots, found: list[Found], now: int) -> bool:
    """Those that have lost a lease are fired one at a time, so that the culprit is found alone."""

    def fire_all(group: list[Found]) -> int:
        leased = runtime.read(_lease, runtime.settings, group)
        return len(leased) if _fire_page(runtime, slots, leased, now) else 0

    rules = {each: Rule.parse(each.body) for each in found}
    fresh = [each for each, rule in rules.items() if rule.leased_until is None]
    fired = fire_all(fresh) if fresh else 0
    for each, rule in rules.items():
        if rule.leased_until is not None and rule.leased_until <= now:
            with slots.trial(rule.losses + 1) as may_start:
                fired += fire_all([each]) if may_start else 0
    return fired == len(found)


def _lease(session: Session, settings: Settings, group: list[Found]) -> list[Found]:
    moves, until = [], settings.now(session) + settings.lease
    for name, due, body in group:
        rule = Rule.parse(body)
        leased = replace(rule, leased_until=until, losses=0 if rule.leased_until is None else rule.losses + 1)
        moves.append(Move(name, due, body, due, leased.text()))
    taken = timetable.move(session, moves)
    return [Found(each.name, each.due, each.next_body) for each in moves if each.name in taken]


def _fire_page(runtime: Runtime, slots: Slots, found: list[Found], now: int) -> bool:
    """Make the firings, and only then move their schedules on. One whose instance is held up stays due."""
    dues = [_Due.of(runtime, each, now) for each in found]
    _commit(runtime.committer, [firing.request for due in dues for firing in due.firings])
    running = [due for due in dues if due.is_running]
    for due in running:
        if due.is_leased:
            slots.threads.submit(partial(_settle_when_done, runtime, slots, due))
    return _settle(runtime, [due for due in dues if due not in running]) and not running


def _may_pass(request: Request) -> bool:
    """Whether it failed for a reason that is the store's and not its own."""
    return isinstance(request.error, StoreError) and not isinstance(request.error, KeyTakenError)


def _settle(runtime: Runtime, dues: list[_Due]) -> bool:
    """Make dead letters of the firings that were refused, and move on. Says whether no schedule has to stay due."""
    undeliverable, moves, is_complete = [], [], True
    for due in dues:
        failed = [each for each in due.firings if each.request.error]
        undeliverable += [
            Undeliverable(key, request.error, message, None if message else key)
            for key, message, request in failed
            if request.error and not (_may_pass(request) or isinstance(request.error, ObsoleteError))
        ]
        if not any(_may_pass(each.request) for each in failed):
            moves.append(due.move)
            continue
        is_complete = False
        if due.is_leased:  # This worker is alive, so it gives its lease back.
            moves.append(due.move._replace(next_due=due.move.due))
    dead_letters.add(runtime, undeliverable)
    if moves:
        runtime.read(timetable.move, moves)
    return is_complete


def _settle_when_done(runtime: Runtime, slots: Slots, due: _Due) -> None:
    """If this is cut short, the schedule is fired again when its lease ends."""
    give_up_at = time.monotonic() + runtime.settings.lease * MAX_LOST_LEASES / 1000
    while not slots.is_stopping and time.monotonic() < give_up_at:
        if not due.is_running:
            with suppress(StoreError):
                _settle(runtime, [due])
            return
        time.sleep(runtime.settings.time_slice / 5)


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


def _firing(runtime: Runtime, name: str, rule: Rule, at: int) -> _Firing:
    key = f"{name}{rule.token}@{iso(at)}"
    if rule.to is not None and rule.event is not None:
        message = Message(rule.to, rule.event, rule.event_id or key)
        return _Firing(key, message, runtime.requests.posts([message], queued=True)[0])
    if rule.losses >= MAX_LOST_LEASES:
        reason = f"the worker was lost in {rule.losses} attempts to start it; a guard or assignment may kill it"
        return _Firing(key, None, Request.settled(TransitionError(reason)))
    try:
        return _Firing(key, None, runtime.requests.start(rule.start, _instance_id(name, at), rule.input))
    except PerdureError as error:
        return _Firing(key, None, Request.settled(error))
