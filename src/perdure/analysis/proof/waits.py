"""Who is waited for in each state, and whether they can still end."""

from array import array
from functools import cache
from typing import Literal

from perdure.analysis.proof.instances import Instance, unnumbered
from perdure.analysis.proof.states import State
from perdure.chart.model import Chart
from perdure.core.configuration import is_complete

ROOT = ""

# By actor path, the token of each child that its parent waits for. The root's path is empty.
Awaited = dict[str, int]
Cause = Literal["outside", "failure", "own"]


def has_end(chart: Chart) -> bool:
    return is_complete(chart.states, chart.states[0], range(len(chart.states)))


class Waits:
    """The graph of the search, backwards. A state's `awaited` and `can_end` have a bit for each path."""

    def __init__(self) -> None:
        self.bits = {ROOT: 1}
        self.awaited: list[int] = []
        self.can_end: list[int] = []
        # The states in which a failure is on its way to a parent. They may well have no way to an end.
        self._failing: set[int] = set()
        # Each state's incoming edges are a linked list in these arrays, which take 8 bytes an edge.
        # A failure that nothing handles is not a child's own end, so its edge has the complement of its source.
        self._last_edge, self._next_edge, self.sources = array("i"), array("i"), array("i")
        self._has_end = cache(lambda machine: has_end(machine.chart))

    def of(self, state: State) -> Awaited:
        root = state.instances[0]
        found = {ROOT: 0} if root.snapshot.ledger.status == "active" and self._has_end(root.machine) else {}
        for instance in state.instances:
            for id, actor in instance.snapshot.ledger.actors.items():
                if self._waits_for(instance, actor.get("fan", id), actor["src"]):
                    found[unnumbered(instance.prefix + id)] = actor["token"]
        return found

    def _waits_for(self, parent: Instance, id: str, src: str) -> bool:
        child, done = parent.machine.child(src), f"xstate.done.actor.{id}"
        return bool(
            child and self._has_end(child) and any(done in it.on for it in parent.snapshot.configuration.states)
        )

    def mask(self, paths: Awaited | list[str]) -> int:
        return sum(self.bits.setdefault(path, 1 << len(self.bits)) for path in paths)

    def add_state(self, awaited: Awaited, has_failed: bool) -> None:
        """Until a state is expanded, all in it is taken to be able to end."""
        if has_failed and awaited:
            self._failing.add(len(self.awaited))
        self.awaited.append(mask := self.mask(awaited))
        self.can_end.append(mask)
        self._last_edge.append(-1)

    def add_edge(self, source: int, target: int, before: Awaited, after: Awaited, cause: Cause) -> None:
        """A child that only an event from outside can stop is still waited for in vain. An incident is no end."""
        if before != after and cause != "failure":
            ended = self.mask([path for path, token in before.items() if after.get(path) != token])
            self.can_end[source] |= ended & 1 if cause == "outside" else ended
        if source != target:
            self._next_edge.append(self._last_edge[target])
            self._last_edge[target] = len(self.sources)
            self.sources.append(~source if cause == "failure" else source)

    def _before(self, state: int) -> list[tuple[int, int]]:
        """Each state that leads here, and the mask of those who can end by that way."""
        found, edge = [], self._last_edge[state]
        while edge >= 0:
            source, edge = self.sources[edge], self._next_edge[edge]
            found.append((source, self.awaited[source]) if source >= 0 else (~source, self.awaited[~source] & 1))
        return found

    def first_stuck(self) -> tuple[int, list[str]] | None:
        """The nearest state in which something can never end, preferably a last one, and the paths of those."""
        awaited, can_end = self.awaited, self.can_end
        pending = array("i", (state for state, mask in enumerate(can_end) if mask))
        while pending:
            state = pending.pop()
            for source, mask in self._before(state):
                if gained := can_end[state] & mask & ~can_end[source]:
                    can_end[source] |= gained
                    pending.append(source)
        stuck = [state for state, mask in enumerate(awaited) if mask & ~can_end[state] and state not in self._failing]
        if not stuck:
            return None
        passing = {source for state in stuck for source, _ in self._before(state)}
        state = next((each for each in stuck if each not in passing), stuck[0])
        return state, [path for path, bit in self.bits.items() if bit & awaited[state] & ~can_end[state]]
