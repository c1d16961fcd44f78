from urllib.parse import quote

from fastapi import FastAPI
from opentelemetry import trace

import perdure
from perdure.engine.admin import dead_letters
from perdure.engine.admin.dead_letters import Undeliverable
from perdure.web import create_app, models
from tests.web.serving import CHART, JSON, ORDER, problem


def test_an_instance_runs_from_start_to_result(client, engine):
    start = {"machine": "order", "id": "a", "input": {"cents": 5}}
    first, again = client.post("/instances", json=start), client.post("/instances", json=start)
    assert (first.status_code, again.status_code) == (201, 200)
    assert client.get(first.headers["location"]).json()["context"] == {"cents": 5}
    keyed = [client.post("/instances", json={"machine": "order"}, headers={"Idempotency-Key": "k"}) for _ in "12"]
    assert [each.json()["created"] for each in keyed] == [True, False]

    sent = [client.post("/instances/a/events", json="PAY", headers={"Idempotency-Key": "é".encode()}) for _ in "12"]
    assert [models.Receipt.model_validate_json(each.text).outcome for each in sent] == ["applied", "duplicate"]
    assert engine.send("a", "PAY", "é").outcome == "duplicate"
    pending = client.get("/instances/a/result?timeout=0.02")
    assert (pending.status_code, models.Instance.model_validate_json(pending.text).state) == (202, "paying")
    engine.work(until_idle=True)
    assert client.get("/instances/a/result").json() == {"output": "charged"}

    assert client.post("/instances/o/cancel").json()["status"] == "stopped"
    assert "cancelled" in problem(client.get("/instances/o/result"), 409)


def test_the_options_of_send(client, engine):
    def send(query, **headers):
        return client.post(f"/instances/n/events?{query}", json={"type": "RING"}, headers=headers)

    problem(send(""), 404)
    assert send('start=order&input={"a":1.0}').json()["snapshot"]["context"] == {"a": 1.0}
    problem(send("expected_version=1"), 409)
    assert "expected_version" in problem(send("expected_verison=1"), 422)
    assert send("timestamp=2030-01-01T00:00:00Z&source=s").json()["outcome"] == "applied"
    assert send("timestamp=5&source=s").json()["outcome"] == "stale"
    assert send("sequence_id=2").json()["outcome"] == "waiting"
    for queued in send("queue=true"), send("", Prefer="wait=1, respond-async"):
        assert (queued.status_code, queued.json()["outcome"]) == (202, "waiting")
    assert engine.get("n").waiting_events == 3


def test_values_come_back_exactly(client):
    note = '{"z":1.0,"a":123456789012345678901234567890,"2":[-0.0,1e+100],"1":"注文\\u0000\\n"}'
    event = f'{{"note":{note},"type":"NOTE"}}'
    assert note in client.post("/instances/o/events", content=f"\ufeff{event}\r\n", headers=JSON).text
    assert note in client.get("/instances/o").text
    assert event in client.get("/instances/o/history").text


def test_any_id_works_under_a_prefix_and_pages_miss_none(engine, serve):
    outer = FastAPI()
    outer.mount("/flows/v1", create_app(engine))
    client = serve(outer)
    ids = ["o/cancel", "o/history", "/", "a:b:1", "注文/é", "100%", "%2F", "a b+c?d#e"]
    for id in ids:
        location = client.post("/flows/v1/instances", json={"machine": "order", "id": id}).headers["location"]
        assert location == f"/flows/v1/instances/{quote(id, safe='')}"
        assert client.post(f"{location}/events", json="RING").json()["version"] == 2
        assert client.get(location).json()["id"] == id
    seen, query = [], {"limit": 3, "state": "open"}
    for _ in range(3):
        page = client.get("/flows/v1/instances", params=query).json()
        seen += [each["id"] for each in page["items"]]
        query["after"] = page["next"]
    assert (sorted(seen), page["next"]) == (sorted([*ids, "o"]), None)
    assert client.get("/flows/v1/instances/%2F/history?limit=1").json()["next"] == 1
    assert client.get("/flows/v1/instances?status=done").json() == {"items": [], "next": None}


def test_incidents_are_retried_and_skipped(client, engine):
    assert "no incident" in problem(client.post("/instances/o/retry"), 409)
    engine.send_many([("o", {"type": "NOTE", "note": "decline"}), ("o", "PAY")])
    engine.work(until_idle=True)
    [held] = models.Page[models.Instance, str].model_validate_json(client.get("/incidents").text).items
    assert held.incident.error["message"] == "declined"
    assert client.post("/instances/o/retry").json()["incident"] is None
    engine.work(until_idle=True)
    assert client.post("/instances/o/skip", json={"output": "by hand"}).status_code == 200
    engine.work(until_idle=True)
    assert engine.result("o", 0) == "by hand"


def test_dead_letters_are_corrected_and_skipped(client, engine):
    dead_letters.add(engine._runtime, [Undeliverable(origin, ValueError("malformed"), body="{") for origin in "ab"])
    first, second = (quote(each["id"], safe="") for each in client.get("/dead-letters").json()["items"])
    retry = f"/dead-letters/{first}/retry"
    assert "corrected" in problem(client.post(retry), 422)
    assert "reserved" in problem(client.post(retry, json={"instance_id": "o", "event": "xstate.done.actor.x"}), 422)
    assert client.post(retry, json={"instance_id": "o", "event": "PAY"}).status_code == 204
    assert client.post(f"/dead-letters/{second}/skip").status_code == 204
    problem(client.post(retry), 404)
    engine.work(until_idle=True)
    assert (engine.get("o").state, engine.dead_letters()) == ("paid", [])


