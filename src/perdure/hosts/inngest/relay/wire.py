"""The Inngest events that a host's functions exchange. Runs under way hold them, so their fields can only be added to.

Users' data travels as JSON text, since Inngest's own JSON sorts keys and rounds large numbers.
"""

import base64
import time
import zlib
from dataclasses import asdict, dataclass
from typing import Any

import inngest

from perdure.chart.data import dumps, loads
from perdure.hosts.turns.state import Data, Limits
from perdure.hosts.turns.wire import key_of

# An event may have 3 MiB. One that carries an instance on holds its state and its mailbox.
LIMITS = Limits("Inngest", message=250_000, state=1_000_000)

DAY = 86_400_000
# Inngest's smallest plan lets a run sleep for a week.
LONGEST_WAIT = 6 * DAY


def now() -> int:
    return time.time_ns() // 1_000_000


def pack(value: Any) -> str:
    return base64.b64encode(zlib.compress(dumps(value).encode(), 1)).decode()


def unpack(packed: str) -> Any:
    return loads(zlib.decompress(base64.b64decode(packed)).decode())


@dataclass(frozen=True, slots=True)
class Message:
    """An event, a function's result or a child's report, on its way to the instance `to`."""

    to: str
    # Copies have the same id. It is a digest, so that an expression can hold it.
    id: str
    # What `Turn.take` reads.
    text: str
    sent: int
    queue: str = "inbox"
    # What an outside sender gave.
    event_id: str | None = None
    source: str = ""
    sequence_id: int | None = None
    # For a message from an instance, that instance, and the id of the last one that it sent to this receiver.
    sender: str | None = None
    follows: str | None = None

    @staticmethod
    def read(event: inngest.Event) -> "Message":
        fields: Any = event.data["message"]
        return Message(**fields)

    @property
    def size(self) -> int:
        return len(self.text.encode()) + 500


@dataclass(frozen=True, slots=True)
class Events:
    """Makes the events of the host that has this `name`. Each is about one instance, which `data.key` stands for."""

    name: str

    def named(self, kind: str) -> str:
        return f"{self.name}/{kind}"

    def about(self, instance_id: str, kind: str, data: Data | None = None, once: str = "") -> inngest.Event:
        """Of the events of one kind that have the same `once`, Inngest starts a function only for the first."""
        fields = {"actorId": instance_id, "key": key_of(instance_id), **(data or {})}
        return inngest.Event(name=self.named(kind), id=once and f"{self.named(kind)}:{once}", data=fields)

    def relay(self, message: Message) -> inngest.Event:
        return self.about(message.to, "message", {"id": message.id, "message": asdict(message)})

    def ack(self, message: Message) -> inngest.Event:
        return self.about(message.to, "ack", {"id": message.id})

    def dead_letter(self, instance_id: str, event: Any, reason: str, once: str, **more: Any) -> inngest.Event:
        return self.about(instance_id, "dead-letter", {"event_json": dumps(event), "reason": reason, **more}, once)

    def undelivered(self, message: Message, reason: str) -> inngest.Event:
        body, order = loads(message.text), {"source": message.source or None, "sequence_id": message.sequence_id}
        once = f"{key_of(message.to)}:{message.id}:{message.sent}"
        return self.dead_letter(message.to, body.get("event", body), reason, once, event_id=message.event_id, **order)

    async def next_delivery(self, step: inngest.Step, id: str, instance_id: str, timeout: int) -> Message | None:
        """Wait for a relay's next copy, for `timeout` milliseconds rounded up to Inngest's whole seconds."""
        seconds, mine = max(1, -(-timeout // 1000)), f'async.data.key == "{key_of(instance_id)}"'
        arrival = await step.wait_for_event(id, event=self.named("deliver"), if_exp=mine, timeout=seconds * 1000)
        return Message.read(arrival) if arrival else None
