"""Which function, machine or model stands behind each name in a chart."""

import inspect
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from perdure.chart.code import code_name, is_code
from perdure.core.calling import Callee
from perdure.errors import UsageError

Implementations = Mapping[str, Any] | ModuleType

KINDS = ("actions", "guards", "actors", "delays", "models")


class Absent:
    """Stands for a function that was bound when a definition was stored, so that no built-in takes its place."""


@dataclass(frozen=True)
class Bindings:
    """`inline` holds what a Python dict had in place of names. `shadowed`, if set, has the built-ins to replace."""

    inline: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    shadowed: frozenset[tuple[str, ...]] | None = None

    def extended(self, **given: Implementations | None) -> "Bindings":
        tables = {kind: dict(self.tables.get(kind, {})) for kind in KINDS}
        for kind, implementations in given.items():
            added = _table(kind, implementations)
            table = tables[kind]
            for name in [name for name in table if _snake_case(name) in added and name not in added]:
                del table[name]
            for name, function in added.items():
                old = table.get(name)
                table[name] = old.rebound(function) if isinstance(old, Callee) else function
        return Bindings(self.inline, tables, self.shadowed)

    def find(self, kind: str, name: str) -> Any:
        """A function that stands for an expression has the kind `functions`, and may come from any table."""
        spellings = [name, unicodedata.normalize("NFKC", name), _snake_case(name)]
        if is_code(name):
            spellings += [inner := name[2:-2].strip(), _snake_case(inner)]
        kinds = ("actions", "guards", "delays", "actors") if kind == "functions" else (kind,)
        tables = [self.tables.get(each, {}) for each in kinds]
        tables.insert(0 if kind == "functions" else 1, self.inline)
        return next((table[each] for table in tables for each in spellings if each in table), None)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _table(kind: str, implementations: Implementations | None) -> Mapping[str, Any]:
    if implementations is None or isinstance(implementations, Mapping):
        return {code_name(name) if is_code(name) else name: it for name, it in (implementations or {}).items()}
    if not isinstance(implementations, ModuleType):
        raise UsageError(f"{kind} must be a mapping from names to functions, or a module")
    # Imported names are left out, so that a chart cannot call `os.system` through the module.
    return {
        name: value
        for name, value in vars(implementations).items()
        if not name.startswith("_")
        and (inspect.isclass(value) if kind == "models" else callable(value) and not inspect.isclass(value))
        and getattr(value, "__module__", None) == implementations.__name__
    }
