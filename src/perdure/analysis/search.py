"""The shortest way to every state and transition, by a breadth-first search of snapshots."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from perdure.analysis.findings import Finding, finding
from perdure.analysis.moves import Moves, Path, Start, Step, extended, first_path
from perdure.analysis.reach import Reach
from perdure.analysis.tracing import listening_alone
from perdure.analysis.tree import labels, name
from perdure.chart import data
from perdure.chart.data import Event
from perdure.chart.durations import instant
from perdure.chart.records import AnyEvent
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.core.planner import Plan
from perdure.errors import DataError, TransitionError

DEFAULT_LIMIT = 20_000
_MAX_FAILURES = 20


@dataclass(frozen=True, slots=True)
class Paths:
    """What `shortest_paths` found.

    Attributes:
        states: The shortest path to each state, by the state's name.
        transitions: The shortest path that takes each transition, by a label such as `paid --SHIP--> shipping`.
        missed: A finding for each state and transition that no path reaches.
        failures: The first distinct errors that steps raised.
        hit_limit: Whether the search ended at its limit with something left to find.
    """

    states: dict[str, Path]
    transitions: dict[str, Path]
    missed: list[Finding]
    failures: list[str]
    hit_limit: bool


@checks_arguments
def shortest_paths(
    machine: Machine,
    *,
    events: Iterable[AnyEvent] = (),
    outputs: Mapping[str, Iterable[Any]] | None = None,
    input: Any = None,
    now: int | str | datetime = 0,
    deps: Any = None,
    limit: int = DEFAULT_LIMIT,
) -> Paths:
    """Find the shortest way to each state and transition. Guards, assignments and delays are called; effects are not.

    Args:
        machine: The machine to search.
        events: Sample events. A type that has none gets the fields that its model and its `matches` ask for.
        outputs: Sample outputs by an actor's id or `src`. An exception among them is a failure. By default they are
            made up from the actor's annotation.
        input: The machine's input. If its model requires one and none is given, it is made up.
        now: The time at the start: epoch milliseconds, ISO 8601 text or a `datetime`.
        deps: What functions with a `deps` parameter are given.
        limit: The most steps to try.

    Returns:
        The paths, and what no path reaches.

    Raises:
        TransitionError: The machine cannot start.
        UsageError: A sample is for an event or actor that the chart lacks, or samples are not in a list.

    Example:
        ```python
        for path in shortest_paths(order, outputs={"charge": ["r-1"]}).states.values():
            path.replay(lambda snapshot: snapshot.context["total"] >= 0)
        ```
    """
    search = _Search(machine, Moves(machine, events, outputs or {}))
    with listening_alone(lambda chart, plans: search.plans.extend(plans if chart is machine.chart else ())):
        hit_limit = search.run(first_path(Start(machine, input, instant(now), deps)), limit)
    return search.result(hit_limit)


class _Search:
    def __init__(self, machine: Machine, moves: Moves) -> None:
        self.machine, self.moves = machine, moves
        self.reach, self.labels = Reach(machine), labels(machine.chart)
        self.states = [state for state in machine.chart.states[1:] if state.kind != "history"]
        # States are known by their index, and transitions as themselves.
        self.wanted: set[object] = {state.index for state in self.states if state.index in self.reach.entered}
        self.wanted |= self.labels.keys() & self.reach.taken
        self.found: dict[object, Path] = {}
        self.plans: list[Plan] = []
        self.failures: dict[str, None] = {}

    def run(self, first: Path, limit: int) -> bool:
        """Say whether the limit ended the search."""
        self.record_goals(first)
        queue, seen = deque([first]), {_search_key(first)}
        while queue:
            path = queue.popleft()
            for step in (step for group in self.moves.after(path).values() for step in group):
                # An event that is deferred already is not sent again, or the search would pile up copies for ever.
                if step.kind == "send" and self.is_deferred(step.value, path.snapshot.ledger.deferred):
                    continue
                if not self.wanted or limit <= 0:
                    return bool(self.wanted)
                limit -= 1
                if (longer := self.attempt(path, step)) and (key := _search_key(longer)) not in seen:
                    seen.add(key)
                    queue.append(longer)
        return False

    def is_deferred(self, event: Event, deferred: list[Event]) -> bool:
        """A model may fill an event in anew each time, so then it is enough that each sample could be there."""
        type = event["type"]
        if self.machine.event_models.get(type) and type in self.moves.events:
            return sum(each["type"] == type for each in deferred) >= len(self.moves.events[type])
        return event in deferred

    def attempt(self, path: Path, step: Step) -> Path | None:
        self.plans.clear()
        try:
            longer = extended(path, step)
        except (TransitionError, DataError) as error:
            if len(self.failures) < _MAX_FAILURES:
                self.failures[str(error)] = None
            return None
        self.record_goals(longer)
        return longer

    def record_goals(self, path: Path) -> None:
        for plan in self.plans:
            for goal in self.wanted.intersection((*plan.target.active, *plan.transitions)):
                self.wanted.remove(goal)
                self.found[goal] = path

    def result(self, hit_limit: bool) -> Paths:
        advice = "raise the limit, or give fewer samples" if hit_limit else "give samples or input that lead to it"
        goals = [
            *((each.index, each.place, f"the state {name(each)!r}") for each in self.states),
            *((each, each.place, label) for each, label in self.labels.items()),
        ]
        missed = []
        for goal, place, text in goals:
            if goal not in self.found:
                fix = advice if goal in self.wanted else "none can, and 'perdure check' says why"
                missed.append(finding(self.machine, "untested", place, f"no path reaches {text}", fix))
        return Paths(
            {name(state): self.found[state.index] for state in self.states if state.index in self.found},
            {label: self.found[transition] for transition, label in self.labels.items() if transition in self.found},
            missed,
            list(self.failures),
            hit_limit,
        )


def _search_key(path: Path) -> object:
    """What decides a snapshot's future. Tokens and the time are left out, so that equal states compare equal."""
    snapshot, ledger = path.snapshot, path.snapshot.ledger
    timers = [(key, timer["due"] - path._now, timer.get("event")) for key, timer in ledger.timers.items()]
    work = [timers, sorted(ledger.actors), ledger.fans, ledger.deferred]
    return snapshot.configuration.active, ledger.status, data.dumps([snapshot.context, ledger.history, work])
