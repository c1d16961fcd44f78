"""Watched children, and the instance's id, through replays, migrations, rollbacks and forks."""

import perdure
from tests.chart.shorthand import chart, expr

CHILD = perdure.load({"id": "child", "context": {"n": 0}, "on": {"ADD": {"context": {"n": expr("context.n + 1")}}}})
SEE = {"context": {"seen": expr("context.seen + [[instance_id, event.snapshot.context.n]]")}}


def parent(version, id="k", **invoke):
    states = {"a": {"invoke": {"id": id, "src": "child", "autoForward": True, **invoke}, "on": {"LEAVE": "b"}}, "b": {}}
    return perdure.load(chart(states, version=version, context={"seen": []}), actors={"child": CHILD})


def seen_after(engine, id, *events):
    for event in events:
        engine.send(id, event)
    engine.work(until_idle=True)
    return engine.get(id).context["seen"]


def test_a_migration_starts_to_watch_a_running_child(engines):
    old, new = engines(parent(1)), parent(2, "renamed", onSnapshot=SEE)
    old.start("m", "p")
    assert seen_after(old, "p", "ADD") == []
    engine = engines(new)
    assert engine.migrate(new).passed == 1
    assert seen_after(engine, "p", "ADD") == [["p", 1], ["p", 2]]
    report = engine.migrate(parent(3, "third", onSnapshot=SEE), dry_run=True, replay=True)
    assert (report.passed, report.divergences) == (1, {})


def test_a_child_stays_watched_through_rollbacks_and_forks(engines):
    engine = engines(parent(1, onSnapshot=SEE))
    engine.start("m", "p")
    assert seen_after(engine, "p", "ADD") == [["p", 0], ["p", 1]]
    engine.rollback("p:k:1", 1)
    assert seen_after(engine, "p", "ADD")[2:] == [["p", 1]]
    seen_after(engine, "p", "LEAVE")
    engine.rollback("p", 1, restart_actors=True)
    assert seen_after(engine, "p") == [["p", 0]]
    engine.fork("p", at=1, id="q", restart_actors=True)
    assert seen_after(engine, "q", "ADD") == [["q", 0], ["q", 1]]
    assert engine.verify() == perdure.Report(passed=5)
