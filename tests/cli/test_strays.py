from pathlib import Path

from perdure import Engine, Message
from perdure.engine.admin import dead_letters
from perdure.engine.admin.dead_letters import Undeliverable


def buried(perdure, **content):
    with Engine() as engine:
        dead_letters.add(engine._runtime, [Undeliverable("origin", ValueError("unfit"), **content)])
    return perdure.json("dead-letters")[0]["id"]


def test_a_malformed_message_is_retried_once_it_is_corrected(perdure):
    perdure("start door.yaml --id front")
    letter = buried(perdure, body="\x1b[31m{oops")
    assert "\\x1b[31m{oops" in perdure("dead-letters").stdout
    assert "corrected message" in perdure("retry --dead-letter", letter, status=1).stderr
    assert "no instance is named" in perdure("""retry --message '"OPEN"' --dead-letter""", letter, status=1).stderr
    perdure("retry --dead-letter", letter, "--message", '{"instance_id": "front", "event": "OPEN"}')
    perdure("worker --chart door.yaml --until-idle")
    assert (perdure.json("show front")["state"], perdure.json("dead-letters")) == ("open", [])


def test_a_message_is_kept_until_its_instance_exists(perdure):
    letter = buried(perdure, message=Message("late", "OPEN"))
    assert "no instance 'late'" in perdure("retry --dead-letter", letter, status=1).stderr
    perdure("start door.yaml --id late")
    perdure("retry --dead-letter", letter)
    perdure("worker --chart door.yaml --until-idle")
    assert perdure.json("show late")["state"] == "open"


def test_a_message_can_start_a_chart_of_the_settings(perdure):
    letter = buried(perdure, message=Message("new", "OPEN", start="door"))
    Path("config.json").write_text('{"charts": ["door.yaml"]}')
    perdure("retry --dead-letter", letter)
    perdure("worker --until-idle")
    assert perdure.json("show new")["state"] == "open"


def test_a_message_with_no_instance_is_discarded(perdure):
    letter = buried(perdure, body="?")
    assert perdure.json("skip --dead-letter", letter) == {"dead_letter": letter}
    assert perdure.json("dead-letters") == []
