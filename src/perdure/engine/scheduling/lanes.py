"""Which of the lanes that have work a worker can take some from."""

from collections.abc import Callable

from perdure.engine.instance.catalog import Catalog
from perdure.engine.scheduling.permits import Permits
from perdure.engine.scheduling.records import Poll, Turns
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Survey


def poll_for(
    session: Session, survey: Survey, catalog: Catalog, settings: Settings, turns: Turns, serves: Callable[[str], bool]
) -> Poll:
    """`serves` says whether this worker has a definition's functions."""
    now = settings.clock.now() if settings.clock else survey.now
    wakes = {hash: at for hash, at in survey.wakes.items() if serves(hash)}
    lanes = {
        lane: at
        for lane, at in survey.lanes.items()
        if serves(lane.definition) and settings.runs(catalog.known[lane.definition].machine, lane.function)
    }
    poll = Poll([hash for hash, at in wakes.items() if at <= now], [lane for lane, at in lanes.items() if at <= now])
    poll.next_due = (
        min((at - now for at in (*wakes.values(), *lanes.values()) if at > now), default=poll.next_due) / 1000
    )
    if settings.bounds:
        turns.pace.unserved = {
            it.function for it, at in survey.lanes.items() if at <= now and not serves(it.definition)
        }
        overdue = (hash for hash, at in survey.wakes.items() if at <= now - settings.lease)
        turns.pace.has_unattended_chart = not all(map(serves, overdue))
    if limited := [lane for lane in poll.lanes if lane.function in settings.bounds]:
        permits = Permits(session, settings, turns.pace, now=now)
        poll.held = {lane for lane in limited if not permits.room(lane.function)}
        poll.lanes = [lane for lane in poll.lanes if lane not in poll.held]
        poll.is_crowded, poll.next_due = permits.is_crowded, min(poll.next_due, permits.opens_in)
    return poll
