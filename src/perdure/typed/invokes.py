"""A function or a child that runs while a state is active, and the transitions on its result."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import update_wrapper
from typing import Any, Concatenate, Generic, TypeVar, Unpack, overload

from perdure.chart.data import kind_name
from perdure.chart.durations import Duration
from perdure.core.calling import class_name
from perdure.core.machine import Machine
from perdure.errors import Failure
from perdure.typed.actions import Eventless, Transition
from perdure.typed.calling import Output, StoredFailure
from perdure.typed.document import Node, Part, Use, refuse
from perdure.typed.signatures import Context, Result
from perdure.typed.transitions import Target, Targets, TransitionOptions, When, WhenEventless, declare

Item = TypeVar("Item")
Failed = TypeVar("Failed", bound=Failure)


class Failing(Generic[Context]):
    """An invoke, or a state with all the actors inside it."""

    _node: Node
    _state: Target[Context]
    # What comes before the word for a transition's trigger, in the place that names its functions.
    _prefix = ""

    def _transition(self, key: str, word: str, to: Any, when: Any, options: Mapping[str, Any]) -> tuple[Part, Node]:
        part, node = declare(self._state, self._prefix + word, None, to, when, options)
        self._node.setdefault(key, []).append(node)
        return part, node

    @overload
    def error(
        self,
        kind: type[Failed],
        *,
        to: Targets[Context] = None,
        when: When[Context, Failed] = None,
        **options: Unpack[TransitionOptions],
    ) -> Transition[Context, Failed]: ...
    @overload
    def error(
        self,
        kind: type[BaseException] | str | None = None,
        *,
        to: Targets[Context] = None,
        when: When[Context, Failure] = None,
        **options: Unpack[TransitionOptions],
    ) -> Transition[Context, Failure]: ...
    def error(self, kind: Any = None, *, to: Any = None, when: Any = None, **options: Any) -> Transition[Context, Any]:
        """Take a transition when an actor has failed for the last time. Its functions are given the `Failure`.

        Args:
            kind: An exception's class, which covers its subclasses, or a failure's `type`. By default any failure.
            to: The target, or several in parallel regions. With none, the state is not left.
            when: A guard.
            **options: `reenter`, `description` and `meta`.
        """
        if not (kind is None or isinstance(kind, str) or (isinstance(kind, type) and issubclass(kind, BaseException))):
            refuse(f"expected an exception's class or a failure's type, not {kind!r:.60}", "name the target with to=")
        name = kind.__name__ if isinstance(kind, type) else kind
        part, node = self._transition("onError", f"error.{name}" if name else "error", to, when, options)
        if name:
            in_full = class_name(kind) if isinstance(kind, type) else repr(kind)
            test = Use(_is_a(kind), "guard", f"error:{in_full}", given_name=f"error:{name}", identified_by=kind)
            node["guard"] = test if when is None else Node(type="xstate.and", params={"guards": [test, node["guard"]]})
        return Transition(part, node)


def _is_named(kind: type, name: str) -> bool:
    """A script's module is `__main__` in its own process, and has its file's name in another."""
    module, own = name.removesuffix(f".{kind.__qualname__}"), kind.__module__
    return module != name and (module == own or bool({module, own} & {"__main__", "__mp_main__"}))


def _is_a(kind: Any) -> Callable[[StoredFailure], bool]:
    """A failure that does not say its classes, such as a loaded child's, goes by the names of those known here."""

    def names(it: Any) -> set[str]:
        return {it} if isinstance(it, str) else {it.__name__}.union(*map(names, it.__subclasses__()))

    def is_a(event: StoredFailure) -> bool:
        if kind in (Exception, BaseException):
            return True
        if "classes" in event and isinstance(kind, type):
            return any(_is_named(kind, name) for name in event["classes"])
        return event["type"] in names(kind)

    return is_a


