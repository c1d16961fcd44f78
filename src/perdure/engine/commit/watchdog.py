"""The thread that sees to it that nobody waits for a commit for ever."""

import time

from perdure.engine.commit.group import IDLE, MAX_STALLED, SHORTEST_WAIT, GroupCommit
from perdure.engine.commit.requests import Visit
from perdure.engine.store.errors import LockedError, UnavailableError
from perdure.processes import start_thread


def start(group: GroupCommit) -> None:
    """It runs only while commits are being waited for. Call this under the group's lock."""
    group.is_watched = group.is_watched or start_thread("watchdog", _watch, group)


def _watch(group: GroupCommit) -> None:
    busy_at = time.monotonic()
    while True:
        time.sleep(group.settings.time_slice / 2)
        _bypass_stalled_turn(group, now := time.monotonic())
        _expire_requests(group, now)
        with group.lock:
            if group.turn or group.queue.requests:
                busy_at = now
            elif now - busy_at > IDLE:
                group.is_watched = False
                return


def _bypass_stalled_turn(group: GroupCommit, now: float) -> None:
    """Give the turn to others if a user's function has held it for longer than a time slice."""
    with group.lock:
        turn, since = group.turn, now - group.settings.time_slice
        if turn is None:
            return
        is_logging = turn.decided_at is not None and turn.decided_at < since
        if not is_logging:
            turn.stalled_on = turn.commit.narrow_if_stalled(since) if turn.commit else None
            if turn.stalled_on is None:
                return
            group.queue.requests[:0] = [each for each in turn.batch if each.instance != turn.stalled_on]
            turn.batch = [each for each in turn.batch if each.instance == turn.stalled_on]
            group.turn = None
            group.stalled.append(turn)
            group.settled.notify_all()
        if turn.thread == group.background_thread:
            group.background, group.background_thread = None, 0
        group.wake_background(is_urgent=True)
    if is_logging:
        group.end_turn(turn)
    if worker := group.worker:
        worker.replace_poller(turn.thread)


def _expire_requests(group: GroupCommit, now: float) -> None:
    """Fail the callers' requests whose time is up while something other than the queue keeps them waiting."""
    with group.lock:
        stalled = group.stalled_instances()
        if group.outages and group.outage:
            cause = str(group.outage)
        elif group.turn and now - group.turn.began > SHORTEST_WAIT + 4 * group.settings.time_slice:
            cause = "the database has not answered"
        else:
            cause = f"{MAX_STALLED} guards, assignments or delays are hung" if len(stalled) >= MAX_STALLED else ""
        if not (cause or stalled):
            return
        # A message must not hold its slot for as long as a guard hangs.
        impatient = group.queue.remove(
            lambda it: it.instance in stalled and not it.waits_for_locks and not isinstance(it, Visit)
        )
        expired = group.queue.remove(
            lambda it: it.deadline is not None and it.deadline < now and (bool(cause) or it.instance in stalled)
        )
    held = LockedError("a slow guard, assignment or delay holds the instance; nothing was written")
    group.fail(impatient, held)
    group.fail(expired, UnavailableError(f"{cause}; nothing was written") if cause else held)
