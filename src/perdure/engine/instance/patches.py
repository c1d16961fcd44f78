"""The difference between two JSON values, as JSON. Applying it restores types and the order of keys exactly.

A patch is one of:
    [value]                                                  the new value
    {"drop": [key], "keys": {key: patch}}                    a mapping's changes; new keys go at its end
    {"to": n, "items": [[index, patch]], "add": [value]}     the start of a list, with changes and a new end
    {"splice": [start, end, [value]], "then": patch}         a list in which members went or came before its end
    {"from": n, "before": text, "after": text}               a long text from a position on, with new ends

Transitions share whatever they leave alone, so members are first compared by identity, in loops that run in C.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import is_not, length_hint
from typing import Any

Patch = list[Any] | dict[str, Any]

_SHORT_TEXT = 200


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
    if old.__class__ is str and len(old) > _SHORT_TEXT and old != new:
        return _of_texts(old, new)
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


def _of_texts(old: str, new: str) -> Patch:
    if new.endswith(old):
        return {"from": 0, "before": new[: -len(old)], "after": ""}
    start = old.find(new[:_SHORT_TEXT])
    if start >= 0 and new.startswith(old[start:]):
        return {"from": start, "before": "", "after": new[len(old) - start :]}
    return [new]


def _of_lists(old: list[Any], new: list[Any]) -> Patch | None:
    last = min(len(old), len(new)) - 1
    # Members that have moved show at the end.
    if last > 0 and old[last] != new[last] and (splice := _splice(old, new)):
        start, end, members = splice
        return {"splice": splice, "then": _by_position([*old[:start], *members, *old[end:]], new)}
    return _by_position(old, new)


def _splice(old: list[Any], new: list[Any]) -> list[Any] | None:
    """What to take out of `old` or put into it, at one place, for the members that follow to be in their positions."""
    start = next(index for index in _replaced(old, new) if old[index] != new[index])
    with suppress(ValueError):
        end = old.index(new[start], start)
        if old[end:] == new[start : start + len(old) - end]:
            return [start, end, []]
    with suppress(ValueError):
        end = new.index(old[start], start)
        if new[end:] == old[start : start + len(new) - end]:
            return [start, start, new[start:end]]
    return None


def _by_position(old: list[Any], new: list[Any]) -> Patch | None:
    changes = [[index, patch] for index in _replaced(old, new) if (patch := difference(old[index], new[index]))]
    if not changes and len(old) == len(new):
        return None
    return {"to": len(new), "items": changes, "add": new[len(old) :]}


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
    if "splice" in patch:
        start, end, members = patch["splice"]
        spliced = [*old[:start], *members, *old[end:]]
        return patched(spliced, patch["then"]) if patch["then"] else spliced
    if "after" in patch:
        return patch["before"] + old[patch["from"] :] + patch["after"]
    items = old[: patch["to"]]
    for index, change in patch["items"]:
        items[index] = patched(items[index], change)
    items += patch["add"]
    return items
