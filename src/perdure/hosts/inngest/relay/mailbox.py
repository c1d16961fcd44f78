"""Dropping copies, and putting messages in their senders' order. Relays deliver at least once, in any order.

A mailbox is not stored with each step, since it can be large. Each replay rebuilds it from the run's waits, so a change
to what this code decides breaks the runs that are under way.
"""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from perdure.hosts.inngest.relay.wire import DAY, Message
from perdure.hosts.turns.state import Data

MAX_SEEN = 10_000
MAX_SOURCES = 1000
# The bytes of waiting messages beyond which more stay with their relays. Instances' own messages get twice as much.
ROOM = 400_000
# By this time after a message was sent, the relay of any message before it has given up.
GAP_TIMEOUT = 2 * DAY


class Posted(NamedTuple):
    """A message between this instance and another."""

    other: str
    id: str
    sent: int


class Rejected(NamedTuple):
    message: Message
    reason: str


@dataclass
class Mailbox:
    # The ids of the latest messages that have had their turn, oldest first.
    seen: dict[str, None] = field(default_factory=dict)
    # The next `sequence_id` of each source.
    sequences: dict[str, int] = field(default_factory=dict)
    # Messages that wait for an earlier one, and those that wait for the instance.
    early: list[Message] = field(default_factory=list)
    ready: list[Message] = field(default_factory=list)
    # By receiver, this instance's last message while that may still be on its way.
    posted: dict[str, Posted] = field(default_factory=dict)
    # By sender, its last message here while another may follow it. `seen` can forget that one sooner.
    received: dict[str, Posted] = field(default_factory=dict)
    # What has to be reported as dead letters. It is empty between two turns.
    rejected: list[Rejected] = field(default_factory=list)

    def to_json(self) -> Data:
        waiting = {"early": [asdict(each) for each in self.early], "ready": [asdict(each) for each in self.ready]}
        last = {"posted": list(map(list, self.posted.values())), "received": list(map(list, self.received.values()))}
        return {"seen": list(self.seen), "sequences": self.sequences, **waiting, **last}

    @staticmethod
    def from_json(saved: Data) -> "Mailbox":
        early, ready = ([Message(**each) for each in saved[name]] for name in ("early", "ready"))
        posted, received = ({each[0]: Posted(*each) for each in saved[name]} for name in ("posted", "received"))
        return Mailbox(dict.fromkeys(saved["seen"]), saved["sequences"], early, ready, posted, received)

    def accept(self, message: Message, queues: Collection[str]) -> bool:
        """Take a delivery, and say whether its relay may stop. `queues` are those that the instance now reads."""
        if self._is_copy(message):
            return True
        if message.sequence_id is not None and message.source not in self.sequences:
            if len(self.sequences) >= MAX_SOURCES:
                self.rejected.append(Rejected(message, f"an instance may have at most {MAX_SOURCES:,} sources"))
                return True
            self.sequences[message.source] = 1
        # A full mailbox must not keep out the very message that the instance waits for.
        is_awaited = self._has_turn(message, 0) and message.queue in queues
        room = ROOM if message.sender is None else 2 * ROOM
        if not is_awaited and sum(each.size for each in (*self.early, *self.ready, message)) > room:
            return False
        self.early.append(message)
        self._release(0)
        return True

    def first_in(self, queues: Collection[str]) -> Message | None:
        return next((each for each in self.ready if each.queue in queues), None)

    def next_expiry(self) -> int | None:
        return min((each.sent + GAP_TIMEOUT for each in self.early), default=None)

    def expire(self, now: int) -> None:
        """An instance's message goes on without the one before it. A numbered event must not, so it is rejected."""
        self._release(now)
        for message in [each for each in self.early if each.sent + GAP_TIMEOUT <= now]:
            self.early.remove(message)
            self.rejected.append(Rejected(message, f"event {self.sequences[message.source]} has not come before it"))
        self.posted, self.received = (
            {other: last for other, last in each.items() if last.sent + lasts > now}
            for each, lasts in ((self.posted, GAP_TIMEOUT), (self.received, 2 * GAP_TIMEOUT))
        )

    def _is_copy(self, message: Message) -> bool:
        if message.id in self.seen or any(each.id == message.id for each in self.early):
            return True
        number, source = message.sequence_id, message.source
        if number is None:
            return False
        is_held = any((each.source, each.sequence_id) == (source, number) for each in self.early)
        return is_held or number < self.sequences.get(source, 1)

    def _has_turn(self, message: Message, now: int) -> bool:
        if message.sequence_id is not None:
            return message.sequence_id == self.sequences[message.source]
        last = self.received.get(message.sender or "")
        return (
            message.follows in (None, last and last.id)
            or message.follows in self.seen
            or message.sent + GAP_TIMEOUT <= now
        )

    def _release(self, now: int) -> None:
        while released := [each for each in self.early if self._has_turn(each, now)]:
            message = min(released, key=lambda each: each.sent)
            self.early.remove(message)
            self.ready.append(message)
            if message.sequence_id is not None:
                self.sequences[message.source] += 1
            if message.sender is not None and message.queue == "inbox":
                self.received[message.sender] = Posted(message.sender, message.id, message.sent)
            elif message.sender != message.to:
                self.received.pop(message.sender or "", None)  # A child's report is its last message.
            self.seen[message.id] = None
            if len(self.seen) > MAX_SEEN:
                del self.seen[next(iter(self.seen))]
