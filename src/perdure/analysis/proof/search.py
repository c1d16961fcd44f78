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
from typing import NamedTuple

from perdure.analysis.proof import zones
from perdure.analysis.proof.model import A_CENTURY, Model, Move
from perdure.analysis.proof.states import State
from perdure.analysis.proof.waits import Awaited, Cause, Waits
from perdure.analysis.proof.world import Invariant, World
from perdure.core.configuration import Configuration
from perdure.errors import UsageError

# What things take in memory, in bytes, as measured and rounded up.
_PER_STATE, _PER_EDGE, _PER_INSTANCE, _PER_CHARACTER, _PER_COLLECTION = 260, 10, 2600, 8, 200
# A state that has grown by this many characters makes every later step slow.
MAX_GROWTH = 20_000
_PROGRESS_EVERY = 2000

Progress = Callable[[int, int], object]


@dataclass(frozen=True, slots=True)
class Bounds:
    states: int
    megabytes: int
    within: Invariant | None


@dataclass(frozen=True, slots=True)
class Counterexample:
    """It has the `invariant` that fails, or the paths that are `stuck`, or else a last move that raises."""

    moves: list[Move]
    invariant: Invariant | None = None
    fault: str = ""
    stuck: Sequence[str] = ()


class _Queued(NamedTuple):
    number: int
    state: State
    awaited: Awaited
    size: int


def _size_of(state: State, key: str) -> int:
    """The key has most of a state's data. Effects also hold their arguments, and perhaps an earlier context."""
    effects = [task.effect for each in state.instances for task in (*each.agenda.queue, *each.agenda.actors.values())]
    text = key + repr(effects) if effects else key
    collections = text.count("[") + text.count("{")
    return len(state.instances) * _PER_INSTANCE + len(text) * _PER_CHARACTER + collections * _PER_COLLECTION


class Search:
    """`confirms` says whether a counterexample really happens, where the model has been less than exact."""

    def __init__(
        self, model: Model, always: list[Invariant], bounds: Bounds, confirms: Callable[[Counterexample], bool]
    ) -> None:
        self.model, self.always, self.bounds, self.confirms = model, always, bounds, confirms
        self.known: dict[bytes, int] = {}
        self.waits = Waits()
        self.configurations: set[Configuration] = set()
        # The bound that ended the search, in words.
        self.bound: str | None = None
        self.unconfirmed: Counterexample | None = None
        # Whether `within` has left a state unexpanded.
        self.has_left_out = False
        self._parents, self._ordinals = array("i"), array("i")
        self._queue: deque[_Queued] = deque()
        self._queued_bytes = self._first_size = 0

    def run(self, progress: Progress | None) -> Counterexample | None:
        for ordinal, move in enumerate(self.model.first_moves()):
            if move.error:
                raise move.error
            if found := self._take(None, ordinal, move):
                return found
        if not self._queue and self.bounds.within:
            raise UsageError(f"{self.bounds.within.name} is false from the start, so no run would be followed")
        while self._queue and not self.bound:
            source = self._queue.popleft()
            self._queued_bytes -= source.size
            self.waits.can_end[source.number] = 0
            for ordinal, move in enumerate(self.model.moves(source.state)):
                if found := self._take(source, ordinal, move):
                    return found
                if self.bound:
                    self._give_up_on(source)
                    break
            if progress and source.number % _PROGRESS_EVERY == 0:
                progress(source.number + 1, len(self.known))
        stuck = self.waits.first_stuck()
        return stuck and self._if_real(Counterexample(self.moves_to(stuck[0]), stuck=stuck[1]), None)

    def frontier(self, most: int) -> list[State]:
        return [each.state for each in islice(self._queue, 0, None, len(self._queue) // most + 1)]

    def _give_up_on(self, source: _Queued | None) -> None:
        """A state of which some move was not followed may be able to end by that move."""
        if source:
            self.waits.can_end[source.number] = self.waits.awaited[source.number]

    def _if_real(self, found: Counterexample, source: _Queued | None) -> Counterexample | None:
        if not self.model.has_loose_times or self.confirms(found):
            return found
        self.unconfirmed = self.unconfirmed or found
        self._give_up_on(source)
        return None

    def _take(self, source: _Queued | None, ordinal: int, move: Move) -> Counterexample | None:
        parent, tracked = source.number if source else -1, self.model.tracked
        if (state := move.state) is None:
            return self._if_real(Counterexample([*self.moves_to(parent), move]), source)
        key = state.key()
        digest = blake2b(f"{key}{state.zone}{state.delays}".encode(errors="surrogatepass"), digest_size=16).digest()
        number, awaited, failed = self.known.get(digest), self.waits.of(state), state.failed()
        if number is None or (move.ignored and "ignored" in tracked):
            world = World(state.instances, state.calls, move.ignored, tracked)
            passed = zones.span(state.zone)[0] if "clock" in tracked else 0
            is_too_late = self.model.until is not None and passed > self.model.until
            for invariant in () if is_too_late else self.always:
                if fault := invariant.fault(world):
                    return self._if_real(Counterexample([*self.moves_to(parent), move], invariant, fault), source)
            if number is None:
                number = self.known[digest] = len(self.known)
                self._parents.append(parent)
                self._ordinals.append(ordinal)
                self.waits.add_state(awaited, bool(failed))
                if not is_too_late:
                    self._add(_Queued(number, state, awaited, _size_of(state, key)), len(key), world)
                if passed > 10 * A_CENTURY:
                    self.bound = "the limit of a thousand years"
        if source:
            is_failure = failed and not failed <= source.state.failed()
            cause: Cause = "failure" if is_failure else "outside" if move.step.kind == "send" else "own"
            self.waits.add_edge(parent, number, source.awaited, awaited, cause)
        return None

    def _add(self, new: _Queued, length: int, world: World) -> None:
        bounds = self.bounds
        self.configurations.update(each.snapshot.configuration for each in new.state.instances)
        self._first_size = self._first_size or length
        if bounds.within and not bounds.within.answer(world):
            self.has_left_out = True
            return
        self._queue.append(new)
        self._queued_bytes += new.size
        held = len(self.known) * _PER_STATE + len(self.waits.sources) * _PER_EDGE + self._queued_bytes
        if len(self.known) > bounds.states:
            self.bound = f"the limit of {bounds.states:,} states"
        elif held > bounds.megabytes << 20:
            self.bound = f"the limit of {bounds.megabytes:,} MB"
        elif length > self._first_size + MAX_GROWTH:
            self.bound = "the limit on the size of one state"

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
