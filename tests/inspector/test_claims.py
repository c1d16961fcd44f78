"""The pages do what they said they would, and say only what happened. The store does not matter to these."""

import re
import sqlite3
from contextlib import closing

import pytest

import perdure
from perdure.engine.queries import traffic
from perdure.web import create_app
from perdure.web.inspector import bulk
from perdure.web.inspector.incidents import letters_cause
from tests.inspector.depot import Depot, send
from tests.inspector.shop import CHART, SHOP, charge
from tests.inspector.test_pages import OWN, text


@pytest.fixture
def engine(tmp_path, clock):
    machines, retry = [Depot().machine, SHOP], perdure.Retry(max_retries=0)
    with perdure.Engine(f"sqlite:///{tmp_path}/claims.db", machines, clock=clock, retry=retry) as engine:
        yield engine


@pytest.fixture
def client(engine, serve):
    client = serve(create_app(engine))
    client.headers.update(OWN)
    client.follow_redirects = True
    return client


def hidden(page):
    return dict(re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', page.text))


def test_a_bulk_action_touches_only_what_it_counted_and_only_once(engine, client, clock):
    def form(path):
        shown = client.get(f"/ui/bulk/instances/{path}")
        clock.advance("1m")
        return shown.url, lambda: text(client.post(shown.url, data=hidden(shown)))

    engine.start("depot", "old"), engine.start("depot", "edited"), clock.advance("1m"), engine.start("depot", "young")
    _, submit = form("cancel?older_than=30s")
    engine.send("edited", {"type": "NOTE", "note": 1})
    assert re.search("Cancelled 1 of 2 instances .* 1 had changed .* since the count: 2 instances", submit())
    assert [each.id for each in engine.list(status="stopped")] == ["old"]

    engine.pause("edited")
    _, submit = form("resume?paused=true")
    engine.pause("young")
    assert re.search("Resumed 1 of 1 instance .* since the count: 1 instance", submit()) and engine.get("young").paused

    send(engine, "MAIL", "a", "b")
    address, submit = form("retry")
    assert "Retried 2 of 2" in submit()
    engine.work(until_idle=True)
    assert re.search("Already done .* retried 2 instances then", submit()) and len(engine.audit("a")) == 1
    after_login = client.post(address.copy_add_param("review", 1), data={"total": 2, "counted_at": 1})
    for again in client.get(address), after_login:
        assert re.search("Already sent .* has changed 2 instances. If its page was left before", text(again))
    for blank in "older_than", "search":
        assert "Choose a filter" in text(client.get("/ui/bulk/instances/cancel", params={blank: " "}), 422)


def test_a_bulk_cancel_takes_a_parent_to_which_it_has_given_an_incident(engine, client, clock, monkeypatch):
    monkeypatch.setattr(bulk, "PAGE", 3), monkeypatch.setattr(bulk, "SECONDS_A_REQUEST", 0)
    engine.start("depot", "p"), engine.send("p", "SPLIT"), clock.advance("1m"), engine.work(until_idle=True)
    shown = client.get("/ui/bulk/instances/cancel?status=active")
    address, _ = shown.url, clock.advance("1m")
    shown = client.post(address, data=hidden(shown))
    engine.work(until_idle=True)
    assert engine.get("p").incident.error["type"] == "InstanceCancelledError"
    assert "Cancelled 4 of 4" in text(client.post(address, data=hidden(shown)))


def test_what_the_other_click_did_is_not_said_to_be_left_alone(engine, client, clock, monkeypatch):
    def change_twice(self, *arguments):
        change(self, *arguments)
        return change(self, *arguments)

    change = bulk._Instances.change
    monkeypatch.setattr(bulk._Instances, "change", change_twice)
    send(engine, "MAIL", "a", "b")
    shown, _ = client.get("/ui/bulk/instances/retry"), clock.advance("1m")
    result = text(client.post(shown.url, data=hidden(shown)))
    assert "Retried 2 of 2" in result and "alone" not in result


def test_skipping_a_timer_warns_that_it_may_be_the_only_way_out(engine, client, clock, tmp_path):
    states = {"a": {"after": {"1s": {"guard": "broken", "target": "b"}}}, "b": {"type": "final"}}
    timed = perdure.load({"id": "timed", "initial": "a", "states": states}, guards={"broken": lambda: 1 / 0})
    with perdure.Engine(f"sqlite:///{tmp_path}/claims.db", [timed], clock=clock) as other:
        other.start("timed", "t"), clock.advance("1s"), other.work(until_idle=True)
    assert "stays active for ever" in text(client.get("/ui/instances/t/confirm/skip"))


def test_the_forms_of_the_first_release_work(engine, client):
    send(engine, "MAIL", "a")
    assert client.post("/ui/instances/a/retry?back=incidents").url.path == "/ui/incidents"
    for verb in "pause", "resume":
        assert f"{verb.title()}d." in text(client.post(f"/ui/instances/a/{verb}"))
    assert [each.action for each in engine.audit()] == ["resume", "pause", "retry"]
    for id in "bc":
        engine.start("shop", id)
        for type in "HOLD", "HOLD", "NONE":
            text(client.post(f"/ui/instances/{id}/confirm/send", data={"type": type, "key": f"inspector {type}"}))
        assert [each.outcome for each in engine.history(id)[1:]] == ["applied", "ignored"]


def test_effects_without_notes_are_told_by_the_journal(engine, client, clock, tmp_path):
    send(engine, "MAIL", "skipped", "dropped")
    engine.skip("skipped"), engine.cancel("dropped"), engine.work(until_idle=True)
    with closing(sqlite3.connect(tmp_path / "claims.db")) as database, database:
        database.execute("DELETE FROM perdure_notes")
        database.execute("UPDATE perdure_migrations SET applied_at = ?", [clock.now() + 1])
    assert "log Done mail Skipped fax Held" in text(client.get("/ui/instances/skipped"))
    assert "log Done mail Discarded fax Discarded" in text(client.get("/ui/instances/dropped"))


def test_a_dead_letter_of_an_ended_instance_is_not_said_to_be_handed_over(engine, client):
    engine.start("depot", "a"), engine.enqueue("a", {"type": "NOTE", "bad": 1}), engine.work(until_idle=True)
    engine.send("a", "SHIP")
    address = f"/ui/dead-letters/{engine.dead_letters()[0].id}/retry"
    assert "would ignore the event" in text(client.get(address))
    cause = letters_cause(engine.dead_letters()[0])
    result = client.post(f"/ui/bulk/dead-letters/retry?cause={cause}", data={"total": 1, "counted_at": 10**15})
    assert re.search("Retried 0 of 1 .* has ended", text(result))
    assert "so the event is ignored" in text(client.post(address))


def test_a_charts_page_marks_capped_moves_and_takes_any_name_of_a_version(engine, client, monkeypatch, tmp_path):
    monkeypatch.setattr(traffic, "MAX_INSTANCES", 3)
    engine.send_many(perdure.Message(f"o{n}", "HOLD", start="shop") for n in range(5))
    shown = client.get("/ui/charts/shop")
    assert "held.review 3+" in text(shown) and ">3+</text>" in shown.text
    other = perdure.load({**CHART, "version": "2"}, actors={"charge": charge})
    with perdure.Engine(f"sqlite:///{tmp_path}/claims.db", [other]) as newer:
        newer.start("shop", "new")
    for name in "2", other.hash[:8]:
        assert f'{other.hash}" aria-current' in client.get("/ui/charts/shop", params={"version": name}).text
    assert "no such version" in text(client.get("/ui/charts/shop?version=3"), 404)
