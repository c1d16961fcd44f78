"""From YAML to a typed chart, and from one typed chart to the next."""

import io
from dataclasses import dataclass, make_dataclass
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

import perdure
from tests.engine.charts import Gate
from tests.typed_order import ORDER, Extend, Ship, order
from tests.waiting import until, working

INPUT = ORDER.model_dump(mode="json", include={"email", "lines"})
PAY = {"type": "PAY", "amount": "12.10", "method": "card"}
SHIP = {"type": "SHIP", "is_insured": False}
MIGRATION = perdure.Migration(events={"PAY": "Pay", "SHIP": "Ship"})


def in_yaml(wait=lambda: None):
    def charge(input):
        wait()
        return {"id": "old", "fee": "0.10"}

    actors = {"charge": charge, "reserve": lambda input: input["price"]}
    return perdure.load(Path(__file__).with_name("order.yaml"), actors=actors, guards={"covers": lambda: True})


@pytest.fixture
def old(engines, clock):
    """With an instance on a timer, one on a deadline, one with an invoke and a deferred event, and a queued event."""
    engine = engines(in_yaml(), clock=clock)
    for id in "timer", "deadline", "invoking", "queued":
        engine.start("order", id, INPUT)
    engine.send("deadline", PAY)
    engine.work(until_idle=True)
    engine.send("invoking", PAY), engine.send("invoking", SHIP)
    engine.enqueue("queued", PAY)
    clock.advance("1h")
    return engine


def states(engine):
    return {each.id: each.state for each in engine.list(chart="order")}


def test_a_live_yaml_chart_moves_to_a_typed_one(old, engines, clock, tmp_path):
    dues = {id: old.get(id).timers[0].due for id in ("timer", "deadline")}
    new = engines(order, clock=clock)
    report = new.migrate(order, MIGRATION, dry_run=True)
    assert (report.passed, report.problems) == (4, {})
    assert new.migrate(order, MIGRATION).passed == 4
    assert {id: new.get(id).timers[0].due for id in dues} == dues

    new.export_to(exported := io.StringIO())
    with perdure.Engine(f"sqlite:///{tmp_path}/copy.db", [order], clock=clock) as copy:
        copy.import_from(io.StringIO(exported.getvalue()))
        for engine in new, copy:
            engine.send("deadline", Extend(timedelta(days=1)))
            assert engine.get("deadline").timers[0].due == dues["deadline"] + 86_400_000
            engine.work(until_idle=True)
            assert order.context(engine.get("invoking")).paid == Decimal("11.979")
            assert states(engine)["queued"] == "packing"
        clock.advance("30 days")
        for engine in new, copy:
            engine.work(until_idle=True)
            assert states(engine) == dict.fromkeys(("timer", "deadline", "invoking", "queued"), "lapsed")
            assert engine.verify().problems == {}


def test_the_yaml_functions_result_reaches_the_typed_chart(engines):
    began, release = Gate(), Gate()
    with working(engines(in_yaml(lambda: (began.opened.set(), release.wait())), order)) as engine:
        engine.start(in_yaml(), "o", INPUT), engine.send("o", PAY)
        began.wait()
        assert engine.migrate(order, MIGRATION).passed == 1
        release.opened.set()
        until(lambda: engine.get("o").state == "packing")
    context = order.context(engine.get("o"))
    assert (context.charge_id, context.paid) == ("old", Decimal("12.00"))


def test_a_rollback_crosses_the_migration_in_both_directions(old, engines, clock):
    both = engines(in_yaml(), order, clock=clock)
    before = both.get("deadline").version
    both.migrate(order, MIGRATION)
    assert both.rollback("deadline", to=before).chart_version == "1"
    assert both.send("deadline", SHIP).snapshot.state == "shipping"
    assert both.rollback("deadline", to=before + 1).chart_version == "2"
    both.send("deadline", Ship(is_insured=False))
    both.work(until_idle=True)
    assert both.result("deadline") == {"paid": "12.10", "notes": ["weighs 3.025"]}
    assert both.verify().problems == {}


def test_old_senders_go_through_the_adapter(old, engines, clock):
    new = engines(order, clock=clock, adapters={"order": MIGRATION})
    new.migrate(order, MIGRATION)
    assert new.send("timer", PAY).snapshot.state == "paying"


def test_waiting_events_must_fit_their_models(old, engines, clock):
    problems = (
        engines(order, clock=clock)
        .migrate(order, perdure.Migration(events={"PAY": {"type": "Pay"}, "SHIP": {"type": "Ship"}}))
        .problems
    )
    assert problems.keys() == {"invoking", "queued"}
    assert "is_insured" in problems["invoking"][0]


