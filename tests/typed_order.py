"""One order in typed Python, which the tests of the commands, the hosts, the web app and migrations share."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum

from pydantic import BaseModel, Field

import perdure
from perdure import EffectInfo


class Method(Enum):
    CARD = "card"
    TRANSFER = "transfer"


class Line(BaseModel):
    sku: str
    price: Decimal


class Order(BaseModel):
    email: str
    lines: list[Line]
    paid: Decimal = Decimal(0)
    method: Method | None = None
    charge_id: str | None = None
    notes: list[str] = []
    ship_by: datetime | None = None
    reserved: list[Decimal] = []


class Pay(BaseModel):
    amount: Decimal = Field(gt=0)
    method: Method


@dataclass
class Extend:
    by: timedelta


@dataclass
class Ship:
    is_insured: bool


class Charge(BaseModel):
    id: str
    fee: Decimal


@dataclass
class Parcel:
    value: Decimal
    notes: list[str] = field(default_factory=list)


class Receipt(BaseModel):
    paid: Decimal
    notes: list[str]


class Declined(perdure.Failure): ...


class Expired(Declined): ...


def weigh(context: Parcel) -> Decimal:
    return context.value / 4


delivery = perdure.Chart("delivery", Parcel)
weighing = delivery.state("weighing").invoke(weigh)
weighing.error(to=delivery.final("lost", output=lambda parcel: parcel))


@weighing.done(to=delivery.final("delivered", output=lambda parcel: parcel))
def note_weight(context: Parcel, output: Decimal) -> None:
    context.notes.append(f"weighs {output}")


order = perdure.Chart("order", Order, version="2")
waiting, paying, reserving = order.state("waiting"), order.state("paying"), order.state("reserving")
packing, shipping = order.state("packing"), order.state("shipping")
shipped = order.final("shipped", output=lambda context: Receipt(paid=context.paid, notes=context.notes))
lapsed = order.final("lapsed", output=lambda context: context.paid)
waiting.after("30 days", to=lapsed)


@waiting.on(Pay, to=paying, when=lambda context, event: event.amount >= sum(line.price for line in context.lines))
def note_payment(context: Order, event: Pay) -> None:
    context.paid, context.method = event.amount, event.method


@paying.invoke(retry=False)
async def charge(context: Order, effect: EffectInfo) -> Charge:
    if context.method is Method.TRANSFER:
        raise Expired("the mandate has expired")
    return Charge(id=f"charge-{context.paid}", fee=context.paid / 100)


@charge.done(to=reserving)
def keep_charge(context: Order, output: Charge) -> None:
    context.charge_id, context.paid = output.id, context.paid - output.fee


@charge.error(Declined, to=waiting)
def note_decline(context: Order, error: Declined) -> None:
    context.notes.append(error.message)


@reserving.invoke_each(lambda context: context.lines, concurrency=2)
def reserve(context: Order, line: Line) -> Decimal:
    return line.price * 2


@reserve.done(to=packing)
def start_packing(context: Order, output: list[Decimal], now: datetime) -> None:
    context.reserved, context.ship_by = output, now + timedelta(days=2)


reserve.error(to=lapsed)


def ship_by(context: Order) -> datetime | None:
    return context.ship_by


packing.at(ship_by, to=lapsed)
packing.on(Ship, to=shipping, when=lambda context, event: not event.is_insured)
paying.defer(Ship)


@packing.on(Extend)
def extend(context: Order, event: Extend) -> None:
    assert context.ship_by
    context.ship_by += event.by


delivering = shipping.invoke_child(delivery, input=lambda context: Parcel(sum(context.reserved)))
delivering.error(to=lapsed)


@delivering.done(to=shipped)
def note_delivery(context: Order, output: Parcel) -> None:
    context.notes += output.notes


@shipped.entry
def thank(context: Order, deps: list | None) -> None:
    if deps is not None:
        deps.append((context.email, context.paid, context.method))


LINES = [Line(sku="a", price=Decimal("4.10")), Line(sku="b", price=Decimal("7.00")), Line(sku="c", price=Decimal(1))]
ORDER = Order(email="a@example.com", lines=LINES)
PAY = Pay(amount=Decimal("12.10"), method=Method.CARD)
