"""Changing all the instances that match some filters."""

from collections.abc import Callable
from functools import partial
from typing import Any

from perdure.engine.admin.sweeps import tally
from perdure.engine.commit.requests import Operation
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.queries import listing
from perdure.engine.queries.selection import Selection
from perdure.engine.records import Instance, Report
from perdure.engine.runtime import Runtime
from perdure.errors import UsageError


def for_each(runtime: Runtime, filters: dict[str, Any], operation: Callable[[LoadedInstance], None]) -> Report:
    """An instance that has stopped matching the filters since it was listed is left alone, and not counted."""

    def apply(listed: Instance, instance: LoadedInstance) -> bool:
        matches = instance.row.execution == listed.execution_id and selection.value_of(instance) is not None
        if matches:
            operation(instance)
        return matches

    if filters.keys() & {"limit", "after"}:
        raise UsageError("limit and after are not filters; all that the filters find is changed")
    report, after, selection = Report(), None, Selection(runtime, **filters)
    while found := listing.outlines(selection, after):
        requests = [Operation(each.id, partial(apply, each), False) for each in found]
        runtime.submit(requests)
        tried = [each for each in requests if each.error or each.outcome()]
        tally(report, {each.instance: [str(each.error)] if each.error else [] for each in tried})
        after = found[-1].cursor
    return report
