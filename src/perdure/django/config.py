"""The setting `PERDURE`, checked."""

import inspect
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from django.conf import settings

from perdure.chart.problems import choices
from perdure.core.machine import Machine
from perdure.engine.engine import Engine
from perdure.errors import UsageError

_OPTIONS = inspect.signature(Engine).parameters.keys() - {"url", "machines", "migrate"}
# Settings are read before the apps can be imported, so these may be given by their dotted paths.
_IMPORTED_OPTIONS = {"adapters", "around_attempt", "clock", "deps", "limits", "on_emit", "redact", "retry"}


@dataclass(frozen=True, slots=True)
class Config:
    """Each field is a key of the setting, in capitals."""

    charts: Sequence[str | Machine] = ()
    database: str = "default"
    max_connections: int = 20
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.charts, list | tuple):
            raise UsageError("PERDURE['CHARTS'] must be a list of dotted paths, such as ['shop.flows.order']")
        _check_keys(self.options, _OPTIONS, "PERDURE['OPTIONS']")
        if not isinstance(self.database, str) or self.database not in settings.DATABASES:
            fix = choices(str(self.database), settings.DATABASES)
            raise UsageError(f"PERDURE['DATABASE'] is {self.database!r}, which DATABASES does not have; {fix}")
        if type(self.max_connections) is not int or self.max_connections < 1:
            raise UsageError(f"PERDURE['MAX_CONNECTIONS'] is {self.max_connections!r}, but must be a number from 1")

    def machines(self) -> list[Machine]:
        machines: list[Machine] = []
        for each in self.charts:
            if not isinstance(machine := _imported(each, "CHARTS"), Machine):
                raise UsageError(f"PERDURE['CHARTS'] has {each!r:.80}, which is no chart, but {type(machine).__name__}")
            machines.append(machine)
        return machines

    def engine_options(self) -> dict[str, Any]:
        given = self.options.items()
        return {name: _imported(it, "OPTIONS") if name in _IMPORTED_OPTIONS else it for name, it in given}


def read_config() -> Config:
    given = getattr(settings, "PERDURE", {})
    _check_keys(given, [each.name.upper() for each in fields(Config)], "PERDURE")
    return Config(**{key.lower(): value for key, value in given.items()})


def _check_keys(given: Any, known: Collection[str], name: str) -> None:
    if not isinstance(given, Mapping):
        raise UsageError(f"{name} must be a dict")
    for key in given.keys() - known:
        raise UsageError(f"{name} has the unknown key {key!r}; {choices(str(key), sorted(known))}")


def _imported(value: Any, key: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"PERDURE[{key!r}] names {value!r}, which cannot be imported: {error}") from error
