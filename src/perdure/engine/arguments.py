"""Checks of the ids and numbers that callers give, and the types of their keyword options."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, TypedDict

from perdure.chart.data import is_unicode, output_data
from perdure.chart.durations import Duration
from perdure.chart.rank import key_text
from perdure.chart.records import as_text
from perdure.core.machine import Machine
from perdure.core.snapshot import Status
from perdure.durable.ids import MAX_ID_LENGTH
from perdure.engine.records import Key
from perdure.errors import DataError

MAX_NUMBER = 1 << 62


def identifier(value: Any, name: str) -> str:
    """Ids are often a table's own keys, so whole numbers, UUIDs and enums stand for their text."""
    text = value if value.__class__ is str else as_text(value)
    fits = isinstance(text, str) and 0 < len(text) <= MAX_ID_LENGTH and "\0" not in text
    if fits and (text.isascii() or is_unicode(text)):
        return str.__str__(text)
    raise DataError(f"{name} must be text of 1 to {MAX_ID_LENGTH} characters with no NUL, not {value!r:.60}")


def instance_key(value: Any) -> str:
    return identifier(value, "an instance's id")


def chart_id(chart: Any) -> str | None:
    """For a filter, which is a machine, its id or nothing."""
    if chart is None or isinstance(chart, str):
        return chart and str.__str__(chart)
    return chart.id if isinstance(chart, Machine) else identifier(chart, "chart")


def correlation_key(key: Key) -> Key:
    """The key with text for all its parts."""
    value = output_data(key.value, "a key's value")
    if value is None or value == "" or isinstance(value, dict | list):
        raise DataError(f"a key's value must be text or a number, not {key.value!r:.60}")
    return Key(identifier(chart_id(key.chart), "a key's chart"), identifier(key.name, "a key's name"), key_text(value))


def receiver(given: Any) -> str | Key:
    """An instance's id, or its correlation key."""
    return correlation_key(given) if isinstance(given, Key) else instance_key(given)


def names(given: Iterable[str], name: str) -> frozenset[str]:
    """One name may stand for a list of it."""
    return frozenset(identifier(each, f"each of {name}") for each in ([given] if isinstance(given, str) else given))


def whole(value: Any, name: str, least: int = 1) -> int:
    if type(value) is not int or not least <= value < MAX_NUMBER:
        raise DataError(f"{name} must be a whole number from {least}, not {value!r:.60}")
    return value


def page_bounds(after: Any, limit: Any) -> tuple[str, int]:
    """For what is listed by a key. The empty text comes before every key."""
    return "" if after is None else identifier(after, "after"), whole(limit, "limit")


class Filters(TypedDict, total=False):
    """The filters of `Engine.list`, as the calls that act on many instances take them."""

    chart: str | Machine | None
    state: str | None
    status: Status | None
    older_than: Duration | None
    incident: bool
    paused: bool
    parent: str | None
    version: str | None
    id_prefix: str | None
    search: str | None
    where: Mapping[str, Any] | None


class SendOptions(TypedDict, total=False):
    """The keyword options of `Engine.send`, as `enqueue` and `AsyncEngine` take them."""

    source: str | None
    timestamp: float | str | datetime | None
    expected_version: int | None
    start: str | Machine | None
    input: Any
    traceparent: str | None
    hold: Duration | None
    by: str | None
    reason: str | None


class Attribution(TypedDict, total=False):
    """The keyword options of an operator's calls. With any of them, the call leaves an entry in `Engine.audit`.

    Attributes:
        by: Who acts, in up to 255 characters.
        reason: Why, in up to 2,000 characters.
        action_id: A name for this action. A second one with the same name changes nothing, so repeating the call is
            safe.
    """

    by: str | None
    reason: str | None
    action_id: str | None


class BulkOptions(Filters, Attribution, total=False):
    """The keyword options of the calls that act on many instances."""
