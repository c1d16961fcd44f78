from pathlib import Path

from tests.cli.conftest import perdure  # noqa: F401

# ruff: noqa: F811

LOST = "initial: a\nstates:\n  a: {type: final}\n  lost: {type: final}\n"


def test_a_good_chart_is_quiet(perdure):
    assert perdure("check door.yaml --strict").output == ""
    assert perdure.json("check door.yaml") == []
    perdure("check", status=2)


def test_a_warning_has_a_place_and_a_fix_and_fails_only_when_strict(perdure):
    Path("lost.yaml").write_text(LOST)
    expected = (
        "warning: lost.yaml:4: states.lost: the state 'lost' is unreachable; add a transition to it, or remove it"
    )
    assert perdure("check lost.yaml").stdout == f"{expected} [unreachable]\n"
    perdure("check lost.yaml --strict", status=1)


def test_load_errors_are_findings_and_other_charts_are_still_checked(perdure):
    Path("lost.yaml").write_text(LOST)
    Path("bad.yaml").write_text(LOST.replace("initial: a", "initial: lots"))
    found = perdure.json("check bad.yaml gone.yaml lost.yaml", status=1)
    assert [(each["severity"], each["file"], each["line"]) for each in found] == [
        ("error", "bad.yaml", 1),
        ("error", "gone.yaml", None),
        ("warning", "lost.yaml", 4),
    ]


def test_a_file_is_checked_with_the_functions_of_the_application(perdure):
    assert [each["rule"] for each in perdure.json("check --app shop:machine")] == ["no-error-path"]
    Path("order.yaml").write_text("initial: a\nstates:\n  a: {entry: greet, invoke: {src: charge, onError: {}}}\n")
    assert perdure("check order.yaml").output == ""
    [only] = perdure.json("check order.yaml --app shop:engine", status=1)
    assert (only["rule"], only["line"], only["message"]) == ("unbound", 3, "nothing is bound to the action 'greet'")


def test_an_applications_child_is_checked_with_its_parent(perdure):
    Path("kin.py").write_text(
        "import perdure\n"
        "child = perdure.load({'id': 'child', 'entry': {'type': 'xstate.sendParent', 'event': 'HI'}})\n"
        "parent = perdure.load({'id': 'parent', 'invoke': {'src': child, 'onError': {}}})\n"
        "both = [parent, child]\n"
    )
    assert perdure.json("check --app kin:both") == []
    assert [each["rule"] for each in perdure.json("check kin:child")] == ["no-receiver"]


def test_paths_are_steps_for_simulate(perdure):
    assert "no path reaches closed --DIVIDE" in perdure("paths door.yaml").stderr
    paths = perdure.json("paths door.yaml --event", 'DIVIDE {"by": 2}')
    assert paths["missed"] == []
    steps = paths["transitions"]["open --after 10m--> closed"]
    assert [each["state"] for each in perdure.json("simulate door.yaml", *steps)] == ["closed", "open", "closed"]
