"""Values as people read them. All of it is plain text, which the templates escape."""

import json
import re
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import Any, NamedTuple

from perdure.analysis.diagram.names import in_words
from perdure.chart import durations
from perdure.chart.data import dumps
from perdure.chart.durations import MAX_INSTANT, in_units, to_datetime
from perdure.core.machine import Machine
from perdure.engine.backend import Tally
from perdure.engine.plain import waiting_in_words
from perdure.errors import path_text

STATUSES = {"active": "Active", "done": "Done", "error": "Failed", "stopped": "Cancelled"}

_MAX_SHOWN = 50_000
_MAX_DIFFERENCES = 200
_TITLES = {
    "xstate.init": "Started",
    "xstate.stop": "Cancelled",
    "xstate.release": "Deferred event released",
    "xstate.done.actor.": "{} finished",
    "xstate.error.actor.": "{} failed",
    "xstate.done.state.": "{} completed",
    "xstate.snapshot.": "{} changed",
    "xstate.watch": "Watched by its parent",
    "xstate.route": "Event passed on",
    "perdure.retry": "Retried",
    "perdure.skip": "Skipped",
    "perdure.cancel": "Held effects discarded",
    "perdure.pause": "Paused",
    "perdure.resume": "Resumed",
    "perdure.edit": "Context edited",
    "perdure.rollback": "Rolled back",
    "perdure.fork": "Forked",
    "perdure.migrate": "Migrated",
}
_ABSENT = object()


def span(milliseconds: int, units: int = 2) -> str:
    """Such as `2h 5m`. The script has the same rule, to keep it counting."""
    parts = [f"{count}{unit}" for unit, count in in_units(max(milliseconds, 0)).items() if unit != "ms"]
    return " ".join(list(dropwhile(lambda part: part.startswith("0"), parts))[:units]) or "0s"


def iso(at: int) -> str:
    """A delay may end after the last time that has a date."""
    return durations.iso(min(at, MAX_INSTANT))


def date(at: int) -> str:
    moment = to_datetime(min(at, MAX_INSTANT))
    return f"{moment.day} {moment:%b %Y, %H:%M:%S} UTC"


def duration(milliseconds: int) -> str:
    """As `span`, but finer for what is short."""
    if milliseconds < 1000:
        return f"{max(milliseconds, 0)} ms"
    return f"{milliseconds / 1000:.1f} s" if milliseconds < 60_000 else span(milliseconds)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def amount(tally: Tally) -> str:
    return f"{tally.count:,}{'+' if tally.is_capped else ''}"


def clipped(text: str, limit: int = _MAX_SHOWN) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)"


def in_full(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def pretty(value: Any) -> str:
    return clipped(in_full(value))


def compact(value: Any) -> str:
    return clipped(json.dumps(value, ensure_ascii=False), 500)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def timer_name(id: str) -> str:
    """The id of a state's timer has its delay, which is a name or a duration, and then the state's id."""
    if placed := re.fullmatch(r"xstate\.after\.(deadline|delay):([^:]*):.*", id):
        return f"{placed[1]} ({placed[2] or 'the chart'})"
    parts = re.fullmatch(r"xstate\.after\.((?:[0-9]+\.(?=[0-9]))?[^.]+)\.(.+)", id)
    if parts is None:
        return id
    is_seconds = re.fullmatch(r"[0-9]{1,15}000", parts[1])
    delay = re.sub(r" 0\w", "", span(int(parts[1]), units=4)) if is_seconds else parts[1]
    return f"{delay} ({parts[2]})"


def function_name(name: str) -> str:
    """A typed chart's function that is named by its place says where it is used."""
    words = in_words(name)
    return name if words == name else f"{words} of {name.split(':')[1] or 'the chart'}"


def title_of(event_type: str) -> str:
    """An internal event in words, and any other as it is."""
    if event_type.startswith("xstate.after."):
        return f"Timer: {timer_name(event_type)}"
    for start, title in _TITLES.items():
        if event_type.startswith(start):
            return title.format(event_type.removeprefix(start))
    return event_type


def minute(at: int) -> str:
    return f"{iso(at)[:16].replace('T', ' ')} UTC"


def version_of(machine: Machine) -> str:
    return machine.version or machine.hash[:8]


# What the templates may apply to a value.
FILTERS = (
    amount,
    clipped,
    compact,
    counted,
    date,
    duration,
    function_name,
    iso,
    minute,
    pretty,
    sentence,
    span,
    timer_name,
    title_of,
    version_of,
    waiting_in_words,
)


class Difference(NamedTuple):
    """A side on which the field is missing is None."""

    path: str
    before: str | None
    after: str | None


class Changes(NamedTuple):
    differences: list[Difference]
    has_more: bool


def changes(before: Any, after: Any) -> Changes:
    found = differences(before, after)
    return Changes(list(islice(found, _MAX_DIFFERENCES)), next(found, None) is not None)


def differences(before: Any, after: Any, path: tuple[str, ...] = ()) -> Iterator[Difference]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from differences(before.get(key, _ABSENT), after.get(key, _ABSENT), (*path, key))
    # The values are compared as JSON text, since Python takes 1, 1.0 and true for equal.
    elif before is _ABSENT or after is _ABSENT or dumps(before) != dumps(after):
        old, new = (None if each is _ABSENT else compact(each) for each in (before, after))
        yield Difference(path_text(path), old, new)
