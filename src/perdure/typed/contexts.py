"""A typed chart's context: read as its model for each function, and written back after an update."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from perdure.chart.data import is_same
from perdure.chart.exactness import exact_writer
from perdure.chart.records import allows_extra, misfit, reader
from perdure.chart.writing import to_data
from perdure.core.calling import ContextError
from perdure.errors import DataError


class ContextModel:
    """Its converters are made when they are first needed, since the model may name a class that is defined later."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @cached_property
    def _read(self) -> Callable[[Any], Any]:
        return reader(self.model)

    @cached_property
    def _write(self) -> Callable[[Any], Any]:
        return exact_writer(self.model)

    def of(self, scope: Any) -> Any:
        """A scope's context as a new instance, which a function may change or keep."""
        try:
            return self._read(scope.context)
        except Exception as error:
            fault = misfit(self.model, scope.context, "context", error)
            raise ContextError(str(fault), fault.fields) from None

    def changes(self, draft: Any, stored: dict[str, Any]) -> dict[str, Any]:
        """The JSON data of the fields in which an update's result differs from what is stored."""
        changes = {}
        for key, value in (self._write(draft) or self._written(draft, stored)).items():
            if key not in stored or not is_same(stored[key], value):
                changes[key] = value
        return changes

    def _written(self, draft: Any, stored: dict[str, Any]) -> Any:
        model = self.model
        if not isinstance(draft, model):
            raise DataError(f"an update changes the context or returns a new {model.__name__}, not {draft!r:.60}")
        data = to_data(draft, model, "context", stored)
        if allows_extra(model) and (removed := stored.keys() - data.keys()):
            raise DataError(f"an update cannot remove the field {min(removed)!r}; set it to None")
        return data
