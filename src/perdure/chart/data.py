"""JSON data: what may be stored, and how it becomes text.

The standard encoder turns integer keys into text and tuples into lists without a word, so a replay would see other
values than the first run. Everything is therefore checked on the way in. Only the exact JSON types pass, and models,
whose types say how their data is read back.
"""

import json
import math
from collections.abc import Iterator, Mapping
from gc import is_tracked
from typing import Any, get_origin

from perdure.chart.records import SCALARS, is_model, readable, types_in
from perdure.chart.writing import dump, model_data, to_data
from perdure.errors import DataError, path_text

MAX_DEPTH = 100
MAX_INTEGER_BITS = 4096
MAX_NAME_LENGTH = 500
# Python compares integers up to this one fastest.
SMALL = (1 << 30) - 1
MAX_EVENT_SIZE = 1 << 20
MAX_SNAPSHOT_SIZE = 8 << 20

Event = dict[str, Any]

# The C encoder is made once. `JSONEncoder.encode` makes one for each value, which costs more than a small value.
_encode = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring, None, ":", ",", False, False, False
)
loads = json.JSONDecoder().decode


def dumps(value: Any) -> str:
    return "".join(_encode(value, 0))


_ADVICE = {
    "tuple": "use a list",
    "set": "use a list",
    "datetime": "put it in a model or a dataclass, or use its isoformat() or epoch milliseconds",
    "date": "put it in a model or a dataclass, or use its isoformat()",
    "Decimal": "put it in a model or a dataclass, or use text or an integer of the smallest unit",
    "UUID": "put it in a model or a dataclass, or use str()",
    "bytes": "decode it, or use base64",
}


class _RefusedError(Exception):
    def __init__(self, reason: str, whole: bool = False, fields: Mapping[str, str] | None = None) -> None:
        """`fields` are the faults inside a model."""
        self.reason = reason
        self.whole = whole
        self.fields = fields or {"": reason}
        self.keys: list[str | int] = []


class Meter:
    """Checks and copies values against one allowance, counted roughly in characters of JSON."""

    __slots__ = ("left", "limit", "takes_scalars")

    def __init__(self, limit: int, takes_scalars: bool = False) -> None:
        """With `takes_scalars`, one of the `SCALARS` that is outside any model becomes its JSON form."""
        self.limit = self.left = limit
        self.takes_scalars = takes_scalars

    def check(self, value: Any, name: str) -> Any:
        if value.__class__ not in _JSON and isinstance(value, Mapping) and not is_model(value.__class__):
            value = dict(value)
        try:
            return self._copy(value, MAX_DEPTH)
        except _RefusedError as refusal:
            keys = [] if refusal.whole else refusal.keys[::-1]
            fields = {joined_path(path_text(keys), inner): reason for inner, reason in refusal.fields.items()}
            raise DataError(f"{path_text(keys, name)} {refusal.reason}", fields) from None

    def _copy(self, value: Any, depth: int) -> Any:
        kind = value.__class__
        self.left -= len(value) + 3 if kind is str else 4
        if self.left < 0:
            raise _RefusedError(f"is larger than the limit of {self.limit >> 20} MiB", whole=True)
        if kind is str:
            if not value.isascii() and not is_unicode(value):
                raise _RefusedError("has a lone surrogate, which is not text")
        elif kind is int:
            if value.bit_length() > 32:
                self.left -= value.bit_length() // 3
                if value.bit_length() > MAX_INTEGER_BITS:
                    raise _RefusedError(f"is an integer of more than {MAX_INTEGER_BITS} bits")
        elif kind is dict or kind is list:
            return self._copy_members(value, depth)
        elif kind is float:
            if not math.isfinite(value):
                raise _RefusedError(f"is {value}, which JSON cannot hold")
        elif value is not None and kind is not bool:
            if is_model(kind):
                try:
                    return self._copy(model_data(value, kind.__name__), depth)
                except DataError as error:
                    raise _RefusedError(f"cannot be stored: {error}", fields=error.fields) from None
            if self.takes_scalars and isinstance(value, SCALARS):
                return self._copy(dump(value, Any, kind.__name__), depth)
            advice = _ADVICE.get(kind.__name__, "use text, a number, a boolean, None, a list or a dict")
            raise _RefusedError(f"is a {kind.__name__}, which is not JSON data; {advice}")
        return value

    def _copy_members(self, value: Any, depth: int) -> Any:
        if not depth:
            raise _RefusedError(f"nests deeper than {MAX_DEPTH} levels, or contains itself", whole=True)
        is_list = value.__class__ is list
        copied = value.copy()
        for key, member in enumerate(value) if is_list else value.items():
            if not is_list:
                if key.__class__ is not str or not (key.isascii() or is_unicode(key)):
                    raise _RefusedError(f"has the key {key!r}, but JSON keys are text")
                self.left -= len(key) + 3
            try:
                copied[key] = self._copy(member, depth - 1)
            except _RefusedError as refusal:
                refusal.keys.append(key)
                raise
        return copied


