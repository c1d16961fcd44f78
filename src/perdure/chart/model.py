"""The chart model that both formats become. It holds names and data, and no user's function."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from perdure.chart.expressions import Expression
from perdure.chart.problems import Place

StateKind = Literal["atomic", "compound", "parallel", "final", "history", "choice"]
Recipient = Literal["self", "parent", "child", "instance", "system"]
RetrySettings = Mapping[str, Any]
FieldType = Literal["text", "number", "time"]


@dataclass(frozen=True, slots=True)
class Constant:
    value: Any


@dataclass(frozen=True, slots=True)
class WrittenDelay(Constant):
    """A duration in words. XState takes any such text for a name, so a delay that is bound to it comes first."""

    name: str
    place: Place
    # Why the text is no duration, if it is none, as `2faTimeout`. Then a delay has to be bound to it.
    fault: str | None = None


@dataclass(frozen=True, slots=True)
class Function:
    """A user's function that stands where an expression may."""

    name: str
    place: Place


@dataclass(frozen=True, slots=True)
class Fields:
    fields: tuple[tuple[str, "Term"], ...]


@dataclass(frozen=True, slots=True)
class Items:
    items: tuple["Term", ...]


Term = Constant | Expression | Function | Fields | Items


@dataclass(frozen=True, slots=True)
class Call:
    """A named action, guard or delay. `fallback` is what the name means when no function is bound to it."""

    name: str
    place: Place
    args: tuple[Term, ...] = ()
    params: Term | None = None
    retry: RetrySettings | None = None
    fallback: Any = None


@dataclass(frozen=True, slots=True)
class Deadline:
    at: Term


Delay = Term | Call | Deadline


@dataclass(frozen=True, slots=True)
class InState:
    reference: str


@dataclass(frozen=True, slots=True)
class Logic:
    operator: Literal["and", "or", "not"]
    operands: tuple["Guard", ...]


@dataclass(frozen=True, slots=True)
class Matches:
    """The event has these fields with these values."""

    pattern: Mapping[str, Any]


Guard = Term | Call | InState | Logic | Matches


@dataclass(frozen=True, slots=True)
class Invoke:
    """One that `is_watched` reports its snapshots, and with `auto_forward` it gets the events that its parent gets."""

    id: str
    src: str
    place: Place
    input: Term | None = None
    retry: RetrySettings | None = None
    each: Term | None = None
    concurrency: int | None = None
    collect: bool = False
    settle: bool = False
    system_id: str | None = None
    is_watched: bool = False
    auto_forward: bool = False


@dataclass(frozen=True, slots=True)
class Assign:
    values: Term
    place: Place


@dataclass(frozen=True, slots=True)
class Post:
    """Raise an event or send one, now or after a delay. It is not forwarded back to the child that is its `sender`."""

    event: Term
    place: Place
    to: Recipient = "self"
    target: Term | None = None
    delay: Delay | None = None
    id: Term | None = None
    sender: str | None = None
    # Whether `event` is the current one, which is passed on unless it is one of the machine's own.
    is_forward: bool = False
    # Whether an entry works it out at its own place, as XState does, and not after the state's invokes have started.
    keeps_place: bool = False


@dataclass(frozen=True, slots=True)
class Spawn:
    """A `detached` child outlives its parent. Events of the `forwarded` types are passed on to it while it runs."""

    actor: Invoke
    place: Place
    id: Term | None = None
    detached: bool = False
    forwarded: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Command:
    """A built-in action that takes one value: a timer's id, a child's id, an event, or a list of things to log."""

    verb: Literal["cancel", "stop", "emit", "log"]
    value: Term
    place: Place


Act = Call | Assign | Post | Spawn | Command


@dataclass(frozen=True, slots=True)
class After:
    """A timer that runs while its state is active. `key` is the type of the event that it delivers."""

    key: str
    delay: Delay
    place: Place
    actor: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Transition:
    """`event` is `None` for an eventless transition. One that `defers` keeps its event for later."""

    source: int
    event: str | None
    place: Place
    targets: tuple[int, ...] = ()
    guard: Guard | None = None
    actions: tuple[Act, ...] = ()
    reenter: bool = False
    defers: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """States are numbered in document order, so the descendants of one are the numbers from `index + 1` to `last`."""

    index: int
    last: int
    parent: int | None
    id: str
    key: str
    path: tuple[str, ...]
    kind: StateKind
    place: Place
    children: Mapping[str, int]
    histories: tuple[int, ...]
    deep: bool
    initial: Transition | None
    on: Mapping[str, tuple[Transition, ...]]
    always: tuple[Transition, ...]
    entry: tuple[Act, ...]
    exit: tuple[Act, ...]
    after: tuple[After, ...]
    invokes: tuple[Invoke, ...]
    output: Term | None
    tags: frozenset[str]

    def contains(self, other: int) -> bool:
        return self.index < other <= self.last


@dataclass(frozen=True, slots=True)
class IndexedField:
    """Without a `type`, each value is compared as what it looks like."""

    value: Expression
    type: FieldType | None = None


class Remark(NamedTuple):
    """Something that loads, but may not do what its author meant. `check` gives it as a warning."""

    rule: Literal["code-as-text", "javascript", "xstate-4", "unreachable"]
    place: Place
    message: str
    fix: str


@dataclass(frozen=True, slots=True, eq=False)
class Chart:
    id: str
    version: str | None = None
    states: tuple[State, ...] = ()
    context: Term = field(default_factory=lambda: Constant({}))
    references: Mapping[str, int] = field(default_factory=dict)
    input_model: str | None = None
    context_model: str | None = None
    event_models: Mapping[str, str] = field(default_factory=dict)
    tenant: Expression | None = None
    priority: Expression | None = None
    index: Mapping[str, IndexedField] = field(default_factory=dict)
    correlation_keys: Mapping[str, Expression] = field(default_factory=dict)
    # The events by which a table says that a sub-machine has ended.
    endings: frozenset[str] = frozenset()
    is_xstate_4: bool = False
    remarks: tuple[Remark, ...] = ()
    document: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def lineage(self, index: int | None, below: int | None = None) -> Iterator[State]:
        """A state and then its ancestors, stopping short of the state `below`."""
        while index is not None and index != below:
            yield self.states[index]
            index = self.states[index].parent


def leaves(term: Term) -> Iterator[Term]:
    """The constants, expressions and functions that a term is made of."""
    match term:
        case Fields():
            for _, value in term.fields:
                yield from leaves(value)
        case Items():
            for item in term.items:
                yield from leaves(item)
        case _:
            yield term


def descriptors(event: str) -> Iterable[str]:
    """The names under which a transition takes an event: its own, then wildcards from the longest."""
    parts = unicodedata.normalize("NFC", event).split(".")
    wildcards = (".".join([*parts[:length], "*"]) for length in range(len(parts), -1, -1))
    return dict.fromkeys((".".join(parts), *wildcards))
