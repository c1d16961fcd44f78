"""Values as text that is safe to put on a terminal."""

import json
import re
from typing import Any

from perdure.chart.data import Event
from perdure.chart.durations import in_units
from perdure.engine.records import Schedule
from perdure.logs import one_line

_PASSWORD = re.compile(
    r'(://[^\s:/"]{0,256}:)[^\s/"]{1,256}(?=@)|([?&][\w.]{0,40}(?:password|secret|token)[\w.]{0,40}=)[^\s&"\']+'
)


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


def safe(text: str) -> str:
    """One line, with control characters spelled out and the passwords in URLs hidden."""
    return one_line(without_passwords(text))


def safe_lines(text: str) -> str:
    return "\n".join(map(safe, text.split("\n")))


def data(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)


def event(value: Event) -> str:
    fields = {key: each for key, each in value.items() if key != "type"}
    return f"{value['type']} {data(fields)}" if fields else str(value["type"])


def schedule_action(schedule: Schedule) -> str:
    if schedule.event is not None:
        return f"send {event(schedule.event)} to {schedule.to}"
    start = f"start {schedule.start}" + ("" if schedule.input is None else f" with {data(schedule.input)}")
    return start + (", unless the last is active" if schedule.overlap == "skip" else "")


def failure(error: dict[str, Any]) -> str:
    return f"{error['type']}: {error['message']}"


def span(milliseconds: int) -> str:
    """A length of time, in its two largest units."""
    counts = in_units(max(milliseconds, 0))
    parts = [f"{count}{unit}" for unit, count in counts.items() if count and unit != "ms"]
    return " ".join(parts[:2]) or f"{counts['ms']}ms"
