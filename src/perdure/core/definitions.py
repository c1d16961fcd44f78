"""What a host needs of the machines that it is given: their functions by name, also for a stored definition."""

import re
from collections.abc import Iterable
from typing import Any

from perdure.chart import data
from perdure.chart.load import read_chart
from perdure.chart.problems import Problems, suggest
from perdure.chart.source import Source
from perdure.core.bindings import KINDS, Absent, Bindings
from perdure.core.calling import Callee
from perdure.core.machine import Machine
from perdure.errors import ChartError, Problem, UsageError


def from_definition(text: str, current: Machine | None = None) -> Machine:
    """Rebuild a stored definition with the functions of today's machine, or with none, which is enough to replay."""
    stored = data.loads(text)
    source = Source(stored["chart"], Problems(), stored["stem"])
    chart, parts = read_chart(source)
    shadowed = {tuple(each) for each in stored["shadowed"]}
    given = current.bindings if current else Bindings()
    # A name that replaced a built-in when the definition was stored must still do so, whatever is bound today.
    tables = {kind: dict(given.tables.get(kind, {})) for kind in KINDS}
    for kind, name in shadowed:
        found = given.find(kind, name)
        tables[kind][name] = Absent if found is None else found
    bindings = Bindings(given.inline, tables, frozenset(shadowed))
    whole = Machine(chart, parts, bindings, source.problems)
    if current:
        _refuse_namesakes(whole, current)
    return whole.parts[stored["part"]] if stored["part"] else whole


def _refuse_namesakes(stored: Machine, current: Machine) -> None:
    """A typed chart's function, which is bound as a `Callee`, is written for one kind of use in a typed chart."""
    problems = stored.origin.anew(stored.id)
    for (kind, name), place in stored.program.compiled.bound.items():
        if not isinstance(stored.bindings.find(kind, name), Callee):
            continue
        if not stored.is_typed:
            problems.add(place, f"{name!r} is now a function of a typed chart, and this definition is not one")
        elif (kind, name) not in current.program.compiled.bound:
            problems.add(place, f"{name!r} is now another kind of function")
    problems.raise_any()


def version_numbers(machine: Machine) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,18}", str(machine.version))]


def expect_machine(given: Any) -> Machine:
    if not isinstance(given, Machine):
        raise UsageError(f"expected a machine from perdure.load(), or a perdure.Chart, not {data.kind_name(given)}")
    return given


def refuse_unfit(machines: Iterable[Machine], is_engine: bool = False) -> dict[str, Machine]:
    """The machines and their children by id. A host has to find every function again by its name, after a restart.

    Only the engine takes several versions of a chart, and only it can keep a correlation key unique.
    """
    family: dict[str, Machine] = {}
    found: list[Problem] = []
    for given in machines:
        for machine in expect_machine(given).family():
            if machine.chart.correlation_keys and not is_engine:
                raise UsageError(f"chart {machine.id!r} has correlation_keys, which only perdure.Engine can honour")
            if machine.id in family:
                other = family[machine.id]
                if other.hash == machine.hash:
                    continue
                if not is_engine or version_numbers(other) == version_numbers(machine):
                    raise UsageError(f"two different charts have the id {machine.id!r}; give each its own 'id'")
            family[machine.id] = max(family.get(machine.id, machine), machine, key=version_numbers)
            found += binding_problems(machine)
    if found:
        raise ChartError(found)
    return family


def _fix(kind: str, name: str, table: str) -> str:
    if kind == "delays" and re.match(r"PT?\d", name):
        return "pass it in delays=, or write a duration of fixed length, such as 'P30D' or 'PT1H'"
    return f"pass it in {table}="


def binding_problems(machine: Machine) -> list[Problem]:
    problems = machine.origin.anew(machine.id)
    compiled = machine.program.compiled
    for (kind, name), place in compiled.unbound.items():
        table = "actions" if kind == "functions" else kind
        near = suggest(name, machine.bindings.tables.get(table, {}).keys() - {name, *(n for _, n in compiled.bound)})
        problems.add(place, f"nothing is bound to the {kind[:-1]} {name!r}", near or _fix(kind, name, table))
    for (_, name), place in compiled.bound.items():
        if name.startswith("<lambda>"):
            problems.add(place, "a lambda in a chart has no name to be found by", "use a function defined with def")
    return list(problems.found)
