from perdure.web import create_app


def test_the_api_records_who_and_why_and_repeats_no_action(lite, serve):
    client = serve(create_app(lite))
    client.post("/instances/o/events", json={"type": "NOTE", "note": "decline"})
    client.post("/instances/o/events?reason=stuck", json="PAY")
    lite.work(until_idle=True)
    assert client.post("/instances/o/skip", json={"expected_version": 1}).status_code == 409
    for _ in range(2):
        assert client.post("/instances/o/skip?by=Ada&reason=paid&action_id=k").status_code == 200
    first = client.get("/audit?instance_id=o&limit=1").json()
    entries = first["items"] + client.get("/audit", params={"after": first["next"]}).json()["items"]
    told = [(each["action"], each["by"], each["reason"]) for each in entries]
    assert told == [("skip", "Ada", "paid"), ("send", "the API", "stuck")]
    assert [each["by"] for each in client.get("/instances/o/history").json()["items"]] == [None, None, "the API", "Ada"]


def test_a_signed_in_user_is_recorded_and_an_idempotency_key_holds_no_action_back(lite, serve):
    client = serve(create_app(lite, user=lambda request: request.headers.get("x-user")))
    for headers in {}, {"X-User": "rita"}:
        client.post("/instances/o/events", json="RING", headers=headers)
        client.post("/instances/o/delayed-events?after=1h", json="RING", headers=headers)
    for _ in range(2):
        client.put("/schedules/s?by=Ada&reason=daily", json={"cron": "@daily", "start": "order"})
    told = [(each.action, each.by, each.reason) for each in lite.audit()]
    assert told == [("schedule", "Ada", "daily"), ("send_later", "rita", None), ("send", "rita", None)]
    for verb in "pause", "resume", "pause":
        answer = client.post(f"/instances/o/{verb}", headers={"Idempotency-Key": "k" * 300})
        assert answer.json()["paused"] == (verb == "pause")
