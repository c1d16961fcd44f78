"""Transitions with stable ids. Given the same events, a replay gives the same snapshots, effects and ids."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from perdure.chart.data import Event
from perdure.chart.records import AnyEvent
from perdure.core.arguments import checks_arguments
from perdure.core.calling import as_failure
from perdure.core.effect_info import NoSteps, attempt_info
from perdure.core.effects import Action, Effect, StartActor
from perdure.core.machine import Machine
from perdure.core.resuming import release_ready
from perdure.core.snapshot import RELEASE, Snapshot
from perdure.errors import (
    DurableExecutionCancelledError,
    DurableExecutionResumeError,
    UnsupportedOperationError,
    UsageError,
)
from perdure.logs import logger


@dataclass(frozen=True, slots=True)
class EffectMeta:
    """The ids of one effect, which are the same in every replay.

    Attributes:
        id: `transition_index:effect_index`, which is unique within one execution.
        transition_index: The number of the effect's transition, from 0.
        effect_index: The effect's place in that transition, from 0.
        idempotency_key: `id`, with the execution's id before it if there is one.
    """

    id: str
    transition_index: int
    effect_index: int
    idempotency_key: str


@dataclass(frozen=True, slots=True)
class DurableEffect(EffectMeta):
    """An effect with its ids, as a transition of `Durable` gives it.

    Attributes:
        effect: What the host has to do.
    """

    effect: Effect

    def to_json(self) -> dict[str, Any]:
        """Give this effect as plain data, for a host to store or queue.

        Returns:
            The `id`, the `idempotency_key` and the `effect`, which `Machine.restore_effect` turns back into one that
            can be executed.
        """
        return {"id": self.id, "idempotency_key": self.idempotency_key, "effect": self.effect.to_json()}


@dataclass(frozen=True, slots=True)
class WaitMeta:
    """The ids of one wait for an event, which are the same in every replay.

    Attributes:
        id: `event:transition_index`, which is unique within one execution.
        transition_index: The number of the transition that the wait follows.
    """

    id: str
    transition_index: int


class Recorder(Protocol):
    """Makes the transitions for an adapter whose host replays. `given` is an event, or with no snapshot the input."""

    async def prepare(self, machine: Machine, snapshot: Snapshot | None, given: Any, index: int) -> bool:
        """Record what the transition needs from the world. False refuses the event, and the wait goes on."""

    def transition(self, machine: Machine, snapshot: Snapshot | None, given: Any) -> tuple[Snapshot, list[Effect]]: ...


async def awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def operation_of(runtime: Any, kind: str) -> Any:
    return runtime.get(kind) if isinstance(runtime, Mapping) else getattr(runtime, kind, None)


def output_of(snapshot: Snapshot) -> Any:
    """The output of a machine that has ended, or else the reason why it has none."""
    if snapshot.status == "stopped":
        raise DurableExecutionCancelledError("the execution was stopped")
    if snapshot.error is not None:
        raise as_failure(snapshot.error)
    return snapshot.output


class Durable:
    """One execution of a machine. Get one from `create_durable`, which explains the arguments.

    `run` takes it from its start to its end. Write the loop yourself to save snapshots, or to resume from one.

    Example:
        ```python
        await durable.prepare(input)
        snapshot, effects = durable.initial_transition(input)
        await durable.execute_effects(effects)
        while snapshot.status == "active":
            snapshot, effects = durable.transition(snapshot, await durable.wait_for_event())
            await durable.execute_effects(effects)
        ```
    """

    @checks_arguments
    def __init__(
        self,
        machine: Machine,
        *,
        execute_action: Callable[[Action, EffectMeta, Any], Any],
        wait_for_event: Callable[[WaitMeta], Any],
        runtime: Callable[[EffectMeta, Effect], Any] | None = None,
        transition_index: int = 0,
        execution_id: str | None = None,
        now: Callable[[], int] | None = None,
        deps: Any = None,
        recorder: Recorder | None = None,
    ) -> None:
        if type(transition_index) is not int or transition_index < 0:
            raise UsageError(f"transition_index is {transition_index!r}, but must be a whole number from 0")
        if runtime is not None and not callable(runtime):
            raise UsageError("runtime must be a function of (meta, effect) that returns the runtime")
        self.machine = machine
        self.execution_id = execution_id
        self._execute_action = execute_action
        self._wait_for_event = wait_for_event
        self._runtime = runtime
        self._index = transition_index
        self._now = now
        self._deps = deps
        self._recorder = recorder
        self._latest: Snapshot | None = None
        self._is_executing = False
        # Whether `wait_for_event` has given a release on the word of `release_ready` alone.
        self._has_guessed = False

    @property
    def next_transition_index(self) -> int:
        """The next transition's number. Save it with each snapshot, even one with no effects, and resume with it."""
        return self._index

    async def prepare(self, input: Any = None) -> None:
        """Before `initial_transition`, let an adapter that replays record the time and what functions answer.

        Args:
            input: The input that `initial_transition` will get.

        Raises:
            DataError: The input is invalid.
            TransitionError: A guard, expression or assignment raised.
        """
        if self._recorder:
            await self._recorder.prepare(self.machine, None, input, self._index)

    def initial_transition(self, input: Any = None) -> tuple[Snapshot, list[DurableEffect]]:
        """Enter the chart's initial state. No effect runs yet.

        Args:
            input: The chart's input, as JSON data.

        Returns:
            The first snapshot, and the effects for `execute_effects`.

        Raises:
            DataError: The input is invalid.
            TransitionError: A guard, expression or assignment raised.
            UsageError: The host replays, and `prepare` was not awaited.
        """
        if self._recorder:
            return self._tagged(*self._recorder.transition(self.machine, None, input))
        return self._tagged(*self.machine.initial_transition(input, self._time(), self._deps, self.execution_id))

    def transition(self, snapshot: Snapshot, event: AnyEvent) -> tuple[Snapshot, list[DurableEffect]]:
        """Apply one event. No effect runs yet.

        Args:
            snapshot: The latest snapshot.
            event: What `wait_for_event` gave.

        Returns:
            The next snapshot, and the effects for `execute_effects`.

        Raises:
            DataError: The event is invalid.
            TransitionError: A guard, expression or assignment raised.
            UsageError: The host replays, and this is not the event that `wait_for_event` gave.
        """
        if self._recorder:
            return self._tagged(*self._recorder.transition(self.machine, snapshot, event))
        if self._has_guessed and self._latest is None and event == {"type": RELEASE} and not snapshot.release:
            # This takes no index, so the ids stay those of an execution that was never resumed.
            logger.warning("wait_for_event() went by another instance's snapshot; after a resume, pass it this one")
            self._latest = snapshot
            release_ready.set(None)
            return snapshot, []
        return self._tagged(*self.machine.transition(snapshot, event, self._time(), self._deps, self.execution_id))

    def _time(self) -> int | None:
        return self._now() if self._now else None

    def _tagged(self, snapshot: Snapshot, effects: list[Effect]) -> tuple[Snapshot, list[DurableEffect]]:
        index, prefix = self._index, "" if self.execution_id is None else f"{self.execution_id}:"
        self._index, self._latest = index + 1, snapshot
        release_ready.set(None)  # The next execution to resume may be another instance's.
        return snapshot, [
            DurableEffect(f"{index}:{position}", index, position, f"{prefix}{index}:{position}", effect)
            for position, effect in enumerate(effects)
        ]

    @checks_arguments
    async def execute_effects(self, effects: Iterable[DurableEffect]) -> None:
        """Hand effects to the host's callbacks, each once the one before it has been accepted.

        Args:
            effects: The effects of one transition, in their order.

        Raises:
            UnsupportedOperationError: The runtime has no operation for an effect.
            UsageError: An earlier call is still running.
        """
        if self._is_executing:
            raise UsageError("execute_effects is running already; await it before calling it again")
        self._is_executing = True
        try:
            for each in effects:
                await self._execute(each)
        finally:
            self._is_executing = False

    async def _execute(self, tagged: DurableEffect) -> None:
        effect = tagged.effect
        meta = EffectMeta(tagged.id, tagged.transition_index, tagged.effect_index, tagged.idempotency_key)
        if isinstance(effect, Action | StartActor):
            effect.deps, effect.effect = (
                self._deps,
                attempt_info(NoSteps(), meta.id, meta.idempotency_key, 1, self.execution_id),
            )
        runtime = await awaited(self._runtime(meta, effect)) if self._runtime else None
        if isinstance(effect, Action):
            await awaited(self._execute_action(effect, meta, runtime))
            return
        operation = operation_of(runtime, effect.kind)
        if operation is None:
            raise UnsupportedOperationError(f"effect {meta.id} needs {effect.kind}, which this host's runtime lacks")
        await awaited(operation(effect))

    @checks_arguments
    async def wait_for_event(self, snapshot: Snapshot | None = None) -> str | Event:
        """Wait for the event to apply next.

        Args:
            snapshot: After a resume, the saved snapshot. The default is the latest that this execution made.

        Returns:
            The event that releases a deferred one, if there is one, or else the host's next event. After a resume
            with no `snapshot`, it goes by the one that the machine last restored or made in this thread or task.

        Raises:
            UsageError: There was no transition yet, or a host that replays needs `snapshot`.
        """
        if self._index == 0:
            raise UsageError("there is nothing to wait for before the initial transition")
        latest = snapshot or self._latest
        if self._recorder and latest is None:
            raise UsageError("after a resume, pass the saved snapshot to wait_for_event")
        if latest is None and release_ready.get() is self.machine:
            self._has_guessed = True
            return {"type": RELEASE}
        meta = WaitMeta(f"event:{self._index - 1}", self._index - 1)
        while True:
            event: str | Event = (latest and latest.release) or await awaited(self._wait_for_event(meta))
            if not self._recorder or await self._recorder.prepare(self.machine, latest, event, self._index):
                return event

    async def run(self, input: Any = None) -> Any:
        """Run a fresh execution from its start to its end.

        Args:
            input: The chart's input, as JSON data.

        Returns:
            The chart's output.

        Raises:
            Failure: The machine ended with an error.
            DurableExecutionCancelledError: The machine was stopped.
            DurableExecutionResumeError: The execution has made a transition already.
        """
        if self._index:
            raise DurableExecutionResumeError(
                "run() only starts a fresh execution; resume with the saved snapshot and the explicit loop"
            )
        await self.prepare(input)
        snapshot, effects = self.initial_transition(input)
        await self.execute_effects(effects)
        while snapshot.status == "active":
            snapshot, effects = self.transition(snapshot, await self.wait_for_event())
            await self.execute_effects(effects)
        return output_of(snapshot)


