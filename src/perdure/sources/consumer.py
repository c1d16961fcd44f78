"""The one loop behind every broker: receive a batch, commit it, and only then acknowledge it.

The messages for a locked instance are held and tried again, while the others go on.
"""

import queue
import random
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import count
from typing import Any

from perdure.chart.durations import Duration
from perdure.core.arguments import checks_arguments
from perdure.engine.async_engine import AsyncEngine
from perdure.engine.backend import Backend, DatabaseError, LockedError, Undeliverable
from perdure.engine.engine import Engine
from perdure.engine.records import Key, Message
from perdure.errors import StoreError
from perdure.logs import logger
from perdure.processes import may_be_signal
from perdure.sources.address import Address
from perdure.sources.broker import Delivery, Replay, broker_at
from perdure.sources.envelope import Decoder, event_id_of, with_headers
from perdure.sources.held import Decoded, Held

_LONGEST_PAUSE = 5.0
# In seconds: the least and the most time between two tries of the held messages.
_SOONEST_RETRY, _LATEST_RETRY = 0.1, 2.0
# A fault of the store that is not the database's own may be one instance's, which must not block the others for good.
_TRIES_BEFORE_DEAD_LETTER = 3
# In seconds. After a failure, a consumer that gets no message counts as connected once this has passed without another.
_PROBATION = 1.0
# A dead letter keeps this much of a body, since a write that the database cannot finish would block the queue.
_MAX_LETTER_BODY = 16 << 20


