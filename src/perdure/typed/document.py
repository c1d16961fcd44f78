"""What a typed chart has declared, and how that becomes a document with names in place of its functions.

An instance outlives deploys, and finds its functions by name. So a name never depends on a position or on the order of
declarations: it is the function's own, or else it says where the function is used.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from perdure.chart.data import kind_name
from perdure.chart.problems import Origin, Place, Problems
from perdure.chart.records import is_model, readable
from perdure.chart.source import FUNCTION, Source, read
from perdure.core.bindings import Bindings
from perdure.core.machine import Machine
from perdure.errors import ChartError, DataError, Problem
from perdure.typed.calling import Output, Role, TypedCallee, Types

_KINDS: dict[Role, str] = {
    "guard": "guards",
    "action": "actions",
    "entry": "actions",
    "actor": "actors",
    "item": "actors",
    "delay": "delays",
    "deadline": "delays",
}


class Site(NamedTuple):
    """A line of the user's code, and the classes that are local to it. A postponed annotation may name those."""

    origin: Origin
    classes: Mapping[str, type]


def caller(skip: int = 0) -> Site:
    """The innermost call that is not this package's, once `skip` calls have been passed over."""
    frame = sys._getframe(1 + skip)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    names = {} if frame.f_locals is frame.f_globals else frame.f_locals
    classes = {name: value for name, value in names.items() if isinstance(value, type)}
    return Site(Origin(frame.f_code.co_filename, frame.f_lineno), classes)


def refuse(message: str, fix: str | None = None, origin: Origin | None = None) -> NoReturn:
    file, line = origin or caller().origin
    raise ChartError([Problem(message, file=file, line=line, fix=fix)])


@contextmanager
def refusing_bad_data() -> Iterator[None]:
    origin = caller(skip=2).origin
    try:
        yield
    except DataError as error:
        raise ChartError([Problem(str(error), "", *origin)]) from None


class Node(dict[Any, Any]):
    """A mapping of the document, with the line that declared it. A member that is `None` is left out."""

    def __init__(self, **members: Any) -> None:
        super().__init__({key: value for key, value in members.items() if value is not None})
        self.origin = caller().origin


@dataclass(eq=False)
class Use:
    """One use of a function or a child machine. `place` is its name if it has none of its own."""

    target: Any
    role: Role
    place: str
    # The model of the event that it is called with. `NoneType` if that is no event of the user's.
    event: Any = None
    # What stands for the function's own name, if that is not the user's.
    given_name: str | None = None
    # What tells it from another function of the same name, if that is not the function itself.
    identified_by: Any = None
    site: Site = field(default_factory=caller)
    name: str = ""
    bound: Any = None

    @property
    def kind(self) -> str:
        return _KINDS.get(self.role, "functions")

    @property
    def identity(self) -> tuple[Any, ...]:
        """Each mention of a method makes a new object, so its parts are compared."""
        if self.identified_by is not None:
            return (self.identified_by,)
        parts = (self.target.__func__, self.target.__self__) if inspect.ismethod(self.target) else (self.target,)
        is_callee = isinstance(self.bound, TypedCallee)
        return *map(id, parts), *((self.bound.filled, self.role in ("deadline", "event")) if is_callee else ())

    @property
    def own_name(self) -> str | None:
        if isinstance(self.target, Machine):
            return self.target.id
        name = getattr(self.target, "__name__", "")
        return self.given_name or (name if name.isidentifier() and name != "_" else None)


@dataclass
class Draft:
    """What the states of one chart share. `outputs` has each invoke's id, actor and output."""

    types: Types
    outputs: list[tuple[str, Use, Output]] = field(default_factory=list)
    is_closed: bool = False

    def check_open(self) -> None:
        if self.is_closed:
            refuse(
                "the chart is in use, and cannot be added to", "declare all of it before an engine or a tool gets it"
            )


@dataclass
class Part:
    """A transition, an invoke, or a state's entry or exit. `event` is as a `Use` has it."""

    draft: Draft
    place: str
    event: Any = None

    def use(self, target: Any, role: Role, label: str) -> Use:
        self.draft.check_open()
        if not (callable(target) or (role in ("actor", "item") and isinstance(target, Machine))):
            refuse(f"expected a function for {label!r}, not {kind_name(target)}")
        return Use(target, role, f"{label}:{self.place}", self.event)


