"""The thread that sees to it that nobody waits for a commit for ever."""

import time

from perdure.engine.commit.group import IDLE, MAX_STALLED, SHORTEST_WAIT, GroupCommit
from perdure.engine.commit.requests import Visit
from perdure.engine.store.errors import LockedError, UnavailableError
from perdure.processes import start_thread


class Watchdog:
    """It runs only while commits are being waited for. Start it under the group's lock."""

    def __init__(self, group: GroupCommit) -> None:
        self.group = group
        self.is_running = False

    def start(self) -> None:
        self.is_running = self.is_running or start_thread("watchdog", self._watch)

    def _watch(self) -> None:
        group = self.group
        busy_at = time.monotonic()
        while True:
            time.sleep(group.settings.time_slice / 2)
            self._bypass_stalled_turn(now := time.monotonic())
            self._expire_requests(now)
            with group.lock:
                if group.turn or group.queue.requests:
                    busy_at = now
                elif now - busy_at > IDLE:
                    self.is_running = False
                    return

    def _bypass_stalled_turn(self, now: float) -> None:
        """Give the turn to others if a user's function has held it for longer than a time slice."""
        group = self.group
        with group.lock:
            turn, since = group.turn, now - group.settings.time_slice
            if turn is None:
                return
            is_logging = turn.decided_at is not None and turn.decided_at < since
            if not is_logging:
                turn.stalled_on = turn.commit.narrow_if_stalled(since) if turn.commit else None
                if turn.stalled_on is None:
                    return
                group.queue.put_back([each for each in turn.batch if each.instance != turn.stalled_on])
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

    def _expire_requests(self, now: float) -> None:
        """Fail the callers' requests whose time is up while something other than the queue keeps them waiting."""
        group = self.group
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
