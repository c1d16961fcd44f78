"""What needs no browser."""

import html
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import perdure
from perdure.engine.queries import selection, timeline
from perdure.engine.store import counts
from perdure.web import create_app, guard
from tests.inspector.depot import Depot, send
from tests.inspector.shop import CHART, SHOP, charge, fail

OWN = {"Sec-Fetch-Site": "same-origin"}


def text(response, status=200):
    assert response.status_code == status, response.text
    assert "default-src 'none'" in response.headers["content-security-policy"]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def follow(client, response, label):
    return client.get(html.unescape(re.search(f'href="([^"]*)"[^>]*>{label}<', response.text)[1]))


def test_counts_and_filters_on_every_store(engines, serve, clock, monkeypatch):
    monkeypatch.setattr(counts, "MAX_COUNT", 3)
    monkeypatch.setattr(selection, "MAX_PREFIX_MATCHES", 4)
    old = engines(SHOP, clock=clock)
    for id in "a%1", "a_2", "ab", "a😀", "gone":
        old.start("shop", id)
    old.cancel("gone")
    clock.advance("5m")
    new = engines(perdure.load({**CHART, "version": "2"}, actors={"charge": charge}), clock=clock)
    new.send_later("nobody", "PAY", after=0)
    fail(new, "b")
    client = serve(create_app(new))

    assert "shop 4+ 0 0 1 1 5m 0s" in text(client.get("/"))
    assert "open 3+ 5m 0s held 0 review 0 paying 1 1 0s" in text(client.get("/ui/charts/shop"))
    assert "open 3+ 5m 0s" in text(client.get("/ui/charts/shop", params={"version": SHOP.hash}))
    assert "1 instance ConnectionError the bank is away" in text(client.get("/ui/incidents"))
    assert "For nobody" in text(client.get("/ui/dead-letters"))
    for filters, ids in [
        ({"id_prefix": "a"}, {"a%1", "a_2", "ab", "a😀"}),
        ({"id_prefix": "a%"}, {"a%1"}),
        ({"id_prefix": "a", "version": "2"}, set()),
        ({"version": "2"}, {"b"}),
        ({"version": SHOP.hash, "status": "stopped", "older_than": "4m"}, {"gone"}),
    ]:
        assert {each["id"] for each in client.get("/instances", params=filters).json()["items"]} == ids
        assert set(re.findall(r'"row"><a [^>]*><bdi>(.*?)<', client.get("/ui/instances", params=filters).text)) == ids
    new.start("shop", "ac")
    assert "give more of the id" in text(client.get("/ui/instances?id_prefix=a"), 422)


def test_long_lists_and_timelines_have_pages(engine, serve):
    engine.send_many(perdure.Message(f"o{n:02}", "HOLD", start="shop") for n in range(55))
    engine.send_many(("long", {"type": "NOTE", "note": n}) for n in range(engine.start("shop", "long").version, 120))
    client = serve(create_app(engine))
    assert follow(client, client.get("/ui/instances?state=held"), "Next page").text.count('"row"') == 5
    earlier = follow(client, client.get("/ui/instances/long"), "Earlier steps")
    assert re.findall(r'id="step-(\d+)', earlier.text) == [str(n) for n in range(70, 20, -1)]
    for step in 3, 100, 101:
        shown = client.get(f"/ui/instances/long?step={step}")
        assert f"note {step - 2} → {step - 1}" in text(shown) and f'id="step-{step}"' in shown.text


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_parents_and_children_link_to_each_other(engines, serve):
    parent = perdure.load({"id": "p", "initial": "a", "states": {"a": {"invoke": {"src": "c"}}}}, actors={"c": SHOP})
    engine = engines(parent)
    engine.start("p", "mother")
    engine.work(until_idle=True)
    client, [child] = serve(create_app(engine)), engine.list(parent="mother")
    shown = follow(client, client.get("/ui/instances/mother"), f"<bdi>{re.escape(child.id)}")
    assert "child of mother" in text(shown)


