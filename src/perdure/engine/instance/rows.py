"""A loaded instance as the change that a commit writes."""

from functools import lru_cache
from typing import NamedTuple

from perdure.durable.ids import digest
from perdure.engine.instance import codec, contexts, correlation, entries, snapshots
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.store.rows import FIRST_MUTABLE, FIRST_PLAN, Change, Race, Row
from perdure.engine.store.schema import PAUSED, PAUSED_ENTRY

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


def _write_state_times(instance: LoadedInstance) -> bool:
    """Returns whether the instance then has an entry for each of its lasting states, and has any such states."""
    row, times = instance.row, instance.state_times
    before = entries.lasting(instance.loaded.configuration, row.status)
    if times is None and row.version:
        return row.place < 0
    if times is None:
        times = dict.fromkeys(entries.lasting(instance.snapshot.configuration, instance.snapshot.status), instance.time)
    known = {path: at for path, at in times.items() if at is not None}
    instance.added += entries.added(row.id, entries.time_values(known))
    instance.removed += [("entries", (row.id, entries.of_state(path))) for path in before if path not in times]
    return bool(times) and (len(known) == len(times) or row.place < 0)


def _write_fields_and_keys(instance: LoadedInstance) -> None:
    id, is_stored = instance.id, instance.row.version > 0
    old, new = entries.field_values(instance.loaded) if is_stored else {}, entries.field_values(instance.snapshot)
    instance.added += entries.added(id, {name: value for name, value in new.items() if old.get(name) != value})
    instance.removed += [("entries", (id, name)) for name in old if name not in new]
    had, has = correlation.keys_of(instance.loaded) if is_stored else {}, correlation.keys_of(instance.snapshot)
    instance.removed += [("keys", (id, digest)) for digest in had if digest not in has]
    for each in has.keys() - had.keys():
        add_key(instance, each, check_at=instance.now)


def _write_pause(instance: LoadedInstance) -> None:
    if instance.agenda.is_paused:
        instance.added.append(("entries", (instance.id, PAUSED, PAUSED_ENTRY)))
    else:
        instance.removed.append(("entries", (instance.id, PAUSED)))


def race_of(instance: LoadedInstance) -> Race:
    instance.race = instance.race or Race()
    return instance.race


def add_key(instance: LoadedInstance, digest: str, check_at: int | None = None) -> None:
    instance.added.append(("keys", (instance.id, digest, instance.now, check_at)))
    race_of(instance).keys.append(digest)


def at_rest(row: Row, due: int | None, step: int) -> Change:
    """What to write once an instance's agenda is empty. `due` is the time of its next timer."""
    rested = _new(Row, (*row[:FIRST_PLAN], row.revision + step, due, None, None, None, None, None))
    return Change(rested, row.revision, [], [], True)


def change_of(instance: LoadedInstance, plan: Plan, step: int) -> Change | None:
    """What to write, if anything. `step` is added to the revision."""
    row, snapshot, pages = instance.row, instance.snapshot, instance.pages
    agenda = codec.encode(instance.agenda, pages, snapshot.context, instance.context_size)
    is_same = agenda == row.agenda and plan.wake_at == row.wake_at and plan.lane == row.lane
    if is_same and not (instance.added or instance.removed or instance.race or pages.written or pages.removed):
        return None
    incident = instance.agenda.incident if agenda else None
    pending = (row.revision + step, *plan, incident.at if incident else None, agenda)
    if instance.version == row.version:
        change = Change(_new(Row, row[:FIRST_PLAN] + pending), row.revision, instance.added, instance.removed, True)
    else:
        status, state, text = snapshot.ledger.status, snapshot.configuration.text, instance.context_text
        if text is None and len(row.context) > contexts.MAX_IN_ROW:
            text = row.context  # format 1 kept a context of any size in its row
        frame = snapshots.write_frame(pages, snapshot, instance.loaded.ledger, instance.frame_size)
        context = row.context if text is None else contexts.write(pages, snapshot.context, text)
        place, chart = place_of(instance.hash, status, state), instance.machine.chart
        if (snapshot.configuration.lasting or instance.state_times is not None) and _write_state_times(instance):
            place = -place
        if chart.index or chart.correlation_keys or instance.hash != row.definition:
            _write_fields_and_keys(instance)
        if instance.agenda.is_paused != instance.was_paused:
            _write_pause(instance)
        where = (instance.hash, status, state, place, instance.entered_at)
        written = _new(Row, (*row[:FIRST_MUTABLE], *where, instance.version, instance.time, frame, context, *pending))
        is_new = row.version == 0
        change = Change(written, row.revision, instance.added, instance.removed, False, is_new, instance.precondition)
    if pages.written or pages.removed:
        pages.add_to(change)
    change.race = instance.race
    return change