@dataclass
class Go:
    count: int = 1


@dataclass
class Back:
    count: int = 1


@dataclass
class Charge:
    id: str


@dataclass
class Hold:
    id: str


def test_a_yaml_instance_never_gets_the_typed_function_of_the_same_name(engines, caplog):
    invoke = {"src": "charge", "input": {"cents": 5}, "onDone": "paid"}
    document = {"id": "job", "version": "1", "initial": "a", "states": {"a": {"invoke": invoke}, "paid": {}}}
    engines(perdure.load(document, actors={"charge": lambda input: None})).start("job", "j")
    calls = []

    def charge(context):
        calls.append(context)

    chart = perdure.Chart("job", Go, version="2")
    chart.state("a").invoke(charge).done(to=chart.state("paid"))
    new = engines(chart)
    new.work(until_idle=True)
    assert (calls, new.get("j").state, "needs other functions" in caplog.text) == ([], "a", True)
    new.migrate(chart), new.work(until_idle=True)
    assert (calls, new.get("j").state) == ([Go()], "paid")


def job(version, calls, change=None):
    """Each `change` is one edit that a second version might have."""
    extra = {"default": [("tax", Decimal, Decimal("0.2"))], "required": [("tax", Decimal)]}.get(change, [])
    model = make_dataclass("Job", [("log", list[str]), *extra])
    chart = perdure.Chart("job", model, version=version)
    idle, busy, done = chart.state("idle"), chart.state("busy"), chart.final("done")

    def note(context, event: Go):
        calls.append("note")
        context.log.append(f"go {getattr(context, 'tax', '')}".strip())

    def charge(context) -> Charge:
        calls.append("charge")
        return Charge("c")

    def keep(context, output: Charge):
        context.log.append(type(output).__name__)

    def hold(context) -> Hold:
        return Hold("h")

    if change == "renamed":
        note.__name__ = "record"
    if change == "another event":
        note.__annotations__["event"] = Back
    go = idle.on(Go, to=done if change == "moved" else busy, when=lambda context, event: event.count > 0)
    if change == "another kind":
        go.action(note)
    elif change != "removed":
        (idle.on(Back) if change == "another event" else go).update(note)
    if change == "another invoke":
        busy.invoke(hold)
    charging = busy.invoke(charge)
    charging.done(to=done).update(keep)
    charging.error(to=idle)
    return chart


@pytest.fixture
def deploy(engines):
    def deploy(change):
        first = engines(job("1", []))
        first.start("job", "j", {"log": []}), first.enqueue("j", Go())
        calls = []
        return engines(job("2", calls, change)), calls

    return deploy


@pytest.mark.parametrize("migrates", [False, True])
@pytest.mark.parametrize(("change", "first"), [("default", "go 0.2"), ("another invoke", "go")])
def test_todays_functions_serve_an_earlier_version(deploy, change, first, migrates):
    engine, calls = deploy(change)
    assert not migrates or engine.migrate("job").passed == 1
    engine.work(until_idle=True)
    assert (engine.get("j").context["log"], calls) == ([first, "Charge"], ["note", "charge"])
    assert engine.verify().problems == {}


@pytest.mark.parametrize(
    ("change", "log"),
    [("renamed", ["go", "Charge"]), ("removed", ["Charge"]), ("moved", ["go"]), ("another kind", ["Charge"])],
)
def test_an_instance_whose_function_is_gone_is_left_alone_until_it_is_migrated(deploy, change, log, caplog):
    engine, calls = deploy(change)
    engine.work(until_idle=True)
    instance = engine.get("j")
    assert (instance.state, instance.waiting_events, instance.incident, calls) == ("idle", 1, None, [])
    assert "needs other functions" in caplog.text
    assert engine.migrate("job").passed == 1
    engine.work(until_idle=True)
    assert (engine.get("j").state, engine.get("j").context["log"]) == ("done", log)


def test_a_function_that_now_takes_another_event_is_not_called(deploy):
    engine, calls = deploy("another event")
    engine.work(until_idle=True)
    assert (engine.get("j").state, calls) == ("idle", [])
    assert "now takes a Back" in engine.dead_letters()[0].error["message"]


def test_a_context_that_lacks_a_new_field_is_an_incident_and_not_the_actors_failure(engines):
    first = engines(job("1", []))
    first.start("job", "j", {"log": []}), first.send("j", Go())
    calls = []
    second = engines(job("2", calls, "required"))
    second.work(until_idle=True)
    instance = second.get("j")
    assert (instance.state, calls, "context.tax" in instance.incident.error["message"]) == ("busy", [], True)
    first.retry("j"), first.work(until_idle=True)
    assert first.get("j").state == "done"
