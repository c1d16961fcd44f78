"""Dead letters. One that an instance holds is changed in that instance's commit, and any other by itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

from perdure.chart.data import MAX_EVENT_SIZE, check
from perdure.chart.durations import milliseconds, precise_instant
from perdure.chart.records import as_text
from perdure.chart.writing import as_event
from perdure.durable.agenda import Arrival
from perdure.durable.ids import digest
from perdure.engine.arguments import chart_id, correlation_key, identifier, instance_key, page_bounds
from perdure.engine.commit.requests import Operation
from perdure.engine.instance import views
from perdure.engine.instance.audit import Act
from perdure.engine.instance.faults import StoredLetter, fault_of, letter_id, storable, stored_message
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.records import DeadLetter, Key, Message
from perdure.engine.runtime import Runtime
from perdure.engine.store import letters
from perdure.engine.store.base import Session
from perdure.errors import DataError, DeadLetterNotFoundError, UsageError
from perdure.logs import logger


@dataclass(frozen=True, slots=True)
class Undeliverable:
    """A message that reached no instance.

    `origin` is the same when the message is delivered again. `body` is its text, and `message` its meaning.
    """

    origin: str
    error: BaseException
    message: Message | None = None
    body: str | None = None
    # For reading the body again: the queue that it came from, and the id that the broker gave it.
    queue: str = ""
    event_id: str | None = None


def _data(message: Message | None) -> dict[str, Any] | None:
    if message is None:
        return None
    try:
        fields = {name: getattr(message, name) for name in Message.__slots__ if getattr(message, name) is not None}
        del fields["strict"]  # A letter is retried by queueing it.
        fields["event"] = as_event(message.event)
        fields |= {name: as_text(fields[name]) for name in fields.keys() & {"instance_id", "event_id", "source"}}
        if isinstance(message.instance_id, Key):
            fields["instance_id"] = asdict(correlation_key(message.instance_id))
        if "hold" in fields:
            fields["hold"] = milliseconds(fields["hold"])
        if "start" in fields:
            fields["start"] = chart_id(fields["start"])
        if "timestamp" in fields:
            fields["timestamp"] = precise_instant(fields["timestamp"])
        found: dict[str, Any] = check(fields, "message", 3 * MAX_EVENT_SIZE)
    except DataError:
        return None
    return found if isinstance(found.get("event"), dict) and "instance_id" in found else None


def add(runtime: Runtime, given: Sequence[Undeliverable]) -> None:
    """Keep messages as dead letters, unless they are there already."""
    now, new = runtime.now() if given else 0, dict[str, tuple[Undeliverable, StoredLetter]]()
    for it in given:
        message = _data(it.message)
        body = it.body if it.body is not None or message else repr(it.message)
        letter = StoredLetter(message, fault_of(it.error), body and storable(body), storable(it.queue), it.event_id)
        new[letter_id(now)] = (it, letter)
    rows = [(id, now, letter.text(), digest(storable(it.origin))) for id, (it, letter) in new.items()]
    for id in runtime.read(letters.add, rows) if rows else ():
        report(runtime, id, str(new[id][0].error))


def report(runtime: Runtime, id: str, reason: str) -> None:
    logger.error("A message is now the dead letter %s: %r", id, reason[:500])
    if runtime.settings.telemetry:
        from perdure.engine import telemetry

        telemetry.count("", (), [("dead letter", 1)])


def select(instance_id: Any, after: Any, limit: Any) -> Callable[[Session], Iterator[DeadLetter]]:
    """Check a caller's arguments, and give the query."""
    key, (start, count) = None if instance_id is None else instance_key(instance_id), page_bounds(after, limit)
    return lambda session: starmap(views.dead_letter_of, letters.following(session, key, start, count))


def _missing(id: str) -> DeadLetterNotFoundError:
    return DeadLetterNotFoundError(f"there is no dead letter {id!r}")


def _find(session: Session, id: str) -> tuple[str, StoredLetter]:
    """The instance that holds it, or "", and what it says."""
    found = letters.find(session, id)
    if found is None:
        raise _missing(id)
    return found.instance, StoredLetter.parse(found.body)


def resolve(runtime: Runtime, id: str, act: Act, corrected: Message | None = None) -> None:
    """Take a dead letter away. Unless the action is to skip it, queue its event anew, or `corrected` in its place."""
    key, again = identifier(id, "a dead letter's id"), act.action == "retry_dead_letter"
    if act.id is not None:
        act = replace(act, id=f"{act.id} {key}")  # One name may be for many letters of one instance.
        if runtime.read(act.was_done):
            return
    instance, letter = runtime.read(_find, key)
    if instance and corrected is None:
        runtime.one(Operation(instance, partial(_resolve_held, key, again, act)))
        return
    if again:
        message = corrected or _message(runtime, key, letter)
        # With an id, a retry that is cut short can be repeated. An instance's own letter has used its id up.
        event_id = (None if instance else message.event_id or letter.event_id) or f"dead letter {key}"
        runtime.one(request := runtime.requests.post_message(True, replace(message, event_id=event_id)))
        instance = request.instance
    record = act.row(runtime.now(), instance, dead_letter=key, corrected=corrected is not None)
    if not (runtime.read(letters.remove, key, record) or again):
        raise _missing(key)


def message_of(session: Session, id: str) -> Message | None:
    """What a dead letter says, unless it is malformed."""
    message = _find(session, id)[1].message
    return stored_message(message) if message else None


def _message(runtime: Runtime, id: str, letter: StoredLetter) -> Message:
    if letter.message:
        return stored_message(letter.message)
    decoder = runtime.decoders.get(letter.queue) or runtime.decoders.get("")
    if decoder is None:
        raise UsageError(f"the dead letter {id!r} is malformed; retry it with a corrected message, or skip it")
    return decoder(letter.body or "")


def _resolve_held(id: str, again: bool, act: Act, instance: LoadedInstance) -> None:
    _, letter = _find(instance.session, id)
    removal = ("dead_letters", (instance.id, id))
    if removal in instance.removed:  # by an earlier request of this commit
        raise _missing(id)
    instance.removed.append(removal)
    instance.audit(act, dead_letter=id, corrected=False)
    if again and (message := letter.message):
        instance.agenda.inbox.append(Arrival(message["event"], instance.now, message["event_id"], is_checked=False))
