"""Validating a context against the model that `schemas.context` names.

The model only judges. It converts nothing and fills nothing in, so a replay and a process without it agree with the
first run. And it judges only what a change does, so that data from before the model does not hold an instance up.
"""

from typing import Any

from perdure.chart.problems import is_within
from perdure.chart.records import field_keys, from_data
from perdure.errors import DataError, path_text

Context = dict[str, Any]


def validate_context(model: Any, new: Context, old: Context | None, must_be_complete: bool = False) -> None:
    """Raise `DataError` for the faults of `new`, except those that `old` had too in a field that has not changed.

    With `must_be_complete`, a required field that both lack is a fault as well. With no `model` nothing is one.
    """
    faults = _faults(model, new) if model else None
    if faults and old is not None:
        judged = [key for key in new.keys() | old.keys() if not _is_unchanged(key, new, old)]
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


def _is_unchanged(key: str, new: Context, old: Context) -> bool:
    """Python takes `1`, `1.0` and `True` for equal, and a model may not."""
    return key in new and key in old and new[key] == old[key] and new[key].__class__ is old[key].__class__
