import gzip
import json
import os
import pty
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from perdure import Engine, StoreError, load
from perdure.testing import VirtualClock
from tests.compatibility.stored import FOLDER

APP = """
import perdure
old = perdure.load({"id": "m", "version": "1", "entry": "mail"}, actions={"mail": lambda: None})
new = perdure.load({"id": "m", "version": "2", "entry": "post"}, actions={"post": lambda: None})
both = perdure.Engine(machines=[new, old])
listed = [old, new]
renaming = perdure.Migration(states={"open": "ajar"})
"""


@pytest.fixture
def doors(perdure):
    """Starts `a` and `b` open and `c` closed, and writes a version that renames `open`."""
    renamed = Path("door.yaml").read_text().replace("open", "ajar")
    Path("new.yaml").write_text(f"id: door\nversion: '2'{renamed}")
    Path("move.yaml").write_text("states: {open: ajar}")
    Path("wiring.py").write_text(APP)

    def start(url="sqlite:///perdure.db"):
        with Engine(url, [load("door.yaml")]) as engine:
            engine.start("door", "c")
            for id in "ab":
                engine.send(id, {"type": "OPEN", "by": "x\u2028\x85\r\né"}, start="door")

    return start


def test_a_renamed_state_is_listed_beforehand_and_then_migrated(perdure, doors, url):
    doors(url)
    before = perdure("export - --db", url).stdout
    text = perdure("check new.yaml --against", url, status=1).stdout
    assert "Fit: 1 instance\n" in text
    assert "2 instances: chart 'door' version '2' has no state 'open'" in text
    assert text.endswith("\n    a, b\n")
    assert list(perdure.json("migrate new.yaml --dry-run --db", url, status=1)["problems"]) == ["a", "b"]
    report = perdure.json("check new.yaml --migration wiring:renaming --replay --against", url)
    assert (report["passed"], report["divergences"]) == (3, {})
    assert perdure("export - --db", url).stdout == before
    due = perdure.json("show a --db", url)["timers"][0]["due"]
    assert "Migrated: 3 instances" in perdure("migrate new.yaml --migration move.yaml --db", url).stdout
    after = perdure.json("show a --db", url)
    assert (after["state"], after["timers"][0]["due"]) == ("ajar", due)


def test_the_deploy_check_creates_no_tables(perdure, doors, url):
    for _ in range(2):
        error = perdure("check new.yaml --against", url, status=1).stderr
        assert "no database" in error or "schema version 0" in error
    assert not list(Path().glob("*.db*"))


def test_the_deploy_check_leaves_a_released_database_alone_and_any_other_command_says_that_it_upgrades(
    perdure, doors, url, tmp_path, caplog
):
    if url.startswith("sqlite"):
        (tmp_path / "perdure.db").write_bytes(gzip.decompress((FOLDER / "format-1.sqlite.gz").read_bytes()))
    else:
        with psycopg.connect(url) as connection:
            connection.execute(gzip.decompress((FOLDER / "format-1.sql.gz").read_bytes()))
    for _ in range(2):
        error = perdure("check new.yaml --against", url, status=1).stderr
        assert "schema version 1" in error and "upgrade the copy" in error and "migrate=True" not in error
    for _ in range(2):
        perdure("list --db", url)
    [record] = caplog.records
    assert record.levelname == "WARNING" and "Upgraded the database from schema version 1" in record.message
    perdure("check new.yaml --against", url)


def test_setting_up_an_empty_database_is_no_upgrade(perdure, url, caplog):
    perdure("start door.yaml --db", url)
    assert not caplog.records


@pytest.mark.parametrize("app", ["--app wiring:both", "--app wiring:listed", "--app wiring:both --chart door.yaml"])
def test_a_worker_runs_the_older_of_two_versions_too(perdure, doors, app):
    chart = load({"id": "m", "version": "1", "entry": "mail"}, actions={"mail": lambda: None})
    with Engine(machines=[chart]) as engine:
        assert engine.start("m", "x").effects
        perdure(f"worker --until-idle {app}")
        assert not engine.get("x").effects


def test_show_says_that_no_worker_serves_a_version_and_why(perdure, doors, url):
    chart = load({"id": "m", "version": "1", "entry": "mail"}, actions={"mail": lambda: None})
    with Engine(url, [chart], clock=VirtualClock("2001-01-01")) as engine:
        engine.start("m", "x")
    assert "no worker seems to serve version 1 of chart 'm'" in perdure("show x --db", url).stdout
    assert "no longer binds 'mail'" in perdure("show x --app wiring:new --db", url).stdout
    assert "has no chart 'm'" in perdure("show x --app shop:machine --db", url).stdout
    assert "can serve it" in perdure("show x --app wiring:both --db", url).stdout


