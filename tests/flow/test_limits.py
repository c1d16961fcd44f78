"""Limits on concurrency and rate, and `retry_after`."""

import io
import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest

import perdure
from perdure import Limit
from perdure.engine.scheduling import choosing, lanes
from perdure.engine.scheduling.permits import Pace, Permits
from perdure.engine.scheduling.records import Turns
from perdure.engine.store.errors import UnknownOutcomeError
from perdure.engine.worker.served import ServedDefinitions
from perdure.engine.worker.slots import Slots
from tests.engine.charts import expr
from tests.flow.charts import RANKED, Calls, Held, fan_out, start_many, task
from tests.waiting import until, working

pytestmark = pytest.mark.usefixtures("quiet")
PER_TENANT = "context.tenant"


def passing(clock, duration, steps, *workers):
    for _ in range(steps):
        for worker in workers:
            worker.work(until_idle=True)
        clock.advance(duration)


def gaps(times):
    return {later - earlier for earlier, later in pairwise(times)}


def everything(engine):
    engine.export_to(file := io.StringIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("rate", "gap"), [("5/s", 200), ("300 per minute", 200), ("10/2s", 200), ("2.5/S", 400), ("1/ 300 ms", 300)]
)
def test_a_rate_is_spread_evenly_across_workers(engines, clock, rate, gap):
    calls = Calls(clock)
    workers = [engines(task(calls), limits={"work": Limit(rate=rate)}, clock=clock) for _ in range(2)]
    start_many(workers[0], "task", "a", 4)
    passing(clock, 100, 14, *workers)
    assert (len(calls.times), gaps(calls.times)) == (4, {gap})


def test_waiting_costs_no_attempt_slot_or_write(engines, clock):
    calls = Calls()
    machines = [task(calls), perdure.load({"id": "other", "entry": "note"}, actions={"note": calls})]
    engine = engines(*machines, limits={"work": Limit(rate="1/h")}, clock=clock, max_concurrent_jobs=1)
    start_many(engine, "task", "a", 5)
    engine.work(until_idle=True)
    before = everything(engine)
    passing(clock, "1m", 5, engine)
    assert everything(engine) == before
    assert [effect.attempts for each in engine.list() for effect in each.effects] == [0] * 4
    engine.start("other", "b-0")
    engine.work(until_idle=True)
    assert calls.tenants == ["a", "b"]


@pytest.mark.parametrize("keys", [{}, RANKED], ids=["plain", "ranked"])
def test_several_limits_hold_at_once_across_workers(engines, keys):
    held, limits = Held(), {"work": [3, Limit(concurrency=2, per=PER_TENANT)]}
    machine = task(held, **keys)
    # This sender has no limits, so the workers work the keys out.
    ids = start_many(engines(machine), "task", "a", 30)
    with ExitStack() as stack:
        workers = [stack.enter_context(working(engines(machine, limits=limits))) for _ in range(2)]
        until(lambda: held.tenants == ["a", "a"])
        ids += start_many(engines(machine), "task", "b", 30)
        until(lambda: held.tenants == ["a", "a", "b"])
        until(lambda: workers[0].limits()[0].waiting == 57)
        assert (held.tenants, workers[0].limits()[0].running) == (["a", "a", "b"], 3)
        held.open()
        assert [workers[0].result(id, 60) for id in ids] == [None] * 60
    assert '"permits"' not in everything(workers[0]) and '"waits"' not in everything(workers[0])


@pytest.mark.parametrize("keys", [{}, {"tenant": "'one'"}, RANKED], ids=["plain", "one tenant", "ranked"])
def test_each_key_has_its_own_rate(engines, clock, keys):
    calls = Calls(clock)
    engine = engines(task(calls, **keys), limits={"work": Limit(rate="1/s", per=PER_TENANT)}, clock=clock)
    start_many(engine, "task", "flood", 150)
    for tenant in range(120):
        start_many(engine, "task", tenant, 2)
    passing(clock, "500ms", 6, engine)
    by_tenant = {}
    for tenant, time in zip(calls.tenants, calls.times, strict=True):
        by_tenant.setdefault(tenant, []).append(time)
    assert len(by_tenant.pop("flood")) == 3 and len(by_tenant) == 120
    assert all(gaps(times) == {1000} for times in by_tenant.values())


