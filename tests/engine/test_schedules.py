from contextlib import ExitStack
from itertools import islice

import pytest

import perdure
from perdure import Message
from perdure.chart.durations import instant
from perdure.engine.admin import dead_letters
from perdure.engine.admin.dead_letters import Undeliverable
from perdure.engine.admin.schedules import firings
from perdure.testing import VirtualClock
from tests.engine.charts import counter
from tests.waiting import until, working


def passing(engine, clock, duration, steps=1):
    for _ in range(steps):
        clock.advance(duration)
        engine.work(until_idle=True)


def started(engine):
    return sorted(each.id.partition("@")[2][:16] for each in engine.list(limit=1000))


def test_an_event_is_sent_after_a_delay_or_at_a_time_unless_it_is_withdrawn_or_replaced(engines, clock):
    engine = engines(counter(), clock=clock)
    engine.start("counter", "c")
    engines(clock=clock).send_later("c", {"type": "ADD", "tag": "after"}, after="2h")
    for tag, at in (("old", "2030-01-01T00:30Z"), ("at", "2030-01-01T01:00Z")):
        engine.send_later("c", {"type": "ADD", "tag": tag}, at=at, name="reminder")
    withdrawn = engine.send_later("c", "CLOSE", after="1m").name
    assert (len(engine.schedules()), engine.unschedule(withdrawn), engine.unschedule(withdrawn)) == (3, True, False)
    for tags in ([], ["at"], ["at", "after"]):
        passing(engine, clock, "45m")
        assert engine.get("c").context["tags"] == tags
    assert engine.schedules() == []


def test_a_delayed_event_fires_on_the_real_clock(engines):
    with working(engines(counter())) as engine:
        engine.start("counter", "c")
        engine.send_later("c", "CLOSE", after=30)
        assert engine.result("c", 30) == 0


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2030-03-30", ["2030-03-30T01:30", "2030-03-31T01:00", "2030-04-01T00:30"]),
        ("2030-10-26", ["2030-10-26T00:30", "2030-10-27T00:30", "2030-10-28T01:30"]),
    ],
)
def test_a_daily_schedule_fires_once_on_the_days_when_the_clocks_change(engines, start, expected):
    clock = VirtualClock(start)
    engine = engines(counter(), clock=clock)
    engine.schedule("nightly", "30 2 * * *", "Europe/Berlin", start="counter", input={"n": 5})
    passing(engine, clock, "25m", 172)
    assert (started(engine), engine.list()[0].context["n"]) == (expected, 5)


@pytest.mark.parametrize("day", ["2030-03-31", "2030-10-27"])
@pytest.mark.parametrize(
    ("cron", "same"), [("*/30 2 * * *", "0,30 2 * * *"), ("0 9 * * Sat-Sun", "0 9 * * 6,0"), ("@yearly", "0 0 1 1 *")]
)
def test_expressions_for_the_same_times_fire_alike(day, cron, same):
    ours, theirs = (list(islice(firings(each, "Europe/Berlin", instant(day) - 7_200_000), 6)) for each in (cron, same))
    assert ours == theirs


def test_a_delayed_event_with_an_id_applies_once_however_often_it_is_asked_for(engines, clock):
    engine = engines(counter(), clock=clock)
    engine.start("counter", "c")
    for _ in range(2):
        engine.send_later("c", {"type": "ADD", "tag": "once"}, after="1m", event_id="e-1")
        passing(engine, clock, "2m")
    assert (engine.get("c").context["tags"], engine.schedules()) == (["once"], [])


@pytest.mark.parametrize("at", ["0001-01-01T00:00:00+01:00", "9999-12-31T23:59:00-01:00", -99_999_999_999_999])
def test_a_time_outside_the_calendar_is_refused(engines, at):
    with pytest.raises(perdure.DataError, match="years 1 to 9999"):
        engines().send_later("c", "CLOSE", at=at)
    assert engines().schedules() == []


