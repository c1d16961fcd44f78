"""The reader of transition tables."""

import unicodedata
from contextlib import suppress
from dataclasses import replace
from typing import Any

from perdure.chart import expressions, model
from perdure.chart.functions import FUNCTIONS
from perdure.chart.link import Draft, Edge, Outline, descend
from perdure.chart.model import Act, Call, Constant, Fields, Guard, RetrySettings, Term
from perdure.chart.problems import Place, choices
from perdure.chart.reader import ACTOR_KEYS, DERIVED_KEYS, NOTES, NOTHING, Reader, function_name, is_computed, members
from perdure.chart.source import Source
from perdure.errors import DataError

_MACHINE_KEYS = ("states", "transitions", "initial", *NOTES)
_ROOT_KEYS = (*_MACHINE_KEYS, "id", "version", "context", "output", "schemas", "$schema", *DERIVED_KEYS)
_STATE_KEYS = ("entry", "exit", "invoke", "children", "final", "output", "tags", *NOTES)
_INVOKE_KEYS = (*ACTOR_KEYS, *NOTES)
_ROW_KEYS = ("from", "event", "to", "guards", "actions", "after", "queued", "retryable", "retry", *NOTES)
_EXPRESSION_WORDS = ("not", "true", "false", "True", "False")


class TableReader(Reader):
    bare_names = True

    def __init__(self, source: Source, detached_as: str | None = None) -> None:
        super().__init__(source)
        self.source = source
        self.detached_as = detached_as
        # A detached sub-machine is a chart of its own, which runs as a child.
        self.detached: dict[str, tuple[Outline, dict[str, Any]]] = {}
        # The events of this machine's rows, and of those of every machine below it.
        self.events: set[str] = set()
        # The names that rows use for the results of invokes, and the interpreter's event types for them.
        self.results: dict[str, tuple[str, Place]] = {}

    def read(self, document: dict[str, Any]) -> Outline:
        self.mapping(document, (), _ROOT_KEYS)
        self.header(document)
        self.outline.root.output = self.optional_term(document, "output", ())
        self.chart(document)
        return self.outline

    def chart(self, config: dict[str, Any]) -> None:
        self.machine(self.outline.root, config)
        for name, (_, place) in self.results.items():
            if name in self.outline.endings:
                self.problems.add(place, f"{name!r} is also the end of a sub-machine", "give the invoke another 'id'")
        # Rows take a result itself, not an event raised for it, so a failure that no row takes stays unhandled.
        for edge in (edge for draft in self.outline.root.walk() for edge in draft.edges):
            if result := self.results.get(unicodedata.normalize("NFC", edge.event or "")):
                edge.event = result[0]
        self.events -= self.results.keys()

    def machine(self, draft: Draft, config: dict[str, Any]) -> None:
        place = draft.place
        draft.kind = "compound"
        states = config.get("states")
        if isinstance(states, list):
            states = dict.fromkeys(self.names(states, (*place, "states")))
        for key, state in self.mapping(states, (*place, "states")).items():
            where = (*place, "states", key)
            self.state(draft.add_child(self.name(key, where), where), self.mapping(state, where, _STATE_KEYS))
        if not draft.children:
            self.problems.add(place, "'states' is missing or empty")
            return
        first = config.get("initial", next(iter(draft.children)))
        draft.initial = Edge(None, (*place, "initial"), (self.name(first, (*place, "initial")),))
        rows, where = config.get("transitions"), (*place, "transitions")
        for row in members([] if rows is None else self.expect(rows, list, where), where):
            self.row(draft, self.mapping(*row, _ROW_KEYS), row[1])

    def state(self, draft: Draft, config: dict[str, Any]) -> None:
        place = draft.place
        draft.entry += self.actions(config.get("entry"), (*place, "entry"))
        draft.exit += self.actions(config.get("exit"), (*place, "exit"))
        draft.tags = frozenset(self.names(config.get("tags"), (*place, "tags")))
        draft.output = self.optional_term(config, "output", place)
        for invoke in members(config.get("invoke"), (*place, "invoke")):
            self.invoke(draft, *invoke)
        for key, child in self.mapping(config.get("children"), (*place, "children")).items():
            where = (*place, "children", key)
            child = self.mapping(child, where, (*_MACHINE_KEYS, "detached"))
            if self.flag(child, "detached", where):
                self.detach(draft, self.name(key, where), child, where)
            else:
                self.machine(draft.add_child(self.name(key, where), where), child)
        if self.flag(config, "final", place):
            draft.kind = "final"
            if draft.children:
                self.problems.add(place, "a final state cannot have 'children'")
        elif draft.children:
            self.compose(draft)

    def invoke(self, draft: Draft, value: Any, place: Place) -> None:
        if isinstance(value, str) and "(" in value:
            self.problems.add(place, "an invoke is not a call", "write {src: name, input: …}")
        is_name = isinstance(value, str) or function_name(value)
        config = {"src": value} if is_name else self.mapping(value, place, _INVOKE_KEYS)
        actor = self.actor("", config, place)
        id = self.name(config["id"], (*place, "id")) if "id" in config else actor.src
        draft.invokes.append(replace(actor, id=id))
        for outcome in ("done", "error"):
            self.results[unicodedata.normalize("NFC", f"{id}.{outcome}")] = f"xstate.{outcome}.actor.{id}", place

    def ending(self, key: str, place: Place) -> tuple[Act, ...]:
        self.outline.endings.add(unicodedata.normalize("NFC", f"{key}.done"))
        return self.post(Constant({"type": f"{key}.done"}), place)

    def compose(self, draft: Draft) -> None:
        """A sub-machine that ends raises `<its name>.done`, and the last of a state's to end `<state>.done`."""
        regions = list(draft.children.values())
        all_done = self.ending(draft.key, draft.place)
        for region in regions:
            done = self.ending(region.key, region.place)
            actions = done + all_done if len(regions) == 1 else done
            region.edges.append(Edge(f"xstate.done.state.{region.id}", region.place, actions=actions))
        if len(regions) == 1:
            draft.kind, draft.initial = "compound", Edge(None, draft.place, (regions[0],))
        else:
            draft.kind = "parallel"
            draft.edges.append(Edge(f"xstate.done.state.{draft.id}", draft.place, actions=all_done))

    def detach(self, draft: Draft, key: str, config: dict[str, Any], place: Place) -> None:
        id = f"{draft.id}.{key}"
        reader = TableReader(self.source, detached_as=key)
        reader.outline = Outline(Draft(id, id, place), model.Chart(id))
        reader.chart(config)
        self.detached[id] = reader.outline, config
        self.detached.update(reader.detached)
        # The sub-machine's events arrive at the parent, which forwards them even if it also takes them itself.
        self.events |= reader.events
        actor = model.Invoke(key, id, place, input=expressions.parse("context"))
        forwarded = tuple(sorted(reader.events))
        draft.entry.append(model.Spawn(actor, place, Constant(key), detached=True, forwarded=forwarded))
        done = self.ending(key, place)
        self.outline.root.edges.append(Edge(f"xstate.done.actor.{key}", place, actions=done))

    def post(self, event: Term, place: Place) -> tuple[Act, ...]:
        raised = model.Post(event, place)
        return (raised, replace(raised, to="parent", sender=self.detached_as)) if self.detached_as else (raised,)

    def row(self, machine: Draft, row: dict[str, Any], place: Place) -> None:
        event = None if row.get("event") is None else self.name(row["event"], (*place, "event"))
        if event:
            self.events.add(unicodedata.normalize("NFC", self.descriptor(event, (*place, "event"))))
        retry = self.retry(row, place) if self.flag(row, "retryable", place, True) else {"max_retries": 0}
        guards = tuple(self.guard(*member) for member in members(row.get("guards"), (*place, "guards")))
        guard = model.Logic("and", guards) if len(guards) > 1 else next(iter(guards), None)
        actions = self.actions(row.get("actions"), (*place, "actions"), retry)
        target = None if row.get("to") is None else self.find(machine, row["to"], (*place, "to"))
        after = row.get("after")
        if after is not None and event:
            self.problems.add(place, "a row has either 'event' or 'after'", "write two rows")
        queued = self.flag(row, "queued", place)
        if queued and not event:
            self.problems.add(place, "a queued row needs an 'event'")
        self.require(row, "from", place)
        for name, where in members(row.get("from"), (*place, "from")):
            source = machine if name == "*" else self.find(machine, name, where)
            if source is None:
                continue
            key = event if after is None else self.timer(source, after, (*place, "after"))
            source.edges.append(Edge(key, place, (target,) if target else (), guard, actions, source is target))
            if queued:
                self.outline.references[f"#{source.id}"] = where
                early = model.Logic("not", (model.InState(f"#{source.id}"),))
                self.outline.root.edges.append(Edge(event, place, guard=early, defers=True))

    def timer(self, source: Draft, after: Any, place: Place) -> str:
        """Rows with the same delay from one state share a timer."""
        delay = self.term(after, place) if is_computed(after) else Constant(self.duration(after, place))
        label = delay.value if isinstance(delay, Constant) else next(iter(after.values()))
        key = f"xstate.after.{label}.{source.id}"
        if all(timer.key != key for timer in source.after):
            source.after.append(model.After(key, delay, place))
        return key

    def find(self, machine: Draft, value: Any, place: Place) -> Draft | None:
        name = self.name(value, place)
        found = descend(machine, name)
        if found is None:
            self.problems.add(place, f"no state {name!r}", choices(name, machine.children))
        return found

    def call(self, value: Any, place: Place) -> Call | None:
        if name := function_name(value):
            return Call(name, place)
        parts = expressions.parse_call(value) if isinstance(value, str) else None
        if parts is None:
            return None
        name, args, keywords = parts
        return Call(name, place, tuple(args), Fields(tuple(keywords.items())) if keywords else None)

    def guard(self, value: Any, place: Place) -> Guard:
        """A call, a call after `not`, or else an expression."""
        if not isinstance(value, str):
            return self.call(value, place) or (
                self.term(value, place) if is_computed(value) else self.expression(value, place)
            )
        if value.strip().startswith("not "):
            with suppress(DataError):  # reported below
                if expressions.parse_call(value.strip()[4:]):
                    return model.Logic("not", (self.guard(value.strip()[4:], place),))
        with self.problems.catching(place):
            call = self.call(value, place)
            if call is None or "." in call.name or call.name in _EXPRESSION_WORDS:
                return self.expression(value, place, bare_names=True)
            if call.name in FUNCTIONS:
                return replace(call, fallback=self.expression(value, place, bare_names=True))
            return call
        return NOTHING

    def actions(self, value: Any, place: Place, retry: RetrySettings | None = None) -> tuple[Act, ...]:
        actions: list[Act] = []
        for text, where in members(value, place):
            with self.problems.catching(where):
                if call := self.call(text, where):
                    actions.append(replace(call, retry=retry, fallback=self.built_in(call)))
                else:
                    fix = "write name(argument, …), one to an entry"
                    self.problems.add(where, f"{text!r:.100} is not a call", fix)
        return tuple(actions)

    def built_in(self, call: Call) -> tuple[Act, ...] | None:
        """The built-in action for a call whose name has no function. A call with other arguments has no built-in."""
        place, args = call.place, call.args
        payload = call.params.fields if isinstance(call.params, Fields) else ()
        event = Fields((("type", args[-1]), *payload)) if args else NOTHING
        match call.name, len(args):
            case "assign", 0:
                return (model.Assign(Fields(payload), place),)
            case "raise" | "raise_event", 1:
                return self.post(event, place)
            case "emit", 1:
                return (model.Command("emit", event, place),)
            case "send", 2:
                return (model.Post(event, place, "instance", args[0]),)
            case "log", _:
                return (model.Command("log", model.Items((*args, *([Fields(payload)] if payload else []))), place),)
        return None
