"""A function of the context alone takes a fast path in memory, which has to do what a recorded step does."""

from functools import wraps

import pytest

import perdure
from perdure import Refusal, TransitionError
from perdure.chart.data import copy

PLACES = {
    "guard": lambda function: {"guard": function, "context": {"n": 1}},
    "field": lambda function: {"context": {"n": function}},
    "fields": lambda function: {"context": {"n": function, "m": 1}},
    "whole": lambda function: {"context": function},
}


def started(place, function, **context):
    machine = perdure.load(
        {"context": context, "initial": "a", "states": {"a": {"on": {"GO": PLACES[place](function)}}}}
    )
    return machine, machine.initial_transition()[0]


def outcome(transition):
    try:
        return repr(transition().context)
    except TransitionError as error:
        return str(error)


@pytest.mark.parametrize("place", PLACES)
def test_the_fast_path_agrees_with_a_recorded_step(place):
    def answering(context):
        if answer is Refusal or answer is KeyError:
            raise answer("no")
        return answer

    machine, first = started(place, answering, n=0)
    scalars = (True, False, None, 0, 7, 2**40, 2**5000, 0.5, float("nan"), "", "é", "\ud800", "x" * 300)
    for answer in (*scalars, (1,), [1], {"n": [1]}, Refusal("no"), Refusal, KeyError):
        recorded = outcome(lambda: machine.step(first, {"type": "GO"}, None).snapshot)
        assert outcome(lambda: machine.transition(first, "GO")[0]) == recorded, answer


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "context", [{"n": 0}, {"n": 0, "inner": {}}, {"n": 0, "inner": {"k": 1}}, {"inner": [{"k": 1}]}]
)
def test_a_function_cannot_change_a_snapshot(place, context):
    def meddle(context):
        inner = context.get("inner", {})
        for each in (*(inner if isinstance(inner, list) else ()), inner, context):
            each.clear()
        return {"m": 1}

    machine, first = started(place, meddle, **context)
    for _ in range(2):
        after, _ = machine.transition(first, "GO")
        assert first.context == context and after.context.get("inner") == context.get("inner")


def test_a_dict_that_comes_to_hold_a_container_is_copied_deeply():
    outer = {"n": 0}
    outer["inner"] = {}
    assert copy(outer)["inner"] is not outer["inner"] and copy(outer.copy())["inner"] is not outer["inner"]


def test_the_context_goes_to_its_own_parameter_wherever_that_is():
    class Rules:
        def method(self, context):
            return context["n"]

    @wraps(lambda context: None)
    def by_name(**given):
        return given["context"]["n"]

    for function in (
        Rules().method,
        by_name,
        lambda scale=1, context=None: context["n"],
        lambda *, context: context["n"],
    ):
        machine, first = started("field", function, n=5)
        assert machine.transition(first, "GO")[0].context == {"n": 5}