def test_a_free_key_is_found_behind_more_held_ones_than_a_poll_looks_at(engines, monkeypatch):
    monkeypatch.setattr(choosing, "MAX_PASSED_KEYS", 40)
    calls = Calls()
    options = {"limits": {"work": Limit(rate="1/day", per=PER_TENANT)}, "max_concurrent_jobs": 2}
    sender = engines(machine := task(calls), **options)
    for tenant in range(100):
        start_many(sender, "task", tenant, 2)
    with working(engines(machine, **options)):
        until(lambda: len(calls.tenants) == 100)
        start_many(sender, "task", "late", 1)
        until(lambda: "late" in calls.tenants)
    assert len(calls.tenants) == 101


def test_the_items_of_a_wide_fan_out_have_their_own_keys(engines):
    held = Held()
    engine = engines(fan_out(held), limits={"work": Limit(concurrency=1, per="input % 40")})
    engine.start("task", "a", {"items": list(range(400))})
    with working(engine):
        until(lambda: len(held.running) == 40)
        assert {int(item) % 40 for _, item in held.running} == set(range(40))
        held.open()
        assert engine.result("a", 60) is None


def test_an_effect_that_waits_for_one_limit_holds_up_no_other_of_its_instance(engines, clock):
    calls = []
    invokes = [{"src": name} for name in ("slow", "quick")]
    actors = {name: lambda effect, name=name: calls.append(name) for name in ("slow", "quick")}
    machine = perdure.load({"id": "both", "invoke": invokes}, actors=actors)
    engine = engines(machine, limits={"slow": Limit(rate="1/day"), "quick": Limit(rate="1/s")}, clock=clock)
    start_many(engine, "both", "a", 3)
    passing(clock, "1s", 3, engine)
    assert sorted(calls) == ["quick"] * 3 + ["slow"]


def test_work_without_a_key_shares_one_and_is_warned_of(engines, clock, caplog):
    caplog.set_level("WARNING", "perdure")
    calls = Calls()
    engine = engines(task(calls), limits={"work": Limit(rate="1/h", per="context.acount")}, clock=clock)
    engine.start("task", "a", {"account": 1}), engine.start("task", "b", {"account": 2})
    engine.work(until_idle=True)
    assert len(calls.tenants) == 1 and "The limit on 'work' has no key for instance 'a'" in caplog.text


def test_workers_with_different_rates_keep_to_the_faster_and_to_a_hold(engines, clock):
    calls, began = Calls(clock), clock.now()
    machine = throttling(calls, "3s", "a")
    workers = [engines(machine, limits={"work": Limit(rate=rate)}, clock=clock) for rate in ("1/day", "1/s", "50/min")]
    start_many(workers[0], "task", "a", 3)
    passing(clock, "500ms", 14, *workers)
    assert [time - began for time in calls.times] == [0, 3000, 4000, 5000]


def test_an_instance_that_waits_for_several_keys_counts_once(engines, clock):
    engine = engines(fan_out(lambda: None), limits={"work": Limit(rate="1/day", per="input")}, clock=clock)
    start_many(engine, "task", "a", 3, items=[1, 2.0, "3"]), start_many(engine, "task", "b", 1, items=["1", 2, 3])
    engine.work(until_idle=True)
    waiting = [each for each in engine.list() if each.status == "active"]
    assert (engine.limits()[0].waiting, sum(each.unfinished_effects for each in waiting)) == (len(waiting), 9)


def test_a_lost_worker_gives_its_keys_share_back_with_its_lease(engines, clock):
    held, options = Held(), {"limits": {"work": Limit(concurrency=1, per=PER_TENANT)}, "clock": clock, "lease": "10s"}
    with working(engines(task(held), **options), grace=0) as lost:
        ids = start_many(lost, "task", "a", 2)
        until(lambda: held.running)
    calls = Calls()
    with working(engines(task(calls), **options)) as engine:
        assert [each.waits_for for id in ids for each in engine.get(id).effects if each.waits_for] == ["limit"]
        clock.advance("10s")
        assert [engine.result(id, 30) for id in ids] == [None, None]
    held.open()


def throttling(calls, retry_after, tenant):
    def work(effect):
        calls(effect)
        if calls.tenants.count(tenant) == 1 and calls.tenants[-1] == tenant:
            raise perdure.Failure("slow down", retry_after=retry_after)

    return task(work, invoke={"retry": False})


def test_retry_after_holds_back_all_under_the_rate_and_costs_no_retry(engines, clock):
    calls, began = Calls(clock), clock.now()
    engine = engines(throttling(calls, "5s", "a"), limits={"work": Limit(rate="1/s")}, clock=clock)
    start_many(engine, "task", "a", 3)
    passing(clock, "1s", 1, engine)
    assert sorted(each.waits_for for it in engine.list() for each in engine.get(it.id).effects) == [
        "limit",
        "limit",
        "retry",
    ]
    passing(clock, "1s", 10, engine)
    assert [time - began for time in calls.times] == [0, 5000, 6000, 7000]
    assert {each.status for each in engine.list()} == {"done"}


