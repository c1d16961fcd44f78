"""Finding the chart or the migration that an argument names: in the application, in a file, or in Python."""

import os
import re
import sys
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import click

from perdure.chart.data import brief, kind_name
from perdure.chart.problems import choices
from perdure.chart.source import read_file
from perdure.cli.application import Application, imported, loading
from perdure.cli.inputs import located
from perdure.core.definitions import version_numbers
from perdure.core.loading import load
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.errors import DataError, UsageError
from perdure.service.values import is_import_name

_MIGRATION_KEYS = [each.name for each in fields(Migration)]

migration_option = click.option(
    "--migration", metavar="FILE|MODULE:NAME", help="How states, context and events become those of the new chart."
)


def _latest(app: Application) -> dict[str, Machine]:
    members = (each for machine in app.machines for each in machine.family())
    return {each.id: each for each in sorted(members, key=version_numbers)}


def is_python(chart: str) -> bool:
    """Whether this is `module:name`, `file.py` or `file.py:name`."""
    return chart.endswith(".py") or (not os.path.exists(chart) and (is_import_name(chart) or ".py:" in chart))


def machines_in(source: str) -> list[Machine]:
    """The chart of a file or of `module:name`, or all of a Python file's that are not the child of another."""
    if not is_python(source):
        return [load(source)]
    file, is_file, name = f"{source}:".partition(".py:")
    with loading(source):
        module = _import_file(Path(f"{file}.py")) if is_file else None
        if module is None or name:
            value = imported(f"{module}:{name[:-1]}" if module else source, "CHART")
            if not isinstance(value, Machine):
                raise UsageError(f"{source!r} is {kind_name(value)}, not a chart; an engine is named with --app")
            values = [value]
        else:
            values = list(vars(sys.modules[module]).values())
        found = list(dict.fromkeys(each for each in values if isinstance(each, Machine)))
    if not found:
        raise UsageError(f"{source} has no chart at its top level; make one with perdure.Chart or perdure.load")
    return outermost(found)


def outermost(machines: list[Machine]) -> list[Machine]:
    """Those that are not the child of another."""
    children = {child for each in machines for child in each.family() if child is not each}
    return [each for each in machines if each not in children]


def _import_file(file: Path) -> str:
    """Import it as part of its package, so that it is the module that the application imports too. Give its name."""
    if not file.is_file():
        raise UsageError(f"there is no file {str(file)!r}")
    path = Path(os.path.abspath(file))
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    sys.path[:0] = [each for each in (str(root), os.getcwd()) if each not in sys.path]
    if "." in path.stem or not path.samefile(getattr(import_module(name), "__file__", None) or root):
        raise UsageError(f"{file} cannot be imported as {name!r}, which names another module; rename the file")
    return name


def machines_named(app: Application, chart: str) -> list[Machine]:
    known = _latest(app)
    if chart in known:
        return [known[chart]]
    if is_python(chart) or os.path.exists(chart) or chart.lower().endswith((".json", ".yaml", ".yml")):
        return machines_in(chart)
    fix = choices(chart, known) or "name a chart file or module:name, or the application that has it with --app"
    raise UsageError(f"there is no chart {chart!r}; {fix}")


def machine_named(app: Application, chart: str) -> Machine:
    first, *others = machines_named(app, chart)
    if others:
        ids = ", ".join(repr(each.id) for each in (first, *others))
        raise UsageError(f"{chart} has the charts {ids}; name the variable of one, as in {chart}:NAME")
    return first


def with_functions(app: Application, chart: str) -> Machine:
    """As `machine_named`, but a chart file gets the functions of the application's chart with the same id."""
    machine = machine_named(app, chart)
    namesake = _latest(app).get(machine.id, machine)
    if namesake is machine or is_python(chart):
        return machine
    return Machine(machine.chart, machine.detached, namesake.bindings, machine.origin)


def migration_named(name: str | None) -> Migration:
    if name is None:
        return Migration()
    if os.path.exists(name) or not re.fullmatch(r"[\w.]+:[\w.]+", name):
        return _migration_in(name)
    with loading(name):
        value = imported(name, "--migration")
    if not isinstance(value, Migration):
        raise click.BadParameter(f"{name!r} is not a perdure.Migration", param_hint="--migration")
    return value


def _migration_in(name: str) -> Migration:
    source = read_file(Path(name))
    source.problems.raise_any()
    if not isinstance(source.document, dict):
        raise DataError(f"{name}: a migration is a mapping, not {kind_name(source.document)}")
    for key in source.document:
        if key not in _MIGRATION_KEYS:
            source.problems.add((key,), f"unknown key {brief(key)}", choices(key, _MIGRATION_KEYS))
    source.problems.raise_any()
    with located(name):
        return Migration(**{key: value for key, value in source.document.items() if value is not None})
