"""Which way each arrow runs, and which states' borders it crosses.

The children of each state are put in an order in which most arrows lead onward. Every arrow is then laid out from top
to bottom, some with the head at the top. So it leaves states by their lower edge, and enters them by their upper.
"""

from collections import defaultdict
from dataclasses import dataclass

from perdure.analysis.diagram.captions import Arrow, arrows, inside
from perdure.chart.model import Chart
from perdure.errors import DataError

MAX_STATES = 300
MAX_ARROWS = 500
# Layout time grows with the rows of states that arrows pass, far more than with the number of arrows.
MAX_ROWS_PASSED = 1500


@dataclass(eq=False, slots=True)
class Route:
    """`owner` is the innermost state around both ends. `upper` and `lower` lead from a child of it down to each end.

    One of them is empty if that end is the owner itself, or its initial dot.
    """

    arrow: Arrow
    owner: int
    upper: list[int]
    lower: list[int]
    upward: bool = False

    @property
    def is_loop(self) -> bool:
        return self.upper == self.lower


def routes(chart: Chart) -> list[Route]:
    _limit(len(chart.states) - 1, MAX_STATES, "states")
    drawn = arrows(chart)
    _limit(len(drawn), MAX_ARROWS, "arrows")
    found = [_route(chart, arrow) for arrow in drawn]
    between = [route for route in found if route.upper and route.lower and not route.is_loop]
    order = _order(chart, between)
    for route in between:
        if order[route.upper[0]] > order[route.lower[0]]:
            route.upper, route.lower, route.upward = route.lower, route.upper, True
    row: dict[int, int] = defaultdict(int)
    for route in sorted(between, key=lambda route: order[route.upper[0]]):
        row[route.lower[0]] = max(row[route.lower[0]], row[route.upper[0]] + 1)
    passed = sum(row[route.lower[0]] - row[route.upper[0]] for route in between)
    for route in found:
        for state in (*route.lower[bool(route.upper) :], *route.upper[bool(route.lower) :]):
            passed += row[state] + 1
    _limit(passed, MAX_ROWS_PASSED, "rows of states passed by its arrows")
    return found


def _limit(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise DataError(f"the chart has {count:,} {things}, and SVG's limit is {limit:,}; write it as Mermaid or DOT")


def _route(chart: Chart, arrow: Arrow) -> Route:
    source, target = ([state.index for state in chart.lineage(end)][::-1] for end in (arrow.source, arrow.target))
    shared = sum(a == b for a, b in zip(source, target, strict=False)) - (source == target)
    return Route(arrow, source[shared - 1], source[shared:], target[shared:])


def _order(chart: Chart, between: list[Route]) -> dict[int, int]:
    """Reverse postorder from each initial state, in which only an arrow that closes a cycle leads back."""
    onward = defaultdict(list)
    for route in between:
        onward[route.upper[0]].append(route.lower[0])
    order: dict[int, int] = {}
    seen = set()

    def visit(index: int) -> None:
        if index not in seen:
            seen.add(index)
            for each in onward[index]:
                visit(each)
            order[index] = -len(order)

    for state in chart.states:
        for index in (*(state.initial.targets if state.initial else ()), *inside(state)):
            visit(index)
    return order
