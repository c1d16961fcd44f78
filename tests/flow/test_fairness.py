"""Priorities, and turns among tenants and charts."""

import io
from dataclasses import dataclass

import pytest

import perdure
from perdure import Limit
from perdure.analysis import check
from perdure.engine.scheduling import choosing, lines, tickets
from perdure.engine.settings import Settings
from perdure.engine.worker.poller import Poller
from tests.engine.charts import expr
from tests.flow.charts import RANKED, Calls, Held, fan_out, start_many, task
from tests.waiting import until, working

pytestmark = pytest.mark.usefixtures("quiet")


@pytest.mark.parametrize("slots", [1, 100])
@pytest.mark.parametrize("small", ["a", "z"])
def test_a_small_tenants_claim_is_among_the_first_ten_of_five_thousand(engines, slots, small):
    started = []

    async def work(effect):
        started.append(effect.instance_id)

    machine = task(work, **RANKED)
    start_many(engines(machine), "task", "flood", 5000), start_many(engines(machine), "task", small, 1)
    with working(engines(machine, max_concurrent_jobs=slots)):
        until(lambda: len(started) >= 10)
    assert f"{small}-0" in started[:10]


def test_tenants_take_turns_and_each_keeps_its_own_order(engines, clock):
    order = []
    engine = engines(
        task(lambda effect: order.append(effect.instance_id), **RANKED), max_concurrent_jobs=1, clock=clock
    )
    for number in range(12):
        for tenant in "abc"[: 3 - number // 4]:
            engine.start("task", f"{tenant}-{number}", {"tenant": tenant})
            clock.advance(1)
    engine.work(until_idle=True)
    assert [{id[0] for id in order[first : first + 3]} for first in range(0, 12, 3)] == [{"a", "b", "c"}] * 4
    assert [id for id in order if id[0] == "a"] == [f"a-{number}" for number in range(12)]


@pytest.mark.parametrize("limits", [{}, {"work": 1}])
def test_a_higher_priority_goes_first_among_tenants_and_charts(engines, limits):
    calls = Calls()
    machines = [task(calls, **RANKED), task(calls, "other", **RANKED), task(calls, "plain")]
    engine = engines(*machines, max_concurrent_jobs=10 if limits else 1, limits=limits)
    for chart, name, priority in (
        ("task", "low", -1),
        ("plain", "usual", 0),
        ("task", "high", 5),
        ("other", "top", 900),
    ):
        start_many(engine, chart, name, 5, priority=priority)
    engine.work(until_idle=True)
    assert calls.tenants == ["top"] * 5 + ["high"] * 5 + ["usual"] * 5 + ["low"] * 5


@pytest.mark.parametrize("limits", [{}, {"work": 1}])
def test_charts_take_turns(engines, limits):
    calls = Calls()
    engine = engines(
        task(calls, "runaway"), task(calls, "calm"), max_concurrent_jobs=10 if limits else 1, limits=limits
    )
    start_many(engine, "runaway", "runaway", 60), start_many(engine, "calm", "calm", 2)
    engine.work(until_idle=True)
    assert calls.tenants[:4].count("calm") == 2


@pytest.mark.parametrize("kind", ["timers", "events"])
def test_timers_and_queued_events_take_turns_and_go_by_priority(engines, clock, kind):
    first_calls = {}

    def note(context):
        # A guard is called again if its commit is lost.
        first_calls.setdefault(context["id"], context["tenant"])
        return True

    go = {"target": "gone", "guard": "note"}
    states = {"first": {"on": {"GO": go}, "after": {"1h": go}}, "gone": {}}
    machine = perdure.load({"id": "m", "initial": "first", "states": states, **RANKED}, guards={"note": note})
    sender = engines(machine, clock=clock)
    for tenant, count, priority in (("low", 150, -1), ("flood", 600, 0), ("small", 1, 0), ("urgent", 150, 1)):
        ids = start_many(sender, "m", tenant, count, priority=priority)
        if kind == "events":
            sender.send_many([(id, "GO") for id in ids], queued=True)
        clock.advance(1)
    clock.advance("1h" if kind == "timers" else 0)
    engines(machine, clock=clock).work(until_idle=True)
    order = list(first_calls.values())
    assert (order[:150], order[-150:], len(order)) == (["urgent"] * 150, ["low"] * 150, 901)
    assert "small" in order[150:152]


def test_tenants_whose_timers_are_not_due_hide_none_that_are(engines, monkeypatch):
    monkeypatch.setattr(choosing, "MAX_PASSED", 10)
    calls = Calls()
    machine = task(calls, first={"after": {"wait": "working"}}, delays={"wait": expr("context.wait")}, **RANKED)
    engine = engines(machine, max_concurrent_jobs=1)
    engine.send_many([perdure.Message(n, "X", start="task", input={"tenant": n, "wait": "1 day"}) for n in range(600)])
    start_many(engine, "task", "flood", 200, wait=0), start_many(engine, "task", "small", 1, wait=0)
    engine.work(until_idle=True)
    assert len(calls.tenants) == 201 and "small" in calls.tenants[:100]


@pytest.mark.parametrize("options", [{"max_concurrent_jobs": 6}, {"limits": {"work": 6}}])
def test_a_wide_fan_out_keeps_to_its_tenants_share(engines, options, monkeypatch):
    # A busy machine can pause a commit for a whole slice, and the instance at hand then gives way to the other.
    monkeypatch.setattr(Settings, "time_slice", 10)
    held = Held()
    engine = engines(fan_out(held, **RANKED), **options)
    for tenant in "ab":
        engine.start("task", f"{tenant}-0", {"tenant": tenant, "items": list(range(200))})
    with working(engine):
        until(lambda: len(held.running) == 6)
        assert held.tenants == ["a"] * 3 + ["b"] * 3
        held.open()
        assert [engine.result(id, 60) for id in ("a-0", "b-0")] == [None, None]


def test_children_inherit_unless_they_have_their_own(engines):
    calls = Calls()
    machines = [task(task(calls, "child"), **RANKED), task(task(calls, "humble", priority=-9), "proud", **RANKED)]
    engine = engines(*machines, limits={"work": 1})
    for chart, tenant, priority in (("proud", "last", 9), ("task", "usual", 0), ("task", "high", 1)):
        start_many(engine, chart, tenant, 3, priority=priority)
    engines(*machines, only_functions=[]).work(until_idle=True)
    engine.work(until_idle=True)
    assert calls.tenants == ["high"] * 3 + ["usual"] * 3 + ["last"] * 3


def test_an_edit_a_migration_and_an_export_are_respected(engines, tmp_path):
    calls = Calls()
    ranked = task(calls, version=2, **RANKED)
    first = engines(task(calls, version=1))
    for tenant, priority in (("usual", 0), ("high", 1), ("edited", 0)):
        start_many(first, "task", tenant, 1, priority=priority)
    assert engines(ranked).migrate(ranked).passed == 3
    engines().edit("edited-0", {"priority": 2}, reason="a customer has called")
    first.export_to(file := io.StringIO())
    with perdure.Engine(tmp_path / "copy.db", [ranked], max_concurrent_jobs=1) as copy:
        copy.import_from(file.getvalue().splitlines())
        copy.work(until_idle=True)
        assert calls.tenants == ["edited", "high", "usual"]
        assert copy.purge(0) == 3
        copy.export_to(file := io.StringIO())
    assert '"waits"' not in file.getvalue()


@pytest.mark.parametrize("context", [{}, {"tenant": "a", "priority": "high"}, {"tenant": "a", "priority": 1001}])
def test_a_rank_that_cannot_be_worked_out_is_warned_of_and_holds_nothing_up(engines, context, caplog):
    caplog.set_level("WARNING", "perdure")
    engine = engines(task(Calls(), **RANKED))
    engine.start("task", "a", context)
    engine.work(until_idle=True)
    assert engine.get("a").status == "done" and "tenant or priority of instance 'a' is passed over" in caplog.text


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ({"tenant": "event.who"}, "can read only the context"),
        ({"tenant": "customer"}, "did you mean context.customer"),
        ({"priority": 5000}, "not a whole number from -1000 to 1000"),
        ({"priority": len}, "expected an expression as text"),
    ],
)
def test_an_unfit_key_is_refused_at_load(keys, fault):
    with pytest.raises(perdure.ChartError, match=fault):
        task(Calls(), **keys)