def test_empty_pages_and_mistakes_say_what_to_do(tmp_path, serve):
    with perdure.Engine(f"sqlite:///{tmp_path}/empty.db") as engine:
        client = serve(create_app(engine))
        for path, status, words in [
            ("/", 200, "perdure demo --serve"),
            ("/ui/instances", 200, "engine.start"),
            ("/ui/instances?state=x", 200, "Loosen a filter"),
            ("/ui/instances?older_than=soon", 422, "soon"),
            ("/ui/incidents", 200, "No incidents"),
            ("/ui/dead-letters", 200, "No dead letters"),
            ("/ui/dead-letters/x", 404, "no dead letter"),
            ("/ui/charts/x", 404, "no chart"),
            ("/ui/instances/x", 404, "no instance"),
            ("/ui/instances/x?step=first", 422, "integer"),
            ("/ui/nothing", 404, "no such page"),
        ]:
            assert words in text(client.get(path), status)


def test_a_form_sent_twice_or_too_late_does_no_harm(engine, serve):
    client = serve(create_app(engine))
    fail(engine, "a")
    seen = engine.get("a").version
    engine.retry("a")
    engine.work(until_idle=True)
    assert "changed" in text(client.post("/ui/instances/a/confirm/skip", data={"seen": seen}, headers=OWN), 409)
    assert engine.get("a").incident
    engine.start("shop", "b")
    for done in "applied", "repeat":
        sent = client.post("/ui/instances/b/confirm/send", data={"type": "HOLD", "key": "k"}, headers=OWN)
        assert sent.headers["location"] == f"/ui/instances/b?done={done}"
    for form in {"type": "xstate.stop"}, {"type": "PAY", "payload": "[]"}, {"type": ""}:
        text(client.post("/ui/instances/b/confirm/send", data=form, headers=OWN), 422)
    assert engine.get("b").version == 2


def test_the_form_of_a_refused_event_comes_back_with_the_reason_and_can_be_sent_again(engine, serve):
    engine.start("shop", "b")
    client, address = serve(create_app(engine)), "/ui/instances/b/confirm/send?key=k"
    assert "did you mean" in text(client.post(address, data={"type": "HOLF"}, headers=OWN), 409)
    engine.pause("b")
    assert client.post(address, data={"type": "HOLD"}, headers=OWN).headers["location"].endswith("done=waiting")


def test_both_requests_of_a_double_click_report_success_and_one_acts(engines, serve):
    engine = engines(Depot().machine)
    send(engine, "MAIL", "retry", "skip", "cancel")
    send(engine, {"type": "NOTE", "note": 1}, "rollback", "edit", "fork", "erase")
    engine.enqueue("edit", {"type": "NOTE", "bad": 1})
    engine.work(until_idle=True)
    client = serve(create_app(engine))
    form = {"seen": 2, "to": 1, "at": 2, "context": '{"note": 2}', "reason": "twice"}
    paths = [f"instances/{verb}/confirm/{verb}" for verb in ("retry", "skip", "cancel", "rollback", "edit", "fork")]
    paths += ["instances/erase/confirm/erase", f"dead-letters/{engine.dead_letters()[0].id}/discard"]
    with ThreadPoolExecutor(2) as pool:
        for count, path in enumerate(paths, 1):
            post = partial(client.post, params={"key": "k"}, data=form, headers=OWN)
            answers = [*pool.map(post, [f"/ui/{path}"] * 2), post(f"/ui/{path}")]
            assert [each.status_code for each in answers] == [303] * 3, path
            assert answers[-1].headers["location"].endswith("done=repeat") and len(engine.audit()) == count


def test_an_edit_gives_way_only_to_a_change_of_the_same_field(engine, serve):
    engine.start("shop", "a", {"note": 1, "other": 1, "large": "x" * 200_000})
    engine.send("a", {"type": "NOTE", "note": 2})
    post = partial(serve(create_app(engine)).post, "/ui/instances/a/confirm/edit", headers=OWN)
    refused = text(post(data={"at": 1, "context": '{"note": 3, "other": 1}', "reason": "r"}), 409)
    assert "'note' changed" in refused and "stay as they are: large" in refused
    assert post(data={"at": 1, "context": '{"note": 1, "other": 5}', "reason": "r"}).status_code == 303
    assert engine.get("a").context == {"note": 2, "other": 5, "large": "x" * 200_000}


