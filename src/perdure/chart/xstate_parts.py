"""Actions, guards, delays and actors as XState writes them, with perdure's additions."""

from dataclasses import replace
from typing import Any

from perdure.chart import model
from perdure.chart.code import code_name, is_code
from perdure.chart.durations import instant, is_written_time, milliseconds
from perdure.chart.link import UNNAMED
from perdure.chart.model import Act, Call, Constant, Delay, Guard, Invoke, Recipient, Term
from perdure.chart.problems import Place, choices, suggest
from perdure.chart.reader import NOTHING, Reader, function_name, is_computed, members
from perdure.chart.source import Source
from perdure.errors import DataError

# How an invoke or spawn is linked to its relatives. XState 6 has `registryKey` for `systemId`.
LINK_KEYS = ("systemId", "registryKey", "autoForward")
ACTION_KEYS = ("type", "params", "retry", "timeout", "description")
# The first key of each is required, and may have a second spelling after a bar.
_BUILT_IN_KEYS = {
    "assign": ("context|assignment",),
    "raise": ("event", "delay", "id"),
    "cancel": ("id|sendId",),
    "emit": ("event",),
    "log": ("args", "label", "message", "expr"),
    "send": ("event", "to", "delay", "id"),
    "sendTo": ("event", "to", "actorRef", "delay", "id"),
    "sendParent": ("event", "delay", "id"),
    "forwardTo": ("to|actorRef", "delay", "id"),
    "spawn": ("src", "id", "input", "retry", "timeout", "detached", "syncSnapshot", *LINK_KEYS),
    "stop": ("id|actorRef",),
}
_BUILT_INS = {
    **{f"@{'perdure' if verb in ('send', 'spawn', 'stop') else 'xstate'}.{verb}": verb for verb in _BUILT_IN_KEYS},
    "@xstate.send": "sendTo",
    "@xstate.spawn": "spawn",
    "@xstate.spawnChild": "spawn",
    "@xstate.stop": "stop",
    "@xstate.stopChild": "stop",
}
_MAX_EXPANSION = 1000


def _is_duration(text: str) -> bool:
    """Text that starts with a number is meant as one. `PT30D`, which ISO 8601 does not allow, is a name."""
    if not (text[0] == "P" and text[1:].lstrip("T")[:1].isdigit()):
        return text.lstrip("+-. ")[:1].isdigit()
    try:
        milliseconds(text)
    except DataError:
        return False
    return True


class PartsReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.readers = {"actions": self.actions, "guards": self.declared_guard, "delays": self.declared_delay}
        self.declared = {kind: self.mapping(source.document.get(kind), (kind,)) for kind in self.readers}
        self.meanings: dict[Place, tuple[Any, int]] = {}
        self.reading: list[Place] = []
        self.expansion = 0
        # The actions that have keys beside their `type`. Those are parameters in XState 4, and otherwise mistakes.
        self.with_inline_params: list[tuple[dict[str, Any], Place]] = []
        self.is_unnamed = "id" not in source.document

    def own_name(self, name: str) -> str:
        """A name that XState builds from the id of a chart that has none, as it is built here."""
        return name.replace(f".{UNNAMED}", f".{self.outline.root.id}", 1) if self.is_unnamed else name

    def spelling(self, config: dict[str, Any], place: Place, key: str, other: str | None = None) -> str:
        """Which of two keys with the same meaning is used."""
        if other is None or other not in config:
            return key
        if key in config:
            self.problems.add((*place, other), f"{other!r} is another name for {key!r}", "keep one of them")
        return other

    def read_declarations(self) -> None:
        """Read every declaration, so that faults are found even in those that nothing uses."""
        for kind, declarations in self.declared.items():
            for name in declarations:
                self.meaning(kind, name)

    def meaning(self, kind: str, name: str) -> Any:
        """What the chart itself says that a named action, guard or delay is."""
        place = (kind, name)
        if name not in self.declared[kind]:
            return None
        if place in self.reading or len(self.reading) > 20:
            self.problems.add(place, f"{name!r} refers to itself, or through more than 20 other names")
            return None
        if place not in self.meanings:
            outer, self.expansion = self.expansion, 1
            self.reading.append(place)
            self.meanings[place] = self.readers[kind](self.declared[kind][name], place), self.expansion
            self.reading.pop()
            if self.expansion > _MAX_EXPANSION:
                self.problems.add(place, f"{name!r} expands to more than {_MAX_EXPANSION:,} names")
            self.expansion = outer
        meaning, size = self.meanings[place]
        self.expansion += size
        return meaning

    def declared_guard(self, value: Any, place: Place) -> Guard:
        if isinstance(value, dict) and "when" in value:
            return self.guard(self.mapping(value, place, ("when", "description"))["when"], (*place, "when"))
        return self.guard(value, place)

    def declared_delay(self, value: Any, place: Place) -> Delay:
        if isinstance(value, dict) and not is_computed(value):
            self.mapping(value, place, ("duration", "at"))
            if "at" in value:
                return model.Deadline(self.moment(value["at"], (*place, "at")))
            value, place = value.get("duration"), (*place, "duration")
        return self.term(value, place) if is_computed(value) else Constant(self.duration(value, place))

    def moment(self, value: Any, place: Place) -> Term:
        if is_computed(value):
            return self.term(value, place)
        if isinstance(value, str) and not is_written_time(value):
            return self.expression(value, place)
        with self.problems.catching(place):
            return Constant(instant(value))
        return NOTHING

    def delay(self, value: Any, place: Place) -> Delay:
        if isinstance(value, str) and value and (value in self.declared["delays"] or not _is_duration(value)):
            return Call(code_name(value) if is_code(value) else value, place, fallback=self.meaning("delays", value))
        if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            try:
                return model.WrittenDelay(milliseconds(value), value, place)
            except DataError as error:
                # One word may be a name to bind. Other faults are reported now, with the rest of the chart's.
                if f"_{value}".isidentifier():
                    return model.WrittenDelay(0, value, place, fault=str(error))
        return self.declared_delay(value, place)

    def guard(self, value: Any, place: Place) -> Guard:
        if name := function_name(value):
            return Call(name, place)
        if isinstance(value, bool) or is_computed(value):
            return self.term(value, place)
        config = {"type": value} if isinstance(value, str) else self.mapping(value, place, ("type", "params"))
        if not self.require(config, "type", place):
            return NOTHING
        name = function_name(config["type"]) or self.name(config["type"], place)
        if not name.removeprefix("@").startswith("xstate."):
            params = self.optional_term(config, "params", place)
            return Call(name, place, params=params, fallback=self.meaning("guards", name))
        known = ("xstate.stateIn", "xstate.not", "xstate.and", "xstate.or")
        name, place = self.option(name.removeprefix("@"), known, place) or "", (*place, "params")
        if name == "xstate.stateIn":
            params_given = self.mapping(config.get("params"), place, ("stateId", "stateValue"))
            return self.in_state(params_given.get("stateId", params_given.get("stateValue")), place)
        key = "guard" if name == "xstate.not" else "guards"
        operands = self.mapping(config.get("params"), place, (key,))
        if not name or not self.require(operands, key, place):
            return NOTHING
        guards = tuple(self.guard(*member) for member in members(operands[key], (*place, key)))
        return model.Logic("not" if key == "guard" else "and" if name == "xstate.and" else "or", guards)

    def in_state(self, value: Any, place: Place, prefix: str = "") -> Guard:
        if isinstance(value, dict):
            return model.Logic("and", tuple(self.in_state(value[key], place, f"{prefix}{key}.") for key in value))
        reference = prefix + self.name(value, place)
        self.outline.references.setdefault(reference, place)
        return model.InState(reference)

    def actions(self, value: Any, place: Place) -> tuple[Act, ...]:
        return tuple(action for member in members(value, place) if (action := self.action(*member)))

    def action(self, value: Any, place: Place) -> Act | None:
        if name := function_name(value):
            return Call(name, place)
        if is_computed(value):
            self.term(value, place)
            if "@expr" in value:
                self.problems.add(place, "an expression alone does nothing", "put it in an '@xstate.assign'")
            return None
        config = {"type": value} if isinstance(value, str) else self.mapping(value, place)
        if not self.require(config, "type", place):
            return None
        name = function_name(config["type"]) or self.name(config["type"], place)
        if verb := _BUILT_INS.get(name) or _BUILT_INS.get(f"@{name}"):
            return self.built_in(verb, config, place)
        if name.startswith(("@", "xstate.", "perdure.")):
            fix = suggest(name.partition(".")[2], _BUILT_IN_KEYS) and choices(name, _BUILT_INS)
            self.problems.add(place, f"no built-in action {name!r}", fix or "name an action, and bind a function to it")
        inline = {key: config[key] for key in config if key not in ACTION_KEYS}
        if inline and "params" not in config:
            self.with_inline_params.append((config, place))
            params: Term | None = self.term(inline, place)
        else:
            params = self.optional_term(self.mapping(config, place, ACTION_KEYS), "params", place)
        return Call(name, place, (), params, self.attempts(config, place), self.meaning("actions", name))

    def built_in(self, verb: str, config: dict[str, Any], place: Place) -> Act | None:
        spellings, *others = _BUILT_IN_KEYS[verb]
        if "params" in config:
            self.mapping(config, place, ("type", "params"))
            if verb == "assign" and not (isinstance(config["params"], dict) and "context" in config["params"]):
                return self.assign_params(config["params"], (*place, "params"))
            config, place = self.mapping(config["params"], (*place, "params")), (*place, "params")
        self.outline.is_xstate_4 |= not config.keys().isdisjoint(("assignment", "activity"))
        if verb == "stop" and "activity" in config:
            activity = self.mapping(config, place, ("type", "activity"))["activity"]
            id_given = activity.get("id") if isinstance(activity, dict) and not is_computed(activity) else activity
            config = {"actorRef": id_given}
        self.mapping(config, place, ("type", *spellings.split("|"), *others))
        key = self.spelling(config, place, *spellings.split("|"))
        if verb != "log" and not self.require(config, key, place):
            return None
        first, inner = config.get(key), (*place, key)
        match verb:
            case "assign":
                return model.Assign(self.fields(first, inner, binds_code=key == "assignment"), place)
            case "raise" | "send":
                to, target = self.recipient(config.get("to"), (*place, "to")) if verb == "send" else ("self", None)
                id, delay = self.optional_term(config, "id", place), self.delay_of(config, place)
                return model.Post(self.event(first, inner), place, to, target, delay, id, keeps_place=to == "system")
            case "sendTo" | "sendParent" | "forwardTo":
                return self.xstate_send(verb, config, place)
            case "spawn":
                actor = self.linked(self.actor("", config, place), config, self.flag(config, "syncSnapshot", place))
                id = self.optional_term(config, "id", place)
                return model.Spawn(actor, place, id, self.flag(config, "detached", place))
            case "emit":
                return model.Command("emit", self.event(first, inner), place)
            case "log":
                values = [self.term(*arg) for arg in members(first, inner)]
                values += filter(None, (self.optional_term(config, each, place, binds_code=True) for each in others))
                return model.Command("log", model.Items(tuple(values)), place)
        return model.Command("cancel" if verb == "cancel" else "stop", self.term(first, inner, key != "id"), place)

    def assign_params(self, params: Any, place: Place) -> Act:
        """The parameters are the fields themselves. Stored charts have them so, even one called `assignment`."""
        if isinstance(params, dict) and list(params) == ["assignment"]:
            value = params["assignment"]
            if isinstance(value, dict) and not is_computed(value):
                message, fix = "this assigns a field called 'assignment'", "write 'context' to assign the fields in it"
                self.outline.remarks.append(model.Remark("xstate-4", (*place, "assignment"), message, fix))
        return model.Assign(self.fields(params, place), place)

    def delay_of(self, config: dict[str, Any], place: Place) -> Delay | None:
        return None if config.get("delay") is None else self.delay(config["delay"], (*place, "delay"))

    def xstate_send(self, verb: str, config: dict[str, Any], place: Place) -> model.Post:
        """Editors write an empty `id` and a `delay` of 0 where there is none."""
        key, is_forward = self.spelling(config, place, "to", "actorRef"), verb == "forwardTo"
        to, target = self.actor_ref("#_parent" if verb == "sendParent" else config.get(key), (*place, key))
        where = (*place, "event")
        event = self.expression("event", place) if is_forward else self.event(config["event"], where, binds_code=True)
        id = self.optional_term(config, "id", place, binds_code=True) if config.get("id") else None
        # An event that a machine sends itself is a transition of its own, as a raised one is not.
        delay = self.delay_of(config, place) if config.get("delay") else Constant(0) if to == "self" else None
        return model.Post(event, place, to, target, delay, id, is_forward=is_forward, keeps_place=True)

    def event(self, value: Any, place: Place, binds_code: bool = False) -> Term:
        if binds_code and is_code(value):
            return self.term(value, place, binds_code)
        event = {"type": value} if isinstance(value, str) else self.expect(value, dict, place)
        if not is_computed(event) and self.require(event, "type", place) and not is_computed(event["type"]):
            self.expect(event["type"], str, (*place, "type"))
        return self.term(event, place, binds_code)

    def actor_ref(self, to: Any, place: Place) -> tuple[Recipient, Term | None]:
        """A recipient as XState names it, where plain text is a child's id."""
        if to in (None, "#_internal", "#_parent"):
            return "parent" if to == "#_parent" else "self", None
        if is_code(to) or is_computed(to):
            return "child", self.term(to, place, binds_code=True)
        if isinstance(to, dict):
            return self.recipient(to, place)
        return "child", Constant(self.own_name(self.name(to, place).removeprefix("#_")))

    def recipient(self, to: Any, place: Place) -> tuple[Recipient, Term | None]:
        if to == "parent":
            return "parent", None
        kinds: tuple[Recipient, ...] = ("child", "instance", "system")
        for kind in kinds:
            if isinstance(to, dict) and list(to) == [kind]:
                return kind, self.term(to[kind], (*place, kind))
        fix = suggest(str(to), ["parent"]) or "write 'parent', {'child': id}, {'instance': id} or {'system': id}"
        self.problems.add(place, "'to' does not name a recipient", fix)
        return "parent", None

    def linked(self, actor: Invoke, config: dict[str, Any], is_watched: bool) -> Invoke:
        place = actor.place
        key = self.spelling(config, place, "systemId", "registryKey")
        system_id = self.name(config[key], (*place, key)) if config.get(key) not in (None, "") else None
        auto_forward = self.flag(config, "autoForward", place)
        self.outline.is_xstate_4 |= auto_forward
        if actor.each and (system_id or is_watched or auto_forward):
            self.problems.add(place, f"'each' cannot go with {key!r}, 'onSnapshot' or 'autoForward'")
        return replace(actor, system_id=system_id, is_watched=is_watched, auto_forward=auto_forward)
