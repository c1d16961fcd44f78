import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import perdure
from perdure import Message, Migration
from tests.engine.charts import Flaky, Gate, counter
from tests.versions.charts import MIGRATION, first, second, with_child
from tests.waiting import until, working


def test_a_waiting_instance_runs_on_its_own_version_with_todays_functions(engines):
    mailed, old = [], engines(first())
    old.send("old", "PAY", start="order")
    old.work(until_idle=True)
    new = engines(second(mail=lambda effect: mailed.append(effect.instance_id)))
    new.send("new", "PAY", start="order")
    new.work(until_idle=True)
    assert [(new.get(id).chart_version, new.get(id).state) for id in ("old", "new")] == [
        ("1", "review"),
        ("2", "quick_review"),
    ]
    assert new.send("old", "APPROVE").outcome == "applied"
    new.work(until_idle=True)
    assert mailed == ["old"]


def renamed_action(version, name, function):
    return perdure.load({"id": "m", "version": version, "entry": name}, actions={name: function})


def test_a_definition_whose_function_is_gone_waits_and_runs_once_its_machine_is_given(engines, caplog):
    ran = []
    old, new = renamed_action("1", "a", lambda: ran.append(1)), renamed_action("2", "b", lambda: ran.append(2))
    engines(old).start("m", "old")
    engines(new).work(until_idle=True)
    assert (ran, "needs other functions" in caplog.text, engines().get("old").due_at is None) == ([], True, False)
    assert "has yet to call 'a'" in engines().migrate(new, dry_run=True).problems["old"][0]
    both = engines(new, old)
    both.work(until_idle=True)
    assert (ran, both.start("m").chart_version) == ([1], "2")


def test_a_running_function_finishes_across_a_migration_once(engines):
    gate = Gate()
    with working(engines(first(charge=gate), lease="600ms")) as old:
        old.send("o", "PAY", start="order")
        until(lambda: gate.calls)
        with working(engines(second(charge=gate))) as new:
            assert new.migrate("order", MIGRATION).passed == 1
            renewed = {new.get("o").due_at}
            until(lambda: renewed.add(new.get("o").due_at) or len(renewed) > 4)
            gate.opened.set()
            until(lambda: new.get("o").state == "quick_review")
    assert (len(gate.calls), new.verify().problems) == (1, {})


def test_an_incident_survives_a_migration_and_is_retried_on_the_new_chart(engines):
    charge = Flaky()
    old, new = engines(first(charge=charge)), engines(second(charge=charge))
    old.send("o", "PAY", start="order")
    old.work(until_idle=True)
    new.migrate("order", MIGRATION)
    charge.mend()
    new.retry("o")
    new.work(until_idle=True)
    assert (new.get("o").state, len(charge.keys)) == ("quick_review", 1)


@pytest.mark.parametrize("ending", ["child", "parent"])
def test_a_child_stays_with_its_migrated_parent(engines, ending):
    old, new = map(engines, with_child())
    old.send("o", "PAY", start="order")
    old.work(until_idle=True)
    new.migrate("order", MIGRATION)
    child = new.list(parent="o")[0].id
    new.send(child, "CLOSE") if ending == "child" else new.cancel("o")
    new.work(until_idle=True)
    assert (new.get("o").state, new.get(child).status) == (
        ("quick_review", "done") if ending == "child" else ("charging", "stopped")
    )


def test_waiting_and_later_events_are_adapted(engines):
    def version(number, event):
        add = {"context": {"n": {"@expr": "context.n + 1"}}}
        return perdure.load({"id": "m", "version": number, "context": {"n": 0}, "on": {event: add}})

    migration = Migration(events={"OLD": "NEW"})
    old, new = engines(version("1", "OLD")), engines(version("2", "NEW"), adapters={"m": migration})
    old.start("m", "m")
    assert new.send("m", "OLD").outcome == "applied"
    old.send_many([("m", "OLD")] * 100, queued=True)
    assert new.migrate("m", dry_run=True, replay=True).divergences == {}
    new.migrate("m", migration)
    engines().enqueue("m", "OLD")
    new.work(until_idle=True)
    assert (new.get("m").context, new.history("m")[-1].event) == ({"n": 102}, {"type": "NEW"})


def test_a_replay_shows_where_journals_go_another_way(engines, clock):
    old = engines(first(), clock=clock)
    for id, cents in (("small", 1), ("large", 900)):
        old.send(id, "PAY", start="order", input={"cents": cents})
    old.work(until_idle=True)
    old.send("small", "APPROVE")
    report = engines().migrate(second(), MIGRATION, dry_run=True, replay=True)
    assert (report.passed, list(report.divergences)) == (2, ["large"])
    assert (
        "version 3" in report.divergences["large"]
        and "'quick_review', not to 'full_review'" in report.divergences["large"]
    )
    assert old.get("large").chart_version == "1"