def test_check_finds_a_misspelt_field_in_a_key():
    findings = check(task(Calls(), context={"customer": None}, tenant="context.custmer"))
    assert [(each.rule, each.path) for each in findings if each.rule != "no-error-path"] == [
        ("unknown-field", "tenant")
    ]


def test_a_table_and_a_typed_chart_name_their_fields(engines):
    @dataclass
    class Job:
        tenant: str
        priority: int

    calls = Calls()
    typed = perdure.Chart("typed", Job, tenant="tenant", priority="priority")
    typed.state("working").invoke(calls)
    table = {"id": "table", "priority": "priority", "states": {"working": {"entry": "work"}}}
    engine = engines(typed, perdure.load(table, actions={"work": calls}), max_concurrent_jobs=1)
    for chart, tenant, priority in (("typed", "c", 1), ("table", "b", 2), ("typed", "a", 3)):
        start_many(engine, chart, tenant, 1, priority=priority)
    engine.work(until_idle=True)
    assert calls.tenants == ["a", "b", "c"]
    with pytest.raises(perdure.ChartError, match="Job has no field 'tenat'"):
        perdure.Chart("typed", Job, tenant="tenat")


def test_a_chart_that_is_busy_elsewhere_still_gets_its_turn_under_a_shared_limit(engines):
    calls = Calls()
    looping = {"invoke": {"src": "spin", "onDone": {"target": "looping", "reenter": True}}}
    states = {"first": {"always": [{"guard": expr("context.tenant == 'spinner'"), "target": "looping"}, "working"]}}
    states |= {"looping": looping, "working": {"invoke": {"src": "work"}}}
    busy = perdure.load(
        {"id": "busy", "initial": "first", "states": states}, actors={"work": calls, "spin": lambda: None}
    )
    engine = engines(busy, task(calls), limits={"work": 1})
    (
        start_many(engine, "busy", "spinner", 5),
        start_many(engine, "task", "flood", 200),
        start_many(engine, "busy", "small", 10),
    )
    with working(engine):
        until(lambda: len(calls.tenants) >= 22)
    assert calls.tenants[:22].count("small") == 10


