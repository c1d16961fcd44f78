"""Keys and held events beside other processes and open transactions."""

import io
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

import perdure
from perdure import Key
from perdure.engine.commit.batch import Commit
from tests.finding.charts import claim, ids, note, set_fields
from tests.waiting import until, working

REF = Key("claim", "ref", "R-1")


def connect(url):
    return closing(
        sqlite3.connect(url.removeprefix("sqlite:///")) if url.startswith("sqlite") else psycopg.connect(url)
    )


@pytest.fixture
def before_write(monkeypatch):
    """Calls a function, once, between the reads of this thread's next commit and its write."""
    calls, write = [], Commit._write

    def interrupted(commit, requests):
        if calls:
            calls.pop()()
        write(commit, requests)

    monkeypatch.setattr(Commit, "_write", interrupted)
    return calls.append


@pytest.fixture
def pair(engines, clock):
    return engines(claim(), clock=clock), engines(claim(), clock=clock)


def test_of_two_that_take_a_key_together_one_is_refused(pair, before_write):
    engine, other = pair
    before_write(lambda: other.start("claim", "b", {"ref": "R-1"}))
    with pytest.raises(perdure.KeyTakenError):
        engine.start("claim", "a", {"ref": "R-1"})
    assert ids(engine.list()) == ["b"]


@pytest.mark.parametrize("is_checked_early", [True, False])
def test_an_event_that_is_held_while_the_key_is_being_taken(pair, before_write, is_checked_early):
    engine, other = pair

    def hold():
        assert other.send(REF, note(1), hold="1h").outcome == "waiting"
        if is_checked_early:
            other.work(until_idle=True)

    before_write(hold)
    assert engine.start("claim", "a", {"ref": "R-1"}).context["notes"] == []
    engine.work(until_idle=True)
    assert engine.get("a").context["notes"] == [1]


@pytest.mark.parametrize("to", [REF, "a"])
def test_a_later_event_does_not_overtake_one_that_a_race_left_held(pair, before_write, to):
    engine, other = pair
    before_write(lambda: other.send(REF, note(1), hold="1h"))
    engine.start("claim", "a", {"ref": "R-1"})
    assert engine.send(to, note(2)).snapshot.context["notes"] == [1, 2]


def test_an_event_that_expires_as_it_is_delivered_is_only_a_dead_letter(pair, before_write, clock):
    engine, other = pair
    engine.send(REF, note(1), hold="1h")
    before_write(lambda: (clock.advance("1h"), other.work(until_idle=True)))
    assert engine.start("claim", "a", {"ref": "R-1"}).context["notes"] == []
    assert len(engine.dead_letters()) == 1


def test_an_event_follows_a_key_that_changes_hands_before_it_is_applied(pair, before_write):
    engine, other = pair
    engine.start("claim", "a", {"ref": "R-1"})
    before_write(lambda: (other.send("a", set_fields(ref=None)), other.start("claim", "b", {"ref": "R-1"})))
    engine.send(REF, note(1))
    assert [engine.get(id).context["notes"] for id in "ab"] == [[], [1]]


def test_the_callers_transaction_has_its_keys_fields_and_held_events(url, pair):
    engine, _ = pair
    engine.start("claim", "first")
    with connect(url) as connection:
        assert engine.send(REF, note(1), connection=connection, hold="1h").outcome == "waiting"
        engine.start("claim", "a", {"ref": "R-1", "team": "x"}, connection=connection)
        engine.send(REF, note(2), "e", connection=connection)
        assert engine.get(REF, connection=connection).context["notes"] == [1, 2]
        assert ids(engine.list(where={"team": "x"}, connection=connection)) == ["a"]
        assert [engine.count(where={"team": "x"}, connection=it) for it in (connection, None)] == [1, 0]
        connection.rollback()
    assert engine.start("claim", "b", {"ref": "R-1"}).context["notes"] == []


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
class TestOpenTransactions:
    def test_one_that_takes_a_key_holds_up_neither_the_webhook_nor_other_instances(self, url, pair):
        engine, _ = pair
        with connect(url) as connection:
            engine.start("claim", "a", {"ref": "R-1"}, connection=connection)
            assert engine.send(REF, note(1), hold="1h").outcome == "waiting"
            engine.work(until_idle=True)
            with ThreadPoolExecutor() as pool:
                rival = pool.submit(engine.start, "claim", "b", {"ref": "R-1"})
                for number in range(20):
                    engine.start("claim", f"other-{number}", {"ref": number})
                connection.commit()
                assert isinstance(rival.exception(), perdure.KeyTakenError)
        engine.work(until_idle=True)
        assert engine.get("a").context["notes"] == [1]

    def test_one_that_holds_an_event_is_seen_once_it_commits(self, url, pair):
        engine, _ = pair
        with connect(url) as connection:
            engine.send(REF, note(1), connection=connection, hold="1h")
            engine.start("claim", "a", {"ref": "R-1"})
            engine.work(until_idle=True)
            connection.commit()
        engine.work(until_idle=True)
        assert engine.get("a").context["notes"] == [1]

    def test_one_that_holds_an_event_whose_repeat_is_applied_makes_no_dead_letter(self, url, pair, clock):
        engine, _ = pair
        with connect(url) as connection:
            engine.send(REF, "PAID", "e", connection=connection, hold="1h")
            engine.start("claim", "a", {"ref": "R-1"})
            assert engine.send(REF, "PAID", "e").outcome == "applied"
            connection.commit()
        clock.advance("1h")
        engine.work(until_idle=True)
        assert engine.dead_letters() == []

    @pytest.mark.parametrize("autocommit", [True, False])
    def test_one_that_loses_a_key_can_go_on(self, url, pair, before_write, autocommit):
        engine, other = pair
        with psycopg.connect(url, autocommit=autocommit) as connection:
            engine.start("claim", "kept", connection=connection)
            before_write(lambda: other.start("claim", "b", {"ref": "R-1"}))
            with pytest.raises(perdure.KeyTakenError):
                engine.start("claim", "a", {"ref": "R-1"}, connection=connection)
        assert sorted(ids(engine.list())) == ["b", "kept"]


def test_many_races_deliver_each_event_once(engines):
    parties, count = [engines(claim()) for _ in range(4)], 40
    barrier = threading.Barrier(len(parties))

    def play(role):
        chance = random.Random(role)
        for number in range(count):
            barrier.wait(30)
            for _ in range(chance.randrange(3)):
                parties[role].count()
            if role < 2:
                with suppress(perdure.KeyTakenError):
                    parties[role].start("claim", f"{number}-{role}", {"ref": number})
            else:
                parties[role].send(Key("claim", "ref", number), note("twice"), "e", hold="1h")
                parties[role].send(Key("claim", "ref", number), note(f"from {role}"), hold="1h")

    with working(engines(claim())) as worker, ThreadPoolExecutor(len(parties)) as pool:
        list(pool.map(play, range(len(parties))))
        until(lambda: all(len(each.context["notes"]) >= 3 for each in worker.list()))
    worker.work(until_idle=True)
    assert [sorted(each.context["notes"]) for each in worker.list()] == [["from 2", "from 3", "twice"]] * count
    worker.export_to(export := io.StringIO())
    assert '"table":"held"' not in export.getvalue()
    assert worker.dead_letters() == []
