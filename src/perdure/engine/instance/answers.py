"""What functions answered in a transition, as differences from the context that the transition began with.

A function that adds one message to a list answers with the whole list. Each answer is stored as one of:
    ["value", answer]
    ["field", key, patch]         a new value for one field of the context
    ["fields", {key: patch}]      a mapping whose members are new values for the fields of their names
A patch is null where nothing differs.
"""

from collections.abc import Sequence
from typing import Any

from perdure.engine.instance.patches import Patch, difference, patched

# Beside a smaller context, answers are stored as they are.
MIN_CONTEXT_SIZE = 2000


def as_differences(answers: Sequence[Any], before: dict[str, Any], after: dict[str, Any]) -> list[list[Any]]:
    """It is empty if no answer has anything in common with the context."""
    stored = [_stored(answer, before, after) for answer in answers]
    return stored if any(each[0] != "value" for each in stored) else []


def _stored(answer: Any, before: dict[str, Any], after: dict[str, Any]) -> list[Any]:
    if answer and answer.__class__ in (dict, list, str):
        for key in before:
            if answer in (after.get(key), before[key]):
                return ["field", key, difference(before[key], answer)]
        if answer.__class__ is dict and not before.keys().isdisjoint(answer):
            return [
                "fields",
                {key: difference(before[key], it) if key in before else [it] for key, it in answer.items()},
            ]
    return ["value", answer]


def restored(differences: Sequence[list[Any]], before: dict[str, Any]) -> list[Any]:
    def field(key: str, patch: Patch | None) -> Any:
        return before[key] if patch is None else patched(before.get(key), patch)

    def answer(kind: str, *parts: Any) -> Any:
        if kind == "fields":
            return {key: field(key, patch) for key, patch in parts[0].items()}
        return field(*parts) if kind == "field" else parts[0]

    return [answer(*each) for each in differences]
