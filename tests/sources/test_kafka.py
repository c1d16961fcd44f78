import json
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager

import pytest

import perdure
from perdure.sources import Consumer
from perdure.sources import consumer as consumer_module
from tests.sources.support import consuming, engine_at, note, seen
from tests.waiting import until


def produce_raw(kafka, body, header_name):
    """The Python client sends only names that are UTF-8. The mock cluster checks no checksum."""

    def sized(data):
        assert len(data) < 64
        return bytes([2 * len(data)]) + data

    record = sized(bytes([0, 0, 0, 1]) + sized(body) + b"\2" + sized(header_name) + sized(b""))
    batch = struct.pack(">ibIhiqqqhii", 0, 2, 0, 0, 0, 1, 1, -1, -1, -1, 1) + record
    batch = struct.pack(">qi", 0, len(batch)) + batch
    request = struct.pack(">hhihhhiih6siii", 0, 3, 1, 0, -1, 1, 10_000, 1, 6, b"events", 1, 0, len(batch)) + batch
    with socket.create_connection(kafka.address, 10) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        assert connection.recv(1000)


def test_the_consumer_protocol_consumes_replays_and_stands_by(kafka, engine):
    kafka.publish([note("a", n) for n in range(4)])
    with consuming(engine, kafka.newer_url, start="notes", replay_from="0:2"), ExitStack() as stack:
        until(lambda: kafka.committed() == 4)
        # The topic has four partitions, so one of five consumers gets none.
        for _ in range(4):
            stack.enter_context(consuming(engine, kafka.newer_url))
    assert seen(engine, "a") == [2, 3]


def test_tombstones_are_skipped_and_no_header_blocks(kafka, engine):
    kafka.publish([None, note("a", 1), None], [("message_id", None), ("traceparent", b"\xff")])
    produce_raw(kafka, json.dumps(note("a", 2), separators=",:").encode(), b"\xff")
    # Python checks less of what the client returns once it has made the same call many times.
    for _ in range(50):
        produce_raw(kafka, b'{"instance_id":"a","event":"OTHER"}', b"\xff")
    kafka.publish([b"", None])
    with consuming(engine, kafka.newer_url, start="notes"):
        until(lambda: kafka.committed() == 56)
    assert (seen(engine, "a"), [each.body for each in engine.dead_letters()]) == ([1, 2], [""])


ODD = [None, True, -1, 1.5, 1e308, 10**400, "", "\0", "\ud800", "é" * 300, [], [[1]], {}, {"type": 1}, float("nan")]
OPTIONS = ["event", "event_id", "sequence_id", "source", "timestamp", "start", "input", "traceparent", "hold"]


def test_no_value_in_an_envelope_blocks(kafka, url):
    key = {"chart": "notes", "name": "ref", "value": 1}
    addresses = [{"instance_id": "odd"}, {"key": key}]
    bodies = [{**to, "event": "OTHER", name: value} for to in addresses for name in OPTIONS for value in ODD]
    bodies += [{"event": "OTHER", name: value} for name in ("instance_id", "key") for value in ODD]
    bodies += [{"event": "OTHER", "key": {**key, name: value}} for name in key for value in ODD]
    kafka.publish([*bodies, note("a", 1)])
    with engine_at(url) as engine, consuming(engine, kafka.newer_url, start="notes"):
        until(lambda: kafka.committed() == len(bodies) + 1)
        assert seen(engine, "a") == [1]


def test_nothing_that_a_hook_does_blocks_and_a_letter_has_a_bounded_body(kafka, engine, monkeypatch):
    def decode(data):
        if data == "exit":
            raise SystemExit
        return perdure.Message("a", {"type": "NOTE", "n": 1}, **{data: object()} if isinstance(data, str) else {})

    monkeypatch.setattr(consumer_module, "_MAX_LETTER_BODY", 20)
    names = ["exit", *OPTIONS[1:], "expected_version", "strict"]
    kafka.publish([*map(json.dumps, names), "x" * 50, {}])
    with consuming(engine, kafka.newer_url, start="notes", decode=decode):
        until(lambda: kafka.committed() == len(names) + 2)
    assert {'"exit"', "x" * 20} < {each.body for each in engine.dead_letters()}


@contextmanager
def watched(engine, url):
    """Gives a consumer that is running, and every value that its `is_connected` has had."""
    states = []

    class Watched(Consumer):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "_is_connected":
                states.append(value)

    consumer = Watched(engine, url, start="notes")
    thread = threading.Thread(target=consumer.run, daemon=True)
    thread.start()
    try:
        yield consumer, states
    finally:
        consumer.stop()
        thread.join(30)


@pytest.mark.parametrize("option", ["session.timeout.ms=6000", "auto.offset.reset=error"])
def test_a_consumer_that_keeps_failing_does_not_look_connected(kafka, engine, caplog, option):
    kafka.publish([note("a", 1)])
    with watched(engine, f"{kafka.newer_url}&{option}") as (_, states):
        until(lambda: "failed, and is retried" in caplog.text)
        states.clear()
        until(lambda: caplog.text.count("failed, and is retried") > 2)
    assert not any(states)


def test_a_consumer_is_not_connected_until_its_group_has_taken_it(kafka, engine):
    kafka.cluster.delay_first_rebalance(3000)
    with watched(engine, kafka.url) as (consumer, states):
        until(lambda: len(states) > 1)
        assert not any(states)
        until(lambda: consumer.is_connected)
