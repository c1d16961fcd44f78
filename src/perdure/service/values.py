"""Readers of settings. Each takes JSON data, or the text of a variable or flag, and raises `DataError`."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any

from perdure.chart.data import brief, kind_name
from perdure.chart.durations import milliseconds
from perdure.chart.problems import choices
from perdure.chart.retry import Retry
from perdure.engine.backend import checked_keys
from perdure.engine.limits import Limit, Limits
from perdure.errors import DataError, UsageError

Reader = Callable[[Any], Any]

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def text(value: Any) -> str:
    """It may be a secret, so no message repeats it."""
    if not isinstance(value, str):
        raise DataError(f"expected text, not {kind_name(value)}")
    if not value.strip():
        raise DataError("it is empty")
    return value.strip()


def token(value: Any) -> str:
    found = text(value)
    if not all("!" <= each <= "~" for each in found):
        raise DataError("a token goes in a header, so it must be ASCII with no spaces")
    return found


def encryption_keys(value: Any) -> tuple[bytes | None, ...]:
    try:
        return checked_keys(several(text, ",")(value))
    except UsageError as error:
        raise DataError(str(error)) from None


def truth(value: Any) -> bool:
    if (found := _TRUTHS.get(str(value).strip().lower())) is None:
        raise DataError(f"{brief(value)} is neither true nor false")
    return found


def _decoded(value: Any) -> Any:
    """What text stands for, if it is JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def whole(least: int, most: int = 1 << 62) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        number = _decoded(value)
        if type(number) not in (int, float) or not least <= number <= most or number % 1:
            bound = f" to {most}" if most < 1 << 62 else ""
            raise DataError(f"{brief(value)} is not a whole number from {least}{bound}")
        return int(number)

    return read


def duration(value: Any) -> int:
    # A chart's bare number is milliseconds, but from an operator it is as likely to mean seconds.
    length, written = milliseconds(value), str(value).strip()
    if length and written.replace(".", "").isdecimal():
        raise DataError(f"{written!r} needs a unit, such as '{written}s'")
    return length


def period(value: Any) -> int:
    if not (length := duration(value)):
        raise DataError("it must be longer than 0")
    return length


def offsets(value: Any) -> str:
    """An offset, or `partition:offset` pairs, as the consumer reads them."""
    if isinstance(value, dict):
        return ",".join(f"{partition}:{offset}" for partition, offset in value.items())
    return value if isinstance(value, str) else str(whole(0)(value))


def one_of(*words: str) -> Reader:
    def read(value: Any) -> str:
        if (word := text(value).lower()) not in words:
            raise DataError(f"unknown value {brief(value)}; {choices(word, words)}")
        return word

    return read


def several(member: Reader, separator: str | None) -> Reader:
    """A list, or text with `separator` between its members."""

    def read(value: Any) -> tuple[Any, ...]:
        members = value if isinstance(value, list | tuple) else text(value).split(separator)
        return tuple(dict.fromkeys(map(member, members)))

    return read


def mapping(member: Callable[[str], Reader], keys: Collection[str] | None = None) -> Reader:
    def read(value: Any) -> dict[str, Any]:
        given, found = _decoded(value), {}
        if not isinstance(given, dict):
            raise DataError(f"expected a JSON object, not {kind_name(given)}")
        for key, each in given.items():
            if keys is not None and key not in keys:
                raise DataError(f"unknown key {brief(key)}; {choices(key, keys)}")
            try:
                found[key] = None if each is None else member(key)(each)
            except DataError as error:
                raise DataError(f"{brief(key)}: {error}") from None
        return {key: each for key, each in found.items() if each is not None}

    return read


def retry_policy(value: Any) -> dict[str, Any]:
    """Only the fields that are given, so that the others stay as the application has them."""
    readers: dict[str, Reader] = {"max_retries": whole(0), "backoff": lambda it: text(it).lower(), "jitter": _decoded}
    found: dict[str, Any] = mapping(lambda key: readers.get(key, duration), [it.name for it in fields(Retry)])(value)
    Retry(**found)
    return found


def limits(value: Any) -> Limits:
    """A concurrency, an object with the fields of a `Limit`, or a list of those."""
    if isinstance(value, list):
        return list(map(_limit, value))
    return _limit(value)


def _limit(value: Any) -> int | Limit:
    if not isinstance(value, dict):
        return whole(1)(value)
    return Limit(
        **mapping(lambda key: whole(1) if key == "concurrency" else text, [it.name for it in fields(Limit)])(value)
    )


def is_import_name(text: str) -> bool:
    """Whether this is `module:name`, and not the path of a Python file."""
    return bool(re.fullmatch(r"[\w.]+(?<!\.py):[\w.]+", text)) and not text.endswith((".json", ".yaml", ".yml"))
