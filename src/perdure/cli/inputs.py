"""JSON and events, from arguments and files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields as fields_of
from typing import Any, BinaryIO

from perdure.chart.data import MAX_DEPTH, MAX_INTEGER_BITS, Event, brief, check, kind_name
from perdure.chart.problems import choices
from perdure.core.events import outside_event
from perdure.engine.plain import unique_keys
from perdure.engine.records import Message
from perdure.engine.texts import addressed
from perdure.errors import DataError

MAX_FILE_SIZE = 64 << 20

_MESSAGE_KEYS = ["key", *(each.name for each in fields_of(Message))]
_VISIBLE = re.compile(r"\S")


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in error.doc else f"column {error.colno}"
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        near = f"at {found!r}" if found else "where it ends"
        raise DataError(f"not valid JSON ({place}, {near}): {error.msg.removesuffix(' at')}") from None
    except RecursionError:
        raise DataError(f"the JSON nests deeper than the limit of {MAX_DEPTH} levels") from None
    except DataError:
        raise
    except ValueError:
        raise DataError(f"the JSON has an integer of more than {MAX_INTEGER_BITS} bits") from None


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where bad data was found."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from None


def parse_json(text: str) -> Any:
    with _decoding():
        return check(_DECODER.decode(text), "value")


def parse_event(text: str, fields: Any = None) -> Event:
    """An event from its type, its JSON, or its type and then JSON with its fields."""
    text = text.strip()
    if text.startswith(("{", '"', "[")):
        event = outside_event(parse_json(text))
    elif text.startswith("'") or ("{" in text and " {" not in text):
        raise DataError(f'{brief(text)} is not an event; write PAY, PAY {{"amount": 5}} or {{"type": "PAY"}}')
    else:
        type, brace, rest = text.partition(" {")
        event = _with_fields(outside_event(type.strip()), parse_json("{" + rest) if brace else None)
    return _with_fields(event, fields)


def _with_fields(event: Event, fields: Any) -> Event:
    if fields is None:
        return event
    if not isinstance(fields, dict):
        raise DataError(f"an event's data is a JSON object, not {kind_name(fields)}")
    for key in fields:
        if key in event and event[key] != fields[key]:
            raise DataError(f"the event and its data differ in {brief(key)}")
    return {**event, **fields}


def message_of(entry: Any, id: str | None) -> Message:
    is_wrapped = isinstance(entry, dict) and "event" in entry and "type" not in entry
    options = {"instance_id": id, **(entry if is_wrapped else {"event": entry})}
    for key in options:
        if key not in _MESSAGE_KEYS:
            raise DataError(f"unknown key {brief(key)}; {choices(key, _MESSAGE_KEYS)}")
    options = addressed(options)
    if options["instance_id"] is None:
        raise DataError('no instance is named; give its ID, or write {"instance_id": ..., "event": ...}')
    if id is not None and str(options["instance_id"]) != id:
        raise DataError(f"the entry is for {brief(options['instance_id'])}, not for {brief(id)}")
    options["event"] = outside_event(options["event"])
    return Message(**options)


def name_of(file: BinaryIO) -> str:
    return str(getattr(file, "name", "<stdin>"))


def read_text(file: BinaryIO) -> str:
    raw = file.read(MAX_FILE_SIZE + 1)
    if len(raw) > MAX_FILE_SIZE:
        raise DataError(f"{name_of(file)} is larger than the limit of {MAX_FILE_SIZE >> 20} MiB; split it")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(f"{name_of(file)}:{line}: the file is not UTF-8; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each value and its place, from JSON values that follow one another. A list stands for its members."""
    start, end, line = 0, 0, 1
    while found := _VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        with located(f"{name}:{line}"), _decoding():
            value, end = _DECODER.raw_decode(text, start)
        if isinstance(value, list):
            yield from ((f"{name}:{line}: item {number}", each) for number, each in enumerate(value, 1))
        else:
            yield f"{name}:{line}", value
