"""A chart's diagram, as the pages show it."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from markupsafe import Markup

from perdure.analysis.diagram.captions import ArrowKey
from perdure.analysis.diagram.names import captioned
from perdure.analysis.diagram.picture import svg
from perdure.analysis.diagram.taken import arrows_taken
from perdure.core.machine import Machine
from perdure.engine.backend import Tally
from perdure.engine.records import Traffic
from perdure.errors import DataError, MissingExtraError
from perdure.web.inspector.formatting import amount


class Drawing(NamedTuple):
    """The only markup that a template does not escape; or the reason why there is none.

    The diagram opens at an active state, or else at the state whose id is `focus`.
    """

    svg: Markup | None
    reason: str = ""
    focus: str = ""


def _counts(machine: Machine, traffic: Traffic) -> dict[ArrowKey, str]:
    counts = Counter[ArrowKey]()
    for move in traffic.moves:
        if move.source is not None:
            counts.update(dict.fromkeys(arrows_taken(machine, move.source, move.event, move.target), move.count))
    return {arrow: amount(Tally(count, traffic.is_capped)) for arrow, count in counts.items()}


def draw(
    machine: Machine,
    *,
    active: Collection[str] = (),
    badges: Mapping[str, str] | None = None,
    links: Mapping[str, str] | None = None,
    traffic: Traffic | None = None,
    focus: str = "",
) -> Drawing:
    try:
        chart = captioned(machine.chart, machine)
        counts = _counts(machine, traffic) if traffic else {}
        picture = svg(chart, active, badges, lambda state: (links or {}).get(state.id), counts)
        return Drawing(Markup(picture), focus=focus)
    except (DataError, MissingExtraError) as error:
        return Drawing(None, str(error))
