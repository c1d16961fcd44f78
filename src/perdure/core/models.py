"""The form in which input and events are stored, once they have been fitted to their models."""

from collections.abc import Iterator
from typing import Any

from perdure.chart.data import check
from perdure.chart.records import dump, from_data, members_of
from perdure.errors import DataError, path_text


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


def refuse_unread(model: Any, given: Any, stored: Any, name: str, fix: str) -> None:
    """A model passes over a field that it does not know, which would lose that data without a word."""
    if paths := [path_text(keys) for keys in _unread(given, stored, ())]:
        reason = f"{model.__name__} has no such field"
        raise DataError(f"{name}.{paths[0]}: {reason}; {fix}", dict.fromkeys(paths, reason))


def _unread(given: Any, stored: Any, keys: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(given, dict) and isinstance(stored, dict):
        for key in given:
            yield from _unread(given[key], stored[key], (*keys, key)) if key in stored else [(*keys, key)]
    elif isinstance(given, list) and isinstance(stored, list):
        for index, pair in enumerate(zip(given, stored, strict=False)):
            yield from _unread(*pair, (*keys, index))
