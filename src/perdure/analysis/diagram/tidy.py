"""Correcting Graphviz's layouts, which often cross arrows at a state's border or let them meet a box at one spot."""

import random
from collections import defaultdict
from itertools import combinations, pairwise

from perdure.analysis.diagram.graphviz import Curve, Placement, Point, place

_TRIES = 16
_MAX_TRIED = 40
_APART = 14
_FROM_CORNER = 10

# A curve, and 0 for its start or -1 for its end.
End = tuple[Curve, int]


def fewest_crossings(nodes: list[str], arrows: list[list[list[str]]]) -> Placement:
    """The layout with the fewest crossings, from a few orders of the arrows and of the ways to write each."""
    order, chance = [ways[0] for ways in arrows], random.Random(0)
    tried = []
    for _ in range(_TRIES):
        placed = place([*nodes, *(statement for arrow in order for statement in arrow)])
        if len(arrows) > _MAX_TRIED or not (count := _crossings(placed)):
            return placed
        tried.append((count, placed))
        order = [chance.choice(ways) for ways in chance.sample(arrows, len(arrows))]
    return min(tried, key=lambda each: (each[0], each[1].size.real))[1]


def polyline(points: list[Point]) -> list[Point]:
    """Points along a curve."""
    return points[:1] + [
        (1 - t) ** 3 * a + 3 * (1 - t) ** 2 * t * b + 3 * (1 - t) * t**2 * c + t**3 * d
        for a, b, c, d in zip(points[::3], points[1::3], points[2::3], points[3::3], strict=False)
        for t in (1 / 3, 2 / 3, 1)
    ]


def _crossings(placed: Placement) -> int:
    lines = [polyline(curve.points) for curve in placed.curves.values()]
    return sum(
        _straddles(a, b, c, d) and _straddles(c, d, a, b)
        for one, other in combinations(lines, 2)
        if one[0].imag < other[-1].imag and other[0].imag < one[-1].imag
        for a, b in pairwise(one)
        for c, d in pairwise(other)
    )


def _straddles(a: Point, b: Point, c: Point, d: Point) -> bool:
    """Whether `c` and `d` are on different sides of the line through `a` and `b`."""
    across = (b - a).conjugate()
    return ((c - a) * across).imag * ((d - a) * across).imag < 0


def _spot(end: End) -> Point:
    curve, position = end
    near, far = curve.points[position], curve.points[~position]
    return curve.tip if curve.tip is not None and abs(curve.tip - near) < abs(curve.tip - far) else near


def spread(ends: list[End], corner: Point, size: Point) -> None:
    """Slide the ends on each side of a box apart, and off its rounded corners."""
    sides = defaultdict(list)
    for end in ends:
        at = _spot(end) - corner
        gaps = [abs(at.imag), abs(at.imag - size.imag), abs(at.real), abs(at.real - size.real)]
        side = gaps.index(min(gaps))
        sides[side].append((at.real if side < 2 else at.imag, end))
    for side, found in sides.items():
        along, length = (1, size.real) if side < 2 else (1j, size.imag)
        step = min(_APART, (length - 2 * _FROM_CORNER) / max(len(found) - 1, 1))
        reached = _FROM_CORNER - step
        for number, (offset, end) in enumerate(sorted(found, key=lambda each: each[0]), 1):
            reached = min(max(offset, reached + step), length - _FROM_CORNER - step * (len(found) - number))
            _slide(end, (reached - offset) * along)


def _slide(end: End, by: Point) -> None:
    curve, position = end
    if curve.tip is not None and _spot(end) == curve.tip:
        curve.tip += by
    curve.points[position] += by
    curve.points[-2 if position else 1] += by
