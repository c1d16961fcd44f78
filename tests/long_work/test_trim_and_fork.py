"""Dropping the beginning of a journal, and starting an instance from the middle of one."""

import pytest

import perdure
from perdure.engine.admin import retention
from perdure.web import create_app
from tests.engine.charts import Flaky, counter, job
from tests.web.serving import serving


@pytest.fixture
def counted(engines, clock):
    """Version 1 + n has counted to n, n minutes after the start."""
    engine = engines(counter(), clock=clock)
    engine.start("counter", "c")
    for number in range(120):
        clock.advance("1 min")
        engine.send("c", "ADD", event_id=f"e{number}")
    return engine


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"keep": 10}, 112),
        ({"older_than": "90 min"}, 31),
        ({"keep": 50, "older_than": "10 min"}, 72),
        ({"keep": 1}, 121),
    ],
)
def test_all_that_is_left_of_a_trimmed_journal_still_works(counted, monkeypatch, options, first):
    monkeypatch.setattr(retention, "_TRIMMED_AT_ONCE", 45)
    assert (counted.trim(chart="other", **options), counted.trim(**options), counted.trim("c", **options)) == (
        0,
        first - 1,
        0,
    )
    assert [each.version for each in counted.history("c")] == list(range(first, 122))
    assert [each.data.version for each in counted.stream("c", timeout=0)] == list(range(first, 122))
    assert counted.snapshot_at("c", first).context["n"] == counted.fork("c", at=first).context["n"] == first - 1
    for call in (counted.snapshot_at, counted.rollback, lambda id, at: counted.fork(id, at=at)):
        with pytest.raises(perdure.UsageError, match=f"trimmed to version {first}"):
            call("c", first - 1)
    with pytest.raises(perdure.ConflictError, match=f"trimmed to version {first}"):
        next(counted.stream("c", first - 2))
    assert counted.send("c", "ADD", event_id="e0").outcome == "duplicate"
    assert counted.rollback("c", first).context["n"] == first - 1
    assert not counted.verify().problems and not counted.rebuild().repaired
    report = counted.migrate(counter(["noop"], noop=lambda: None), dry_run=True, replay=True)
    assert report.passed == 2


def test_event_ids_are_forgotten_only_on_request_and_only_with_their_entries(counted):
    counted.trim("c", keep=2, forget_event_ids=True)
    assert [counted.send("c", "ADD", event_id=id).outcome for id in ("e118", "e117")] == ["duplicate", "applied"]
    with pytest.raises(perdure.UsageError, match="older_than, keep or both"):
        counted.trim()


def test_a_fork_repeats_no_effect_and_goes_its_own_way(engines):
    action = Flaky(0)
    engine = engines(counter(["act"], act=action))
    engine.start("counter", "c")
    engine.send_many([perdure.Message("c", {"type": "ADD", "tag": "x" * 900_000}, f"e{n}") for n in range(4)])
    fork = engine.fork("c", at=4, id="f")
    assert (fork.created, fork.version, fork.context["n"], fork.effects) == (True, 1, 3, [])
    assert engine.send("f", "ADD", event_id="e0").snapshot.context["n"] == 4
    assert not engine.fork("c", id="f").created
    engine.work(until_idle=True)
    assert len(action.attempts) == len(action.keys) == 5 and not engine.verify().problems
    assert engine.history("f")[0].event == {"type": "perdure.fork", "from": "c", "at": 4, "fields": {}}
    with pytest.raises(perdure.UsageError, match="versions 1 to 5"):
        engine.fork("c", at=6)


@pytest.mark.parametrize("is_child", [False, True])
def test_an_actor_that_ran_then_is_started_again_only_on_request(engines, is_child):
    work = Flaky(0)
    engine = engines(job(job(work, "inner") if is_child else work))
    engine.start("job", "j")
    engine.work(until_idle=True)
    with pytest.raises(perdure.UsageError, match="restart_actors"):
        engine.fork("j", at=1, id="f")
    engine.fork("j", at=1, id="f", restart_actors=True), engine.fork("f", at=1, id="g", restart_actors=True)
    engine.work(until_idle=True)
    assert (engine.result("f"), engine.result("g"), len(work.keys)) == ("ok", "ok", 3)
    assert engine.fork("j").output == "ok" and not engine.verify().problems


def test_timers_keep_their_deadlines_and_keys_are_not_shared(engines, clock):
    remind = {"type": "@perdure.send", "to": {"instance": "c"}, "event": {"type": "ADD"}, "delay": "30 min"}
    inner = {"initial": "x", "states": {"x": {}}, "entry": remind, "after": {"1h": "late"}}
    keys = {"correlation_keys": {"ref": "context.ref"}, "index": {"ref": "context.ref"}}
    chart = {"id": "claim", "initial": "open", "states": {"open": inner, "late": {}}, **keys}
    engine = engines(perdure.load(chart), counter(), clock=clock)
    engine.start("counter", "c"), engine.start("claim", "a", {"ref": "R-1"})
    clock.advance("10 min")
    with pytest.raises(perdure.KeyTakenError):
        engine.fork("a", id="b")
    engine.fork("a", id="b", fields={"ref": "R-2"})
    assert engine.get(perdure.Key("claim", "ref", "R-2")).id == "b"
    assert [each.id for each in engine.list(chart="claim", state="open", where={"ref": "R-2"})] == ["b"]
    clock.advance("50 min")
    engine.work(until_idle=True)
    assert (engine.get("b").state, engine.get("c").context["n"]) == ("late", 1) and not engine.verify().problems


def test_the_inspector_says_that_a_journal_was_trimmed(counted):
    counted.trim(keep=3)
    with serving(create_app(counted)) as client:
        page = client.get("/ui/instances/c?step=119").text
    assert "Earlier steps have been trimmed" in page and "the change is not known" in page and "upto=118" not in page
