"""The messages that a consumer holds, unacknowledged, because their instances are locked."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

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


class Held:
    """The held messages, in the order in which they came."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._messages: list[Decoded] = []
        self._size = 0
        self.instances: set[str | Key] = set()

    def __len__(self) -> int:
        return len(self._messages)

    @property
    def room(self) -> int:
        """How many messages the next batch may have, since all of them may have to be held."""
        return 0 if self._size >= MAX_HELD_BYTES else max(min(self._most - len(self), BATCH), 0)

    def add(self, messages: Iterable[Decoded]) -> None:
        for each in messages:
            self._messages.append(each)
            self._size += len(each.delivery.body)
            self.instances.add(each.instance)

    def retain(self, is_wanted: Callable[[Delivery], bool]) -> None:
        kept = [each for each in self._messages if is_wanted(each.delivery)]
        self._messages, self._size, self.instances = [], 0, set()
        self.add(kept)

    def firsts(self) -> list[Decoded]:
        """The first message of each instance."""
        found: dict[str | Key, Decoded] = {}
        for each in self._messages:
            found.setdefault(each.instance, each)
        return list(found.values())

    def batch(self, locked: Container[str | Key]) -> list[Decoded]:
        """The first messages of the instances that are not `locked`."""
        free = {each.delivery: each for each in self._messages if each.instance not in locked}
        return [free[delivery] for delivery in take_batch(free, BATCH)]
