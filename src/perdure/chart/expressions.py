"""Expressions: a small, bounded part of Python, parsed with `ast` and turned into closures.

A closure takes a `Scope`. `a.b` is a look-up in data and never a Python attribute, nothing loops, and what is built
is charged to the scope, so the work is bounded by the expression's length and the data's size.
"""

import ast
import inspect
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from perdure.chart import functions, syntax
from perdure.chart.data import SMALL, brief, check, kind_name
from perdure.chart.problems import Place, choices, suggest
from perdure.chart.records import ADDRESS, without_address
from perdure.errors import DataError

MAX_LENGTH = 2000
MAX_NESTING = 50
MAX_BUILT = 64 << 20
ROOTS = ("context", "event", "input", "now", "instance_id", "params", "item", "index")

Evaluate = Callable[[Any], Any]

LITERALS = {"true": True, "false": False, "null": None}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: functions.add,
    ast.Sub: functions.numeric(operator.sub),
    ast.Mult: functions.numeric(operator.mul),
    ast.Div: functions.numeric(operator.truediv),
    ast.FloorDiv: functions.numeric(operator.floordiv),
    ast.Mod: functions.numeric(operator.mod),
    ast.Pow: functions.numeric(functions.power),
}
# These need no check of their result.
_ON_SMALL_INTEGERS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda member, whole: member in whole,
    ast.NotIn: lambda member, whole: member not in whole,
}
_JAVASCRIPT = {"===": "==", "!==": "!=", "&&": "and", "||": "or", "?.": "get()", "?": "a if test else b", "!": "not"}
_CALL = re.compile(r"\s*([^\W\d][\w.\-]*)\s*(\(.*\))?\s*", re.DOTALL)


class Scope:
    """What an expression can read. `built` estimates the bytes of the large values made in this scope so far."""

    context: dict[str, Any]
    event: dict[str, Any]
    now: int | None = None
    instance_id: str | None = None
    params: Any = None
    item: Any = None
    index: int | None = None
    built = 0


@dataclass(frozen=True, slots=True)
class Expression:
    text: str
    reads: frozenset[str]
    evaluate: Evaluate = field(compare=False, repr=False)
    has_bare_names: bool = False
    # It is empty for an argument of a table's call, which has the place of that call.
    place: Place = field(default=(), compare=False)
    # The bare names that it looks up.
    names: frozenset[str] = frozenset()

    def read(self, context: dict[str, Any]) -> Any:
        """The value of one that reads only the context, or `None` if it fails, as for a field that is not set."""
        scope = Scope()
        scope.context, scope.event = context, {}
        try:
            return self.evaluate(scope)
        except Exception:
            return None

    def tree(self) -> ast.expr:
        """The syntax is parsed anew for whoever analyses it, so that a running chart does not hold it."""
        return syntax.parse_expression(f"({self.text})")


def parse(text: str, bare_names: bool = False, place: Place = ()) -> Expression:
    """With `bare_names`, any other name is looked up in the context and then in the event."""
    source, tree = _tree(text)
    return _Builder(source, bare_names).expression(tree, place)


def parse_call(text: str) -> tuple[str, list[Expression], dict[str, Expression]] | None:
    """Split `name(a, b=1)` or a lone `name` into its parts; `None` if the text has another shape."""
    match = _CALL.fullmatch(text) if len(text) <= MAX_LENGTH else None
    if not match:
        return None
    # The name is set aside because it may be a keyword of Python, as `raise` is.
    source, tree = _tree(f"f{match[2] or '()'}", shown=text)
    if not (isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)):
        return None
    keywords = {}
    for keyword in tree.keywords:
        if keyword.arg is None or keyword.arg in keywords:
            raise DataError(f"{text!r} must name each keyword argument once")
        keywords[keyword.arg] = _Builder(source, True).expression(keyword.value)
    return match[1], [_Builder(source, True).expression(argument) for argument in tree.args], keywords


