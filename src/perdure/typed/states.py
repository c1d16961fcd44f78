"""A state of a typed chart, with the calls that declare what is inside it and what leads out of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import date
from types import NoneType
from typing import Any, Concatenate, Unpack, overload

from perdure.chart.data import kind_name
from perdure.chart.durations import Duration, milliseconds
from perdure.chart.records import event_type, is_model
from perdure.core.machine import Machine
from perdure.typed.actions import Eventless, StateActions, Transition
from perdure.typed.document import Draft, Node, Part, refuse, refusing_bad_data
from perdure.typed.invokes import EachDecorator, Failing, FanOut, Invoke, InvokeDecorator, Item
from perdure.typed.signatures import Context, EachOptions, Event, InvokeOptions, OfContext, Result, StateOptions
from perdure.typed.transitions import Target, Targets, TransitionOptions, When, WhenEventless, declare, reference


def _expect_chart(chart: Any) -> Machine:
    if not isinstance(chart, Machine):
        refuse(f"expected a chart, not {kind_name(chart)}", "a function is run with invoke() or invoke_each()")
    return chart


class State(Target[Context], Failing[Context]):
    """A state of a `Chart`, made by the chart or by the state around it.

    The calls that declare a transition take these arguments, and return the transition for its actions to be added.
    Transitions on the same event are tried in the order in which they were declared.

    - `to`: the target, or several in parallel regions. With none, the state is not left.
    - `when`: a guard. It is a function of the context and the event, or a state's `is_active`.
    - `reenter`: whether a transition to this state, or to one inside it, leaves it and enters it again.
    - `description` and `meta`: notes for readers and tools.

    A mistake raises a `ChartError` that names its line: at once, or else when the chart is first used.
    """

    def __init__(self, draft: Draft, node: Node, id: str, path: str, default_id: str) -> None:
        self._draft, self._node, self._id, self._default_id = draft, node, id, default_id
        self._state, self.path = self, path

    def _child(self, name: str, options: Mapping[str, Any], **members: Any) -> State[Context]:
        self._draft.check_open()
        if not isinstance(name, str) or name in self._node.get("states", ()):
            refuse(f"{name!r:.60} is " + ("a state here already" if isinstance(name, str) else "not a name"))
        node = self._node.setdefault("states", {})[name] = Node(**members, **options)
        default_id, path = f"{self._default_id}.{name}", f"{self.path}.{name}" if self.path else name
        child = State[Context](self._draft, node, node.get("id", default_id), path, default_id)
        if members.get("type") != "history" and self._node.get("type") != "parallel":
            self._node.setdefault("initial", reference(self._draft, child))
        return child

    def _part(self, word: str) -> Part:
        return Part(self._draft, f"{self.path}:{word}")

    def _type_of(self, event: Any) -> str:
        if isinstance(event, str):
            return event
        if not is_model(event):
            refuse(f"expected an event's class or type, not {event!r:.60}", "use a pydantic model, a dataclass or text")
        with refusing_bad_data():
            type = event_type(event)
        if self._draft.types.events.setdefault(type, event) is not event:
            refuse(f"two classes have the event type {type!r}", "rename one, or give it a class variable 'type'")
        return type

    def state(self, name: str, **options: Unpack[StateOptions]) -> State[Context]:
        """Add a state inside this one. The first is the initial state, unless `initial` says otherwise.

        Args:
            name: Its name among its siblings.
            **options: `tags`, `description`, `meta`, and an `id` that stays the same if the state is moved.
        """
        return self._child(name, options)

    def parallel(self, name: str, **options: Unpack[StateOptions]) -> State[Context]:
        """Add a state whose own states are regions, which are all active together. The arguments are as for `state`."""
        return self._child(name, options, type="parallel")

    def final(
        self, name: str, *, output: OfContext[Context, object] | None = None, **options: Unpack[StateOptions]
    ) -> State[Context]:
        """Add a state that completes this one. At the top of the chart, it ends the instance.

        Args:
            name: Its name among its siblings.
            output: Gives the result: that of the instance, or what this state's `done` gets.
            **options: As for `state`.
        """
        use = None if output is None else self._part(name).use(output, "value", "output")
        return self._child(name, options, type="final", output=use)

    def choice(self, name: str, **options: Unpack[StateOptions]) -> State[Context]:
        """Add a state that is left at once, by the first of its `always` transitions that holds. One must hold."""
        return self._child(name, options, type="choice")

    def history(
        self, name: str, *, deep: bool = False, default: State[Context] | None = None, id: str | None = None
    ) -> State[Context]:
        """Add a target that returns to where this state was when it was last left.

        Args:
            name: Its name among its siblings.
            deep: Whether the states nested further down are restored too.
            default: Where it leads if this state has not been left before. By default the initial state.
            id: As for `state`.
        """
        target = None if default is None else reference(self._draft, default)
        return self._child(name, {"id": id}, type="history", history="deep" if deep else "shallow", target=target)

    def initial(self, *, to: Targets[Context]) -> Eventless[Context]:
        """Say where this state begins, in place of its first state. Returns that transition, for its actions."""
        if isinstance(self._node.get("initial"), Node):
            refuse("this state has an initial transition already")
        part, self._node["initial"] = declare(self, "initial", None, to, None, {})
        return Eventless(part, self._node["initial"])

    @property
    def entry(self) -> StateActions[Context]:
        """What happens when the state is entered: `@paid.entry` over an action, or `paid.entry.emit(Paid())`."""
        return StateActions(self._part("entry"), self._node, "entry", "entry")

    @property
    def exit(self) -> StateActions[Context]:
        """What happens when the state is left. It is used as `entry` is."""
        return StateActions(self._part("exit"), self._node, "exit", "entry")

    @overload
    def on(
        self,
        event: type[Event],
        *,
        to: Targets[Context] = None,
        when: When[Context, Event] = None,
        **options: Unpack[TransitionOptions],
    ) -> Transition[Context, Event]: ...
    @overload
    def on(
        self,
        event: str,
        *,
        to: Targets[Context] = None,
        when: When[Context, Any] = None,
        **options: Unpack[TransitionOptions],
    ) -> Transition[Context, Any]: ...
    def on(self, event: Any, *, to: Any = None, when: Any = None, **options: Any) -> Transition[Context, Any]:
        """Take a transition on an event.

        Args:
            event: A pydantic model or a dataclass, which then validates every such event. Or a type as text, or a
                wildcard such as `"*"` or `"mouse.*"`.

        Example:
            ```python
            @waiting.on(Pay, to=paying, when=is_positive)
            def note_total(context: Order, event: Pay) -> None:
                context.total = event.amount
            ```
        """
        type = self._type_of(event)
        part, node = declare(self, type, event if is_model(event) else None, to, when, options)
        self._node.setdefault("on", {}).setdefault(type, []).append(node)
        return Transition(part, node)

    def on_spawned(
        self,
        id: str = "*",
        *,
        to: Targets[Context] = None,
        when: When[Context, Any] = None,
        **options: Unpack[TransitionOptions],
    ) -> Transition[Context, Any]:
        """Take a transition when the actor that was spawned with `id`, or any actor, has succeeded.

        Its functions are given the output, as their annotation says. The state's `error` takes a failure.
        """
        return self.on(f"xstate.done.actor.{id}", to=to, when=when, **options)

    def defer(self, *events: type | str) -> None:
        """Keep these events, given as for `on`, while this state does not take them, and offer them again later."""
        self._draft.check_open()
        self._node["defer"] = sorted({*self._node.get("defer", ()), *map(self._type_of, events)})

    def always(
        self, *, to: Targets[Context] = None, when: WhenEventless[Context] = None, **options: Unpack[TransitionOptions]
    ) -> Eventless[Context]:
        """Take a transition with no event, as soon as its guard holds."""
        key = "choice" if self._node.get("type") == "choice" else "always"
        return Eventless(*self._transition(key, "always", to, when, options))

    def after(
        self,
        delay: Duration | OfContext[Context, Duration],
        *,
        to: Targets[Context] = None,
        when: WhenEventless[Context] = None,
        **options: Unpack[TransitionOptions],
    ) -> Eventless[Context]:
        """Take a transition once the state has been active for a time.

        Args:
            delay: Milliseconds, a `timedelta`, text such as `"30 days"`, or a function that is asked on entry.
        """
        if callable(delay):
            part, node = declare(self, "after", NoneType, to, when, options)
            return self._timer(part.use(delay, "delay", "delay"), part, node)
        with refusing_bad_data():
            length = milliseconds(delay)
        key = delay.strip() if isinstance(delay, str) and not delay.lstrip().startswith("p") else str(length)
        return self._timer(key, *declare(self, f"after {key}", NoneType, to, when, options))

    def at(
        self,
        deadline: OfContext[Context, date | int | None],
        *,
        to: Targets[Context] = None,
        when: WhenEventless[Context] = None,
        **options: Unpack[TransitionOptions],
    ) -> Eventless[Context]:
        """Take a transition at a moment that the context says. The timer moves when an update changes that moment.

        Args:
            deadline: Gives a `datetime` with a time zone, a `date` for midnight UTC, epoch milliseconds, or `None`.
        """
        part, node = declare(self, "at", NoneType, to, when, options)
        return self._timer(part.use(deadline, "deadline", "deadline"), part, node)

    def _timer(self, key: Any, part: Part, node: Node) -> Eventless[Context]:
        self._node.setdefault("after", {}).setdefault(key, []).append(node)
        return Eventless(part, node)

    def done(
        self, *, to: Targets[Context] = None, when: When[Context, Any] = None, **options: Unpack[TransitionOptions]
    ) -> Transition[Context, Any]:
        """Take a transition when this state, or each of its regions, has reached a final state."""
        return Transition(*self._transition("onDone", "done", to, when, options))

    @overload
    def invoke(
        self, function: Invoke[Context, Result], /, **options: Unpack[InvokeOptions]
    ) -> Invoke[Context, Result]: ...
    @overload
    def invoke(
        self, function: Callable[Concatenate[Context, ...], Awaitable[Result]], /, **options: Unpack[InvokeOptions]
    ) -> Invoke[Context, Result]: ...
    @overload
    def invoke(
        self, function: Callable[Concatenate[Context, ...], Result], /, **options: Unpack[InvokeOptions]
    ) -> Invoke[Context, Result]: ...
    @overload
    def invoke(self, /, **options: Unpack[InvokeOptions]) -> InvokeDecorator[Context]: ...
    def invoke(self, function: Any = None, /, **options: Any) -> Any:
        """Run a function while the state is active. It serves as a decorator too, with or without options.

        Args:
            function: A plain or async function of the context as it was on entry, and of `effect` if it asks.
            **options: `retry`, the `timeout` of each attempt, `settle`, `id` and `description`.

        Returns:
            The invoke, whose `done` and `error` declare what follows. Calling it calls the function.

        Example:
            ```python
            @paying.invoke(retry=3)
            async def charge(context: Order, effect: perdure.EffectInfo) -> Charge: ...

            charge.done(to=paid)
            ```
        """
        if isinstance(function, Machine):
            refuse("expected a function, not a chart", "use invoke_child()")
        decorator = InvokeDecorator(self, options)
        return decorator if function is None else decorator(function)

    def invoke_each(
        self, items: OfContext[Context, Iterable[Item]], /, **options: Unpack[EachOptions]
    ) -> EachDecorator[Context, Item]:
        """A decorator that runs a function of the context and an item, once for each item.

        Args:
            items: Gives the items, on entry.
            **options: How many run at a time, as `concurrency`, and those of `invoke`.
        """
        return EachDecorator(self, items, options)

    def invoke_child(
        self, chart: Machine, /, *, input: OfContext[Context, object] | None = None, **options: Unpack[InvokeOptions]
    ) -> Invoke[Context, Any]:
        """Run another chart as a child while the state is active. Its output is read as a handler's annotation says.

        Args:
            chart: A `Chart`, or a machine from `load`.
            input: Gives the child's input.
            **options: As for `invoke`.
        """
        return Invoke(self, _expect_chart(chart), None, input, options)

    def invoke_children(
        self, chart: Machine, /, *, each: OfContext[Context, Iterable[object]], **options: Unpack[EachOptions]
    ) -> FanOut[Context, Any]:
        """Run one child for each of several inputs.

        Args:
            chart: A `Chart`, or a machine from `load`.
            each: Gives the inputs.
            **options: As for `invoke_each`.
        """
        return FanOut(self, _expect_chart(chart), each, None, options)
