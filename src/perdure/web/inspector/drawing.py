"""A chart's diagram, for a page."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from markupsafe import Markup

from perdure.analysis.diagram.names import captioned
from perdure.analysis.diagram.picture import svg
from perdure.core.machine import Machine
from perdure.errors import DataError, MissingExtraError


class Drawing(NamedTuple):
    """The only markup that a template does not escape; or the reason why there is none."""

    svg: Markup | None
    reason: str = ""


def draw(
    machine: Machine,
    *,
    active: Collection[str] = (),
    badges: Mapping[str, str] | None = None,
    links: Mapping[str, str] | None = None,
) -> Drawing:
    try:
        chart = captioned(machine.chart, machine)
        return Drawing(Markup(svg(chart, active, badges, link=lambda state: (links or {}).get(state.id))))
    except (DataError, MissingExtraError) as error:
        return Drawing(None, str(error))