def _tree(text: str, shown: str | None = None) -> tuple[str, ast.expr]:
    if len(text) > MAX_LENGTH:
        raise DataError(f"an expression may have at most {MAX_LENGTH:,} characters")
    source = text.strip().replace("\r", " ").replace("\n", " ")
    try:
        tree = syntax.parse_expression(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        hint = next((f"; write {ours!r} for {theirs!r}" for theirs, ours in _JAVASCRIPT.items() if theirs in text), "")
        reason = getattr(error, "msg", error if isinstance(error, ValueError) else "it nests too deeply")
        raise DataError(f"cannot read {shown or text!r:.200}: {reason}{hint}") from None
    # The lines were joined, so a comment would swallow those after it.
    if b"#" in source.encode()[tree.end_col_offset :]:
        raise DataError(f"cannot read {shown or text!r:.200}: an expression has no comments")
    return source, tree


def _missing(container: Any, key: Any, owner: str) -> DataError:
    if container.__class__ is dict:
        near = suggest(key, container) if isinstance(key, str) else None
        fix = near or f"use get({owner}, {brief(key)}) if it is optional"
        return DataError(f"{owner} has no field {brief(key)}; {fix}")
    return DataError(f"{owner} is {kind_name(container)}, which has no {brief(key)}")


def _charged(value: Any, scope: Scope) -> Any:
    kind = value.__class__
    if kind is str or kind is list or kind is dict:
        size = len(value) if kind is str else len(value) * 32
        if size > 1024:
            scope.built += size
            if scope.built > MAX_BUILT:
                raise DataError(f"expressions may build at most {MAX_BUILT >> 20} MiB of values in one transition")
    return value


def _now(scope: Any) -> Any:
    if scope.now is None:
        raise DataError("the chart reads 'now', but the host gave no time")
    return scope.now


def known_id(instance_id: str | None) -> str:
    if instance_id is None:
        raise DataError("'instance_id' is read, but the host gave no id")
    return instance_id


def _root(name: str) -> Evaluate:
    if name == "instance_id":
        return lambda scope: known_id(scope.instance_id)
    return _now if name == "now" else operator.attrgetter(name)


class _Builder:
    def __init__(self, source: str, bare_names: bool) -> None:
        self.source = source.encode(errors="replace")
        self.bare_names = bare_names
        self.reads: set[str] = set()
        self.names: set[str] = set()
        self.depth = 0

    def expression(self, tree: ast.expr, place: Place = ()) -> Expression:
        evaluate = self.build(tree)
        return Expression(
            self.written(tree), frozenset(self.reads), evaluate, self.bare_names, place, frozenset(self.names)
        )

    def written(self, node: ast.expr) -> str:
        return self.source[node.col_offset : node.end_col_offset].decode(errors="replace")

    def build(self, node: ast.expr) -> Evaluate:
        builder = getattr(self, f"_{type(node).__name__.lower()}", None)
        if builder is None:
            raise self.refusal(node)
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise DataError(f"an expression may nest at most {MAX_NESTING} levels")
        evaluate: Evaluate = builder(node)
        self.depth -= 1
        return evaluate

    def refusal(self, node: ast.expr) -> DataError:
        return DataError(f"{self.written(node)!r:.100} is not allowed in an expression; use a Python function")

    def _constant(self, node: ast.Constant) -> Evaluate:
        value = check(node.value, "literal")
        return lambda scope: value

    def _name(self, node: ast.Name) -> Evaluate:
        name = self.written(node)  # `ast` normalises names, and data keys are not normalised
        if name in LITERALS:
            value = LITERALS[name]
            return lambda scope: value
        if self.bare_names and name not in ("context", "event"):
            self.reads.update({"context", "event", name} & set(ROOTS))
            self.names.add(name)
            return _bare_name(name)
        if name not in ROOTS:
            raise DataError(f"unknown name {name!r}; {suggest(name, ROOTS) or f'did you mean context.{name}?'}")
        self.reads.add(name)
        if self.bare_names and name == "event":
            return lambda scope: without_address(scope.event)
        return _root(name)

    def _attribute(self, node: ast.Attribute) -> Evaluate:
        key = self.written(node).rpartition(".")[2].strip()
        owner, read_owner = self.written(node.value), self.build(node.value)

        def read_field(scope: Any) -> Any:
            container = read_owner(scope)
            try:
                return container[key]
            except (KeyError, TypeError):
                raise _missing(container, key, owner) from None

        def read_context(scope: Any) -> Any:
            try:
                return scope.context[key]
            except KeyError:
                raise _missing(scope.context, key, owner) from None

        return read_context if owner == "context" else read_field

    def _subscript(self, node: ast.Subscript) -> Evaluate:
        owner, read_owner, read_key = self.written(node.value), self.build(node.value), self.build(node.slice)

        def read_member(scope: Any) -> Any:
            container, key = read_owner(scope), read_key(scope)
            try:
                return container[key]
            except (LookupError, TypeError):
                raise _missing(container, key, owner) from None

        if isinstance(node.slice, ast.Slice):
            return lambda scope: _charged(read_member(scope), scope)
        return read_member

    def _slice(self, node: ast.Slice) -> Evaluate:
        bounds = [self.build(bound) if bound else None for bound in (node.lower, node.upper, node.step)]
        return lambda scope: slice(*(bound(scope) if bound else None for bound in bounds))

    def _list(self, node: ast.List | ast.Tuple) -> Evaluate:
        items = [self.build(item) for item in node.elts]
        return lambda scope: [item(scope) for item in items]

    _tuple = _list

    def _dict(self, node: ast.Dict) -> Evaluate:
        pairs = [
            (self.build(key) if key else None, self.build(value))
            for key, value in zip(node.keys, node.values, strict=True)
        ]
        return lambda scope: _charged(
            functions.merge(*({k(scope): v(scope)} if k else v(scope) for k, v in pairs)), scope
        )

    def _joinedstr(self, node: ast.JoinedStr) -> Evaluate:
        # Before Python 3.12 the positions inside an f-string are unreliable, so each field is parsed by itself.
        parts = []
        for part in node.values:
            if not isinstance(part, ast.FormattedValue):
                parts.append(self.build(part))
            elif part.conversion == -1 and part.format_spec is None:
                try:
                    inner = parse(ast.unparse(part.value), self.bare_names)
                except RecursionError:
                    raise DataError(f"an expression may nest at most {MAX_NESTING} levels") from None
                self.reads |= inner.reads
                self.names |= inner.names
                parts.append(inner.evaluate)
            else:
                raise DataError("an f-string takes no format or conversion here; use round() or str()")
        return lambda scope: _charged(functions.join([part(scope) for part in parts]), scope)

    def _ifexp(self, node: ast.IfExp) -> Evaluate:
        test, then, otherwise = self.build(node.test), self.build(node.body), self.build(node.orelse)
        return lambda scope: then(scope) if test(scope) else otherwise(scope)

    def _boolop(self, node: ast.BoolOp) -> Evaluate:
        operands = [self.build(operand) for operand in node.values]
        decisive = isinstance(node.op, ast.Or)

        def first_decisive(scope: Any) -> Any:
            for operand in operands:
                value = operand(scope)
                if bool(value) is decisive:
                    break
            return value

        return first_decisive

    def _unaryop(self, node: ast.UnaryOp) -> Evaluate:
        operand = self.build(node.operand)
        match node.op:
            case ast.Not():
                return lambda scope: not operand(scope)
            case ast.USub():
                return lambda scope: -operand(scope)
            case ast.UAdd():
                return lambda scope: +operand(scope)
        raise self.refusal(node)

    def _binop(self, node: ast.BinOp) -> Evaluate:
        operation = _ARITHMETIC.get(type(node.op))
        if operation is None:
            raise self.refusal(node)
        left, right = self.build(node.left), self.build(node.right)
        quick, number = _ON_SMALL_INTEGERS.get(type(node.op)), getattr(node.right, "value", None)
        if quick and number.__class__ is int and -SMALL < number < SMALL:

            def with_number(scope: Any) -> Any:
                value = left(scope)
                if value.__class__ is int and -SMALL < value < SMALL:
                    return quick(value, number)
                return operation(value, number)

            return with_number
        if operation is functions.add:
            return lambda scope: _charged(operation(left(scope), right(scope)), scope)
        return lambda scope: operation(left(scope), right(scope))

    def _compare(self, node: ast.Compare) -> Evaluate:
        pairs = list(zip(node.ops, node.comparators, strict=True))
        for test, operand in pairs:
            # `is` is refused for other values, since their identity would differ between a first run and a replay.
            if isinstance(test, ast.Is | ast.IsNot) and self.written(operand).lower() not in ("none", *LITERALS):
                raise DataError("'is' compares only with None, True or False; use '=='")
        first = self.build(node.left)
        links = [(_COMPARISONS[type(test)], self.build(operand)) for test, operand in pairs]
        if len(links) == 1 and isinstance(node.comparators[0], ast.Constant):
            holds, constant = links[0][0], node.comparators[0].value
            return lambda scope: holds(first(scope), constant)

        def compare(scope: Any) -> bool:
            left = first(scope)
            for test, operand in links:
                right = operand(scope)
                if not test(left, right):
                    return False
                left = right
            return True

        return compare

    def _call(self, node: ast.Call) -> Evaluate:
        if not isinstance(node.func, ast.Name):
            method = node.func.attr if isinstance(node.func, ast.Attribute) else ""
            fix = f"write {method}(value, …)" if method in functions.FUNCTIONS else "use a Python function"
            raise DataError(f"expressions have no methods, as in {self.written(node.func)!r:.100}; {fix}")
        name = node.func.id
        function = functions.FUNCTIONS.get(name)
        if function is None:
            raise DataError(f"unknown function {name!r}; {choices(name, functions.FUNCTIONS)}")
        if node.keywords:
            raise DataError(f"{name}() takes its arguments by position")
        try:
            inspect.signature(function).bind(*node.args)
        except TypeError as error:
            raise DataError(f"{name}(): {error}") from None
        arguments = [self.build(argument) for argument in node.args]
        if name == "get":  # it builds nothing
            return lambda scope: function(*[argument(scope) for argument in arguments])
        return lambda scope: _charged(function(*[argument(scope) for argument in arguments]), scope)


def _bare_name(name: str) -> Evaluate:
    def look_up(scope: Any) -> Any:
        if name in scope.context:
            return scope.context[name]
        if name in scope.event:
            return scope.event[name]
        if name in ("now", "input", "instance_id"):
            return _root(name)(scope)
        if isinstance(address := scope.event.get(ADDRESS), dict) and name in address:
            return address[name]
        fix = suggest(name, [*scope.context, *scope.event]) or "put quotes around it if it is text"
        raise DataError(f"neither the context nor the event has {name!r}; {fix}")

    return look_up
