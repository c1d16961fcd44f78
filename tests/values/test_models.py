"""Models and dataclasses wherever data goes in, with Python's own values inside them."""

import io
import json
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Any
from uuid import UUID

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perdure
from perdure.testing import Simulator


class Tier(Enum):
    GOLD = "gold"


class Level(IntEnum):
    HIGH = 2


@dataclass
class Line:
    price: Decimal


@dataclass
class Plain:
    amount: Decimal
    at: datetime
    day: date
    wait: timedelta
    key: UUID
    tier: Tier
    level: Level
    pair: tuple[int, str]
    tags: frozenset[str]
    lines: dict[int, Line] = field(default_factory=dict)


class Checked(pydantic.BaseModel, strict=True):
    amount: Decimal
    at: datetime
    day: date
    wait: timedelta
    key: UUID
    tier: Tier
    level: Level
    pair: tuple[int, str]
    tags: frozenset[str]
    lines: dict[int, Line] = {}


FIELDS = {
    "amount": Decimal("12.10"),
    "at": datetime(2030, 1, 2, 3, 4, 5, 6, UTC),
    "day": date(2030, 1, 2),
    "wait": timedelta(days=1, microseconds=1),
    "key": UUID(int=7),
    "tier": Tier.GOLD,
    "level": Level.HIGH,
    "pair": (1, "a"),
    "tags": frozenset({"x"}),
    "lines": {1: Line(Decimal("1E+3"))},
}


@pytest.fixture(params=[Plain, Checked])
def value(request):
    return request.param(**FIELDS)


def recorder(model, work=lambda: None):
    """A chart that is not typed, and a list of the models that its functions were given."""
    seen = []

    def of_event(event: model):
        seen.append(event)

    def of_field(value: model):
        seen.append(value)

    def keep():
        return {"kept": model(**FIELDS)}

    def note(expression):
        return {"type": "of_field", "params": {"value": {"@expr": expression}}}

    invoke = {"src": "work", "onDone": {"target": "open", "actions": note("event.output")}}
    on = {
        model.__name__: {"actions": "of_event"},
        "INSIDE": {"actions": note("event.items[0]")},
        "ASSIGN": {"context": keep},
        "READ": {"actions": note("context.kept")},
        "WORK": "working",
    }
    states = {"open": {"on": on}, "working": {"invoke": invoke}}
    chart = {"id": "recorder", "initial": "open", "states": states}
    return perdure.load(chart, actions={"of_event": of_event, "of_field": of_field}, actors={"work": work}), seen


def refuse():
    raise perdure.Failure("no")


def rolled_over(engine, clock):
    clock.advance("1 day")
    engine.work(until_idle=True)