def test_each_firing_happens_once_across_workers(engines, clock):
    engine = engines(counter(), clock=clock)
    engine.start("counter", "c")
    engine.schedule("tick", "* * * * *", to="c", event="ADD")
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(working(engines(counter(), clock=clock)))
        for _ in range(20):
            clock.advance("1m")
            until(lambda: engine.schedules()[0].due > clock.now())
    engine.work(until_idle=True)
    assert engine.get("c").context["n"] == 20


@pytest.mark.parametrize(("missed", "count"), [("once", 1), ("skip", 0), ("all", 240)])
def test_missed_firings_follow_the_rule(engines, clock, missed, count):
    engine = engines(counter(), clock=clock)
    engine.schedule("s", "@hourly", start="counter", missed=missed)
    clock.advance("10 days 30m")
    engine.schedule("s", "@hourly", start="counter", missed=missed)
    engines(clock=clock).work(until_idle=True)
    assert started(engine) == []
    engine.work(until_idle=True)
    assert len(started(engine)) == count
    passing(engine, clock, "30m")
    assert len(started(engine)) == count + 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cron": "* * * *"}, "five fields"),
        ({"cron": "61 * * * *"}, "minute"),
        ({"cron": "0 0 30 2 *"}, "day"),
        ({"timezone": "Europe/Berln"}, "did you mean 'Europe/Berlin'"),
        ({"timezone": "../etc"}, "no time zone"),
        ({"missed": "never"}, "'once'"),
        ({"start": "conter"}, "did you mean"),
        ({"to": "c"}, "either"),
        ({"start": None, "to": "c", "event": "xstate.after.1"}, "reserved"),
    ],
)
def test_a_bad_schedule_is_refused(engines, options, reason):
    engine = engines(counter())
    with pytest.raises(perdure.PerdureError, match=reason):
        engine.schedule(**{"name": "s", "cron": "@daily", "start": "counter", **options})
    assert engine.schedules() == []


def test_a_firing_for_a_missing_instance_is_a_dead_letter_that_can_be_retried(engines, clock):
    engine = engines(counter(), clock=clock)
    engine.send_later("c", "ADD", after=0)
    engine.work(until_idle=True)
    (letter,) = engine.dead_letters()
    assert (letter.instance_id, letter.event, letter.error["type"]) == ("c", {"type": "ADD"}, "InstanceNotFoundError")
    with pytest.raises(perdure.InstanceNotFoundError):
        engine.retry_dead_letter(letter.id)
    engine.start("counter", "c")
    engine.retry_dead_letter(letter.id)
    engine.work(until_idle=True)
    assert (engine.get("c").context["n"], engine.dead_letters()) == (1, [])


def test_a_malformed_message_is_kept_once_and_retried_with_a_correction(engines):
    engine = engines(counter())
    engine.start("counter", "c")
    for _ in range(2):
        dead_letters.add(engine._runtime, [Undeliverable("topic 1", ValueError("not JSON"), body="{oops\0")])
    (letter,) = engine.dead_letters()
    assert (letter.instance_id, letter.event, letter.body) == (None, None, "{oops\0")
    with pytest.raises(perdure.UsageError, match="corrected message"):
        engine.retry_dead_letter(letter.id)
    engine.retry_dead_letter(letter.id, Message("c", "ADD"))
    engine.work(until_idle=True)
    assert (engine.get("c").context["n"], engine.dead_letters()) == (1, [])


def test_a_firing_can_be_skipped_while_the_last_instance_is_active(engines, clock, caplog):
    engine = engines(counter(), clock=clock)
    assert engine.schedule("hourly", "@hourly", start="counter", overlap="skip", missed="all").overlap == "skip"
    passing(engine, clock, "1h", 3)
    assert started(engine) == ["2030-01-01T01:00"] and "is still active" in caplog.text
    engine.send(engine.list()[0].id, "CLOSE")
    passing(engine, clock, "3h")
    assert started(engine) == ["2030-01-01T01:00", "2030-01-01T04:00"]
    assert engine.schedules()[0].due == instant("2030-01-01T07:00Z")
    for options in ({"to": "c", "event": "ADD", "overlap": "skip"}, {"start": "counter", "overlap": "never"}):
        with pytest.raises(perdure.UsageError, match="overlap"):
            engine.schedule("other", "@hourly", **options)
