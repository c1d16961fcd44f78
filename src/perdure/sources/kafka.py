"""Kafka. To acknowledge is to commit the group's offsets, which the client is never left to do by itself."""

import json
import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any

from perdure.errors import UsageError, extra
from perdure.sources.address import Address
from perdure.sources.broker import IDLE, TIMEOUT, Broker, Delivery, Replay, header_text, take_batch

with extra("kafka"):
    from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

_NAMED = {
    "group": "group.id",
    "mechanism": "sasl.mechanism",
    "cafile": "ssl.ca.location",
    "certfile": "ssl.certificate.location",
    "keyfile": "ssl.key.location",
}
_CONSUMER_DEFAULTS = {"group.id": "perdure", "auto.offset.reset": "earliest", "queued.max.messages.kbytes": 16384}
_CONSUMER_RULES: dict[str, Any] = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": False,
}
# Only the statistics say whether the group's coordinator is in reach.
_CONSUMER_RULES |= {"statistics.interval.ms": 1000}
# Keys go to the partitions that Java's client would choose.
_PRODUCER_DEFAULTS = {"partitioner": "murmur2_random", "message.timeout.ms": TIMEOUT * 1000}
_PRODUCER_RULES = {"enable.idempotence": True, "acks": "all", "delivery.report.only.error": False}
# The partitions have moved. Their next owner reads the batch again, and finds that it is stored.
_REBALANCED = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.STALE_MEMBER_EPOCH,
    KafkaError.FENCED_MEMBER_EPOCH,
    KafkaError._ASSIGNMENT_LOST,
)


@dataclass(slots=True)
class _Progress:
    """What has been received from one partition since it was assigned."""

    # By offset, in order.
    outstanding: dict[int, Delivery] = field(default_factory=dict)
    end: int = 0
    committed: int | None = None

    @property
    def resume_at(self) -> int:
        """The offset to commit, which is never past a message that is outstanding."""
        return next(iter(self.outstanding), self.end)


def _headers(message: Any) -> dict[str, Any]:
    """If a name is not UTF-8, the client sets an error and still returns a list, whose use would crash the process."""
    try:
        # Python stops checking for such an error at a plain call that it has made often, but never in `methodcaller`.
        return dict(methodcaller("headers")(message) or ())
    except (SystemError, UnicodeError):
        return {}


