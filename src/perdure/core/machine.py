"""A chart with functions bound to its names."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from perdure.chart import data
from perdure.chart.data import Event
from perdure.chart.durations import instant
from perdure.chart.model import Chart, State
from perdure.chart.problems import Problems
from perdure.chart.records import ADDRESS, SENDER, AnyEvent, is_model
from perdure.chart.source import Embeddable
from perdure.core.arguments import checks_arguments
from perdure.core.bindings import Bindings, Implementations
from perdure.core.effects import EFFECT_TYPES, Action, Effect, StartActor
from perdure.core.events import event_data
from perdure.core.models import normalised, refuse_unread
from perdure.core.program import Program
from perdure.core.restore import restore
from perdure.core.resuming import release_ready
from perdure.core.snapshot import STOP, XSTATE_6_STOP, Snapshot
from perdure.core.step import Scratch, Step
from perdure.errors import DataError, UsageError

# The name of a typed chart's context under `schemas`, by which its stored definition is known too.
TYPED = "perdure.Chart"
_MAX_PLAIN_TYPES = 1000
_blank = object.__new__

# Recorded answers in order, or what gives the next one for a function's name.
Replay = Iterable[Any] | Callable[[str], Any]


class Machine(Embeddable):
    """A chart with functions bound to its names, made by `perdure.load`. It never changes, so threads may share it.

    Attributes:
        id: The chart's id.
        version: The version that the chart declares, if any.
    """

    # A `Chart` is compiled when one of these is first read, so every attribute is listed.
    version: str | None
    chart: Chart
    bindings: Bindings
    origin: Problems
    whole: "Machine"
    detached: Mapping[str, Chart]
    # The detached sub-machines of a table.
    parts: dict[str, "Machine"]
    program: Program
    input_model: Any
    context_model: Any
    event_models: dict[str, Any]
    # These event types are known to be valid and to have no model, so an event with only a type needs no check.
    plain_types: set[str]

    def __init__(
        self,
        chart: Chart,
        detached: Mapping[str, Chart],
        bindings: Bindings,
        origin: Problems,
        whole: "Machine | None" = None,
    ) -> None:
        self.id = chart.id
        self.version = chart.version
        self.chart = chart
        self.bindings = bindings
        self.origin = origin
        self.whole = whole or self
        self.detached = detached
        self.parts = whole.parts if whole else {}
        # An inner part has the longer id, and is needed by the outer one.
        for id in sorted(detached, key=len, reverse=True):
            self.parts[id] = Machine(detached[id], {}, bindings, origin, self)
        problems = origin.anew()
        self.program = Program(chart, bindings.extended(actors=self.parts), problems)
        self.input_model = self._model(chart.input_model, problems)
        self.context_model = self.program.compiled.context_model
        self.event_models = {event: self._model(name, problems) for event, name in chart.event_models.items()}
        problems.raise_any()
        self.plain_types = set()

    def _model(self, name: str | None, problems: Problems) -> Any:
        model = self.program.compiled.find("models", name, ("schemas",)) if name else None
        if model is not None and not is_model(model):
            problems.add(("schemas",), f"{name!r} is not a pydantic model or a dataclass")
        return model

    def __repr__(self) -> str:
        return f"Machine(id={self.id!r}, version={self.version!r})"

    def _repr_svg_(self) -> str | None:
        from perdure.analysis.diagram import for_notebook

        return for_notebook(self.chart, machine=self)

    @checks_arguments
    def provide(
        self,
        *,
        actions: Implementations | None = None,
        guards: Implementations | None = None,
        actors: Implementations | None = None,
        delays: Implementations | None = None,
        models: Implementations | None = None,
    ) -> "Machine":
        """Make a copy with some names bound anew. Each kind is a mapping by name, or a module.

        Args:
            actions: Functions for the chart's actions.
            guards: Functions for its guards. They must be synchronous.
            actors: Functions, or child machines, for the `src` of its invokes and spawns.
            delays: Functions or values for its named delays.
            models: Pydantic models for the names under its `schemas`.

        Returns:
            The new machine. Names that are not given keep their functions.

        Raises:
            ChartError: A function does not fit its use in the chart.
        """
        bindings = self.bindings.extended(actions=actions, guards=guards, actors=actors, delays=delays, models=models)
        return Machine(self.chart, self.detached, bindings, self.origin)

    def initial_transition(
        self, input: Any = None, now: Any = None, deps: Any = None, instance_id: str | None = None
    ) -> tuple[Snapshot, list[Effect]]:
        """Work out the machine's start. Guards, assignments and delays are called, but no effect is run.

        Args:
            input: The machine's input.
            now: The time: epoch milliseconds, ISO 8601 text or a `datetime`. A chart that reads it or has a deadline
                needs it.
            deps: What functions with a `deps` parameter are given.
            instance_id: What expressions and functions read as `instance_id`.

        Returns:
            The first snapshot, and the effects for the caller to run in order.

        Raises:
            DataError: The input is not JSON data, or does not fit its model.
            TransitionError: A guard, assignment or delay raised.
        """
        step = self.begin(self.accept_input(input), None if now is None else instant(now), deps, None, instance_id)
        return step.snapshot, step.effects

    def transition(
        self, snapshot: Snapshot, event: AnyEvent, now: Any = None, deps: Any = None, instance_id: str | None = None
    ) -> tuple[Snapshot, list[Effect]]:
        """Work out what an event does. Guards, assignments and delays are called, but no effect is run.

        Args:
            snapshot: The state before the event. It is not changed.
            event: Its type, a mapping with `type`, or a model.
            now: The time: epoch milliseconds, ISO 8601 text or a `datetime`. A chart that reads it or has a deadline
                needs it.
            deps: What functions with a `deps` parameter are given.
            instance_id: What expressions and functions read as `instance_id`.

        Returns:
            The next snapshot, and the effects for the caller to run in order.

        Raises:
            DataError: The event is malformed, or does not fit its model.
            TransitionError: A guard, assignment or delay raised.
            UsageError: `snapshot` is not a `Snapshot`.

        Example:
            ```python
            snapshot, effects = order.transition(snapshot, {"type": "PAY", "amount": 500})
            ```
        """
        step = Step()
        try:
            step.configuration = snapshot.configuration
            step.context = snapshot.context
            step.ledger = ledger = snapshot.ledger
        except AttributeError:
            raise UsageError(f"expected a Snapshot, not {data.kind_name(snapshot)}") from None
        step.effects = []
        # These are read often, and Python reads an instance's own attribute in half the time of its class's default.
        step.answers = step.raised = None
        step.deps = deps
        step.now = None if now is None else instant(now)
        if instance_id is not None:
            step.instance_id = instance_id
        given: Any = event
        type = given.get("type") if given.__class__ is dict and len(given) == 1 else given
        if type.__class__ is str and type in self.plain_types:
            step.event = {"type": type}
            self.program.advance_fast(step, type)
        else:
            step.event = self.accept(event_data(event))
            self._advance(step)
        after = _blank(Snapshot)
        after.configuration = step.configuration
        after.context = step.context
        after.ledger = step.ledger
        if step.ledger is not ledger and step.ledger.released != ledger.released:
            self._note_release(after)
        return after, step.effects

    def _note_release(self, snapshot: Snapshot) -> None:
        release_ready.set(self if snapshot.release else None)

    def _advance(self, step: Step) -> None:
        type = step.event["type"]
        if type.startswith("xstate."):
            return self.program.advance(step)
        # `accept` decides whether XState 6's stop is an ordinary event, so that cannot skip it.
        may_add = len(self.plain_types) < _MAX_PLAIN_TYPES and type != XSTATE_6_STOP
        if may_add and unicodedata.normalize("NFC", type) not in self.event_models:
            self.plain_types.add(type)
        self.program.advance_fast(step, type)

    def restore(self, saved: Mapping[str, Any]) -> Snapshot:
        """Turn saved data back into a snapshot.

        Args:
            saved: What `Snapshot.to_json` returned.

        Returns:
            The snapshot, on this machine's chart.

        Raises:
            SnapshotError: The data is damaged, or does not fit the chart.
        """
        snapshot = restore(self.program, saved)
        self._note_release(snapshot)
        return snapshot

    def restore_effect(self, saved: Mapping[str, Any]) -> Effect:
        """Turn saved data back into an effect, so that another process can run it.

        Args:
            saved: What an effect's `to_json` returned.

        Returns:
            The effect, bound to this machine's function.

        Raises:
            DataError: The data is not that of an effect.
        """
        try:
            fields = {**saved}
            effect: Effect = EFFECT_TYPES[fields.pop("kind")](**fields)
        except (KeyError, TypeError):
            raise DataError("this is not what an effect's to_json() returns") from None
        if isinstance(effect, Action):
            effect.callee = self.program.compiled.actions.get(effect.type)
        elif isinstance(effect, StartActor):
            effect.callee = self.program.compiled.actor_callee(effect.src)
        return effect

    # The methods below are for hosts, and are not public.

    def accept_input(self, input: Any) -> Any:
        """Check an input and fit it to its model. Hosts record the result, so that a replay needs no model.

        Args:
            input: The input as the caller gave it.

        Returns:
            A copy as JSON data, for `begin`.

        Raises:
            DataError: The input is not JSON data, or does not fit its model.
        """
        model, given = self.input_model, data.check(input, "input")
        if model is None:
            return given
        stored = normalised(model, {} if given is None else given, "input")
        if is_model(input.__class__) and input.__class__ is not model:
            refuse_unread(model, given, "input", f"give a {model.__name__}")
        return stored

    def accept(self, event: Event) -> Event:
        """Fit a checked event to its model. Hosts record the result, so that a replay needs no model."""
        if event["type"] == XSTATE_6_STOP and self.program.is_stop(event):
            return {**event, "type": STOP}
        model = self.event_models.get(unicodedata.normalize("NFC", event["type"])) if self.event_models else None
        if model is None:
            return event
        kept = {key: event[key] for key in ("type", SENDER, ADDRESS) if key in event}
        return {**normalised(model, event, "event"), **kept}

    def begin(
        self,
        input: Any,
        now: int | None,
        deps: Any = None,
        replay: Replay | None = None,
        instance_id: str | None = None,
    ) -> Step:
        """Work out the machine's start, as `initial_transition` does, and keep the answers that repeat it.

        Args:
            input: What `accept_input` returned.
            now: The time in epoch milliseconds, if the host has it.
            deps: What functions with a `deps` parameter are given.
            replay: The `answers` of an earlier start, which are used in place of calling any function.
            instance_id: What expressions and functions read as `instance_id`.

        Returns:
            The step, with the first `snapshot`, its `effects`, and the `answers` of the functions that were called.

        Raises:
            TransitionError: A guard, assignment or delay raised, or `replay` lacks an answer.
        """
        step = Step()
        step.now, step.deps, step.answers, step.instance_id = now, deps, [], instance_id
        step.replay = _answer_source(replay)
        self.program.begin(step, input)
        return step

    def step(
        self,
        snapshot: Snapshot,
        event: Event,
        now: int | None,
        deps: Any = None,
        replay: Replay | None = None,
        scratch: Scratch | None = None,
        instance_id: str | None = None,
    ) -> Step:
        """A transition with its outcome, and the answers that `replay` needs to repeat it without any function.

        With `scratch`, the result of one item of a fan-out may change `snapshot` if an earlier such step made it.
        """
        step = Step()
        step.configuration, step.context, step.ledger = snapshot.configuration, snapshot.context, snapshot.ledger
        step.event, step.effects, step.now, step.deps, step.answers = event, [], now, deps, []
        step.instance_id = instance_id
        if replay is not None:
            step.replay = _answer_source(replay)
        if scratch is not None:
            step.scratch = scratch
        type = event["type"]
        if type in self.plain_types:
            self.program.advance_fast(step, type)
        else:
            self._advance(step)
        return step

    def child(self, src: str) -> "Machine | None":
        """Find the child machine that an invoke or spawn runs.

        Args:
            src: The `src` of the invoke or spawn.

        Returns:
            The machine, or `None` if `src` names a function or nothing.
        """
        actor = self.program.compiled.actors.get(src)
        return actor if isinstance(actor, Machine) else None

    def family(self) -> "Iterator[Machine]":
        """This machine and every machine below it."""
        yield self
        for src in self.program.compiled.actors:
            if child := self.child(src):
                yield from child.family()

    @property
    def is_typed(self) -> bool:
        """Whether its functions read the whole context as its model, as those of a `Chart` do."""
        return self.chart.context_model == TYPED

    @cached_property
    def paths(self) -> dict[str, State]:
        return {".".join(state.path): state for state in self.chart.states if state.kind != "history"}

    @cached_property
    def definition(self) -> str:
        """All that decides this machine's transitions, except for its functions."""
        whole = self.whole
        shadowed = set().union(*(each.program.compiled.shadowed for each in (whole, *whole.parts.values())))
        return data.dumps(
            {
                "stem": whole.id,
                "chart": whole.chart.document,
                "shadowed": sorted(map(list, shadowed)),
                "part": None if whole is self else self.id,
            }
        )

    @cached_property
    def hash(self) -> str:
        """The hash of the chart's definition. It covers what decides transitions, but not the bound functions."""
        return hash_of(self.definition)


def hash_of(definition: str) -> str:
    return hashlib.sha256(definition.encode()).hexdigest()[:32]


def _answer_source(replay: Replay | None) -> Callable[[str], Any] | None:
    if replay is None or callable(replay):
        return replay
    answers = iter(replay)
    return lambda name: next(answers)
