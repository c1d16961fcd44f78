"""The mistakes that can be made in declaring a chart, and the names that its functions get."""

import json
import linecache
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import perdure
from perdure.testing import Simulator


@dataclass
class Count:
    n: int = 0


@dataclass
class Go: ...


@dataclass
class Card:
    type: str


def wants_card(count, event: Card): ...


async def is_async(count): ...


def returns_unknown(count) -> "Missing": ...  # noqa: F821


def two_states():
    chart = perdure.Chart("it", Count)
    return chart, chart.state("a"), chart.state("b")


MISTAKES = {
    "expected a state": lambda chart, a, b: a.on(Go, to="b"),
    "belongs to another chart": lambda chart, a, b: a.on(Go, to=two_states()[2]),
    "cannot be active together": lambda chart, a, b: a.on(Go, to=[a, b]),
    "is a state here already": lambda chart, a, b: chart.final("a"),
    "expected an event's class": lambda chart, a, b: a.on(Go()),
    "its field 'type' is the event's own": lambda chart, a, b: a.on(Card),
    "two classes have the event type": lambda chart, a, b: a.defer(Go, dataclass(type("Go", (), {}))),
    "is not a wildcard": lambda chart, a, b: a.on("pay*"),
    "has no fixed length": lambda chart, a, b: a.after("1 month"),
    "did you mean 'reenter'": lambda chart, a, b: a.on(Go, re_enter=True),
    "unknown key 'retries'": lambda chart, a, b: a.invoke(lambda count: 1, retries=1),
    "max_retries is -1": lambda chart, a, b: a.entry.action(lambda count: 1, retry=-1),
    "expected a function": lambda chart, a, b: a.on(Go, when=True),
    "is async": lambda chart, a, b: a.on(Go, when=is_async),
    "missing a required argument: 'c'": lambda chart, a, b: a.on(Go).update(lambda a, b, c: None),
    "only an action or an actor": lambda chart, a, b: a.on(Go, when=lambda count, effect: True),
    "takes a Card as its event, but is given a Go": lambda chart, a, b: a.on(Go).update(wants_card),
    "but is given none": lambda chart, a, b: a.after("1s").update(wants_card),
    "cannot be resolved": lambda chart, a, b: a.invoke(returns_unknown),
    "no name of their own": lambda chart, a, b: a.entry.emit(lambda count: "A").emit(lambda count: "B"),
    "has no value of its own": lambda chart, a, b: a.on(Go, when=not b.is_active),
    "can never be taken": lambda chart, a, b: a.done(to=b),
    "is not inside": lambda chart, a, b: a.state("inner") and a.initial(to=b),
    "write Go(": lambda chart, a, b: a.entry.emit(Go),
    "expected a chart": lambda chart, a, b: a.invoke_child(wants_card),
    "use invoke_child": lambda chart, a, b: a.invoke(two_states()[0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_at_the_users_line(message):
    chart, a, b = two_states()
    with pytest.raises(perdure.ChartError) as raised:
        MISTAKES[message](chart, a, b)
        Simulator(chart)
    [problem] = raised.value.problems
    assert message in str(problem) and problem.file == __file__
    assert message in linecache.getline(problem.file, problem.line)


def test_a_chart_in_use_cannot_be_added_to():
    chart, a, b = two_states()
    transition = a.on(Go, to=b)
    Simulator(chart)
    for late in (lambda: a.on("X"), lambda: chart.state("c"), lambda: transition.emit("X"), lambda: a.defer("X")):
        with pytest.raises(perdure.ChartError, match="in use"):
            late()


def test_a_chart_cannot_be_its_own_child_or_have_no_state():
    chart, a, _ = two_states()
    a.invoke_child(chart)
    with pytest.raises(perdure.ChartError, match="among its own children"):
        Simulator(chart)
    with pytest.raises(perdure.ChartError, match="no states"):
        perdure.Engine("sqlite:///:memory:", [perdure.Chart("empty", Count)])


def test_an_input_that_leaves_a_field_of_the_context_unset_is_refused():
    with pytest.raises(perdure.TransitionError, match="context.type"):
        chart = perdure.Chart("it", Card, input=Count)
        chart.state("a")
        Simulator(chart)


def guards(chart):
    states = json.loads(chart.definition)["chart"]["states"]
    return {event: [each["guard"] for each in transitions] for event, transitions in states["a"]["on"].items()}


def test_a_function_is_known_by_its_own_name_or_else_by_its_place():
    def over(limit):
        def is_over(count):
            return count.n > limit

        return is_over

    def is_zero(count):
        return not count.n

    chart, a, b = two_states()
    a.on("W", when=is_zero), a.on("W", to=b, when=is_zero)
    a.on("X", to=b, when=lambda count: True)
    a.on("Y", when=over(1)), a.on("Z", when=over(5))
    assert guards(chart) == {"W": ["is_zero"] * 2, "X": ["when:a:X:b"], "Y": ["when:a:Y"], "Z": ["when:a:Z"]}
    snapshot = Simulator(chart, Count(3)).snapshot
    assert [chart.step(snapshot, {"type": type}, 0).outcome for type in "YZ"] == ["applied", "ignored"]


def test_the_order_in_which_unrelated_parts_are_declared_changes_no_hash():
    def declared(order):
        chart, a, b = two_states()
        parts = [
            lambda: a.on(Go, to=b),
            lambda: a.on("X").emit("Y"),
            lambda: a.entry.log("hello"),
            lambda: b.on(dataclass(type("Back", (), {})), to=a),
            lambda: a.defer("P"),
            lambda: a.defer("Q"),
        ]
        for part in parts[::order]:
            part()
        return chart.hash

    assert declared(1) == declared(-1)


def test_threads_that_use_a_new_chart_together_get_the_same_machine():
    chart, a, b = two_states()
    a.on(Go, to=b)
    with ThreadPoolExecutor(8) as pool:
        assert len({id(program) for program in pool.map(lambda _: chart.program, range(8))}) == 1


def test_every_attribute_of_a_machine_compiles_a_chart():
    assert vars(perdure.load({"states": ["a"]})).keys() - {"id"} == perdure.Machine.__annotations__.keys()


def test_reading_a_context_needs_something_that_has_one():
    chart, _, _ = two_states()
    assert chart.context(Simulator(chart, Count(2)).snapshot) == Count(2)
    with pytest.raises(perdure.UsageError, match="an instance or a snapshot"):
        chart.context("o-1")
