"""The messages that a consumer holds, unacknowledged, because their instances are locked."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from perdure.engine.records import Key, Message
from perdure.sources.broker import BATCH, Delivery, take_batch

# The batch that takes the bodies past this size is the last that is received.
MAX_HELD_BYTES = 32 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Decoded:
    delivery: Delivery
    message: Message

    @property
    def instance(self) -> str | Key:
        return self.message.instance_id


@dataclass
class Held:
    """The held messages, in the order in which they came. There may be `most` of them."""

    most: int
    messages: list[Decoded] = field(default_factory=list)

    @property
    def instances(self) -> set[str | Key]:
        return {each.instance for each in self.messages}

    @property
    def room(self) -> int:
        """How many messages the next batch may have, since all of them may have to be held."""
        size = sum(len(each.delivery.body) for each in self.messages)
        return 0 if size >= MAX_HELD_BYTES else max(min(self.most - len(self.messages), BATCH), 0)

    def retain(self, is_wanted: Callable[[Delivery], bool]) -> None:
        self.messages = [each for each in self.messages if is_wanted(each.delivery)]

    def firsts(self) -> list[Decoded]:
        """The first message of each instance."""
        found: dict[str | Key, Decoded] = {}
        for each in self.messages:
            found.setdefault(each.instance, each)
        return list(found.values())

    def batch(self, locked: Container[str | Key]) -> list[Decoded]:
        """The first messages of the instances that are not `locked`."""
        free = {each.delivery: each for each in self.messages if each.instance not in locked}
        return [free[delivery] for delivery in take_batch(free, BATCH)]
