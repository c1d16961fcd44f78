"""The filters `search` and `paused`."""

import pytest

import perdure
from perdure.engine.queries import selection
from perdure.engine.store import lookup

CHART = {
    "id": "order",
    "index": {"email": "context.email", "cents": "context.cents"},
    "correlation_keys": {"ref": "context.ref"},
    "initial": "open",
    "states": {"open": {"on": {"SHIP": "shipped", "LOSE": {"context": {"email": None}}}}, "shipped": {}},
}
ORDER = perdure.load(CHART)


def found(engine, search=None, **filters):
    ids = sorted(each.id for each in engine.list(search=search, **filters))
    assert engine.count(search=search, **filters) == len(ids)
    return ids


def test_any_part_of_an_id_and_whole_values_are_found(engines, monkeypatch):
    monkeypatch.setattr(lookup, "STRETCH", 2)
    engine, order, other = engines(ORDER), "ORD-2026-101234", "ORD-2026-101235"
    engine.start("order", order, {"email": "ada@example.com", "cents": 990, "ref": "PSP-7"})
    engine.start("order", other, {"email": "Bo Ek <bo@example.com>", "cents": 101234})
    for id in "Заказ-Ёж", "заказ-еж", "50%_off!", "50abcoff", "a b", "Straße":
        engine.start("order", id)
    engine.send(other, "SHIP")
    for search, ids in [
        ("2026-1012", [order, other]),
        ("101234", [order, other]),
        (101235, [other]),
        (" \tord-2026- 101 234\u200b\n", [order]),
        ("101 5", []),
        (" ADA@example.com ", [order]),
        ("Bo Ek <bo@example.com>", [other]),
        ("ada@", []),
        ("990.00", [order]),
        ("psp-7", [order]),
        ("ЗАКАЗ-ёЖ", ["Заказ-Ёж"]),
        ("аКа", ["Заказ-Ёж", "заказ-еж"]),
        ("%_", ["50%_off!"]),
        ("f!", ["50%_off!"]),
        ("A  B", ["50abcoff", "a b"]),
        ("STRAßE", ["Straße"]),
        ("\\'", []),
    ]:
        assert found(engine, search) == ids, search
    assert found(engine, "101234", state="shipped") == found(engine, "ord", where={"cents__gt": 990}) == [other]
    [first] = engine.list(search="ord", order_by="-cents", limit=1)
    assert [each.id for each in engine.list(search="ord", order_by="-cents", after=first.cursor)] == [order]
    assert engine.cancel_many(search="ada@example.com").passed == 1 and found(engine, status="stopped") == [order]


def test_a_search_that_is_blank_or_too_wide_is_refused(engines, monkeypatch):
    monkeypatch.setattr(selection, "MAX_SEARCH_MATCHES", 2)
    engine = engines(ORDER)
    for id in "a1", "a2", "a3":
        engine.start("order", id, {"email": "x"})
    for search in " ", "a\0", "a" * 300:
        with pytest.raises(perdure.DataError, match="search must be text"):
            engine.cancel_many(search=search)
    for search in "a", "x":
        with pytest.raises(perdure.UsageError, match="more than 2 instances match"):
            engine.cancel_many(search=search)
    assert engine.count(status="active") == 3


def test_the_paused_are_found_until_they_go_on(engines):
    engine = engines(ORDER, encryption_keys=[bytes(32)])
    for id in "abcd":
        engine.start("order", id, {"cents": ord(id)})
    for id in "abc":
        engine.pause(id)
    engine.resume("a"), engine.cancel("b"), engine.edit("c", {"email": "x"}, reason="a test")
    assert found(engine, paused=True) == found(engine, paused=True, state="open", where={"email": "x"}) == ["c"]
    engine.pause("a")
    assert [each.id for each in engine.list(paused=True, order_by="-cents")] == ["c", "a"]
    assert engine.verify().problems == {}
    assert engine.cancel_many(paused=True).passed == 2 and found(engine, paused=True) == []
