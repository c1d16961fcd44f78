"""Durations and instants, both in milliseconds."""

import math
import re
from datetime import UTC, date, datetime, timedelta
from typing import Any

from perdure.chart.data import brief
from perdure.errors import DataError

Duration = int | float | str | timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
_DAY = 86_400_000
MAX_DURATION = 1000 * 365 * _DAY
MIN_INSTANT = -62_135_596_800_000
MAX_INSTANT = 253_402_300_799_999

_UNITS = {
    name: size
    for size, names in {
        1: "ms msec msecs millisecond milliseconds",
        1000: "s sec secs second seconds",
        60_000: "m min mins minute minutes",
        3_600_000: "h hr hrs hour hours",
        _DAY: "d day days",
        7 * _DAY: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_PART = re.compile(rf"{_NUMBER}\s*([a-z]+)(?:[\s,]+(?:and\s+)?)?")
_ISO = re.compile(rf"p(?=.)(?:{_NUMBER}w)?(?:{_NUMBER}d)?(?:t(?=.)(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?")
_CALENDAR = re.compile(r"^p[^t]*[ym]|month|year|\d\s*(mo|y|yr)s?\b")


def milliseconds(duration: Any) -> int:
    """Read milliseconds, a `timedelta`, text such as `"1s"` or `"30 days"`, or ISO 8601."""
    if isinstance(duration, timedelta):
        amount: float = duration / MILLISECOND
    elif isinstance(duration, str):
        amount = _parse(duration)
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        amount = duration
    else:
        raise DataError(f"{brief(duration)} is not a duration; write milliseconds, '1s', '30 days' or 'PT1H'")
    if not 0 <= amount <= MAX_DURATION:
        raise DataError(f"{brief(duration)} is not a duration between 0 and 1,000 years")
    return math.ceil(round(amount, 3))


def in_units(length: int) -> dict[str, int]:
    """Milliseconds as a count for each of `d`, `h`, `m`, `s` and `ms`, in that order."""
    counts = {}
    for unit in ("d", "h", "m", "s", "ms"):
        counts[unit], length = divmod(length, _UNITS[unit])
    return counts


def patience(timeout: Duration | None) -> float:
    """The seconds that a caller will wait. Here a number is seconds already, as in Python's own `timeout`s."""
    if timeout is None:
        return math.inf
    return timeout if isinstance(timeout, int | float) else milliseconds(timeout) / 1000


def _parse(written: str) -> float:
    text = written.strip().lower() if len(written) <= 100 else ""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if iso := _ISO.fullmatch(text):
        return sum(float(amount or 0) * _UNITS[unit] for amount, unit in zip(iso.groups(), "wdhms", strict=True))
    parts = _PART.findall(text)
    if parts and not _PART.sub("", text) and all(unit in _UNITS for _, unit in parts):
        return sum(float(amount) * _UNITS[unit] for amount, unit in parts)
    if _CALENDAR.search(text):
        raise DataError(f"{written!r} has no fixed length; write days, or a deadline with add_months()")
    raise DataError(f"{written!r:.60} is not a duration; write milliseconds, '1s', '30 days' or 'PT1H'")


def instant(moment: Any) -> int:
    """Read epoch milliseconds, or a `datetime` or ISO 8601 text with a time zone. A date alone is midnight UTC."""
    precise = precise_instant(moment)
    return int(precise) if isinstance(moment, float) else math.floor(precise)


def precise_instant(moment: Any) -> float:
    """As `instant`, with any fraction of a millisecond. Without one it is an `int`."""
    if isinstance(moment, str):
        try:
            parsed = datetime.fromisoformat(moment.strip())
        except ValueError:
            raise DataError(f"{brief(moment)} is not a time; write it as '2030-01-31T09:00:00Z'") from None
        moment = parsed.replace(tzinfo=UTC) if len(moment.strip()) <= len("2030-01-31") else parsed
    if isinstance(moment, datetime):
        if moment.tzinfo is None:
            raise DataError(f"{moment.isoformat()!r} has no time zone; add one, such as 'Z'")
        whole, rest = divmod(moment - EPOCH, MILLISECOND)
        moment = whole + rest / MILLISECOND if rest else whole
    elif isinstance(moment, date):
        moment = (moment - EPOCH.date()) // MILLISECOND
    if not isinstance(moment, int | float) or isinstance(moment, bool):
        raise DataError(f"{brief(moment)} is not a time; write epoch milliseconds or ISO 8601")
    if not MIN_INSTANT <= moment < MAX_INSTANT + 1:
        raise DataError(f"{brief(moment)} is not a time in the years 1 to 9999")
    return moment if moment % 1 else int(moment)


def is_written_time(text: str) -> bool:
    """Tell the text of a time from that of an expression."""
    return re.match(r"\s*\d{4}-\d\d-\d\d", text) is not None


def to_datetime(moment: Any) -> datetime:
    return EPOCH + instant(moment) * MILLISECOND


def iso(moment: Any) -> str:
    return to_datetime(moment).isoformat(timespec="milliseconds").replace("+00:00", "Z")
