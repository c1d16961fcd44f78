"""All the timings that a state can have, as bounds on the differences between times.

An event may come at any moment, so the timers that it starts have no fixed order with those that are running. A zone
stands for all those moments at once. It is a difference bound matrix over whole milliseconds: `zone[i][j]` is the most
that time `i` can be later than time `j`. Time 0 is now, and the others are when each timer is due. If the chart reads
the clock, the last is the start of the run.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

Zone = tuple[tuple[float, ...], ...]

NO_TIMERS: Zone = ((0,),)
AT_THE_START: Zone = ((0, 0), (0, 0))
_CACHED = 4096


class Timer(NamedTuple):
    """A timer after a step. It had the row `kept` before, or is new and due `delay` after the time `base`."""

    kept: int | None
    base: int = 0
    delay: int = 0


def _bounded(zone: Zone, later: int, earlier: int, most: float) -> Zone | None:
    """The part of the zone in which `later` is at most so much after `earlier`, if there is any."""
    if zone[later][earlier] <= most:
        return zone
    if zone[earlier][later] + most < 0:
        return None
    rest = zone[earlier]
    return tuple(tuple(min(old, row[later] + most + more) for old, more in zip(row, rest, strict=True)) for row in zone)


def limits(delays: Sequence[bool], firing: int | None) -> list[tuple[int, int, int]]:
    """When a step can be taken: as the timer `firing` is due, or else before any is. An earlier timer wins a tie.

    `delays` says of each timer whether it has one. An event that was queued already goes before one that has none.
    """
    may_tie = [row >= firing if firing else not has_delay for row, has_delay in enumerate(delays, 1)]
    found = [(0, row, 0 if ties else -1) for row, ties in enumerate(may_tie, 1)]
    return [*found, (firing, 0, 0)] if firing else found


@lru_cache(_CACHED)
def moment(zone: Zone, delays: tuple[bool, ...], firing: int | None) -> Zone | None:
    """The timings at which a step can be taken, if there are any."""
    found: Zone | None = zone
    for later, earlier, most in limits(delays, firing):
        found = found and _bounded(found, later, earlier, most)
    return found


def span(zone: Zone) -> tuple[int, float]:
    """The least and the most time that can have passed since the start."""
    return int(-zone[-1][0]), zone[0][-1]


def during(zone: Zone, least: int, most: float) -> Zone:
    """The part of the zone in which so much time has passed since the start."""
    start = len(zone) - 1
    found = _bounded(zone, 0, start, most)
    found = found and _bounded(found, start, 0, -least)
    assert found
    return found


@lru_cache(_CACHED)
def after(zone: Zone, timers: Sequence[Timer], has_start: bool) -> Zone:
    """The zone with the timers that a step has left, once any time has passed that they allow."""
    times = [(0, 0), *((each.base, each.delay) if each.kept is None else (each.kept, 0) for each in timers)]
    times += [(len(zone) - 1, 0)] * has_start
    rows = [tuple(zone[i][j] + plus - minus for j, minus in times) for i, plus in times]
    found: Zone | None = ((0, *[math.inf] * (len(times) - 1)), *rows[1:])
    for timer in range(1, len(timers) + 1):
        found = found and _bounded(found, 0, timer, 0)
    assert found
    return found