def test_retry_after_holds_back_only_its_key_and_at_most_for_an_hour(engines, clock):
    calls = Calls()
    limits = {"work": [Limit(rate="10/s"), Limit(rate="1/s", per=PER_TENANT)]}
    engine = engines(throttling(calls, "30 days", "a"), limits=limits, clock=clock)
    start_many(engine, "task", "a", 2), start_many(engine, "task", "b", 2)
    passing(clock, "1s", 6, engine)
    assert sorted(calls.tenants) == ["a", "b", "b"]
    passing(clock, "1h", 3, engine)
    assert sorted(calls.tenants) == ["a", "a", "b", "b"]


def test_a_call_that_has_missed_its_time_is_given_back_and_costs_no_attempt(engines, clock, monkeypatch):
    attempts, take = [], Slots.take

    def late(slots, commit):
        if commit.claims and not attempts:
            attempts.append("missed")
            clock.advance("900ms")
        take(slots, commit)

    monkeypatch.setattr(Slots, "take", late)
    engine = engines(
        task(lambda effect: attempts.append(effect.attempt)), limits={"work": Limit(rate="1/s")}, clock=clock
    )
    engine.start("task")
    engine.work(until_idle=True)
    assert attempts == ["missed", 1]


def test_an_async_call_whose_time_passes_while_another_blocks_the_loop_is_given_back(engines, clock):
    calls = Calls(clock)

    async def work(effect):
        calls(effect)
        if len(calls.tenants) == 1:
            clock.advance("59m")

    engine = engines(task(work), limits={"work": Limit(rate="1/h", per=PER_TENANT)}, clock=clock, lease="1d")
    for tenant in "abc":
        start_many(engine, "task", tenant, 2)
    engine.work(until_idle=True)
    clock.advance("1m")
    engine.work(until_idle=True)
    assert sorted(calls.tenants) == sorted([*"abc", calls.tenants[0]])


def once(monkeypatch, owner, name, stand_in):
    """`stand_in` takes the place of a method, which it is given, until it returns something other than `None`."""
    real = getattr(owner, name)

    def method(*arguments):
        monkeypatch.setattr(owner, name, real)
        if (result := stand_in(real, *arguments)) is not None:
            return result
        monkeypatch.setattr(owner, name, method)
        return real(*arguments)

    monkeypatch.setattr(owner, name, method)


@pytest.mark.parametrize("mishap", ["freeze", "freeze past the lease", "lost race", "lost reply"])
@pytest.mark.parametrize("per", [None, PER_TENANT])
def test_a_booked_start_that_was_not_used_is_given_back(engines, clock, monkeypatch, mishap, per):
    calls = Calls(clock)
    engine = engines(task(calls), limits={"work": Limit(rate="1/h", per=per)}, clock=clock, lease="10s")
    tenants = ["a", "b", "c"] if per else ["a"]
    for tenant in tenants:
        start_many(engine, "task", tenant, 2)

    def freeze(take, slots, commit):
        if commit.claims:
            clock.advance("2s" if mishap == "freeze" else "1m")
            return take(slots, commit) or True

    def spoil(write, session, changes):
        if any(table == "permits" for change in changes for table, _ in change.added):
            if mishap == "lost race":
                return write(session, [replace(it, base=0) for it in changes])
            write(session, changes)
            raise UnknownOutcomeError("the reply was lost")

    if mishap.startswith("freeze"):
        once(monkeypatch, Slots, "take", freeze)
    else:
        with engine._runtime.store.session() as session:
            once(monkeypatch, type(session), "write", spoil)
    passing(clock, "1m", 3, engine)
    assert sorted(calls.tenants) == tenants
    passing(clock, "1h", 2, engine)
    assert sorted(calls.tenants) == sorted(tenants * 2)


def test_giving_a_start_back_frees_none_that_was_used(engines):
    engine = engines(task(Calls()), limits={"work": Limit(rate="1/min")})
    store, settings = engine._runtime.store, engine._runtime.settings

    def book(*leases):
        with store.session() as session:
            permits = Permits(session, settings, now=0)
            permits.room("work")
            taken = [permits.take("work", "", lease) for lease in leases]
            assert not permits.reserve({"a": taken})
            session.commit()
        return taken[-1]

    def give_back(permit):
        with store.session() as session:
            Pace(unused=set(permit.bookings())).cancel_unused(session)

    give_back(first := book("first"))
    assert book("again").start == first.start
    give_back(first)
    give_back(last := book("used", "last"))
    assert first.start < last.start < book("next").start


