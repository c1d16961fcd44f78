"""Lists, counts and bulk changes by indexed fields."""

import asyncio
import io
import operator
import random
import threading
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Literal, NewType
from uuid import UUID

import pytest
from pydantic import BaseModel

import perdure
from perdure.engine.store import search
from tests.finding.charts import INDEX, claim, ids, paged, set_fields

OPERATORS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


def test_the_inbox(engines):
    engine = engines(claim())
    for id, team, amount in [("a", "x", 9), ("b", "x", 100), ("c", "y", 500), ("d", "x", 90), ("e", "x", 95)]:
        engine.start("claim", id, {"team": team, "amount": amount})
    engine.send("e", "PAID")
    wanted = {"chart": "claim", "state": "open", "where": {"team": "x", "amount__gte": 90}}
    assert ids(engine.list(**wanted, order_by="-amount")) == ["b", "d"]
    assert engine.count(**wanted) == 2
    engine.send("a", set_fields(amount=91))
    assert ids(engine.list(**wanted, order_by="amount")) == ["d", "a", "b"]
    assert (engine.count(), engine.count(where={"team": "x"}), engine.count(status="done")) == (5, 4, 1)


def random_filters(chance):
    where, tests = {}, []
    if chance.random() < 0.5:
        teams = chance.sample(["a", "b", "c", None], chance.randint(0, 2))
        where.update({"team": teams[0]} if len(teams) == 1 else {"team__in": teams})
        tests.append(lambda it: it["team"] in teams)
    for name in chance.sample(list(OPERATORS), chance.randint(0, 2)):
        where[f"amount__{name}"] = bound = chance.randint(-6, 6)
        tests.append(
            lambda it, name=name, bound=bound: it["amount"] is not None and OPERATORS[name](it["amount"], bound)
        )
    if chance.random() < 0.2:
        where["amount__isnull"] = is_null = chance.random() < 0.5
        tests.append(lambda it: (it["amount"] is None) == is_null)
    filters = {"where": where, "state": chance.choice([None, "open", "review", "review.second"])}
    filters |= {"older_than": chance.choice([None, None, 8000]), "id_prefix": chance.choice([None, None, "1"])}
    return filters, lambda it: all(test(it) for test in tests)


@pytest.mark.parametrize("budget", [2, 500])
def test_any_mix_of_filters_gives_what_a_model_does(engines, clock, monkeypatch, budget):
    """With a small budget a page takes several rounds of both plans."""
    monkeypatch.setattr(search, "_FIRST_BUDGET", budget)
    chance, engine, model = random.Random(budget), engines(claim(), clock=clock), {}
    for number in range(60):
        fields = {"team": chance.choice(["a", "a", "b", None]), "amount": chance.choice([None, *range(-5, 6)])}
        engine.start("claim", str(number), fields)
        model[str(number)] = {**fields, "since": {"open": clock.now()}, "changed": clock.now()}
        clock.advance(chance.choice([0, 300]))
    for event, before, state in [("REVIEW", "open", "review"), ("NEXT", "review", "review.second")]:
        for id in chance.sample([id for id, it in model.items() if before in it["since"]], 20):
            engine.send(id, event)
            model[id]["since"].pop("open", None)
            model[id]["since"][state] = model[id]["changed"] = clock.now()
            clock.advance(chance.choice([0, 300]))
    for _ in range(120):
        (filters, fits), order = random_filters(chance), chance.choice([None, "amount", "-amount", "-age", "team"])
        ages = {
            id: it["since"].get(filters["state"]) if filters["state"] else it["changed"] for id, it in model.items()
        }
        wanted = [
            id
            for id, it in model.items()
            if fits(it) and ages[id] is not None and id.startswith(filters["id_prefix"] or "")
            if ages[id] <= clock.now() - (filters["older_than"] or 0)
        ]
        values = {id: model[id].get((order or "").lstrip("-"), ages[id]) for id in wanted}
        wanted.sort(key=lambda id: (values[id] is not None, values[id] or 0, id), reverse=order in (None, "-amount"))
        found = paged(engine, chance.choice([3, 7, 100]), **filters, order_by=order)
        assert ids(found) == wanted, (filters, order)
        assert [each.entered_at for each in found] == [ages[id] for id in wanted]
        assert engine.count(**filters) == len(wanted)


class Team(Enum):
    A = "a"


class Claim(BaseModel):
    amount: Decimal | None = None
    due: datetime | None = None
    code: str = ""
    team: Team = Team.A
    owner: UUID | None = None
    is_urgent: bool = False
    tags: list[str] = []


def typed(**options):
    chart = perdure.Chart("claim", Claim, **options)
    chart.state("open")
    return chart


