"""An operator's action on a list of instances, for a caller that goes a page at a time and shows its progress."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from perdure.engine.admin import auditing, sweeps
from perdure.engine.admin.auditing import Change
from perdure.engine.arguments import Attribution
from perdure.engine.instance import edits, incidents
from perdure.engine.instance.audit import Act
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.queries.selection import Selection
from perdure.engine.records import Instance, Report

BulkAction = Literal["retry", "cancel", "pause", "resume"]

_CHANGES: dict[BulkAction, Change] = {
    "retry": incidents.retry,
    "cancel": incidents.cancel,
    "pause": partial(edits.pause, is_paused=True),
    "resume": partial(edits.pause, is_paused=False),
}


def act_on(
    selection: Selection, found: Sequence[Instance], action: BulkAction, who: Attribution, counted_at: int
) -> Report:
    """One that is unchanged since the count, and was old enough then, is one that was counted."""

    def is_unchanged(instance: LoadedInstance) -> bool:
        row = instance.row
        # An incident makes no version, and counts only if the filter asks for one: cancelling a child can cause it.
        incident_at = row.incident_at if selection.has_incident else None
        # An earlier request of this commit may have made a version.
        return instance.version == row.version and max(row.updated_at, incident_at or 0) <= counted_at

    selection.aged_at = counted_at
    return sweeps.apply_to(selection, found, auditing.recorded(Act.of(action, **who), _CHANGES[action]), is_unchanged)
