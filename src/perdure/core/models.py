"""Reading data with a user's pydantic models, and the form in which such data is stored."""

from functools import cache
from typing import Any, get_args

from perdure.chart.data import check, dumps
from perdure.errors import DataError

# The field that says which detached sub-machine an event came from.
SENDER = "xstate.sender"


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and hasattr(annotation, "model_validate")


def models_in(annotation: Any) -> list[Any]:
    return [annotation] if is_model(annotation) else [m for part in get_args(annotation) for m in models_in(part)]


@cache
def _adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter  # slow to import, and loaded already by whoever has a model

    return TypeAdapter(annotation, config={"arbitrary_types_allowed": True})


def validate(annotation: Any, value: Any, name: str) -> Any:
    """`annotation` is a model, or a type made with models, such as `Order | None` or `list[Order]`."""
    models = models_in(annotation)
    if name == "event" and isinstance(value, dict):
        ours = (SENDER,) if any("type" in model.model_fields for model in models) else (SENDER, "type")
        value = {key: member for key, member in value.items() if key not in ours}
    try:
        # The value is validated as JSON, since a strict model would refuse a date given as Python text.
        read = annotation.model_validate_json if is_model(annotation) else _adapter(annotation).validate_json
        return read(dumps(value))
    except Exception as error:  # pydantic passes on whatever a validator raises
        faults: list[Any] = getattr(error, "errors", list)()
        reasons = "; ".join(f"{'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}" for fault in faults)
        wanted = " or ".join(model.__name__ for model in models)
        raise DataError(f"{name} does not fit {wanted}: {reasons or repr(error)}") from None


def _contents(value: Any) -> Any:
    """A model's fields, for comparison. A dump would leave some out, and `==` also compares private attributes."""
    if is_model(type(value)) or isinstance(value, dict):
        return {key: _contents(member) for key, member in (value.items() if isinstance(value, dict) else value)}
    return [_contents(member) for member in value] if isinstance(value, list | tuple) else value


def normalised(model: Any, value: Any, name: str) -> Any:
    """The model's JSON, as far as that reads back the same. Functions read the stored form with the model again."""
    parsed = validate(model, value, name)
    try:
        dump = parsed.model_dump(mode="json", by_alias=True)
    except ValueError as error:
        raise DataError(f"{name} fits {model.__name__}, which cannot be written as JSON: {error}") from None
    wanted, dump = _contents(parsed), check(dump, name)

    def misread(form: Any) -> set[str]:
        try:
            found = _contents(validate(model, form, name))
        except DataError:
            return {name, *wanted}
        return {key for key in wanted.keys() | found.keys() if wanted.get(key) != found.get(key)}

    if not misread(dump):
        return dump
    if not (isinstance(value, dict) and isinstance(dump, dict)):
        return value
    # Defaults are filled in first, since a default factory gives another value each time until one is stored.
    wrong = misread(value)
    for key in sorted((key for key in dump if (key, dump[key]) not in value.items()), key=value.__contains__):
        form = {**value, key: dump[key]}
        left = misread(form)
        if not left or left < wrong or (left == wrong and key not in value):
            value, wrong = form, left
    return value