def test_a_replay_gives_guards_their_recorded_answers(engines):
    answers = iter([True, False, True])
    engines(counter(guard=lambda: next(answers))).send_many([Message("c", "ADD", start="counter")] * 3)
    document = counter(guard=lambda: True).chart.document
    same = perdure.load({**document, "version": "2"})
    assert engines().migrate(same, dry_run=True, replay=True) == perdure.Report(passed=1)
    stricter = perdure.load({**document, "states": {"open": {"on": {"ADD": {"guard": "other"}}}}})
    assert "no answer for 'other'" in engines().migrate(stricter, dry_run=True, replay=True).divergences["c"]


def test_a_long_loop_meets_no_limit_and_any_version_is_near_a_checkpoint(engines):
    chart = {"id": "m", "context": {"n": 0}, "on": {"ADD": {"context": {"n": {"@expr": "context.n + 1"}}}}}
    engine = engines(perdure.load(chart))
    engine.start("m", "m")
    assert engine.send_many([("m", "ADD")] * 60_000)[-1].version == 60_001
    with engine._runtime.store.session() as session:
        assert len(session.load(["m"])[1][0].frame) < 10
        session.query("DELETE FROM {p}journal WHERE version < 59900")
    assert engine.snapshot_at("m", 59_950).context == {"n": 59_949}


MIGRATOR = """
import sys, perdure
from tests.versions.charts import MIGRATION, second
engine = perdure.Engine(sys.argv[1], [second()])
engine.migrate("order", MIGRATION, progress=lambda done, total: print(done, flush=True))
"""


@pytest.mark.long
def test_ten_thousand_live_instances_are_checked_and_migrated_through_a_kill_under_traffic(url, engines):
    ids = [f"o{number}" for number in range(10_000)]
    opened, paying, review, packing = (ids[start::4] for start in range(4))
    old = engines(first())
    old.send_many(Message(id, "NOTE", start="order", input={"cents": number % 1000}) for number, id in enumerate(ids))
    old.send_many((id, "PAY") for id in review + packing)
    old.work(until_idle=True)
    old.send_many([*((id, "APPROVE") for id in packing), *((id, "PAY") for id in paying)])
    deadlines = {each.id: [timer.due for timer in each.timers] for each in old.list(limit=len(ids))}

    checked = engines().migrate(second(), dry_run=True)
    assert (set(checked.problems), checked.passed) == ({*paying, *review}, 5000)
    assert engines().migrate(second(), MIGRATION, dry_run=True) == perdure.Report(passed=10_000)

    command = [sys.executable, "-c", MIGRATOR, url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as migrator:
        assert any(int(line) >= 4000 for line in migrator.stdout)
        migrator.kill()
    gate, in_order, batches = Gate(), sorted(ids), []
    gate.patience = 300  # It stays shut while 6,000 instances are migrated and all are listed.

    def send_traffic(done, total):
        """While a page is migrated, events go to instances in it, just before it and just after it."""
        position = len(ids) - total + done
        some = in_order[max(position - 200, 0) : position + 400 : 6]
        batches.append((some, sender.submit(old.send_many, [(id, "NOTE") for id in some])))

    with working(engines(second(charge=gate))) as new:
        with ThreadPoolExecutor(1) as sender:
            report = new.migrate("order", MIGRATION, progress=send_traffic)
        noted = [id for some, sent in batches for id, it in zip(some, sent.result(), strict=True) if not it.error]
        assert 0 < report.passed <= 6000 and not report.problems and noted
        found = new.list(limit=len(ids))
        assert {each.id: [timer.due for timer in each.timers] for each in found} == deadlines
        assert {each.chart_version for each in found} == {"2"}
        assert {each.id for each in found if each.state == "full_review"} == {
            id for id in review if int(id[1:]) % 1000 >= 500
        }
        gate.opened.set()
        new.send_many((id, "PAY") for id in opened)
    new.work(until_idle=True)
    new.send_many([*((id, "APPROVE") for id in opened + paying + review), *((id, "SHIP") for id in ids)])
    new.work(until_idle=True)
    outputs = {each.id: each.output for each in new.list(state="shipped", limit=len(ids))}
    assert [outputs[id]["total"]["cents"] for id in ids] == [number % 1000 for number in range(len(ids))]
    assert sum(each["notes"] for each in outputs.values()) == len(ids) + len(noted)
    assert new.verify() == perdure.Report(passed=10_000)
