import dataclasses
import inspect
from datetime import datetime

import pytest
from click.testing import CliRunner

import perdure
from perdure.analysis import check
from perdure.cli import main
from perdure.demo import CHART

END = {"type": "final"}


def noqa(rule):
    return {"meta": {"noqa": rule}}


def rules(chart):
    return [each.rule for each in check(perdure.load(chart))]


def working(chart=(), state=(), invoke=(), end=()):
    a = {"invoke": {"src": "work", "onDone": "end", **dict(invoke)}, **dict(state)}
    return {"initial": "a", "states": {"a": a, "end": {**END, **dict(end)}}, **dict(chart)}


@pytest.mark.parametrize("where", ["chart", "state", "invoke"])
def test_a_silencing_covers_what_is_written_inside_it(where):
    assert rules(working(**{where: {"meta": "a note"}})) == ["no-error-path"]
    assert rules(working(**{where: noqa("no-error-path")})) == []


def test_a_silencing_elsewhere_silences_nothing_and_is_reported():
    assert sorted(rules(working(end=noqa("no-error-path")))) == ["no-error-path", "unused-noqa"]
    [only] = check(perdure.load(working(state=noqa(["no-error-path", "dead-end"]))))
    assert (only.path, only.message) == ("states.a.meta.noqa", "there is no 'dead-end' warning to silence here")


@pytest.mark.parametrize("rule", ["no-eror-path", True, None, [], [{}], {"rule": 1}])
def test_a_silencing_that_names_no_rule(rule):
    found = {each.rule: each for each in check(perdure.load(working(state=noqa(rule))))}
    assert found.keys() == {"no-error-path", "unused-noqa"}
    assert "is not the name of a rule" in found["unused-noqa"].message


def test_an_error_is_not_silenced():
    chart = {"initial": "a", "states": {"a": {"always": "b"}, "b": {"always": "a"}}, **noqa("eventless-loop")}
    assert rules(chart) == ["eventless-loop", "unused-noqa"]


def test_a_silencing_is_not_called_unused_while_its_model_is_missing():
    assert rules({"schemas": {"input": "Order"}, "on": {"GO": noqa("unknown-field")}}) == []
    assert rules({"on": {"GO": noqa("unknown-field")}}) == ["unused-noqa"]


def test_a_transition_in_a_list_silences_its_events_name():
    chart = {"entry": {"type": "@xstate.raise", "event": "PLAY"}, "on": {"PLAY": {}, "PAY": [{}]}}
    assert rules(chart) == ["unknown-event"]
    assert rules({**chart, "on": {"PLAY": {}, "PAY": [noqa("unknown-event")]}}) == []


def test_in_a_table_and_its_detached_sub_machine():
    row = {"from": "x", "event": "go", "to": "y"}
    part = {"states": {"x": {}, "y": {"final": True}}, "transitions": [row, row], "detached": True}

    def table(part, **state):
        return {"states": {"a": {"children": {"part": part}, **state}}, "transitions": []}

    silence = noqa("never-taken")
    assert rules(table(part)) == ["never-taken"]
    assert rules(table({**part, "transitions": [row, row | silence]})) == []
    assert rules(table(part | silence)) == rules(table(part, **silence)) == rules(table(part) | silence) == []
    assert rules({"states": {"a": {"invoke": {"src": "work", **noqa("no-error-path")}}}, "transitions": []}) == []


def test_the_demo_passes_strict():
    result = CliRunner().invoke(main, ["check", "--strict", str(CHART)])
    assert (result.exit_code, result.output) == (0, "")


@dataclasses.dataclass
class Order:
    due: datetime | None = None


@dataclasses.dataclass
class Cancel: ...


def typed(is_silenced):
    """A chart, and the lines of its faults."""

    def meta(rule):
        return noqa(rule) if is_silenced else {}

    chart = perdure.Chart("order", Order)
    waiting, paying = chart.state("waiting"), chart.state("paying", **meta("no-error-path"))
    end = chart.final("end")
    waiting.on(Cancel, to=end, when=lambda context: context.due is None).raise_event(lambda context: "RETRY")
    waiting.on("RETRY", to=paying)
    waiting.at(lambda context: context.due, to=end)
    waiting.after(lambda context: "1s", to=end)
    waiting.after("1h", to=end)
    paying.defer(Cancel)
    first = inspect.currentframe().f_lineno + 1
    waiting.after("2h", to=paying, **meta("beaten-timer"))
    waiting.on("Cancle", to=end, **meta("unknown-event"))
    paying.invoke(lambda context: 1).done(to=end)
    return chart, range(first, first + 3)


def test_a_typed_charts_findings_have_its_lines_and_can_be_silenced():
    chart, lines = typed(is_silenced=False)
    found = check(chart, require_functions=True)
    assert [each.rule for each in found] == ["beaten-timer", "unknown-event", "no-error-path"]
    assert [(each.file, each.line) for each in found] == [(__file__, line) for line in lines]
    assert check(typed(is_silenced=True)[0], require_functions=True) == []
