import json
from pathlib import Path

import pytest

EVENTS = [{"type": "OPEN", "by": "Zoë"}, "CLOSE"]
LINES = "\n".join(json.dumps(each, ensure_ascii=False) for each in EVENTS)


@pytest.fixture(autouse=True)
def front(perdure):
    perdure("start door.yaml --id front")


@pytest.mark.parametrize(
    "event", [["OPEN", "--data", '{"by": "ann"}'], ['{"type": "OPEN", "by": "ann"}'], ['OPEN {"by": "ann"}']]
)
def test_an_event_with_an_id_applies_once(perdure, event):
    first, second = (perdure.json("send front --event-id e-1", *event) for _ in range(2))
    assert (first["outcome"], second["outcome"]) == ("applied", "duplicate")
    assert second["snapshot"]["context"] == {"by": "ann"}


def test_a_queued_event_waits_for_a_worker(perdure):
    assert perdure.json("send front OPEN --queue")["outcome"] == "waiting"
    assert "stored events: 1" in perdure("show front").stdout
    perdure("worker --chart door.yaml --until-idle")
    assert perdure.json("show front")["state"] == "open"


def test_the_settings_window_sorts_events_by_their_timestamps(perdure, monkeypatch):
    monkeypatch.setenv("PERDURE_REORDER_WINDOW", "1h")
    assert perdure.json("send front CLOSE --source a --timestamp 2030-01-02")["outcome"] == "waiting"
    assert perdure.json("send front OPEN --source a --timestamp 2030-01-01 --data", '{"by": 1}')["outcome"] == "waiting"
    monkeypatch.delenv("PERDURE_REORDER_WINDOW")
    perdure("send front CLOSE --source a --timestamp 2030-01-03")
    perdure("worker --chart door.yaml --until-idle --reorder-window 1h")
    shown = perdure.json("show front")
    assert (shown["state"], shown["context"], shown["waiting_events"]) == ("closed", {"by": 1}, 0)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        f"\n{LINES}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(EVENTS, indent=2).encode(),
        "".join(json.dumps(each, indent=2) for each in EVENTS).encode(),
    ],
    ids=["lines", "windows", "utf-16", "list", "indented"],
)
def test_events_come_from_standard_input_however_they_were_saved(perdure, content):
    receipts = perdure.json("send front --file -", stdin=content)
    assert [each["snapshot"]["state"] for each in receipts] == ["open", "closed"]
    assert receipts[-1]["snapshot"]["context"] == {"by": "Zoë"}


def test_one_failed_event_does_not_stop_a_file(perdure):
    messages = [{"instance_id": id, "event": "OPEN", "event_id": "e"} for id in ("nobody", "front", "front")]
    Path("events.json").write_text(json.dumps(messages))
    result = perdure("send --file events.json", status=1)
    assert [row.split()[2] for row in result.stdout.splitlines()] == ["failed", "applied", "duplicate"]
    assert result.stderr == "Error: 1 of 3 events failed\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"CLOSE", "not valid JSON"),
        (b'{"type": "A", "type": "B"}', "'type' is given twice"),
        (b'{"type": "A", "by": NaN}', "event.by is nan"),
        (b'{"by": 1}', "'type'"),
        (b'{"event": "A", "eventId": "x"}', "did you mean 'event_id'?"),
        (b'{"event": "A", "instance_id": "back"}', "is for 'back'"),
        (b'"Zo\xeb"', "not UTF-8"),
        pytest.param(b"[" * 100_000, "nests deeper", id="deep"),
        pytest.param(b"1" * 5000, "an integer of more than", id="long"),
    ],
)
def test_nothing_is_sent_from_a_malformed_file(perdure, line, message):
    Path("events.jsonl").write_bytes(b'"OPEN"\n' + line)
    error = perdure("send front --file events.jsonl", status=1).stderr
    assert "events.jsonl:2: " in error and message in error
    assert perdure.json("show front")["version"] == 1


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["{type: OPEN}"],
        ['OPEN{"by": 1}'],
        ["OPEN", "--data", "[]"],
        ["OPEN", "--data", '{"type": "SLAM"}'],
        ["xstate.init"],
    ],
)
def test_a_malformed_event_is_a_usage_error(perdure, arguments):
    perdure("send front", *arguments, status=2)
    assert perdure.json("show front")["version"] == 1


def test_an_ignored_event_says_why(perdure):
    assert "did you mean 'OPEN'?" in perdure("send front OPNE").stderr
    assert perdure.json("send front CLOSE")["reason"]["kind"] == "state"


def test_a_strict_send_that_is_refused_fails_and_leaves_its_id_unused(perdure):
    assert "not taken in state 'closed'" in perdure("send front CLOSE --strict --event-id e-1", status=1).stderr
    assert perdure.json("send front CLOSE --strict", status=1)["error"]["data"]["kind"] == "state"
    assert "reserved" in perdure("send front xstate.stop --strict", status=1).stderr
    perdure("send front OPEN --strict --queue", status=2)
    assert perdure.json("send front OPEN --strict --event-id e-1")["version"] == 2
    receipts = perdure.json("send front --strict --file -", stdin='"OPEN" "CLOSE"', status=1)
    assert [each["outcome"] for each in receipts] == ["failed", "applied"]


def test_can_answers_by_its_status_and_writes_nothing(perdure):
    assert perdure("can front OPEN").stdout == "yes\n"
    assert perdure("can front CLOSE", status=1).stdout == "no (state): 'CLOSE' is not taken in state 'closed'\n"
    assert perdure.json("can front DIVIDE --data", '{"by": 2}') == {"can": True, "reason": None}
    assert perdure.json("show front")["version"] == 1


def test_a_chart_with_guards_is_judged_only_with_its_application(perdure):
    perdure("start order --id o --app shop:engine")
    for line in "can o PAY", "send o PAY --strict":
        assert "cannot judge" in perdure(line, status=1).stderr
        perdure(line, "--app", "shop:engine")
