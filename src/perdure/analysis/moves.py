"""The steps that a test can take from a snapshot, and paths made of them."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from perdure.analysis.samples import input_or_sample, results_of, samples_of
from perdure.chart import data, model
from perdure.chart.data import Event
from perdure.chart.problems import choices
from perdure.chart.records import AnyEvent, is_model
from perdure.core.arguments import checks_arguments
from perdure.core.calling import failure_data
from perdure.core.effects import done_event, error_event
from perdure.core.events import outside_event
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot, next_timer
from perdure.errors import DataError, Failure, LoopError, UsageError
from perdure.testing.simulator import DEFAULT_ID, MAX_STEPS_AT_ONE_TIME, Simulator

Kind = Literal["send", "advance", "resolve", "reject", "perform", "take_effect", "end"]
# A proof's steps that say when something happens which a plain simulator does at once.
_TIMINGS = ("perform", "take_effect", "end")
# A step without its sample: its kind, and an event's type or an actor's `src`.
Choice = tuple[Kind, str]


@dataclass(frozen=True, slots=True)
class Step:
    """One call of the simulator. As text it is a step of `perdure simulate`, unless only a proof has its kind.

    Attributes:
        kind: The name of the simulator's method. A proof also has `perform`, for an instance's next action or message;
            `take_effect`, for the work of a function that is running or was given up; and `end`, for a function that
            was stopped with `settle`.
        value: The event, the milliseconds, the output or the exception. For `perform`, the effect's name.
        actor: The actor's id. For `send` and `perform`, that of the child, or `None` for the root.
        answers: In a proof, what the unbound guards answer during the step.
    """

    kind: Kind
    value: Any
    actor: str | None = None
    answers: Mapping[str, bool] = field(default_factory=dict, compare=False, repr=False)

    @checks_arguments
    def apply(self, simulator: Simulator) -> Snapshot:
        """Make the call on `simulator`, and return its snapshot. What the call raises passes through."""
        if self.kind in _TIMINGS:
            return simulator.snapshot
        if self.kind == "send":
            return simulator.send(self.value, to=self.actor)
        arguments = (self.value,) if self.actor is None else (self.actor, self.value)
        snapshot: Snapshot = getattr(simulator, self.kind)(*arguments)
        return snapshot

    def __str__(self) -> str:
        if self.kind == "advance":
            return f"advance {self.value}ms"
        if self.kind in _TIMINGS:
            return " ".join(filter(None, (self.kind, self.value, self.actor)))
        if self.actor is None:
            type, fields = self.value["type"], {key: each for key, each in self.value.items() if key != "type"}
            if not type.replace(".", "_").isidentifier() or type in ("advance", "resolve", "reject"):
                return _json(self.value)
            return f"{type} {_json(fields)}" if fields else str(type)
        actor = self.actor if self.actor.split() == [self.actor] else f'"{self.actor}"'
        value = failure_data(self.value) if self.kind == "reject" else self.value
        return f"{self.kind} {actor}" + ("" if value is None else f" {_json(value)}")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Start:
    machine: Machine
    input: Any
    now: int
    deps: Any


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """A way through a chart from its start, as `shortest_paths` and `random_paths` give it.

    Attributes:
        snapshot: The snapshot in which the steps end.
    """

    snapshot: Snapshot
    _now: int
    _start: Start
    # A path links to the one that it extends. Copying the steps would take memory by the square of the length.
    _last: "tuple[Path, Step] | None" = field(default=None)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """The steps, in order."""
        steps, last = [], self._last
        while last:
            steps.append(last[1])
            last = last[0]._last
        return tuple(reversed(steps))

    @checks_arguments
    def replay(self, invariant: Callable[[Snapshot], object] | None = None) -> Simulator:
        """Take the steps on a new simulator. Bound actions run, but actors get their results from the steps.

        Args:
            invariant: Is given the snapshot at the start and after each step. It fails by raising or giving `False`.

        Returns:
            The simulator after the last step.

        Raises:
            AssertionError: The invariant returned a false value other than `None`.
            TransitionError: A guard, assignment or delay raised.
        """
        start = self._start
        simulator = Simulator(start.machine, start.input, start.now, start.deps, run_actors=False)
        for count, step in enumerate((None, *self.steps)):
            snapshot = step.apply(simulator) if step else simulator.snapshot
            if invariant and (verdict := invariant(snapshot)) is not None and not verdict:
                raise AssertionError(f"the invariant fails after {list(map(str, self.steps[:count]))}: {snapshot!r}")
        return simulator

    def __repr__(self) -> str:
        return f"Path({list(map(str, self.steps))})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print the fields."""
        printer.text(repr(self))


def first_path(start: Start) -> Path:
    start = replace(start, input=input_or_sample(start.machine, start.input))
    step = start.machine.begin(start.machine.accept_input(start.input), start.now, start.deps, instance_id=DEFAULT_ID)
    return Path(_at_rest(start, step.snapshot, start.now), start.now, start)


def extended(path: Path, step: Step) -> Path:
    """What the simulator would do, with no action or actor run."""
    start, snapshot, now = path._start, path.snapshot, path._now
    if step.kind == "advance":
        now += step.value
    else:
        snapshot = start.machine.step(snapshot, _event(path, step), now, start.deps, instance_id=DEFAULT_ID).snapshot
    return Path(_at_rest(start, snapshot, now), now, start, (path, step))


def failing(path: Path, step: Step) -> Path:
    """A path whose last step raises, and so changes nothing."""
    return Path(path.snapshot, path._now, path._start, (path, step))


