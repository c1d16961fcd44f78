"""Limits, priorities and fairness under the same faults: one tenant floods, and others come now and then."""

from collections import defaultdict

import perdure
from perdure import Limit
from tests.simulation.record import Record
from tests.simulation.simulation import WORKERS, Simulation

FLOOD, KEYS, AT_ONCE = 60, 3, 2
# In milliseconds: from one start of a key to the next, and how late a start may be.
INTERVAL, TOLERANCE = 4000, 160
# Each of these may cost a worker one turn that it had given out.
_LOST_TURNS = ("outage", "race", "lost reply", "restart", "stop")


def _claim(deps, effect, context):
    return deps.perform("claim", effect, context)


_INVOKE = {"src": "claim", "onDone": "end", "onError": "end"}
_CHART = {"id": "claim", "tenant": "context.tenant", "priority": "context.priority", "initial": "open"}
_STATES = {"open": {"invoke": _INVOKE}, "end": {"type": "final"}}


class Tenants:
    """The clients. The flood's ids sort first, so the order of ids would not be fair either."""

    def __init__(self, random):
        self.random, self.outbox = random, []
        self.starts = [
            (f"a{n}", {"tenant": "flood", "priority": 0, "key": n % KEYS if n % 4 == 0 else f"f{n}"})
            for n in range(FLOOD)
        ]
        self.later = [(f"small{n}", {"tenant": n, "priority": 0, "key": f"s{n}"}) for n in range(3)]
        self.later += [(f"urgent{n}", {"tenant": "flood", "priority": 1, "key": f"u{n}"}) for n in range(3)]
        random.shuffle(self.later)

    @property
    def are_done(self):
        return not (self.starts or self.later)

    def call(self, engine):
        if not self.starts and self.later and self.random.random() < 0.2:
            self.starts.append(self.later.pop())
        for start in self.starts[:30]:
            engine.start("claim", *start)
            self.starts = [each for each in self.starts if each is not start]


class FlowRecord(Record):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.last_starts = {}
        # For each claim that has yet to be leased: when it came and the faults by then, and the flood's leases since.
        self.waiting, self.passed = {}, defaultdict(int)

    def faults(self):
        return sum(self.counts[name] for name in _LOST_TURNS)

    def committed(self, id, began, read):
        before = self.current[id].instance if id in self.current else None
        super().committed(id, began, read)
        leased = [it for it in self.instances if any(effect.status == "running" for effect in it.effects)]
        keys = [it.context["key"] for it in leased]
        self.require(len(keys) <= AT_ONCE and len(set(keys)) == len(keys), "limits", "leases on the keys", keys)
        if before is None and not id.startswith("a"):
            self.waiting[id] = self.clock.now(), self.faults()
        elif self.current[id].instance in leased and not any(it.status == "running" for it in before.effects):
            self._note_lease(id, began)

    def _note_lease(self, id, began):
        if self.waiting.pop(id, None) is not None:
            self.note("turn taken", id, "after", self.passed[id])
        for other, (came, faults) in self.waiting.items() if id.startswith("a") else ():
            self.passed[other] += began > came
            # Each worker keeps its own turns, and a priority needs none.
            guarantee, turns = ("priority", 0) if other.startswith("urgent") else ("fairness", WORKERS)
            most = AT_ONCE * (turns + self.faults() - faults)
            self.require(self.passed[other] <= most, guarantee, other, "was passed", self.passed[other], "times")

    def begin(self, name, effect, arguments, life, claimed):
        now, key = self.clock.now(), arguments["key"]
        is_in_time = now - self.last_starts.get(key, 0) >= INTERVAL - TOLERANCE
        self.require(is_in_time, "rate", "key", key, "was called at", self.last_starts.get(key), "and", now)
        self.last_starts[key] = now
        return super().begin(name, effect, arguments, life, claimed)


class FlowSimulation(Simulation):
    machines = (perdure.load({**_CHART, "states": _STATES}, actors={"claim": _claim}),)
    record_class = FlowRecord

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.limits = {"claim": [AT_ONCE, Limit(concurrency=1, rate=f"1/{INTERVAL}ms", per="context.key")]}
        self.clients = Tenants(self.random)
        self.operator.meddle = self.operator.archive = lambda engine: None

    def audit(self):
        ended = [it.id for it in self.record.instances if it.status == "done"]
        self.record.require(len(ended) == FLOOD + 6, "progress", "only these have ended:", ended)
