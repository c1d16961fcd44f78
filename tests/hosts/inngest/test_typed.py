"""Inngest has no timers or children, so this is the typed order's payment and fan-out alone."""

from decimal import Decimal

import pytest

import perdure
from perdure.chart.data import check
from perdure.errors import UnsupportedOperationError
from tests import typed_order as shop
from tests.hosts.inngest.host import hosting
from tests.hosts.test_engine import EngineHost
from tests.typed_order import ORDER, PAY, Method, Pay
from tests.waiting import until


def payment():
    chart = perdure.Chart("payment", shop.Order)
    waiting, paying, reserving = chart.state("waiting"), chart.state("paying"), chart.state("reserving")
    done = chart.final("done", output=lambda context: context)
    waiting.on(Pay, to=paying, when=lambda context, event: event.amount > 1).update(shop.note_payment)
    charge = paying.invoke(shop.charge, retry=False)
    charge.done(to=reserving).update(shop.keep_charge)
    charge.error(shop.Declined, to=waiting).update(shop.note_decline)

    @reserving.invoke_each(lambda context: context.lines)(shop.reserve).done(to=done)
    def keep(context: shop.Order, output: list[Decimal]) -> None:
        context.reserved = output

    done.entry(shop.thank)
    return chart


def story(host):
    host.start("payment", "o", check(ORDER, "input"))
    host.send("o", Pay(amount=Decimal("0.10"), method=Method.CARD))
    host.send("o", Pay(amount=Decimal(20), method=Method.TRANSFER))
    until(lambda: host.snapshot("o").context["notes"])
    host.send("o", PAY)
    return host.result("o")


def test_a_typed_chart_goes_as_on_the_engine(server, tmp_path):
    theirs, ours = [], []
    engine = EngineHost(lambda: perdure.Engine(f"sqlite:///{tmp_path}/typed.db", [payment()], deps=theirs))
    with engine.stack, hosting(server, [payment()], deps=ours) as host:
        result = story(host)
        assert result == story(engine)
    assert (result["paid"], result["reserved"]) == ("11.979", ["8.20", "14.00", "2"])
    assert ours == theirs == [("a@example.com", Decimal("11.979"), Method.CARD)]


def test_its_timer_is_refused_like_any_other(server):
    with hosting(server, [shop.order]) as host:
        host.start("order", "o", check(ORDER, "input"))
        with pytest.raises(UnsupportedOperationError, match="30 days"):
            host.result("o")
