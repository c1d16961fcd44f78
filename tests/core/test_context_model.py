import dataclasses
from decimal import Decimal

import pydantic
import pytest

import perdure
from perdure import DataError, Migration, MigrationError, TransitionError
from perdure.core.definitions import from_definition
from perdure.testing import Simulator


@dataclasses.dataclass
class Line:
    price: Decimal


class Order(pydantic.BaseModel):
    email: str
    count: int = 0
    most: int = 10
    lines: list[Line] = []

    @pydantic.model_validator(mode="after")
    def is_within_limit(self):
        if self.count > self.most:
            raise ValueError("too many")
        return self


def everything(context, event):
    return {**context, "count": event["to"]}


TO = {"@expr": "event.to"}
CHART = {
    "id": "order",
    "schemas": {"context": "Order"},
    "context": {"count": 0},
    "on": {
        "ONE": {"context": {"count": TO}},
        "TWO": {"context": {"count": TO, "most": 10}},
        "ALL": {"context": {"@expr": "{**context, 'count': event.to}"}},
        "CALL": {"context": everything},
        "LINES": {"context": {"lines": TO}},
    },
}
ORDER, BARE = perdure.load(CHART, models={"Order": Order}), perdure.load(CHART)
ASSIGNMENTS = ["ONE", "TWO", "ALL", "CALL"]
ANN = {"email": "ann@example.com"}


@pytest.mark.parametrize(("input", "fault"), [({}, "email: Field required"), ({**ANN, "count": "x"}, "count: Input")])
def test_the_start_is_validated_with_the_input_merged_in(input, fault):
    with pytest.raises(TransitionError, match=f"context: the context does not fit Order: {fault}.*at the start"):
        ORDER.initial_transition(input)


@pytest.mark.parametrize("type", ASSIGNMENTS)
def test_an_assignment_that_does_not_fit_fails_its_transition(type):
    simulator = Simulator(ORDER, ANN)
    with pytest.raises(TransitionError, match=rf"on\.{type}\.context: .*Order: count: Input should be a valid integer"):
        simulator.send({"type": type, "to": "many"})
    with pytest.raises(TransitionError, match="fit Order: Value error, too many"):
        simulator.send({"type": type, "to": 11})
    assert simulator.send({"type": type, "to": 2}).context["count"] == 2


def test_a_nested_fault_has_its_path_and_nothing_is_converted_or_filled_in():
    simulator = Simulator(ORDER, ANN)
    with pytest.raises(TransitionError, match=r"lines\[0\]\.price: Input should be a valid decimal"):
        simulator.send({"type": "LINES", "to": [{"price": "dear"}]})
    assert simulator.send({"type": "LINES", "to": [{"price": 1}]}).context == {
        **ANN,
        "count": 0,
        "lines": [{"price": 1}],
    }


def test_a_tables_assignment_is_validated_by_a_dataclass():
    rows = [{"from": "a", "event": "set", "actions": "assign(price=to)"}]
    table = {"schemas": {"context": Line}, "context": {"price": 1}, "states": ["a"], "transitions": rows}
    with pytest.raises(TransitionError, match="does not fit Line: price"):
        Simulator(perdure.load(table)).send({"type": "set", "to": "dear"})


@pytest.mark.parametrize("type", ASSIGNMENTS)
@pytest.mark.parametrize("input", [{}, {"email": 5}, {**ANN, "count": 50}])
def test_what_did_not_fit_before_blocks_nothing(type, input):
    old = ORDER.restore(BARE.initial_transition(input)[0].to_json())
    assert ORDER.transition(old, {"type": type, "to": 20})[0].context["count"] == 20
    with pytest.raises(TransitionError, match="fit Order: count: Input"):
        ORDER.transition(old, {"type": type, "to": "many"})


def test_a_field_that_did_not_fit_cannot_be_given_another_such_value():
    old = ORDER.restore(BARE.initial_transition({**ANN, "count": "many"})[0].to_json())
    with pytest.raises(TransitionError, match="count"):
        ORDER.transition(old, {"type": "ONE", "to": "more"})


def test_a_replay_asks_no_model():
    first = ORDER.begin({}, None, replay=()).snapshot
    assert ORDER.step(first, {"type": "ONE", "to": "many"}, None, replay=()).context == {"count": "many"}
    assert from_definition(ORDER.definition).hash == ORDER.hash == BARE.hash


@pytest.mark.parametrize("schema", ["Missing", "NoModel", {"type": "object", "required": ["x"]}, "", 5, ["a"], dict])
def test_a_context_schema_that_is_no_model_changes_nothing(schema):
    machine = perdure.load({**CHART, "schemas": {"context": schema}}, models={"NoModel": dict})
    with perdure.Engine("sqlite:///:memory:", [machine]) as engine:
        engine.start("order", "o")
        assert engine.send("o", {"type": "ONE", "to": "many"}).snapshot.context == {"count": "many"}


def test_a_migration_is_held_to_what_it_changes_and_to_required_fields():
    old = BARE.initial_transition({"email": 5})[0]
    assert Migration(context={"count": 3}).apply(old, ORDER)[0].context == {"email": 5, "count": 3}
    for migration, fault in ((Migration(context={"count": "x"}), "count"), (Migration(drop=["email"]), "email")):
        with pytest.raises(MigrationError, match=f"fit Order: {fault}"):
            migration.apply(old, ORDER)
    with pytest.raises(MigrationError, match="email: Field required"):
        Migration().apply(BARE.initial_transition()[0], ORDER)


def test_on_an_engine(engines):
    engines(BARE).start("order", "old", {"email": 5})
    engine = engines(ORDER)
    with pytest.raises(TransitionError, match="email"):
        engine.start("order", "new")
    with pytest.raises(TransitionError, match="count"):
        engine.send("old", {"type": "ONE", "to": "many"})
    for change, field in (({"fields": {"count": "x"}}, "count"), ({"fields": {}, "drop": ["email"]}, "email")):
        with pytest.raises(DataError) as caught:
            engine.edit("old", reason="repair", **change)
        assert list(caught.value.fields) == [field]
    engine.edit("old", {"most": 20}, reason="repair")
    assert engine.send("old", {"type": "ONE", "to": 15}).snapshot.context == {"email": 5, "count": 15, "most": 20}
    assert not engine.verify().problems
    assert not engines().verify().problems
    second = perdure.load({**CHART, "version": 2}, models={"Order": Order})
    report = engines(second).migrate(second, Migration(context={"count": None}))
    assert "count: Input should be a valid integer" in str(report.problems["old"])


def test_a_typed_charts_update_is_not_validated_again(monkeypatch):
    chart = perdure.Chart("order", Order)

    @chart.state("open").on("ADD")
    def add(context):
        context.count += 1

    simulator = Simulator(chart, ANN)
    monkeypatch.delattr("perdure.core.operations.validate_context")
    assert simulator.send("ADD").context["count"] == 1
    assert chart.context_model is Order