def _uses(value: Any) -> Iterator[Use]:
    if isinstance(value, Use):
        yield value
    elif isinstance(value, dict | list):
        for member in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _uses(member)


def bind(root: Node, draft: Draft) -> Bindings:
    """Give every use its name and its callee."""
    uses, types, problems = list(_uses(root)), draft.types, list[Problem]()
    known = {each.__name__: each for each in (types.context, types.input, *types.events.values())}
    namesakes: dict[tuple[str, str | None], set[Any]] = defaultdict(set)
    for use in uses:
        is_child = isinstance(use.target, Machine)
        use.bound = use.target if is_child else TypedCallee(use.target, use.role, types, known | {**use.site.classes})
        namesakes[use.kind, use.own_name].add(use.identity)
    named: dict[tuple[str, str], Use] = {}
    for use in uses:
        use.name = use.own_name if use.own_name and len(namesakes[use.kind, use.own_name]) == 1 else use.place
        faults = [] if isinstance(use.bound, Machine) else list(_misfits(use, types))
        if named.setdefault((use.kind, use.name), use).identity != use.identity:
            faults.append(("two functions in this place have no name of their own", "define one of them with def"))
        problems += (Problem(message, "", *use.site.origin, fix) for message, fix in faults)
    if problems:
        raise ChartError(sorted(problems, key=lambda problem: problem.line or 0))
    for id, use, output in draft.outputs:
        output.annotation = None if isinstance(use.bound, Machine) else readable(use.bound.annotations.get("return"))
        # Invokes that never run together may share an id. If their outputs differ, the handlers' annotations decide.
        types.outputs[id] = output if types.outputs.get(id, output) == output else None
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for (kind, name), use in named.items():
        tables[kind][name] = use.bound
    return Bindings(tables.pop("functions", {}), dict(tables))


def _misfits(use: Use, types: Types) -> Iterator[tuple[str, str]]:
    """The mistakes in annotations that a type checker would find, for those who run none."""
    callee: TypedCallee = use.bound
    for source, given in (("context", types.context), ("event", use.event)):
        wanted = callee.annotation_of(source)
        if is_model(wanted) and isinstance(given, type) and not issubclass(given, wanted):
            what = f"a {given.__name__}" if is_model(given) else "none"
            message = f"{use.name} takes a {wanted.__name__} as its {source}, but is given {what} here"
            yield message, "correct one of them"
    read = ("return", *(name for name, source in callee.sources.items() if source == "input"))
    for name in read if use.kind == "actors" else ():
        if name in callee.unresolved:
            yield f"the annotation {callee.unresolved[name]!r} of {use.name} cannot be resolved", "import what it names"


class _PythonProblems(Problems):
    """A chart may be declared in several files."""

    def __init__(self, origins: dict[Place, Origin]) -> None:
        super().__init__(origins[()].file)
        self.origins = origins

    def origin_of(self, place: Place) -> Origin:
        # A list of transitions stands where its first does.
        places = (each for length in range(len(place), -1, -1) for each in (place[:length], (*place[:length], 0)))
        return next(self.origins[each] for each in places if each in self.origins)


def source_of(root: Node) -> Source:
    """The document, once `bind` has named its functions."""
    origins: dict[Place, Origin] = {}

    def plain(value: Any, place: Place) -> Any:
        if isinstance(value, Use):
            origins[place] = value.site.origin
            return {FUNCTION: value.name} if value.kind == "functions" else value.name
        if isinstance(value, list):
            return [plain(member, (*place, index)) for index, member in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if isinstance(value, Node):
            origins[place] = value.origin
        members: dict[Any, Any] = {}
        for key, member in value.items():
            # The transitions after one named delay are a list for each of its uses.
            name = key.name if isinstance(key, Use) else key
            members[name] = members[name] + member if name in members else member
        # The order of these keys means nothing, so the hash does not depend on it.
        is_unordered = isinstance(value, Node) or place[-1] in ("on", "events")
        return {name: plain(members[name], (*place, name)) for name in (sorted(members) if is_unordered else members)}

    return read(plain(root, ()), _PythonProblems(origins))
