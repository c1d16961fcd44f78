"""One way to drive and observe each host. A view is a state, a context, and the ending once all effects have run."""

import asyncio
from contextlib import contextmanager

import perdure
from perdure.hosts.inngest.relay.ids import GATES
from perdure.hosts.turns.wire import key_of
from perdure.testing import VirtualClock
from tests.hosts.differential.virtual_loop import VirtualLoop
from tests.hosts.inngest.host import hosting
from tests.hosts.inngest.relayed import relayed
from tests.hosts.rivet import double as rivet
from tests.hosts.temporal import double as temporal
from tests.waiting import working

RETRY = perdure.Retry(jitter=0)


def view_of(snapshot, has_effects):
    has_ended = snapshot.status != "active" and not has_effects
    return snapshot.state, snapshot.context, (snapshot.status, snapshot.output, snapshot.error) if has_ended else None


class Driver:
    # How many seconds the host may take to catch up with the simulator.
    patience = 30

    def __init__(self, host):
        self.host = host

    def start(self, id):
        self.host.start("c0", id)

    def send(self, id, event):
        self.host.send(id, event)

    def is_idle(self):
        return True

    def view(self, id):
        snapshot = self.host.snapshot(id)
        return snapshot.state, snapshot.context, self.ending(id) if self.has_ended(id) else None

    def ending(self, id):
        try:
            return "done", self.host.result(id), None
        except perdure.InstanceCancelledError:
            return "stopped", None, None
        except perdure.Failure as failure:
            return "error", None, {"type": failure.type, "message": failure.message, "data": failure.data}


class Engine(Driver):
    def __init__(self, engine, clock, functions):
        self.host, self.clock, self.functions = engine, clock, functions

    def send(self, id, event):
        self.host.cancel(id) if event == "xstate.stop" else self.host.send(id, event)

    def advance(self, milliseconds):
        self.clock.advance(milliseconds)

    def view(self, id):
        instance = self.host.get(id)
        return view_of(instance.snapshot, instance.effects)

    def is_idle(self):
        """The clock must not move before the engine has stored each failure with the time of its retry."""
        instances = self.host.list()
        running = [effect.name for each in instances for effect in each.effects if effect.status == "running"]
        has_events = any(each.waiting_events for each in instances)
        return not has_events and running == ["endless"] * len(self.functions.unfinished)

    def incidents(self):
        return {each.id: each.incident.error for each in self.host.list(incident=True)}


class Double(Driver):
    patience = 0

    def __init__(self, host, loop):
        self.host, self.loop = host, loop

    def advance(self, milliseconds):
        self.host.advance(milliseconds)
        self.loop.seconds += milliseconds / 1000

    def is_idle(self):
        self.loop.run_until_idle()
        return True


class Temporal(Double):
    def has_ended(self, id):
        return self.host.workflows[id].task.done()


class Rivet(Double):
    def has_ended(self, id):
        return self.host.actors[key_of(id)].ended


class RivetOnThisThread(rivet.DoubleHost):
    def _call(self, id, action, args, creates):
        async def call():
            return getattr(self, action)(key_of(id), *args)

        return self.loop.run_until_complete(call())


class Inngest(Driver):
    def has_ended(self, id):
        return self.host.run(id).status != "running"


class Relays(Driver):
    def __init__(self, host, clock, functions):
        self.host, self.clock, self.functions = host, clock, functions

    def advance(self, milliseconds):
        """Waits end on whole seconds. One that ends early does no harm."""
        self.clock.advance(milliseconds)
        self.host.server.advance(milliseconds / 1000 + 1)

    def has_ended(self, id):
        return bool(self.host.events("ended", id))

    def is_idle(self):
        with self.host.server.lock:
            runs, attempts, relays = (self.host.runs(name, status="running") for name in ("run", "attempt", "relay"))
            are_started = all(run.sleep for gate in GATES for run in self.host.runs(gate, status="running"))
            return (
                are_started
                and all(run.wait for run in runs)
                and not relays
                and len(attempts) == len(self.functions.unfinished)
            )


class TemporalServer(Driver):
    def has_ended(self, id):
        return self.host.run(self.host.handle(id).describe()).close_time is not None


@contextmanager
def open_engine(machine, functions, folder):
    clock = VirtualClock()
    options = {"retry": RETRY, "clock": clock, "lease": "3000 days", "poll_interval": 5}
    with perdure.Engine(f"sqlite:///{folder}/engine.db", [machine], **options) as engine, working(engine, grace=0):
        yield Engine(engine, clock, functions)


@contextmanager
def open_temporal(machine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop = runner.get_loop()
        host = temporal.DoubleHost(loop.run_until_complete, [machine], retry=RETRY, clock=VirtualClock())
        yield Temporal(host, loop)


@contextmanager
def open_rivet(machine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop = runner.get_loop()
        yield Rivet(RivetOnThisThread(loop, [machine], None, RETRY, VirtualClock()), loop)


@contextmanager
def open_inngest(machine, server):
    with hosting(server, [machine], retry=RETRY) as host:
        yield Inngest(host)


@contextmanager
def open_relays(machine, functions, server):
    clock = VirtualClock()
    with relayed(server, [machine], clock, retry=RETRY) as host:
        yield Relays(host, clock, functions)


@contextmanager
def open_server(machine, host):
    host.machines = [machine]
    host.restart()
    try:
        yield TemporalServer(host)
    finally:
        host.stop()
