"""The correlation keys that an instance has. They follow from its snapshot, and a key is stored as a digest."""

from perdure.chart.data import dumps
from perdure.chart.rank import key_text
from perdure.core.snapshot import Snapshot
from perdure.durable.ids import digest
from perdure.engine.records import Key
from perdure.engine.store import keys
from perdure.engine.store.base import Session
from perdure.errors import KeyTakenError


def digest_of(key: Key, event_id: str | None = None) -> str:
    """An event's id under a key is stored as a key of its own, which the receiver keeps until it is purged.

    So a repeat is still recognised when the instance has finished, or another has the key.
    """
    return digest(dumps([key.chart, key.name, key.value, event_id]))


def keys_of(snapshot: Snapshot, even_if_finished: bool = False) -> dict[str, Key]:
    """By digest. Null and empty text are no key, and an instance that has finished has none."""
    chart = snapshot.configuration.chart
    declared = chart.correlation_keys.items() if snapshot.status == "active" or even_if_finished else ()
    values = ((name, expression.read(snapshot.context)) for name, expression in declared)
    found = (Key(chart.id, name, key_text(value)) for name, value in values if value not in (None, ""))
    return {digest_of(key): key for key in found}


def new_keys(session: Session, id: str, before: Snapshot | None, after: Snapshot) -> list[str]:
    """The digests of the keys that a change of snapshot takes. Raises `KeyTakenError` if another instance has one."""
    had, wanted = {} if before is None else keys_of(before), keys_of(after)
    new = [each for each in wanted if each not in had]
    for each, owner in keys.owners(session, new).items() if new else ():
        if owner.instance != id:
            message = f"instance {id!r} cannot take the key {wanted[each]}, because instance {owner.instance!r} has it"
            raise KeyTakenError(message, owner.instance)
    return new