class Consumer:
    """Stores a broker's messages for the engine's workers to apply. Making one does no I/O.

    Args:
        engine: The engine that stores them.
        url: The broker and its topic or queue.
        decode: For messages that are not in the envelope, a function that makes a `Message` of one.
        fields: In place of `decode`, where such a message has each part of the envelope.
        start: The chart to start for an id that no instance has.
        key: A chart's correlation key, such as `"claim.ref"`. A message's `key` may then be just its value.
        hold: How long a message for a key that no instance has is held, unless the message says that itself.
        replay_from: On Kafka, the offset from which to read again.

    Raises:
        UsageError: The URL or an option is unfit, or the broker's extra is not installed.
    """

    @checks_arguments
    def __init__(
        self,
        engine: Engine | AsyncEngine,
        url: str,
        *,
        decode: Callable[[Any], Message] | None = None,
        fields: Mapping[str, str] | None = None,
        start: str | None = None,
        key: str | None = None,
        hold: Duration | None = None,
        replay_from: Replay | None = None,
    ) -> None:
        self._backend = Backend(engine)
        self._address = Address(url)
        self._broker = broker_at(self._address)
        self._decoder = Decoder(decode, fields, start, key, hold)
        if start is not None:
            self._backend.chart(start)
        if replay_from is not None:
            self._broker.replay(replay_from)
        self._backend.set_decoder(self._decoder, str(self._address))
        self._is_connected = self._is_stopping = False
        # `stop` ends a pause through this queue. An `Event` takes a lock, which a signal handler must not do.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def __repr__(self) -> str:
        return f"Consumer({str(self._address)!r})"

    @property
    def is_connected(self) -> bool:
        """Whether `run` is consuming now, or stands by behind other consumers."""
        return self._is_connected

    def stop(self) -> None:
        """End `run` for good, after the batch in hand. It does not wait, and a signal handler may call it."""
        self._is_stopping = True
        self._wakeups.put(None)

    def run(self) -> None:
        """Consume until `stop`, waiting out any outage of the broker or the database."""
        broker, failures = self._broker, 0
        while not self._is_stopping:
            try:
                broker.open_to_receive()
                held, retry_at, subscribed_at = Held(broker.most_outstanding), 0.0, time.monotonic()
                while not self._is_stopping:
                    broker.hold()
                    batch = broker.receive(held.room)
                    self._set_connected(broker.is_subscribed and not failures)
                    self._take(batch, held)
                    if held.messages and time.monotonic() >= retry_at:
                        retry_at = self._retry(held)
                    # To connect proves little, since the same failure may come with the next message.
                    if not broker.is_subscribed:
                        subscribed_at = time.monotonic()
                    elif batch or time.monotonic() - subscribed_at > _PROBATION:
                        failures = 0
                        self._set_connected(True)
            except Exception as error:
                reason = self._address.explain(error)
                logger.warning("Consuming from %s failed, and is retried: %r", self._address, reason)
            finally:
                self._is_connected = False
                with suppress(Exception):
                    broker.close()
            failures += 1
            self._pause(failures)

    def _set_connected(self, is_connected: bool) -> None:
        if is_connected and not self._is_connected:
            logger.info("Consuming from %s", self._address)
        self._is_connected = is_connected

    def _pause(self, failures: int) -> None:
        if not self._is_stopping:
            with suppress(queue.Empty):
                self._wakeups.get(timeout=min(0.05 * (1 << min(failures, 10)), _LONGEST_PAUSE) * random.uniform(0.5, 1))

    def _take(self, batch: Sequence[Delivery], held: Held) -> None:
        held.retain(self._broker.is_outstanding)
        if tombstones := [each for each in batch if each.is_tombstone]:
            self._broker.acknowledge(tombstones)
        if len(batch) == len(tombstones):
            return
        decoded, malformed = list[Decoded](), dict[Delivery, Undeliverable]()
        for delivery in (each for each in batch if not each.is_tombstone):
            try:
                read = with_headers(self._decoder(delivery.body), delivery.id, delivery.traceparent)
                decoded.append(Decoded(delivery, read))
            except BaseException as error:  # A hook may raise anything, and would do so again after a restart.
                if not isinstance(error, Exception) and may_be_signal(error):
                    raise
                malformed[delivery] = self._undeliverable(delivery, error)
        waiting = held.instances
        for instance in self._store([each for each in decoded if each.instance not in waiting], malformed):
            logger.info("Messages from %s wait for the locked instance %r", self._address, instance)
        held.messages += [each for each in decoded if self._broker.is_outstanding(each.delivery)]
        if not held.room:
            message = "No more is received from %s while %d messages wait for locked instances, such as %r"
            logger.warning(message, self._address, len(held.messages), min(held.instances, key=str))

    def _retry(self, held: Held) -> float:
        """Store the messages of the instances that are free again, and return when to try the others."""
        began = time.monotonic()
        locked = self._store(held.firsts(), {})
        # However many instances are locked, trying them leaves most of the time to the others.
        pause = min(max(4 * (time.monotonic() - began), _SOONEST_RETRY), _LATEST_RETRY)
        while True:
            held.retain(self._broker.is_outstanding)
            if self._is_stopping or not (batch := held.batch(locked)):
                return time.monotonic() + pause
            locked |= self._store(batch, {})

    def _store(self, batch: Sequence[Decoded], malformed: Mapping[Delivery, Undeliverable]) -> set[str | Key]:
        """Make each message a stored event or a dead letter, and acknowledge it, unless `stop` comes first.

        Returns the instances that are locked. Their messages stay outstanding.
        """
        pending, locked, waiting = batch, set[str | Key](), set[Decoded]()
        for attempt in count(1):
            self._broker.hold()
            receipts = self._backend.enqueue_unless_locked([each.message for each in pending])
            failed = {each: receipt.error for each, receipt in zip(pending, receipts, strict=True) if receipt.error}
            locked.update(each.instance for each, error in failed.items() if isinstance(error, LockedError))
            waiting.update(each for each in failed if each.instance in locked)
            pending = [each for each in failed if each not in waiting]
            transient = StoreError if attempt < _TRIES_BEFORE_DEAD_LETTER else DatabaseError
            try:
                if outage := next((failed[each] for each in pending if isinstance(failed[each], transient)), None):
                    raise outage
                refused = [self._undeliverable(each.delivery, failed[each], each.message) for each in pending]
                if malformed or refused:
                    self._backend.add_dead_letters([*malformed.values(), *refused])
                break
            except StoreError as error:
                logger.warning("Messages from %s wait for the database: %r", self._address, str(error))
            self._broker.hold()
            self._pause(attempt)
            if self._is_stopping:
                return locked
        if done := [*malformed, *(each.delivery for each in batch if each not in waiting)]:
            self._broker.acknowledge(done)
        return locked

    def _undeliverable(self, delivery: Delivery, error: BaseException, message: Message | None = None) -> Undeliverable:
        identity = delivery.id if message is None else message.event_id
        if message is not None and identity is None and message.sequence_id is None:
            identity = uuid.uuid4().hex  # two such events that look alike may both be meant
        digest = sha256(ascii((self._address.path, identity)).encode() + delivery.body).hexdigest()
        body = delivery.body[:_MAX_LETTER_BODY].decode(errors="backslashreplace")
        return Undeliverable(digest, error, message, body, str(self._address), event_id_of(delivery.id))