def test_a_mounted_app_says_who_is_signed_in_and_who_may_write(engine, serve):
    async def may_write(request):
        return request.headers["x-user"] == "ada"

    engine.start("shop", "a")
    client = serve(create_app(engine, user=lambda request: request.headers["x-user"], may_write=may_write))
    client.headers = {"X-User": "bob", **OWN}
    assert "Read-only" in text(shown := client.get("/ui/instances/a")) and "/confirm/" not in shown.text
    assert "read-only for you" in text(client.post("/ui/instances/a/confirm/pause", data={"by": "ada"}), 403)
    assert (client.post("/instances/a/pause").status_code, client.get("/instances/a").status_code) == (403, 200)
    client.headers["X-User"] = "ada"
    assert "Your name" not in text(client.get("/ui/instances/a/confirm/pause?key=k"))
    client.post("/ui/instances/a/confirm/pause", data={"by": "eve"})
    client.post("/instances/a/resume?by=eve&reason=why")
    assert [(each.action, each.by) for each in engine.audit()] == [("resume", "ada"), ("pause", "ada")]


def test_a_search_of_a_long_journal_says_how_far_it_got(engine, serve, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SEARCHED", 200)
    engine.start("shop", "a")
    engine.send_many(("a", {"type": "NOTE", "note": n or "Größe"}) for n in range(400))
    client = serve(create_app(engine))
    first = client.get("/ui/instances/a", params={"text": "größe"})
    assert "Found 0 among the steps 152 to 401" in text(first)
    assert "Found 1 among the steps 1 to 151" in text(follow(client, first, "Earlier steps"))
    for to, step in ("0", 1), ("9999", 401), ("2000-01-01 09:00", 1), ("2999-01-01", 401):
        assert client.get("/ui/instances/a/jump", params={"to": to}).headers["location"].endswith(f"?step={step}")
    assert "Go to the instance" in text(client.get("/ui/instances/a/jump?to=soon"), 422)


def test_a_form_must_be_of_our_origin(engine, serve):
    engine.start("shop", "a")
    unlocked, locked = serve(create_app(engine)), serve(create_app(engine, token="t"))
    for headers in {}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}:
        for path in "confirm/pause", "pause":
            text(unlocked.post(f"/ui/instances/a/{path}", headers=headers), 403)
        text(locked.post("/ui/login", data={"token": "t"}, headers=headers), 403)
    assert not engine.get("a").paused


def test_a_session_opens_only_the_pages_and_ends(engine, serve, monkeypatch):
    client = serve(create_app(engine, token="secret"))
    for path in "/", "/ui/instances", "/ui/incidents", "/ui/other":
        assert client.get(path).headers["location"].startswith("/ui/login")
    entered = client.post("/ui/login?next=//other.example", data={"token": "secret"}, headers=OWN)
    assert entered.headers["location"] == "/" and "secret" not in entered.headers["set-cookie"]
    assert (client.get("/").status_code, client.get("/instances").status_code) == (200, 401)
    [(name, value)] = client.cookies.items()
    for wrong in f"9{value}", guard.Guard("another", False, ()).session():
        assert client.get("/", headers={"Cookie": f"{name}={wrong}"}).status_code == 303
    monkeypatch.setattr(guard, "SESSION_SECONDS", -1)
    expired = guard.Guard("secret", False, ()).session()
    assert client.get("/", headers={"Cookie": f"{name}={expired}"}).status_code == 303


def test_read_only_offers_and_takes_no_change(engine, serve):
    engine.send_later("nobody", "PAY", after=0)
    engine.start("shop", "b")
    fail(engine, "a")
    client, letter = serve(create_app(engine, token="t", read_only=True)), engine.dead_letters()[0].id
    assert client.post("/ui/login", data={"token": "t"}, headers=OWN).status_code == 303
    for path in "instances/a?step=1", "instances/b", "incidents", "dead-letters", f"dead-letters/{letter}":
        shown = client.get(f"/ui/{path}")
        assert "Read-only" in text(shown) and "/confirm/" not in shown.text
        assert re.findall(r'method="post" action="(.*?)"', shown.text) == ["/ui/logout"]
    for path in (
        "instances/a/confirm/retry",
        "instances/a/retry",
        "bulk/instances/retry",
        "instances/a/confirm/cancel",
        f"dead-letters/{letter}/discard",
    ):
        assert "read-only" in text(client.post(f"/ui/{path}", data={"seen": 3}, headers=OWN), 403)
    assert engine.get("a").incident and engine.dead_letters()