class Kafka(Broker):
    _consumer: Any = None
    _producer: Any = None

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        options = address.options
        address.expect("kafka://host:port/topic", {"tls", *_NAMED, *(name for name in options if "." in name)})
        has_files = any(name.endswith("file") for name in options)
        tls = options.get("tls", "true" if has_files else "false")
        if tls != "true" and (tls != "false" or has_files):
            raise UsageError(f"the option tls of {address} must be true, or false with no certificate")
        protocols = ("SASL_PLAINTEXT", "SASL_SSL") if address.user else ("PLAINTEXT", "SSL")
        settings: dict[str, Any] = {"bootstrap.servers": address.host, "security.protocol": protocols[tls == "true"]}
        if address.user:
            settings |= {"sasl.mechanism": "PLAIN", "sasl.username": address.user, "sasl.password": address.password}
        settings |= {_NAMED.get(name, name): value for name, value in options.items() if name != "tls"}
        self._settings = {**settings, "logger": logging.getLogger("perdure.kafka")}
        self._topic = address.path[0]
        self._has_new_protocol = options.get("group.protocol", "").strip().lower() == "consumer"
        is_cooperative = "cooperative-sticky" in options.get("partition.assignment.strategy", "")
        # Such a group adds partitions to those that a consumer has, and the client refuses a whole new assignment.
        self._is_incremental = self._has_new_protocol or is_cooperative
        # The offsets to replay from, by partition or `None` for all. A partition is `_replayed` at its first commit.
        self._replays: dict[int | None, int] = {}
        self._replayed: set[int] = set()
        self._fault: KafkaError | None = None
        self._progress: dict[int, _Progress] = {}
        self._is_paused = False

    def replay(self, offsets: Replay) -> None:
        pairs = [f"{key}:{value}" for key, value in offsets.items()] if isinstance(offsets, Mapping) else None
        for pair in pairs or str(offsets).split(","):
            found = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,18})", pair.strip())
            if found is None:
                raise UsageError(f"replay_from must be an offset, or partition:offset pairs, not {offsets!r:.60}")
            self._replays[int(found[1]) if found[1] else None] = int(found[2])

    def open_to_receive(self) -> None:
        self._fault, self._progress, self._is_paused, self.is_subscribed = None, {}, False, False
        callbacks = {"error_cb": self._on_error, "stats_cb": self._on_statistics}
        self._consumer = Consumer(_CONSUMER_DEFAULTS | self._settings | _CONSUMER_RULES | callbacks)
        try:
            self._consumer.list_topics(self._topic, timeout=5)
        except KafkaException:
            self._consumer.poll(0)  # logs the cause, such as a refused password
            raise
        self._consumer.subscribe([self._topic], on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._lost)

    def _on_error(self, error: KafkaError) -> None:
        if error.fatal() or error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._fault = error

    def _on_statistics(self, text: str) -> None:
        """A rebalance changes nothing. The new protocol never tells a consumer that stands by that it has joined."""
        group = json.loads(text)["cgrp"]
        has_joined = self.is_subscribed or self._has_new_protocol or group["join_state"] == "steady"
        self.is_subscribed = group["state"] == "up" and has_joined

    def _assigned(self, consumer: Any, partitions: list[Any]) -> None:
        for each in partitions:
            offset = self._replays.get(each.partition, self._replays.get(None))
            if offset is not None and each.partition not in self._replayed:
                first, end = consumer.get_watermark_offsets(each, timeout=TIMEOUT)
                if offset <= end:
                    each.offset = max(offset, first)
        if self._is_incremental:
            consumer.incremental_assign(partitions)
        else:
            consumer.assign(partitions)
        # A partition that comes back is still paused if it was when it left.
        self._pause_or_resume(consumer, partitions)
        self.is_subscribed = True

    def _lost(self, consumer: Any, partitions: list[Any]) -> None:
        """The group has put this consumer out, and it has to join again."""
        self.is_subscribed = False
        self._revoked(consumer, partitions)

    def _revoked(self, consumer: Any, partitions: list[Any]) -> None:
        """Their next owner, which may be this consumer, reads again all that is outstanding."""
        for each in partitions:
            self._progress.pop(each.partition, None)

    def _pause_or_resume(self, consumer: Any, partitions: list[Any]) -> None:
        (consumer.pause if self._is_paused else consumer.resume)(partitions)

    def receive(self, most: int) -> list[Delivery]:
        # A consumer that stopped polling would hold up the group's rebalances, and then lose its partitions.
        if self._is_paused != (not most):
            self._is_paused = not most
            self._pause_or_resume(self._consumer, self._consumer.assignment())
        batch = take_batch(self._deliveries(), most)
        if self._fault is not None:
            raise KafkaException(self._fault)
        return list(filter(self.is_outstanding, batch))

    def _deliveries(self) -> Iterator[Delivery]:
        message = self._consumer.poll(IDLE)
        while message is not None:
            if message.error():
                raise KafkaException(message.error())
            headers, partition, offset = _headers(message), message.partition(), message.offset()
            # The time tells this message from the one at its offset in an earlier topic of the same name.
            position = f"kafka:{self._topic}:{partition}:{offset}:{message.timestamp()[1]}"
            id, trace = header_text(headers.get("message_id")) or position, header_text(headers.get("traceparent"))
            delivery = Delivery(message.value() or b"", id, trace, (partition, offset), message.value() is None)
            progress = self._progress.setdefault(partition, _Progress())
            progress.outstanding[offset], progress.end = delivery, offset + 1
            yield delivery
            message = self._consumer.poll(0)

    def is_outstanding(self, delivery: Delivery) -> bool:
        partition, offset = delivery.handle
        return partition in self._progress and self._progress[partition].outstanding.get(offset) is delivery

    def acknowledge(self, batch: Sequence[Delivery]) -> None:
        for delivery in batch:
            partition, offset = delivery.handle
            del self._progress[partition].outstanding[offset]
        moved = {partition: it.resume_at for partition, it in self._progress.items() if it.resume_at != it.committed}
        if not moved:
            return
        offsets = [TopicPartition(self._topic, partition, offset) for partition, offset in moved.items()]
        try:
            for each in self._consumer.commit(offsets=offsets, asynchronous=False):
                if each.error:
                    raise KafkaException(each.error)
                self._progress[each.partition].committed = moved[each.partition]
                self._replayed.add(each.partition)
        except KafkaException as error:
            if error.args[0].code() not in _REBALANCED:
                raise

    def open_to_publish(self) -> None:
        settings = {name: value for name, value in self._settings.items() if name != "group.id"}
        self._producer = Producer({**_PRODUCER_DEFAULTS, **settings, **_PRODUCER_RULES})

    def publish(self, body: bytes, id: str, key: str, headers: Mapping[str, str]) -> None:
        errors, is_reported = list[KafkaError | None](), threading.Event()

        def report(error: KafkaError | None, message: Any) -> None:
            errors.append(error)
            is_reported.set()

        self._producer.produce(self._topic, body, key, headers={**headers, "message_id": id}, on_delivery=report)
        # A report always comes, at the latest after message.timeout.ms, but another thread's poll may be given it.
        while not is_reported.is_set():
            self._producer.poll(0.02)
        if errors[0] is not None:
            raise KafkaException(errors[0])

    def close(self) -> None:
        # A producer is freed with this object, once the threads that still wait on it have their reports.
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close()
