"""RabbitMQ. The connection has a thread of its own, so that heartbeats go on while a commit waits."""

import asyncio
import queue
import threading
import time
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from perdure.errors import UsageError, extra
from perdure.sources.address import Address
from perdure.sources.amqp_frames import PlainDeliveries
from perdure.sources.broker import BATCH, IDLE, TIMEOUT, Broker, Delivery, header_text, take_batch

with extra("rabbitmq"):
    import aiormq
    from aiormq.abc import AbstractChannel, AbstractConnection, DeliveredMessage

# In seconds. Closing a connection that is dead already may never return.
_CLOSE_TIMEOUT = 2
_TLS_OPTIONS = ("cafile", "certfile", "keyfile")
_NEW_QUEUE: dict[str, Any] = {
    "x-queue-type": "quorum",
    # Consumers that took turns would store an instance's events out of order.
    "x-single-active-consumer": True,
    # By default a message is dropped after 20 redeliveries, and each restart during an outage is one.
    "x-delivery-limit": 1_000_000_000,
}


class RabbitMQ(Broker):
    # RabbitMQ sends this many ahead whatever their size, and a subscription cannot change the number.
    most_outstanding = 2 * BATCH
    _connection: AbstractConnection | None = None
    _channel: AbstractChannel

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        address.expect("amqp://host/queue or amqp://host/vhost/queue", (*_TLS_OPTIONS, "exchange", "heartbeat"), 2)
        try:
            urlsplit(str(address)).port  # noqa: B018
        except ValueError:
            raise UsageError("the port in the broker's URL must be a number up to 65535") from None
        tls = {name: address.options[name] for name in _TLS_OPTIONS if name in address.options}
        if tls and address.scheme != "amqps":
            raise UsageError(f"{address} has options for TLS, so it must begin with amqps://")
        *vhost, self._queue = address.path
        self._exchange = address.options.get("exchange", "")
        query = urlencode({**tls, "heartbeat": address.number("heartbeat", 20, 3600)})
        self._url = f"{address.scheme}://{address.netloc}/{quote(''.join(vhost), safe='')}?{query}"

    def _call(self, work: Awaitable[Any]) -> Any:
        # The second limit is for a loop that another thread has just stopped.
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, TIMEOUT), self._loop).result(TIMEOUT + 1)

    def _start_loop(self) -> None:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = self._loop = runner.get_loop()

        def serve() -> None:
            with runner:
                loop.run_forever()

        self._thread = threading.Thread(target=serve, name="perdure-rabbitmq", daemon=True)
        self._thread.start()

    async def _connect(self, needs_queue: bool, transport: PlainDeliveries | None = None) -> None:
        connection = self._connection = await aiormq.connect(self._url, transport_factory=transport)
        self._channel = await connection.channel()
        if needs_queue:
            try:
                await self._channel.queue_declare(self._queue, passive=True)
            except aiormq.ChannelNotFoundEntity:
                self._channel = await connection.channel()
                await self._channel.queue_declare(self._queue, durable=True, arguments=_NEW_QUEUE)

    async def _subscribe(self) -> None:
        await self._connect(needs_queue=True, transport=PlainDeliveries())
        arrived = self._arrived = queue.SimpleQueue[DeliveredMessage]()

        async def take(message: DeliveredMessage) -> None:
            arrived.put(message)

        if self._exchange:
            await self._channel.queue_bind(self._queue, self._exchange, self._queue)
        await self._channel.basic_qos(prefetch_count=self.most_outstanding)
        await self._channel.basic_consume(self._queue, take)

    def open_to_receive(self) -> None:
        self._outstanding: set[int] = set()
        self._start_loop()
        self._call(self._subscribe())

    def receive(self, most: int) -> list[Delivery]:
        # The broker cancels a consumer whose queue is deleted, and leaves its channel open.
        if self._channel.is_closed or not self._channel.consumers:  # type: ignore[attr-defined]
            raise ConnectionError("the broker ended the subscription")
        if not most:
            time.sleep(IDLE)
            return []
        return take_batch(self._deliveries(), most)

    def _deliveries(self) -> Iterator[Delivery]:
        with suppress(queue.Empty):
            message = self._arrived.get(timeout=IDLE)
            while True:
                headers, tag = message.header.properties.headers or {}, message.delivery_tag
                assert tag is not None
                self._outstanding.add(tag)
                id, trace = header_text(headers["message_id"]), header_text(headers["traceparent"])
                yield Delivery(message.body, id, trace, tag)
                message = self._arrived.get_nowait()

    def is_outstanding(self, delivery: Delivery) -> bool:
        return delivery.handle in self._outstanding

    def acknowledge(self, batch: Sequence[Delivery]) -> None:
        tags = sorted(delivery.handle for delivery in batch)
        self._outstanding.difference_update(tags)
        self._call(self._acknowledge(tags, min(self._outstanding, default=tags[-1] + 1)))

    async def _acknowledge(self, tags: list[int], first_held: int) -> None:
        """One frame covers all the tags before the first that is held."""
        before = [tag for tag in tags if tag < first_held]
        if before:
            await self._channel.basic_ack(before[-1], multiple=True)
        await asyncio.gather(*(self._channel.basic_ack(tag) for tag in tags[len(before) :]))

    def open_to_publish(self) -> None:
        self._start_loop()
        self._call(self._connect(needs_queue=not self._exchange))

    def publish(self, body: bytes, id: str, key: str, headers: Mapping[str, str]) -> None:
        properties = aiormq.spec.Basic.Properties(
            content_type="application/json", delivery_mode=2, message_id=id, headers={**headers, "instance_id": key}
        )
        publishing = self._channel.basic_publish(
            body, exchange=self._exchange, routing_key=self._queue, properties=properties, mandatory=True
        )
        if not isinstance(self._call(publishing), aiormq.spec.Basic.Ack):
            raise ConnectionError("the broker did not take the message")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        try:
            if connection is not None:
                self._call(self._disconnect(connection))
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_CLOSE_TIMEOUT)

    async def _disconnect(self, connection: AbstractConnection) -> None:
        # The broker answers this only after it has dealt with the last acknowledgement.
        with suppress(Exception):
            await asyncio.wait_for(self._channel.close(), _CLOSE_TIMEOUT)
        await asyncio.wait_for(connection.close(), _CLOSE_TIMEOUT)
