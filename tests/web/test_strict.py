"""The reason for a refusal, `strict` and `can`."""

import pytest

from perdure.web import create_app
from tests.engine.test_refusals import HIGH, LOW, claim
from tests.web.serving import problem

REASON = {"kind": "guard", "guard": "authority", "message": "over your authority"}


@pytest.fixture
def client(engines, serve):
    engine = engines(claim())
    engine.start("claim", "c")
    return serve(create_app(engine))


def test_a_plain_send_has_the_reason_in_its_receipt(client):
    receipts = [client.post("/instances/c/events", json=event).json() for event in (LOW, HIGH)]
    assert [(each["outcome"], each["reason"]) for each in receipts] == [("ignored", REASON), ("applied", None)]


def test_a_strict_send_that_is_refused_is_a_conflict_and_leaves_its_key_unused(client):
    headers = {"Idempotency-Key": "click", "Prefer": "respond-async"}
    refused = client.post("/instances/c/events?strict=true", json=LOW, headers=headers)
    assert problem(refused, 409) == "over your authority"
    assert (refused.json()["code"], refused.json()["reason"]) == ("Refusal", REASON)
    assert "queued" in problem(client.post("/instances/c/events?strict=true&queue=true", json=HIGH), 422)
    corrected = client.post("/instances/c/events?strict=true", json=HIGH, headers=headers)
    assert (corrected.status_code, corrected.json()["outcome"], corrected.json()["version"]) == (200, "applied", 2)


def test_can_answers_and_writes_nothing(client):
    answers = [client.post("/instances/c/can", json=event).json() for event in (LOW, HIGH)]
    assert answers == [{"can": False, "reason": REASON}, {"can": True, "reason": None}]
    problem(client.post("/instances/c/can", json={"type": "APPROVE"}), 422)
    problem(client.post("/instances/nobody/can", json=HIGH), 404)
    assert client.get("/instances/c").json()["version"] == 1
