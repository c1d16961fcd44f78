"""A correct program that uses every part of a typed chart. `test_type_checkers.py` plants mistakes in it."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal

from pydantic import BaseModel

import perdure
from perdure import EffectInfo


class Order(BaseModel):
    email: str
    total: Decimal = Decimal(0)
    charge_id: str | None = None
    parcels: list[int] = []
    labels: list[str] = []
    due: datetime | None = None


class RushOrder(Order):
    courier: str = ""


@dataclass
class Survey:
    answers: list[str] = field(default_factory=list)


class Pay(BaseModel):
    amount: Decimal


@dataclass
class Cancel:
    reason: str


class Charge(BaseModel):
    id: str


class Declined(perdure.Failure): ...


survey = perdure.Chart("survey", Survey)
asked = survey.final("asked")
rush = perdure.Chart("rush", RushOrder)
hurried = rush.state("hurried")

order = perdure.Chart("order", Order)
waiting, paying = order.state("waiting"), order.state("paying")
fulfilling = order.parallel("fulfilling", tags="busy")
labelling, asking = fulfilling.state("labelling"), fulfilling.state("asking")
paid, expired = order.final("paid", output=lambda context: context.total), order.final("expired")


def is_positive(context: Order, event: Pay) -> bool:
    return event.amount > 0


def is_late(context: Order, now: datetime) -> bool:
    return context.due is not None and context.due < now


def is_free(context: Order) -> bool:
    return not context.total


@waiting.on(Pay, to=paying, when=is_positive)
def note_total(context: Order, event: Pay) -> None:
    context.total = event.amount


@waiting.after("30 days", to=expired)
def forget(context: Order) -> None:
    context.email = ""


@waiting.always(to=expired, when=is_late)
def note_time(context: Order, now: datetime) -> None:
    context.due = now


def apologise(context: Order, event: Cancel, effect: EffectInfo) -> None: ...


waiting.at(lambda context: context.due, to=expired)
waiting.after(lambda context: timedelta(days=len(context.parcels) + 1), when=is_free, to=paid)
waiting.on(Cancel, to=expired, when=lambda context, event: event.reason != "").action(apologise, retry=False)
waiting.on("PING", when=is_free).emit("PONG").raise_event(Cancel("idle"), after="1h", id="idle").cancel("idle")
paying.defer(Cancel)


@paying.invoke(retry=3, timeout="30s")
async def charge(context: Order, effect: EffectInfo) -> Charge:
    return Charge(id=effect.idempotency_key)


@charge.done(to=fulfilling)
def keep(context: Order, output: Charge) -> None:
    context.charge_id = output.id


@charge.error(Declined, to=waiting)
def note_decline(context: Order, error: Declined) -> None:
    context.charge_id = error.message


charge.error(ConnectionError, to=expired, when=lambda context, error: "refused" in error.message)
charge.timed_out("1h", to=expired)


@labelling.invoke_each(lambda context: context.parcels, concurrency=2)
def label(context: Order, parcel: int) -> str:
    return f"parcel {parcel}"


@label.done(to=paid, when=asking.is_active & ~waiting.is_active | is_free)
def keep_labels(context: Order, labels: list[str]) -> None:
    context.labels = labels


asking.invoke_child(survey, input=lambda context: Survey([context.email]), id="survey").done()


@paid.entry
def thank(context: Order, effect: EffectInfo) -> None: ...


@expired.entry(retry=0)
def regret(context: Order) -> None: ...


paid.entry.emit(lambda context: Pay(amount=context.total))


def main(engine: perdure.Engine) -> Decimal:
    engine.start(order, "o-1", Order(email="a@example.com"))
    engine.send("o-1", Pay(amount=Decimal("12.10")))
    note_total(Order(email=""), Pay(amount=Decimal(1)))
    return order.context(engine.get("o-1")).total
