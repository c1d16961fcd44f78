"""An instance that the application's open transaction holds delays only its own messages."""

import logging
import time
from contextlib import closing

import psycopg
import pytest

from perdure.engine.commit import committer
from perdure.sources import held
from perdure.sources.address import Address
from perdure.sources.broker import BATCH, broker_at
from perdure.sources.kafka import Kafka
from tests.sources.support import consuming, note, seen
from tests.waiting import until

FULL = "No more is received"


@pytest.fixture
def database(migrated_postgres_url):
    return migrated_postgres_url


@pytest.fixture
def lock(engine, database, caplog):
    """Starts `a` and `b`, and gives an open transaction that holds `a`."""
    caplog.set_level(logging.INFO, "perdure")
    for id in "ab":
        engine.start("notes", id)

    with psycopg.connect(database) as connection:
        engine.send("a", "NOTHING", connection=connection)
        yield connection


def publish(broker, id, numbers):
    broker.publish([note(id, n) for n in numbers], group=id)


def await_tries(engine, monkeypatch, count):
    """Wait until the consumer has tried the messages for `a` this many more times."""
    tries, send_many = [], engine._runtime.send_many

    def counting(messages, **options):
        tries.append(any(each.instance_id == "a" for each in messages))
        return send_many(messages, **options)

    monkeypatch.setattr(engine._runtime, "send_many", counting)
    until(lambda: sum(tries) >= count)


def test_the_others_go_on_and_the_locked_instance_keeps_its_order(broker, engine, lock, monkeypatch):
    for n in range(3):
        publish(broker, "a", [n])
        publish(broker, "b", [n])
    broker.publish(["{"], group="b")
    with consuming(engine, broker.url):
        until(lambda: seen(engine, "b") == [0, 1, 2])
        publish(broker, "a", range(3, 15))
        publish(broker, "b", [3])
        until(lambda: 3 in seen(engine, "b"))
        await_tries(engine, monkeypatch, 4)  # more than any other fault of one instance is given
        assert seen(engine, "a") == []
        lock.commit()
        publish(broker, "a", [15])
        until(lambda: 15 in seen(engine, "a"))
    assert seen(engine, "a") == list(range(16))
    assert [each.body for each in engine.dead_letters()] == ["{"]


def test_an_instance_that_an_open_transaction_starts_is_waited_for(broker, engine, lock):
    engine.start("notes", "new", connection=lock)
    publish(broker, "new", range(3))
    publish(broker, "b", [0])
    with consuming(engine, broker.url, start="notes"):
        until(lambda: seen(engine, "b"))
        lock.commit()
        until(lambda: 2 in seen(engine, "new"))
    assert (seen(engine, "new"), engine.dead_letters()) == ([0, 1, 2], [])


def test_no_message_overtakes_one_that_found_the_lock_just_before_it_ended(sqs, engine, lock, monkeypatch):
    def note_conflict(request, now, took, real=committer.note_conflict):
        real(request, now, took)
        if request.event["n"] == 1:
            request.not_before = now + 1  # pauses are random, so the later message may get fewer tries
        elif request.has_found_lock:
            lock.commit()

    monkeypatch.setattr(committer, "note_conflict", note_conflict)
    publish(sqs, "a", range(2))
    with consuming(engine, sqs.url.replace("visibility=2", "visibility=600")):
        until(lambda: engine.get("a").waiting_events == 2)
    assert seen(engine, "a") == [0, 1]


@pytest.mark.parametrize("end", ["stop", "lost connection"])
def test_what_is_held_is_given_back_in_order(broker, engine, lock, monkeypatch, caplog, end):
    def fail_once(most):
        monkeypatch.undo()
        raise ConnectionError("the connection broke")

    # Waiting for SQS to show the messages again would take longer than the test has.
    url = broker.url.replace("visibility=2", "visibility=600")
    for n in range(3):
        publish(broker, "a", [n])
        publish(broker, "b", [n])
    with consuming(engine, url) as consumer:
        until(lambda: 2 in seen(engine, "b"))
        if end == "lost connection":
            monkeypatch.setattr(consumer._broker, "receive", fail_once)
            until(lambda: caplog.text.count("wait for the locked instance") >= 2)
            lock.commit()
            publish(broker, "a", [3])
            until(lambda: 3 in seen(engine, "a"))
    if end == "stop":
        lock.commit()
        publish(broker, "a", [3])
        with consuming(engine, url):
            until(lambda: 3 in seen(engine, "a"))
    assert (seen(engine, "a"), seen(engine, "b"), engine.dead_letters()) == ([0, 1, 2, 3], [0, 1, 2], [])


