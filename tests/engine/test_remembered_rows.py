"""A process writes from the rows that it remembers, and no caller can tell that it has not read them."""

import math
import time

import pytest

import perdure
from perdure.engine.commit import recent
from perdure.engine.instance import leases, pages
from perdure.engine.store import postgres_clock
from perdure.engine.store.rows import COLUMNS, Row
from tests.engine.charts import counter, expr
from tests.waiting import until, working

DOOR = {
    "id": "door",
    "initial": "shut",
    "states": {
        "shut": {"on": {"OPEN": "open", "KNOCK": {}}},
        "open": {"on": {"SHUT": "shut", "WAVE": {}}, "after": {"1h": "shut"}},
    },
}


@pytest.fixture(autouse=True)
def _readings_of_the_clock_last(monkeypatch):
    """Or whether a row is read would depend on how fast this machine is."""
    monkeypatch.setattr(postgres_clock, "_GOOD_FOR", math.inf)
    monkeypatch.setattr(postgres_clock, "_SLOWEST_READING", math.inf)
    monkeypatch.setattr(recent, "REMEMBERED_FOR", math.inf)


def reads_of(engine):
    """A list that gets the id of each instance that the engine reads by its id."""
    store, ids = engine._runtime.store, []
    open_session = store.session

    def session(*arguments, **options):
        opened = open_session(*arguments, **options)
        load = opened.load
        opened.load = lambda wanted: ids.extend(wanted) or load(wanted)
        return opened

    store.session = session
    return ids


def trusting(engine):
    engine._runtime.committer.recent.trust_in_resting.score = 1
    return engine


def row_of(engine, id):
    return engine._runtime.read(lambda session: session.load([id])).rows[0]


def test_a_lone_writer_stops_reading_and_one_that_is_overtaken_begins_again(engines):
    ours, theirs = engines(counter()), engines(counter())
    ours.start("counter", "c")
    ours.send("c", "ADD")
    read = reads_of(ours)
    assert ([ours.send("c", "ADD").snapshot.context["n"] for _ in range(3)], read) == ([2, 3, 4], [])
    asked = []
    ours = engines(counter(guard=lambda context: asked.append(context["n"]) or True))
    theirs = engines(counter(guard=lambda: True))
    ours.start("counter", "shared")
    trusting(ours)
    for _ in range(10):
        theirs.send("shared", "ADD")
        ours.send("shared", "ADD")
    assert asked == [0, *range(1, 20, 2)]  # Only the first was tried on a row that had changed.
    assert ours.get("shared").context["n"] == 20


def test_an_event_applies_to_what_another_process_has_left(engines):
    ours, theirs = engines(counter()), engines(counter())
    ours.start("counter", "c")
    theirs.send("c", {"type": "ADD", "tag": "theirs"})
    receipt = trusting(ours).send("c", {"type": "ADD", "tag": "ours"})
    assert (receipt.version, receipt.snapshot.context["tags"]) == (3, ["theirs", "ours"])
    assert not ours.verify().problems


@pytest.mark.parametrize(
    "options", [{"strict": True}, {"expected_version": 2}, {"strict": True, "event_id": "e", "sequence_id": 1}]
)
def test_an_event_is_not_refused_for_a_state_that_the_instance_has_left(engines, options):
    ours, theirs = engines(perdure.load(DOOR)), engines(perdure.load(DOOR))
    ours.start("door", "d")
    theirs.send("d", "OPEN")
    assert trusting(ours).send("d", "SHUT", **options).outcome == "applied"


def test_a_duplicate_is_answered_with_the_present_state(engines):
    ours, theirs = engines(counter()), engines(counter())
    ours.send("c", "ADD", "first", start="counter")
    theirs.send("c", "ADD")
    receipt = trusting(ours).send("c", "ADD", "first")
    assert (receipt.outcome, receipt.version, receipt.snapshot.context["n"]) == ("duplicate", 3, 2)


