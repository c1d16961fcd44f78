"""What the readers of both formats share. A fault is recorded and reading goes on, so that all are reported at once."""

import unicodedata
from collections.abc import Callable, Collection, Iterator
from dataclasses import fields, replace
from typing import Any, TypeVar, cast, get_args

from perdure.chart import expressions, model
from perdure.chart.code import code_name, is_code
from perdure.chart.data import MAX_NAME_LENGTH, brief, kind_name
from perdure.chart.durations import milliseconds
from perdure.chart.link import Draft, Outline
from perdure.chart.model import Constant, Fields, FieldType, Function, IndexedField, Invoke, Items, RetrySettings, Term
from perdure.chart.problems import Place, choices
from perdure.chart.rank import checked_priority
from perdure.chart.retry import Retry
from perdure.chart.source import FUNCTION, Source
from perdure.errors import DataError

NOTHING = Constant(None)
# The keys at a chart's top whose values are worked out from the context.
DERIVED_KEYS = ("tenant", "priority", "index", "correlation_keys")
# What lists can be ordered by without an index.
ENTERED_AT = "entered_at"
NOTES = ("description", "meta")
ACTOR_KEYS = ("src", "id", "input", "timeout", "retry", "each", "concurrency", "failures", "settle")

_T = TypeVar("_T")
_Read = Callable[[Any, Place], _T | None]
_MAX_DERIVED = 16
_RETRY_KEYS = [setting.name for setting in fields(Retry)]
_SCHEMA_KEYS = ("input", "events", "context", "output", "emitted", "meta", "tags", "children", "actions", "guards")
_REFUSED = {
    "@code": "write an '@expr', or name a Python function",
    "context": "a chart has one context, at its top; change it with an assignment",
    "input": "only a chart and an actor take input; assign the value to the context",
    "route": "write a transition on the root",
}


def function_name(value: Any) -> str | None:
    name = value.get(FUNCTION) if isinstance(value, dict) and len(value) == 1 else None
    return name if isinstance(name, str) else None


def is_computed(value: Any) -> bool:
    return isinstance(value, dict) and ("@expr" in value or "@code" in value or FUNCTION in value)


def members(value: Any, place: Place) -> Iterator[tuple[Any, Place]]:
    """One thing or a list of them, each with its place."""
    if isinstance(value, list):
        yield from ((member, (*place, index)) for index, member in enumerate(value))
    elif value is not None:
        yield value, place


