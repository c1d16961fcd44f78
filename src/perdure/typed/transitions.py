"""Declaring a transition: its targets, and the conditions under which it is taken."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Generic, Literal, TypeAlias, TypedDict

from perdure.chart.data import kind_name
from perdure.typed.document import Draft, Node, Part, refuse
from perdure.typed.signatures import Context, Event, Named, TakesEvent


class Target(Generic[Context]):
    """A state, as a transition sees it.

    Attributes:
        path: The names from the chart down to this state, joined by dots, as `Snapshot.matches` and `list` take them.
    """

    path: str
    _draft: Draft
    _node: Node
    _id: str

    def _keeps_context_invariant(self, context: Context) -> Context:
        """This makes a type checker refuse a state whose chart has a subclass or a base class of the context."""
        return context

    def __repr__(self) -> str:
        return f"State({self._id!r})"

    @property
    def is_active(self) -> Condition[Context]:
        """A guard that holds while this state is active. It combines with others and with functions by `& | ~`."""
        return Condition("stateIn", [self])


Targets: TypeAlias = Target[Context] | Sequence[Target[Context]] | None


class Condition(Generic[Context]):
    """A guard that is made of `is_active`, functions and the operators `&`, `|` and `~`."""

    def __init__(self, operator: Literal["stateIn", "and", "or", "not"], operands: list[Any]) -> None:
        self._operator, self._operands = operator, operands

    def __and__(self, other: Condition[Context] | Callable[Concatenate[Context, ...], bool]) -> Condition[Context]:
        return Condition("and", [self, other])

    def __rand__(self, other: Callable[Concatenate[Context, ...], bool]) -> Condition[Context]:
        return Condition("and", [other, self])

    def __or__(self, other: Condition[Context] | Callable[Concatenate[Context, ...], bool]) -> Condition[Context]:
        return Condition("or", [self, other])

    def __ror__(self, other: Callable[Concatenate[Context, ...], bool]) -> Condition[Context]:
        return Condition("or", [other, self])

    def __invert__(self) -> Condition[Context]:
        return Condition("not", [self])

    def __bool__(self) -> bool:
        refuse("is_active is a guard for when=, and has no value of its own", "combine guards with &, | and ~")


# The guard of a transition whose functions are given an event or a result, and of one whose functions are not.
# The `Callable` is written out, since mypy does not infer a lambda's parameters from an alias within an alias.
_OtherGuard: TypeAlias = Named[Context, bool] | Condition[Context] | None
When: TypeAlias = Callable[[Context, Event], bool] | TakesEvent[Context, Event, bool] | _OtherGuard[Context]
WhenEventless: TypeAlias = Callable[[Context], bool] | _OtherGuard[Context]


class TransitionOptions(TypedDict, total=False):
    reenter: bool
    description: str
    meta: Any


def _guard(part: Part, when: Any) -> Any:
    if not isinstance(when, Condition):
        return part.use(when, "guard", "when")
    operator, operands = when._operator, when._operands
    if operator == "stateIn":
        params: dict[str, Any] = {"stateId": reference(part.draft, operands[0])}
    else:
        guards = [_guard(part, each) for each in operands]
        params = {"guard": guards[0]} if operator == "not" else {"guards": guards}
    return Node(type=f"xstate.{operator}", params=params)


def reference(draft: Draft, state: Any) -> str:
    if not isinstance(state, Target):
        refuse(f"expected a state, not {kind_name(state)}", "pass what state() or final() returned")
    if state._draft is not draft:
        refuse(f"the state {state._id!r} belongs to another chart")
    return f"#{state._id}"


def declare(
    source: Target[Any], trigger: str, event: Any, to: Any, when: Any, options: Mapping[str, Any]
) -> tuple[Part, Node]:
    """A transition that is yet to be put in its place. `trigger` says in a word what it is taken on."""
    targets = [] if to is None else list(to) if isinstance(to, list | tuple) else [to]
    references = [reference(source._draft, each) for each in targets]
    place = ":".join([source.path, trigger, *(each.path for each in targets)])
    part = Part(source._draft, place, event)
    part.draft.check_open()
    guard = None if when is None else _guard(part, when)
    return part, Node(target=references or None, guard=guard, **options)
