"""What a transition asks its host to do. Effects are data, and can be written as JSON and run elsewhere."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, get_args

from perdure.chart.data import Event, dumps, output_data
from perdure.core.calling import Callee, failure_data
from perdure.core.effect_info import EffectInfo
from perdure.errors import DataError, UsageError
from perdure.logs import logger, one_line

LOG = "xstate.log"

_LOCAL = {"local": True}


class _Serialisable:
    __slots__ = ()
    kind: ClassVar[str]

    def to_json(self) -> dict[str, Any]:
        """Plain data, which `Machine.restore_effect` turns back into this effect."""
        return {"kind": self.kind, **{name: getattr(self, name) for name in _STORED[self.kind]}}


class _Call(_Serialisable):
    __slots__ = ()
    effect: EffectInfo | None

    @property
    def instance_id(self) -> str | None:
        """The id of its instance, once a host runs it."""
        return self.effect.instance_id if self.effect else None


@dataclass(slots=True)
class Action(_Call):
    """The effect that calls a named action.

    Attributes:
        type: The action's name.
        args: Its arguments by position.
        params: Its arguments by name.
        context: The context as it was at the action's place in the transition.
        event: The event that was being handled there.
        input: The machine's input.
        now: The time of the transition in epoch milliseconds, if it was given.
        retry: The settings of `Retry` that the chart overrides for this action.
    """

    kind: ClassVar[str] = "action"

    type: str
    args: Sequence[Any]
    params: Any
    context: dict[str, Any]
    event: Event
    input: Any = None
    now: int | None = None
    retry: Mapping[str, Any] | None = None
    callee: Callee | None = field(default=None, repr=False, compare=False, metadata=_LOCAL)
    deps: Any = field(default=None, repr=False, compare=False, metadata=_LOCAL)
    effect: EffectInfo | None = field(default=None, repr=False, compare=False, metadata=_LOCAL)

    def execute(self, runtime: Any = None) -> Any:
        """Call the bound function once. What it raises passes through.

        Args:
            runtime: Not used. A host's `execute_action` may pass on the one that it was given.

        Returns:
            What the function returns, which is awaitable if the function is async.

        Raises:
            UsageError: No function is bound to the action.
        """
        callee = self.callee
        if callee is None:
            raise UsageError(f"no function is bound to the action {self.type!r}")
        if callee.bare is not None:
            function = callee.bare
            return function()
        return callee.call(self.args, self.params, self)


@dataclass(slots=True)
class StartActor(_Call):
    """The effect that runs a function or a child machine. The chart gets `done(output)` or `failed(error)` at its end.

    Attributes:
        id: The id of the invoke or spawn. For an item of a fan-out it is `id[0]`.
        token: Tells apart the actors that have had this id.
        src: The name of the function or machine.
        input: The actor's input.
        context: The context as it was when the actor was started.
        event: The event that was being handled then.
        now: The time of the transition in epoch milliseconds, if it was given.
        retry: The settings of `Retry` that the chart overrides for this actor.
        detached: Whether the actor outlives its machine.
        settle: Whether an attempt that runs past its time limit fails only once its function has ended.
    """

    kind: ClassVar[str] = "start_actor"

    id: str
    token: int
    src: str
    input: Any
    context: dict[str, Any]
    event: Event
    now: int | None = None
    retry: Mapping[str, Any] | None = None
    detached: bool = False
    settle: bool = False
    callee: Callee | None = field(default=None, repr=False, compare=False, metadata=_LOCAL)
    deps: Any = field(default=None, repr=False, compare=False, metadata=_LOCAL)
    effect: EffectInfo | None = field(default=None, repr=False, compare=False, metadata=_LOCAL)

    def execute(self, runtime: Any = None) -> Any:
        """Call the bound function once. What it raises passes through.

        Args:
            runtime: Not used. It is accepted so that the call is the same as for an `Action`.

        Returns:
            What the function returns, which is awaitable if the function is async.

        Raises:
            UsageError: No function is bound to `src`, as when it names a child machine.
        """
        if self.callee is None:
            raise UsageError(f"no function is bound to the actor {self.src!r}")
        return self.callee.call((), {}, self)

    def output(self, result: Any) -> Any:
        """Turn what `execute` returned into the data that `done` takes.

        Raises:
            DataError: It cannot be stored. The function has run, so this is no reason to run it again.
        """
        return output_data(result, "output", self.callee and self.callee.annotations.get("return"))

    def done(self, output: Any) -> Event:
        """Make the event that tells the chart that this actor has succeeded.

        Args:
            output: What the function returned. The chart sees its JSON data as `event.output`.
        """
        with suppress(DataError):  # The transition refuses it, unless the host's own encoding has mended it by then.
            output = self.output(output)
        return done_event(self.id, self.token, output)

    def failed(self, error: Mapping[str, Any] | BaseException) -> Event:
        """Make the event that tells the chart that this actor has failed for good.

        Args:
            error: An exception, or a mapping with `type`, `message` and `data`, which the chart sees as `event.error`.
        """
        return error_event(self.id, self.token, failure_data(error) if isinstance(error, BaseException) else error)


@dataclass(slots=True)
class StopActor(_Serialisable):
    """The effect that stops an actor whose result is no longer wanted.

    Attributes:
        id: The `id` of its `StartActor`.
        token: The `token` of its `StartActor`.
        src: The name of its function or machine.
        settle: Whether later effects wait until the actor's running attempt has ended.
    """

    kind: ClassVar[str] = "stop_actor"

    id: str
    token: int
    src: str
    settle: bool = False


@dataclass(slots=True)
class Send(_Serialisable):
    """The effect that delivers an event to another instance.

    Attributes:
        to: The kind of receiver.
        target: The id of the child or the instance. It is `None` for the parent.
        event: The event to deliver.
        token: For a child, its `StartActor`'s token, which tells apart children that have had the same id.
    """

    kind: ClassVar[str] = "send_event"

    to: Literal["parent", "child", "instance"]
    target: str | None
    event: Event
    token: int | None = None


@dataclass(slots=True)
class Emit(_Serialisable):
    """The effect that publishes an event to whoever listens outside the chart.

    Attributes:
        event: The event to publish.
    """

    kind: ClassVar[str] = "emit_event"

    event: Event


@dataclass(slots=True)
class ScheduleTimer(_Serialisable):
    """The effect that sets a timer. When it fires, the host gives the chart `event`.

    Attributes:
        id: The timer's id.
        token: Tells apart the timers that have had this id.
        delay: The milliseconds until it fires.
        due: That moment in epoch milliseconds, if the transition was given the time.
    """

    kind: ClassVar[str] = "schedule_timer"

    id: str
    token: int
    delay: int
    due: int | None

    @property
    def event(self) -> Event:
        """The event to apply when the timer fires. The chart ignores it if the timer was cancelled."""
        return {"type": self.id, "token": self.token}


@dataclass(slots=True)
class CancelTimer(_Serialisable):
    """The effect that cancels a timer. It is harmless if the timer fires all the same.

    Attributes:
        id: The `id` of its `ScheduleTimer`.
        token: The `token` of its `ScheduleTimer`.
    """

    kind: ClassVar[str] = "cancel_timer"

    id: str
    token: int


Effect = Action | StartActor | StopActor | Send | Emit | ScheduleTimer | CancelTimer

EFFECT_TYPES: dict[str, Any] = {each.kind: each for each in get_args(Effect)}
_STORED = {
    kind: tuple(each.name for each in fields(effect) if not each.metadata) for kind, effect in EFFECT_TYPES.items()
}


def done_event(actor: str, token: int, output: Any) -> Event:
    return {"type": f"xstate.done.actor.{actor}", "output": output, "token": token}


def error_event(actor: str, token: int, error: Mapping[str, Any]) -> Event:
    return {"type": f"xstate.error.actor.{actor}", "error": dict(error), "token": token}


def _log(*values: Any) -> None:
    logger.info("%s", one_line(" ".join(value if isinstance(value, str) else dumps(value) for value in values)))


LOG_CALLEE = Callee(_log)
