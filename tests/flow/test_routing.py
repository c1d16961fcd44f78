"""Workers that run only some functions."""

import pytest

import perdure
from tests.flow.charts import RANKED


def machine(calls, **keys):
    def function(name):
        return lambda deps: calls.append((name, deps))

    child = perdure.load({"id": "child", "entry": "light"}, actions={"light": function("light in child")})
    invokes = [{"src": "heavy"}, {"src": "side"}, {"src": "child"}]
    states = {"a": {"entry": ["light", "heavy", "light"], "always": "b"}, "b": {"invoke": invokes}}
    actions = {name: function(name) for name in ("light", "heavy")}
    actors = {"heavy": function("heavy actor"), "side": function("side"), "child": child}
    return perdure.load({"id": "m", "initial": "a", "states": states, **keys}, actions=actions, actors=actors)


@pytest.mark.parametrize("keys", [{}, RANKED], ids=["plain", "ranked"])
def test_each_function_runs_only_where_it_may_and_waits_for_no_other(engines, keys):
    calls = []
    usual = engines(machine(calls, **keys), deps="usual", exclude_functions="heavy")
    big = engines(machine(calls, **keys), deps="big", only_functions=["heavy"])
    usual.start("m", "a", {"tenant": "t"})
    big.work(until_idle=True)
    assert calls == []
    for worker in (usual, big, usual):
        worker.work(until_idle=True)
    assert calls[:3] == [("light", "usual"), ("heavy", "big"), ("light", "usual")]
    assert sorted(calls[3:]) == [("light in child", "usual"), ("side", "usual")]
    assert [(each.name, each.waits_for) for each in usual.get("a").effects] == [("heavy", "worker")]
    big.work(until_idle=True)
    assert calls[5:] == [("heavy actor", "big")]


def test_a_name_that_the_worker_lacks_is_warned_of(engines, caplog):
    engines(machine([]), only_functions=["hevy"]).work(until_idle=True)
    assert "no action or actor 'hevy' to run or leave out; did you mean 'heavy'?" in caplog.text
