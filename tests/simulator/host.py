"""Simulators as a host: one for each instance that is started, on one virtual clock."""

import perdure
from perdure.core.calling import as_failure
from perdure.testing import Simulator


class Quiet(Simulator):
    """It has an id of its own, and a failure for good only ends its instance."""

    def __init__(self, id, *arguments, **options):
        self._id = id
        super().__init__(*arguments, **options)

    _fatal = property(lambda self: None, lambda self, error: None)


class SimulatorHost:
    """The simulator has no event ids and runs one family, so duplicates and sends to others are dealt with here."""

    def __init__(self, machines, retry=None):
        self.machines, self.retry = {machine.id: machine for machine in machines}, retry
        self.simulators, self.seen, self.now = {}, set(), 0

    def start(self, chart, id, input=None):
        if id not in self.simulators:
            self.simulators[id] = Quiet(id, self.machines[chart], input, self.now, retry=self.retry)
            self.forward()

    def send(self, id, event, event_id=None):
        if event_id is None or (id, event_id) not in self.seen:
            self.seen.add((id, event_id))
            self.simulators[id].send(event)
            self.forward()

    def forward(self):
        for simulator in self.simulators.values():
            while simulator.sent:
                if (message := simulator.sent.pop(0)).to == "instance":
                    self.send(message.target, message.event)

    def next_due(self):
        return min((each._later[0][0] for each in self.simulators.values() if each._later), default=None)

    def advance(self, milliseconds):
        self.now += milliseconds
        for simulator in self.simulators.values():
            simulator.advance(milliseconds)
        self.forward()

    def instance(self, id):
        return next(each._instances[id] for each in self.simulators.values() if id in each._instances)

    def snapshot(self, id):
        return self.instance(id).snapshot

    def result(self, id):
        while (snapshot := self.snapshot(id)).status == "active":
            self.advance(self.next_due() - self.now)
        if snapshot.status == "stopped":
            raise perdure.InstanceCancelledError(id)
        if snapshot.error:
            raise as_failure(snapshot.error)
        return snapshot.output

    def cancel(self, id):
        self.send(id, "xstate.stop")

    def restart(self):
        """The simulator stores nothing, so there is nothing to go on from."""
