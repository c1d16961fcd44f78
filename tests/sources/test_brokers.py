"""What holds on every broker."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pydantic

import perdure
from perdure import Message
from perdure.sources import Consumer, Publisher
from tests.sources.support import CHART, consuming, engine_at, note, seen
from tests.waiting import until

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_a_consumer_killed_between_commit_and_acknowledgement_repeats_nothing(broker, engine, database):
    engine.start("notes", "a")
    broker.publish([note("a", 0), "{", note("nobody", 0), *(note("a", n) for n in range(1, 25))])
    command = [sys.executable, "-m", "tests.sources.support", database, broker.url]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=60).returncode == -signal.SIGKILL
    assert seen(engine, "a")[0] == 0
    broker.publish([note("a", 25)])
    with consuming(engine, broker.url):
        until(lambda: 25 in seen(engine, "a"))
    assert seen(engine, "a") == list(range(26))
    assert sorted(each.error["type"] for each in engine.dead_letters()) == ["DataError", "InstanceNotFoundError"]


def test_an_outage_of_the_database_is_waited_out_and_traces_are_passed_on(broker, database, caplog, monkeypatch):
    with engine_at(database, store_timeout="100ms") as engine:
        engine.start("notes", "a")
        sent, send_many = [], engine._runtime.send_many
        monkeypatch.setattr(
            engine._runtime, "send_many", lambda batch, **options: sent.extend(batch) or send_many(batch, **options)
        )
        broker.publish([note("a", 0), "{", note("a", 1)], {"traceparent": TRACE})
        with closing(sqlite3.connect(database.removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            with consuming(engine, broker.url):  # stopped during the outage, so it must leave everything
                until(lambda: "wait for the database" in caplog.text)
            caplog.clear()
            with consuming(engine, broker.url):
                until(lambda: caplog.text.count("wait for the database") > 3)
                other.rollback()
                until(lambda: 1 in seen(engine, "a") and engine.dead_letters())
        assert seen(engine, "a") == [0, 1]
        assert [each.body for each in engine.dead_letters()] == ["{"]
        assert {each.traceparent for each in sent} == {TRACE}


def test_emitted_events_arrive_in_order_under_their_keys(broker, engine, tmp_path):
    id = "zoë \uffff 1"  # SQS takes this neither as a group nor, unescaped, in a body
    publisher = Publisher(broker.url)
    with closing(publisher), engine_at(f"sqlite:///{tmp_path}/sender.db", on_emit=publisher) as sender:
        execution = sender.start("notes", id).execution_id
        sender.send_many([(id, {"type": "TELL", "n": n}) for n in range(5)])
        sender.work(until_idle=True)
        assert sender.get(id).unfinished_effects == 0

    def without_id(data):  # so that the id has to come from the broker's message
        assert data.pop("event_id").startswith(execution)
        return Message(**data)

    with consuming(engine, broker.url, start="notes", decode=without_id):
        until(lambda: 4 in seen(engine, id))
    assert seen(engine, id) == list(range(5))
    assert [each.event_id for each in engine.history(id, after=1)] == [f"{execution}:{n}:0" for n in range(1, 6)]


def test_only_a_message_that_starts_its_instance_needs_valid_input(kafka, database):
    class Input(pydantic.BaseModel):
        owner: str

    machine = perdure.load({**CHART, "schemas": {"input": "Input"}}, models={"Input": Input})
    kafka.publish([note("a", 0, input={"owner": "x"}), note("b", 0), note("a", 1)])
    with perdure.Engine(database, [machine]) as engine:
        with consuming(perdure.AsyncEngine(database, [machine]), kafka.url, start="notes"):
            until(lambda: 1 in seen(engine, "a"))
        assert [(each.instance_id, each.error["type"]) for each in engine.dead_letters()] == [("b", "DataError")]


def test_a_letter_is_read_again_by_its_own_hook_and_keeps_the_brokers_id(kafka, engine):
    shapes = {}
    engine.start("notes", "a")
    kafka.publish([{"n": 1}], {"message_id": "m-1"})
    with consuming(engine, kafka.url, decode=lambda data: Message("a", {"type": shapes["type"], **data})):
        (letter,) = until(engine.dead_letters)
    Consumer(engine, kafka.url.replace("kafka://", "kafka://127.0.0.1:1,"))
    shapes["type"] = "NOTE"
    engine.retry_dead_letter(letter.id)
    assert (seen(engine, "a"), engine.send("a", "NOTE", "m-1").outcome) == ([1], "duplicate")


def test_publishing_does_not_inflate_text(kafka, engine, tmp_path):
    publisher, text = Publisher(kafka.url), "漢" * 200_000
    with closing(publisher), engine_at(f"sqlite:///{tmp_path}/sender.db", on_emit=publisher) as sender:
        sender.send("a", {"type": "TELL", "n": text}, start="notes")
        sender.work(until_idle=True)
        assert sender.get("a").unfinished_effects == 0
    with consuming(engine, kafka.url, start="notes"):
        assert until(lambda: seen(engine, "a")) == [text]


def test_kafka_commits_offsets_and_replays_from_one(kafka, engine, tmp_path):
    kafka.publish([note("a", n) for n in range(10)])
    with consuming(engine, kafka.url, start="notes"):
        until(lambda: 9 in seen(engine, "a"))
    with engine_at(f"sqlite:///{tmp_path}/other.db") as other:
        kafka.publish([note("a", 10)])
        with consuming(other, kafka.url, start="notes"):
            assert until(lambda: seen(other, "a")) == [10]
        with consuming(other, kafka.url, start="notes", replay_from=7):
            kafka.publish([note("a", 11)])
            until(lambda: 11 in seen(other, "a"))
        assert seen(other, "a") == [10, 7, 8, 9, 11]


def test_a_message_may_name_its_instance_by_a_key(broker, database):
    machine = perdure.load({**CHART, "context": {"seen": [], "ref": "R-1"}, "correlation_keys": {"ref": "context.ref"}})
    whole = {"chart": "notes", "name": "ref", "value": "R-1"}
    events = [{"event": {"type": "NOTE", "n": n}, "event_id": f"e{n}"} for n in range(4)]
    with perdure.Engine(database, [machine]) as engine, consuming(engine, broker.url, key="notes.ref", hold="1h"):
        broker.publish(
            [{"key": whole, **events[0]}, {"key": "R-1", **events[1]}, {"key": "R-2", "hold": 0, **events[2]}]
        )
        until(lambda: engine.work(until_idle=True) or engine.dead_letters())
        engine.start("notes", "a")
        broker.publish([{"key": "R-1", **events[1]}, {"key": "R-1", **events[3]}])
        until(lambda: 3 in seen(engine, "a"))
        assert seen(engine, "a") == [0, 1, 3]
        assert [each.key.value for each in engine.dead_letters()] == ["R-2"]
