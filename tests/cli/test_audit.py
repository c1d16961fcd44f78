def test_the_command_records_who_and_why_and_claims_only_what_it_did(perdure, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    perdure("start door.yaml --id d"), perdure("send d OPEN --reason 'by phone'"), perdure("send d OPEN")
    assert "Was not paused" in perdure("resume d").stdout
    perdure("pause d --by bob --reason", "\x1b[31m[bold]why")
    assert "Cancelled" in perdure("cancel d").stdout
    assert "Already ended" in perdure("cancel d").stdout and "Already ended" in perdure("pause d").stdout
    done = [(each["action"], each["by"]) for each in perdure.json("audit d")]
    assert done == [("cancel", "ada"), ("pause", "bob"), ("send", "ada"), ("send", "ada")]
    assert "[bold]why" in (listed := perdure("audit").stdout) and "\x1b" not in listed
    assert "OPEN  (ada: by phone)" in perdure("history d").stdout
    assert perdure.json("history d")[2]["refusal"] == "'OPEN' is not taken in state 'open'"
    perdure("erase d --yes --reason asked")
    assert [(each["action"], each["reason"]) for each in perdure.json("audit")] == [("erase", "asked")]
    perdure("start door.yaml --id e"), perdure("send e OPEN --after 1h --reason later")
    perdure("schedule s @daily --to e --event OPEN --by bob")
    told = [(each["action"], each["by"], each["reason"]) for each in perdure.json("audit e")]
    assert told == [("schedule", "bob", None), ("send_later", "ada", "later")]
