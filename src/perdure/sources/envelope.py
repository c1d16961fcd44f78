"""From the body of a broker's message to a `Message`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any

from perdure.chart.data import MAX_DEPTH, MAX_EVENT_SIZE, kind_name
from perdure.chart.durations import Duration, milliseconds, precise_instant
from perdure.chart.records import ADDRESS
from perdure.core.events import outside_event
from perdure.durable.ids import MAX_ID_LENGTH
from perdure.engine.arguments import identifier, receiver
from perdure.engine.plain import unique_keys
from perdure.engine.records import Key, Message
from perdure.engine.texts import addressed, split_key_name
from perdure.errors import DataError, UsageError

# Room for an event and an input, each at its own limit.
MAX_BODY_SIZE = 2 * MAX_EVENT_SIZE

_OPTIONS = ("event_id", "sequence_id", "source", "timestamp", "start", "input", "traceparent", "hold")
_KEYS = ("instance_id", "key", "event", *_OPTIONS)
_FIELDS = (*_KEYS, "type", "payload")
_TRACEPARENT = re.compile("[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Decoder:
    """Its arguments are those of `Consumer`."""

    def __init__(
        self,
        hook: Callable[[Any], Message] | None,
        fields: Mapping[str, str] | None,
        start: str | None,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> None:
        if hook is not None and fields is not None:
            raise UsageError("give decode or fields, not both")
        if hook is not None and not callable(hook):
            raise UsageError("decode must be a function")
        if key is None and "key" in (fields or {}):
            raise UsageError("fields maps a key's value, so name that key too, as in key='claim.ref'")
        self.hook = hook
        self.read_fields = _from_envelope if fields is None else _mapper(fields)
        paths = fields or {}
        self.id_path, self.receiver_path = paths.get("instance_id"), paths.get("instance_id") or paths.get("key")
        self.start = start
        self.key_name = None if key is None else split_key_name(key)
        self.hold = None if hold is None else milliseconds(hold)

    def __call__(self, body: str | bytes) -> Message:
        data = _parse(body)
        if self.hook:
            message = self.hook(data)
        elif _is_from_sns(data) and not (self.receiver_path and _at(data, self.receiver_path)):
            id, trace = (_at(data, f"MessageAttributes.{name}.Value") for name in ("message_id", "traceparent"))
            message = with_headers(self._read(_parse(data["Message"])), id or f"sns:{data['MessageId']}", trace)
        else:
            message = self._read(data)
        if not isinstance(message, Message):
            raise UsageError(f"decode must return a perdure.Message, not {kind_name(message)}")
        is_keyed = isinstance(message.instance_id, Key)
        return replace(
            message,
            instance_id=receiver(message.instance_id),
            event=outside_event(message.event),
            event_id=None if message.event_id is None else identifier(message.event_id, "event_id"),
            timestamp=None if message.timestamp is None else precise_instant(message.timestamp),
            start=self.start if message.start is None and not is_keyed else message.start,
            hold=self.hold if message.hold is None and is_keyed else message.hold,
        )

    def _read(self, data: Any) -> Message:
        """The field that names the instance goes along for a row's `can_process(job_id)`. Other receivers drop it."""
        message = Message(**addressed(self.read_fields(data), self.key_name))
        if self.id_path is None or "." in self.id_path:
            return message
        return replace(message, event=outside_event(message.event) | {ADDRESS: {self.id_path: data[self.id_path]}})


def with_headers(message: Message, id: Any, traceparent: Any) -> Message:
    """The broker's id and trace stand in for those that the body lacks."""
    if message.event_id is None and isinstance(id, str):
        message = replace(message, event_id=event_id_of(id))
    if message.traceparent is None and isinstance(traceparent, str) and _TRACEPARENT.fullmatch(traceparent):
        message = replace(message, traceparent=traceparent)
    return message


def event_id_of(id: str | None) -> str | None:
    if not id or (len(id) <= MAX_ID_LENGTH and id.isprintable()):
        return id or None
    return sha256(ascii(id).encode()).hexdigest()


def _is_from_sns(data: Any) -> bool:
    """Whether SNS has put the message in an envelope of its own, as it does unless its delivery is raw."""
    is_notification = isinstance(data, dict) and data.get("Type") == "Notification"
    return is_notification and all(isinstance(data.get(key), str) for key in ("TopicArn", "MessageId", "Message"))


def _parse(body: str | bytes) -> Any:
    if len(body) > MAX_BODY_SIZE:
        raise DataError(f"the message is larger than the limit of {MAX_BODY_SIZE >> 20} MiB")
    try:
        text = (body.encode() if isinstance(body, str) else body).decode("utf-8-sig")
        return json.loads(text, object_pairs_hook=unique_keys)
    except UnicodeError as error:
        raise DataError(f"the message is not UTF-8: {error}") from None
    except ValueError as error:
        raise DataError(f"the message is not JSON: {error}") from None
    except RecursionError:
        raise DataError(f"the message nests deeper than {MAX_DEPTH} levels") from None


def _from_envelope(data: Any) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise DataError(f"the message must be a JSON object, not {kind_name(data)}")
    for key in data:
        # A misspelt `event_id` would otherwise turn the duplicate check off without a word.
        if key not in _KEYS:
            raise DataError(f"the envelope has no key {key!r:.60}; it has {', '.join(_KEYS)}")
    for key in ("instance_id" if data.get("key") is None else "key", "event"):
        if data.get(key) is None:
            raise DataError(f"the message has no {key!r}")
    return data


def _mapper(fields: Mapping[str, str]) -> Callable[[Any], dict[str, Any]]:
    for name, path in fields.items():
        if name not in _FIELDS:
            raise UsageError(f"fields has no key {name!r:.60}; it has {', '.join(_FIELDS)}")
        if not (isinstance(path, str) and path):
            raise UsageError(f"fields[{name!r}] must name a key of the message")
    has_one_event = ("event" in fields) != ("type" in fields) and not {"event", "payload"} <= {*fields}
    if ("instance_id" in fields) == ("key" in fields) or not has_one_event:
        raise UsageError("fields must map instance_id or key, and either event, or type with an optional payload")
    paths = {"event_id": "event_id", "sequence_id": "sequence_id", **fields}

    def from_fields(data: Any) -> dict[str, Any]:
        found = {name: _at(data, path) for name, path in paths.items()}
        for name in ("instance_id", "key", "event", "type"):
            if name in found and found[name] is None:
                raise DataError(f"the message has no {paths[name]!r}")
        if "type" in found:
            found["event"] = _event(found.pop("type"), found.pop("payload", None))
        return found

    return from_fields


def _at(data: Any, path: str) -> Any:
    for key in path.split("."):
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _event(type: Any, payload: Any) -> dict[str, Any]:
    if not isinstance(payload, dict):
        return {"type": type} if payload is None else {"type": type, "payload": payload}
    if payload.get("type", type) != type:
        raise DataError("the payload has a 'type' other than the event's; use decode to rename it")
    return {"type": type, **payload}
