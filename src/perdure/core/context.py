"""Validating a context against the model that `schemas.context` names.

In a transition the model only judges. It converts nothing and fills nothing in, so a replay and a process without it
agree with the first run. And it judges only what a change does, so that older data does not hold an instance up.
"""

from collections.abc import Collection
from typing import Any

from perdure.chart.data import is_same
from perdure.chart.problems import choices, is_within
from perdure.chart.records import computed_keys, field_keys, from_data
from perdure.core.models import normalised, refuse_unread
from perdure.errors import DataError, path_text

Context = dict[str, Any]


def validate_context(model: Any, new: Context, old: Context | None, must_be_complete: bool = False) -> None:
    """Raise `DataError` for the faults of `new`, except those that `old` had too in a field that has not changed.

    With `must_be_complete`, a required field that both lack is a fault as well. With no `model` nothing is one.
    """
    faults = _faults(model, new) if model else None
    if faults and old is not None:
        judged = [
            key for key in new.keys() | old.keys() if not (key in new and key in old and is_same(new[key], old[key]))
        ]
        judged += [key for key in field_keys(model).values() if must_be_complete and key not in new]
        earlier = _faults(model, old)
        faults = {
            path: reason
            for path, reason in faults.items()
            if path not in earlier or any(is_within(path, path_text([key])) for key in judged)
        }
    if faults:
        reasons = "; ".join(f"{path}: {reason}" if path else reason for path, reason in faults.items())
        raise DataError(f"the context does not fit {model.__name__}: {reasons}", faults)


def _faults(model: Any, context: Context) -> dict[str, str]:
    """The reasons by path. A fault of the whole model has the empty path."""
    try:
        from_data(model, context, "context")
    except DataError as error:
        return error.fields or {"": str(error).partition(": ")[2].removeprefix("context: ")}
    return {}


def _by_stored_keys(model: Any, new: Context, old: Context, drop: Collection[str]) -> Context:
    """A field that has an alias is stored under that, and may be set or dropped by its name."""
    keys, context = field_keys(model), dict(new)
    for name, key in ((name, key) for name, key in keys.items() if name not in keys.values()):
        if name in drop and name not in old:
            context.pop(key, None)
        if name in context:
            value = context.pop(name)
            if key not in context or not (name in old and is_same(old[name], value)):
                context[key] = value
    return context


def typed_edit(model: Any, new: Context, old: Context, edited: Collection[str], drop: Collection[str]) -> Context:
    """The context of a typed chart after an operator's edit, each of whose fields its functions have to see."""
    context, keys = _by_stored_keys(model, new, old, drop), field_keys(model)
    among = context.keys() & {key for name in edited for key in (name, keys.get(name))}
    validate_context(model, context, old)
    if not _faults(model, context):
        unknown = sorted(among - {*keys.values()})
        fix = (unknown and choices(unknown[0], keys.values())) or "write a nested field as its alias"
        refuse_unread(model, context, "context", fix, among)
        computed = context.keys() & computed_keys(model)
        context |= {key: value for key, value in normalised(model, context, "context").items() if key in computed}
    return context


def typed_context(model: Any, new: Context, old: Context, drop: Collection[str], defaults: Context) -> Context:
    """A context as it enters a typed chart by a migration. All of it has to be read, and its defaults are stored."""
    given = _by_stored_keys(model, new, old, drop)
    given |= {key: value for key, value in defaults.items() if key not in given}
    refuse_unread(model, given, "context", "move its value with the migration's context, or drop it")
    stored: Context = normalised(model, given, "context")
    return stored
