"""Where everything goes.

States are laid out from the inside out, each as a graph of its own in which its children are boxes of known size.
That keeps the hierarchy plain, and lets an arrow end on a compound state, which Graphviz's clusters do not. An arrow
that crosses a border has a gate there, at which its inner and outer pieces meet. A label is a node, so none overlap.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

from perdure.analysis.diagram.captions import Line, caption, inside
from perdure.analysis.diagram.graphviz import Curve, Point
from perdure.analysis.diagram.measure import extent
from perdure.analysis.diagram.routes import Route, routes
from perdure.analysis.diagram.tidy import End, fewest_crossings, spread
from perdure.chart.model import Chart, State

PADDING = 16
BADGE = 112 + 22j
_GAP = 12
_ROW_WIDTH = 1200
_PORT_WIDTH = 8
# Where else, as a share of its width, an arrow may meet a state that has gates, to keep clear of their arrows.
_ASIDE = (None, 0.1, 0.9)
_SETTINGS = (
    "graph [nodesep=0.3 nslimit=10 nslimit1=10]",
    'node [shape=box fixedsize=true label="" fontsize=1 margin=0]',
    "edge [arrowsize=0.8 fontsize=10 fontname=Courier]",
)


@dataclass(eq=False, slots=True)
class Box:
    """A state. `corner` is relative to its parent's `contents`; all else inside it is relative to its own."""

    state: State
    lines: list[Line]
    size: Point = 0j
    corner: Point = 0j
    heading: Point = 0j
    contents: Point = 0j
    children: list["Box"] = field(default_factory=list)
    start: Point | None = None
    curves: list[tuple[Route, Curve]] = field(default_factory=list)
    labels: dict[Route, Point] = field(default_factory=dict)
    # Where arrows cross the upper and the lower edge.
    entrances: dict[Route, float] = field(default_factory=dict)
    exits: dict[Route, float] = field(default_factory=dict)


@dataclass(slots=True)
class Layout:
    """Boxes in document order, and each arrow's pieces from top to bottom, all relative to the root's corner."""

    boxes: list[Box] = field(default_factory=list)
    starts: list[Point] = field(default_factory=list)
    curves: dict[Route, list[Curve]] = field(default_factory=lambda: defaultdict(list))
    labels: dict[Route, Point] = field(default_factory=dict)


def label_size(lines: list[Line]) -> Point:
    return extent(lines) + 16 + 7j


@lru_cache(maxsize=64)
def layout(chart: Chart, with_badges: bool) -> Layout:
    found = Layout()
    _flatten(_box(chart, chart.states[0], routes(chart), with_badges), 0j, found)
    for curves in found.curves.values():
        curves.sort(key=lambda curve: curve.points[0].imag)
    return found


def _box(chart: Chart, state: State, every: list[Route], with_badges: bool) -> Box:
    box = Box(state, caption(state))
    text, badge = extent(box.lines), BADGE if with_badges else 0j
    if state.kind == "history":
        box.size = 32 + 32j
    elif not state.children:
        least = max(88, badge.real + PADDING)
        box.size = complex(max(text.real + 2 * PADDING + 8 * (state.kind == "choice"), least), text.imag + 20)
        box.size += badge.imag * 1j
    else:
        nearby = [each for each in every if state.index in (each.owner, *each.upper[:-1], *each.lower[:-1])]
        box.children = [_box(chart, chart.states[index], every, with_badges) for index in inside(state)]
        title = extent(box.lines[:1]).real + badge.real + (52 if state.kind == "parallel" else 0)
        box.heading = complex(max(text.real, title) + 2 * PADDING, text.imag + 14)
        # Regions stand in a row, unless an arrow ends on one or leads from one to another.
        in_a_row = state.kind == "parallel" and not state.histories
        in_a_row &= all(each.owner != state.index and _passes(each, box.children) for each in nearby)
        _frame(box, _rows(box, wrap=not nearby) if in_a_row else _graph(box, nearby))
    return box