def _event(path: Path, step: Step) -> Event:
    if step.actor is None:
        return path._start.machine.accept(outside_event(step.value))
    token = path.snapshot.ledger.actors[step.actor]["token"]
    if step.kind == "resolve":
        return done_event(step.actor, token, data.output_data(step.value, "output"))
    return error_event(step.actor, token, failure_data(step.value))


def _at_rest(start: Start, snapshot: Snapshot, now: int) -> Snapshot:
    for _ in range(MAX_STEPS_AT_ONE_TIME):
        timer = next_timer(snapshot)
        event = snapshot.release or (timer[1] if timer and timer[0] <= now else None)
        if event is None:
            return snapshot
        snapshot = start.machine.step(snapshot, event, now, start.deps, instance_id=DEFAULT_ID).snapshot
    raise LoopError(f"{MAX_STEPS_AT_ONE_TIME:,} steps ran with no time passing, in {snapshot.state!r}")


class Moves:
    """The user's samples, and made-up ones for the events and actors that have none."""

    def __init__(self, machine: Machine, events: Iterable[AnyEvent], outputs: Mapping[str, Iterable[Any]]) -> None:
        states = machine.chart.states
        self.events: dict[str, list[Event]] = {key: [] for state in states for key in state.on if _is_outside(key)}
        if is_one_sample(events) or not all(isinstance(each, list | tuple) for each in outputs.values()):
            raise UsageError("give a list of sample events, and a list of sample outputs for each actor")
        for event in map(outside_event, events):
            keys = [key for key in model.descriptors(event["type"]) if key in self.events]
            if not keys:
                fix = choices(event["type"], self.events) or "it has none"
                raise UsageError(f"the chart has no transition for the sample event {event['type']!r}; {fix}")
            for key in keys:
                self.events[key].append(event)
        plain = {key for key, samples in self.events.items() if not samples}
        for key, group in (each for state in states for each in state.on.items() if each[0] in plain):
            for pattern in map(_pattern, (transition.guard for transition in group)):
                for fields in samples_of(machine.event_models.get(key)) or [{}]:
                    if (event := {"type": key.replace("*", "other"), **fields, **pattern}) not in self.events[key]:
                        self.events[key].append(event)
        self.sources = list(machine.program.compiled.actors)
        known = [*self.sources, *(invoke.id for state in states for invoke in state.invokes)]
        for name in outputs.keys() - set(known):
            raise UsageError(f"the chart has no actor {name!r}; {choices(name, known) or 'it has none'}")
        self.made_up = results_of(machine)
        sources = {invoke.id: invoke.src for state in states for invoke in state.invokes}
        self.outputs = {
            name: [_as_result(machine, sources.get(name, name), each) for each in samples]
            for name, samples in outputs.items()
        }

    def choices(self) -> list[Choice]:
        kinds: tuple[Kind, ...] = ("resolve", "reject")
        sends: list[Choice] = [("send", key) for key in self.events]
        return [*sends, ("advance", ""), *((kind, src) for kind in kinds for src in self.sources)]

    def after(self, path: Path) -> dict[Choice, list[Step]]:
        snapshot, found = path.snapshot, dict[Choice, list[Step]]()
        if snapshot.status != "active":
            return found
        for key in (key for state in snapshot.configuration.states for key in state.on if _is_outside(key)):
            found["send", key] = [Step("send", event) for event in self.events[key]]
        if timer := next_timer(snapshot):
            found["advance", ""] = [Step("advance", timer[0] - path._now)]
        for id, actor in snapshot.ledger.actors.items():
            for step in self.results(id, actor):
                found.setdefault((step.kind, actor["src"]), []).append(step)
        return found

    def results(self, id: str, actor: Mapping[str, Any]) -> list[Step]:
        """The ways in which the running actor `id` can end. `actor` is what the ledger has of it."""
        samples = list(self.outputs.get(actor.get("fan", id), self.outputs.get(actor["src"], ())))
        made_up = self.made_up.get(actor["src"], [])
        results = _outputs(samples) or _outputs(made_up) or [None]
        errors = _errors(samples) or _errors(made_up) or [Failure("rejected")]
        return [*(Step("resolve", each, id) for each in results), *(Step("reject", each, id) for each in errors)]


def is_one_sample(given: Any) -> bool:
    """Whether one sample stands where a list of them should. Text, a mapping and a pydantic model are iterable too."""
    return isinstance(given, str | Mapping) or is_model(type(given)) or not isinstance(given, Iterable)


def _as_result(machine: Machine, src: str, sample: Any) -> Any:
    """An exception, or the JSON data that the chart would get if the actor returned this sample."""
    callee = machine.program.compiled.actor_callee(src)
    annotation = callee.annotations.get("return") if callee else None
    try:
        return sample if isinstance(sample, BaseException) else data.output_data(sample, "output", annotation)
    except DataError:
        return sample  # The step that uses it reports the fault.


def _outputs(samples: list[Any]) -> list[Any]:
    return [each for each in samples if not isinstance(each, BaseException)]


def _errors(samples: list[Any]) -> list[Any]:
    return [each for each in samples if isinstance(each, BaseException)]


def _is_outside(event: str) -> bool:
    return not event.startswith("xstate.")


def _pattern(guard: model.Guard | None) -> Mapping[str, Any]:
    """The fields that a transition's `matches` asks for."""
    first = guard.operands[0] if isinstance(guard, model.Logic) and guard.operands else guard
    return first.pattern if isinstance(first, model.Matches) else {}
