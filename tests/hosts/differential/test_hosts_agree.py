"""Every host does what the simulator does with a random chart, except where the table of hosts says otherwise.

Set PERDURE_DIFFERENTIAL_SEEDS to run more charts.
"""

import os
import time
from contextlib import suppress
from typing import NamedTuple

import pytest

import perdure
from tests.hosts.differential import drivers
from tests.hosts.differential.charts import HOUR, Features, Functions, Generator
from tests.hosts.differential.table import declares
from tests.hosts.inngest.double import Server
from tests.hosts.temporal.real import RealHost, serving
from tests.simulator.host import SimulatorHost
from tests.waiting import until

SEEDS = int(os.environ.get("PERDURE_DIFFERENTIAL_SEEDS", "30"))


class Moment(NamedTuple):
    """A move, which is the start, an event or some milliseconds, and what the simulator shows once it is idle."""

    move: str | int | None
    views: dict
    calls: dict
    # The errors for which a host with incidents has one, by instance.
    failures: dict


def simulate(generator, root):
    functions = Functions(instant=declares("An attempt's time limit", "Simulator", "Never reached"))
    host = SimulatorHost([functions.machine(generator.charts)], retry=drivers.RETRY)

    def moment(move):
        snapshots = {id: host.snapshot(id) for id in list(functions.calls)}
        views = {id: drivers.view_of(it, host.instance(id).agenda.queue) for id, it in snapshots.items()}
        failures = {id: snapshots[id].error for id in (*functions.fatal, root) if snapshots[id].error}
        return Moment(move, views, {id: functions.record(id) for id in views}, failures)

    def wait(longest):
        if (due := host.next_due()) is not None and (leap := due - host.now) <= longest:
            host.advance(leap)
            moments.append(moment(leap))
            return True

    host.start("c0", root)
    moments = [moment(None)]
    for event in generator.script():
        # Hosts differ in "An event or timer while an earlier effect waits", so actions' short retries pass first.
        while wait(longest=60_000):
            pass
        if event is None:
            wait(longest=1000 * HOUR)
        elif host.snapshot(root).status == "active":
            host.send(root, event)
            moments.append(moment(event))
    return moments


def compare(name, driver, functions, moments, root):
    has_late_results = any(
        call[2] == "work" and call[3].get("final") and "index" in call[3]
        for calls in moments[-1].calls.values()
        for call in calls
    )
    first_field = 1 if has_late_results and declares("The result of a stopped actor", name, "Dropped") else 0

    def comparable(calls):
        return {id: [call[first_field:] for call in each] for id, each in calls.items()}

    def check(moment):
        is_idle = driver.is_idle()
        assert comparable({id: functions.record(id) for id in list(functions.calls)}) == comparable(moment.calls)
        assert {id: driver.view(id) for id in moment.views} == moment.views
        assert is_idle and driver.is_idle()

    for moment in moments:
        if moment.move is None:
            driver.start(root)
        elif isinstance(moment.move, int):
            driver.advance(moment.move)
        else:
            driver.send(root, moment.move)
        if moment.failures and declares("A failure that nothing handles", name, "An incident"):
            # From here on the instance waits for an operator, where the simulator's has ended.
            id, error = next(iter(moment.failures.items()))
            assert until(lambda: driver.incidents().get(id)) == error  # noqa: B023
            assert functions.record(id) == moment.calls[id]
            return
        eventually(check, moment, driver.patience)


def eventually(check, moment, patience):
    """Unlike `until`, this fails with the difference that remains."""
    deadline = time.monotonic() + patience

    def holds():
        with suppress(AssertionError, perdure.InstanceNotFoundError):
            check(moment)
            return True
        return time.monotonic() > deadline and check(moment) is None

    until(holds, 2 * patience + 30)


def run(name, seed, open_driver, features=None, root="root"):
    generator, functions = Generator(seed, features or Features()), Functions()
    moments = simulate(generator, root)
    with open_driver(functions.machine(generator.charts), functions) as driver:
        compare(name, driver, functions, moments, root)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_engine(seed, tmp_path):
    run("Engine", seed, lambda machine, functions: drivers.open_engine(machine, functions, tmp_path))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_temporal(seed):
    run("Temporal", seed, lambda machine, _: drivers.open_temporal(machine))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_rivet(seed):
    run("Rivet", seed, lambda machine, _: drivers.open_rivet(machine))


@pytest.fixture(scope="module")
def inngest():
    server = Server()
    yield server
    server.close()


@pytest.mark.parametrize("seed", range(SEEDS // 5))
def test_inngest(seed, inngest):
    can = not declares("Timers, children, stopping an actor", name := "Inngest, in your function", "Raise")
    run(name, seed, lambda machine, _: drivers.open_inngest(machine, inngest), Features(can, can, can))


@pytest.mark.parametrize("seed", range(SEEDS // 5))
def test_inngest_with_relays(seed, inngest):
    run("Inngest", seed, lambda machine, functions: drivers.open_relays(machine, functions, inngest))


@pytest.fixture(scope="module")
def temporal():
    with serving() as server:
        yield server


@pytest.mark.xdist_group("temporal")
@pytest.mark.parametrize("seed", range(SEEDS // 20))
def test_the_temporal_server(seed, temporal):
    """Its clock is real, so the charts have no timers."""
    host = RealHost(temporal, [], retry=drivers.RETRY, lease="1s")
    run("Temporal", seed, lambda it, _: drivers.open_server(it, host), Features(timers=False), host.id("root"))
