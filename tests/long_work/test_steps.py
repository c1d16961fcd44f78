"""Steps inside a function."""

import asyncio
import dataclasses
import io
import pickle
from decimal import Decimal

import pytest

import perdure
from perdure import EffectInfo
from perdure.engine.instance import steps
from perdure.testing import Simulator
from tests.engine.charts import Gate, expr, job
from tests.waiting import until, working


def stored(engine):
    engine.export_to(text := io.StringIO())
    return text.getvalue()


@dataclasses.dataclass
class Quote:
    total: Decimal


class Pipeline:
    """Three steps, after the second of which it fails a number of times."""

    def __init__(self, failures=1):
        self.failures, self.calls, self.seen = failures, [], []

    def call(self, name, effect) -> Quote:
        self.calls.append((name, effect.idempotency_key))
        return Quote(Decimal("1.10") * len(self.calls))

    def __call__(self, effect):
        # The order changes between attempts, as it may after a deploy.
        self.seen.append({name: effect.step(name, self.call, name) for name in ("a", "b")[:: (-1) ** effect.attempt]})
        if len(self.seen) <= self.failures:
            raise RuntimeError("down")
        return effect.step("c", self.call, "c")


def action_chart(work, **more):
    entry = [*more, "work"]
    return perdure.load(
        {"id": "job", "initial": "a", "states": {"a": {"entry": entry}}}, actions={"work": work, **more}
    )


@pytest.mark.parametrize("chart", [job, action_chart, lambda work: action_chart(work, first=lambda: None)])
def test_a_retry_repeats_no_step_and_the_steps_go_with_the_work(engines, chart):
    engine = engines(chart(work := Pipeline()))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert [name for name, _ in work.calls] == ["b", "a", "c"] and len({key for _, key in work.calls}) == 3
    assert work.seen == [{"b": Quote(Decimal("1.10")), "a": Quote(Decimal("2.20"))}] * 2
    assert not engine.get("j").effects and '"pages"' not in stored(engine)


def test_the_simulator_keeps_steps_between_attempts():
    simulator = Simulator(job(work := Pipeline()))
    assert simulator.advance("1 min").output == {"total": "3.30"} and len(work.calls) == 3


@pytest.mark.parametrize("chart", [lambda work: job(work, handled=False), action_chart], ids=["actor", "action"])
@pytest.mark.parametrize("remedy", ["retry", "skip", "cancel"])
def test_steps_outlast_an_incident_and_an_export(engines, tmp_path, chart, remedy):
    engine = engines(machine := chart(work := Pipeline(failures=3)))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert engine.get("j").incident and engine.get("j").effects[0].steps == ["b", "a"]
    with perdure.Engine(tmp_path / "other.db", [machine]) as other:
        other.import_from(io.StringIO(stored(engine)))
        getattr(other, remedy)("j")
        other.work(until_idle=True)
        assert len(work.calls) == 2 + (remedy == "retry") and '"pages"' not in stored(other)


def test_the_items_of_a_wide_fan_out_keep_their_own_steps(engines):
    calls = []

    def work(input, effect):
        found = effect.step("double", lambda: calls.append(input) or 2 * input)
        if effect.attempt == 1:
            raise RuntimeError("down")
        return found

    engine = engines(job(work, each="range(200)", input=expr("item")))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert engine.result("j") == list(range(0, 400, 2)) and sorted(calls) == list(range(200))
    assert '"spool":"steps' not in stored(engine)


def test_async_steps_run_side_by_side_and_nest(engines):
    calls = []

    async def inner(name, effect):
        calls.append((name, effect.idempotency_key))

    async def outer(name, effect):
        await effect.astep("inner", inner, name)
        return await effect.astep("plain", str.upper, name)

    async def work(effect):
        found = await asyncio.gather(*(effect.astep(name, outer, name) for name in "xy"))
        if effect.attempt == 1:
            raise RuntimeError("down")
        return found

    engine = engines(job(work))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert engine.result("j") == ["X", "Y"] and len(calls) == len({key for _, key in calls}) == 2