@pytest.mark.parametrize(
    ("text", "message"), [("state: {}", "did you mean 'states'"), ("[]", "is a mapping"), ("orphans: no", "orphans is")]
)
def test_a_bad_migration_file_is_refused(perdure, doors, text, message):
    Path("move.yaml").write_text(text)
    error = perdure("migrate new.yaml --migration move.yaml", status=1).stderr
    assert "move.yaml" in error
    assert message in error


def test_a_terminal_gets_a_progress_bar(perdure, doors):
    doors()
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "perdure", "migrate", "new.yaml", "--migration", "move.yaml"]
    subprocess.run(command, stderr=theirs, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"3/3" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


def test_time_travel_and_repair(perdure, doors):
    doors()
    assert "closed" in perdure("show a --at 1").stdout
    assert perdure.json("show a --at 2999-01-01")["state"] == "open"
    perdure("pause a")
    assert "Paused" in perdure("show a").stdout
    assert perdure.json("resume a")["paused"] is False
    assert perdure.json("""edit a --set '{"n": 1}' --drop by --reason typo""")["context"] == {"n": 1}
    assert perdure.json("rollback a --to 1")["state"] == "closed"
    with closing(sqlite3.connect("perdure.db")) as connection, connection:
        connection.execute("UPDATE perdure_instances SET context = '{}' WHERE id = 'b'")
    assert list(perdure.json("verify", status=1)["problems"]) == ["b"]
    assert "Repaired: 1 instance\n" in perdure("rebuild").stdout
    assert perdure.json("verify")["passed"] == 3


def test_bulk_changes_ask_first(perdure, doors):
    doors()
    perdure("cancel", status=2)
    assert "Cancel 2 instances?" in perdure("cancel --state open", stdin="n\n", status=1).stderr
    assert perdure.json("cancel --state open --yes")["passed"] == 2
    perdure("purge --older-than 0s", stdin="", status=1)
    assert perdure.json("purge --older-than 0s --yes") == {"purged": 2}
    assert [each["status"] for each in perdure.json("list")] == ["active"]
    Path("down").touch()
    perdure("--app shop:engine start order --id o")
    perdure("--app shop:engine send o PAY")
    sys.modules["shop"].engine.work(until_idle=True)
    assert "Retrying: 1 instance" in perdure("retry --chart order", stdin="y\n").stdout
    assert perdure.json("list --incident") == []


def test_instances_are_chosen_by_version_and_id_prefix(perdure, doors):
    doors()
    for id in ("eu-1", "us-1"):
        perdure("start new.yaml --id", id)
    assert sorted(each["id"] for each in perdure.json("list --version 2")) == ["eu-1", "us-1"]
    assert [each["id"] for each in perdure.json("list --id-prefix eu-")] == ["eu-1"]
    for flag in ("--version", "--id-prefix"):
        perdure("cancel --chart door --yes", flag, "", status=1)  # as from a shell variable that is not set
    assert perdure.json("retry --version 2 --id-prefix us- --yes")["passed"] == 0
    assert "Cancel 1 instance?" in perdure("cancel --version 2 --id-prefix us-", stdin="y\n").stderr
    assert [each["id"] for each in perdure.json("list --status stopped")] == ["us-1"]


def test_an_export_moves_a_database_whole_or_not_at_all(perdure, doors, url):
    doors("sqlite:///old.db")
    perdure("--db sqlite:///old.db export all.jsonl")
    whole = Path("all.jsonl").read_bytes()
    assert "cut short" in perdure("import - --db", url, stdin=whole[: whole.rindex(b"{")], status=1).stderr
    assert perdure.json("import all.jsonl --db", url) == {"imported": 3}
    assert perdure.json("show a --db", url) == perdure.json("show a --db sqlite:///old.db")


def test_a_failed_export_leaves_the_last_one(perdure, doors, monkeypatch):
    def fail(runtime):
        yield json.dumps({"perdure": "export"})
        raise StoreError("the connection is lost")

    doors()
    perdure("export perdure.db", status=2)
    perdure("export all.jsonl")
    whole = Path("all.jsonl").read_bytes()
    monkeypatch.setattr("perdure.engine.admin.transfer.dump", fail)
    perdure("export all.jsonl", status=1)
    assert (Path("all.jsonl").read_bytes(), list(Path().glob("*.partial"))) == (whole, [])
