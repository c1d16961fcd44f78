"""Values as texts that sort as the values do, so that one index serves them all, alike on every database.

A text's first character is its class. Times are numbers, of milliseconds since the epoch.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from perdure.chart.data import dumps
from perdure.chart.durations import EPOCH
from perdure.chart.model import FieldType
from perdure.chart.rank import key_text
from perdure.durable.ids import digest

# The classes, in their order. A `MOMENT` is when a state was entered, and no field's value.
MOMENT, NULL, BOOLEAN, NEGATIVE, ZERO, POSITIVE, TEXT, OTHER, END = "012345678"
# No text has a NUL, so nothing sorts between a text and itself with this added.
NEXT = "\x01"

_MAX_LENGTH = 256
_EXPONENTS = 500_000
_MOMENTS = 1 << 62
_COMPLEMENTS = str.maketrans("0123456789", "9876543210")
_ESCAPES = str.maketrans({"\0": "\x01\x01", "\x01": "\x01\x02"})
# These are the forms in which a `Decimal`, a `date` and a `datetime` are stored.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,1999})(\.[0-9]{1,2000})?(E[+-][0-9]{1,5})?")
_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ].{5,30})?")


def of_moment(time: int) -> str:
    return f"{MOMENT}{min(max(time, -_MOMENTS), _MOMENTS) + _MOMENTS:019d}"


def moment_of(text: str) -> int:
    """The least moment whose text is not before this one."""
    if len(text) < len(of_moment(0)) or text[0] != MOMENT:
        return _MOMENTS if text > MOMENT else -_MOMENTS
    return int(text[1:].rstrip(NEXT)) - _MOMENTS + text.endswith(NEXT)


def _of_number(number: Decimal) -> str:
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    if not digits:
        return ZERO
    if number > 0:
        return f"{POSITIVE}{_EXPONENTS + number.adjusted():06d}{digits}"
    return f"{NEGATIVE}{_EXPONENTS - number.adjusted():06d}{digits.translate(_COMPLEMENTS)}~"


def _number_in(text: str, type: FieldType | None) -> Decimal | None:
    if _DECIMAL.fullmatch(text):
        return Decimal(text)
    if type != "number" and _TIME.fullmatch(text):
        with suppress(ValueError):
            time = datetime.fromisoformat(text)
            return Decimal(f"{(time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)}E-3")
    return None


def of_value(value: Any, type: FieldType | None) -> str:
    """The text of JSON data. A long one is cut, and then ends in a digest, so that equality stays exact."""
    if value is None:
        return NULL
    if isinstance(value, dict | list):
        text = OTHER + dumps(value)
    elif type == "text":
        text = TEXT + key_text(value).translate(_ESCAPES)
    elif isinstance(value, bool):
        text = f"{BOOLEAN}{value:d}"
    elif (number := _number_in(value, type) if isinstance(value, str) else Decimal(repr(value))) is not None:
        text = _of_number(number)
    else:
        text = TEXT + value.translate(_ESCAPES)
    return text if len(text) <= _MAX_LENGTH else text[:_MAX_LENGTH] + digest(text)


def is_sortable(text: str) -> bool:
    """Whether a text from outside could be one of these."""
    is_moment = re.fullmatch(f"{MOMENT}[0-9]{{19}}", text) is not None
    return is_moment or (NULL <= text < END and "\0" not in text and len(text) <= 2 * _MAX_LENGTH)


def is_number(text: str) -> bool:
    return NEGATIVE <= text < TEXT


def bounds_of_class(text: str) -> tuple[str, str]:
    """The values that this one can be compared with, from the first text up to the second."""
    return (NEGATIVE, TEXT) if is_number(text) else (text[0], chr(ord(text[0]) + 1))
