"""Time in a state is that state's own."""

import io
import json

import pytest

import perdure
from perdure.engine.backend import Backend
from perdure.engine.queries import backfill
from tests.finding.charts import claim, ids, order, paged

STUCK = {"state": "payment.waiting", "older_than": "20d"}


def stuck_orders(engine, clock, count=3):
    """They have waited for 21 days, with a reminder an hour ago. The order `refunded` has waited only since then."""
    began = clock.now()
    for id in (*map(str, range(count)), "refunded"):
        engine.start("order", id)
    clock.advance("21d")
    engine.send_many([(id, "TICK") for id in range(count) for _ in range(25)])
    engine.send_many([("refunded", "PAY"), ("refunded", "REFUND")])
    clock.advance("1h")
    return began


def test_a_sibling_region_does_not_reset_it(engines, clock):
    engine = engines(order(), clock=clock)
    began = stuck_orders(engine, clock)
    assert [(each.id, each.entered_at) for each in engine.list(**STUCK)] == [(id, began) for id in "210"]
    assert engine.count(**STUCK) == 3
    assert ids(paged(engine, 1, state="payment.waiting", order_by="-age")) == ["0", "1", "2", "refunded"]
    assert engine.count(state="payment", older_than="20d") == 4
    assert engine.count(state="reminders.sent", older_than="2h") == engine.count(older_than="2h") == 0
    assert engine.count(state="payment.waiting,reminders.sent", older_than="1h") == 3
    assert engine.cancel_many(**STUCK).passed == 3
    assert engine.count(**STUCK) == 0


def test_a_move_inside_a_state_does_not_reset_it(engines, clock):
    engine = engines(claim(), clock=clock)
    engine.send("a", "REVIEW", start="claim")
    clock.advance("2d")
    engine.send("a", "NEXT")
    assert [engine.count(state=state, older_than="1d") for state in ("review", "review.second")] == [1, 0]


def test_a_renamed_state_keeps_it_and_a_rollback_starts_it_afresh(engines, clock):
    stuck_orders(engines(order(), clock=clock), clock)
    engine = engines(order("unpaid", "2"), clock=clock)
    engine.migrate("order", perdure.Migration(states={"payment.waiting": "payment.unpaid"}))
    assert engine.count(state="payment.unpaid", older_than="20d") == 3
    engine.send("0", "PAY")
    engine.rollback("0", engine.get("0").version - 1)
    assert engine.count(state="payment.unpaid", older_than="20d") == 2


def as_first_release(engine):
    """An export as the release without entries would have written it."""
    engine.export_to(export := io.StringIO())
    header, *rows, _ = map(json.loads, export.getvalue().splitlines())
    rows = [it | {"place": abs(it["place"])} if "place" in it else it for it in rows if it["table"] != "entries"]
    return [json.dumps(each) for each in (header | {"schema": 1}, *rows, {"rows": len(rows)})]


@pytest.fixture
def stored(engines, clock, tmp_path):
    with perdure.Engine(tmp_path / "old.db", [order()], clock=clock) as old:
        stuck_orders(old, clock, 5)
        engine = engines(order(), clock=clock)
        engine.import_from(as_first_release(old))
    return engine


def test_stored_instances_get_it_from_their_journals(stored, clock):
    stored.send("0", "TICK")
    assert clock.now() - Backend(stored).entered("0")["payment.waiting"] > 20 * 86_400_000
    assert ids(stored.list(**STUCK)) == list("43210")
    assert all(place.place < 0 for place in Backend(stored).places())
    assert (stored.verify().problems, stored.rebuild().repaired) == ({}, [])


def test_that_can_be_cut_short_and_taken_up_again(stored, monkeypatch):
    add_page, calls = backfill._add_page, []

    def interrupted(*arguments, **options):
        calls.append(options)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return add_page(*arguments, **options)

    monkeypatch.setattr(backfill, "_PAGE", 2)
    monkeypatch.setattr(backfill, "_add_page", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stored.count(**STUCK)
    assert stored.count(**STUCK) == 5


def test_a_comma_in_a_name_is_no_boundary(engines, clock, tmp_path):
    inner = {"a": {"on": {"GO": "b"}}, "b": {}, "a,b": {"on": {"GO": "a"}}}
    regions = {"r": {"initial": "a,b", "states": inner}, "b": {}}
    machine = perdure.load({"id": "commas", "type": "parallel", "states": regions})
    with perdure.Engine(tmp_path / "old.db", [machine], clock=clock) as old:
        old.start("commas", "stays"), old.start("commas", "moves")
        clock.advance("1d")
        old.send("moves", "GO")
        engine = engines(machine, clock=clock)
        engine.import_from(as_first_release(old))
    assert [ids(engine.list(state=state)) for state in ("r.a", "r.a,b", "r.b")] == [["moves"], ["stays"], []]
    assert engine.count(state="r.a", older_than="1h") == 0