@pytest.mark.parametrize("bound", ["count", "bytes"])
def test_nothing_is_received_beyond_the_bound(broker, engine, lock, monkeypatch, caplog, bound):
    if bound == "count":
        monkeypatch.setattr(type(broker_at(Address(broker.url))), "most_outstanding", 3)
    else:
        monkeypatch.setattr(held, "MAX_HELD_BYTES", 150)
    publish(broker, "a", range(3))
    with consuming(engine, broker.url):
        until(lambda: FULL in caplog.text)
        publish(broker, "b", [0])
        publish(broker, "a", range(3, 8))
        await_tries(engine, monkeypatch, 4)
        assert seen(engine, "b") == []
        lock.commit()
        until(lambda: 7 in seen(engine, "a") and seen(engine, "b"))
    assert (seen(engine, "a"), seen(engine, "b")) == (list(range(8)), [0])


@pytest.mark.xdist_group("rabbitmq")
def test_rabbitmq_acknowledges_around_what_is_held(rabbitmq, amqp, engine, lock):
    amqp.publish([note("a" if n % 3 == 1 else "b", n) for n in range(450)])
    with consuming(engine, amqp.url):
        until(lambda: 449 in seen(engine, "b"))
    until(lambda: rabbitmq.ready(amqp.name) == 150)
    lock.commit()
    with consuming(engine, amqp.url):
        until(lambda: 448 in seen(engine, "a"))
    assert seen(engine, "a") == list(range(1, 450, 3))


def test_kafka_commits_no_offset_past_a_held_message(kafka, engine, lock):
    kafka.publish([note("b", 0), note("b", 1), note("a", 0), *(note("b", n) for n in range(2, 250))])
    with consuming(engine, kafka.url):
        until(lambda: 249 in seen(engine, "b"))
        assert kafka.committed() == 2
        lock.commit()
        until(lambda: kafka.committed() == 251)
    assert seen(engine, "a") == [0]


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_kafka_rebalances_while_a_consumer_holds_all_it_may(kafka, engine, lock, monkeypatch, caplog, strategy):
    url = f"{kafka.url}&partition.assignment.strategy={strategy}"
    assigned, on_assign = [], Kafka._assigned
    monkeypatch.setattr(Kafka, "_assigned", lambda it, *more: on_assign(it, *more) or (more[1] and assigned.append(it)))
    monkeypatch.setattr(Kafka, "most_outstanding", 3)
    kafka.publish([note("a", 0), note("b", 0), *(note("a", n) for n in range(1, 6)), note("b", 1)])
    with consuming(engine, url):
        until(lambda: FULL in caplog.text)
        with consuming(engine, url) as second:
            until(lambda: second._broker in assigned, 60)
            assert (kafka.committed() <= 0, seen(engine, "b")) == (True, [0])
        lock.commit()
        until(lambda: kafka.committed() == 8, 60)
    assert (seen(engine, "a"), seen(engine, "b")) == (list(range(6)), [0, 1])
    assert "failed, and is retried" not in caplog.text


def test_sqs_keeps_what_is_held_out_of_sight(sqs, engine, lock, caplog):
    visibility, sqs.poll_share = 4, 1
    publish(sqs, "a", range(3))
    with consuming(engine, sqs.url.replace("visibility=2", f"visibility={visibility}")):
        until(lambda: "wait for the locked instance" in caplog.text)
        past_expiry = time.monotonic() + visibility + 1
        until(lambda: time.monotonic() > past_expiry)
    found = sqs.client.receive_message(QueueUrl=sqs.queue, MaxNumberOfMessages=10, AttributeNames=["All"])
    assert [each["Attributes"]["ApproximateReceiveCount"] for each in found["Messages"]] == ["2"] * 3


def test_sqs_delivers_no_second_copy_of_a_message_that_was_renewed_too_late(sqs):
    publish(sqs, "a", [0])
    with closing(broker_at(Address(sqs.url))) as broker:
        broker.open_to_receive()
        (delivery,) = broker.receive(BATCH)
        first = broker._outstanding[delivery.handle].handle
        sqs.client.change_message_visibility(QueueUrl=sqs.queue, ReceiptHandle=first, VisibilityTimeout=0)
        assert broker.receive(BATCH) == []
        assert broker._outstanding[delivery.handle].handle != first
        broker.acknowledge([delivery])
    assert "Messages" not in sqs.client.receive_message(QueueUrl=sqs.queue)


@pytest.mark.parametrize(
    "broker", [pytest.param("amqp", marks=pytest.mark.xdist_group("rabbitmq")), "kafka"], indirect=True
)
def test_a_batch_is_bounded_in_bytes(broker, monkeypatch):
    size, batches = 100_000, []
    monkeypatch.setattr("perdure.sources.broker.BATCH_BYTES", 2.5 * size)
    broker.publish([b"x" * size] * 20)
    with closing(broker_at(Address(broker.url))) as source:
        source.open_to_receive()
        until(lambda: batches.append(len(source.receive(BATCH))) or sum(batches) == 20)
    assert max(batches) <= 3
