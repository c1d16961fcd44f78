"""A laid-out chart as SVG."""

from collections.abc import Callable, Collection, Iterator, Mapping
from html import escape

from perdure.analysis.diagram.captions import ArrowKey, Line, is_region, printable, short
from perdure.analysis.diagram.graphviz import Curve, Point
from perdure.analysis.diagram.layout import BADGE, PADDING, Box, label_size, layout
from perdure.analysis.diagram.measure import FONT_SIZES, LINE_HEIGHTS, extent, width
from perdure.analysis.diagram.routes import Route
from perdure.chart.model import Chart, State

INK, MUTED, BORDER, RULE, PAPER = "#1b2433", "#566175", "#8793a6", "#d5dbe5", "#ffffff"
ACCENT, ACCENT_FILL = "#1d5fd6", "#dce9ff"
EDGE_COLOURS = {"event": MUTED, "initial": INK, "delayed": "#9a5b00", "error": "#b42331"}
# Nested states alternate between these.
_FILLS = ("#fbfcfd", "#f0f3f8")
_ACTIVE_FILLS = ("#f8faff", "#edf3ff")
_MARGIN = 4 + 4j


def svg(
    chart: Chart,
    active: Collection[str] = (),
    badges: Mapping[str, str] | None = None,
    link: Callable[[State], str | None] | None = None,
    counts: Mapping[ArrowKey, str] | None = None,
) -> str:
    """`active` and `badges` name states by id. With `badges`, even an empty one, every state has room for one.

    `counts` are put on the corners of the arrows' labels.
    """
    placed = layout(chart, badges is not None)
    size = placed.boxes[0].size + 2 * _MARGIN
    parts = [_rect(-_MARGIN, size, 14, class_="canvas", fill=PAPER)]
    for box in placed.boxes:
        state = box.state
        group = _state(chart, box, state.id in active, badges.get(state.id) if badges else None)
        href = link(state) if link else None
        parts.append(group if href is None else _tag("a", group, href=href, tabindex=0))
    parts += (_edge(route, curves) for route, curves in placed.curves.items())
    parts += (_tag("circle", class_="start", cx=at.real, cy=at.imag, r=5, fill=INK) for at in placed.starts)
    parts += (_label(route, centre) for route, centre in placed.labels.items())
    for route, centre in placed.labels.items():
        if counts and (count := counts.get((route.arrow.source, route.arrow.target, route.arrow.kind))):
            parts.append(_count(count, centre + label_size(route.arrow.lines).conjugate() / 2))
    return _tag(
        "svg",
        "\n".join(["", *parts, ""]),
        xmlns="http://www.w3.org/2000/svg",
        class_="diagram",
        width=round(size.real),
        height=round(size.imag),
        viewBox=f"{-_MARGIN.real:g} {-_MARGIN.imag:g} {round(size.real)} {round(size.imag)}",
        role="group",
        aria_label=f"Statechart {chart.id}",
        font_family="Helvetica, Arial, sans-serif",
    )


def _escaped(value: str | float) -> str:
    return escape(printable(value)) if isinstance(value, str) else f"{round(value, 1):g}"


def _tag(name: str, markup: str = "", /, **attributes: str | float | None) -> str:
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return f"<{name}{written}>{markup}</{name}>" if markup else f"<{name}{written}/>"


def _rect(corner: Point, size: Point, radius: float, **attributes: str | float | None) -> str:
    return _tag("rect", x=corner.real, y=corner.imag, width=size.real, height=size.imag, rx=radius, **attributes)


def _xy(*points: Point) -> str:
    return " ".join(f"{_escaped(point.real)},{_escaped(point.imag)}" for point in points)


def _texts(lines: list[Line], top: Point, colour: str, anchor: str = "middle") -> Iterator[str]:
    for line in lines:
        height, size, is_detail = LINE_HEIGHTS[line.role], FONT_SIZES[line.role], line.role == "detail"
        yield _tag(
            "text",
            _escaped(line.text),
            class_=line.role,
            x=top.real,
            y=top.imag + height / 2 + size * 0.35,
            text_anchor=anchor,
            font_size=size,
            font_weight=None if is_detail else 600,
            fill=MUTED if is_detail else colour,
        )
        top += height * 1j


def _state(chart: Chart, box: Box, is_active: bool, badge: str | None) -> str:
    state, region = box.state, is_region(chart, box.state)
    title = ".".join(state.path) or state.key
    parts = [_tag("title", _escaped(title + " (active)" * is_active)), *_shape(box, is_active, region)]
    parts += _heading(box, badge) if box.children else _centred(box, badge)
    flags = {"root": state.parent is None, "region": region, "active": is_active}
    classes = " ".join(["state", state.kind, *(name for name, holds in flags.items() if holds)])
    return _tag("g", "".join(parts), class_=classes, data_state=state.id)


