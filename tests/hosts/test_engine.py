from contextlib import ExitStack, contextmanager

import pytest

import perdure
from perdure.testing import HostContract
from tests.hosts import scenarios
from tests.waiting import until, working


class EngineHost:
    def __init__(self, make):
        self.make, self.stack = make, ExitStack()
        self.restart()

    def restart(self):
        self.stack.close()
        self.engine = self.stack.enter_context(working(self.stack.enter_context(self.make()), grace="1s"))

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def snapshot(self, id):
        return self.engine.get(id).snapshot

    def result(self, id):
        """What other hosts end in, the engine holds as an incident."""
        it = until(
            lambda: (it := self.engine.get(id)) and (it.incident or (it.status != "active" and not it.effects)) and it
        )
        if it.incident:
            raise perdure.Failure(it.incident.error["message"], it.incident.error["type"])
        return self.engine.result(id)


@pytest.fixture
def open_host(engines):
    @contextmanager
    def open_host(machines, deps=None):
        host = EngineHost(lambda: engines(*machines, deps=deps, retry=perdure.Retry()))
        with host.stack:
            yield host

    return open_host


class TestEngine(HostContract, scenarios.Identity, scenarios.Relatives):
    @pytest.fixture(autouse=True)
    def _host(self, open_host):
        self.host = open_host


@pytest.mark.parametrize("story", scenarios.ORDERS)
def test_the_order_goes_as_on_the_simulator(open_host, story, tmp_path):
    scenarios.order_agrees_with_the_simulator(open_host, story, tmp_path)


@pytest.mark.parametrize("trace", scenarios.UNTIMED[::4], ids=lambda trace: trace.name)
def test_it_does_what_xstate_did_in_real_time(open_host, trace):
    scenarios.replay(open_host, trace)


class TestSettling(scenarios.Settling):
    pass
