"""Choosing the reader for a document."""

from collections.abc import Mapping
from typing import Any

from perdure.chart.code import is_code
from perdure.chart.data import kind_name
from perdure.chart.link import link
from perdure.chart.model import Chart
from perdure.chart.reader import members
from perdure.chart.source import Source
from perdure.chart.table import TableReader
from perdure.chart.xstate import XSTATE_4_ROOT_KEYS, XStateReader

_XSTATE_ONLY = {"on", "after", "always", "invoke", "type", "defer", "choice", "timeout", "onDone", "onError"}
_XSTATE_ROOT_ONLY = {*_XSTATE_ONLY, "entry", "exit", "actions", "guards", "delays", "actors", *XSTATE_4_ROOT_KEYS}


def read_chart(source: Source) -> tuple[Chart, dict[str, Chart]]:
    """Return the chart, and the charts of its detached sub-machines by their ids."""
    document, problems = source.document, source.problems
    if not isinstance(document, dict):
        problems.add((), f"a chart is a mapping with 'states', not {kind_name(document)}")
        problems.raise_any()
    if not document:
        problems.add((), "the chart is empty")
        problems.raise_any()
    if not is_table(document):
        return link(XStateReader(source).read(document), document, problems), {}
    reader = TableReader(source)
    chart = link(reader.read(document), document, problems)
    return chart, {id: link(outline, part, problems) for id, (outline, part) in reader.detached.items()}


def is_table(document: Mapping[str, Any]) -> bool:
    states = document.get("states")
    configs = [state for state in states.values() if isinstance(state, dict)] if isinstance(states, dict) else []
    rows = [row for value in document.values() if isinstance(value, list) for row in value]
    if "transitions" in document or any(isinstance(row, dict) and "from" in row for row in rows):
        return True
    if document.keys() & _XSTATE_ROOT_ONLY or any(config.keys() & {*_XSTATE_ONLY, "states"} for config in configs):
        return False
    actions = [action for config in configs for key in ("entry", "exit") for action, _ in members(config.get(key), ())]
    has_calls = any(isinstance(action, str) and "(" in action and not is_code(action) for action in actions)
    return has_calls or "initial" not in document or any(config.keys() & {"children", "final"} for config in configs)
