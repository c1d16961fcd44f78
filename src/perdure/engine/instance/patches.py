"""The difference between two JSON values, as JSON. Applying it restores types and the order of keys exactly.

A patch is one of:
    [value]                                                  the new value
    {"drop": [key], "keys": {key: patch}}                    a mapping's changes; new keys go at its end
    {"from": n, "to": n, "items": [[index, patch]], "add": [value]}    a slice of a list, with changes and a new end

Transitions share whatever they leave alone, so members are first compared by identity, in loops that run in C.
"""

from collections.abc import Iterable, Iterator
from operator import is_, is_not, length_hint
from typing import Any

Patch = list[Any] | dict[str, Any]


def difference(old: Any, new: Any) -> Patch | None:
    """The patch from `old` to `new`, or `None` if they are the same."""
    if old is new:
        return None
    if old.__class__ is not new.__class__:
        return [new]
    if old.__class__ is dict:
        return _of_mappings(old, new)
    if old.__class__ is list:
        return _of_lists(old, new)
    # Python takes 0.0 and -0.0 for equal.
    return None if old == new and (old.__class__ is not float or repr(old) == repr(new)) else [new]


def _replaced(old: list[Any], new: Iterable[Any]) -> Iterator[int]:
    """The indexes at which the two have other objects. Counting every index would take as long as comparing."""
    members = iter(old)
    are_replaced = map(is_not, members, new)
    while any(are_replaced):
        yield len(old) - length_hint(members) - 1


def _of_mappings(old: dict[str, Any], new: dict[str, Any]) -> Patch | None:
    before, keys = list(old), list(new)
    # Most often keys go from the front, as the items of a fan-out do, and then none has to be looked up.
    start = 0
    while start < len(before) and before[start] not in new:
        start += 1
    dropped, kept, values = before[:start], before[start:], list(old.values())[start:]
    if keys[: len(kept)] != kept:
        dropped, kept = [key for key in before if key not in new], [key for key in before if key in new]
        if keys[: len(kept)] != kept:
            return [new]
        values = [old[key] for key in kept]
    suspects = (kept[index] for index in _replaced(values, new.values()))
    changes = {key: patch for key in suspects if (patch := difference(old[key], new[key]))}
    changes.update((key, [new[key]]) for key in keys[len(kept) :])
    return {"drop": dropped, "keys": changes} if dropped or changes else None


def _of_lists(old: list[Any], new: list[Any]) -> Patch | None:
    if (start := len(old) - len(new)) > 0 and all(map(is_, reversed(old), reversed(new))):
        return {"from": start, "to": len(old), "items": [], "add": []}
    changes = [[index, patch] for index in _replaced(old, new) if (patch := difference(old[index], new[index]))]
    if not changes and len(old) == len(new):
        return None
    return {"from": 0, "to": len(new), "items": changes, "add": new[len(old) :]}


def patched(old: Any, patch: Patch) -> Any:
    """A new value, which shares with `old` all that the patch leaves alone."""
    if isinstance(patch, list):
        return patch[0]
    if "keys" in patch:
        mapping = old.copy()
        for key in patch["drop"]:
            del mapping[key]
        for key, change in patch["keys"].items():
            mapping[key] = patched(old.get(key), change)
        return mapping
    items = old[patch["from"] : patch["to"]]
    for index, change in patch["items"]:
        items[index] = patched(items[index], change)
    items += patch["add"]
    return items