WAYS_IN = {
    "input": lambda engine, it: engine.send(engine.start("recorder", input={"kept": it}).id, "READ"),
    "send": lambda engine, it: engine.send("a", it),
    "strict send": lambda engine, it: engine.send("a", it, strict=True),
    "part of an event": lambda engine, it: engine.send("a", {"type": "INSIDE", "items": [it]}),
    "enqueue": lambda engine, it: engine.enqueue("a", it),
    "send_many": lambda engine, it: engine.send_many([("a", it)]),
    "send with start": lambda engine, it: engine.send("b", "READ", start="recorder", input={"kept": it}),
    "send_later": lambda engine, it: engine.send_later("a", it, after="1h"),
    "schedule": lambda engine, it: engine.schedule("daily", "0 9 * * *", to="a", event=it),
    "assignment": lambda engine, it: engine.send_many([("a", "ASSIGN"), ("a", "READ")]),
    "output": lambda engine, it: engine.send("a", "WORK"),
    "edit": lambda engine, it: (engine.edit("a", {"kept": it}, reason="test"), engine.send("a", "READ")),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_model_comes_back_as_it_went_in_and_is_stored_as_json(engines, clock, value, way):
    machine, seen = recorder(type(value), lambda: value)
    engine = engines(machine, clock=clock)
    engine.start("recorder", "a")
    WAYS_IN[way](engine, value)
    rolled_over(engine, clock)
    assert seen == [value] and (str(seen[0].amount), seen[0].level.name) == ("12.10", "HIGH")
    engine.export_to(file := io.StringIO())
    assert "12.10" in file.getvalue() and all(map(json.loads, file.getvalue().splitlines()))
    assert not engine.verify().problems


def test_skip_takes_a_model_as_the_output(engines, value):
    machine, seen = recorder(type(value), refuse)
    engine = engines(machine)
    engine.send("a", "WORK", start="recorder")
    engine.work(until_idle=True)
    engine.skip("a", value)
    engine.work(until_idle=True)
    assert seen == [value]


def test_the_simulator_takes_a_model_as_an_output(value):
    machine, seen = recorder(type(value))
    simulator = Simulator(machine, run_actors=False)
    simulator.send("WORK")
    simulator.resolve("work", value)
    assert seen == [value]


def job(function):
    invoke = {"src": "run", "onDone": "done", "onError": "failed"}
    done, failed = ({"type": "final", "output": {"@expr": it}} for it in ("event.output", "event.error.data"))
    states = {"running": {"invoke": invoke}, "done": done, "failed": failed}
    return perdure.load({"id": "job", "initial": "running", "states": states}, actors={"run": function})


def test_a_function_that_returns_a_bare_decimal_makes_no_incident(engines):
    engine = engines(job(lambda: {"total": Decimal("12.10"), "on": date(2030, 1, 2), "tier": Tier.GOLD}))
    engine.start("job", "a")
    engine.work(until_idle=True)
    assert engine.result("a") == {"total": "12.10", "on": "2030-01-02", "tier": "gold"}


def test_the_data_of_a_failure_may_be_a_model():
    def run():
        raise perdure.Failure("declined", data=Line(Decimal("1.50")))

    assert Simulator(job(run)).snapshot.output == {"price": "1.50"}


def test_the_functions_of_a_migration_take_and_give_models():
    @dataclass
    class Total:
        total: Decimal

    def doubled(old: Line) -> Total:
        return Total(old.price * 2)

    machine, _ = recorder(Plain)
    migration = perdure.Migration(context=doubled, events={"Line": doubled})
    snapshot, _ = migration.apply(Simulator(machine, Line(Decimal("1.50"))).snapshot, machine)
    assert snapshot.context == {"total": "3.00"}
    assert migration.adapt(Line(Decimal(2))) == {"type": "Total", "total": "4"}


ZONES = st.integers(-23 * 60, 23 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))
VALUES = {
    "amount": st.decimals(allow_nan=False, allow_infinity=False),
    "at": st.datetimes(timezones=st.none() | ZONES),
    "day": st.dates(),
    "wait": st.timedeltas(timedelta(days=-100_000), timedelta(days=100_000)),
    "key": st.uuids(),
    "tier": st.just(Tier.GOLD),
    "level": st.just(Level.HIGH),
    "pair": st.tuples(st.integers(-(2**53), 2**53), st.text()),
    "tags": st.frozensets(st.text(), max_size=3),
    "lines": st.dictionaries(st.integers(0, 99), st.builds(Line, st.decimals(-9, 9)), max_size=3),
}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from([Plain, Checked]), st.fixed_dictionaries(VALUES))
def test_any_such_value_comes_back(model, fields):
    machine, seen = recorder(model)
    Simulator(machine).send(sent := model(**fields))
    assert seen == [sent]
    assert (str(seen[0].amount), seen[0].at.utcoffset()) == (str(sent.amount), sent.at.utcoffset())


@dataclass
class Discounted(Line):
    percent: int = 0


@pytest.mark.parametrize(
    ("declared", "given", "path"),
    [
        (Any, Decimal(1), "inner"),
        (dict[str, Any], {"at": date(2030, 1, 2)}, "inner.at"),
        (list[Line], [Discounted(Decimal(1))], "inner[0]"),
        (str | Decimal, Decimal(1), "inner"),
        (float, float("nan"), "inner"),
        (Decimal, "a lot", "inner"),
    ],
)
def test_what_would_not_come_back_is_refused_with_its_path(declared, given, path):
    @dataclass
    class Outer:
        inner: declared

    with pytest.raises(perdure.DataError) as caught:
        Simulator(recorder(Plain)[0]).send(Outer(given))
    assert list(caught.value.fields) == [path]


def test_an_error_lists_every_field_at_fault():
    class Pay(pydantic.BaseModel):
        amount: int | Decimal
        lines: list[Line]
        payer: str

    chart = {"initial": "open", "states": {"open": {}}, "schemas": {"events": {"PAY": "Pay"}}}
    with pytest.raises(perdure.DataError) as caught:
        Simulator(perdure.load(chart, models={"Pay": Pay})).send({"type": "PAY", "amount": "x", "lines": [{}]})
    assert list(caught.value.fields) == ["amount", "lines[0].price", "payer"]
