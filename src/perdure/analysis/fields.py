"""Misspelt fields, in expressions and in assignments.

Where a model lists a value's fields, any other is reported. Where fields may come from elsewhere, such as an input with
no model or a function that assigns, a name is reported only if it is one slip away from a known one.
"""

import ast
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from perdure.analysis.findings import Finding, finding
from perdure.analysis.shapes import UNKNOWN, Shape, fields_of, fix_for, inside, of_model, of_term, with_fields
from perdure.analysis.tree import DONE_STATE, written_at
from perdure.analysis.usage import Site, Usage
from perdure.chart.expressions import LITERALS, Expression
from perdure.chart.model import Assign, Function, Term, leaves
from perdure.chart.problems import Place
from perdure.chart.records import SENDER, types_in
from perdure.core.machine import Machine
from perdure.core.snapshot import SNAPSHOT
from perdure.errors import path_text

_DONE, _ERROR = "xstate.done.actor.", "xstate.error."
_FAILURE = with_fields("closed", "type", "actorId", "index", error=[with_fields("closed", "type", "message", "data")])


@dataclass(frozen=True, slots=True)
class _Read:
    """A chain of look-ups, such as `context.lines[0].price`. A key is `None` if it is an index or is computed."""

    keys: tuple[str | None, ...]
    site: Site
    # Whether the first key is a table's bare name, and whether that name is the whole expression.
    is_bare: bool = False
    is_alone: bool = False


def unknown_fields(machine: Machine, usage: Usage) -> Iterator[Finding]:
    checker = _Checker(machine, usage)
    for place, message, fix in (*checker.declared(), *checker.assigned(), *checker.read()):
        yield finding(machine, "unknown-field", place, message, fix)