@pytest.mark.parametrize("keys", [{}, RANKED], ids=["charts", "tenants"])
def test_actions_that_share_a_lease_give_way(engines, keys):
    calls = Calls()
    machines = [
        perdure.load({"id": id, "entry": ["work"] * 30, **keys}, actions={"work": calls}) for id in ("one", "two")
    ]
    engine = engines(*machines, max_concurrent_jobs=1)
    start_many(engine, "one", "a", 1), start_many(engine, "one" if keys else "two", "b", 1)
    engine.work(until_idle=True)
    assert len(calls.tenants) == 60 and sorted(calls.tenants[:2]) == ["a", "b"]


def test_a_deep_inbox_keeps_to_its_share_and_a_higher_priority_is_drained_first(engines):
    order = []

    def note(context):
        order.append(context["tenant"])
        return True

    machine = perdure.load({"id": "m", "on": {"GO": {"guard": "note"}}, **RANKED}, guards={"note": note})
    engine = engines(machine)
    for tenant, count, depth, priority in (("deep", 2, 300, 0), ("wide", 300, 1, 0), ("urgent", 1, 400, 1)):
        ids = start_many(engine, "m", tenant, count, priority=priority)
        engine.send_many([(id, "GO") for id in ids for _ in range(depth)], queued=True)
    engine.work(until_idle=True)
    assert order[:400] == ["urgent"] * 400 and 150 <= order[400:800].count("wide") <= 250


def test_an_odd_number_of_slots_favours_no_fan_out(engines):
    started = []

    async def work(effect):
        started.append(effect.instance_id[0])

    engine = engines(fan_out(work, **RANKED), limits={"work": 3})
    start_many(engine, "task", "a", 1, items=list(range(200))), start_many(engine, "task", "b", 200, items=[1])
    with working(engine):
        until(lambda: len(started) >= 150)
    assert 65 <= started[:150].count("a") <= 85


@pytest.mark.parametrize("parties", ["tenants", "charts"])
@pytest.mark.parametrize("at_once", [1, 3])
def test_those_who_share_a_keys_concurrency_take_turns(engines, parties, at_once):
    order = []

    async def work(effect):
        order.append(effect.instance_id[0])

    limits = {"work": Limit(concurrency=at_once, per="context.key")}
    engine = engines(task(work, **RANKED), task(work, "other", **RANKED), limits=limits)
    start_many(engine, "task", "a", 30, key=1)
    start_many(engine, "task" if parties == "tenants" else "other", "b", 30, key=1)
    engine.work(until_idle=True)
    assert all(abs(order[:end].count("a") - order[:end].count("b")) <= at_once for end in range(60))


@pytest.mark.parametrize("slots", [1, 100])
@pytest.mark.parametrize("also", [[], [Limit(concurrency=9, per="context.tenant")]], ids=["one per", "two"])
def test_those_who_share_a_keys_rate_take_turns_while_other_keys_are_served(engines, clock, slots, also):
    calls, limits = Calls(), {"work": [Limit(rate="1/s", per="context.key"), *also]}
    machines = task(calls, **RANKED), task(calls, "other", **RANKED)
    engine = engines(*machines, limits=limits, clock=clock, max_concurrent_jobs=slots)
    for chart, tenant, key in (
        ("task", "a", 1),
        ("task", "b", 1),
        ("other", "c", 1),
        ("task", "x", 2),
        ("other", "y", 3),
    ):
        start_many(engine, chart, tenant, 20, key=key)
    with working(engine):
        for second in range(1, 19):
            until(lambda: len(calls.tenants) == 3 * second)  # noqa: B023
            clock.advance("1s")
    shared = [tenant for tenant in calls.tenants if tenant in "abc"]
    assert sorted(shared[6:18]) == list("aaabbbcccccc"), shared


