"""Cuts the frames of a delivered message down to what the consumer reads, before the AMQP client decodes them.

RabbitMQ passes on whatever bytes a sender has put in a message's properties and routing key. The client ends the
connection at any that it cannot decode, such as a binary `correlation_id`, and the message then comes first again.
"""

import asyncio
import struct
from contextlib import suppress
from typing import Any

from perdure.errors import extra

with extra("rabbitmq"):
    from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory

# A frame begins with its kind, its channel and the size of its payload, and one more byte ends it.
_START = struct.Struct(">BHI")
_METHOD, _CONTENT_HEADER = 1, 2
_DELIVER = struct.pack(">HH", 60, 60)
# A content header has its class, its weight and its body's size before the flags that say which properties follow.
_FLAGS_AT = 12
_HEADERS, _MESSAGE_ID = 1 << 13, 1 << 7
# In their order, the flags of the properties up to `message_id`, each with the width of its length. 0 is for an octet.
_PROPERTIES = {
    1 << 15: 1,
    1 << 14: 1,
    _HEADERS: 4,
    1 << 12: 0,
    1 << 11: 0,
    1 << 10: 1,
    1 << 9: 1,
    1 << 8: 1,
    _MESSAGE_ID: 1,
}
# By the letter of its type, the size of a value in a table. Any other value begins with its length.
_SIZES = {
    letter: size
    for size, letters in {0: b"V", 1: b"tbB", 2: b"su", 4: b"Iif", 5: b"D", 8: b"lLdT"}.items()
    for letter in letters
}


def _sized(data: bytes, at: int, width: int) -> tuple[bytes, int]:
    """The bytes that follow a length of `width` bytes, and where they end."""
    end = at + width + int.from_bytes(data[at : at + width])
    return data[at + width : end], end


def _with_length(data: bytes, width: int) -> bytes:
    return len(data).to_bytes(width) + data


def _text_in(table: bytes, wanted: bytes) -> bytes:
    at = 0
    while at < len(table):
        name, at = _sized(table, at, 1)
        letter = int.from_bytes(table[at : at + 1])
        value, at = (b"", at + 1 + _SIZES[letter]) if letter in _SIZES else _sized(table, at + 1, 4)
        if name == wanted and letter in b"Sx":
            return value
    return b""


def _plain_header(payload: bytes) -> bytes:
    """Its only property is `headers`, which has the `message_id` and the `traceparent` as bytes."""
    at, found = _FLAGS_AT + 2, dict[int, bytes]()
    flags = int.from_bytes(payload[_FLAGS_AT:at])
    for flag, width in _PROPERTIES.items():
        if flags & flag:
            found[flag], at = _sized(payload, at, width) if width else (b"", at + 1)
    kept = {
        b"message_id": found.get(_MESSAGE_ID, b""),
        b"traceparent": _text_in(found.get(_HEADERS, b""), b"traceparent"),
    }
    table = b"".join(_with_length(name, 1) + b"x" + _with_length(value, 4) for name, value in kept.items())
    return payload[:_FLAGS_AT] + _HEADERS.to_bytes(2) + _with_length(table, 4)


def _plain_deliver(payload: bytes) -> bytes:
    """The consumer's tag, the delivery's tag and the `redelivered` flag stay. The exchange and routing key go."""
    _, at = _sized(payload, len(_DELIVER), 1)
    return payload[: at + 9] + bytes(2)


async def _copy_frames(source: asyncio.StreamReader, target: asyncio.StreamReader) -> None:
    try:
        with suppress(asyncio.IncompleteReadError):
            while True:
                kind, channel, size = _START.unpack(await source.readexactly(_START.size))
                payload, end = await source.readexactly(size), await source.readexactly(1)
                if kind == _CONTENT_HEADER:
                    payload = _plain_header(payload)
                elif kind == _METHOD and payload.startswith(_DELIVER):
                    payload = _plain_deliver(payload)
                target.feed_data(_START.pack(kind, channel, len(payload)) + payload + end)
    except OSError as error:
        target.set_exception(error)
    finally:
        target.feed_eof()


class PlainDeliveries(TransportFactory):
    """The transport of one consuming connection."""

    async def create(self, url: Any, **options: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        (source, writer), reader = await factory.create(url, **options), asyncio.StreamReader()
        self._copying = asyncio.create_task(_copy_frames(source, reader))
        return reader, writer
