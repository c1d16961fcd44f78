"""YAML as JSON data. Keys and dates stay text, and aliases expand within a budget."""

import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from perdure.chart.data import MAX_DEPTH
from perdure.chart.problems import Place, Problems
from perdure.errors import DataError

# The parser is pure Python, and its time goes by keys and values more than by bytes.
MAX_NODES = 50_000
MAX_ALIASED_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
_TEXT = {f"{_TAG}{name}" for name in ("str", "timestamp", "merge", "value")}
_TYPED = {f"{_TAG}{name}" for name in ("int", "float", "bool", "null")}
_NO_BREAK_SPACE = re.compile(r"(?:^ *-?|:)\xa0", re.MULTILINE)
_LEADING_ZERO = re.compile(r"[-+]?0\d+")
_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "'@'": "put quotes around a key or value that starts with '@'",
    "mapping values are not allowed": "check the indentation, and put quotes around a value that contains ': '",
}


class _CountingComposer(Composer):
    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise DataError(f"the file has more than YAML's limit of {MAX_NODES:,} keys and values")
        return super().compose_node(parent, index)


def parse_yaml(text: str, problems: Problems) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _CountingComposer
    yaml.max_depth = MAX_DEPTH + 2
    try:
        documents = [node for node in yaml.compose_all(text) if node.value != ""]
    except DataError as error:
        raise problems.fatal(str(error), fix="write it as JSON") from None
    except (YAMLError, AssertionError, KeyError, ValueError, OverflowError) as error:  # a bad directive or escape
        mark, reason = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        if "YAML().max_depth" in reason:
            raise RecursionError from None
        fix = next((hint for sign, hint in _HINTS.items() if sign in reason), None)
        line = mark.line + 1 if mark else None
        # A no-break space is invisible, and the parser fails only on a later line, so the fix names its line.
        if odd := _NO_BREAK_SPACE.search(text, 0, mark.index + 2 if mark else 0):
            fix = f"replace the no-break space on line {text.count(chr(10), 0, odd.start()) + 1} with a plain one"
        raise problems.fatal(f"not valid YAML: {reason}", line, fix) from None
    if len(documents) != 1:
        raise problems.fatal(f"expected one YAML document, found {len(documents)}")
    walk = _Walk(yaml, problems)
    problems.lines = lambda: walk.lines
    return walk.value(documents[0], ())


class _Walk:
    def __init__(self, yaml: YAML, problems: Problems) -> None:
        self.yaml = yaml
        self.problems = problems
        self.lines: dict[Place, int] = {}
        self.seen: set[int] = set()
        self.aliased = 0

    def value(self, node: Any, place: Place) -> Any:
        self.aliased += id(node) in self.seen
        self.seen.add(id(node))
        if self.aliased > MAX_ALIASED_VALUES:
            raise self.problems.fatal(f"aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values")
        if len(place) > MAX_DEPTH:
            raise RecursionError
        self.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, MappingNode) and node.tag == f"{_TAG}map":
            return self.mapping(node, place)
        if isinstance(node, SequenceNode) and node.tag == f"{_TAG}seq":
            return [self.value(member, (*place, index)) for index, member in enumerate(node.value)]
        if isinstance(node, ScalarNode) and node.tag == f"{_TAG}int" and _LEADING_ZERO.fullmatch(node.value):
            self.problems.add(place, f"{node.value:.60} would lose its leading zero", "quote it, or drop the zero")
        if isinstance(node, ScalarNode) and node.tag in _TEXT:
            self.check_spaces(node, place)
            return node.value
        if isinstance(node, ScalarNode) and node.tag in _TYPED:
            try:
                return self.yaml.constructor.construct_object(node)
            except (ValueError, LookupError):
                self.problems.add(place, f"cannot read {node.value!r:.60} as {node.tag.removeprefix(_TAG)}")
                return None
        self.problems.add(place, f"the YAML tag {node.tag!r} is not supported", "put quotes around a leading '!'")
        return None

    def mapping(self, node: MappingNode, place: Place) -> dict[str, Any]:
        result: dict[str, Any] = {}
        written: dict[str, int] = {}
        for key, member in node.value:
            if not isinstance(key, ScalarNode):
                self.problems.add(place, "a key must be text", "put quotes around a value that starts with '{'")
            elif key.tag == f"{_TAG}merge":
                merged = self.value(member, place)
                for defaults in merged if isinstance(merged, list) else [merged]:
                    if isinstance(defaults, dict):
                        result.update({name: value for name, value in defaults.items() if name not in result})
                    else:
                        self.problems.add(place, "'<<' merges only mappings")
            else:
                name, line = key.value, key.start_mark.line + 1
                self.lines[(*place, name)] = line
                self.check_spaces(key, (*place, name))
                # YAML reads `{PAY:paid}` and `{text: Hello, world}` as having a key whose value is null.
                if node.flow_style and member.value == "" and not member.style:
                    fix = "put a space after a colon, quotes around text with a comma, or write ': null'"
                    self.problems.add((*place, name), f"the key {name!r:.60} has no value", fix)
                if name in written:
                    self.problems.add((*place, name), f"duplicate key {name!r}", f"it is first on line {written[name]}")
                written.setdefault(name, line)
                result[name] = self.value(member, (*place, name))
        return result

    def check_spaces(self, node: ScalarNode, place: Place) -> None:
        """A no-break space does not indent or end a key, so what looks like structure has been read as text."""
        if not node.style and _NO_BREAK_SPACE.search(node.value):
            self.problems.add(place, f"{node.value!r:.60} has a no-break space", "replace it with a plain one")
