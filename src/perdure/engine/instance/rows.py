"""A loaded instance as the change that a commit writes."""

from functools import lru_cache
from typing import NamedTuple

from perdure.durable.ids import digest
from perdure.engine.instance import codec, snapshots
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.pages import REFERS
from perdure.engine.store.rows import FIRST_MUTABLE, FIRST_PLAN, Change, Row

# This makes a `Row` in a third of the time that its constructor takes, which is written in Python.
_new = tuple.__new__


class Plan(NamedTuple):
    """When and why a worker has to come back to an instance. These are the row's columns of the same names."""

    wake_at: int | None
    lane: str | None = None
    ready_at: int | None = None
    leased_until: int | None = None


@lru_cache(maxsize=10_000)
def place_of(definition: str, status: str, state: str) -> int:
    return int(digest(f"{definition} {status} {state}")[:15], 16)


def is_self_contained(row: Row) -> bool:
    """Whether none of the row's texts refers to pages."""
    return REFERS not in (row.context[:1], (row.agenda or "")[:1]) and "\n" + REFERS not in row.frame


def change_of(instance: LoadedInstance, plan: Plan) -> Change | None:
    """What to write, if anything."""
    row, snapshot, pages = instance.row, instance.snapshot, instance.pages
    agenda = codec.encode(instance.agenda, pages, snapshot.context, instance.context_size)
    is_same = agenda == row.agenda and plan.wake_at == row.wake_at and plan.lane == row.lane
    if is_same and not (instance.added or instance.removed or pages.written or pages.removed):
        return None
    incident = instance.agenda.incident
    pending = (row.revision + 1, *plan, incident.at if incident else None, agenda)
    if instance.version == row.version:
        change = Change(_new(Row, row[:FIRST_PLAN] + pending), instance.added, instance.removed, is_light=True)
    else:
        status, state, text = snapshot.ledger.status, snapshot.configuration.text, instance.context_text
        if text is None and len(row.context) > snapshots.MAX_IN_ROW:
            text = row.context  # format 1 kept a context of any size in its row
        frame = snapshots.write_frame(pages, snapshot, instance.loaded.ledger, instance.frame_size)
        context = row.context if text is None else snapshots.write_context(pages, snapshot, text)
        where = (instance.hash, status, state, place_of(instance.hash, status, state), instance.entered_at)
        written = _new(Row, (*row[:FIRST_MUTABLE], *where, instance.version, instance.time, frame, context, *pending))
        change = Change(written, instance.added, instance.removed, False, row.version == 0, instance.precondition)
    if pages.written or pages.removed:
        pages.add_to(change)
    return change
