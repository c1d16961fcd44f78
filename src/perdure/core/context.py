"""Validating a context against the model that `schemas.context` names.

In a transition the model only judges. It converts nothing and fills nothing in, so a replay and a process without it
agree with the first run. And it judges only what a change does, so that older data does not hold an instance up.
"""

from typing import Any

from perdure.chart.data import is_same
from perdure.chart.problems import choices, is_within
from perdure.chart.records import allows_extra, field_keys, from_data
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


def by_stored_keys(model: Any, fields: Context) -> Context:
    """A field that has an alias is stored under that, and may be given by its name."""
    keys = field_keys(model)
    by_name = {keys[name]: value for name, value in fields.items() if name in keys and name not in keys.values()}
    return {key: value for key, value in fields.items() if key not in keys or key in keys.values()} | by_name


def typed_edit(model: Any, fields: Context) -> Context:
    """The fields that an operator sets in a typed chart's context, each of which its functions have to see."""
    fields, known = by_stored_keys(model, fields), field_keys(model).values()
    for key in () if allows_extra(model) else sorted(fields.keys() - known):
        raise DataError(
            f"{model.__name__} has no field {key!r}; {choices(key, known)}", {key: "there is no such field"}
        )
    return fields


def typed_context(model: Any, context: Context) -> Context:
    """A context as it enters a typed chart by a migration. All of it has to be read, and its defaults are stored."""
    given = by_stored_keys(model, context)
    stored: Context = normalised(model, given, "context")
    refuse_unread(model, given, stored, "context", "move its value with the migration's context, or drop it")
    return stored
