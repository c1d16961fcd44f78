"""The form in which input and events are stored, once they have been fitted to their models."""

from typing import Any

from perdure.chart.data import check
from perdure.chart.records import contents, dump, from_data
from perdure.errors import DataError


def normalised(model: Any, value: Any, name: str) -> Any:
    """The model's JSON, as far as that reads back the same. Functions read the stored form with the model again."""
    parsed = from_data(model, value, name)
    wanted, written = contents(parsed), check(dump(parsed, model, name), name)

    def misread(form: Any) -> set[str]:
        try:
            found = contents(from_data(model, form, name))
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
