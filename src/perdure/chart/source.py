"""From a file or a Python dict to a plain document, with the line of each place in it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from perdure.chart import data
from perdure.chart.durations import iso, milliseconds
from perdure.chart.problems import Place, Problems
from perdure.chart.retry import Retry
from perdure.errors import DataError

MAX_FILE_SIZE = 8 << 20
MAX_YAML_SIZE = 1 << 20
MAX_VALUES = 1_000_000
FUNCTION = "@function"

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\],\n]')


@dataclass
class Source:
    """`inline` has the functions, models and machines that a Python dict held, by the names that replaced them."""

    document: Any
    problems: Problems
    stem: str | None = None
    inline: dict[str, Any] = field(default_factory=dict)


class Embeddable:
    """Something other than a function that may stand in a Python dict in place of its name."""

    id: str


def read(origin: str | os.PathLike[str] | Mapping[str, Any], problems: Problems | None = None) -> Source:
    if isinstance(origin, str | os.PathLike):
        return read_file(Path(origin))
    source = Source(None, problems or Problems())
    source.document = _Flattener(source).plain(origin, ())
    return source


def read_file(path: Path) -> Source:
    """Read JSON or YAML, by the file's ending or else by its first character."""
    refusal = Problems(str(path)[:200]).fatal
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_SIZE + 1)
    except (OSError, ValueError) as error:
        raise refusal(f"cannot read the file: {getattr(error, 'strerror', error)}") from None
    if len(raw) > MAX_FILE_SIZE:
        raise refusal(f"the file is larger than the limit of {MAX_FILE_SIZE >> 20} MiB")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise refusal("the file is not UTF-8", raw.count(b"\n", 0, error.start) + 1, "save it as UTF-8") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise refusal("the file is empty")
    if text.lstrip().startswith("```"):
        raise refusal("the file starts with a Markdown code fence", 1, "remove the lines with ```")
    ending = path.suffix.lower()
    source = Source(None, Problems(str(path)), path.stem)
    try:
        if ending == ".json" or (ending not in (".yaml", ".yml") and text.lstrip()[0] in "{["):
            document = _parse_json(text, source.problems)
        elif len(raw) > MAX_YAML_SIZE:
            raise refusal(f"the file is larger than YAML's limit of {MAX_YAML_SIZE >> 20} MiB", fix="write it as JSON")
        else:
            from perdure.chart.yaml import parse_yaml

            document = parse_yaml(text, source.problems)
    except json.JSONDecodeError as error:
        message = f"not valid JSON at column {error.colno}: {error.msg}"
        raise refusal(message, error.lineno, _json_fix(text, error.pos)) from None
    except RecursionError:
        raise refusal(f"the file nests deeper than the limit of {data.MAX_DEPTH} levels") from None
    except ValueError:
        raise refusal(f"the file has an integer of more than {data.MAX_INTEGER_BITS} bits") from None
    source.document = _Flattener(source).plain(document, ())
    return source


def _json_fix(text: str, position: int) -> str | None:
    rest = text[position : position + 200].lstrip(", \t\n")
    if rest[:1] in ("}", "]") and text[: position + 1].rstrip("}] \t\n").endswith(","):
        return "remove the comma before the closing bracket"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments; remove it, or write YAML"
    if rest[:1] in ("'", "“", "”", "‘"):
        return "use straight double quotes"
    if not rest:
        return "the file ends too early"
    return None if rest[0].isprintable() else f"remove the invisible character U+{ord(rest[0]):04X}"


def _parse_json(text: str, problems: Problems) -> Any:
    repeated = False

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal repeated
        result = dict(pairs)
        repeated |= len(result) < len(pairs)
        return result

    document = json.loads(text, object_pairs_hook=mapping)
    problems.lines = cache(lambda: dict(_json_places(text)))
    if repeated:
        first: dict[Place, int] = {}
        duplicate: Place | None = None
        for place, line in _json_places(text):
            if place in first and (duplicate is None or place[: len(duplicate)] != duplicate):
                duplicate = place
                problems.add(place, f"duplicate key {place[-1]!r}", f"it is first on line {first[place]}")
            first.setdefault(place, line)
    return document


def _json_places(text: str) -> Iterator[tuple[Place, int]]:
    """The line of each key, and of each list member that is text or a container, in valid JSON."""
    line, wants_key = 1, False
    path: list[str | int] = []
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        in_list = bool(path) and isinstance(path[-1], int)
        if token == "\n":
            line += 1
        elif token == ",":
            wants_key = not in_list
            if isinstance(path[-1], int):
                path[-1] += 1
        elif token in "}]":
            path.pop()
            wants_key = False
        else:
            if wants_key:
                path[-1] = json.loads(token)
            if (wants_key or in_list) and len(path) <= data.MAX_DEPTH:
                yield tuple(path), line
            wants_key = token == "{"
            if token in "{[":
                path.append("" if wants_key else 0)


class _Flattener:
    """Makes a document plain JSON: integer keys become text, and each function gives way to its name."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.values = 0
        self.meter = data.Meter(MAX_FILE_SIZE * 2)
        self.names: dict[int, str] = {}

    def plain(self, value: Any, place: Place) -> Any:
        problems = self.source.problems
        self.values += 1
        if len(place) > data.MAX_DEPTH:
            raise problems.fatal(f"nests deeper than the limit of {data.MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.meter.left < 0:
            raise problems.fatal(f"has more than {MAX_VALUES:,} values or 16 MiB of text")
        if isinstance(value, Mapping):
            result = {}
            for key, member in value.items():
                name = str(key) if type(key) in (int, float) else key
                if not isinstance(name, str) or not data.is_unicode(name):
                    problems.add(place, f"the key {key!r} is not text")
                elif name in result:
                    problems.add(place, f"duplicate key {name!r}")
                else:
                    result[str.__str__(name)] = self.plain(member, (*place, name))
            return result
        if isinstance(value, list | tuple):
            return [self.plain(member, (*place, index)) for index, member in enumerate(value)]
        if isinstance(value, Retry):
            return self.plain(asdict(value), place)
        if callable(value) or isinstance(value, Embeddable):
            return {FUNCTION: self._name(value)}
        try:
            if isinstance(value, timedelta):
                return milliseconds(value)
            if isinstance(value, date) and place[:1] == ("delays",) and place[-1] == "at":
                return iso(value)
            return self.meter.check(str.__str__(value) if isinstance(value, str) else value, "value")
        except DataError as error:
            problems.add(place, str(error))
            return None

    def _name(self, value: Any) -> str:
        if id(value) not in self.names:
            base = value.id if isinstance(value, Embeddable) else getattr(value, "__name__", type(value).__name__)
            inline = self.source.inline
            name = base if inline.get(base, value) == value else f"{base}#{len(inline)}"
            inline[name] = value
            self.names[id(value)] = name
        return self.names[id(value)]