def _passes(route: Route, boxes: list[Box]) -> bool:
    return any(route in box.entrances or route in box.exits for box in boxes)


def _frame(box: Box, contents: Point) -> None:
    """Put the heading above the contents, and shift the contents right until no arrow crosses the heading."""
    left = max(PADDING, (box.heading.real - contents.real) / 2)
    left = max([left, *(box.heading.real - x for x in box.entrances.values())])
    box.contents = complex(round(left), box.heading.imag + PADDING)
    width = max(box.heading.real, box.contents.real + contents.real + PADDING)
    box.size = complex(round(width), round(box.contents.imag + contents.imag + PADDING))
    for gates in (box.entrances, box.exits):
        for route in gates:
            gates[route] += box.contents.real


def _rows(box: Box, wrap: bool) -> Point:
    rows: list[list[Box]] = [[]]
    for child in box.children:
        if wrap and rows[-1] and _width([*rows[-1], child]) > _ROW_WIDTH:
            rows.append([])
        rows[-1].append(child)
    width, top = max(map(_width, rows)), 0.0
    for row in rows:
        left, height, spare = 0.0, max(child.size.imag for child in row), (width - _width(row)) / len(row)
        for child in row:
            child.corner, child.size = complex(left, top), complex(child.size.real + spare, height)
            child.contents += spare / 2
            box.entrances |= {route: left + x for route, x in child.entrances.items()}
            box.exits |= {route: left + x for route, x in child.exits.items()}
            left += child.size.real + _GAP
        top += height + _GAP
    return complex(width, top - _GAP)


def _width(row: list[Box]) -> float:
    return sum(child.size.real + _GAP for child in row) - _GAP


def _node(name: str, size: Point, more: str = "") -> str:
    return f"{name} [width={size.real / 72:.4f} height={size.imag / 72:.4f} {more}]"


def _child_node(child: Box) -> str:
    shape = "shape=circle" if child.state.kind == "history" else ""
    if child.entrances or child.exits:
        # A record's fields are the only way to have an edge meet a node at a chosen place.
        fields = "|".join(f"<p{number}>" for number in range(_ports(child)))
        shape = f'shape=record label="{fields}"'
    return _node(f"s{child.state.index}", child.size, shape)