@pytest.mark.parametrize("chart", [typed(index=["amount", "due"]), claim()], ids=["typed", "yaml"])
def test_decimals_and_times_compare_as_such(engines, chart):
    engine, noon = engines(chart), datetime(2030, 1, 1, 12, tzinfo=UTC)
    amounts = ["-10", "-9.5", "0.00", "9.50", "10", "1E+3", "12345678901234567890.01", "12345678901234567890.02"]
    for number, amount in enumerate(amounts):
        due = (noon + timedelta(microseconds=number)).astimezone(timezone(timedelta(hours=-number)))
        engine.start("claim", str(number), Claim(amount=Decimal(amount), due=due))
    assert ids(paged(engine, 3, order_by="amount")) == ids(paged(engine, 3, order_by="due")) == list("01234567")
    for value in (Decimal("9.5"), 9.5, "9.500"):
        assert ids(engine.list(where={"amount": value})) == ["3"]
    assert engine.count(where={"amount__gt": Decimal(amounts[6])}) == 1
    assert engine.count(where={"due__gt": noon, "due__lt": date(2030, 1, 2)}) == 7
    assert engine.count(where={"due": int(noon.timestamp() * 1000)}) == 1


def test_a_typed_field_keeps_its_type(engines):
    engine = engines(typed(index=["code", "team", "owner", "is_urgent", "amount", "due"]))
    for code in ("1.10", "1.1", "9", "007"):
        engine.start("claim", code, Claim(code=code, owner=UUID(int=len(code)), is_urgent=code == "9"))
    assert ids(engine.list(order_by="code")) == ["007", "1.1", "1.10", "9"]
    assert ids(engine.list(where={"code": "1.1"})) == ["1.1"]
    assert ids(engine.list(where={"code": 9, "team": Team.A, "owner": UUID(int=1), "is_urgent": True})) == ["9"]
    with pytest.raises(perdure.DataError, match="'amount' is a number, and 'lots' is not"):
        engine.list(where={"amount__gt": "lots"})
    with pytest.raises(perdure.DataError, match="a date or epoch milliseconds"):
        engine.list(where={"due__lt": "2025"})


def test_text_stays_text(engines):
    engine = engines(claim())
    teams = ["x' OR '1'='1", "%", "_", "?", "%s", "{p}", "a\0b", "a", "a\\", "é😀" * 400 + "1", "é😀" * 400 + "2", ""]
    for number, team in enumerate(teams):
        engine.start("claim", str(number), {"team": team})
    assert [ids(engine.list(where={"team": team})) for team in teams] == [[str(n)] for n in range(len(teams))]
    assert sorted(ids(paged(engine, 1, order_by="team")), key=int) == [str(n) for n in range(len(teams))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"where": {"taem": 1}}, r"declare it as index: \{taem: context.taem\}.*did you mean 'team'"),
        ({"order_by": "-size"}, "no chart indexes a field 'size'"),
        ({"chart": "other", "where": {"team": 1}}, "no version of chart 'other' indexes"),
        ({"where": {"team__like": 1}}, "no operator 'like'"),
        ({"where": {"team": ["a"]}}, "write 'team__in'"),
        ({"where": {"team__in": "ab"}}, "must be a list"),
        ({"where": {"team__in": range(1 << 40)}}, "at most 10,000"),
        ({"where": {"team__gt": None}}, "cannot compare with null"),
        ({"where": {"team__isnull": "no"}}, "true or false"),
        ({"where": {"amount": float("nan")}}, "JSON cannot hold"),
        ({"where": {"due__gt": timedelta(1)}}, "cannot compare durations"),
        ({"where": "team=a"}, "must be a mapping"),
        ({"order_by": "team", "after": "5:a"}, "the same order"),
        ({"order_by": "team", "after": "team.MA:a"}, "the same order"),
        ({"after": "team.NmE:a"}, "the same order"),
    ],
)
def test_a_bad_filter_is_explained(tmp_path, arguments, message):
    with perdure.Engine(tmp_path / "it.db", [claim()]) as engine, pytest.raises(perdure.PerdureError, match=message):
        engine.list(**arguments)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"a__b": "context.a"}, "is unfit"),
        ({"entered_at": "context.a"}, "the engine's own"),
        ({"a": "now"}, "only the context"),
        ({"a": None}, "is missing"),
        ({"a": {"value": "context.a", "type": "numbr"}}, "did you mean 'number'"),
        ({f"f{n}": "1" for n in range(17)}, "at most 16"),
        (["a"], "expected a mapping"),
    ],
)
def test_a_bad_index_is_refused(index, message):
    with pytest.raises(perdure.ChartError, match=message):
        claim(index=index)


