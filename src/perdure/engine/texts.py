"""Filters and keys as the command, HTTP and the brokers write them."""

import json
import re
from collections.abc import Iterable
from typing import Any

from perdure.chart.data import brief
from perdure.engine.arguments import correlation_key
from perdure.engine.records import Key
from perdure.errors import DataError

_WORDS = {"null": None, "true": True, "false": False}


def without_stray_spaces(text: str) -> str:
    """Text that is copied from a page or a mail may also have spaces of no width."""
    return re.sub(r"[\s\u200b\u2060\ufeff]+", " ", text).strip()


def _value(text: str) -> Any:
    """A number stays text, which loses no digit. The field's type says how that is compared."""
    if not text.startswith(('"', "[")):
        return _WORDS.get(text, text)
    try:
        return json.loads(text, parse_float=str)
    except (ValueError, RecursionError):
        raise DataError(f"{brief(text)} begins as JSON does, but is not JSON; write it as a JSON string") from None


def where_of(terms: Iterable[str]) -> dict[str, Any]:
    """The filter `where`, from terms such as `team=a`, `cents__gte=90` and `team__in=a,b`."""
    where: dict[str, Any] = {}
    for term in terms:
        name, has_value, text = (part.strip() for part in term.partition("="))
        if not (has_value and name.isidentifier()):
            raise DataError(f"{brief(term)} is not a condition; write team=a, cents__gte=90 or team__in=a,b")
        if name in where:
            raise DataError(
                f"{brief(name)} is given twice; to allow either value, write {name.partition('__')[0]}__in=a,b"
            )
        is_listed = name.endswith("__in") and not text.startswith("[")
        where[name] = [_value(each.strip()) for each in text.split(",")] if is_listed else _value(text)
    return where


def split_key_name(text: Any) -> tuple[str, str]:
    """A chart's id and a key's name, from `claim.ref`."""
    chart, _, name = text.rpartition(".") if isinstance(text, str) else ("", "", "")
    if not (chart and name.isidentifier()):
        raise DataError(f"{brief(text)} is not a chart's id and a key's name, such as 'claim.ref'")
    return chart, name


def key_of(data: Any, name: tuple[str, str] | None = None) -> Key:
    """A key from its JSON form, or from its bare value if its chart and `name` are known."""
    if name is not None and not isinstance(data, dict):
        return correlation_key(Key(*name, data))
    if not (isinstance(data, dict) and data.keys() == {"chart", "name", "value"}):
        raise DataError('a key is written as {"chart": ..., "name": ..., "value": ...}')
    return correlation_key(Key(**data))


def addressed(fields: dict[str, Any], key_name: tuple[str, str] | None = None) -> dict[str, Any]:
    """The arguments of a `Message`, from fields that may have a `key` in place of an `instance_id`."""
    rest = {name: value for name, value in fields.items() if name != "key"}
    if fields.get("key") is None:
        return rest
    if fields.get("instance_id") is not None:
        raise DataError("the message has both an 'instance_id' and a 'key'")
    return rest | {"instance_id": key_of(fields["key"], key_name)}
