"""The transitions that a test run never took."""

from contextlib import ExitStack
from typing import Self
from weakref import WeakKeyDictionary

from perdure.analysis.findings import Finding, finding
from perdure.analysis.tracing import listening
from perdure.analysis.tree import family, labels
from perdure.chart import data
from perdure.chart.model import Chart, Transition
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.core.planner import Plan


class Coverage:
    """A context manager that records the transitions that some charts take, on any thread of this process.

    Args:
        machine: A machine to watch, with its children. Every load of the same chart counts.
        *others: More such machines.

    Example:
        ```python
        with Coverage(order) as coverage:
            Simulator(order).send("CANCEL")
        print(*coverage.missed, sep="\\n")
        ```
    """

    @checks_arguments
    def __init__(self, machine: Machine, *others: Machine) -> None:
        self._machines = {_identity(member.chart): member for each in (machine, *others) for member in family(each)}
        self._taken: dict[str, set[object]] = {identity: set() for identity in self._machines}
        self._by_chart: WeakKeyDictionary[object, set[object] | None] = WeakKeyDictionary()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(listening(self._record))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def missed(self) -> list[Finding]:
        """A finding for each transition that has not been taken."""
        return [
            finding(machine, "untested", transition.place, f"{label} was never taken", "add a test that takes it")
            for identity, machine in self._machines.items()
            for transition, label in labels(machine.chart).items()
            if _key(transition) not in self._taken[identity]
        ]

    def _record(self, chart: Chart, plans: list[Plan]) -> None:
        for plan in plans:
            # A chart takes no weak reference, but its cache of configurations does.
            owner = plan.target.owner
            if owner not in self._by_chart:
                self._by_chart[owner] = self._taken.get(_identity(chart))
            if (taken := self._by_chart[owner]) is not None:
                taken.update(map(_key, plan.transitions))


def _identity(chart: Chart) -> str:
    """The same for every load of one chart, whatever is bound to it."""
    return data.dumps([chart.id, chart.document])


def _key(transition: Transition) -> object:
    return transition.source, transition.event, transition.place
