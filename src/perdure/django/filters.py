"""Filtering a queryset by the state of its rows' workflows."""

from typing import Any

from django.db.models import BooleanField, Func, Q, UUIDField
from django.db.models.expressions import Combinable

from perdure.core.machine import Machine
from perdure.core.snapshot import Status
from perdure.django import engines

# The start and length of each group of a UUID's digits.
_UUID_GROUPS = ((1, 8), (9, 4), (13, 4), (17, 4), (21, 12))


class _InState(Func):
    """The engine is asked only when the SQL is made, so a queryset can be built at import and kept."""

    output_field = BooleanField()

    def __init__(self, id: str | Combinable, chart: str, state: str | None, status: Status | None) -> None:
        super().__init__(id)
        self.filters = (chart, state, status)

    def as_sql(self, compiler: Any, connection: Any, **options: Any) -> tuple[str, list[Any]]:
        [id] = self.get_source_expressions()
        value, parameters = compiler.compile(id)
        field = getattr(id.output_field, "target_field", id.output_field)
        if isinstance(field, UUIDField) and not connection.features.has_native_uuid_field:
            parts = [f"substr({value}, {start}, {length})" for start, length in _UUID_GROUPS]
        else:
            parts = [f"CAST({value} AS TEXT)"]
        text, ids = " || '-' || ".join(parts), engines.current().ids_sql(*self.filters)
        # A row with no id has no workflow, so `exclude` must keep it.
        return f"({value} IS NOT NULL AND {text} IN ({ids}))", [*parameters] * (1 + len(parts))


def in_state(
    chart: str | Machine, state: str | None = None, *, status: Status | None = None, id: str | Combinable = "pk"
) -> Q:
    """A condition for `filter` and `exclude`, which holds for the rows whose instance `engine.list` would find.

    Args:
        chart: A chart, or its id.
        state: A state's path. It also matches the states inside it.
        status: `active`, `done`, `error` or `stopped`.
        id: The field or expression that has the instance's id. A number or a UUID is read as its `str`.

    Raises:
        UsageError: A filter is malformed. It is raised when the queryset is evaluated.

    Example:
        ```python
        Claim.objects.filter(in_state("claim", "review"), team="north")
        ```
    """
    return Q(_InState(id, chart.id if isinstance(chart, Machine) else chart, state, status))
