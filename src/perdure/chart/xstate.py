"""The reader of XState 5 configs and of XState 6's JSON form. It also takes the keys that XState 5 renamed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast, get_args

from perdure.chart import model
from perdure.chart.link import Draft, Edge, Outline
from perdure.chart.model import After, Guard, Remark, StateKind
from perdure.chart.problems import Place
from perdure.chart.reader import ACTOR_KEYS, DERIVED_KEYS, NOTES, NOTHING, members
from perdure.chart.xstate_parts import ACTION_KEYS, LINK_KEYS, PartsReader

# These change nothing: the first two ask for what XState 5 always does, and the others are for TypeScript.
XSTATE_4_ROOT_KEYS = ("predictableActionArguments", "preserveActionOrder", "schema", "tsTypes")
_XSTATE_4_STATE_KEYS = ("onEntry", "onExit", "data", "activities", "strict")
_XSTATE_4_TRANSITION_KEYS = ("cond", "in", "internal")
_XSTATE_4_KEYS = {*XSTATE_4_ROOT_KEYS, *_XSTATE_4_STATE_KEYS, *_XSTATE_4_TRANSITION_KEYS}
_XSTATE_4_EVENTS = {
    "done.invoke.": "done.actor.",
    "error.platform.": "error.actor.",
    "error.execution.": "error.",
    "done.state.": "done.state.",
}
_STATE_KEYS = (
    *("id", "key", "type", "initial", "states", "on", "after", "always", "onDone", "onError", "invoke", "entry"),
    *("exit", "tags", "history", "target", "output", "choice", "timeout", "onTimeout", "defer", *NOTES),
    *_XSTATE_4_STATE_KEYS,
)
_ROOT_KEYS = (
    *_STATE_KEYS,
    *DERIVED_KEYS,
    *("context", "version", "actions", "guards", "delays", "actors", "schemas", "types", "@exprLang", "$schema"),
    *XSTATE_4_ROOT_KEYS,
)
_TRANSITION_KEYS = ("target", "guard", "actions", "reenter", "context", "matches", *NOTES, *_XSTATE_4_TRANSITION_KEYS)
_INVOKE_KEYS = (*ACTOR_KEYS, "onDone", "onError", "onTimeout", "onSnapshot", *LINK_KEYS, *NOTES, "data")
# These keys belong to one kind of state, and are mistakes on any other.
# Editors leave `initial` behind when a state is made parallel or final.
_ONLY_FOR = {
    "initial": ("compound", "parallel", "final"),
    "history": ("history",),
    "target": ("history",),
    "choice": ("choice",),
}


class XStateReader(PartsReader):
    def read(self, document: dict[str, Any]) -> Outline:
        self.header(document)
        self.read_declarations()
        self.state(self.outline.root, self.mapping(document, (), _ROOT_KEYS))
        for config, place in () if self.outline.is_xstate_4 else self.with_inline_params:
            self.mapping(config, place, ACTION_KEYS)
        return self.outline

    def state(self, draft: Draft, config: dict[str, Any]) -> None:
        place = draft.place
        children = self.mapping(config.get("states"), (*place, "states"))
        draft.kind = self.kind(draft, config, bool(children))
        if draft.kind == "final" and children:
            message = "the states inside a final state are never entered"
            self.outline.remarks.append(Remark("unreachable", (*place, "states"), message, "remove them"))
            children = {}
        self.note_version(config)
        if config.get("activities"):
            message = "XState 4's activities are not run"
            self.outline.remarks.append(Remark("xstate-4", (*place, "activities"), message, "invoke them"))
        draft.tags = frozenset(self.names(config.get("tags"), (*place, "tags")))
        entry, exit = self.spelling(config, place, "entry", "onEntry"), self.spelling(config, place, "exit", "onExit")
        draft.entry += self.actions(config.get(entry), (*place, entry))
        draft.exit += self.actions(config.get(exit), (*place, exit))
        output = self.spelling(config, place, "output", "data")
        draft.output = self.optional_term(config, output, place, binds_code=output == "data")
        for key, child_config in children.items():
            child = draft.add_child(self.name(key, (*place, "states", key)), (*place, "states", key))
            child_config = self.mapping(child_config, child.place, _STATE_KEYS)
            path = ".".join(ancestor.key for ancestor in child.lineage())
            child.id = self.name(child_config["id"], (*child.place, "id")) if "id" in child_config else path
            self.state(child, child_config)
        if draft.kind in ("compound", "parallel") and all(c.kind == "history" for c in draft.children.values()):
            self.problems.add(place, f"a {draft.kind} state needs 'states' other than history states")
        elif draft.kind == "compound":
            self.initial(draft, config.get("initial"))
        elif draft.kind == "history":
            self.history(draft, config)
        self.transitions(draft, config)
        self.timers(draft, config)
        for index, (invoke, where) in enumerate(members(config.get("invoke"), (*place, "invoke"))):
            self.invoke(draft, index, self.mapping(invoke, where, _INVOKE_KEYS), where)

    def note_version(self, config: dict[str, Any]) -> None:
        self.outline.is_xstate_4 |= not _XSTATE_4_KEYS.isdisjoint(config)

    def kind(self, draft: Draft, config: dict[str, Any], has_children: bool) -> StateKind:
        place = draft.place
        kind = "compound" if has_children else "history" if config.get("history") else "atomic"
        if "choice" in config:
            kind = "choice"
        if config.get("type") is not None:
            kind = self.option(config["type"], get_args(StateKind), (*place, "type")) or kind
        if has_children and kind not in ("compound", "parallel", "final"):
            self.problems.add(place, f"a state of type {kind!r} cannot have 'states'")
        if draft.parent is None and kind in ("history", "choice", "final"):
            self.problems.add(place, f"the chart itself cannot be of type {kind!r}")
        for key, kinds in _ONLY_FOR.items():
            if config.get(key) not in (None, False) and kind not in kinds:
                self.problems.add((*place, key), f"{key!r} belongs on a {kinds[0]} state, and this one is {kind}")
        for key in config.keys() & {"output", "data"} if draft.parent and kind != "final" else ():
            self.problems.add((*place, key), f"{key!r} belongs on a final state or on the chart")
        if "onDone" in config and (draft.parent is None or not has_children):
            self.problems.add((*place, "onDone"), "this 'onDone' can never be taken", "did you mean it in an 'invoke'?")
        return cast(StateKind, kind)

    def initial(self, draft: Draft, value: Any) -> None:
        place = (*draft.place, "initial")
        config = self.mapping(value, place, ("target", "actions", *NOTES)) if isinstance(value, dict) else {}
        targets = self.targets(config.get("target") if isinstance(value, dict) else value, place)
        if not targets:
            self.problems.add(draft.place, "'initial' is missing", f"add initial: {next(iter(draft.children))!r}")
        draft.initial = Edge(None, place, targets, actions=self.actions(config.get("actions"), (*place, "actions")))

    def targets(self, value: Any, place: Place) -> tuple[str, ...]:
        return () if value == "" else self.names(value, place)

    def history(self, draft: Draft, config: dict[str, Any]) -> None:
        place = draft.place
        self.mapping(config, place, ("id", "key", "type", "history", "target", *NOTES))
        if config.get("history") not in (None, True, False):
            draft.deep = self.option(config["history"], ("shallow", "deep"), (*place, "history")) == "deep"
        if targets := self.names(config.get("target"), (*place, "target")):
            draft.initial = Edge(None, (*place, "target"), targets)

    def by_event(self, on: Any, place: Place) -> Iterator[tuple[str, Any, Place]]:
        """XState 4 may have a list of transitions, each with its `event`, in place of a mapping."""
        if not isinstance(on, list):
            yield from ((event, value, (*place, event)) for event, value in self.mapping(on, place).items())
            return
        self.outline.is_xstate_4 = True
        wildcards: list[tuple[dict[str, Any], Place]] = []
        copied: dict[str, int] = {}
        for value, where in members(on, place):
            if not self.require(config := dict(self.mapping(value, where)), "event", where):
                continue
            event = self.expect(config.pop("event"), str, (*where, "event"))
            if event == "*":
                wildcards.append((config, where))
            elif event:
                # A list is tried in its order, and here a name comes before `*`. So the name gets the earlier ones too.
                yield from ((event, *wildcard) for wildcard in wildcards[copied.get(event, 0) :])
                copied[event] = len(wildcards)
            yield event, config, where

    def event_name(self, event: str, place: Place) -> str | None:
        if not event:  # This is how XState 4 writes an eventless transition.
            self.outline.is_xstate_4 = True
            return None
        for old, new in _XSTATE_4_EVENTS.items():
            if f"{event}.".startswith(old):
                fix = f"write 'xstate.{new}{event[len(old) :] or '*'}'"
                self.outline.remarks.append(Remark("xstate-4", place, f"only XState 4 makes the event {event!r}", fix))
        return self.descriptor(self.own_name(event) if event.startswith("xstate.") else event, place)

    def transitions(self, draft: Draft, config: dict[str, Any]) -> None:
        place = draft.place
        for event, value, where in self.by_event(config.get("on"), (*place, "on")):
            self.edges(draft, self.event_name(event, where), {} if value is None else value, where)
        self.edges(draft, None, config.get("always"), (*place, "always"))
        self.edges(draft, f"xstate.done.state.{draft.id}", config.get("onDone"), (*place, "onDone"))
        self.edges(draft, "xstate.error.*", config.get("onError"), (*place, "onError"))
        for event, where in members(config.get("defer"), (*place, "defer")):
            draft.edges.append(Edge(self.descriptor(self.name(event, where), where), where, defers=True))
        if draft.kind == "choice" and self.require(config, "choice", place):
            for branch, where in members(config["choice"], (*place, "choice")):
                branch = self.mapping(branch, where, ("when", *_TRANSITION_KEYS))
                self.require(branch, "target", where)
                draft.edges.append(self.edge(draft, None, branch, where))

    def edges(self, draft: Draft, event: str | None, value: Any, place: Place) -> None:
        for config, where in members(value, place):
            config = {"target": config} if type(config) in (str, int) else self.mapping(config, where, _TRANSITION_KEYS)
            draft.edges.append(self.edge(draft, event, config, where))

    def edge(self, draft: Draft, event: str | None, config: dict[str, Any], place: Place) -> Edge:
        pattern = dict(self.mapping(config.get("matches"), (*place, "matches")))
        guards: list[Guard] = [model.Matches(pattern)] if pattern else []
        # XState 6 names the state or actor of a completion in the pattern, where XState 5 has it in the type.
        if event in ("xstate.done.state", "xstate.done.actor", "xstate.error.actor"):
            subject = pattern.pop("stateId", None) or pattern.pop("actorId", None)
            event = f"{event}.{subject or '*'}"
        guards += (self.guard(config[key], (*place, key)) for key in ("guard", "when") if config.get(key) is not None)
        self.note_version(config)
        if config.get("cond") is not None:
            guards.append(self.cond(config["cond"], (*place, "cond")))
        if config.get("in") is not None:
            guards.append(self.in_guard(draft, config["in"], (*place, "in")))
        actions = self.actions(config.get("actions"), (*place, "actions"))
        if config.get("context") not in (None, {}):
            actions = (model.Assign(self.fields(config["context"], (*place, "context")), (*place, "context")), *actions)
        guard = model.Logic("and", tuple(guards)) if len(guards) > 1 else next(iter(guards), None)
        targets = self.targets(config.get("target"), (*place, "target"))
        key = self.spelling(config, place, "reenter", "internal")
        reenter = self.flag(config, key, place) != (key == "internal")
        return Edge(event, place, targets, guard, actions, reenter)

    def in_guard(self, source: Draft, value: Any, place: Place) -> Guard:
        """XState 4 starts a path at the source's grandparent."""
        is_id = isinstance(value, str) and value.startswith("#")
        above = () if is_id else source.lineage()[1:-2]
        return self.in_state(value, place, "".join(each.key.replace(".", "\\.") + "." for each in above))

    def cond(self, value: Any, place: Place) -> Guard:
        """XState 4 has a guard's parameters beside its `type`, and writes out a plain name as an `xstate.guard`."""
        if isinstance(value, dict) and value.get("type") == "xstate.guard":
            config = self.mapping(value, place, ("type", "name"))
            return self.guard(config["name"], (*place, "name")) if self.require(config, "name", place) else NOTHING
        if isinstance(value, dict) and "type" in value and value.keys() - {"type", "params"}:
            value = {"type": value["type"], "params": {key: value[key] for key in value if key != "type"}}
        return self.guard(value, place)

    def timers(self, draft: Draft, config: dict[str, Any]) -> None:
        for delay, value in self.mapping(config.get("after"), (*draft.place, "after")).items():
            place, key = (*draft.place, "after", delay), f"xstate.after.{delay}.{draft.id}"
            draft.after.append(After(key, self.delay(delay, place), place))
            self.edges(draft, key, value, place)
        if "timeout" in config or "onTimeout" in config:
            self.timeout(draft, f"xstate.timeout.{draft.id}", config, draft.place)

    def timeout(self, draft: Draft, key: str, config: dict[str, Any], place: Place, actor: str | None = None) -> None:
        if self.require(config, "timeout", place) and self.require(config, "onTimeout", place):
            where = (*place, "timeout")
            draft.after.append(After(key, self.delay(config["timeout"], where), where, actor))
            self.edges(draft, key, config["onTimeout"], (*place, "onTimeout"))

    def invoke(self, draft: Draft, index: int, config: dict[str, Any], place: Place) -> None:
        id = self.name(config["id"], (*place, "id")) if "id" in config else f"{index}.{draft.id}"
        self.note_version(config)
        if isinstance(src := config.get("src"), dict) and list(src) == ["type"]:
            config = {**config, "src": src["type"]}
        actor = self.actor(id, config, place)
        if self.spelling(config, place, "input", "data") == "data":
            actor = replace(actor, input=self.optional_term(config, "data", place, binds_code=True))
        draft.invokes.append(self.linked(actor, config, is_watched=config.get("onSnapshot") not in (None, [])))
        self.edges(draft, f"xstate.snapshot.{id}", config.get("onSnapshot"), (*place, "onSnapshot"))
        self.edges(draft, f"xstate.done.actor.{id}", config.get("onDone"), (*place, "onDone"))
        self.edges(draft, f"xstate.error.actor.{id}", config.get("onError"), (*place, "onError"))
        if "onTimeout" in config:
            self.timeout(draft, f"xstate.timeout.actor.{id}", config, place, id)
