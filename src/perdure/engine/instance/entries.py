"""An instance's entries, by which it is found: one for each indexed field, and one for each of its lasting states.

A state's entry says since when it has been active. A state that is not lasting needs none, since it has been active
since the row's `entered_at`. A row that release 0.1.0 wrote has no such entries, so its journal is read for the times.
"""

from functools import lru_cache

from perdure.core.configuration import Configuration, leaves_in
from perdure.core.snapshot import Snapshot
from perdure.durable.ids import digest
from perdure.engine import sortable
from perdure.engine.store import search
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row

_NAME_LENGTH = 12


@lru_cache(maxsize=10_000)
def of_field(name: str) -> str:
    return digest(f"field {name}")[:_NAME_LENGTH]


@lru_cache(maxsize=10_000)
def of_state(path: str) -> str:
    return digest(f"state {path}")[:_NAME_LENGTH]


def field_values(snapshot: Snapshot) -> dict[str, str]:
    """By the name of its entry, each indexed field's sortable text."""
    fields = snapshot.configuration.chart.index.items()
    return {of_field(name): sortable.of_value(it.value.read(snapshot.context), it.type) for name, it in fields}


def lasting(configuration: Configuration, status: str) -> frozenset[str]:
    """The states that have entries. All those of a finished instance count from its end."""
    return configuration.lasting if status == "active" else frozenset()


def added(instance: str, values: dict[str, str]) -> list[tuple[str, tuple[str, ...]]]:
    return [("entries", (instance, name, name + value)) for name, value in values.items()]


def time_values(times: dict[str, int]) -> dict[str, str]:
    return {of_state(path): sortable.of_moment(time) for path, time in times.items()}


def state_times(session: Session, row: Row, configuration: Configuration) -> dict[str, int]:
    """By path, since when each of a row's lasting states has been active."""
    paths = lasting(configuration, row.status)
    if paths and row.place > 0:
        return _journalled_times(session, row, configuration)
    values = search.entries_of(session, row.id) if paths else {}
    times = {path: values.get(of_state(path)) for path in paths}
    return {path: sortable.moment_of(text) if text else row.entered_at for path, text in times.items()}


def _journalled_times(session: Session, row: Row, configuration: Configuration) -> dict[str, int]:
    times, unbroken, last = dict.fromkeys(configuration.lasting, row.entered_at), set(configuration.lasting), None
    for at, state in session.states_backwards(row.id, row.version):
        if state != last:
            leaves, last = [f"{leaf}." for leaf in leaves_in(state, configuration.chart)], state
            unbroken = {path for path in unbroken if any(leaf.startswith(f"{path}.") for leaf in leaves)}
            if not unbroken:
                break
        times.update(dict.fromkeys(unbroken, min(at, row.entered_at)))
    return times
