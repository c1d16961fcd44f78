"""The typed order on a host, compared with the engine. `open_host` is as for `scenarios`."""

from datetime import timedelta
from decimal import Decimal

import perdure
from tests.hosts.test_engine import EngineHost
from tests.typed_order import ORDER, PAY, Extend, Method, Pay, Ship, order
from tests.waiting import until

RESULTS = {
    "shipped": {"paid": "11.979", "notes": ["the mandate has expired", "weighs 6.05"]},
    "overdue": "11.979",
}


def story(host, ending, thanked):
    """An amount that the guard refuses, a declined charge, a good one, and a deadline that moves."""

    def context():
        return order.context(host.snapshot("o"))

    host.start("order", "o", ORDER)
    host.send("o", Pay(amount=Decimal("0.10"), method=Method.CARD))
    host.send("o", Pay(amount=Decimal(20), method=Method.TRANSFER))
    until(lambda: context().notes)
    host.send("o", PAY)
    ship_by = until(lambda: context().ship_by)
    moved = timedelta(days=1 if ending == "shipped" else -2, milliseconds=200)
    host.send("o", Extend(moved))
    if ending == "shipped":
        host.send("o", Ship(is_insured=False))
    result = host.result("o")
    assert context().ship_by == ship_by + moved
    return result, host.snapshot("o").state, context().model_copy(update={"ship_by": None}), thanked


def agrees_with_the_engine(open_host, ending, folder):
    theirs, ours = [], []
    engine = EngineHost(lambda: perdure.Engine(f"sqlite:///{folder}/typed.db", [order], deps=theirs))
    with engine.stack:
        expected = story(engine, ending, theirs)
    assert expected[0] == RESULTS[ending]
    assert theirs == ([("a@example.com", Decimal("11.979"), Method.CARD)] if ending == "shipped" else [])
    with open_host([order], deps=ours) as host:
        assert story(host, ending, ours) == expected
    return host
