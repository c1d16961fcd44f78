"""How a typed chart's functions are called, and what is kept of what they do."""

import functools
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, ClassVar, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator

import perdure
from perdure.testing import Simulator


class Cart(BaseModel):
    total: Decimal = Field(Decimal(0), ge=0)
    notes: list[str] = []
    due: datetime | None = None
    token: SecretStr = SecretStr("")
    anything: Any = None


class Add(BaseModel):
    amount: Decimal


def one_state(context=Cart, **options):
    chart = perdure.Chart("cart", context, **options)
    return chart, chart.state("open")


def after_update(update, context=Cart, input=None):
    chart, state = one_state(context)
    state.on(Add).update(update)
    return chart.context(Simulator(chart, input).send(Add(amount=Decimal("1.10"))))


def test_only_the_difference_is_journalled_and_a_replay_needs_no_function(engines):
    chart, state = one_state()

    @state.on(Add)
    def add(cart, event):
        cart.total += event.amount

    engine = engines(chart)
    engine.start(chart, "c", Cart(notes=["x" * 1000]))
    engine.send("c", Add(amount=Decimal("1.10")))
    step = chart.step(engine.get("c").snapshot, {"type": "Add", "amount": "2"}, 0)
    assert step.answers == [{"total": "3.10"}]
    assert engines().snapshot_at("c", 2).context["total"] == "1.10"
    assert engine.verify() == perdure.Report(passed=1)


def test_a_change_in_place_is_kept_and_a_guards_is_not():
    chart, state = one_state()
    state.on(Add, when=lambda cart: cart.notes.append("guard") or True).update(lambda cart: cart.notes.append("update"))
    assert Simulator(chart).send(Add(amount=1)).context["notes"] == ["update"]


@pytest.mark.parametrize(
    ("name", "value"), [("total", Decimal(-1)), ("total", "much"), ("notes", None), ("anything", Decimal(1))]
)
def test_a_draft_that_does_not_fit_fails_the_transition_and_names_the_field(name, value):
    with pytest.raises(perdure.TransitionError, match=f"context.{name}"):
        after_update(lambda cart: setattr(cart, name, value))


def test_a_draft_is_converted_as_its_model_says():
    assert repr(after_update(lambda cart: setattr(cart, "total", "2.50")).total) == "Decimal('2.50')"


def test_a_secret_outlasts_an_update_and_can_be_changed():
    kept = after_update(lambda cart: cart.notes.append("x"), input=Cart(token="old"))
    changed = after_update(lambda cart: setattr(cart, "token", SecretStr("new")), input=Cart(token="old"))
    assert (kept.token.get_secret_value(), changed.token.get_secret_value()) == ("old", "new")


def test_a_validator_that_changes_its_value_each_time_does_not_compound():
    class Price(BaseModel):
        cents: int
        seen: int = 0

        @field_validator("cents")
        @classmethod
        def from_euros(cls, euros):
            return euros * 100

    assert after_update(lambda price: setattr(price, "seen", 1), Price, {"cents": 5}).cents == 500
    with pytest.raises(perdure.TransitionError, match="context.cents changes each time"):
        after_update(lambda price: setattr(price, "cents", 700), Price, {"cents": 5})


def test_a_frozen_context_is_replaced_by_returning_another():
    @dataclass(frozen=True)
    class Frozen:
        total: Decimal = Decimal(1)
        id: UUID = field(default_factory=uuid4)

    assert after_update(lambda it, event: replace(it, total=it.total + event.amount), Frozen).total == Decimal("2.10")
    with pytest.raises(perdure.TransitionError, match="returns a new Frozen, not {'total'"):
        after_update(lambda it: {"total": 2}, Frozen)


def test_further_parameters_are_filled_in_by_name_and_defaults_are_left_alone():
    chart, state = one_state(input=Add)
    seen = []

    def update(c, e, now: datetime, input, deps, limit=7):
        seen.append((type(c), e, now, input, deps, limit))

    def action(c, attempt: perdure.EffectInfo, event, now):
        seen.append((attempt.id, event, now))

    state.on(Add).update(update).action(action)
    Simulator(chart, Add(amount=5), now=1000, deps="db").send(Add(amount=1))
    moment = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)
    assert seen == [(Cart, Add(amount=1), moment, Add(amount=5), "db", 7), ("1:0", Add(amount=1), 1000)]


def test_partials_methods_and_decorators_that_supply_an_argument_serve():
    chart, state = one_state()

    def with_session(function):
        return functools.wraps(function)(lambda *args: function(*args, session="db"))

    @with_session
    def save(cart, event, session):
        cart.notes.append(session)

    class Service:
        def note(self, cart):
            cart.notes.append("method")

    def note(text, cart):
        cart.notes.append(text)

    service = Service()
    state.on(Add).update(save).update(service.note).update(service.note).update(functools.partial(note, "partial"))
    assert Simulator(chart).send(Add(amount=1)).context["notes"] == ["db", "method", "method", "partial"]


def test_an_events_type_is_its_classs_name_unless_it_says_otherwise():
    class ByVariable(BaseModel):
        type: ClassVar[str] = "order.paid"

    class ByField(BaseModel):
        type: Literal["SHIP"] = "SHIP"

    @dataclass
    class Plain:
        type = "PLAIN"

    chart, state = one_state()
    for model in (Add, ByVariable, ByField, Plain):
        state.on(model).update(lambda cart, event: cart.notes.append(type(event).__name__))
    simulator = Simulator(chart)
    assert simulator.snapshot.accepts == ["Add", "PLAIN", "SHIP", "order.paid"]
    for event in (ByVariable(), "order.paid", ByField(), "SHIP", Plain()):
        simulator.send(event)
    assert simulator.snapshot.context["notes"] == ["ByVariable", "ByVariable", "ByField", "ByField", "Plain"]


def test_a_deadline_follows_the_context_and_a_delay_is_asked_on_entry():
    chart, state = one_state()
    late, gone = chart.state("late"), chart.final("gone")
    state.at(lambda cart: cart.due, to=late)
    late.after(lambda cart: timedelta(days=400), to=gone)

    @state.on(Add)
    def postpone(cart, event, now: datetime):
        cart.due = now + timedelta(days=int(event.amount))

    simulator = Simulator(chart)
    assert simulator.advance("100 days").state == "open"
    simulator.send(Add(amount=2)), simulator.send(Add(amount=5))
    assert [simulator.advance(f"{days} days").state for days in (4, 1, 399, 1)] == ["open", "late", "late", "gone"]


def test_a_function_can_be_replaced_for_a_test_and_keeps_its_way_of_being_called():
    chart, state = one_state()

    @state.invoke_each(lambda cart: [Decimal("1.5")])
    def price(cart, item: Decimal) -> Decimal:
        raise AssertionError

    price.done().update(lambda cart, prices: setattr(cart, "total", prices[0]))

    def fake(cart, item: Decimal):
        return item * 2

    assert Simulator(chart.provide(actors={"price": fake})).snapshot.context["total"] == "3.0"


def test_postponed_annotations_may_name_local_classes():
    @dataclass
    class Receipt:
        amount: Decimal

    chart, state = one_state()

    @state.invoke
    def pay(cart: "Cart") -> "Receipt":
        return Receipt(Decimal("4.00"))

    pay.done().update(lambda cart, receipt: setattr(cart, "total", receipt.amount))
    assert Simulator(chart).snapshot.context["total"] == "4.00"
    assert pay(Cart()) == Receipt(Decimal(4)) and pay.__name__ == "pay"
