"""Naming what kept a search from ending, by what differs among the states that it has reached."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from perdure.analysis.proof.model import Move
from perdure.analysis.proof.states import State
from perdure.analysis.proof.zones import span

_NAMED = 3
# Something that has fewer values than this is taken to be bounded.
_MANY = 8


def _features(state: State) -> Iterator[tuple[str, Any]]:
    for each in state.instances:
        of = f" of {each.machine.id}" if each.prefix else ""
        yield from ((f"context.{name}{of}", value) for name, value in each.snapshot.context.items())
        yield f"the queue of deferred events{of}", len(each.snapshot.ledger.deferred)
        yield f"the queue of effects{of}", len(each.agenda.queue)
        yield f"the number of running actors{of}", len(each.snapshot.ledger.actors)
    yield "the number of timers", len(state.timers)
    if len(state.zone) > len(state.timers) + 1:
        yield "the time", span(state.zone)[0]
    yield from ((f"world.calls, with {name!r},", count) for name, count in Counter(state.calls).items())
    yield from ((f"world.calls, with stopped {it.name!r},", count) for it, count in Counter(state.stragglers).items())


def growth(moves: list[Move], frontier: list[State]) -> str:
    """`moves` lead to the last state that was reached, and `frontier` has some of the others."""
    values, states = defaultdict[str, set[int]](set), [move.state for move in moves if move.state]
    for state in (*states, *frontier):
        for name, value in _features(state):
            values[name].add(hash(repr(value)))
    many = min(_MANY, max(3, len(states) // 2))
    counts = Counter({name: len(found) for name, found in values.items() if len(found) >= many})
    named = [name for name, count in counts.most_common(_NAMED) if 2 * count > max(counts.values())]
    if named:
        return f"{' and '.join(named)} kept growing or changing".replace(", and", " and")
    if 2 * len({state.zone for state in states}) > len(states) > 20:
        return "the timers' timings kept changing, since one repeats while a longer one runs"
    return "nothing kept growing, but its states, data and children combine in too many ways"