def test_schedules_and_delayed_events(client, engine):
    daily = {"cron": "0 9 * * *", "timezone": "Europe/Paris", "start": "order"}
    assert client.put("/schedules/a%2Fb", json=daily).json()["name"] == "a/b"
    problem(client.put("/schedules/bad", json={**daily, "cron": "often"}), 422)
    problem(client.post("/instances/o/delayed-events", json="PAY"), 422)
    key = {"Idempotency-Key": "pay-1"}
    assert client.post("/instances/o/delayed-events?after=0&name=pay", json="PAY", headers=key).status_code == 202
    assert [each["name"] for each in client.get("/schedules").json()["items"]] == ["a/b", "pay"]
    assert client.delete("/schedules/a%2Fb").status_code == 204
    problem(client.delete("/schedules/a%2Fb"), 404)
    engine.work(until_idle=True)
    assert (engine.get("o").state, engine.send("o", "PAY", "pay-1").outcome) == ("paid", "duplicate")


def test_charts_metrics_and_openapi_on_an_async_engine(tmp_path, serve):
    client = serve(create_app(perdure.AsyncEngine(f"sqlite:///{tmp_path}/a.db", [ORDER])))
    assert client.post("/instances", json={"machine": "order"}).status_code == 201
    assert [each["id"] for each in client.get("/charts").json()["items"]] == ["order"]
    assert models.ChartDocument.model_validate_json(client.get("/charts/order").text).document == CHART
    assert "# TYPE" in client.get("/metrics").text
    document = client.get("/openapi.json")
    send = document.json()["paths"]["/instances/{id}/events"]["post"]
    assert list(send["responses"]["default"]["content"]) == ["application/problem+json"]
    assert "anyOf" in send["requestBody"]["content"]["application/json"]["schema"]
    assert "HTTPValidationError" not in document.text
    problem(client.get("/docs"), 404)


def test_readiness_names_what_fails(lite, serve):
    answers = [True, False]
    client = serve(create_app(lite, checks={"broker": lambda: answers.pop(0)}))
    assert client.get("/readyz").json()["checks"] == {"database": True, "broker": True}
    assert [problem(client.get("/readyz"), 503) for _ in ("false", "raises")] == ["not ready: broker"] * 2


def test_a_database_that_is_not_migrated_has_the_released_code(tmp_path, serve):
    with perdure.Engine(f"sqlite:///{tmp_path}/perdure.db", [], migrate=False) as engine:
        response = serve(create_app(engine)).get("/instances")
    assert (response.status_code, response.json()["code"]) == (503, "StoreError")


def test_a_database_that_cannot_be_opened_gives_503(tmp_path, serve):
    (tmp_path / "text.db").write_text("this is no database" * 100)
    client = serve(create_app(perdure.Engine(f"sqlite:///{tmp_path}/text.db", store_timeout=50)))
    problem(client.get("/instances"), 503)
    assert problem(client.get("/readyz"), 503) == "not ready: database"
    assert client.get("/healthz").status_code == 200


def test_the_engine_is_called_in_the_callers_trace(lite, serve, monkeypatch):
    monkeypatch.setattr(lite, "get", lambda id: trace.get_current_span().get_span_context().trace_id)
    headers = {"traceparent": f"00-{7:032x}-{9:016x}-01"}
    assert serve(create_app(lite)).get("/instances/o", headers=headers).json() == 7


def test_pause_edit_past_snapshots_and_rollback(client):
    assert client.post("/instances/o/pause").json()["paused"] is True
    assert client.post("/instances/o/resume").json()["paused"] is False
    edit = {"fields": {"note": "by hand"}, "reason": "a call", "expected_version": 3}
    assert client.post("/instances/o/edit", json=edit).json()["context"] == {"note": "by hand"}
    problem(client.post("/instances/o/edit", json=edit), 409)
    assert "reason" in problem(client.post("/instances/o/edit", json={"fields": {}}), 422)
    assert models.Snapshot.model_validate_json(client.get("/instances/o/snapshot?version=3").text).context == {}
    assert client.get("/instances/o/snapshot?time=2200-01-01").json()["context"] == {"note": "by hand"}
    problem(client.get("/instances/o/snapshot"), 422)
    rolled = client.post("/instances/o/rollback", json={"to": 1}).json()
    assert (rolled["version"], rolled["context"]) == (5, {})
    client.post("/instances/o/events", json="PAY")
    assert "unfinished" in problem(client.post("/instances/o/rollback", json={"to": 1}), 409)


def test_an_instance_is_forked_and_erased(lite, serve):
    client = serve(create_app(lite))
    lite.send("o", "PAY")
    assert "restart_actors" in problem(client.post("/instances/o/fork", json={}), 409)
    forks = [client.post("/instances/o/fork", json={"at": 1}, headers={"Idempotency-Key": "f"}) for _ in range(2)]
    assert [(each.status_code, each.json()["id"], each.json()["state"]) for each in forks] == [
        (201, "f", "open"),
        (200, "f", "open"),
    ]
    problem(serve(create_app(lite, read_only=True)).delete("/instances/o"), 403)
    assert client.delete("/instances/o").json() == {"erased": 1} and [each.id for each in lite.list()] == ["f"]
    problem(client.delete("/instances/o"), 404)
