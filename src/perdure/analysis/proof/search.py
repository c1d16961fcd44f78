"""The breadth-first search, which finds a shortest counterexample first.

Only the states that wait to be expanded are held whole. Of the others it keeps a digest and the move that led there,
from which a path is worked out again.
"""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice

from perdure.analysis.proof.model import Model, Move
from perdure.analysis.proof.states import State
from perdure.analysis.proof.waits import Awaited, Waits
from perdure.analysis.proof.world import Invariant, World
from perdure.errors import UsageError

# What things take in memory, in bytes, as measured and rounded up.
_PER_STATE, _PER_EDGE, _PER_INSTANCE, _PER_CHARACTER = 260, 10, 2600, 8
# A state that has grown by this many characters makes every later step slow.
MAX_GROWTH = 20_000
_PROGRESS_EVERY = 2000

Progress = Callable[[int, int], object]


@dataclass(frozen=True, slots=True)
class Bounds:
    states: int
    megabytes: int


@dataclass(frozen=True, slots=True)
class Counterexample:
    """It has the `invariant` that fails, or the paths that are `stuck`, or else a last move that raises."""

    moves: list[Move]
    invariant: Invariant | None = None
    fault: str = ""
    stuck: Sequence[str] = ()


class Search:
    def __init__(self, model: Model, always: list[Invariant], within: Invariant | None, keeps_calls: bool) -> None:
        self.model, self.always, self.within, self.keeps_calls = model, always, within, keeps_calls
        self.known: dict[bytes, int] = {}
        self.waits = Waits()
        # The bound that ended the search, in words, and whether `within` has left a state unexpanded.
        self.bound: str | None = None
        self.has_left_out = False
        self._parents, self._ordinals = array("i"), array("i")
        self._queue: deque[tuple[int, State, Awaited, int]] = deque()
        self._queued_bytes = self._first_size = 0

    def run(self, bounds: Bounds, progress: Progress | None) -> Counterexample | None:
        for ordinal, move in enumerate(self.model.first_moves()):
            if move.error:
                raise move.error
            if found := self._take(-1, {}, ordinal, move):
                return found
        while self._queue and not self.bound:
            index, state, awaited, size = self._queue.popleft()
            self._queued_bytes -= size
            self.waits.can_end[index] = 0
            for ordinal, move in enumerate(self.model.moves(state)):
                if found := self._take(index, awaited, ordinal, move):
                    return found
            self._check(bounds)
            if progress and index % _PROGRESS_EVERY == 0:
                progress(index + 1, len(self.known))
        stuck = self.waits.first_stuck()
        return stuck and Counterexample(self.moves_to(stuck[0]), stuck=stuck[1])

    def _check(self, bounds: Bounds) -> None:
        held = len(self.known) * _PER_STATE + len(self.waits.sources) * _PER_EDGE + self._queued_bytes
        if self._queue and len(self.known) > bounds.states:
            self.bound = f"the limit of {bounds.states:,} states"
        elif self._queue and held > bounds.megabytes << 20:
            self.bound = f"the limit of {bounds.megabytes:,} MB"

    def _take(self, source: int, before: Awaited, ordinal: int, move: Move) -> Counterexample | None:
        if (state := move.state) is None:
            return Counterexample([*self.moves_to(source), move])
        key = state.key()
        digest = blake2b(f"{key}{state.zone}".encode(errors="surrogatepass"), digest_size=16).digest()
        index, awaited = self.known.get(digest), self.waits.of(state)
        if index is None or (move.ignored and self.model.shows_ignored):
            calls = state.calls if self.keeps_calls else None
            world = World(state.instances, calls, move.ignored if self.model.shows_ignored else False)
            for invariant in self.always:
                if fault := invariant.fault(world):
                    return Counterexample([*self.moves_to(source), move], invariant, fault)
            if index is None:
                index = self.known[digest] = len(self.known)
                self._parents.append(source)
                self._ordinals.append(ordinal)
                self._add(index, state, awaited, len(key), world)
        if source >= 0:
            self.waits.add_edge(source, index, before, awaited, move.step.kind == "send")
        return None

    def _add(self, index: int, state: State, awaited: Awaited, length: int, world: World) -> None:
        self.waits.add_state(awaited)
        self._first_size = self._first_size or length
        if self.within and not self.within.answer(world):
            self.has_left_out = True
            return
        if length > self._first_size + MAX_GROWTH:
            self.bound = "the limit on the size of one state"
        size = len(state.instances) * _PER_INSTANCE + length * _PER_CHARACTER
        self._queue.append((index, state, awaited, size))
        self._queued_bytes += size

    def moves_to(self, index: int) -> list[Move]:
        ordinals = []
        while index >= 0:
            ordinals.append(self._ordinals[index])
            index = self._parents[index]
        moves: list[Move] = []
        for ordinal in reversed(ordinals):
            state = moves[-1].state if moves else None
            move = next(islice(self.model.moves(state) if state else self.model.first_moves(), ordinal, None), None)
            if move is None or move.state is None:
                raise UsageError("a guard or assignment gave two answers for the same data, so nothing can be proved")
            moves.append(move)
        return moves
