"""The events that are held for a correlation key: storing one, and giving them to the instance that takes the key."""

import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import NamedTuple

from perdure.chart.data import dumps, loads
from perdure.engine.commit.requests import SendEvent
from perdure.engine.instance import correlation
from perdure.engine.instance.faults import fault_of, stored_message
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.rows import race_of
from perdure.engine.records import Key, Receipt
from perdure.engine.store import keys
from perdure.engine.store.base import Session
from perdure.engine.store.rows import PAGE_BYTES, Held
from perdure.errors import DataError

# All that a key holds is delivered in one commit.
MAX_HELD = 1000


def store(session: Session, request: SendEvent, key: Key, now: int) -> Receipt:
    """A repeat of an event whose time has run out is held afresh."""
    if request.event_id is None:  # With an id, it is held once even if the database is asked twice.
        request.event_id, request.is_anonymous = f"held {secrets.token_hex(12)}", True
    id, digest = correlation.digest_of(key, request.event_id), correlation.digest_of(key)
    if keys.is_held(session, id, now):
        return Receipt("waiting" if request.is_anonymous else "duplicate", None, None)
    order = {"sequence_id": request.sequence_id, "source": request.source or None, "timestamp": request.timestamp}
    sent = {"instance_id": asdict(key), "event": request.event, "event_id": request.event_id, "hold": request.hold}
    body, (count, size, last) = dumps(sent | order | {"traceparent": request.trace}), keys.holding(session, digest)
    if count >= MAX_HELD or size + len(body) > PAGE_BYTES:
        limit = f"{MAX_HELD:,} events or {PAGE_BYTES >> 20} MiB"
        raise DataError(f"the key {key} holds {limit} already, which is the limit")
    number = max(last + 1, time.time_ns())  # The time orders those of different keys within one millisecond.
    is_new = keys.hold(session, Held(id, digest, number, now + (request.hold or 0), now, body), now)
    return Receipt("waiting" if is_new or request.is_anonymous else "duplicate", None, None)


class _Delivery(NamedTuple):
    held_at: int
    number: int
    id: str
    request: SendEvent


def _delivery(instance: LoadedInstance, held: Held) -> _Delivery:
    it = stored_message(data := loads(held.body))
    request = SendEvent(instance.id, data["event"], it.event_id)
    assert isinstance(it.instance_id, Key)
    request.key, request.queued, request.is_internal, request.trace = it.instance_id, True, True, it.traceparent
    request.sequence_id, request.source, request.timestamp = it.sequence_id, it.source or "", data["timestamp"]
    return _Delivery(held.until - data["hold"], held.number, held.id, request)


def deliver(instance: LoadedInstance, since: Mapping[str, int]) -> bool:
    """Queue the events that are held for the keys that it took at the times `since`, and say whether there were any."""
    session, delivered = instance.session, set(instance.race.held if instance.race else ())
    owned = since.keys() & correlation.keys_of(instance.snapshot).keys()
    deliveries = []
    for digest in owned:
        held_at = 0
        for each in keys.held_for(session, digest, since[digest]):
            delivery = _delivery(instance, each)
            # A batch has one time for all its events, though another sender's may have been held among them.
            held_at = max(held_at, delivery.held_at)
            deliveries += [] if each.id in delivered else [delivery._replace(held_at=held_at)]
    deliveries.sort()
    if not deliveries:
        return False
    received = keys.owners(session, [each.id for each in deliveries])
    instance.seen |= session.seen({(instance.id, each.request.event_id or "") for each in deliveries})
    with _ahead_of_the_inbox(instance, deliveries[0].held_at):
        for _, _, id, request in deliveries:
            race_of(instance).held.append(id)
            try:
                if id not in received:
                    request.apply(instance)
            except DataError as error:
                instance.add_dead_letter(request.event, request.event_id, fault_of(error))
    return True


@contextmanager
def _ahead_of_the_inbox(instance: LoadedInstance, held_at: int) -> Iterator[None]:
    """What is queued in the block comes right after the transition that took the key, and before any timer.

    It stays behind an event that has failed, earlier held events, and earlier ones in the order of its own source.
    """
    agenda, inbox = instance.agenda, instance.agenda.inbox
    waiting = inbox.take_all()
    yield
    new = inbox.take_all()
    for each in new:
        each.at, each.was_held = held_at, True
    sources = {each.source for each in new} - {None}
    has_failed = agenda.transition_failures > 0 or any(each.origin == "inbox" for each in agenda.incidents)
    earlier = (count for count, each in enumerate(waiting, 1) if each.was_held or each.source in sources)
    place = max(earlier, default=int(has_failed))
    for each in (*waiting[:place], *new, *waiting[place:]):
        inbox.append(each)