def joined_path(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner and not inner.startswith("[") else outer + inner


def check(value: Any, name: str, limit: int = MAX_EVENT_SIZE) -> Any:
    """Return a copy of `value`, or raise `DataError` with the path of what would not come back as it went in."""
    return value.copy() if is_slight(value) else Meter(limit).check(value, name)


def output_data(value: Any, name: str, annotation: Any = None, limit: int = MAX_EVENT_SIZE) -> Any:
    """What a function returned, as JSON data. Its work is done by now, so all is taken whose meaning is plain.

    That is what `check` takes, the standard library's scalars, and whatever the function's `annotation` declares.
    """
    if is_slight(value):
        return value.copy()
    if annotation is not None and types_in(annotation) and _has_model(value) and (declared := readable(annotation)):
        # Its models will be read as the annotation says, so they have to come back as they are.
        return _as_declared(value, declared, name, limit)
    try:
        return Meter(limit, takes_scalars=True).check(value, name)
    except DataError as error:
        if not (declared := readable(annotation)):
            raise
        try:
            return _as_declared(value, declared, name, limit)
        except DataError as second:
            raise second if second.fields else error from None


def _as_declared(value: Any, declared: Any, name: str, limit: int) -> Any:
    is_listed = get_origin(declared) is list and isinstance(value, tuple | set | frozenset | Iterator)
    return check(to_data(list(value) if is_listed else value, declared, name), name, limit)


def _has_model(value: Any, depth: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list | tuple):
        return value.__class__ not in _JSON and is_model(value.__class__)
    return depth > 0 and any(_has_model(it, depth - 1) for it in (value.values() if isinstance(value, dict) else value))


def is_same(old: Any, new: Any) -> bool:
    """Whether two values are the same JSON. Python takes `1` and `True` for equal, and ignores the order of keys."""
    if old.__class__ is not new.__class__ or old != new:
        return False
    return old is new or old.__class__ not in _CONTAINERS or dumps(old) == dumps(new)


def is_slight(value: Any) -> bool:
    """Whether this is a mapping of a few short values, as most events are. Such a value needs no further check."""
    if value.__class__ is not dict or len(value) > 16:
        return False
    for key in value:
        member = value[key]
        kind = member.__class__
        if kind is int:
            if not -SMALL < member < SMALL:
                return False
        elif kind is str:
            if len(member) > 200 or not member.isascii():
                return False
        elif kind is not bool and member is not None:
            return False
        if key.__class__ is not str or len(key) > 200 or not key.isascii():
            return False
    return True


def is_slight_scalar(value: Any) -> bool:
    """Whether this is short text, a small number, a boolean or `None`, which needs no further check either."""
    kind = value.__class__
    if kind is str:
        return len(value) <= 200 and bool(value.isascii())
    return value is None or kind is bool or ((kind is int or kind is float) and -SMALL < value < SMALL)


def copy(value: Any) -> Any:
    """Copy data that is already checked."""
    kind = value.__class__
    if kind is dict:
        # The garbage collector has to track a dict that holds a list or a dict. Asking it spares a look at each
        # member of one that does not, which is most of the time of a copy.
        if not is_tracked(value):
            return value.copy()
        value = value.copy()
        for key in value:
            if value[key].__class__ in _CONTAINERS:
                value[key] = copy(value[key])
    elif kind is list:
        return [copy(member) if member.__class__ in _CONTAINERS else member for member in value]
    return value


_CONTAINERS = frozenset({dict, list})
_JSON = _CONTAINERS | {str, int, float, bool, type(None)}


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def brief(value: Any) -> str:
    """Quote a value for a message. A container is only named, since its text could be of any size."""
    return kind_name(value) if value.__class__ in _CONTAINERS else f"{value!r:.60}"


def kind_name(value: Any) -> str:
    """Name a value's kind for a message."""
    names = {dict: "a mapping", list: "a list", str: "text", bool: "a boolean", int: "a number", float: "a number"}
    return "null" if value is None else names.get(type(value), f"a {type(value).__name__}")
