import asyncio
import threading
from contextlib import contextmanager
from functools import partial

import pytest

from perdure.core.calling import failure_data
from perdure.testing import HostContract
from tests.hosts import scenarios
from tests.hosts.inngest.host import hosting


class TestInngest(HostContract, scenarios.Identity, scenarios.NoSteps):
    gaps = ("timers", "children", "stopping_actors")

    @pytest.fixture(autouse=True)
    def _host(self, server):
        self.host = partial(hosting, server)


def traces(kind):
    chosen = [trace for trace in scenarios.UNTIMED if trace.kind == kind]
    return pytest.mark.parametrize("trace", chosen, ids=lambda trace: trace.name)


@traces("structure")
def test_it_does_what_xstate_did(server, trace):
    scenarios.replay(partial(hosting, server), trace)


@contextmanager
def handing_over(server, machines):
    """A user's runtime: a step hands each actor to a worker, whose result comes back as an event."""
    workers = {}

    def work(effect, key):
        try:
            result = effect.done(asyncio.run(effect.execute()))
        except Exception as error:
            result = effect.failed(failure_data(error))
        if not effect.effect.cancelled:
            host.send("t", result, reply_to=key)

    def runtime(meta, effect):
        def start():
            workers[effect.token] = effect, threading.Thread(target=work, args=(effect, meta.idempotency_key))
            workers[effect.token][1].start()

        def stop():
            workers[effect.token][0].effect.cancelled = True

        return {
            "start_actor": lambda effect: host.step.run(meta.id, start),
            "stop_actor": lambda effect: host.step.run(meta.id, stop),
        }

    with hosting(server, machines, runtime=runtime) as host:
        try:
            yield host
        finally:
            for effect, _ in list(workers.values()):
                effect.effect.cancelled = True
            for _, thread in list(workers.values()):
                thread.join()


@traces("invokes")
def test_with_a_runtime_that_hands_actors_over_it_does_what_xstate_did(server, trace):
    scenarios.replay(partial(handing_over, server), trace)


@pytest.mark.parametrize("src", ["charge", "lookup"])
def test_with_settle_a_time_out_waits_for_the_function(server, src):
    scenarios.a_time_out_waits_to_settle(partial(hosting, server), src)
