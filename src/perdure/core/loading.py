"""From a chart's file or dict to a machine."""

import os
from collections.abc import Mapping
from typing import Any

from perdure.chart.load import read_chart
from perdure.chart.source import read
from perdure.core.arguments import checks_arguments
from perdure.core.bindings import Bindings, Implementations
from perdure.core.machine import Machine


@checks_arguments
def load(
    chart: str | os.PathLike[str] | Mapping[str, Any],
    *,
    actions: Implementations | None = None,
    guards: Implementations | None = None,
    actors: Implementations | None = None,
    delays: Implementations | None = None,
    models: Implementations | None = None,
) -> Machine:
    """Read a chart, and bind functions to its names.

    Each kind of function is given as a mapping by name, or as a module. A name may stay unbound until a host runs it.

    Args:
        chart: The path of a JSON or YAML file, or the chart as a dict.
        actions: Functions for the chart's actions.
        guards: Functions for its guards. They must be synchronous.
        actors: Functions, or child machines, for the `src` of its invokes and spawns.
        delays: Functions or values for its named delays.
        models: Pydantic models for the names under its `schemas`.

    Returns:
        The machine, for an engine, another host or the simulator.

    Raises:
        ChartError: The chart cannot be read or has faults, or a function does not fit its use.
        UsageError: Functions were given as something other than a mapping or a module.

    Example:
        ```python
        order = perdure.load("order.yaml", actors={"charge": charge})
        snapshot, effects = order.initial_transition({"total": 500})
        ```
    """
    source = read(chart)
    bindings = Bindings(source.inline).extended(
        actions=actions, guards=guards, actors=actors, delays=delays, models=models
    )
    return Machine(*read_chart(source), bindings, source.problems)
