"""Events with timestamps wait in a window, and are sorted."""

import asyncio
import io
import random

import pytest

import perdure
from perdure import Message
from perdure.engine.instance import window
from tests.engine.charts import counter, expr


@pytest.fixture
def engine(engines, clock):
    engine = engines(counter(), reorder_window="5s", clock=clock)
    engine.start("counter", "c")
    return engine


def add(timestamp, tag=None, **options):
    return Message("c", {"type": "ADD", "tag": tag or timestamp}, timestamp=timestamp, **options)


def send(engine, *timestamps, **options):
    return [each.outcome for each in engine.send_many([add(it, **options) for it in timestamps])]


def tags_after(engine, clock, duration):
    clock.advance(duration)
    engine.work(until_idle=True)
    return engine.get("c").context["tags"]


def test_an_event_waits_for_the_window_and_takes_the_earlier_ones_along(engine, clock):
    assert send(engine, 20, event_id="e") + send(engine, 20, event_id="e") == ["waiting", "duplicate"]
    assert tags_after(engine, clock, "4s") == []
    assert send(engine, 30, 10) == ["waiting"] * 2
    assert (engine.get("c").waiting_events, engine.get("c").due_at) == (3, clock.now() + 1000)
    assert engine.send("c", {"type": "ADD", "tag": "untimed"}).outcome == "applied"
    assert tags_after(engine, clock, "1s") == ["untimed", 10, 20]
    assert send(engine, 19, 25) + send(engine, 1, source="other") == ["stale", "waiting", "waiting"]
    assert tags_after(engine, clock, "5s")[3:] == [25, 30, 1]
    assert (engine.get("c").waiting_events, engine.get("c").due_at, engine.verify().problems) == (0, None, {})


def test_any_disorder_within_the_window_is_mended_by_engines_that_come_and_go(engines, engine, clock):
    chance, worker = random.Random(7), engines(counter(), clock=clock)
    # Two events share each timestamp, and come in their order.
    delays = {(source, time): chance.randrange(6) for source in "ab" for time in range(1, 25)}
    for second in range(30):
        due = [key for key, delay in delays.items() if key[1] + delay == second]
        chance.shuffle(due)
        messages = [add(time, [it, time, n], source=it) for it, time in due for n in range(2)]
        assert {each.outcome for each in engine.send_many(messages, queued=second % 2 == 0)} <= {"waiting"}
        tags_after(worker, clock, "1s")
    tags = tags_after(worker, clock, "5s")
    assert sorted(tags, key=lambda tag: tag[0]) == [[*key, n] for key in delays for n in range(2)]


def test_events_that_no_worker_has_reached_are_still_sorted_and_beat_a_later_timer(engines, clock):
    states = {"a": {"on": {"ONE": "b"}, "after": {"1m": "late"}}, "b": {"on": {"TWO": "c"}}, "c": {}, "late": {}}
    engine = engines(perdure.load({"id": "m", "initial": "a", "states": states}), reorder_window="5s", clock=clock)
    engine.enqueue("m", "TWO", timestamp=2, start="m")
    clock.advance("2m")
    engine.enqueue("m", "ONE", timestamp=1)
    engine.work(until_idle=True)
    assert engine.get("m").state == "c"


def test_what_cannot_wait_never_overtakes_the_window(engines, engine, clock):
    send(engine, 20, 40)
    assert send(engine, 10, strict=True) + send(engine, 11, expected_version=2) == ["applied"] * 2
    with pytest.raises(perdure.Refusal, match="earlier events are waiting"):
        engine.send("c", "ADD", timestamp=30, strict=True)
    with pytest.raises(perdure.ConflictError):
        engine.send("c", "ADD", timestamp=30, expected_version=3)
    assert send(engines(counter(), clock=clock), 30) == ["waiting"]
    assert tags_after(engine, clock, 0) == [10, 11, 20, 30]


def test_a_full_window_lets_its_earliest_event_go(engine, clock, monkeypatch):
    monkeypatch.setattr(window, "MAX_WINDOWED", 3)
    send(engine, 4, 2, 3, 1, 5)
    assert tags_after(engine, clock, 0) == [1, 2]
    assert tags_after(engine, clock, "5s") == [1, 2, 3, 4, 5]


def test_a_finished_instance_keeps_no_window(engine, clock):
    send(engine, 2, 1)
    engine.cancel("c")
    send(engine, 3)
    engine.work(until_idle=True)
    added = [(each.event["tag"], each.outcome) for each in engine.history("c") if each.event["type"] == "ADD"]
    assert added == [(1, "ignored"), (2, "ignored"), (3, "ignored")]
    assert engine.purge(0) == 1


def test_the_window_outlives_a_rollback_an_export_and_a_migration(engine, clock, tmp_path):
    engine.send("c", "ADD")
    send(engine, 2, 1)
    engine.enqueue("c", {"type": "ADD", "tag": "queued"})
    engine.rollback("c", 1)
    engine.export_to(file := io.StringIO())
    plus = {"PLUS": {"context": {"tags": expr("context.tags + [event.tag]")}}}
    newer = perdure.load({"id": "counter", "initial": "open", "states": {"open": {"on": plus}}})
    with perdure.Engine(f"sqlite:///{tmp_path}/other.db", [newer], clock=clock) as other:
        other.import_from(io.StringIO(file.getvalue()))
        other.migrate("counter", perdure.Migration(events={"ADD": "PLUS"}))
        assert tags_after(other, clock, "4s") == ["queued"]
        assert tags_after(other, clock, "1s") == ["queued", 1, 2]


def test_a_working_async_engine_wakes_when_the_window_ends(url):
    async def main():
        async with perdure.AsyncEngine(url, [counter()], reorder_window="200ms") as engine:
            working = asyncio.create_task(engine.work())
            await engine.send_many([Message("c", "CLOSE", timestamp=2, start="counter"), add(1)])
            output = await engine.result("c", 30)
            await engine.stop()
            await working
            return output

    assert asyncio.run(main()) == 1


def test_fractions_of_a_millisecond_are_sorted_but_never_stale(engine, clock):
    late, early, earliest = (f"2030-01-01T00:00:00.000{each}Z" for each in (401, 400, 100))
    send(engine, 1_700_000_000.4, 1_700_000_000.1, late, early)
    assert tags_after(engine, clock, "5s") == [1_700_000_000.1, 1_700_000_000.4, early, late]
    assert send(engine, earliest) == ["waiting"]
