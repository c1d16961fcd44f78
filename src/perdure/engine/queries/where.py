"""The filter `where`: checking it, and turning it into conditions on the entries of one version of a chart."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from perdure.chart.data import brief, kind_name, output_data
from perdure.chart.model import FieldType, IndexedField
from perdure.chart.problems import choices
from perdure.engine import sortable
from perdure.engine.arguments import identifier
from perdure.engine.instance import entries
from perdure.engine.store.search import Condition
from perdure.errors import DataError, UsageError

MAX_MEMBERS = 10_000
# Epoch milliseconds have this many digits from April 1970 on.
_DIGITS_OF_A_TIME = 11
_OPERATORS = ("gt", "gte", "lt", "lte", "in", "isnull")


class Criterion(NamedTuple):
    """Equality is `in` with one value. The values are JSON data."""

    field: str
    operator: str
    values: list[Any]


def criteria(where: Any) -> list[Criterion]:
    if not isinstance(where, Mapping | None):
        raise UsageError(f"where must be a mapping such as {{'amount__gte': 5}}, not {kind_name(where)}")
    return [_criterion(identifier(key, "a key of where"), value) for key, value in (where or {}).items()]


def _criterion(key: str, given: Any) -> Criterion:
    field, has_operator, operator = key.partition("__")
    if has_operator and operator not in _OPERATORS:
        raise UsageError(f"where has no operator {operator!r}; {choices(operator, _OPERATORS)}")
    members = [given]
    if operator == "in":
        if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
            raise DataError(f"where[{key!r}] must be a list of values, not {kind_name(given)}")
        members = [each for each, _ in zip(given, range(MAX_MEMBERS + 1), strict=False)]
        if len(members) > MAX_MEMBERS:
            raise DataError(f"where[{key!r}] may have at most {MAX_MEMBERS:,} values")
    if any(isinstance(each, list | tuple | set | frozenset) for each in members):
        raise DataError(f"where[{key!r}] must be one value; to allow any of several, write {field + '__in'!r}")
    if any(isinstance(each, timedelta) for each in members):
        raise DataError(f"where[{key!r}] cannot compare durations; index a deadline or a number instead")
    values = output_data(members, f"where[{key!r}]")
    if any(isinstance(each, dict) for each in values):
        raise DataError(f"where[{key!r}] must be text, a number, a time, a boolean or None, not a mapping or a model")
    if operator == "isnull" and not isinstance(given, bool):
        raise DataError(f"where[{key!r}] must be true or false, not {brief(given)}")
    if operator not in ("", "in") and given is None:
        raise DataError(f"where[{key!r}] cannot compare with null; use {field + '__isnull'!r}")
    return Criterion(field, operator or "in", values)


def _text(field: str, value: Any, type: FieldType | None) -> str:
    text = sortable.of_value(value, type)
    if type in ("number", "time") and value is not None and not sortable.is_number(text):
        raise DataError(f"the field {field!r} is a {type}, and {brief(value)} is not")
    if type == "time" and isinstance(value, str) and value.isdecimal() and len(value) < _DIGITS_OF_A_TIME:
        raise DataError(f"{brief(value)} could be a date or epoch milliseconds; write a date as '2030-01-31'")
    return text


def _narrowed(it: Condition, criterion: Criterion, type: FieldType | None) -> Condition:
    field, operator, values = criterion
    if operator == "isnull":
        low, high = sortable.bounds_of_class(sortable.NULL)
        low, high = (low, high) if values[0] else (high, sortable.END)
    elif operator == "in":
        among = frozenset(_text(field, each, type) for each in values)
        return it._replace(among=among if it.among is None else among & it.among)
    else:
        text = _text(field, values[0], type)
        (low, high), edge = sortable.bounds_of_class(text), text + sortable.NEXT * (operator in ("gt", "lte"))
        low, high = (edge, high) if operator in ("gt", "gte") else (low, edge)
    return it._replace(low=max(it.low, low), high=min(it.high, high))


def conditions(wanted: Iterable[Criterion], index: Mapping[str, IndexedField]) -> tuple[Condition, ...] | None:
    """One for each field, or `None` if the index lacks a field. Raises `DataError` for a value of the wrong type."""
    found: dict[str, Condition] = {}
    for each in wanted:
        if each.field not in index:
            return None
        known = found.get(each.field) or Condition(entries.of_field(each.field))
        found[each.field] = _narrowed(known, each, index[each.field].type)
    return tuple(found.values())
