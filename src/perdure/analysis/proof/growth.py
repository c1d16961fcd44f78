"""Naming what kept a search from ending, by what differs along the path to its last state."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from perdure.analysis.proof.model import Move
from perdure.analysis.proof.states import State

_NAMED = 3


def _features(state: State) -> Iterator[tuple[str, Any]]:
    for each in state.instances:
        of = f" of {each.machine.id}" if each.prefix else ""
        yield from ((f"context.{name}{of}", value) for name, value in each.snapshot.context.items())
        yield f"the queue of deferred events{of}", len(each.snapshot.ledger.deferred)
        yield f"the queue of effects{of}", len(each.agenda.queue)
        yield f"the number of running actors{of}", len(each.snapshot.ledger.actors)
    yield "the number of timers", len(state.timers)
    yield from ((f"world.calls, with {name!r},", count) for name, count in Counter(state.calls).items())
    yield from ((f"world.calls, with stopped {it.name!r},", count) for it, count in Counter(state.stragglers).items())


def growth(moves: list[Move]) -> str:
    values, states = defaultdict[str, set[int]](set), [move.state for move in moves if move.state]
    for state in states:
        for name, value in _features(state):
            values[name].add(hash(repr(value)))
    counts = Counter({name: len(found) for name, found in values.items() if len(found) > 2})
    named = [name for name, count in counts.most_common(_NAMED) if 2 * count > max(counts.values())]
    if named:
        return f"{' and '.join(named)} kept growing or changing".replace(", and", " and")
    if 2 * len({state.zone for state in states}) > len(states) > 20:
        return "the time kept growing, since a timer repeats while a longer one runs or the chart reads the clock"
    return "nothing kept growing, but its states, data and children combine in too many ways"