def test_what_an_effect_waits_for_is_known_to_a_process_with_no_limits(engines, clock):
    limit, reader = Limit(rate="1/h", per="params.to"), engines(clock=clock)
    entry = [{"type": "mail", "params": {"to": expr("context.tenant")}}, "note"]
    machine = perdure.load({"id": "m", "entry": entry}, actions={"mail": lambda to: None, "note": lambda: None})
    worker = engines(machine, limits={"mail": limit}, clock=clock)
    worker.start("m", "first", {"tenant": "a"})
    assert [each.waits_for for each in reader.get("first").effects] == ["worker", "turn"]
    worker.work(until_idle=True)
    worker.start("m", "second", {"tenant": "a"})
    assert [(each.waits_for, each.limits) for each in reader.get("second").effects] == [
        ("limit", [limit]),
        ("turn", []),
    ]
    assert reader.limits() == [perdure.LimitStatus("mail", [limit], 0, 1, False)]
    reader.pause("second")
    assert [each.waits_for for each in reader.get("second").effects] == ["operator"] * 2
    engines(machine).work(until_idle=True)
    assert reader.limits() == []


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({}, "needs a concurrency or a rate"),
        ({"concurrency": 0}, "whole number from 1"),
        *(({"rate": rate}, "is not a rate") for rate in (5, "5", "0/s", "5/0s", "5/10", "5/month", "-1/s", "5/s/s")),
        ({"concurrency": 1, "per": "account"}, "did you mean context.account?"),
        ({"concurrency": 1, "per": "now"}, "cannot read 'now'"),
        ({"concurrency": 1, "per": len}, "must be an expression as text"),
    ],
)
def test_an_unfit_limit_is_refused(fields, fault):
    with pytest.raises(perdure.DataError, match=re.escape(fault)):
        Limit(**fields)


@pytest.mark.parametrize("per", [None, "1"])
def test_a_worker_that_lacks_a_waiting_chart_offers_the_next_start_to_the_others(engines, per):
    """Their polls are made by hand at given times, so no race decides."""
    limits = {"work": Limit(rate="1/s", per=per)}
    one, other = task(Calls(), "one"), task(Calls(), "other")
    sender = engines(one, other, limits=limits)
    start_many(sender, "one", "a", 1), start_many(sender, "other", "b", 1)
    workers = [(engines(*machines, limits=limits)._runtime, Turns()) for machines in ([one], [other], [one, other])]
    keys = "".join(bound.part_for("1") for bound in sender._runtime.settings.bounds["work"] if per)

    def books(number, now):
        runtime, turns = workers[number]
        catalog, settings = runtime.committer.catalog, runtime.settings
        with runtime.store.session() as session:
            serves = partial(ServedDefinitions(catalog, settings).serves, session)
            lanes.poll_for(session, session.survey(), catalog, settings, turns, serves)
            permits = Permits(session, settings, turns.pace, now=now)
            if not permits.room("work", keys):
                return None
            permit = permits.take("work", keys, str(now))
            assert not permits.reserve({"a": [permit]})
            session.commit()
            return permit.start // 1000

    assert books(0, 1000) == 1000
    assert [books(number, 1900) for number in (0, 1, 0, 1)] == [None, 2050, None, None]
    assert [books(number, 2950) for number in (1, 0)] == [None, 3100]
    # Nobody takes this offer, and the start is no later for that.
    assert books(0, 4140) == 4150
    # A worker that has every chart takes an offer, and makes none.
    assert books(2, 5050) == 5200
    assert [books(number, 6100) for number in range(3)] == [None] * 3


@pytest.mark.parametrize("per", [None, "1"])
def test_a_lost_workers_share_comes_back_though_no_other_has_its_chart(engines, clock, per):
    held, calls, limits = Held(), Calls(), {"work": Limit(concurrency=1, per=per)}
    lost = engines(task(held, "one"), limits=limits, clock=clock)
    other = engines(task(calls, "other"), limits=limits, clock=clock)
    start_many(lost, "one", "a", 1)
    with working(lost, grace=0):
        until(lambda: held.running)
    held.open(), start_many(other, "other", "b", 1)
    with working(other):
        until(lambda: other.get("b-0").effects[0].waits_for == "limit")
        clock.advance("61s")
        assert other.result("b-0", 30) is None and other.limits()[0].running == 0
