"""What the limits are holding up. Workers publish their limits, so that any process can say this."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import cache

from perdure.chart.data import dumps, loads
from perdure.core.machine import Machine
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.limits import Bound, Limit, bounds_of
from perdure.engine.records import LimitStatus
from perdure.engine.scheduling.needs import function_of
from perdure.engine.scheduling.permits import Permits
from perdure.engine.settings import Settings
from perdure.engine.store import flows
from perdure.engine.store.base import Session
from perdure.engine.store.counts import MAX_COUNT


def publish(session: Session, settings: Settings, machines: Iterable[Machine]) -> None:
    """A worker speaks only for the functions that it runs."""
    stored = flows.published_limits(session)
    for machine in machines if stored or settings.bounds else ():
        compiled = machine.program.compiled
        for function in (each for each in (*compiled.actions, *compiled.actors) if settings.runs(machine, each)):
            limits = [asdict(limit) for bound in settings.bounds.get(function, ()) for limit in bound.limits]
            if (body := dumps(limits) if limits else None) != stored.get(function):
                flows.publish_limits(session, function, body)


def _known_bounds(session: Session, settings: Settings) -> Mapping[str, tuple[Bound, ...]]:
    published = {
        function: bounds_of(function, (Limit(**each) for each in loads(body)), settings.clock is None)
        for function, body in flows.published_limits(session).items()
    }
    return {**settings.bounds, **published}


def limit_finder(session: Session, settings: Settings) -> Callable[[StoredTask], list[Limit]]:
    """A function that gives the limits which hold a task up. Nothing is read until it is called."""

    @cache
    def permits() -> Permits | None:
        bounds = _known_bounds(session, settings)
        return Permits(session, settings, bounds=bounds) if bounds else None

    def find(task: StoredTask) -> list[Limit]:
        function = function_of(task)
        return found.holding(function, task.limit_keys) if function and (found := permits()) else []

    return find


def statuses(session: Session, settings: Settings) -> list[LimitStatus]:
    bounds = _known_bounds(session, settings)
    if not bounds:
        return []
    lanes, now, found = session.survey().lanes, settings.now(session), []
    running = session.permits(bounds, leased_at=now - settings.lease)
    for function in sorted(bounds):
        waiting = sum(flows.count_waiting(session, lane, now) for lane in lanes if lane.function == function)
        limits = [limit for bound in bounds[function] for limit in bound.limits]
        found.append(
            LimitStatus(function, limits, running.get(function, 0), min(waiting, MAX_COUNT), waiting > MAX_COUNT)
        )
    return found
