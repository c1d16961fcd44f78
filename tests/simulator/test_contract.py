from contextlib import nullcontext

import perdure
from perdure.testing import HostContract
from tests.simulator.host import SimulatorHost


def lasting(machine):
    """A call takes no time on the simulator, so the contract's slow function lasts by waiting for a retry."""
    slow = machine.bindings.find("actors", "slow")

    def begin():
        slow()
        raise perdure.Failure("not yet", retry=True)

    return machine.provide(actors={"slow": begin}) if slow else machine


class TestSimulator(HostContract):
    # All that is due has been done when a call returns.
    patience = 0

    def host(self, machines):
        return nullcontext(SimulatorHost(map(lasting, machines)))
