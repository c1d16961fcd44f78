"""The differences that random charts avoid or allow are real: each host does what its cell of the table says."""

import asyncio
from contextlib import contextmanager, nullcontext, suppress

import pytest

import perdure
from tests.hosts.differential import drivers
from tests.hosts.differential.charts import Functions
from tests.hosts.differential.table import declares
from tests.simulator.host import SimulatorHost
from tests.waiting import until

LATER = {"base_delay": "1h"}


@pytest.fixture(params=["Engine", "Temporal", "Rivet", "Simulator"])
def name(request):
    return request.param


@contextmanager
def started(name, states, folder, **functions):
    machine = perdure.load({"id": "c0", "initial": "a", "states": states}, actions=functions, actors=functions)
    with {
        "Engine": lambda: drivers.open_engine(machine, Functions(), folder),
        "Temporal": lambda: drivers.open_temporal(machine),
        "Rivet": lambda: drivers.open_rivet(machine),
        "Simulator": lambda: nullcontext(drivers.Driver(SimulatorHost([machine]))),
    }[name]() as driver:
        driver.start("it")
        yield driver


def state_of(driver):
    until(driver.is_idle)
    return driver.view("it")[0] if isinstance(driver, drivers.Engine) else driver.host.snapshot("it").state


def test_an_event_while_an_action_waits_for_its_retry(name, tmp_path):
    calls = []

    async def flaky():
        calls.append(None)
        raise ConnectionError

    states = {"a": {"entry": {"type": "flaky", "retry": LATER}, "on": {"GO": "b"}}, "b": {}}
    with started(name, states, tmp_path, flaky=flaky) as driver:
        until(lambda: driver.is_idle() and calls)
        driver.send("it", "GO")
        runs_ahead = declares("An event or timer while an earlier effect waits", name, "Applied at once")
        assert state_of(driver) == ("b" if runs_ahead else "a")


def test_the_result_of_a_stopped_actor(name, tmp_path):
    calls, ids = [], []

    async def fail(input):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(input)
        calls.append(None)
        raise perdure.Failure("no")

    invoke = {"src": "fail", "each": [0, 0.05], "onError": "b"}
    states = {"a": {"invoke": invoke}, "b": {"on": {"GO": {"actions": "note"}}}}
    with started(name, states, tmp_path, fail=fail, note=lambda effect: ids.append(effect.id)) as driver:
        until(lambda: state_of(driver) == "b" and len(calls) == 2)
        until(driver.is_idle)
        driver.send("it", "GO")
        until(lambda: driver.is_idle() and ids)
    assert ids == ["2:0" if declares("The result of a stopped actor", name, "Dropped") else "3:0"]
