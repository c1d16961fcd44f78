"""A chart in Graphviz's language. A compound state is a cluster, with a point in it for its arrows to hold on to."""

from collections.abc import Collection, Iterator

from perdure.analysis.diagram.captions import Arrow, Line, arrows, caption, inside, is_region
from perdure.analysis.diagram.picture import ACCENT, ACCENT_FILL, BORDER, EDGE_COLOURS
from perdure.chart.model import Chart, State

_SHAPES = {"final": " peripheries=2", "history": " shape=circle", "choice": " shape=hexagon"}


def dot(chart: Chart, active: Collection[str] = ()) -> str:
    lines = [
        "graph [compound=true fontname=Helvetica labeljust=l]",
        f'node [shape=box style="rounded,filled" fillcolor=white color="{BORDER}" fontname=Helvetica]',
        "edge [fontname=Helvetica fontsize=11]",
        *_state(chart, chart.states[0], active),
        *(_edge(chart, arrow) for arrow in arrows(chart)),
    ]
    return "\n  ".join(["digraph {", *lines]) + "\n}\n"


def _label(lines: list[Line]) -> str:
    escaped = (line.text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return 'label="' + "\\n".join(escaped) + '"'


def _state(chart: Chart, state: State, active: Collection[str]) -> Iterator[str]:
    label, is_active = _label(caption(state)), state.id in active
    if not state.children:
        marks = f' color="{ACCENT}" fillcolor="{ACCENT_FILL}" penwidth=2 class=active' if is_active else ""
        yield f"s{state.index} [{label}{_SHAPES.get(state.kind, '')}{marks}]"
        return
    style = "rounded,dashed" if is_region(chart, state) else "rounded"
    yield f"subgraph cluster{state.index} {{"
    yield f'  graph [{label} style="{style}" color="{ACCENT if is_active else BORDER}"]'
    yield f"  s{state.index} [shape=point {'width=0.12 fillcolor=black' if state.initial else 'style=invis'}]"
    for index in inside(state):
        yield from (f"  {line}" for line in _state(chart, chart.states[index], active))
    yield "}"


def _edge(chart: Chart, arrow: Arrow) -> str:
    source, target = chart.states[arrow.source], chart.states[arrow.target]
    attributes = [_label(arrow.lines), f'color="{EDGE_COLOURS[arrow.kind]}"']
    for name, end, other in (("ltail", source, target), ("lhead", target, source)):
        if end.children and end is not other and not end.contains(other.index):
            attributes.append(f"{name}=cluster{end.index}")
    if arrow.kind == "delayed":
        attributes.append("style=dashed")
    return f"s{source.index} -> s{target.index} [{' '.join(attributes)}]"
