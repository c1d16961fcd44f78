import json
import logging
import struct
import threading
from contextlib import closing

import aiormq
import pytest

import perdure
from perdure import EffectInfo
from perdure.sources import Consumer, Publisher
from tests.rabbitmq import PASSWORD
from tests.sources.support import consuming, note, seen
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("rabbitmq")

EVENT = {"type": "NOTE", "n": 0}
MALFORMED = {
    "not UTF-8": b'{"instance_id": "a", "event": "\xff"}',
    "not JSON": b"\0",
    "given twice": '{"instance_id": "a", "instance_id": "b", "event": "NOTE"}',
    "must be a JSON object": "[]",
    "larger than the limit of 2 MiB": note("a", "x" * (3 << 20)),
    "larger than the limit of 1 MiB": note("a", "x" * (1 << 20)),
    "message nests deeper": "[" * 500_000,
    "or contains itself": note("a", json.loads("[" * 200 + "]" * 200)),
    "xstate.": {"instance_id": "a", "event": "xstate.done.actor.charge"},
    "JSON cannot hold": note("a", float("nan")),
    "surrogate": note("a", "\ud800"),
    "no key 'eventId'": note("a", 0, eventId="e"),
    "sequence_id must be": note("a", 0, sequence_id="1"),
    "id must be text": note(["a"], 0),
}


def test_malformed_messages_become_dead_letters_and_block_nothing(amqp, engine):
    engine.start("notes", "a")
    amqp.publish([*MALFORMED.values(), note("late", 5), b"\xef\xbb\xbf" + json.dumps(note("a", 1)).encode()])
    with consuming(engine, amqp.url):
        assert until(lambda: seen(engine, "a")) == [1]
    letters = engine.dead_letters()
    assert len(letters) == len(MALFORMED) + 1
    assert [cause for cause in MALFORMED if not any(cause in each.error["message"] for each in letters)] == []
    engine.start("notes", "late")
    engine.retry_dead_letter(next(each.id for each in letters if each.instance_id == "late"))
    assert seen(engine, "late") == [5]


def short(data):
    return bytes([len(data)]) + data


def long(data):
    return struct.pack(">I", len(data)) + data


def nested(depth):
    return b"A" + long(nested(depth - 1) if depth else b"")


def test_no_property_header_or_routing_key_blocks(rabbitmq, amqp, engine, monkeypatch):
    trace, nanoseconds = b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", struct.pack(">Q", 19 * 10**17)
    sizes = {b"V": 0, b"t": 1, b"b": 1, b"B": 1, b"s": 2, b"u": 2, b"I": 4, b"i": 4, b"f": 4, b"D": 5, b"l": 8, b"d": 8}
    values = [*(letter + bytes(size) for letter, size in sizes.items()), b"T" + nanoseconds, nested(600)]
    table = b"".join(short(b"\xff%d" % index) + value for index, value in enumerate(values))
    table += short(b"traceparent") + b"S" + long(trace)
    # By its flag: content type and encoding, headers, delivery mode, priority, correlation id, reply to, expiration,
    # message id, timestamp, type and app id.
    odd = dict.fromkeys([15, 14, 10, 9, 5, 3], short(b"\xff\xfe"))
    odd |= {13: long(table), 12: b"\2", 11: b"\xff", 8: short(b"9000000"), 7: short(b"\xff" * 255), 6: nanoseconds}
    shapes = [*({flag: value} for flag, value in odd.items()), odd | {7: short(b"last")}]

    class Raw(aiormq.spec.Basic.Properties):
        def marshal(self):
            flags = sorted(self.shape, reverse=True)
            return struct.pack(">H", sum(1 << flag for flag in flags)) + b"".join(map(self.shape.get, flags))

    class BinaryKey(str):
        def encode(self, *arguments):
            return b"\xff"

    async def publish(channel):
        channel = await channel.get_underlay_channel()
        await channel.exchange_declare(amqp.name, exchange_type="fanout")
        await channel.queue_bind(amqp.name, amqp.name)
        for n, shape in enumerate(shapes):
            properties, body = Raw(), json.dumps(note("a", n)).encode()
            properties.shape = shape
            await channel.basic_publish(body, exchange=amqp.name, routing_key=BinaryKey("k"), properties=properties)

    sent, send_many = [], engine._runtime.send_many
    monkeypatch.setattr(
        engine._runtime, "send_many", lambda batch, **how: sent.extend(batch) or send_many(batch, **how)
    )
    with consuming(engine, amqp.url, start="notes"):
        rabbitmq.on_channel(publish)
        until(lambda: len(shapes) - 1 in seen(engine, "a"))
    assert seen(engine, "a") == list(range(len(shapes)))
    assert (sent[-1].event_id, sent[-1].traceparent) == ("last", trace.decode())
    assert sum(each.event_id is not None for each in sent) == 2


