"""The operators and pure functions of expressions. Each one bounds its own time and memory."""

import calendar
import math
from collections.abc import Callable
from typing import Any

from perdure.chart import durations
from perdure.chart.data import MAX_INTEGER_BITS, kind_name
from perdure.errors import DataError

MAX_LENGTH = 1 << 20
MAX_RANGE = 100_000
_NUMBERS = (int, float, bool)


def bounded_number(result: Any) -> Any:
    if result.__class__ is int:
        if result.bit_length() > MAX_INTEGER_BITS:
            raise DataError(f"the result has more than {MAX_INTEGER_BITS} bits")
    elif result.__class__ is not float or not math.isfinite(result):
        raise DataError("the result is not a finite number")
    return result


def _allow_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise DataError(f"the result would be longer than {MAX_LENGTH:,}")


def _expect(value: Any, *kinds: type) -> Any:
    if value.__class__ not in kinds:
        raise DataError(f"expected {kind_name(kinds[0]())}, not {kind_name(value)}")
    return value


def add(left: Any, right: Any) -> Any:
    if left.__class__ in (str, list):
        _allow_length(len(left) + len(_expect(right, left.__class__)))
        return left + right
    return bounded_number(_expect(left, *_NUMBERS) + _expect(right, *_NUMBERS))


def numeric(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Restrict an operator to numbers, since `"x" * n` and `"%9999999s" % x` could take any amount of memory."""
    return lambda left, right: bounded_number(operation(_expect(left, *_NUMBERS), _expect(right, *_NUMBERS)))


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and (base.bit_length() - 1) * exponent > MAX_INTEGER_BITS:
        raise DataError(f"the result has more than {MAX_INTEGER_BITS} bits")
    return base**exponent


def merge(*mappings: Any) -> dict[str, Any]:
    _allow_length(sum(len(_expect(mapping, dict)) for mapping in mappings))
    return {key: value for mapping in mappings for key, value in mapping.items()}


def text(value: Any) -> str:
    return str(_expect(value, str, int, float, bool, type(None)))


def join(items: Any, separator: Any = "") -> str:
    length = 0
    for item in _expect(items, list):
        length += len(text(item)) + len(_expect(separator, str))
        _allow_length(length)
    return str(separator).join(map(text, items))


def _get(container: Any, key: Any, default: Any = None) -> Any:
    try:
        return default if container is None else _expect(container, dict, list)[key]
    except LookupError:
        return default


def _without(container: Any, unwanted: Any) -> Any:
    if container.__class__ is dict:
        return {key: value for key, value in container.items() if key != unwanted}
    return [item for item in _expect(container, list) if item != unwanted]


def _replace(whole: Any, old: Any, new: Any) -> Any:
    _allow_length(len(_expect(whole, str)) + whole.count(old) * (len(new) - len(old)))
    return whole.replace(old, new)


def _range(first: Any, stop: Any = None, step: Any = 1) -> list[int]:
    numbers = range(first) if stop is None else range(first, stop, step)
    if numbers[MAX_RANGE:] or max(abs(numbers.start), abs(numbers.stop)) > 1 << 63:
        raise DataError(f"range() gives at most {MAX_RANGE:,} numbers, of at most 64 bits")
    return list(numbers)


def _round(number: Any, digits: Any = None) -> Any:
    if digits is not None and abs(digits) > 300:
        raise DataError("round() takes at most 300 digits")
    return bounded_number(round(_expect(number, *_NUMBERS), digits))


def _add_months(moment: Any, months: Any) -> int:
    """The same UTC time of day, on the same day of the month or the last day of a shorter one."""
    start = durations.to_datetime(moment)
    year, month = divmod(start.year * 12 + start.month - 1 + _expect(months, int), 12)
    day = min(start.day, calendar.monthrange(year, month + 1)[1])
    return durations.instant(start.replace(year=year, month=month + 1, day=day))


def _scalars(items: Any) -> list[Any]:
    return [_expect(item, int, float, bool, str) for item in _expect(items, list)]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda number: abs(_expect(number, *_NUMBERS)),
    "add_months": _add_months,
    "all": lambda items: all(_expect(items, list)),
    "any": lambda items: any(_expect(items, list)),
    "bool": lambda value: bool(value),
    "ceil": lambda number: math.ceil(number),
    "duration": durations.milliseconds,
    "endswith": lambda whole, end: _expect(whole, str).endswith(end),
    "float": lambda value: bounded_number(float(value)),
    "floor": lambda number: math.floor(number),
    "get": _get,
    "int": lambda value: bounded_number(int(value)),
    "iso": durations.iso,
    "join": join,
    "keys": lambda mapping: list(_expect(mapping, dict)),
    "len": lambda value: len(_expect(value, list, dict, str)),
    "lower": lambda value: _expect(value, str).lower(),
    "max": lambda first, *rest: max(_scalars([first, *rest] if rest else first)),
    "merge": merge,
    "min": lambda first, *rest: min(_scalars([first, *rest] if rest else first)),
    "pluck": lambda items, key: [_get(item, key) for item in _expect(items, list)],
    "range": _range,
    "replace": _replace,
    "round": _round,
    "sorted": lambda items: sorted(_scalars(items)),
    "split": lambda whole, separator=None: _expect(whole, str).split(separator),
    "startswith": lambda whole, start: _expect(whole, str).startswith(start),
    "str": text,
    "strip": lambda value: _expect(value, str).strip(),
    "sum": lambda items: bounded_number(sum(_expect(items, list))),
    "timestamp": durations.instant,
    "upper": lambda value: _expect(value, str).upper(),
    "values": lambda mapping: list(_expect(mapping, dict).values()),
    "without": _without,
}
