"""Putting events in the order of their timestamps, for each source apart.

Nothing says that a timestamp is missing, so an event waits for a fixed time. When that is up it goes to the inbox,
behind all the waiting events with earlier timestamps. Whatever comes later still with an earlier one is stale.
The sorting goes by fractions of a millisecond too, but only an event of an earlier millisecond is stale.
"""

from bisect import insort
from collections import ChainMap
from collections.abc import Iterator
from itertools import accumulate
from math import floor
from typing import Any, Literal

from perdure.chart.data import Event, dumps, loads
from perdure.durable.agenda import Arrival
from perdure.engine.instance import codec
from perdure.engine.instance.agenda import Windowed
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.ordering import check_room

# With more events than this in a source's window, the earliest goes on before its time.
MAX_WINDOWED = 1000


def _group(source: str) -> str:
    return f"window {source}"


def _read(instance: LoadedInstance, source: str, it: Windowed) -> Arrival:
    [(_, text)] = instance.pages.read(_group(source), it.number, it.number + 1)
    return codec.decode_arrival(loads(text))


def _write(instance: LoadedInstance, source: str, it: Windowed, arrival: Arrival) -> None:
    instance.pages.write(_group(source), it.number, dumps(codec.encode_arrival(arrival)))


def judge(instance: LoadedInstance, source: str, timestamp: float, wait: int) -> Literal["next", "early", "stale"]:
    """An event that need not `wait` is still early if the window has one that comes before it."""
    agenda = instance.agenda
    if source not in agenda.timestamps:
        check_room(ChainMap[str, Any](agenda.timestamps, agenda.windows), source)
    elif timestamp < agenda.timestamps[source]:
        return "stale"
    waiting = agenda.windows.get(source)
    return "early" if wait or (waiting and waiting[0].timestamp <= timestamp) else "next"


def keep(instance: LoadedInstance, source: str, timestamp: float, wait: int, arrival: Arrival) -> None:
    """The numbers rise, so events with the same timestamp stay in the order in which they came."""
    waiting = instance.agenda.windows.setdefault(source, [])
    new = Windowed(timestamp, max((each.number for each in waiting), default=0) + 1, instance.now + wait)
    insort(waiting, new)
    _write(instance, source, new, arrival)
    if len(waiting) > MAX_WINDOWED:
        _release_first(instance, source, instance.now)


def release_due(instance: LoadedInstance) -> None:
    """Move to the inbox the events whose time is up, or all if the instance has finished, as the commit has room."""
    is_finished, due = instance.snapshot.status != "active", list[tuple[int, str]]()
    for source, waiting in instance.agenda.windows.items():
        # An event's time is up as soon as that of any later one is.
        times = accumulate((each.until for each in reversed(waiting)), min)
        due += [(time, source) for time in times if time <= instance.now or is_finished]
    for time, source in sorted(due):
        _release_first(instance, source, min(time, instance.now))
        if instance.pages.budget.is_spent():
            return


def _release_first(instance: LoadedInstance, source: str, at: int) -> None:
    """The event takes its turn among the timers by `at`, however late a worker comes."""
    agenda = instance.agenda
    first = agenda.windows[source][0]
    arrival = _read(instance, source, first)
    instance.pages.remove(_group(source), first.number)
    del agenda.windows[source][0]
    if not agenda.windows[source]:
        del agenda.windows[source]
    arrival.at, agenda.timestamps[source] = at, floor(first.timestamp)
    agenda.inbox.append(arrival)


def _all(instance: LoadedInstance) -> Iterator[tuple[str, Windowed]]:
    return ((source, each) for source, waiting in instance.agenda.windows.items() for each in waiting)


def arrivals(instance: LoadedInstance) -> list[Arrival]:
    return [_read(instance, source, each) for source, each in _all(instance)]


def replace_events(instance: LoadedInstance, events: list[Event]) -> None:
    """`events` are in the order of `arrivals`, and have been fitted to their models."""
    for (source, each), event in zip(_all(instance), events, strict=True):
        arrival = _read(instance, source, each)
        arrival.event, arrival.is_checked = event, True
        _write(instance, source, each, arrival)