def test_what_a_hook_failed_on_is_retried_with_its_successor(amqp, engine):
    amqp.publish([{"job_id": 7, "type": "NOTE", "payload": {"n": 3}}])
    with consuming(engine, amqp.url, decode=lambda data: data["job"]):
        (letter,) = until(engine.dead_letters)
    assert letter.error["type"] == "KeyError"
    Consumer(engine, amqp.url, fields={"instance_id": "job_id", "type": "type", "payload": "payload"}, start="notes")
    engine.retry_dead_letter(letter.id)
    assert seen(engine, "7") == [3]


def test_like_messages_with_no_id_each_count(rabbitmq, amqp, engine):
    async def publish(channel):
        channel = await channel.get_underlay_channel()
        for id in ("a", "a", "nobody", "nobody"):
            # The client makes up an id for a message that it sends, unless it is kept from storing one.
            await channel.basic_publish(json.dumps(note(id, 1)).encode(), routing_key=amqp.name, properties=NoId())

    class NoId(aiormq.spec.Basic.Properties):
        message_id = property(lambda self: None, lambda self, value: None)

    engine.start("notes", "a")
    with consuming(engine, amqp.url):
        rabbitmq.on_channel(publish)
        until(lambda: len(engine.dead_letters()) == 2)
    assert seen(engine, "a") == [1, 1]
    assert {each.event_id for each in engine.history("a")} == {None}


def test_it_holds_a_bounded_number_and_a_second_consumer_stands_by(rabbitmq, amqp, engine):
    gate = threading.Event()
    amqp.publish([note("a", n) for n in range(450)])
    with consuming(engine, amqp.url, start="notes", decode=lambda data: gate.wait(30) and perdure.Message(**data)):
        until(lambda: rabbitmq.ready(amqp.name) == 250)
        with consuming(engine, amqp.url, start="notes"):
            gate.set()
            until(lambda: 449 in seen(engine, "a"))
    assert seen(engine, "a") == list(range(450))
    assert rabbitmq.ready(amqp.name) == 0


def test_a_deleted_queue_is_made_again(rabbitmq, amqp, engine):
    with consuming(engine, amqp.url, start="notes"):
        rabbitmq.on_channel(lambda channel: channel.queue_delete(amqp.name))
        amqp.publish([note("a", 1)])
        assert until(lambda: seen(engine, "a")) == [1]


def test_an_event_that_reaches_no_queue_is_a_failure(amqp, engine):
    url = f"{amqp.url}?exchange=amq.topic"
    with closing(Publisher(url)) as publisher:
        with pytest.raises(perdure.Failure, match="NO_ROUTE") as caught:
            publisher(EVENT, EffectInfo("1:0", "key", instance_id="a"))
        assert caught.value.retry
        with consuming(engine, url, start="notes"):
            publisher(EVENT, EffectInfo("1:0", "key", instance_id="a"))
            assert until(lambda: seen(engine, "a")) == [0]


def test_tls_checks_the_certificate_and_no_password_is_shown(rabbitmq, amqp, engine, caplog):
    caplog.set_level(logging.INFO)
    url = amqp.url.replace("amqp:", "amqps:").replace(f":{rabbitmq.port}/", f":{rabbitmq.tls_port}/")
    for bad, cause in ((url, "CERTIFICATE_VERIFY_FAILED"), (amqp.url.replace("tester", "other"), "ACCESS_REFUSED")):
        with pytest.raises(perdure.Failure, match=cause) as caught:
            Publisher(bad)(EVENT, EffectInfo("1:0", "key", instance_id="a"))
        assert PASSWORD not in str(caught.value)
    amqp.publish([note("a", 1)])
    with consuming(engine, f"{url}?cafile={rabbitmq.certificate}", start="notes") as consumer:
        assert until(lambda: seen(engine, "a")) == [1]
    assert PASSWORD not in caplog.text + repr(consumer)


def test_consumer_and_publisher_outlive_the_broker(rabbitmq, amqp, engine):
    with closing(Publisher(amqp.url)) as publisher, consuming(engine, amqp.url, start="notes") as consumer:
        publisher(EVENT, EffectInfo("1:0", "first", instance_id="a"))
        amqp.publish([note("a", n) for n in range(1, 300)])
        rabbitmq.restart()
        until(lambda: 299 in seen(engine, "a"))
        amqp.publish([note("a", n) for n in range(300, 600)])
        rabbitmq.kill()
        try:
            until(lambda: not consumer.is_connected)
            with pytest.raises(perdure.Failure):
                publisher(EVENT, EffectInfo("2:0", "lost", instance_id="a"))
        finally:
            rabbitmq.start()
        publisher({"type": "NOTE", "n": 600}, EffectInfo("2:0", "last", instance_id="a"))
        until(lambda: 600 in seen(engine, "a"))
    assert seen(engine, "a") == list(range(601))
