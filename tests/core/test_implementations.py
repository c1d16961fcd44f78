from __future__ import annotations

import json
import sys
import unicodedata
from datetime import date
from functools import partial
from itertools import count
from os import getcwd  # noqa: F401 - a chart must not find what a module imports
from typing import Annotated

import pydantic
import pytest

import perdure
from perdure.core.calling import failure_data
from perdure.core.definitions import refuse_unfit
from perdure.errors import ChartError, DataError, Failure, UsageError
from perdure.testing import Simulator
from tests.chart.shorthand import assign, chart, expr, problems, row


class Order(pydantic.BaseModel, extra="forbid"):
    count: int = 1
    day: date | None = None


def send_email(deps):
    deps.append("sent")


def _private(deps):
    deps.append("private")


def take_order(order: Order, deps, prefix=""):
    deps.append(order)


class OrderTaker:
    def __call__(self, order: Order, deps):
        deps.append(order)


def entry(action, **implementations):
    """What the functions put in `deps` when a machine starts with this action."""
    deps = []
    Simulator(perdure.load(chart({"a": {"entry": action, "on": {}}}), **implementations), deps=deps)
    return deps


def test_parameters_are_filled_by_name():
    def everything(to, effect, deps, now, input, event, *, context):
        deps.append((to, effect.id, effect.attempt, now, input, event, context))

    action = {"type": "mail", "params": {"to": expr("event.to")}}
    machine = perdure.load(chart({"a": {"on": {"GO": {"actions": action}}}}), actions={"mail": everything})
    deps = []
    Simulator(machine, {"n": 1}, now=5, deps=deps).send({"type": "GO", "to": "ann"})
    assert deps == [("ann", "1:0", 1, 5, {"n": 1}, {"type": "GO", "to": "ann"}, {"n": 1})]


def test_arguments_bind_before_names_are_filled():
    deps = []
    machine = perdure.load(
        {"states": {"a": {"entry": "f(1, now=2)"}}}, actions={"f": lambda event, now, deps: deps.extend([event, now])}
    )
    Simulator(machine, deps=deps)
    assert deps == [1, 2]


@pytest.mark.parametrize("params", [0, "", [], "text", [1]])
def test_params_that_are_no_mapping_are_one_argument(params):
    seen = []
    entry({"type": "f", "params": params}, actions={"f": lambda value: seen.append(value)})
    assert seen == [params]


def test_a_function_cannot_change_a_snapshot():
    def meddle(context, event):
        context["xs"].append(1)
        event.clear()
        return True

    go = {"guard": meddle, "actions": [meddle, assign(type="event.type")]}
    simulator = Simulator(perdure.load(chart({"a": {"on": {"GO": go}}}, context={"xs": []})))
    assert simulator.send("GO").context == {"xs": [], "type": "GO"}


def test_all_wrong_signatures_are_reported_at_load():
    async def slow(): ...

    a = {"entry": ["one", {"type": "two", "params": {"amuont": 1}}, "three"], "always": {"guard": "slow"}}
    actions = {"one": lambda ctx: None, "two": lambda amount=0: None, "three": 3}
    found = problems(
        chart({"a": {**a, "invoke": {"src": "job"}}}),
        actions=actions,
        guards={"slow": slow},
        actors={"job": lambda order: 1},
    )
    expected = ["'ctx'; only context, event", "did you mean 'amount'?", "not to a function", "'order'", "is async"]
    assert len(found) == 5 and all(part in str(problem) for part, problem in zip(expected, found, strict=True))


def test_a_module_offers_only_its_own_public_functions():
    module = sys.modules[__name__]
    assert entry(["sendEmail", "send_email", "_private"], actions=module) == ["sent", "sent"]
    with pytest.raises(ChartError) as caught:
        refuse_unfit([perdure.load(chart({"a": {"entry": ["getcwd", "_private", "Order"]}}), actions=module)])
    assert len(caught.value.problems) == 3
    with pytest.raises(UsageError, match="mapping"):
        entry("sendEmail", actions=[send_email])


def test_provide_gives_a_copy_with_names_rebound():
    first = perdure.load(chart({"a": {"entry": "sendEmail"}}), actions={"sendEmail": send_email})
    deps = []
    for machine in (first.provide(actions={"send_email": _private}), first):
        Simulator(machine, deps=deps)
    assert deps == ["private", "sent"]


def test_a_host_refuses_unbound_names_and_lambdas_in_one_message():
    a = {
        "entry": ["sendEmial", lambda: None],
        "always": {"guard": "ok"},
        "after": {"soon": {}},
        "invoke": {"src": "job"},
    }
    with pytest.raises(ChartError) as caught:
        refuse_unfit([perdure.load(chart({"a": a}), actions={"sendEmail": send_email})])
    for part in ("'sendEmial'; did you mean 'sendEmail'?", "guard 'ok'", "delay 'soon'", "actor 'job'", "a lambda"):
        assert part in str(caught.value)


@pytest.mark.parametrize("function", [take_order, partial(take_order, prefix="x"), OrderTaker(), OrderTaker().__call__])
def test_a_parameter_annotated_with_a_model_receives_it(function):
    action = {"type": "take", "params": {"order": {"day": "2030-01-31"}}}
    assert entry(action, actions={"take": function}) == [Order(day=date(2030, 1, 31))]


