"""What the world outside a chart and its children can choose: events, results, and the answers of unbound guards."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from perdure.analysis.moves import Moves, Step, is_one_sample
from perdure.analysis.reach import Reach
from perdure.analysis.tree import family
from perdure.analysis.usage import Usage
from perdure.chart.data import Event, dumps
from perdure.chart.model import descriptors
from perdure.chart.problems import choices
from perdure.chart.records import AnyEvent
from perdure.core.events import outside_event
from perdure.core.machine import Machine
from perdure.core.snapshot import STOP
from perdure.errors import UsageError

Result = TypeVar("Result")

# Within one step: how often a guard is free to answer as the data changes, and in how many ways all can answer.
MAX_ROUNDS = 8
_MAX_WAYS = 1000


def listed(given: Iterable[Result], name: str) -> list[Result]:
    if is_one_sample(given):
        raise UsageError(f"give {name} as a list")
    return list(given)


def _numbered(question: str, round: int) -> str:
    return f"{question} #{round + 1}" if round else question


class Guards:
    """Stands for the guards that have no function. Within a step, each gives one answer for the same data."""

    def __init__(self, machine: Machine) -> None:
        self.names: dict[str, None] = {}
        self.fixed: Mapping[str, bool] = {}
        self.given: dict[str, bool] = {}
        self._data: dict[str, list[Any]] = {}
        self.machine = self._bound(machine, [])

    def _bound(self, machine: Machine, above: list[Machine]) -> Machine:
        unbound = [name for part in (machine, *machine.parts.values()) for name in part.program.compiled.unbound]
        for kind, name in unbound:
            if kind in ("functions", "delays"):
                raise UsageError(f"nothing is bound to the {kind[:-1]} {name!r}, and a proof has to call it")
        guards = {name: self._guard(name) for kind, name in unbound if kind == "guards"}
        self.names |= dict.fromkeys(guards)
        sources = [src for src in machine.program.compiled.actors if src not in machine.parts]
        children = {src: child for src in sources if (child := machine.child(src)) and child not in (*above, machine)}
        actors = {
            src: it for src, child in children.items() if (it := self._bound(child, [*above, machine])) is not child
        }
        return machine.provide(guards=guards, actors=actors) if guards or actors else machine

    def _guard(self, name: str) -> Callable[..., bool]:
        def answer(*args: Any, context: Any, event: Any, **params: Any) -> bool:
            question = f"{name}({dumps([*args, *params.values()])[1:-1]})" if args or params else name
            seen = self._data.setdefault(question, [])
            seen += [] if (context, event) in seen else [(context, event)]
            if (round := seen.index((context, event))) >= MAX_ROUNDS:
                # Whichever answer ends the loop, it gets that one soon.
                return round % 2 == 1 if self.given[_numbered(question, MAX_ROUNDS - 1)] else round % 2 == 0
            question = _numbered(question, round)
            return self.given.setdefault(question, self.fixed.get(question, True))

        return answer

    def answer(self, answers: Mapping[str, bool]) -> None:
        self.fixed, self.given, self._data = answers, {}, {}

    def each_way(self, step: Callable[[], Result]) -> Iterator[tuple[Result, dict[str, bool]]]:
        """Take a step once for each set of answers that it can get."""
        pending: list[dict[str, bool]] = [{}]
        for _ in range(_MAX_WAYS):
            self.answer(fixed := pending.pop())
            result, given = step(), list(self.given.items())
            pending += [{**dict(given[:at]), given[at][0]: False} for at in range(len(fixed), len(given))]
            yield result, dict(given)
            if not pending:
                return
        raise UsageError(f"unbound guards let one step go over {_MAX_WAYS:,} ways; bind some, such as {given[0][0]!r}")


class Samples:
    """The events and results to try, for each chart of a family. What a relative sends does not come from outside."""

    def __init__(
        self, root: Machine, events: Iterable[AnyEvent], outputs: Mapping[str, Iterable[Any]], exclude: Iterable[str]
    ) -> None:
        machines, excluded = family(root), set(exclude)
        given = list(map(outside_event, events))
        self.stops = any(map(root.program.is_stop, given))
        taken = {it: {key for state in it.chart.states for key in state.on if key[:7] != "xstate."} for it in machines}
        actors = {it: _actor_names(it) for it in machines}
        _refuse_unknown("event", excluded, set().union(*taken.values()))
        _refuse_unknown("actor", outputs, set().union(*actors.values()))
        outside = {it: taken[it] - _from_relatives(it, machines) - excluded for it in machines}
        mine: dict[Machine, list[Event]] = {it: [] for it in machines}
        for event in (each for each in given if not root.program.is_stop(each)):
            if event["type"] in excluded:
                raise UsageError(f"the event {event['type']!r} has a sample, and is excluded too")
            keys = set(descriptors(event["type"]))
            takers = [it for it in machines if keys & outside[it]] or [it for it in machines if keys & taken[it]]
            if not takers:
                _refuse_unknown("event", [event["type"]], set().union(*taken.values()))
            for taker in takers:
                mine[taker].append(event)
                outside[taker] |= keys & taken[taker]
        self.moves, self.events = dict[Machine, Moves](), dict[Machine, list[tuple[Event, Event]]]()
        for it in machines:
            moves = self.moves[it] = Moves(it, mine[it], {name: outputs[name] for name in outputs.keys() & actors[it]})
            found = {dumps(each): each for key, group in moves.events.items() if key in outside[it] for each in group}
            # A model may fill in a field anew each time, so each sample is fitted to it only once.
            self.events[it] = [(event, it.accept(event)) for event in found.values()]
        if self.stops:
            self.events[root].append(({"type": STOP}, {"type": STOP}))

    def results(self, machine: Machine, id: str, actor: Mapping[str, Any]) -> list[Step]:
        return self.moves[machine].results(id, actor)


def _actor_names(machine: Machine) -> set[str]:
    return {*machine.program.compiled.actors, *(it.id for state in machine.chart.states for it in state.invokes)}


def _from_relatives(machine: Machine, machines: list[Machine]) -> set[str | None]:
    def sent(sender: Machine, *to: str) -> set[str | None]:
        return {each.type for each in Usage(Reach(sender)).posted if each.to in to}

    def children(parent: Machine) -> list[Machine]:
        return [child for src in parent.program.compiled.actors if (child := parent.child(src))]

    from_above = [sent(each, "child") for each in machines if machine in children(each)]
    by_name = [sent(each, "system") for each in machines if machine is not machines[0]]
    return set().union(*from_above, *by_name, *(sent(each, "parent") for each in children(machine)))


def _refuse_unknown(kind: str, names: Iterable[str], known: set[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"the chart has no {kind} {name!r}; {choices(name, sorted(known)) or 'it has none'}")
