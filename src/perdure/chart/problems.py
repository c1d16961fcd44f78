"""Collecting every fault of a chart, each with its place and a likely fix."""

import difflib
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import islice, pairwise
from typing import NamedTuple, Self

from perdure.errors import ChartError, DataError, Problem, path_text

Place = tuple[str | int, ...]

MAX_PROBLEMS = 200
_MAX_CANDIDATES = 2000
_MAX_COMPARED = 40


def suggest(word: str, known: Iterable[str]) -> str | None:
    """Offer the nearest spelling, if there is a near one."""
    folded = {name[:100].casefold(): name for name in islice(known, _MAX_CANDIDATES)}
    wanted = word[:100].casefold()
    # difflib is slow, so among many names it gets only those that share most pairs of letters with the word.
    pairs = set(pairwise(f" {wanted} "))
    likely = heapq.nlargest(_MAX_COMPARED, folded, key=lambda name: len(pairs.intersection(pairwise(f" {name} "))))
    close = difflib.get_close_matches(wanted, likely, n=1)
    return f"did you mean {folded[close[0]]!r}?" if close else None


def choices(word: str, known: Iterable[str]) -> str | None:
    """Offer the nearest spelling, or else some of the names that would do."""
    names = list(islice(known, _MAX_CANDIDATES))
    listed = ", ".join(map(repr, names[:12])) + (", …" if len(names) > 12 else "")
    return suggest(word, names) or (f"expected one of {listed}" if names else None)


def is_within(path: str, outer: str) -> bool:
    """Whether a path, as `path_text` writes it, is `outer` or leads through it."""
    return not outer or path == outer or path.startswith((f"{outer}.", f"{outer}["))


class Origin(NamedTuple):
    file: str | None
    line: int | None


class Problems:
    """The faults of one document. `lines` gives the line of each place in it, and is called only if one is needed."""

    def __init__(self, file: str | None = None, lines: Callable[[], Mapping[Place, int]] | None = None) -> None:
        self.file = file
        self.lines = lines
        self.found: dict[Problem, None] = {}

    def origin_of(self, place: Place) -> Origin:
        """Where a place is written, or else the nearest place around it."""
        if self.lines is None:
            return Origin(self.file, None)
        lines = self.lines()
        return Origin(self.file, next((lines[place[:n]] for n in range(len(place), 0, -1) if place[:n] in lines), 1))

    def anew(self, file: str | None = None) -> Self:
        """For more faults of the same document. `file` stands in if it came from none."""
        other = copy(self)
        other.file, other.found = self.file or file, {}
        return other

    def add(self, place: Place, message: str, fix: str | None = None) -> None:
        self.found[Problem(message, path_text(place), *self.origin_of(place), fix)] = None
        if len(self.found) >= MAX_PROBLEMS:
            raise ChartError([*self.found, Problem(f"stopped after {MAX_PROBLEMS} problems", file=self.file)])

    @contextmanager
    def catching(self, place: Place) -> Iterator[None]:
        """Record a `DataError` as a fault at `place`, and go on after the block."""
        try:
            yield
        except DataError as error:
            self.add(place, str(error))

    def fatal(self, message: str, line: int | None = None, fix: str | None = None) -> ChartError:
        """The error for a fault after which no more can be read."""
        return ChartError([Problem(message, file=self.file, line=line, fix=fix)])

    def raise_any(self) -> None:
        if self.found:
            raise ChartError(sorted(self.found, key=lambda problem: problem.line or 0))
