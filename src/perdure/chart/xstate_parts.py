"""Actions, guards, delays and actors as XState writes them, with perdure's additions."""

from typing import Any

from perdure.chart import model
from perdure.chart.durations import instant, is_written_time
from perdure.chart.model import Act, Call, Constant, Delay, Guard, Recipient, Term
from perdure.chart.problems import Place, choices, suggest
from perdure.chart.reader import NOTHING, Reader, function_name, is_computed, members
from perdure.chart.source import Source

_BUILT_IN_KEYS = {
    "assign": ("context",),
    "raise": ("event", "delay", "id"),
    "cancel": ("id",),
    "emit": ("event",),
    "log": ("args",),
    "send": ("event", "to", "delay", "id"),
    "spawn": ("src", "id", "input", "retry", "timeout", "detached"),
    "stop": ("id",),
}
_BUILT_INS = {
    f"@{'perdure' if verb in ('send', 'spawn', 'stop') else 'xstate'}.{verb}": verb for verb in _BUILT_IN_KEYS
}
_MAX_EXPANSION = 1000


def _is_duration(text: str) -> bool:
    return text.lstrip("+-. ")[:1].isdigit() or (text[0] == "P" and text[1:].lstrip("T")[:1].isdigit())


class PartsReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.readers = {"actions": self.actions, "guards": self.declared_guard, "delays": self.declared_delay}
        self.declared = {kind: self.mapping(source.document.get(kind), (kind,)) for kind in self.readers}
        self.meanings: dict[Place, tuple[Any, int]] = {}
        self.reading: list[Place] = []
        self.expansion = 0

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
            return Call(value, place, fallback=self.meaning("delays", value))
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
            near = _BUILT_INS.keys() & {f"@perdure.{name.partition('.')[2].removesuffix('To').removesuffix('Child')}"}
            self.problems.add(place, f"no built-in action {name!r}", choices(next(iter(near), name), _BUILT_INS))
        self.mapping(config, place, ("type", "params", "retry", "timeout", "description"))
        params = self.optional_term(config, "params", place)
        return Call(name, place, (), params, self.attempts(config, place), self.meaning("actions", name))

    def built_in(self, verb: str, config: dict[str, Any], place: Place) -> Act | None:
        keys = _BUILT_IN_KEYS[verb]
        if "params" in config:
            self.mapping(config, place, ("type", "params"))
            config, place = self.mapping(config["params"], (*place, "params")), (*place, "params")
            if verb == "assign" and "context" not in config:
                return model.Assign(self.term(config, place), place)
        self.mapping(config, place, ("type", *keys))
        if verb != "log" and not self.require(config, keys[0], place):
            return None
        first, inner = config.get(keys[0]), (*place, keys[0])
        id = self.optional_term(config, "id", place)
        match verb:
            case "assign":
                return model.Assign(self.term(self.expect(first, dict, inner), inner), place)
            case "raise" | "send":
                to, target = self.recipient(config, place) if verb == "send" else ("self", None)
                delay = None if config.get("delay") is None else self.delay(config["delay"], (*place, "delay"))
                return model.Post(self.event(first, inner), place, to, target, delay, id)
            case "spawn":
                return model.Spawn(self.actor("", config, place), place, id, self.flag(config, "detached", place))
            case "emit":
                return model.Command("emit", self.event(first, inner), place)
            case "log":
                return model.Command("log", model.Items(tuple(self.term(*arg) for arg in members(first, inner))), place)
        return model.Command("cancel" if verb == "cancel" else "stop", id or NOTHING, place)

    def event(self, value: Any, place: Place) -> Term:
        event = {"type": value} if isinstance(value, str) else self.expect(value, dict, place)
        if not is_computed(event) and self.require(event, "type", place) and not is_computed(event["type"]):
            self.expect(event["type"], str, (*place, "type"))
        return self.term(event, place)

    def recipient(self, config: dict[str, Any], place: Place) -> tuple[Recipient, Term | None]:
        to, place = config.get("to"), (*place, "to")
        if to == "parent":
            return "parent", None
        kinds: tuple[Recipient, ...] = ("child", "instance")
        for kind in kinds:
            if isinstance(to, dict) and list(to) == [kind]:
                return kind, self.term(to[kind], (*place, kind))
        fix = suggest(str(to), ["parent"]) or "write 'parent', {'child': id} or {'instance': id}"
        self.problems.add(place, "'to' does not name a recipient", fix)
        return "parent", None
