"""Diagrams of charts.

The SVG has no script, style or id, so any number can be inlined in a page with a strict content security policy.
Presentation attributes give it a light look, and any CSS rule on these classes overrides them:

    svg.diagram     `rect.canvas` is its background
    g.state         also `atomic`, `compound`, `parallel`, `final`, `history` or `choice`; `root`; `region` for a child
                    of a parallel state; and `active`. `data-state` is its id, and an `a` is around it if it is a link.
                    It holds `.box`, `.rule` (the line under a heading, or a final state's ring), `text.name` and
                    `text.detail`. The groups of states are not nested
    g.badge         in its state's group: a `rect` and a `text`
    g.edge          also `initial`, `delayed` or `error`: `path.line` and `path.head`
    circle.start    where an initial edge begins
    g.label         a `rect`, and `text.event` and `text.detail`
"""

from typing import Literal, get_args

from perdure.analysis.diagram.dot import dot
from perdure.analysis.diagram.mermaid import mermaid
from perdure.analysis.diagram.names import captioned
from perdure.analysis.diagram.picture import svg
from perdure.analysis.diagram.xstate import xstate
from perdure.chart.model import Chart
from perdure.chart.problems import choices
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.errors import DataError, MissingExtraError, UsageError

Format = Literal["svg", "mermaid", "dot", "xstate"]


@checks_arguments
def draw(machine: Machine, format: Format = "svg", *, snapshot: Snapshot | None = None) -> str:
    """Draw a chart.

    XState's JSON has no place for some things, so in that format:

    - A table's positional arguments become `params`: `notify(reader, 3)` gets `reader` and `arg2`.
    - A table's detached child is spawned by name. Its states are left out, and events are not passed on to it.
    - A `timeout` with `onTimeout` becomes an `after`, so an invoke's limit runs for as long as its state is active.
    - A typed chart's functions and models are only names. A lambda's is its place, such as `when:waiting:Pay:paid`.
    - `meta`, and the descriptions of transitions, are left out.

    Args:
        machine: The machine whose chart is drawn.
        format: `svg`, `mermaid`, `dot`, or `xstate` for XState 5's JSON.
        snapshot: A snapshot whose active states are marked.

    Returns:
        The diagram as text.

    Raises:
        DataError: The chart is too large to lay out as SVG.
        MissingExtraError: SVG needs the `diagram` extra.
        UsageError: The format is unknown, or `snapshot` is of another chart or was given with `xstate`.
    """
    if format not in get_args(Format):
        raise UsageError(f"there is no format {format!r}; {choices(str(format), get_args(Format))}")
    if format == "xstate":
        if snapshot is not None:
            raise UsageError("XState JSON cannot mark active states; choose SVG, Mermaid or DOT")
        return xstate(machine)
    active = _active(snapshot)
    if unknown := active - {state.id for state in machine.chart.states}:
        raise UsageError(f"the snapshot is not of this chart, which has no state {min(unknown)!r}")
    return {"svg": svg, "mermaid": mermaid, "dot": dot}[format](captioned(machine.chart, machine), active)


def for_notebook(chart: Chart, snapshot: Snapshot | None = None, machine: Machine | None = None) -> str | None:
    """`None` has the notebook show the plain `repr`."""
    try:
        return svg(captioned(chart, machine), _active(snapshot))
    except (DataError, MissingExtraError):
        return None


def _active(snapshot: Snapshot | None) -> set[str]:
    return {state.id for state in snapshot.configuration.states} if snapshot else set()
