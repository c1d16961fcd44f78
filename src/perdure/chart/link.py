"""Turning a reader's draft into a chart: states are numbered, and names of states are resolved."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from perdure.chart.model import Act, After, Chart, Guard, Invoke, Remark, State, StateKind, Term, Transition
from perdure.chart.problems import Place, Problems, choices, suggest

_MAX_TARGETS = 100
# What XState calls a chart that has no id.
UNNAMED = "(machine)"


@dataclass
class Edge:
    """A transition whose targets are still names, or drafts if the reader has found them itself."""

    event: str | None
    place: Place
    targets: "tuple[str | Draft, ...]" = ()
    guard: Guard | None = None
    actions: tuple[Act, ...] = ()
    reenter: bool = False
    defers: bool = False


@dataclass(eq=False)
class Draft:
    key: str
    id: str
    place: Place
    parent: "Draft | None" = None
    kind: StateKind = "atomic"
    children: dict[str, "Draft"] = field(default_factory=dict)
    deep: bool = False
    initial: Edge | None = None
    edges: list[Edge] = field(default_factory=list)
    entry: list[Act] = field(default_factory=list)
    exit: list[Act] = field(default_factory=list)
    after: list[After] = field(default_factory=list)
    invokes: list[Invoke] = field(default_factory=list)
    output: Term | None = None
    tags: frozenset[str] = frozenset()
    index: int = 0
    last: int = 0

    def add_child(self, key: str, place: Place) -> "Draft":
        child = self.children[key] = Draft(key, f"{self.id}.{key}", place, self)
        return child

    def lineage(self) -> "list[Draft]":
        """From the root down to this state."""
        return [*(self.parent.lineage() if self.parent else ()), self]

    def walk(self) -> "Iterator[Draft]":
        yield self
        for child in self.children.values():
            yield from child.walk()


@dataclass
class Outline:
    """All that a reader found. `header` is the chart without its states, and `references` those that guards name."""

    root: Draft
    header: Chart
    references: dict[str, Place] = field(default_factory=dict)
    endings: set[str] = field(default_factory=set)
    remarks: list[Remark] = field(default_factory=list)
    is_xstate_4: bool = False


def named(drafts: Mapping[str, Draft], name: str) -> Draft | None:
    """An accented name matches whether its accents were saved composed or apart."""
    forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((drafts[form] for form in forms if form in drafts), None)


def descend(draft: Draft, path: str) -> Draft | None:
    """Follow a dotted path. A key that itself has a dot matches whole, or with the dot escaped."""
    if whole := named(draft.children, path.replace("\\.", ".")):
        return whole
    first, *rest = re.split(r"(?<!\\)\.", path, maxsplit=1)
    child = named(draft.children, first.replace("\\.", "."))
    return descend(child, rest[0]) if child and rest else None


def link(outline: Outline, document: Mapping[str, Any], problems: Problems) -> Chart:
    linker = _Linker(outline.root, problems)
    if "id" not in document:
        linker.by_id.setdefault(UNNAMED, outline.root)
    states = tuple(map(linker.state, linker.drafts))
    references = {}
    for reference, place in outline.references.items():
        if found := linker.find(reference, outline.root, place):
            references[reference] = found.index
    linker.check_invoke_ids(outline.root)
    problems.raise_any()
    return replace(
        outline.header,
        states=states,
        references=references,
        endings=frozenset(outline.endings),
        is_xstate_4=outline.is_xstate_4,
        remarks=tuple(outline.remarks),
        document=document,
    )


class _Linker:
    def __init__(self, root: Draft, problems: Problems) -> None:
        self.problems = problems
        self.drafts = list(root.walk())
        self.by_id: dict[str, Draft] = {}
        for index, draft in enumerate(self.drafts):
            draft.index = draft.last = index
            if self.by_id.setdefault(draft.id, draft) is not draft:
                problems.add(draft.place, f"two states have the id {draft.id!r}", "give one of them another 'id'")
        for draft in reversed(self.drafts):
            if draft.parent:
                draft.parent.last = max(draft.parent.last, draft.last)

    def state(self, draft: Draft) -> State:
        on: dict[str, list[Transition]] = {}
        always = []
        for edge in draft.edges:
            transition = self.transition(draft, edge)
            if edge.event is None:
                always.append(transition)
            else:
                on.setdefault(unicodedata.normalize("NFC", edge.event), []).append(transition)
        return State(
            index=draft.index,
            last=draft.last,
            parent=draft.parent.index if draft.parent else None,
            id=draft.id,
            key=draft.key,
            path=tuple(ancestor.key for ancestor in draft.lineage()[1:]),
            kind=draft.kind,
            place=draft.place,
            children={key: child.index for key, child in draft.children.items() if child.kind != "history"},
            histories=tuple(child.index for child in draft.children.values() if child.kind == "history"),
            deep=draft.deep,
            initial=self.initial(draft, draft.initial) if draft.initial else None,
            on={event: tuple(transitions) for event, transitions in on.items()},
            always=tuple(always),
            entry=tuple(draft.entry),
            exit=tuple(draft.exit),
            after=tuple(draft.after),
            invokes=tuple(draft.invokes),
            output=draft.output,
            tags=draft.tags,
        )

    def initial(self, draft: Draft, edge: Edge) -> Transition:
        """The initial transition of a compound state, or the default of a history state."""
        owner = draft.parent if draft.kind == "history" and draft.parent else draft
        transition = self.transition(draft, edge, within=owner)
        for target in (self.drafts[index] for index in transition.targets):
            if not owner.index < target.index <= owner.last:
                self.problems.add(edge.place, f"{target.key!r} is not inside {owner.key!r}")
            elif target.kind == "history" and target.parent is owner and (owner is not draft or not target.initial):
                self.problems.add(edge.place, f"the history state {target.key!r} has no default to fall back on")
        return transition

    def transition(self, source: Draft, edge: Edge, within: Draft | None = None) -> Transition:
        if len(edge.targets) > _MAX_TARGETS:
            self.problems.add(edge.place, f"a transition may have at most {_MAX_TARGETS} targets")
        found = (
            self.find(target, source, edge.place, within) if isinstance(target, str) else target
            for target in edge.targets[:_MAX_TARGETS]
        )
        targets = [target for target in found if target]
        for first, second in combinations(targets, 2):
            shared = [a for a, b in zip(first.lineage(), second.lineage(), strict=False) if a is b][-1]
            if shared.kind != "parallel" and shared not in (first, second):
                self.problems.add(edge.place, f"{first.key!r} and {second.key!r} cannot be active together")
        indexes = tuple(target.index for target in targets)
        return Transition(
            source.index, edge.event, edge.place, indexes, edge.guard, edge.actions, edge.reenter, edge.defers
        )

    def find(self, name: str, source: Draft, place: Place, within: Draft | None = None) -> Draft | None:
        scope = source if name.startswith(".") else within or source.parent or source
        found = self.by_reference(name[1:]) if name.startswith("#") else descend(scope, name.removeprefix("."))
        if found is None:
            self.problems.add(place, f"no state {name!r}", self.advice(name, source, scope))
        return found

    def by_reference(self, reference: str) -> Draft | None:
        splits = [len(reference), *(dot.start() for dot in re.finditer(r"\.", reference[:2000]))]
        for split in splits:
            anchor = named(self.by_id, reference[:split].replace("\\.", "."))
            found = descend(anchor, reference[split + 1 :]) if anchor and split < len(reference) else anchor
            if found:
                return found
        return None

    def advice(self, name: str, source: Draft, scope: Draft) -> str | None:
        if name.startswith("#"):
            return suggest(name, (f"#{id}" for id in self.by_id))
        if descend(source, name):
            return f"did you mean {'.' + name!r}?"
        if elsewhere := next((draft for draft in self.drafts if draft.key == name.removeprefix(".")), None):
            return f"did you mean {'#' + elsewhere.id!r}?"
        prefix, depth = "." if name.startswith(".") else "", len(scope.lineage())
        inside = self.drafts[scope.index + 1 : scope.last + 1]
        paths = (prefix + ".".join(part.key for part in draft.lineage()[depth:]) for draft in inside)
        return choices(name, paths if "." in name[1:] else (prefix + key for key in scope.children))

    def check_invoke_ids(self, draft: Draft) -> set[str]:
        """Two invokes may share an id only if they never run together."""
        ids: set[str] = set()

        def add(id: str, place: Place, runs_beside_others: bool = True) -> None:
            if runs_beside_others and id in ids:
                self.problems.add(place, f"two invokes that run together have the id {id!r}", "rename one")
            ids.add(id)

        for child in draft.children.values():
            for id in self.check_invoke_ids(child):
                add(id, child.place, draft.kind == "parallel")
        for invoke in draft.invokes:
            add(invoke.id, invoke.place)
        return ids