@pytest.mark.parametrize("fate", ["lease", "time limit", "erasure"])
def test_an_attempt_that_is_over_can_store_no_step(engines, clock, fate):
    gate, errors = Gate(), []

    def work(effect):
        if effect.attempt > 1:
            return effect.step("slow", lambda: "second")
        for name in ("slow", "next"):
            try:
                effect.step(name, gate)
            except perdure.ConflictError as error:
                errors.append(error)

    machine = job(work, **{"retry": {"timeout": "300ms"}} if fate == "time limit" else {})
    first, other = engines(machine, clock=clock), engines(machine, clock=clock)
    first.start("job", "j")
    with working(first):
        until(lambda: gate.calls)
        if fate == "lease":
            slots = first._runtime.worker.slots
            first._runtime.worker.renew, slots.free_slots = lambda *_: None, lambda: 0  # as if it were frozen
            until(lambda: not any(each.is_renewing for each in list(slots.jobs.values())))
            slots.renewed = ()
            clock.advance("1 min")
            with working(other):
                until(lambda: other.get("j").output)
        elif fate == "erasure":
            other.erase("j")
        else:
            other.result("j", 30)
        gate.opened.set()
        until(lambda: len(errors) == 2)
    assert len(gate.calls) == 1 and '"pages"' not in stored(other)
    assert fate == "erasure" or other.result("j") == "second"


def test_misuse_is_named_and_an_unfit_result_is_not_retried():
    effect = EffectInfo("0:0", "key")

    async def later(): ...

    assert effect.step("once", lambda: Decimal(1)) == "1"
    for name, function, words in [
        ("once", int, "name of its own"),
        ("", int, "must be text"),
        ("a", 1, "needs a function"),
        ("a", later, "astep"),
    ]:
        with pytest.raises(perdure.UsageError, match=words):
            effect.step(name, function)
    with pytest.raises(perdure.Failure, match="step 'b' is a set") as raised:
        effect.step("b", lambda: {1})
    assert not raised.value.retry and effect.step("b", int) == 0


def test_the_number_of_steps_has_a_limit(engines, monkeypatch):
    monkeypatch.setattr(steps, "MAX_STEPS", 3)
    engine = engines(job(lambda effect: [effect.step(str(each), int) for each in range(4)]))
    engine.start("job", "j")
    engine.work(until_idle=True)
    assert "may have 3 steps" in engine.result("j")["message"]


def test_an_effect_is_still_plain_data_and_a_copy_keeps_no_steps():
    effect = EffectInfo("0:0", "key")
    assert list(dataclasses.asdict(effect)) == ["id", "idempotency_key", "attempt", "instance_id", "cancelled"]
    copy = pickle.loads(pickle.dumps(effect))
    assert copy == effect
    with pytest.raises(perdure.PerdureError, match="cannot be stored here"):
        copy.step("a", int)


def test_a_result_is_read_as_its_annotation_says_and_a_step_gets_its_effect_in_any_place():
    def pages(info: EffectInfo, number) -> dict[int, set[str]]:
        return {number: {info.idempotency_key[:4]}}

    def wrong() -> list[int]:
        return ["a"]

    effect = EffectInfo("0:0", "key")
    assert effect.step("a", pages, 1) == effect.step("b", pages, number=1) == {1: {"key:"}}
    assert effect.step("c", pages, effect, 1) == {1: {"key"}}
    assert effect.step("class", Quote, Decimal(1)) == Quote(Decimal(1))
    assert effect.step("own", lambda image, effect: effect, "cat", "sepia") == "sepia"
    with pytest.raises(perdure.Failure, match="does not fit"):
        effect.step("d", wrong)


def test_an_actor_that_is_stopped_begins_no_step_and_reports_nothing_more(engines):
    gate, later = Gate(), []

    def work(effect):
        effect.step("first", gate)
        effect.progress("unwanted")
        effect.step("second", later.append, 1)

    engine = engines(job(work))
    engine.start("job", "j")
    with working(engine):
        until(lambda: gate.calls)
        engines().send("j", "ABORT")
        until(lambda: gate.calls[0].cancelled)
        gate.opened.set()
        until(lambda: not engine.get("j").effects)
    assert not later and not list(engine.stream("j", kinds=["progress"], timeout=0))
