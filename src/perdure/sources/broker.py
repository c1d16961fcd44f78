"""What the consumer and the publisher need from a broker."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from perdure.errors import UsageError
from perdure.sources.address import Address

# A batch must fit in one commit, so that a failure cannot let its end overtake its beginning.
BATCH = 100
# A batch ends with the message that takes its bodies past this size.
BATCH_BYTES = 4 << 20
# In seconds: how long to wait for a message before looking whether to stop, and for a broker's answer.
IDLE = 0.2
TIMEOUT = 15

_CLASSES = {"amqp": "RabbitMQ", "amqps": "RabbitMQ", "kafka": "Kafka", "sqs": "SQS"}

Replay = int | str | Mapping[int, int]


@dataclass(frozen=True, slots=True, eq=False)
class Delivery:
    """`id` is the same on a redelivery, if the broker has such a thing. `handle` is for acknowledging."""

    body: bytes
    id: str | None
    traceparent: str | None
    handle: Any
    # Whether it only marks a key as deleted, and so is no event.
    is_tombstone: bool = False


class Broker:
    """Making one checks the address and does no I/O. After any error it is closed, and may be opened again.

    A delivery is outstanding from `receive` until it is acknowledged or the broker takes it back, as on `close`.
    """

    # How many deliveries may be outstanding.
    most_outstanding = 1000
    # Whether, once it is open, the broker has taken this consumer on. Kafka does that some time later.
    is_subscribed = True

    def __init__(self, address: Address) -> None:
        self.address = address

    def replay(self, offsets: Replay) -> None:
        raise UsageError(f"only Kafka can replay, and the broker is {self.address}")

    def open_to_receive(self) -> None:
        raise NotImplementedError

    def receive(self, most: int) -> list[Delivery]:
        """The next batch, in order. It is empty if nothing comes soon, and asking for none only stays subscribed."""
        raise NotImplementedError

    def is_outstanding(self, delivery: Delivery) -> bool:
        raise NotImplementedError

    def hold(self) -> None:
        """Keep what is outstanding from going to another consumer. It is cheap to call often."""

    def acknowledge(self, batch: Sequence[Delivery]) -> None:
        """Acknowledge these and no others. Earlier deliveries may stay outstanding."""
        raise NotImplementedError

    def open_to_publish(self) -> None:
        raise NotImplementedError

    def publish(self, body: bytes, id: str, key: str, headers: Mapping[str, str]) -> None:
        """Return once the broker has confirmed. Many threads may call this at once."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def broker_at(address: Address) -> Broker:
    name = _CLASSES.get(address.scheme)
    if name is None:
        raise UsageError("a broker's URL must begin with amqp://, amqps://, kafka:// or sqs://")
    broker: Broker = getattr(import_module(f"perdure.sources.{name.lower()}"), name)(address)
    return broker


def take_batch(deliveries: Iterable[Delivery], most: int) -> list[Delivery]:
    """Take a batch, of at least one if there is any. Nothing beyond it is consumed from `deliveries`."""
    batch, size = list[Delivery](), 0
    for delivery in deliveries:
        batch.append(delivery)
        size += len(delivery.body)
        if len(batch) >= most or size >= BATCH_BYTES:
            break
    return batch


def header_text(value: Any) -> str | None:
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes | bytearray) else value
    return text if text and isinstance(text, str) else None