def test_an_event_and_a_context_can_be_taken_as_models():
    def is_more(event: Order, context: Order):
        return event.count > context.count

    simulator = Simulator(perdure.load(chart({"a": {"on": {"GO": {"guard": is_more, "target": "b"}}}, "b": {}})))
    assert [simulator.send({"type": "GO", "count": count}).state for count in (1, 2)] == ["a", "b"]


@pytest.mark.parametrize("model", ["Order", Order])
def test_input_and_events_are_validated_on_the_way_in(model):
    rows = [row("a", "payé", actions="assign(count=event.count)")]
    document = {"states": ["a"], "transitions": rows, "schemas": {"input": model, "events": {"payé": model}}}
    machine = perdure.load(document, models=sys.modules[__name__])
    simulator = Simulator(machine)
    assert simulator.send({"type": "payé", "count": "3"}).context == {"count": 3, "day": None}
    with pytest.raises(DataError, match="input.count: .*; input.day: "):
        Simulator(machine, {"count": "x", "day": "y"})
    with pytest.raises(DataError, match="event does not fit Order: event.count"):
        simulator.send({"type": unicodedata.normalize("NFD", "payé"), "count": "x"})


class Aliased(pydantic.BaseModel):
    cents: int = pydantic.Field(0, validation_alias="amount")


class Secret(pydantic.BaseModel):
    token: pydantic.SecretStr


class Scaled(pydantic.BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)]


class Split(pydantic.BaseModel):
    tags: Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]


class Strict(pydantic.BaseModel, strict=True):
    day: date


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (Aliased, {"amount": 42}),
        (Secret, {"token": "t"}),
        (Scaled, {"cents": 1}),
        (Split, {"tags": "a,b"}),
        (Strict, {"day": "2030-01-31"}),
    ],
)
def test_a_function_gets_the_model_that_was_validated_on_the_way_in(model, fields):
    def take(event, deps):
        deps.append(event)

    take.__annotations__, seen = {"event": model}, []
    document = chart({"a": {"on": {"GO": {"actions": "take"}}}}, schemas={"events": {"GO": "Model"}})
    machine = perdure.load(document, actions={"take": take}, models={"Model": model})
    Simulator(machine, deps=seen).send({"type": "GO", **fields})
    assert seen == [model.model_validate_json(json.dumps(fields))]


def test_beside_a_secret_the_other_fields_are_stored_with_their_conversions_and_defaults():
    class Payment(Secret):
        cents: int
        currency: str = "EUR"
        reference: int = pydantic.Field(default_factory=count(1).__next__)

    machine = perdure.load(chart({"a": {}}, context={}, schemas={"input": "Model"}), models={"Model": Payment})
    context = Simulator(machine, {"token": "t", "cents": "5"}).snapshot.context
    assert context == {"token": "t", "cents": 5, "currency": "EUR", "reference": 1}


def test_whatever_a_validator_raises_refuses_the_data():
    machine = perdure.load(chart({"a": {}}, schemas={"input": "Model"}), models={"Model": Split})
    with pytest.raises(DataError, match="input does not fit Split: AttributeError"):
        machine.initial_transition({"tags": 5})


def test_a_generator_is_refused():
    def never():
        yield False

    with pytest.raises(ChartError, match="'never' is a generator"):
        perdure.load(chart({"a": {"entry": "never"}}), actions={"never": never})


def test_an_argument_of_the_wrong_kind_is_named():
    machine = perdure.load(chart({"a": {}}))
    with pytest.raises(UsageError, match="expected a Snapshot, not a tuple"):
        machine.transition(machine.initial_transition(), "GO")
    with pytest.raises(UsageError, match="expected a machine"):
        Simulator("order.yaml")
    with pytest.raises(DataError, match="to_json"):
        machine.restore_effect("{}")


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


class Careless(Failure):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (KeyError("k"), ("KeyError", "'k'", None)),
        (Failure("no", type="Declined", data={"code": 5}), ("Declined", "no", {"code": 5})),
        (Failure("\ud800", data={1}), ("Failure", "\\ud800", "{1}")),
        (UnprintableError(), ("UnprintableError", "<a UnprintableError that cannot be printed>", None)),
        (Careless(), ("Careless", "", None)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_any_exception_can_be_recorded(error, expected):
    assert failure_data(error) == dict(zip(("type", "message", "data"), expected, strict=True))


def test_a_model_inside_an_annotation_is_given_too():
    seen = []

    def note(one: Order | None, many: list[Order], unknown: Missing | None = None):  # noqa: F821
        seen.append((one, many))

    document = {"states": ["a"], "transitions": [row("a", "GO", "a", actions=["note(one, many=many)"])]}
    simulator = Simulator(perdure.load(document, actions={"note": note}), retry=perdure.Retry(max_retries=0))
    simulator.send({"type": "GO", "one": {"count": 2}, "many": [{"day": "2030-01-31"}]})
    simulator.send({"type": "GO", "one": None, "many": []})
    assert seen == [(Order(count=2), [Order(day=date(2030, 1, 31))]), (None, [])]
    with pytest.raises(DataError, match="many does not fit Order: many.0.count"):
        simulator.send({"type": "GO", "one": None, "many": [{"count": "several"}]})
