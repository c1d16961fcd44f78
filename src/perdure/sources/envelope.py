"""From the body of a broker's message to a `Message`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from perdure.chart.data import MAX_DEPTH, MAX_EVENT_SIZE, kind_name
from perdure.chart.durations import instant
from perdure.core.events import outside_event
from perdure.engine.arguments import identifier, instance_key
from perdure.engine.plain import unique_keys
from perdure.engine.records import Message
from perdure.errors import DataError, UsageError

# Room for an event and an input, each at its own limit.
MAX_BODY_SIZE = 2 * MAX_EVENT_SIZE

_OPTIONS = ("event_id", "sequence_id", "source", "timestamp", "start", "input", "traceparent")
_KEYS = ("instance_id", "event", *_OPTIONS)
_FIELDS = (*_KEYS, "type", "payload")


class Decoder:
    def __init__(
        self, hook: Callable[[Any], Message] | None, fields: Mapping[str, str] | None, start: str | None
    ) -> None:
        if hook is not None and fields is not None:
            raise UsageError("give decode or fields, not both")
        if hook is not None and not callable(hook):
            raise UsageError("decode must be a function")
        self.shape = hook or (_from_envelope if fields is None else _mapper(fields))
        self.start = start

    def __call__(self, body: str | bytes) -> Message:
        message = self.shape(_parse(body))
        if not isinstance(message, Message):
            raise UsageError(f"decode must return a perdure.Message, not {kind_name(message)}")
        return replace(
            message,
            instance_id=instance_key(message.instance_id),
            event=outside_event(message.event),
            event_id=None if message.event_id is None else identifier(message.event_id, "event_id"),
            timestamp=None if message.timestamp is None else instant(message.timestamp),
            start=self.start if message.start is None else message.start,
        )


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


def _from_envelope(data: Any) -> Message:
    if not isinstance(data, dict):
        raise DataError(f"the message must be a JSON object, not {kind_name(data)}")
    for key in data:
        # A misspelt `event_id` would otherwise turn the duplicate check off without a word.
        if key not in _KEYS:
            raise DataError(f"the envelope has no key {key!r:.60}; it has {', '.join(_KEYS)}")
    for key in ("instance_id", "event"):
        if data.get(key) is None:
            raise DataError(f"the message has no {key!r}")
    return Message(**data)


def _mapper(fields: Mapping[str, str]) -> Callable[[Any], Message]:
    for name, path in fields.items():
        if name not in _FIELDS:
            raise UsageError(f"fields has no key {name!r:.60}; it has {', '.join(_FIELDS)}")
        if not (isinstance(path, str) and path):
            raise UsageError(f"fields[{name!r}] must name a key of the message")
    if "instance_id" not in fields or ("event" in fields) == ("type" in fields) or {"event", "payload"} <= {*fields}:
        raise UsageError("fields must map instance_id, and either event, or type with an optional payload")
    paths = {"event_id": "event_id", "sequence_id": "sequence_id", **fields}

    def from_fields(data: Any) -> Message:
        found = {name: _at(data, path) for name, path in paths.items()}
        for name in ("instance_id", "event", "type"):
            if name in found and found[name] is None:
                raise DataError(f"the message has no {paths[name]!r}")
        if "type" in found:
            found["event"] = _event(found.pop("type"), found.pop("payload", None))
        return Message(**found)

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
