import random

import pytest

import perdure
from perdure import Message
from tests.engine.charts import counter, job


@pytest.fixture
def engine(engines, clock):
    engine = engines(counter(), gap_timeout="1m", clock=clock)
    engine.start("counter", "c")
    return engine


def send(engine, number, **options):
    return engine.send("c", {"type": "ADD", "tag": number}, sequence_id=number, **options).outcome


def tags(engine):
    return engine.get("c").context["tags"]


def test_early_events_wait_and_apply_when_the_missing_one_comes(engine):
    assert [send(engine, number) for number in (3, 2, 3)] == ["waiting", "waiting", "duplicate"]
    assert (tags(engine), engine.get("c").waiting_events) == ([], 2)
    assert [send(engine, number) for number in (1, 2)] == ["applied", "duplicate"]
    assert (tags(engine), engine.get("c").waiting_events) == ([1, 2, 3], 0)


@pytest.mark.parametrize("queued", [False, True])
def test_any_order_with_duplicates_gives_each_sources_own(engine, queued):
    chance = random.Random(4)
    pairs = [(source, number) for source in "ab" for number in range(1, 401)] * 2
    chance.shuffle(pairs)
    while pairs:
        batch = [pairs.pop() for _ in range(min(len(pairs), chance.randint(1, 200)))]
        messages = [Message("c", {"type": "ADD", "tag": [it, n]}, sequence_id=n, source=it) for it, n in batch]
        engine.send_many(messages, queued=queued)
    engine.work(until_idle=True)
    for source in "ab":
        assert [number for each, number in tags(engine) if each == source] == list(range(1, 401))


@pytest.fixture
def gap(engine, clock):
    send(engine, 1), send(engine, 4), send(engine, 6)
    clock.advance("59s")
    engine.work(until_idle=True)
    assert engine.get("c").incident is None
    clock.advance("1s")
    engine.work(until_idle=True)
    return engine.get("c").incident


def test_a_gap_is_reported_blocks_nothing_else_and_ends_when_it_is_filled(engine, gap):
    assert (gap.kind, gap.error["data"], [each.id for each in engine.list(incident=True)]) == (
        "gap",
        {"source": None, "missing": 2},
        ["c"],
    )
    assert engine.send("c", {"type": "ADD", "tag": "free"}).outcome == "applied"
    send(engine, 2), send(engine, 3)
    assert (tags(engine), engine.get("c").incident) == ([1, "free", 2, 3, 4], None)


def test_an_operator_can_wait_again_or_pass_over_a_gap(engine, gap, clock):
    assert engine.retry("c").incident is None
    clock.advance("1m")
    engine.work(until_idle=True)
    engine.skip("c")
    engine.work(until_idle=True)
    assert [send(engine, number) for number in (2, 4, 5)] == ["stale", "duplicate", "applied"]
    assert tags(engine) == [1, 4, 5, 6]


def test_cancelling_journals_the_events_that_waited(engine, gap):
    engine.cancel("c")
    engine.work(until_idle=True)
    assert [(each.event["tag"], each.outcome) for each in engine.history("c")[-2:]] == [(4, "ignored"), (6, "ignored")]
    assert engine.get("c").incident is None


def ending():
    """A chart that ends on CLOSE, after two minutes, or with the result of its child."""
    on = {"ADD": {"context": {"added": True}}, "CLOSE": "closed"}
    waiting = {"on": on, "after": {"2m": "closed"}, "invoke": {"id": "kid", "src": "kid", "onDone": "closed"}}
    chart = {"id": "ending", "initial": "open", "states": {"open": waiting, "closed": {"type": "final"}}}
    return perdure.load(chart, actors={"kid": counter()})


ENDS = {
    "send": lambda engine, clock, id: engine.send(id, "CLOSE"),
    "numbered send": lambda engine, clock, id: engine.send(id, "CLOSE", sequence_id=1),
    "queued event": lambda engine, clock, id: engine.enqueue(id, "CLOSE"),
    "timer": lambda engine, clock, id: clock.advance("2m"),
    "result": lambda engine, clock, id: engine.send(engine.list(parent=id)[0].id, "CLOSE"),
    "cancel": lambda engine, clock, id: engine.cancel(id),
    "parent": lambda engine, clock, id: engine.send("p", "ABORT"),
}


@pytest.mark.parametrize("when", ["waiting", "reported", "after the end"])
@pytest.mark.parametrize("end", ENDS)
def test_a_gap_is_no_incident_on_a_finished_instance(engines, clock, end, when):
    engine, id = engines(job(ending()), gap_timeout="1m", clock=clock), "p:work:1"

    def leave_gaps():
        for source, number in (("a", 3), ("a", 6), ("b", 2)):
            engine.send(id, "ADD", sequence_id=number, source=source)

    def wait(duration):
        clock.advance(duration)
        engine.work(until_idle=True)

    engine.start("job", "p")
    wait(0)
    if when != "after the end":
        leave_gaps()
    if when == "reported":
        wait("1m")
        assert engine.get(id).incident.kind == "gap"
    ENDS[end](engine, clock, id)
    wait(0)
    if when == "after the end":
        leave_gaps()
    assert (engine.get(id).status != "active", engine.list(incident=True)) == (True, [])
    wait("1h")
    assert (engine.list(incident=True), engine.get(id).waiting_events, engine.get(id).due_at) == ([], 0, None)
    assert [each.outcome for each in engine.history(id) if each.event["type"] == "ADD"] == ["ignored"] * 3
    assert engine.purge(0, chart="ending") == 2


def test_an_event_older_than_the_last_one_is_stale(engine, caplog):
    given = [("2030-01-02", "a"), ("2030-01-01", "a"), ("2030-01-02", "a"), ("2030-01-01", "b")]
    outcomes = [engine.send("c", "ADD", timestamp=time, source=source).outcome for time, source in given]
    assert (outcomes, caplog.messages) == (
        ["applied", "stale", "applied", "applied"],
        ["Event 'ADD' for instance 'c' is stale"],
    )


@pytest.mark.parametrize(
    "options", [{"sequence_id": 0}, {"sequence_id": "1"}, {"sequence_id": 1, "timestamp": 5}, {"input": {}}]
)
def test_unfit_options_are_refused(engine, options):
    with pytest.raises(perdure.PerdureError, match=next(iter(options))):
        engine.send("c", "ADD", **options)


def test_an_expected_version_is_checked(engine):
    assert engine.send("c", "ADD", "e", expected_version=1).version == 2
    assert engine.send("c", "ADD", "e", expected_version=1).outcome == "duplicate"
    with pytest.raises(perdure.ConflictError, match="at version 2, not 1"):
        engine.send("c", "ADD", expected_version=1)
    engine.enqueue("c", "ADD")
    with pytest.raises(perdure.ConflictError, match="cannot take the event now"):
        engine.send("c", "ADD", expected_version=2)


def test_a_send_starts_a_missing_instance_unless_the_event_fails(engines):
    engine = engines(counter(guard=lambda event: 1 / event["tag"]))
    with pytest.raises(perdure.TransitionError):
        engine.send("c", {"type": "ADD", "tag": 0}, start="counter")
    assert engine.list() == []
    for count in (11, 12):
        assert (
            engine.send("c", {"type": "ADD", "tag": 1}, start="counter", input={"n": 10}).snapshot.context["n"] == count
        )
