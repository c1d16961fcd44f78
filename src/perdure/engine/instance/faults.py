"""Failures and dead letters, in the form in which they are stored."""

import secrets
import traceback
from dataclasses import dataclass, replace
from typing import Any

from perdure.chart.data import dumps, loads
from perdure.core.calling import failure_data
from perdure.durable.attempts import Fault
from perdure.engine.records import Key, Message

_MAX_TRACEBACK = 20_000


def storable(text: str) -> str:
    """No database takes a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()


def fault_of(error: BaseException) -> Fault:
    return Fault(failure_data(error), storable("".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]))


def own_fault(type: str, message: str, data: Any = None) -> Fault:
    """A failure that the engine finds, and that no exception stands behind."""
    return Fault({"type": type, "message": message, "data": data})


def stored_message(data: dict[str, Any]) -> Message:
    """A message from its arguments as JSON, in which a `Key` is a mapping of its fields."""
    to = data["instance_id"]
    return replace(Message(**data), instance_id=Key(**to) if isinstance(to, dict) else to)


def letter_id(now: int) -> str:
    """Dead letters are listed in the order of their ids, so the time comes first."""
    return f"{now:011x}{secrets.token_hex(6)}"


@dataclass(frozen=True, slots=True)
class StoredLetter:
    """`message` has the arguments of a `Message`, unless the letter is malformed. The rest is for one from a broker."""

    message: dict[str, Any] | None
    fault: Fault
    body: str | None = None
    queue: str = ""
    event_id: str | None = None

    def text(self) -> str:
        data = {"message": self.message, "error": self.fault.error, "traceback": self.fault.traceback}
        return dumps(data | {"body": self.body, "queue": self.queue, "event_id": self.event_id})

    @staticmethod
    def parse(text: str) -> "StoredLetter":
        data = loads(text)
        fault = Fault(data["error"], data["traceback"])
        return StoredLetter(data["message"], fault, data.get("body"), data.get("queue", ""), data.get("event_id"))
