"""Several processes of the real engine on one thread. A seed decides who moves next, and what goes wrong."""

from contextlib import closing
from random import Random

import perdure
from perdure.testing import VirtualClock
from tests.simulation import charts, internals
from tests.simulation.checks import Audit
from tests.simulation.people import ORDERS, Clients, Operator
from tests.simulation.record import LEASE, MAX_RETRIES, Record, is_busy
from tests.simulation.world import Loop, World

WORKERS, SENDERS = 3, 2
STEPS, _FOCUSED_STEPS = 600, 100
_MAX_DRAINING_ROUNDS = 150
_MAX_STORE_CALLS = 100_000
_MAX_NESTING = 3
_MAX_FREEZES, _MAX_FROZEN_ROUNDS, _MAX_PINGS = 3, 12, 30
_MACHINES = list(charts.machines(lambda deps: deps.is_busy()).values())


class BrokenGuaranteeError(AssertionError):
    def __init__(self, seed, record):
        self.guarantees = {guarantee for guarantee, _ in record.violations}
        found = [f"{guarantee}: {details}" for guarantee, details in record.violations[:10]]
        replay = f"To replay it, set PERDURE_SIMULATION_SEEDS={seed}. The trace ends with:"
        super().__init__("\n".join([*found, replay, *record.trace[-40:]]))


# Neither is an `Exception`, which the engine would take for a failed commit and survive.
class _Crash(BaseException):
    pass


class _Halt(BaseException):
    pass


class Faults:
    """What the store asks at each call. Every seed has its own mix, in which some faults are absent."""

    def __init__(self, random, record, step, may_freeze):
        self.random, self.record, self.clock = random, record, record.clock
        self.step, self.may_freeze = step, may_freeze
        most = {"outage": 0.01, "race": 0.4, "crash before": 0.02, "crash after": 0.02, "lost reply": 0.06}
        most.update({"pause": 0.1, "stall": 0.02, "jump": 0.015, "crash": 0.005, "stop": 0.005})
        most.update(
            {"freeze at write": 0.02, "freeze at import": 0.5, "freeze at start": 0.5, "freeze at message": 0.5}
        )
        self.rates = {name: rate * random.choice([0, 0.3, 1, 1]) for name, rate in most.items()}
        self.lasting_rates = {}
        self.calls = self.down_until = 0

    def focus_on(self, fault):
        """This kind of freeze strikes wherever it can, to the end. So does the one at an import, and no other fault."""
        self.rates = self.lasting_rates = {fault: 1, "freeze at import": 1}

    def strikes(self, name):
        return self.random.random() < self.rates.get(name, 0) and self.record.note(name)

    def end(self):
        self.rates, self.down_until = self.lasting_rates, 0

    def is_unavailable(self):
        self.calls += 1
        self.record.require(self.calls < _MAX_STORE_CALLS, "progress", "the engine spins")
        if self.record.violations:
            raise _Halt("simulated")
        if self.strikes("outage"):
            self.down_until = self.clock.now() + self.random.choice([1, 1, 20, 400])
        return self.clock.now() < self.down_until

    def let_others_in(self, fault="race"):
        if self.strikes(fault):
            for _ in range(self.random.randint(1, 4)):
                self.step()

    def before_write(self):
        if self.strikes("crash before"):
            raise _Crash("simulated")

    def after_write(self):
        if self.strikes("crash after"):
            raise _Crash("simulated")
        self.let_others_in("pause")

    def loses_reply(self):
        return self.strikes("lost reply")


