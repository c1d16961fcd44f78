"""Giving a path's moves their times: the earliest that make its timers fire in the order that it found."""

import math
from dataclasses import replace

from perdure.analysis.moves import Step
from perdure.analysis.proof import zones
from perdure.analysis.proof.model import Move


def _times(moves: list[Move]) -> list[int]:
    # Each row of a zone is so many milliseconds after some move, and each bound is on the times of two moves.
    rows: list[tuple[int, int]] = []
    bounds: list[tuple[int, int, int]] = []
    for number, move in enumerate(moves):
        times = [(number, 0), *rows, (0, 0)]
        for later, earlier, most in zones.limits([delay > 0 for _, delay in rows], move.firing):
            (one, plus), (other, minus) = times[later], times[earlier]
            bounds.append((one, other, most - plus + minus))
        bounds.append((max(number - 1, 0), number, 0))
        bounds.append((0, number, -move.passed[0]))
        bounds += [] if move.passed[1] == math.inf else [(number, 0, int(move.passed[1]))]
        rows = [times[each.kept] if each.kept else (times[each.base][0], each.delay) for each in move.timers]
    found = [0] * len(moves)
    for _ in moves:
        before = found.copy()
        for later, earlier, most in bounds:
            found[earlier] = max(found[earlier], found[later] - most)
        if found == before:
            break
    return found


def timed_steps(moves: list[Move]) -> list[tuple[Step, int, bool]]:
    """The steps after the start, each with the place of its move, and whether it only lets time pass before that."""
    times, steps = _times(moves), []
    for place, move in enumerate(moves[1:], 1):
        passed = times[place] - times[place - 1]
        if move.firing:
            steps.append((replace(move.step, value=passed), place, False))
        else:
            steps += [(Step("advance", passed), place, True)] * bool(passed) + [(move.step, place, False)]
    return steps