def test_a_guard_that_fails_on_the_remembered_state_fails_no_event(engines, caplog):
    chart = counter(guard=lambda context: 1 / context["n"])
    ours, theirs = engines(chart), engines(chart)
    ours.start("counter", "c")
    theirs.edit("c", {"n": 1}, reason="to mend it")
    assert trusting(ours).send("c", "ADD").snapshot.context["n"] == 2
    assert not caplog.records


def test_an_instance_that_was_erased_does_not_come_back(engines):
    ours, theirs = engines(counter()), engines(counter())
    for id in ("gone", "new"):
        ours.send(id, {"type": "ADD", "tag": "secret"}, start="counter")
        theirs.send(id, "CLOSE")
        theirs.erase(id)
    with pytest.raises(perdure.InstanceNotFoundError):
        trusting(ours).send("gone", "ADD")
    assert trusting(ours).send("new", "ADD", start="counter").snapshot.context["tags"] == [None]


def test_a_database_that_went_back_is_not_overwritten_from_memory(engines):
    ours, theirs = engines(counter()), engines(counter())
    ours.start("counter", "c")
    backup = row_of(ours, "c")
    ours.send("c", {"type": "ADD", "tag": "lost"})
    with theirs._runtime.session() as session:
        session.query("DELETE FROM {p}journal WHERE version > 1")
        session.query(f"UPDATE {{p}}instances SET ({COLUMNS}) = ({', '.join('?' * len(Row._fields))})", backup)
    theirs.send("c", {"type": "ADD", "tag": "theirs"})
    assert trusting(ours).send("c", {"type": "ADD", "tag": "ours"}).snapshot.context["tags"] == ["theirs", "ours"]


def test_a_timer_that_is_due_goes_before_an_event(engines, clock):
    engine = engines(perdure.load(DOOR), clock=clock)
    engine.send("d", "OPEN", start="door")
    clock.advance("1h")
    assert trusting(engine).send("d", "KNOCK").outcome == "applied"


@pytest.mark.parametrize("error", [-3_600_000, 3_600_000])
def test_a_write_with_a_wrong_idea_of_the_servers_time_does_not_hold(migrated_postgres_url, error):
    with perdure.Engine(migrated_postgres_url, [perdure.load(DOOR)]) as engine:
        engine.start("door", "d")
        engine._runtime.store.clock.offset += error
        before = engine._runtime.read(lambda session: session.query("SELECT {now}"))[0][0]
        trusting(engine).send("d", "OPEN")
        assert before <= engine.history("d")[-1].at <= engine._runtime.now()


def test_a_commit_that_has_read_the_time_is_not_held_to_the_estimate(migrated_postgres_url, monkeypatch):
    """As over a slow link, where no write arrives in time."""
    with perdure.Engine(migrated_postgres_url, [perdure.load({**DOOR, "tenant": "'t'"})], store_timeout="1s") as engine:
        engine.send("d", "OPEN", start="door")
        monkeypatch.setattr(postgres_clock.ServerClock, "now", lambda clock: 0)
        read = reads_of(trusting(engine))
        assert (engine.send("d", "WAVE").outcome, read) == ("applied", ["d"])


def test_a_slow_reading_of_the_clock_allows_no_estimate(monkeypatch):
    monkeypatch.undo()
    clock = postgres_clock.ServerClock()
    clock.note(0, time.monotonic() - 0.07)
    assert not clock.is_fresh


def test_pythons_clock_is_not_the_databases(engines, monkeypatch):
    engine = engines(perdure.load(DOOR))
    engine.start("door", "d")
    monkeypatch.setattr(time, "time", lambda: 0.0)
    monkeypatch.setattr(time, "time_ns", lambda: 1 << 62)
    trusting(engine).send("d", "OPEN")
    assert engine.history("d")[-1].at <= engine._runtime.now()