class Simulation:
    machines, limits, record_class = _MACHINES, charts.LIMITS, Record

    def __init__(self, seed, url, reader, loop):
        self.url, self.reader, self.loop = url, reader, loop
        self.random, self.clock = Random(seed), VirtualClock(1_000_000)
        self.record = self.record_class(reader, self.clock)
        self.faults = Faults(self.random, self.record, self.step, self.may_freeze)
        self.world = World(self.random, self.record, loop, lambda: self.moving[-1])
        self.clients, self.operator = Clients(self.random, self.record), Operator(self.random, self.record)
        self.processes, self.stalled_until = [], {}
        # The processes that are in the middle of a move. Each but the last is held up at a call of the store.
        self.moving = []
        self.freezes = 0

    def spawn(self, name):
        engine = perdure.Engine(
            self.url,
            self.machines,
            deps=self.world,
            retry=perdure.Retry(max_retries=MAX_RETRIES, base_delay=200, jitter=0),
            lease=LEASE,
            max_concurrent_jobs=self.random.choice([2, 4, 20]),
            limits=self.limits,
            gap_timeout="15s",
            store_timeout=100,
            clock=self.clock,
        )
        loop = self.loop if name.startswith("worker") else None
        self.processes.append(internals.Process(name, engine, self.reader, self.faults, loop))

    def restart(self, process):
        self.record.note("restart", process.name)
        self.processes.remove(process)
        self.world.kill(process)
        self.spawn(process.name)

    def stop(self, process):
        """It finishes what it has begun, and another takes its place."""
        if process.is_worker:
            process.stop()
            self.spawn(f"worker{len(self.processes)}")

    def move(self, process, function, *arguments):
        self.moving.append(process)
        try:
            function(*arguments)
        except _Crash:
            self.restart(process)
        except perdure.StoreError as error:
            self.suspect(error)
        except Exception as error:
            raise _Halt("simulated") from error
        finally:
            self.moving.pop()
        self.loop.catch_up()

    def suspect(self, error):
        is_provoked = "simulated" in str(error) or "kept the instance locked" in str(error)
        self.record.require(is_provoked, "errors", repr(error))

    def step(self):
        random, now = self.random, self.clock.now()
        awake = [each for each in self.processes if self.stalled_until.get(each, 0) <= now]
        free = [each for each in awake if each not in self.moving]
        self.clock.advance(random.randrange(LEASE, 2 * LEASE) if self.faults.strikes("jump") else random.randrange(90))
        if not free or len(self.moving) >= _MAX_NESTING:
            return
        if random.random() < 0.04:
            self.world.mood = random.choice(["calm", "calm", "busy", "busy", "broken"])
        if self.faults.strikes("stall"):
            self.stalled_until[random.choice(free)] = now + random.randrange(2 * LEASE)
        elif doomed := [call.process for call in self.world.calls if call.is_deadly and call.process in free]:
            self.restart(doomed[0])
        elif self.faults.strikes("stop"):
            self.stop(random.choice(free))
        elif self.faults.strikes("crash"):
            self.restart(random.choice(free))
        else:
            self.make_a_move(awake, free)

    def make_a_move(self, awake, free):
        random, anyone = self.random, self.random.choice(free)
        moves = [
            (1.0, lambda: self.move(anyone, self.clients.call, anyone.engine)),
            (0.4, lambda: self.move(anyone, self.operator.meddle, anyone.engine)),
            (0.1, lambda: self.move(anyone, self.operator.archive, anyone.engine)),
        ]
        for process in free:
            moves += [
                (0.6 * process.is_worker, lambda it=process: self.move(it, it.work)),
                (2.0 * process.has_reports, lambda it=process: self.move(it, it.report)),
                (2.0 * len(process.ready), lambda it=process: self.start_job(it)),
            ]
        self.loop.catch_up()
        moves += [(0.6, lambda it=call: self.world.release(it)) for call in self.world.calls if call.process in awake]
        weights, functions = zip(*moves, strict=True)
        random.choices(functions, weights)[0]()

    def start_job(self, process):
        self.move(process, process.ready.pop(self.random.randrange(len(process.ready))))

    def may_freeze(self, pending):
        """Hold a writer up while the order that it is about to write is purged, and its id begins another life."""
        if len(self.moving) > 1 or self.freezes >= _MAX_FREEZES:
            return
        for id, kind, writes in pending:
            life = self.record.current.get(id)
            if (
                life
                and id in ORDERS
                and self.faults.strikes(f"freeze at {'import' if life.origin and writes else kind}")
            ):
                self.freezes += 1
                return self.replace(life, writes)

    def replace(self, life, writes):
        id, current, exports = life.id, self.record.current, self.operator.exports
        is_imported = self.random.random() < (0.8 if life.origin else 0.5)
        if is_imported and (id not in exports or self.random.random() < 0.3):
            self.let_another(self.operator.export, id)
        self.retire(life)
        if id not in current:
            self.let_another(self.operator.restore if is_imported and id in exports else self.clients.reuse, id)
        # If all lives counted revisions from one point, the new life would now reach the one that the writer has read.
        for _ in range(_MAX_PINGS):
            if current.get(id, life) is not life and current[id].writes < writes:
                self.let_another(self.clients.ping, id)

    def let_another(self, function, *arguments):
        process = self.random.choice([each for each in self.processes if each not in self.moving])
        self.move(process, function, process.engine, *arguments)

    def retire(self, life):
        for _ in range(_MAX_FROZEN_ROUNDS):
            self.let_another(self.operator.retire, life.id)
            if self.record.current.get(life.id) is not life:
                return
            before = [each.writes for each in self.record.family(life.id)]
            for process in [each for each in self.processes if each not in self.moving]:
                self.work_off(process)
            self.clock.advance(LEASE if [each.writes for each in self.record.family(life.id)] == before else 50)

    def work_off(self, process):
        """Let a process do all that it can do now. It may crash on the way."""
        if process.is_worker and process in self.processes:
            self.move(process, process.work)
        while process in self.processes:
            calls = [call for call in self.world.calls if call.process is process]
            if process.ready:
                self.start_job(process)
            elif calls:
                self.world.release(calls[0])
            else:
                return self.move(process, process.report)

    def unfinished(self):
        return [it for it in self.record.instances if is_busy(it) or (it.status == "active" and it.chart != "account")]

    def drain(self):
        self.record.note("drain")
        self.faults.end()
        self.world.recover()
        for _ in range(_MAX_DRAINING_ROUNDS):
            before = self.record.counts["commit"]
            for process in self.processes:
                self.move(process, self.clients.call, process.engine)
                self.work_off(process)
            self.move(process, self.operator.mend, process.engine)
            is_quiet = self.record.counts["commit"] == before
            if is_quiet and self.clients.are_done and not self.unfinished():
                return
            self.clock.advance(LEASE if is_quiet else 50)
        self.record.require(False, "progress", "stuck:", self.unfinished(), self.clients.outbox)

    def run(self, focus):
        if focus:
            self.faults.focus_on(focus)
        for role, count in (("worker", WORKERS), ("sender", SENDERS)):
            for number in range(count):
                self.spawn(f"{role}{number}")
        try:
            for _ in range(_FOCUSED_STEPS if focus else STEPS):
                self.step()
            self.drain()
        except _Halt as halt:
            if halt.__cause__:
                raise halt.__cause__ from None
        finally:
            for process in self.processes:
                self.world.kill(process)
        if not self.record.violations:
            self.audit()

    def audit(self):
        Audit(self.record).run()


def simulate(seed, url, focus=None, kind=Simulation):
    """Run one seed on an empty database, and return the record of it. A short run may `focus` on one fault."""
    with perdure.Engine(url) as reader, closing(Loop()) as loop:
        simulation = kind(seed, url, reader, loop)
        with (
            internals.virtual_threads_and_time(simulation.clock, simulation.random),
            internals.small_bounds(simulation.random),
            internals.logged_exceptions(simulation.suspect),
        ):
            simulation.run(focus)
    if simulation.record.violations:
        raise BrokenGuaranteeError(seed, simulation.record)
    return simulation.record
