import pytest

import perdure
from perdure.analysis import check
from perdure.testing import Simulator

LATE = {"2h": "#late"}


def inner(**state):
    return {"initial": "x", "states": {"x": state, "y": {}}}


@pytest.mark.parametrize(
    ("state", "is_beaten"),
    [
        ({"after": {"1h": "end", **LATE}}, True),
        ({"after": {"soon": "end", **LATE}}, True),
        ({"after": {"1h": {"target": "a", "reenter": True}, **LATE}}, True),
        ({"after": {"1h": [{"guard": "no", "target": "end"}, "end"], **LATE}}, True),
        ({"timeout": "1h", "onTimeout": "end", **inner(after=LATE)}, True),
        ({"after": {"1h": {"guard": "no", "target": "end"}, **LATE}}, False),
        ({"after": {"1h": {}, **LATE}}, False),
        ({"after": {"1h": "a", **LATE}}, False),
        ({"after": {"1h": ".y", **LATE}, **inner()}, False),
        ({"after": {"1h": "end", **LATE}, **inner(on={"xstate.after.1h.*": {}})}, False),
        ({"after": {"computed": "end", **LATE}}, False),
        ({"after": LATE, **inner(after={"1h": "y"})}, False),
        ({"after": LATE, "invoke": {"src": "work", "timeout": "1h", "onTimeout": "end"}}, False),
    ],
)
def test_a_timer_is_reported_exactly_when_it_does_not_fire(state, is_beaten):
    states = {"a": state, "end": {"type": "final"}, "late": {"type": "final", "id": "late"}}
    chart = {"initial": "a", "states": states, "delays": {"soon": "1h", "computed": "1h"}}
    machine = perdure.load(
        chart, guards={"no": lambda: False}, delays={"computed": lambda: "3h"}, actors={"work": lambda: 1}
    )
    found = [each for each in check(machine) if each.rule == "beaten-timer"]
    assert [each.path.endswith("after['2h']") for each in found] == [True] * is_beaten
    assert (Simulator(machine).advance("5h").state != "late") == is_beaten


def test_in_a_table():
    rows = [{"from": "a", "after": "2h", "to": "b"}, {"from": "a", "after": "1h", "to": "b"}]
    [only] = check(perdure.load({"states": {"a": {}, "b": {"final": True}}, "transitions": rows}))
    assert (only.rule, only.path) == ("beaten-timer", "transitions[0]")