class Invoke(Failing[Context], Generic[Context, Result]):
    """An actor of a state. If it is a function, calling this calls the function.

    Attributes:
        id: The actor's id, as `send_child` takes it.
    """

    def __init__(self, state: Target[Context], actor: Any, each: Any, input: Any, options: Mapping[str, Any]) -> None:
        actor = actor._actor if isinstance(actor, Invoke) else actor
        invokes = state._node.get("invoke", [])
        if not isinstance(options.get("id", ""), str):
            refuse(f"an invoke's id must be text, not {kind_name(options['id'])}")
        self._state = state
        self._actor: Any = actor
        self.id: str = options.get("id", f"{len(invokes)}.{state._id}")
        part = Part(state._draft, ":".join([state.path, *([options["id"]] if "id" in options else [])]))
        src = part.use(actor, "actor" if each is None else "item", "invoke")
        name = options.get("id") or src.own_name or "invoke"
        self._prefix, part = f"{name}.", Part(state._draft, f"{state.path}:{name}")
        given = {key: part.use(it, "value", key) for key, it in (("each", each), ("input", input)) if it is not None}
        self._node = Node(src=src, **given, **options)
        self._output = Output(None, is_list=each is not None)
        state._node["invoke"] = [*invokes, self._node]
        state._draft.outputs.append((self.id, src, self._output))
        if not isinstance(actor, Machine):
            update_wrapper(self, actor, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._actor(*args, **kwargs)

    def done(
        self, *, to: Targets[Context] = None, when: When[Context, Result] = None, **options: Unpack[TransitionOptions]
    ) -> Transition[Context, Result]:
        """Take a transition when the actor has succeeded. Its functions are given the output.

        Args:
            to: The target, or several in parallel regions. With none, the state is not left.
            when: A guard.
            **options: `reenter`, `description` and `meta`.
        """
        return self._done(False, to, when, options)

    def _done(self, collects: bool, to: Any, when: Any, options: Mapping[str, Any]) -> Transition[Context, Any]:
        if "onDone" in self._node and collects != self._output.collects:
            refuse("a fan-out either stops at its first failure or collects them", "use only done() or only collect()")
        transition = self._transition("onDone", "done", to, when, options)
        if collects:
            self._output.collects, self._node["failures"] = True, "collect"
        return Transition(*transition)

    def timed_out(
        self,
        after: Duration,
        *,
        to: Targets[Context] = None,
        when: WhenEventless[Context] = None,
        **options: Unpack[TransitionOptions],
    ) -> Eventless[Context]:
        """Stop the actor and take a transition if all its attempts together take too long.

        Args:
            after: The limit. The invoke's own `timeout` is that of one attempt.
            to: The target, or several in parallel regions. With none, the state is not left.
            when: A guard.
            **options: `reenter`, `description` and `meta`.
        """
        node = self._node
        if "onTimeout" in node and node["timeout"] != after:
            refuse("an invoke has one time limit", "use the state's after() for another")
        if "onTimeout" not in node and "timeout" in node:
            # Beside `onTimeout`, the key `timeout` is the limit of the whole.
            node["retry"] = _retry_settings(node.get("retry", True)) | {"timeout": node["timeout"]}
        transition = self._transition("onTimeout", "timed_out", to, when, options)
        node["timeout"] = after
        return Eventless(*transition)


def _retry_settings(retry: Any) -> dict[str, Any]:
    if isinstance(retry, int):
        return {} if retry is True else {"max_retries": int(retry)}
    return dict(retry) if isinstance(retry, Mapping) else {name: getattr(retry, name) for name in retry.__slots__}


class FanOut(Invoke[Context, list[Result]], Generic[Context, Result]):
    """One actor for each item of a list. `done` gets their outputs in order, and the first failure stops the rest."""

    def collect(
        self,
        *,
        to: Targets[Context] = None,
        when: When[Context, list[Result | Failure]] = None,
        **options: Unpack[TransitionOptions],
    ) -> Transition[Context, list[Result | Failure]]:
        """In place of `done`: let every item end, and then take a transition with each one's output or `Failure`.

        Args:
            to: The target, or several in parallel regions. With none, the state is not left.
            when: A guard.
            **options: `reenter`, `description` and `meta`.
        """
        return self._done(True, to, when, options)


class InvokeDecorator(Generic[Context]):
    def __init__(self, state: Target[Context], options: Mapping[str, Any]) -> None:
        self._state, self._options = state, options

    @overload
    def __call__(self, function: Invoke[Context, Result], /) -> Invoke[Context, Result]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Context, ...], Awaitable[Result]], /
    ) -> Invoke[Context, Result]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Context, ...], Result], /) -> Invoke[Context, Result]: ...
    def __call__(self, function: Any, /) -> Invoke[Context, Any]:
        return Invoke(self._state, function, None, None, self._options)


class EachDecorator(Generic[Context, Item]):
    def __init__(self, state: Target[Context], items: Any, options: Mapping[str, Any]) -> None:
        self._state, self._items, self._options = state, items, options

    @overload
    def __call__(
        self, function: Callable[Concatenate[Context, Item, ...], Awaitable[Result]], /
    ) -> FanOut[Context, Result]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Context, Item, ...], Result], /) -> FanOut[Context, Result]: ...
    def __call__(self, function: Any, /) -> FanOut[Context, Any]:
        return FanOut(self._state, function, self._items, None, self._options)