def _shape(box: Box, is_active: bool, region: bool) -> Iterator[str]:
    state, corner, size = box.state, box.corner, box.size
    is_lit = is_active and state.parent is not None
    fill = (_ACTIVE_FILLS if is_lit else _FILLS)[len(state.path) % 2]
    stroke = ACCENT if is_lit else RULE if state.parent is None else BORDER
    look: dict[str, str | float | None] = {
        "class_": "box",
        "fill": fill if box.children else ACCENT_FILL if is_lit else PAPER,
        "stroke": stroke,
        "stroke_width": 2 if is_lit and not box.children else 1,
        "stroke_dasharray": "5 4" if region else None,
    }
    if state.kind == "choice":
        left, right, slant = corner + size.imag / 2 * 1j, corner + size - size.imag / 2 * 1j, 10 + size.imag / 2 * 1j
        points = (left, left + slant.conjugate(), right - slant, right, right - slant.conjugate(), left + slant)
        yield _tag("polygon", points=_xy(*points), **look)
    else:
        yield _rect(corner, size, 16 if state.kind == "history" else 10 if box.children else 8, **look)
    if state.kind == "final":
        yield _rect(corner + 3.5 + 3.5j, size - 7 - 7j, 5, class_="rule", fill="none", stroke=stroke)
    if box.children:
        under = corner + box.heading.imag * 1j
        yield _tag("path", class_="rule", d=f"M{_xy(under + 1, under + size.real - 1)}", fill="none", stroke=RULE)


def _heading(box: Box, badge: str | None) -> Iterator[str]:
    top = box.corner + PADDING + 7j
    yield from _texts(box.lines, top, INK, "start")
    beside = top + width(box.lines[0]) + 8
    if box.state.kind == "parallel":
        yield from _texts([Line("parallel")], beside + 3.5j, INK, "start")
        beside += 48
    if badge:
        line, size = _fitted(badge, BADGE.real)
        yield _badge(line, beside + 1j, size)


def _centred(box: Box, badge: str | None) -> Iterator[str]:
    text, centre = extent(box.lines).imag, box.corner + box.size / 2
    badge = None if box.state.kind == "history" else badge
    top = centre - (text + (BADGE.imag if badge else 0)) / 2 * 1j
    yield from _texts(box.lines, top, INK)
    if badge:
        line, size = _fitted(badge, box.size.real - PADDING)
        yield _badge(line, top + (text + 4) * 1j - size.real / 2, size)


def _fitted(badge: str, room: float) -> tuple[Line, Point]:
    text = short(badge)
    while width(Line(text)) + 14 > room:
        text = text[:-2] + "…"
    return Line(text), complex(width(Line(text)) + 14, 18)


def _badge(line: Line, corner: Point, size: Point) -> str:
    at = corner + size / 2 + 4j
    text = _tag("text", _escaped(line.text), x=at.real, y=at.imag, text_anchor="middle", font_size=11, fill=PAPER)
    return _tag("g", _rect(corner, size, 9, fill=ACCENT) + text, class_="badge")


def _count(count: str, corner: Point) -> str:
    size = complex(width(Line(count)) + 10, 16)
    at = corner - size.real / 2 + 8 - 3j
    text = _tag("text", _escaped(count), x=at.real, y=at.imag + 4, text_anchor="middle", font_size=11, fill=PAPER)
    return _tag("g", _rect(at - size / 2, size, 8, fill=MUTED) + text, class_="taken")


def _edge(route: Route, curves: list[Curve]) -> str:
    kind = route.arrow.kind
    colour = EDGE_COLOURS[kind]
    path = "L".join(_xy(first) + (f"C{_xy(*rest)}" if rest else "") for first, *rest in (c.points for c in curves))
    dashes = "5 3" if kind == "delayed" else None
    parts = [_tag("path", class_="line", d=f"M{path}", fill="none", stroke=colour, stroke_dasharray=dashes)]
    for curve in curves:
        if curve.tip is not None:
            base = curve.points[0 if route.upward else -1]
            across = (curve.tip - base) * 0.42j
            corners = _xy(curve.tip, base + across, base - across)
            parts.append(_tag("path", class_="head", d=f"M{corners}Z", fill=colour))
    return _tag("g", "".join(parts), class_="edge" if kind == "event" else f"edge {kind}", stroke_width=1.25)


def _label(route: Route, centre: Point) -> str:
    kind, lines = route.arrow.kind, route.arrow.lines
    size = label_size(lines)
    texts = _texts(lines, centre - extent(lines).imag / 2 * 1j, INK if kind == "event" else EDGE_COLOURS[kind])
    plate = _rect(centre - size / 2, size, 11, fill=PAPER, stroke=RULE)
    return _tag("g", plate + "".join(texts), class_="label" if kind == "event" else f"label {kind}")
