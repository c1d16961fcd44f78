import pytest

import perdure
from perdure import Migration
from perdure.engine.queries import listing
from perdure.engine.queries.listing import outlines
from tests.engine.charts import counter
from tests.versions.charts import MIGRATION, first, second


def parent(version, **actors):
    busy = {"on": {"LEAVE": "idle"}, **({"invoke": {"src": "job", "onDone": "idle"}} if actors else {})}
    states = {"busy": busy, "idle": {"on": {"END": "ended"}}, "ended": {"type": "final"}}
    return perdure.load({"id": "parent", "version": version, "initial": "busy", "states": states}, actors=actors)


@pytest.fixture
def old(engines):
    engine = engines(parent("1", job=counter()))
    engine.start("parent", "p")
    engine.work(until_idle=True)
    return engine


def test_a_migration_does_not_lose_a_childs_pending_stop(engines, old):
    old.send("p", "LEAVE")
    assert "cannot be stopped" in engines(parent("2")).migrate("parent").problems["p"][0]


def test_a_running_child_does_not_become_a_function(engines, old):
    assert "child" in engines(parent("2", job=lambda: None)).migrate("parent").problems["p"][0]


def test_a_dry_run_finds_the_waiting_event_that_the_migration_would_refuse(engines):
    engines(first()).enqueue("o", "NOTE", start="order")
    new, migration = engines(second()), Migration(events={"NOTE": {"type": {"@expr": "event.missing"}}})
    assert new.migrate("order", migration, dry_run=True).problems == new.migrate("order", migration).problems != {}
    assert new.migrate("order", MIGRATION).passed == 1


def test_a_purged_id_starts_again_with_a_new_child(old):
    old.send_many([("p", "LEAVE"), ("p", "END")])
    old.work(until_idle=True)
    old.purge(0, chart="parent")
    assert old.start("parent", "p").created
    old.work(until_idle=True)
    assert [each.status for each in old.list(parent="p")] == ["active"]


@pytest.mark.parametrize("filters", [{"limit": 1}, {"status": "done"}, {"chart": "parent", "status": "done"}])
def test_cancelling_in_bulk_does_not_widen_its_filters(old, filters):
    with pytest.raises(perdure.UsageError):
        old.cancel_many(**filters)
    assert old.get("p").status == "active"


def test_cancelling_in_bulk_spares_an_instance_that_has_moved_on(old, monkeypatch):
    def overtaken(selection, after):
        found = outlines(selection, after)
        old.send("p", "LEAVE")
        return found

    monkeypatch.setattr(listing, "outlines", overtaken)
    assert (old.cancel_many(state="busy").passed, old.get("p").status) == (0, "active")


def test_cancelling_a_version_spares_an_instance_that_was_migrated_meanwhile(engines, old, monkeypatch):
    def overtaken(selection, after):
        found = outlines(selection, after)
        engines(parent("2", job=counter())).migrate("parent")
        return found

    monkeypatch.setattr(listing, "outlines", overtaken)
    assert old.cancel_many(chart="parent", version="1").passed == 0
    assert (old.get("p").chart_version, old.get("p").status) == ("2", "active")


def test_a_page_is_full_although_an_instance_moves_while_it_is_read(engines, clock, monkeypatch):
    reader, writer = engines(parent("1"), clock=clock), engines(parent("1"), clock=clock)
    for id in "abcd":
        writer.start("parent", id)
    with reader._runtime.store.session() as session:
        kind = type(session)
    load = kind.load

    def overtaken(session, ids):
        monkeypatch.undo()
        writer.send("d", "LEAVE")
        return load(session, ids)

    monkeypatch.setattr(kind, "load", overtaken)
    assert [each.id for each in reader.list(state="busy", limit=2)] == ["c", "b"]


def test_a_migration_to_a_lower_version_warns_once(engines, caplog):
    nine, ten = engines(parent("9")), engines(parent("10"))
    for id in "ab":
        nine.start("parent", id)
    assert ten.migrate("parent").passed == nine.migrate("parent", dry_run=True).passed == 2
    assert caplog.messages == []
    assert nine.migrate("parent").passed == 2
    assert caplog.messages == ["Instances of chart 'parent' were moved from version '10' to the lower version '9'"]


def test_a_rebuild_does_not_rewind_to_a_journal_that_lost_its_end(old):
    old.send("p", "LEAVE")
    with old._runtime.store.session() as session:
        session.query("DELETE FROM {p}journal WHERE instance = 'p' AND version = 2")
    assert (list(old.rebuild("p").problems), old.get("p").state) == (["p"], "idle")


def test_a_rollback_does_not_send_a_delayed_event_twice(engines, clock):
    later = {"type": "@perdure.send", "event": "ADD", "to": {"instance": "c"}, "delay": "1h"}
    engine = engines(perdure.load({"id": "sender", "entry": later}), counter(), clock=clock)
    engine.start("counter", "c")
    engine.start("sender", "s")
    assert len(engine.rollback("s", 1).timers) == 1
    clock.advance("2h")
    engine.work(until_idle=True)
    engine.rollback("s", 1)
    engine.work(until_idle=True)
    assert (engine.get("c").context["n"], engine.verify().problems) == (1, {})


def test_a_chart_that_the_database_does_not_know_is_pointed_out(engines, old, caplog):
    assert (
        engines(perdure.load({"id": "parent-v2", "states": ["idle"], "transitions": []})).migrate("parent-v2").passed
        == 0
    )
    assert "no instance of chart 'parent-v2'; did you mean 'parent'?" in caplog.text
