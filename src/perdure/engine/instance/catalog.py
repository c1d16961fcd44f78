"""The definitions that instances run on. An instance keeps the one it started with, whatever is deployed later."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from perdure.chart.problems import choices, suggest
from perdure.chart.records import as_text
from perdure.core.definitions import from_definition, refuse_unfit, version_numbers
from perdure.core.machine import Machine
from perdure.engine.store.base import Session
from perdure.errors import ChartError, StoreError, UsageError
from perdure.logs import logger


@dataclass(frozen=True, slots=True)
class Definition:
    machine: Machine
    # Whether this process has the functions that transitions call, and whether it has those of the effects too.
    decides: bool = True
    works: bool = True
    is_current: bool = True

    @property
    def judges(self) -> bool:
        """Whether this process refuses all that a worker would. Only a worker can know that a model is not meant."""
        lacks_model = self.machine.chart.context_model is not None and self.machine.context_model is None
        return self.decides and (self.works or not lacks_model)


class Catalog:
    def __init__(self, machines: Iterable[Machine]) -> None:
        self.given = list(machines)
        self.current = refuse_unfit(self.given, is_engine=True)
        self.known = {
            machine.hash: Definition(machine, is_current=machine.hash == self.current[machine.id].hash)
            for each in self.given
            for machine in each.family()
        }
        self.stored: set[str] = set()

    def named(self, chart: Any) -> Machine:
        if isinstance(chart, Machine) and chart.hash in self.known and self.known[chart.hash].works:
            return self.known[chart.hash].machine
        id = chart.id if isinstance(chart, Machine) else str(as_text(chart))
        if id not in self.current:
            fix = choices(id, self.current) or "pass it in Engine(machines=[...])"
            raise UsageError(f"this engine has no chart {id!r}; {fix}")
        return self.current[id]

    def warn_of_misspelt(self, limits: Iterable[str], routed: Iterable[str]) -> None:
        """Workers with different charts share their limits, so a name that resembles none here may be right."""
        compiled = [each.machine.program.compiled for each in self.known.values()]
        names = {name for each in compiled for name in (*each.actions, *each.actors)}
        for name in limits:
            if name not in names and (fix := suggest(str(name), names)):
                logger.warning("The limit on %r holds for no action or actor of this worker; %s", name, fix)
        for name in sorted(set(routed) - names):
            logger.warning("This worker has no action or actor %r to run or leave out; %s", name, choices(name, names))

    def store(self, session: Session, machine: Machine) -> None:
        if machine.hash not in self.stored:
            self.known.setdefault(machine.hash, Definition(machine))
            if session.define(machine.hash, machine.id, machine.definition):
                self.stored.add(machine.hash)

    def get(self, session: Session, hash: str) -> Definition:
        found = self.known.get(hash)
        if found is None:
            found = self._rebuild(session, hash)
            if not session.is_provisional(hash):
                self.known[hash] = found
        return found

    def versions(self, session: Session, chart: str | None) -> list[Machine]:
        """Every version of a chart, or of all charts, that is stored or that this engine has."""
        found = dict(self.known)
        for hash in session.definitions(chart):
            with suppress(ChartError):  # A later release may have stored it.
                found[hash] = self.get(session, hash)
        return [each.machine for each in found.values() if chart in (None, each.machine.id)]

    def _rebuild(self, session: Session, hash: str) -> Definition:
        """An earlier definition runs with today's functions of the same names. A later one is left to later code."""
        stored = session.definition(hash)
        if stored is None:
            raise StoreError(f"the database has no definition {hash}")
        chart, text, stored_at = stored
        machine = from_definition(text)
        current = self.current.get(chart)
        is_served = current is not None and not self.is_later(session, machine, stored_at, current)
        if current is not None and is_served:
            try:
                machine = from_definition(text, current.whole)
            except ChartError:
                is_served = False
        missing = {kind for kind, _ in machine.program.compiled.unbound}
        return Definition(machine, missing <= {"actions", "actors"}, is_served and not missing, False)

    def is_later(self, session: Session, other: Machine, stored_at: int, current: Machine) -> bool:
        theirs, ours = version_numbers(other), version_numbers(current)
        if theirs and ours and theirs != ours:
            return theirs > ours
        own = session.definition(current.hash)
        return own is not None and stored_at > own[2]
