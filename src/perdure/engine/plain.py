"""JSON as the command and HTTP both take and give it. Times stay epoch milliseconds."""

from collections import Counter
from dataclasses import fields, is_dataclass
from typing import Any

from perdure.chart.data import brief
from perdure.core.refusals import Verdict
from perdure.core.snapshot import Snapshot
from perdure.engine.records import Instance, PendingEffect, Receipt
from perdure.errors import DataError, PerdureError, Refusal


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Without it the last of two values would win, and the other be lost without a word."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"the key {brief(repeated)} is given twice")
    return mapping


def plain_reason(reason: Refusal | None) -> dict[str, Any] | None:
    return None if reason is None else {"kind": reason.kind, "guard": reason.guard, "message": str(reason)}


def waiting_in_words(effect: PendingEffect) -> str:
    """What follows "waits for"."""
    if effect.waits_for == "limit":
        return f"the limit of {', and of '.join(map(str, effect.limits))}"
    words = {"turn": "an earlier effect", "retry": "its retry", "worker": "a worker", "operator": "an operator"}
    return words.get(effect.waits_for or "", "")


def plain(value: Any) -> Any:
    """Convert a record, a snapshot, an error, or a list of those. An instance's snapshot joins its fields."""
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, PerdureError):
        reason = plain_reason(value) if isinstance(value, Refusal) else None
        return {"type": type(value).__name__, "message": str(value), "data": reason}
    if isinstance(value, Snapshot):
        data = {name: getattr(value, name) for name in ("state", "value", "status", "context", "output", "error")}
        return {**data, "tags": sorted(value.tags), "accepts": value.accepts, "deferred": value.ledger.deferred}
    if isinstance(value, Receipt):
        data = {name: plain(getattr(value, name)) for name in ("outcome", "snapshot", "version", "error")}
        return {**data, "reason": plain_reason(value.reason)}
    if isinstance(value, Verdict):
        return {"can": bool(value), "reason": plain_reason(value.reason)}
    if not is_dataclass(value):
        return value
    data = {field.name: plain(getattr(value, field.name)) for field in fields(value) if field.name[0] != "_"}
    if isinstance(value, Instance):
        data.update(data.pop("snapshot"), cursor=value.cursor)
    return data