def _key(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _chain(node: ast.AST) -> tuple[str | None, ...]:
    """The name and the keys that a node looks up, or nothing if it is anything else."""
    match node:
        case ast.Name(name) if name not in LITERALS:
            return (name,)
        case ast.Attribute(value, key) if keys := _chain(value):
            return (*keys, key)
        case ast.Subscript(value, index) if keys := _chain(value):
            return keys if isinstance(index, ast.Slice) else (*keys, _key(index))
    return ()


def _reads(expression: Expression, site: Site) -> Iterator[_Read]:
    tree = expression.tree()
    functions = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if node not in functions and (keys := _chain(node)):
            is_bare = expression.has_bare_names and keys[0] not in ("context", "event", "input", "now", "instance_id")
            yield _Read(keys, site, is_bare, isinstance(tree, ast.Name))


def _tested(expression: Expression) -> Iterator[str | None]:
    """The keys whose presence an expression asks about. The chart's author knows that those may be missing."""
    for node in ast.walk(expression.tree()):
        match node:
            case ast.Call(ast.Name("get"), [_, key, *_]) | ast.Compare(key, [ast.In() | ast.NotIn()]):
                yield _key(key)


class _Checker:
    def __init__(self, machine: Machine, usage: Usage) -> None:
        self.machine, self.usage = machine, usage
        self.reads = [read for each in usage.expressions for read in _reads(*each)]
        self.reads += [_Read(("event", key), site) for matches, site in usage.patterns for key in matches.pattern]
        self.optional = {key for expression, _ in usage.expressions for key in _tested(expression)}
        self.input = of_model(machine.input_model) if machine.input_model else [UNKNOWN]
        # A model may be told to take a field by its name as well as by its alias, and a context is stored as it is.
        model = machine.context_model
        self.modelled = [*of_model(model), *of_model(model, by_alias=False)] if model else []
        self.initial = self._initial()
        self.added: dict[str, list[Shape]] = {}
        for assign in usage.assignments:
            for key, shapes in of_term(assign.values).fields.items():
                self.added.setdefault(key, []).extend(shapes)
        self.context = self._context()
        self.event = cache(self._event)

    def _initial(self) -> list[Shape]:
        """The context at the start, with the input if that is merged into it."""
        term = self.machine.whole.chart.context
        if self.machine in self.machine.parts.values():
            return [of_term(term)]  # A detached sub-machine starts with a copy of whatever its parent has by then.
        parts = list(leaves(term))
        reads_input = any(isinstance(each, Expression) and "input" in each.reads for each in parts)
        is_computed = fields_of(term) is None or any(isinstance(each, Function) for each in parts)
        return [
            Shape("partial" if is_computed else "closed", of_term(term).fields),
            *([] if reads_input else self.input),
        ]

    def _context(self) -> list[Shape]:
        if self.modelled:
            # A field that is written against the model is reported where it is written, and not at each read.
            written = [*self.added, *(key for each in self.initial for key in each.fields)]
            return [*self.modelled, with_fields("closed", *(key for key in written if fix_for(self.modelled, key)))]
        is_listed = all(fields_of(each.values) is not None for each in self.usage.assignments)
        return [*self.initial, Shape("closed" if is_listed else "partial", self.added)]

    def _event(self, type: str | None) -> list[Shape]:
        if type is None:
            # Any event may be current, so the fields of all are known, and what is inside them is not.
            types = (*self.machine.event_models, "xstate.init", _DONE, _ERROR)
            shapes = [shape for each in types for shape in self.event(each)]
            return [with_fields("partial", *(key for shape in shapes for key in shape.fields))]
        if type == "xstate.init":
            return [with_fields("closed", "type", input=self.input)]
        if type.startswith(_DONE):
            return [with_fields("closed", "type", "actorId", output=self._output(type.removeprefix(_DONE)))]
        if type.startswith(DONE_STATE):
            return [with_fields("closed", "type", "output")]
        if type.startswith(SNAPSHOT):
            snapshot = with_fields("closed", "status", "value", "context", "tags")
            return [with_fields("closed", "type", "actorId", snapshot=[snapshot])]
        if type.startswith(_ERROR):
            return [_FAILURE]
        if type.startswith(("xstate.after.", "xstate.timeout.")):
            return [with_fields("closed", "type")]
        type = unicodedata.normalize("NFC", type)
        if (model := self.machine.event_models.get(type)) is None:
            return [UNKNOWN]
        # A raised event does not pass through its model.
        raised = [each for each in self.usage.posted if each.is_raised and each.type in (type, None)]
        own = [Shape("closed" if fields_of(it.event) else "partial", of_term(it.event).fields) for it in raised]
        return [*of_model(model), with_fields("closed", "type", SENDER), *own]

    def _output(self, id: str) -> list[Shape]:
        """What the actors with this id are declared to return. Nothing enforces that, so there may be more."""
        shapes = [UNKNOWN]
        for invoke in (each for each in self.usage.actors.get(id, ()) if each.each is None):
            callee = self.machine.program.compiled.actor_callee(invoke.src)
            if callee and types_in(callee.annotations.get("return")):
                shapes += of_model(callee.annotations["return"])
        return shapes

    def declared(self) -> Iterator[tuple[Place, str, str]]:
        return self._against_model(self.machine.chart.context, ("context",))

    def _against_model(self, values: Term, place: Place) -> Iterator[tuple[Place, str, str]]:
        pending: list[tuple[tuple[str, ...], Term, list[Shape]]] = [((), values, self.modelled)]
        for keys, term, shapes in pending:
            for key, value in (fields_of(term) or {}).items():
                if fix := fix_for(shapes, key):
                    message = f"the model of {path_text(keys, 'context')} has no field {key!r}"
                    yield self._place_of(place, (*keys, key)), message, fix
                else:
                    pending.append(((*keys, key), value, inside(shapes, key)))

    def _place_of(self, place: Place, keys: Iterable[str]) -> Place:
        """Where a field is written. An assignment may have its fields under `context`, or be one line of a table."""
        places = ((*place, "context", *keys), (*place, *keys))
        return next((each for each in places if written_at(self.machine, each[:-1]).keys() & {each[-1]}), place)

    def assigned(self) -> Iterator[tuple[Place, str, str]]:
        if self.modelled:
            for each in self.usage.assignments:
                yield from self._against_model(each.values, each.place)
            return
        # Without a model an assignment may add a field. It is suspect only if nothing but its own value reads it.
        firsts = ((read, read.keys if read.is_bare else read.keys[1:]) for read in self.reads)
        used = {
            keys[0]
            for read, keys in firsts
            if keys and keys[0] != read.site.assigns and (read.is_bare or read.keys[0] == "context")
        }
        known = [
            *self.initial,
            with_fields("partial", *(key for key in self.added if key in used or key in self.optional)),
        ]
        for each in self.usage.assignments:
            yield from self._additions(each, known)

    def _additions(self, assign: Assign, known: list[Shape]) -> Iterator[tuple[Place, str, str]]:
        for key in fields_of(assign.values) or ():
            if fix := fix_for(known, key):
                yield self._place_of(assign.place, [key]), f"this adds {key!r}, which no expression reads", fix

    def read(self) -> Iterator[tuple[Place, str, str]]:
        for read in self.reads:
            *owner, key = read.keys
            if key is None or key in self.optional or not (owner or read.is_bare):
                continue
            shapes = self._shapes(tuple(owner), read)
            # In `assign(user_id=userId)`, an event with no model is likely to have the field under its own spelling.
            is_copy = read.is_alone and read.site.assigns and fix_for([with_fields("partial", read.site.assigns)], key)
            if (fix := fix_for(shapes, key)) and not (is_copy and UNKNOWN in self.event(read.site.event)):
                name = "".join("[…]" if each is None else f".{each}" for each in owner)[1:]
                subject = f"{name} has no field" if owner else "neither the context nor the event has"
                yield read.site.place, f"{subject} {key!r}", fix

    def _shapes(self, keys: tuple[str | None, ...], read: _Read) -> list[Shape]:
        """The forms of the value that these first keys of a read lead to."""
        site = read.site
        if read.is_bare:
            shapes = [*self.context, *self.event(site.event)]
        elif keys[0] == "item" and isinstance(site.each, Expression):
            whole = next(_reads(site.each, Site(site.place, site.event)), None)
            is_chain = whole and _chain(site.each.tree())
            shapes, keys = inside(self._shapes(whole.keys, whole), None) if whole and is_chain else [], keys[1:]
        else:
            roots = {"context": self.context, "event": self.event(site.event), "input": self.input}
            shapes, keys = roots.get(keys[0] or "", []), keys[1:]
        for key in keys:
            shapes = inside(shapes, key)
        return shapes
