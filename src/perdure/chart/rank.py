"""An instance's tenant and priority, which decide its turn where work has to wait."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from perdure.chart.data import brief
from perdure.chart.expressions import Expression, Scope
from perdure.chart.model import Chart
from perdure.errors import DataError

# A worker looks at each priority that has work, so their number has a bound.
MAX_PRIORITY = 1000


class Rank(NamedTuple):
    """What is `None` is inherited from the parent."""

    tenant: str | None = None
    priority: int | None = None


def checked_priority(value: Any) -> int:
    if not isinstance(value, int | float) or value % 1 or abs(value) > MAX_PRIORITY:
        raise DataError(f"{brief(value)} is not a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}")
    return int(value)


def key_text(value: Any) -> str:
    """An id counts as the same whether it is kept as a number or as text."""
    is_whole = isinstance(value, float) and value.is_integer()
    return value if isinstance(value, str) else json.dumps(int(value) if is_whole else value, sort_keys=True)


def rank_of(chart: Chart, context: dict[str, Any], inherited: Rank, warn: Callable[[str], object]) -> Rank:
    """A fault is only warned of, since the order of work is no reason to hold that work up."""
    scope = Scope()
    scope.context, scope.event = context, {}

    tenant = _value_of("tenant", chart.tenant, scope, key_text, warn) if chart.tenant else None
    priority = _value_of("priority", chart.priority, scope, checked_priority, warn) if chart.priority else None
    return Rank(inherited.tenant if tenant is None else tenant, inherited.priority if priority is None else priority)


def _value_of(
    name: str, expression: Expression, scope: Scope, convert: Callable[[Any], Any], warn: Callable[[str], object]
) -> Any:
    try:
        value = expression.evaluate(scope)
        return None if value is None else convert(value)
    except Exception as error:
        warn(f"{name}: {error}")
        return None