def create_durable(
    machine: Machine,
    *,
    execute_action: Callable[[Action, EffectMeta, Any], Any],
    wait_for_event: Callable[[WaitMeta], Any],
    runtime: Callable[[EffectMeta, Effect], Any] | None = None,
    transition_index: int = 0,
    execution_id: str | None = None,
    now: Callable[[], int] | None = None,
    deps: Any = None,
    recorder: Recorder | None = None,
) -> Durable:
    """Drive a machine with a host's callbacks. All of them but `now` may be async.

    Args:
        machine: The machine to run.
        execute_action: Called with `(action, meta, runtime)` for each action. `action.execute()` calls its
            function.
        wait_for_event: Called with a `WaitMeta`, and gives the next event.
        runtime: Called with `(meta, effect)`, and gives an object or a mapping of operations. Each is named after a
            kind of effect, such as `schedule_timer`, and takes the effect.
        transition_index: To resume, the `next_transition_index` that was saved with the snapshot.
        execution_id: Begins every idempotency key, so that two executions do not share keys.
        now: Gives the time of the next transition, in milliseconds since 1970. It has to give the same in a replay.
        deps: What functions get as their `deps` parameter.
        recorder: Makes the transitions on a host that replays. It comes from that host's `create_adapter`.

    Returns:
        One execution. Await its `run(input)`, or drive it with the explicit loop.

    Raises:
        UsageError: `transition_index` is not a whole number from 0, or `runtime` cannot be called.

    Example:
        ```python
        durable = create_durable(
            machine,
            execute_action=lambda action, meta, runtime: action.execute(),
            wait_for_event=lambda meta: queue.get(),
        )
        output = await durable.run({"cents": 500})
        ```
    """
    return Durable(
        machine,
        execute_action=execute_action,
        wait_for_event=wait_for_event,
        runtime=runtime,
        transition_index=transition_index,
        execution_id=execution_id,
        now=now,
        deps=deps,
        recorder=recorder,
    )