def test_a_typed_chart_names_its_fields():
    with pytest.raises(perdure.ChartError, match=r"test_queries.py:\d+: .*did you mean 'amount'"):
        typed(index=["amout"])
    with pytest.raises(perdure.ChartError, match="more than one value"):
        typed(index=["tags"])
    assert typed(index=["due", "code"]).hash == typed(index={"code", "due"}).hash != typed().hash

    @dataclass
    class Plain:
        code: str | None
        tier: Literal["1.1", "1.10"]
        name: NewType("Name", str)
        team: Team
        limit: timedelta

    chart = perdure.Chart("plain", Plain, index=["code", "tier", "name", "team"])
    chart.state("only")
    assert {each.type for each in chart.chart.index.values()} == {"text"}
    with pytest.raises(perdure.ChartError, match="is a duration"):
        perdure.Chart("plain", Plain, index="limit")


def test_a_state_that_no_version_has_is_warned_of(engines, caplog):
    engines(claim()).start("claim", "a")
    engine = engines()
    assert engine.list(state="paid") == []
    assert not caplog.messages
    assert (engine.list(state="opn"), engine.count(chart="claim", state="second")) == ([], 0)
    assert "did you mean 'open'" in caplog.messages[0]
    assert "did you mean 'review.second'" in caplog.messages[1]


def test_a_new_field_reaches_older_instances_when_they_are_migrated(engines):
    old, new = engines(claim(index={"amount": "context.amount"})), engines(claim(index={"team": "context.team"}))
    for id in "ab":
        old.start("claim", id, {"team": "x", "amount": 1})
    new.start("claim", "c", {"team": "x"})
    assert (ids(new.list(where={"team": "x"})), new.count(where={"team": None})) == (["c"], 0)
    assert ids(paged(new, 1, order_by="-team")) == ["c", "b", "a"]
    assert new.migrate("claim").passed == 2
    assert (new.count(where={"team": "x"}), new.count(where={"amount": 1})) == (3, 0)
    new.rollback("a", 1)
    assert (new.count(where={"team": "x"}), ids(new.list(where={"amount": 1}))) == (2, ["a"])


def test_edits_exports_and_purges_keep_the_index(engines, tmp_path):
    engine = engines(claim())
    for id in "ab":
        engine.start("claim", id, {"team": "x"})
    engine.edit("a", {"team": "y"}, reason="moved")
    engine.send("b", "PAID")
    assert (engine.rebuild().repaired, engine.verify().problems) == ([], {})
    engine.export_to(export := io.StringIO())
    with perdure.Engine(tmp_path / "copy.db") as copy:
        copy.import_from(export.getvalue().splitlines())
        assert [ids(copy.list(where={"team": team})) for team in "xy"] == [["b"], ["a"]]
    assert engine.purge(0) == 1
    engine.export_to(export := io.StringIO())
    assert '"instance":"b"' not in export.getvalue()


def test_bulk_changes_take_the_same_filters(engines):
    engine = engines(claim())
    for number in range(150):
        engine.start("claim", str(number), {"amount": number})
    assert engine.cancel_many(where={"amount__lt": 120}).passed == 120
    assert engine.count(status="active") == engine.count(status="active", where={"amount__gte": 120}) == 30
    with pytest.raises(perdure.UsageError, match="at least one filter"):
        engine.cancel_many(where={})


def test_a_bulk_change_leaves_an_instance_that_has_stopped_matching(engines, monkeypatch):
    engine, other = engines(claim()), engines(claim())
    for id in "ab":
        engine.start("claim", id, {"team": "x"})
    submit = engine._runtime.submit
    monkeypatch.setattr(engine._runtime, "submit", lambda it: (other.send("a", set_fields(team="y")), submit(it)))
    assert engine.cancel_many(where={"team": "x"}).passed == 1
    assert [engine.get(id).status for id in "ab"] == ["active", "stopped"]


def test_a_busy_instance_is_listed_while_it_matches_and_only_then(engines):
    engine, done = engines(claim()), threading.Event()
    for id in ("steady", "moving"):
        engine.start("claim", id, {"team": "x"})

    def churn():
        number = 0
        while not done.is_set():
            number += 1
            engine.send_many([("steady", set_fields(other=number)), ("moving", set_fields(team="xy"[number % 2]))])

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(150):
            found = engine.list(where={"team": "x"})
            assert "steady" in ids(found)
            assert {each.context["team"] for each in found} == {"x"}
    finally:
        done.set()
        thread.join()


def test_async(url):
    async def main():
        async with perdure.AsyncEngine(url, [claim(index=INDEX)]) as engine:
            held = await engine.send(perdure.Key("claim", "ref", "R"), "REVIEW", hold="1h")
            await engine.start("claim", "a", {"team": "x", "ref": "R"})
            sent = await engine.send(perdure.Key("claim", "ref", "R"), "NEXT")
            found = await engine.list(where={"team": "x"})
            return held.outcome, sent.snapshot.state, ids(found), await engine.count(where={"team": "y"})

    assert asyncio.run(main()) == ("waiting", "review.second", ["a"], 0)
