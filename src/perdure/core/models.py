"""The form in which input and events are stored, once they have been fitted to their models."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any

from perdure.chart.data import check, copy
from perdure.chart.records import from_data
from perdure.chart.writing import dump, members_of
from perdure.errors import DataError, path_text

_MAX_SUSPECTS = 50


def _contents(value: Any) -> Any:
    """For comparing two readings by one model. Types do not count, since a default need not have its field's type."""
    members = members_of(value)
    return value if members is None else {key: _contents(member) for key, member in members.items()}


def normalised(model: Any, value: Any, name: str) -> Any:
    """The model's JSON, as far as that reads back the same. Functions read the stored form with the model again."""
    parsed = from_data(model, value, name)
    wanted, written = _contents(parsed), check(dump(parsed, model, name, round_trip=False), name)

    def misread(form: Any) -> set[str]:
        try:
            found = _contents(from_data(model, form, name))
        except DataError:
            return {name, *wanted}
        return {key for key in wanted.keys() | found.keys() if wanted.get(key) != found.get(key)}

    if not misread(written):
        return written
    if not (isinstance(value, dict) and isinstance(written, dict)):
        return value
    # Defaults are filled in first, since a default factory gives another value each time until one is stored.
    wrong = misread(value)
    for key in sorted((key for key in written if (key, written[key]) not in value.items()), key=value.__contains__):
        form = {**value, key: written[key]}
        left = misread(form)
        if not left or left < wrong or (left == wrong and key not in value):
            value, wrong = form, left
    return value


def refuse_unread(model: Any, given: Any, name: str, fix: str, among: Collection[str] | None = None) -> None:
    """A model passes over a field that it does not know, which would lose that data without a word.

    A key that the model does not write is suspect, and it is unread if another value for it makes no difference.
    `among` has the only fields to look at.
    """
    parsed = from_data(model, given, name)
    suspects = chain(
        ((key,) for key in among or ()), _unwritten(given, dump(parsed, model, name, round_trip=False), ())
    )
    paths = list(islice((keys for keys in suspects if among is None or keys[0] in among), _MAX_SUSPECTS))
    if paths and _contents(parsed) != _contents(from_data(model, given, name)):
        given = normalised(model, given, name) | given  # A default that varies would always make a difference.
    if unread := [path_text(keys) for keys in paths if not _is_read(model, given, keys, name)]:
        reason = f"{model.__name__} reads no such field"
        raise DataError(f"{name}.{unread[0]}: {reason}; {fix}", dict.fromkeys(unread, reason))


def _unwritten(given: Any, written: Any, keys: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(given, dict) and isinstance(written, dict):
        # The outer keys come first, since only so many are tried.
        yield from ((*keys, key) for key in given if key not in written)
        for key in (each for each in given if each in written):
            yield from _unwritten(given[key], written[key], (*keys, key))
    elif isinstance(given, list) and isinstance(written, list):
        for index, (member, other) in enumerate(zip(given, written, strict=False)):
            yield from _unwritten(member, other, (*keys, index))


def _is_read(model: Any, given: Any, keys: tuple[Any, ...], name: str) -> bool:
    holder = changed = copy(given)
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = f"not {holder[keys[-1]]!r:.20}"
    try:
        return bool(_contents(from_data(model, changed, name)) != _contents(from_data(model, given, name)))
    except DataError:
        return True