class Reader:
    # Whether an expression that is written as plain text may name a field without `context.` or `event.`.
    bare_names = False

    def __init__(self, source: Source) -> None:
        self.problems = source.problems
        self.language = source.document.get("@exprLang")
        id = self.name(source.document["id"], ("id",)) if "id" in source.document else source.stem or "machine"
        self.outline = Outline(Draft(id, id, ()), model.Chart(id))

    def header(self, document: dict[str, Any]) -> None:
        """The keys that a chart of either format may have at its top."""
        header = replace(
            self.outline.header,
            version=self.version(document.get("version")),
            context=self.fields(document.get("context"), ("context",)),
            tenant=self.of_context(document.get("tenant"), ("tenant",)),
            priority=self.of_context(document.get("priority"), ("priority",)),
            index=dict(self.named_values(document, "index", self.indexed_field)),
            correlation_keys=dict(self.named_values(document, "correlation_keys", self.of_context)),
        )
        schemas = self.mapping(document.get("schemas"), ("schemas",), _SCHEMA_KEYS)
        # XState's own `schemas` are JSON Schemas for editors. Only a name, or a class in its place, is a model.
        input_model = self.model_name(schemas.get("input"), ("schemas", "input"))
        # Stored charts may have any value here, and have to load.
        named = schemas.get("context")
        context_model = named if isinstance(named, str) else function_name(named)
        events = {}
        for event, value in self.mapping(schemas.get("events"), ("schemas", "events")).items():
            if model_name := self.model_name(value, ("schemas", "events", event)):
                events[unicodedata.normalize("NFC", event)] = model_name
        self.outline.header = replace(header, input_model=input_model, context_model=context_model, event_models=events)

    def version(self, value: Any) -> str | None:
        if type(value) is float:
            self.problems.add(("version",), "as a number, 1.10 would be the same version as 1.1", "put it in quotes")
        elif value is not None:
            return str(value) if type(value) is int else self.name(value, ("version",))
        return None

    def named_values(self, document: dict[str, Any], key: str, read: _Read[_T]) -> Iterator[tuple[str, _T]]:
        """The indexed fields or the correlation keys. A filter puts `__` between such a name and its operator."""
        found = self.mapping(document.get(key), (key,))
        if len(found) > _MAX_DERIVED:
            self.problems.add((key,), f"{key!r} may have at most {_MAX_DERIVED} names")
        for name, value in found.items():
            place = (key, name)
            if not self.name(name, place).isidentifier() or "__" in f"{name}_":
                self.problems.add(place, f"{name!r} is unfit", "use letters and digits, with one '_' between them")
            elif place == ("index", ENTERED_AT):
                self.problems.add(place, f"{name!r} is the engine's own", "give the field another name")
            elif self.require(found, name, (key,)) and (result := read(value, place)):
                yield name, result

    def indexed_field(self, value: Any, place: Place) -> IndexedField | None:
        type = None
        if isinstance(value, dict) and not is_computed(value):
            self.require(self.mapping(value, place, ("value", "type")), "value", place)
            type = self.option(value["type"], get_args(FieldType), (*place, "type")) if "type" in value else None
            value, place = value.get("value"), (*place, "value")
        expression = self.of_context(value, place)
        return IndexedField(expression, cast(FieldType | None, type)) if expression else None

    def of_context(self, value: Any, place: Place) -> expressions.Expression | None:
        """An expression that any process can work out from a stored context, so it cannot be a function."""
        if value is None:
            return None
        text = value["@expr"] if isinstance(value, dict) and list(value) == ["@expr"] else value
        found = self.expression(str(text) if type(text) is int else text, place, self.bare_names)
        if not isinstance(found, expressions.Expression):
            return None
        if others := found.reads - {"context", "event" if self.bare_names else ""}:
            self.problems.add(place, f"it can read only the context, not {min(others)!r}", "assign that to a field")
        elif not found.reads and place == ("priority",):
            with self.problems.catching(place):
                checked_priority(found.evaluate(expressions.Scope()))
        return found

    def model_name(self, value: Any, place: Place) -> str | None:
        return function_name(value) if value is None or isinstance(value, dict) else self.name(value, place)

    def expect(self, value: Any, kind: type[_T], place: Place) -> _T:
        if type(value) is not kind:
            self.problems.add(place, f"expected {kind_name(kind())}, not {kind_name(value)}")
            return kind()
        return value

    def mapping(self, value: Any, place: Place, keys: Collection[str] | None = None) -> dict[str, Any]:
        found = {} if value is None else self.expect(value, dict, place)
        if keys is None:
            return found
        for key in (key for key in found if key not in keys):
            if key in _REFUSED:
                self.problems.add((*place, key), f"{key!r} is not supported", _REFUSED[key])
            else:
                self.problems.add((*place, key), f"unknown key {key!r}", choices(key, keys))
        return found

    def require(self, config: dict[str, Any], key: str, place: Place) -> bool:
        if config.get(key) is None:
            self.problems.add(place, f"{key!r} is missing")
        return config.get(key) is not None

    def name(self, value: Any, place: Place) -> str:
        name = str(value) if type(value) is int else code_name(value) if is_code(value) else value
        if not isinstance(name, str):
            self.problems.add(place, f"expected a name, not {kind_name(value)}", "write it as text, in quotes")
            return "?"
        if not name or len(name) > MAX_NAME_LENGTH or "\0" in name:
            self.problems.add(place, f"a name must have 1 to {MAX_NAME_LENGTH} characters, and no NUL")
        return name[:MAX_NAME_LENGTH]

    def names(self, value: Any, place: Place) -> tuple[str, ...]:
        return tuple(self.name(*member) for member in members(value, place))

    def descriptor(self, event: str, place: Place) -> str:
        if "*" in event.removesuffix(".*") and event != "*":
            self.problems.add(place, f"{event!r} is not a wildcard that can match", "write '*' or 'prefix.*'")
        return event

    def flag(self, config: dict[str, Any], key: str, place: Place, default: bool = False) -> bool:
        return self.expect(config.get(key, default), bool, (*place, key))

    def option(self, value: Any, known: Collection[str], place: Place) -> str | None:
        if isinstance(value, str) and value in known:
            return value
        self.problems.add(place, f"unknown value {value!r:.60}", choices(str(value), known))
        return None

    def expression(self, text: Any, place: Place, bare_names: bool = False) -> Term:
        with self.problems.catching(place):
            if not isinstance(text, str):
                raise DataError(f"expected an expression as text, not {kind_name(text)}")
            return expressions.parse(text, bare_names, place)
        return NOTHING

    def term(self, value: Any, place: Place, binds_code: bool = False) -> Term:
        """Data, in which any part may be an expression or a function.

        Text in `{{…}}` is a function's name only with `binds_code`, since stored charts have it as text elsewhere.
        """
        if name := function_name(value):
            return Function(name, place)
        if is_computed(value):
            self.mapping(value, place, ("@expr", "@lang"))
            self.note_language(value, place)
            return self.expression(value["@expr"], (*place, "@expr")) if "@expr" in value else NOTHING
        if isinstance(value, dict):
            pairs = tuple((key, self.term(member, (*place, key), binds_code)) for key, member in value.items())
            if not all(isinstance(member, Constant) for _, member in pairs):
                return Fields(pairs)
        elif isinstance(value, list):
            items = tuple(self.term(*member, binds_code) for member in members(value, place))
            if not all(isinstance(item, Constant) for item in items):
                return Items(items)
        elif is_code(value):
            if binds_code:
                return Function(code_name(value), place)
            message = f"{brief(value)} looks like an editor's code, but is kept as text"
            self.outline.remarks.append(model.Remark("code-as-text", place, message, "write it as {'@expr': …}"))
        return Constant(value)

    def note_language(self, expression: dict[str, Any], place: Place) -> None:
        language = expression.get("@lang", self.language)
        if language is not None and str(language).lower() not in ("py", "python"):
            key = (*place, "@lang") if "@lang" in expression else ("@exprLang",)
            message = f"expressions in {brief(language)} are read as Python, where `==`, `%`, `in` and truth differ"
            fix = f"see that they mean the same in Python, and remove {key[-1]!r}"
            self.outline.remarks.append(model.Remark("javascript", key, message, fix))

    def fields(self, value: Any, place: Place, binds_code: bool = False) -> Term:
        """A mapping, or what computes one."""
        if is_code(value):
            return self.term(value, place, binds_code=True)
        return self.term(self.mapping(value, place), place, binds_code)

    def optional_term(self, config: dict[str, Any], key: str, place: Place, binds_code: bool = False) -> Term | None:
        return None if config.get(key) is None else self.term(config[key], (*place, key), binds_code)

    def duration(self, value: Any, place: Place) -> int:
        with self.problems.catching(place):
            return milliseconds(value)
        return 0

    def retry(self, config: dict[str, Any], place: Place) -> RetrySettings | None:
        """`retry` is `false`, a number of retries, or some of the settings of `Retry`."""
        value, place = config.get("retry"), (*place, "retry")
        if value is None or value is True:
            return None
        settings = self.mapping({"max_retries": int(value)} if isinstance(value, int) else value, place, _RETRY_KEYS)
        with self.problems.catching(place):
            Retry(**{key: settings[key] for key in settings if key in _RETRY_KEYS})
        return settings

    def attempts(self, config: dict[str, Any], place: Place) -> RetrySettings | None:
        """`retry`, with a `timeout` beside it as the limit of each attempt."""
        settings = self.retry(config, place)
        if config.get("timeout") is None or "onTimeout" in config:
            return settings
        return {**(settings or {}), "timeout": self.duration(config["timeout"], (*place, "timeout"))}

    def actor(self, id: str, config: dict[str, Any], place: Place) -> Invoke:
        src = config.get("src")
        each = config.get("each")
        concurrency = config.get("concurrency")
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            self.problems.add((*place, "concurrency"), "expected a whole number from 1")
        for key in config.keys() & {"concurrency", "failures"} if each is None else ():
            self.problems.add((*place, key), f"{key!r} needs 'each'")
        return Invoke(
            id=id,
            src=function_name(src) or self.name(src, (*place, "src")) if self.require(config, "src", place) else "?",
            place=place,
            input=self.optional_term(config, "input", place),
            retry=self.attempts(config, place),
            each=(
                self.expression(each, (*place, "each"), self.bare_names)
                if isinstance(each, str)
                else self.optional_term(config, "each", place)
            ),
            concurrency=concurrency,
            collect=self.option(config.get("failures", "fail"), ("fail", "collect"), (*place, "failures")) == "collect",
            settle=self.flag(config, "settle", place),
        )
