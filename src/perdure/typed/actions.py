"""What a transition does, and what a state does when it is entered or left."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, Unpack, overload

from perdure.chart.durations import Duration
from perdure.chart.records import AnyEvent, is_model
from perdure.chart.writing import as_event
from perdure.core.machine import Machine
from perdure.typed.calling import Output, Role
from perdure.typed.document import Node, Part, refusing_bad_data
from perdure.typed.signatures import (
    AttemptOptions,
    Context,
    Effectful,
    Event,
    Function,
    Rest,
    Result,
    TakesDeps,
    TakesNow,
)

More = ParamSpec("More")


class Actions(Generic[Context, *Rest, Event]):
    """A list of actions, which run in the order in which they are added. Each call returns the list, for the next.

    Wherever an event, an id or a delay is given, a function of the context and the event may stand for it.
    """

    def __init__(self, part: Part, node: Node, key: str = "actions", role: Role = "action") -> None:
        self._part, self._node, self._key, self._role = part, node, key, role

    def _add(self, action: Node, is_first: bool = False) -> Self:
        self._part.draft.check_open()
        actions = self._node.setdefault(self._key, [])
        actions.insert(0 if is_first else len(actions), action)
        return self

    def _assignment(self, function: Any) -> Node:
        return Node(type="@xstate.assign", context=self._part.use(function, "update", "update"))

    def _value(self, value: Any, label: str, role: Role = "value") -> Any:
        return self._part.use(value, role, label) if callable(value) else value

    def _event(self, event: Any, label: str) -> Any:
        if callable(event) and not is_model(event):
            return self._part.use(event, "event", label)
        with refusing_bad_data():
            return as_event(event)

    def _post(self, type: str, label: str, event: Any, after: Any, id: Any, to: Any = None) -> Self:
        delay, id = self._value(after, f"{label}.after", "delay"), self._value(id, f"{label}.id")
        return self._add(Node(type=type, event=self._event(event, label), to=to, delay=delay, id=id))

    def update(self, function: Function[Context, *Rest, Context | None, Event]) -> Self:
        """Change the context, inside the transition.

        Args:
            function: Changes the draft of the context that it is given, or returns a new context. It must not be
                async, and must have no other effect, since it may be called more than once.
        """
        return self._add(self._assignment(function))

    def action(self, function: Effectful[Context, *Rest, Event], **options: Unpack[AttemptOptions]) -> Self:
        """Call a function once the transition is committed, at least once.

        Args:
            function: A plain or async function. It sees the context as it was at this place in the transition.
            **options: `retry` and `timeout`, in place of the host's.
        """
        return self._add(Node(type=self._part.use(function, self._role, "action"), **options))

    def raise_event(
        self,
        event: AnyEvent | Function[Context, *Rest, AnyEvent, Event],
        *,
        after: Duration | Function[Context, *Rest, Duration, Event] | None = None,
        id: str | Function[Context, *Rest, str, Event] | None = None,
    ) -> Self:
        """Give this instance an event: within the same transition, or after a delay.

        Args:
            event: A model, a type or a mapping.
            after: The delay, if any.
            id: A name by which `cancel` can withdraw a delayed event.
        """
        return self._post("@xstate.raise", "raise", event, after, id)

    def send(
        self,
        instance: str | Function[Context, *Rest, object, Event],
        event: AnyEvent | Function[Context, *Rest, AnyEvent, Event],
        *,
        after: Duration | Function[Context, *Rest, Duration, Event] | None = None,
        id: str | Function[Context, *Rest, str, Event] | None = None,
    ) -> Self:
        """Send an event to the instance whose id is `instance`. The other arguments are those of `raise_event`."""
        return self._post("@perdure.send", "send", event, after, id, {"instance": self._value(instance, "send.to")})

    def send_parent(
        self,
        event: AnyEvent | Function[Context, *Rest, AnyEvent, Event],
        *,
        after: Duration | Function[Context, *Rest, Duration, Event] | None = None,
        id: str | Function[Context, *Rest, str, Event] | None = None,
    ) -> Self:
        """Send an event to the instance that started this one. The arguments are those of `raise_event`."""
        return self._post("@perdure.send", "send_parent", event, after, id, "parent")

    def send_child(
        self,
        child: str | Function[Context, *Rest, object, Event],
        event: AnyEvent | Function[Context, *Rest, AnyEvent, Event],
        *,
        after: Duration | Function[Context, *Rest, Duration, Event] | None = None,
        id: str | Function[Context, *Rest, str, Event] | None = None,
    ) -> Self:
        """Send an event to the child whose invoke or spawn has the id `child`. The rest is as for `raise_event`."""
        to = {"child": self._value(child, "send_child.to")}
        return self._post("@perdure.send", "send_child", event, after, id, to)

    def cancel(self, id: str | Function[Context, *Rest, str, Event]) -> Self:
        """Withdraw the delayed event that was raised or sent with this `id`, if it has not come yet."""
        return self._add(Node(type="@xstate.cancel", id=self._value(id, "cancel")))

    def emit(self, event: AnyEvent | Function[Context, *Rest, AnyEvent, Event]) -> Self:
        """Publish `event`, a model, a type or a mapping, to whoever listens outside the chart."""
        return self._add(Node(type="@xstate.emit", event=self._event(event, "emit")))

    def log(self, message: str | Function[Context, *Rest, object, Event]) -> Self:
        """Write `message` to the `perdure` logger, once the transition is committed."""
        return self._add(Node(type="@xstate.log", args=[self._value(message, "log")]))

    def spawn(
        self,
        actor: Machine | Callable[Concatenate[Context, ...], object],
        *,
        id: str | Function[Context, *Rest, object, Event] | None = None,
        input: Function[Context, *Rest, object, Event] | None = None,
        detached: bool = False,
        **options: Unpack[AttemptOptions],
    ) -> Self:
        """Start a child or a function that belongs to no state. `State.on_spawned` takes its result.

        Args:
            actor: A chart, or a function as `State.invoke` takes it.
            id: Its id. By default a new one.
            input: Gives a child's input, or a function's parameter `input`.
            detached: Whether it outlives this instance.
            **options: `retry` and `timeout`, in place of the host's.
        """
        src = self._part.use(actor, "actor", "spawn")
        id, given = self._value(id, "spawn.id"), self._value(input, "input")
        if isinstance(id, str):
            self._part.draft.outputs.append((id, src, Output(None)))
        return self._add(Node(type="@perdure.spawn", src=src, id=id, input=given, detached=detached or None, **options))

    def stop(self, id: str | Function[Context, *Rest, object, Event]) -> Self:
        """Stop the child or function that was spawned with this `id`, if it is running."""
        return self._add(Node(type="@perdure.stop", id=self._value(id, "stop")))


class Transition(Actions[Context, Event, Event], Generic[Context, Event]):
    """A transition on an event or a result. As a decorator it takes an update, which runs before its actions."""

    @overload
    def __call__(
        self, function: Callable[Concatenate[Context, Event, More], Result], /
    ) -> Callable[Concatenate[Context, Event, More], Result]: ...
    @overload
    def __call__(self, function: Callable[[Context], Result], /) -> Callable[[Context], Result]: ...
    @overload
    def __call__(self, function: TakesNow[Context, Result], /) -> TakesNow[Context, Result]: ...
    @overload
    def __call__(self, function: TakesDeps[Context, Result], /) -> TakesDeps[Context, Result]: ...
    def __call__(self, function: Any, /) -> Any:
        self._add(self._assignment(function), is_first=True)
        return function


class Eventless(Actions[Context, None], Generic[Context]):
    """A transition on a timer or a condition. As a decorator it takes an update, which runs before its actions."""

    @overload
    def __call__(self, function: Callable[[Context], Result], /) -> Callable[[Context], Result]: ...
    @overload
    def __call__(self, function: TakesNow[Context, Result], /) -> TakesNow[Context, Result]: ...
    @overload
    def __call__(self, function: TakesDeps[Context, Result], /) -> TakesDeps[Context, Result]: ...
    def __call__(self, function: Any, /) -> Any:
        self._add(self._assignment(function), is_first=True)
        return function


class ActionDecorator(Generic[Context]):
    def __init__(self, actions: Actions[Context, None], options: Mapping[str, Any]) -> None:
        self._actions, self._options = actions, options

    def __call__(
        self, function: Callable[Concatenate[Context, More], Result], /
    ) -> Callable[Concatenate[Context, More], Result]:
        self._actions.action(function, **self._options)
        return function


class StateActions(Actions[Context, None], Generic[Context]):
    """A state's entry or exit. As a decorator it takes an action, with or without `retry` and `timeout`."""

    @overload
    def __call__(
        self, function: Callable[Concatenate[Context, More], Result], /
    ) -> Callable[Concatenate[Context, More], Result]: ...
    @overload
    def __call__(self, /, **options: Unpack[AttemptOptions]) -> ActionDecorator[Context]: ...
    def __call__(self, function: Any = None, /, **options: Any) -> Any:
        decorator = ActionDecorator(self, options)
        return decorator if function is None else decorator(function)
