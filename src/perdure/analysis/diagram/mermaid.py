"""A chart as a Mermaid state diagram."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from perdure.analysis.diagram.captions import Arrow, Line, arrows, caption, inside
from perdure.analysis.diagram.picture import ACCENT, ACCENT_FILL, INK
from perdure.chart.model import Chart, State

# All that Mermaid, Markdown or HTML could read as syntax. Mermaid finds "direction LR" anywhere in a line.
_SYNTAX = re.compile(r"[^\w ./,]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) |(?<=\d)\.(?= )|(?<=www)\.", re.IGNORECASE)
# Formulas and icons are found even when escaped, so an invisible character breaks their marks up.
_MARKS = re.compile(r"(?<=\$)(?=\$)|(?<=:)(?=fa-)")
_BREAK = "<br>"


def mermaid(chart: Chart, active: Collection[str] = ()) -> str:
    # Mermaid moves a state into any block that mentions it, so an arrow that crosses a border is written outside all.
    within: dict[int | None, list[Arrow]] = defaultdict(list)
    for arrow in arrows(chart):
        home = arrow.source if arrow.kind == "initial" else chart.states[arrow.source].parent
        within[home if arrow.kind == "initial" or home == chart.states[arrow.target].parent else None].append(arrow)
    lines = [*_state(chart, chart.states[0], within), *map(_arrow, within[None])]
    if marked := [f"s{state.index}" for state in chart.states if state.id in active and not state.children]:
        lines.append(f"classDef active fill:{ACCENT_FILL},stroke:{ACCENT},stroke-width:2px,color:{INK}")
        lines.append(f"class {','.join(marked)} active")
    return "\n  ".join(["stateDiagram-v2", *lines]) + "\n"


def _text(lines: list[Line], separator: str = _BREAK) -> str:
    return separator.join(escaped(line.text) for line in lines)


def escaped(text: str) -> str:
    return _SYNTAX.sub(lambda found: f"#{ord(found[0])};", _MARKS.sub("\N{WORD JOINER}", text))


def _name(state: State, separator: str) -> str:
    """Mermaid 11 finds emphasis in a state's label even when it is escaped, so a pair of marks gets look-alikes."""
    text = _text(caption(state), separator)
    for mark, alike in (("#42;", "\N{ASTERISK OPERATOR}"), ("#95;", "\N{MODIFIER LETTER LOW MACRON}")):
        if text.count(mark) > 1:
            text = text.replace(mark, alike)
    return text


def _arrow(arrow: Arrow) -> str:
    source = "[*]" if arrow.kind == "initial" else f"s{arrow.source}"
    return f"{source} --> s{arrow.target}" + (f" : {_text(arrow.lines)}" if arrow.lines else "")


def _state(chart: Chart, state: State, within: dict[int | None, list[Arrow]]) -> Iterator[str]:
    if state.kind == "choice":
        yield f"state s{state.index} <<choice>>"
    elif not state.children:
        yield f'state "{_name(state, _BREAK)}" as s{state.index}'
    else:
        # A block's heading has room for one line.
        yield f'state "{_name(state, " · ")}" as s{state.index} {{'
        yield from (f"  {line}" for line in _block(chart, state, within))
        yield "}"


def _block(chart: Chart, state: State, within: dict[int | None, list[Arrow]]) -> Iterator[str]:
    for position, index in enumerate(inside(state)):
        if position and state.kind == "parallel":
            yield "--"
        yield from _state(chart, chart.states[index], within)
        if chart.states[index].kind == "final":
            yield f"s{index} --> [*]"
    if state.kind == "parallel":
        within[None] += within[state.index]
    else:
        yield from map(_arrow, within[state.index])