def test_a_full_line_for_a_key_leaves_nobody_out(engines, monkeypatch):
    monkeypatch.setattr(lines, "MAX_IN_LINE", 3)
    calls = Calls()
    engine = engines(
        task(calls, **RANKED), limits={"work": Limit(concurrency=1, per="context.key")}, max_concurrent_jobs=2
    )
    for tenant in "abcde":
        start_many(engine, "task", tenant, 20, key=1)
    engine.work(until_idle=True)
    assert set(calls.tenants[:30]) == set("abcde")


@pytest.mark.parametrize("kind", ["actions", "actors"])
@pytest.mark.parametrize(
    "options",
    [{"max_concurrent_jobs": 1}, {"limits": {"work": 1}}, {"limits": {"work": Limit(concurrency=1, per="1")}}],
    ids=["slot", "limit", "key"],
)
def test_a_higher_priority_keeps_its_place_from_one_effect_to_the_next(engines, kind, options):
    calls = Calls()
    states = {f"s{n}": {"invoke": {"src": "work", "onDone": f"s{n + 1}"}} for n in range(15)} | {"s15": {}}
    chart = {"entry": ["work"] * 15} if kind == "actions" else {"initial": "s0", "states": states}
    engine = engines(perdure.load({"id": "m", **chart, **RANKED}, **{kind: {"work": calls}}), **options)
    start_many(engine, "m", "low", 1), start_many(engine, "m", "high", 1, priority=9)
    engine.work(until_idle=True)
    assert calls.tenants == ["high"] * 15 + ["low"] * 15


def test_a_permit_that_is_freed_during_a_survey_goes_to_the_higher_priority(engines, monkeypatch):
    held, calls, survey = Held(), Calls(), Poller.survey

    def work(effect):
        calls(effect), held(effect, None)

    def outdated(poller, session):
        """The first call ends, and that is committed, after the survey has read the lanes and before the poll."""
        poll = survey(poller, session)
        if held.running and not held.is_open:
            held.open()
            until(lambda: poller.slots.is_quiet(1))
        return poll

    monkeypatch.setattr(Poller, "survey", outdated)
    machine = perdure.load({"id": "m", "entry": ["work"] * 2, **RANKED}, actions={"work": work})
    engine = engines(machine, limits={"work": Limit(concurrency=1, per="1")})
    start_many(engine, "m", "low", 1), start_many(engine, "m", "high", 1, priority=9)
    engine.work(until_idle=True)
    assert calls.tenants == ["high", "high", "low", "low"]


def has_ticket(engine):
    worker = engine._runtime.worker
    return worker is not None and bool(worker.slots.turns.pace.tickets.held)


@pytest.mark.parametrize("per", [None, "1"])
def test_workers_with_different_charts_take_turns_under_one_concurrency(engines, per):
    """Each of the flood's calls lasts until the other worker has queued, so the order does not depend on speed."""
    limits, calls = {"work": Limit(concurrency=1, per=per)}, Calls()

    def flood(effect):
        calls(effect)
        until(lambda: has_ticket(small) or calls.tenants.count("small") == 3)

    large, small = engines(task(flood, "one"), limits=limits), engines(task(calls, "other"), limits=limits)
    ids = start_many(large, "one", "flood", 12) + start_many(small, "other", "small", 3)
    with working(large):
        until(lambda: calls.tenants)
        with working(small):
            assert [large.result(id, 60) for id in ids] == [None] * 15
    assert calls.tenants[:8].count("small") == 3


def test_the_ticket_of_a_worker_that_is_gone_keeps_a_share_only_until_it_ends(engines, monkeypatch):
    monkeypatch.setattr(tickets, "LIFETIME", 300_000)
    limits, held = {"work": 1}, Held()
    staying, leaving = engines(task(held, "one"), limits=limits), engines(task(Calls(), "other"), limits=limits)
    ids = start_many(staying, "one", "a", 3)
    with working(staying):
        until(lambda: held.running)
        start_many(leaving, "other", "b", 1)
        with working(leaving):
            until(lambda: has_ticket(leaving))
        held.open()
        assert [staying.result(id, 60) for id in ids] == [None] * 3