def _ports(child: Box) -> int:
    return int(child.size.real // _PORT_WIDTH)


def _end(child: Box, route: Route, side: str, aside: float | None) -> str:
    if child.state.kind == "choice" and not route.is_loop:
        return f"s{child.state.index}:{side}"  # The sides of this shape slant.
    gates = child.exits if side == "s" else child.entrances
    share = gates[route] / child.size.real if route in gates else aside if gates and not route.is_loop else None
    port = "" if share is None else f":p{int(share * _ports(child))}:{side}"
    return f"s{child.state.index}{port}"


def _graph(box: Box, nearby: list[Route]) -> Point:
    children = {child.state.index: child for child in box.children}
    ends = {route: (_among(route.upper, children), _among(route.lower, children)) for route in nearby}
    # Arrows from gates need room to fan out.
    gates = max(len(gates) for child in box.children for gates in (child.entrances, child.exits))
    statements = [*_SETTINGS, f"ranksep={0.3 + 0.08 * min(gates, 4):.2f}"]
    if box.state.initial:
        statements.append(_node("start", 10 + 10j, "shape=circle"))
    statements += map(_child_node, box.children)
    ways = [[_statements(box, route, n, *ends[route], aside) for aside in _ASIDE] for n, route in enumerate(nearby)]
    placed = fewest_crossings(statements, ways)
    free: dict[Box, list[End]] = defaultdict(list)
    box.start = placed.centres.get("start")
    for index, child in children.items():
        child.corner = placed.centres[f"s{index}"] - child.size / 2
    for number, route in enumerate(nearby):
        upper, lower = ends[route]
        curves = [placed.curves[name] for name in (f"a{number}", f"b{number}") if name in placed.curves]
        if (label := curves[0].label or placed.centres.get(f"label{number}")) is not None:
            box.labels[route] = label
        if upper and route in upper.exits:
            _meet(curves[0].points, (0, 1), upper.corner.real + upper.exits[route])
        elif upper:
            free[upper].append((curves[0], 0))
        if lower and route in lower.entrances:
            _meet(curves[-1].points, (-1, -2), lower.corner.real + lower.entrances[route])
        elif lower:
            free[lower].append((curves[-1], -1))
        if (gate := placed.centres.get(f"gate{number}")) is not None:
            _meet(curves[-1 if upper else 0].points, (-1, -2) if upper else (0, 1), gate.real)
            if route.owner != box.state.index:
                (box.exits if upper else box.entrances)[route] = gate.real
        box.curves += ((route, curve) for curve in curves)
    for child, found in free.items():
        if child.state.kind != "history":
            spread(found, child.corner, child.size)
    return placed.size


def _among(path: list[int], children: dict[int, Box]) -> Box | None:
    return next((children[index] for index in path if index in children), None)


def _meet(points: list[Point], positions: tuple[int, int], x: float) -> None:
    """Have a curve's end come straight to a gate."""
    for position in positions:
        points[position] = complex(x, points[position].imag)


def _statements(
    box: Box, route: Route, number: int, upper: Box | None, lower: Box | None, aside: float | None
) -> list[str]:
    """The part of an arrow that lies directly in this state: one edge, or two with its label between them."""
    arrow, gate, is_own = route.arrow, f"gate{number}", route.owner == box.state.index
    tail = _end(upper, route, "s", aside) if upper else f"{gate}:s"
    head = _end(lower, route, "n", aside) if lower else f"{gate}:n"
    if route.is_loop:
        # Graphviz makes room beside a loop for text only, so it gets as much of that as the label is large.
        size = label_size(arrow.lines) if arrow.lines else 0j
        filler = "\\n".join(["x" * int(size.real / 6 + 2)] * int(size.imag / 12 + 1))
        return [f'{tail} -> {head} [id=a{number} label="{filler if arrow.lines else ""}"]']
    statements, weight = [], 1 if route.upward else 2
    if is_own and arrow.kind == "initial":
        tail, weight = "start", 8
    elif not (upper and lower):
        statements.append(f"{{rank={'max' if upper else 'min'} {_node(gate, 2 + 2j)}}}")
    back = "back" if route.upward and upper and upper.state.index == arrow.target else "none"
    forward = "forward" if not route.upward and lower and lower.state.index == arrow.target else "none"
    if not (is_own and arrow.lines):
        direction = back if route.upward else forward
        return [*statements, f"{tail} -> {head} [id=a{number} dir={direction} weight={weight}]"]
    return [
        *statements,
        _node(f"label{number}", label_size(arrow.lines)),
        f"{tail} -> label{number}:n [id=a{number} dir={back} weight={weight}]",
        f"label{number}:s -> {head} [id=b{number} dir={forward} weight={weight}]",
    ]


def _flatten(box: Box, origin: Point, found: Layout) -> None:
    box.corner += origin
    origin = box.corner + box.contents
    found.boxes.append(box)
    if box.start is not None:
        found.starts.append(origin + box.start)
    found.labels |= {route: origin + centre for route, centre in box.labels.items()}
    for route, curve in box.curves:
        tip = None if curve.tip is None else origin + curve.tip
        found.curves[route].append(Curve([origin + point for point in curve.points], tip))
    for route in dict(box.curves):
        # An arrow between a state and its own descendant begins under its heading, or ends on its lower edge.
        curves = found.curves[route]
        if route.owner == box.state.index and not route.upper and route.arrow.kind != "initial":
            curves.append(Curve([complex(curves[0].points[0].real, (box.corner + box.heading).imag)]))
        elif route.owner == box.state.index and not route.lower:
            tip = complex(curves[-1].points[-1].real, (box.corner + box.size).imag)
            curves.append(Curve([tip - 8j], tip))
    for child in box.children:
        _flatten(child, origin, found)