@pytest.mark.parametrize("old", [[], [bytes(32)]], ids=["no key", "a retired key"])
def test_a_process_that_lacks_the_new_key_does_not_write_over_what_was_encrypted_with_it(engines, old):
    ours = engines(counter(), encryption_keys=old)
    ours.start("counter", "c")
    engines(counter(), encryption_keys=[b"n" * 32, *old]).reencrypt()
    with pytest.raises(perdure.StoreError, match="decrypted"):
        trusting(ours).send("c", "ADD")
    assert engines(counter(), encryption_keys=[b"n" * 32]).get("c").version == 1


def test_what_has_not_been_used_lately_is_forgotten(engines, monkeypatch):
    engine = engines(counter())
    for id, size in (("small", 1), ("large", 100_000), ("asked for", 1)):
        engine.send(id, {"type": "ADD", "tag": "x" * size}, start="counter")
    remembered, read = engine._runtime.committer.recent, reads_of(trusting(engine))
    assert remembered.size and remembered.values.size
    for module in (recent, pages):
        monkeypatch.setattr(module, "REMEMBERED_FOR", -1)
    engine.send("asked for", "ADD")
    assert (read, remembered.size, remembered.values.size) == (["asked for"], 0, 0)


def test_the_estimate_of_the_servers_clock_moves_only_as_far_as_a_reading_demands(monkeypatch):
    clock = postgres_clock.ServerClock()
    clock.offset = 0
    monkeypatch.setattr(postgres_clock, "time", type("Time", (), {"monotonic": lambda: 10.0}))
    for reading, asked_at, estimate in ((9990, 9.9, 10_000), (20_000, 9.9, 20_000), (5000, 9.999, 5001)):
        clock.note(reading, asked_at)
        assert abs(clock.now() - estimate) <= 1


def test_what_is_remembered_has_a_bound(engines, monkeypatch):
    monkeypatch.setattr(recent, "_MAX_SIZE", 20_000)
    engine = engines(counter())
    engine.send_many(perdure.Message(f"c{n}", {"type": "ADD", "tag": "x" * 1000}, start="counter") for n in range(50))
    assert list(engine._runtime.committer.recent.known) == [f"c{n}" for n in range(41, 50)]


ENDINGS = {
    "an action": {"entry": "act"},
    "two actions": {"entry": ["act", "act"]},
    "an action and a timer": {"entry": "act", "after": {"1h": "start"}},
    "a message": {"entry": {"type": "@perdure.send", "to": {"instance": "other"}, "event": {"type": "NOTE"}}},
    "the last state": {"entry": "act", "type": "final", "output": expr("1")},
}


@pytest.mark.parametrize("keys", [(), (bytes(32),)], ids=["plain", "encrypted"])
@pytest.mark.parametrize("tenant", [{}, {"tenant": "'t'"}], ids=["", "tenant"])
def test_the_short_way_to_end_an_effect_leaves_the_row_that_the_long_way_does(
    engines, clock, monkeypatch, tenant, keys
):
    names = {f"s{n}": state for n, state in enumerate(ENDINGS.values())}
    start = {"on": {name: name for name in names} | {"NOTE": {}}}
    chart = {"id": "c", **tenant, "initial": "start", "states": {"start": start, **names}}
    engine = engines(perdure.load(chart, actions={"act": lambda: None}), clock=clock, encryption_keys=keys)
    engine.start("c", "other")
    leaves_nothing, short = leases.leaves_nothing, []

    def rows(way):
        with working(engine):
            until(lambda: engine._runtime.committer.worker)
            for name in names:
                engine.send(f"{way} {name}", name, start="c")
                until(lambda: not engine.get(f"{way} {name}").unfinished_effects)  # noqa: B023
        return [row_of(engine, f"{way} {name}")._replace(id="", execution="", revision=0) for name in names]

    monkeypatch.setattr("perdure.engine.instance.notes.SLOW", math.inf)
    monkeypatch.setattr(leases, "leaves_nothing", lambda *them: leaves_nothing(*them) and not short.append(them))
    taken = rows("short")
    monkeypatch.setattr(leases, "leaves_nothing", lambda *them: False)
    assert taken == rows("long")
    assert len(short) == len(ENDINGS) - bool(tenant)  # The timer of a tenant's instance is a note in its agenda.
