from functools import partial

import pytest

import perdure
from perdure.testing import VirtualClock
from tests.hosts import scenarios, typed
from tests.hosts.rivet.cases import RivetCases, chart
from tests.hosts.rivet.double import open_double


class TestDouble(RivetCases):
    host = staticmethod(open_double)


@pytest.mark.parametrize("trace", scenarios.UNTIMED[1::16], ids=lambda trace: trace.name)
def test_it_does_what_xstate_did(trace):
    scenarios.replay(open_double, trace)


@pytest.mark.parametrize("trace", scenarios.TIMED[1::2], ids=lambda trace: trace.name)
def test_its_timers_do_what_those_of_xstate_did(trace):
    clock = VirtualClock()
    scenarios.replay(partial(open_double, clock=clock), trace, clock)


@pytest.mark.parametrize(("size", "kept"), [(0, 20), (9_000, 3), (11_000, 20)])
def test_dead_letters_keep_within_their_room(size, kept):
    idle = {"on": {"BAD": {"target": "end", "guard": "broken"}, "GO": "end"}}
    machine = perdure.load(chart(idle=idle), guards={"broken": lambda: 1 / 0})
    events = [{"type": "BAD", "n": n, "text": "x" * size} for n in range(25)]
    with open_double([machine], retry=perdure.Retry(max_retries=0)) as host:
        host.start("subject", "a")
        for event in (*events, "GO"):
            host.send("a", event)
        host.result("a")
        expected = events[-kept:] if size < 10_000 else [{"type": "BAD"}] * kept
        assert [letter["event"] for letter in host.dead_letters("a")] == expected


@pytest.mark.parametrize("ending", typed.RESULTS)
def test_a_typed_chart_goes_as_on_the_engine(ending, tmp_path):
    typed.agrees_with_the_engine(open_double, ending, tmp_path)
