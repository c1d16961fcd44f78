"""The events that are held for a correlation key: storing one, and giving them to the instance that takes the key."""

import secrets
from dataclasses import asdict

from perdure.chart.data import dumps, loads
from perdure.engine.commit.requests import SendEvent
from perdure.engine.instance import correlation, transitions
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


def name(request: SendEvent) -> bool:
    """Give an event an id if it has none, so that it is held once even if the database is asked twice.

    Returns whether it had none.
    """
    is_anonymous = request.event_id is None
    request.event_id = request.event_id or f"held {secrets.token_hex(12)}"
    return is_anonymous


def store(session: Session, request: SendEvent, key: Key, now: int) -> Receipt:
    id, digest = correlation.digest_of(key, request.event_id), correlation.digest_of(key)
    if keys.is_held(session, id):
        return Receipt("duplicate", None, None)
    order = {"sequence_id": request.sequence_id, "source": request.source or None, "timestamp": request.timestamp}
    sent = {"instance_id": asdict(key), "event": request.event, "event_id": request.event_id, "hold": request.hold}
    body, (count, size, last) = dumps(sent | order | {"traceparent": request.trace}), keys.holding(session, digest)
    if count >= MAX_HELD or size + len(body) > PAGE_BYTES:
        raise DataError(
            f"the key {key} holds {MAX_HELD:,} events or {PAGE_BYTES >> 20} MiB already, which is the limit"
        )
    keys.hold(session, Held(id, digest, last + 1, now + (request.hold or 0), now, body))
    return Receipt("waiting", None, None)


def _request_for(instance: LoadedInstance, held: Held) -> SendEvent:
    it = stored_message(data := loads(held.body))
    request = SendEvent(instance.id, data["event"], it.event_id)
    assert isinstance(it.instance_id, Key)
    request.key, request.queued, request.is_internal, request.trace = it.instance_id, True, True, it.traceparent
    request.sequence_id, request.source, request.timestamp = it.sequence_id, it.source or "", data["timestamp"]
    return request


def deliver(instance: LoadedInstance, digest: str, since: int, seen: set[tuple[str, str]], applies: bool) -> None:
    """Queue what is held for a key that the instance has had `since` a time. If it `applies`, it takes them too.

    `seen` has the event ids that the commit knows to be recorded, and is added to.
    """
    if digest not in correlation.keys_of(instance.snapshot):
        return
    session, delivered = instance.session, set(instance.race.held if instance.race else ())
    requests = {
        it.id: _request_for(instance, it) for it in keys.held_for(session, digest, since) if it.id not in delivered
    }
    if not requests:
        return
    received = keys.owners(session, requests)
    seen |= session.seen({(instance.id, each.event_id or "") for each in requests.values()})
    for id, request in requests.items():
        race_of(instance).held.append(id)
        pair, count = (instance.id, request.event_id or ""), len(instance.added)
        try:
            request.apply(instance, id in received or pair in seen, False)
        except DataError as error:
            instance.add_dead_letter(request.event, request.event_id, fault_of(error))
        if ("seen", pair) in instance.added[count:]:
            seen.add(pair)
    if applies:
        transitions.catch_up(instance, drain=True)


def deliver_for_new_keys(instance: LoadedInstance, seen: set[tuple[str, str]], applies: bool) -> None:
    while instance.new_keys:
        digest, *instance.new_keys = instance.new_keys
        deliver(instance, digest, instance.now, seen, applies)
