"""A chart whose one function notes who it was called for."""

import threading

import perdure
from tests.engine.charts import expr

RANKED = {"tenant": "context.tenant", "priority": "get(context, 'priority', 0)"}


def task(work, id="task", invoke=None, first=None, **keys):
    """Invokes `work`, at once or else after the state `first`."""
    states = {"working": {"invoke": {"id": "work", "src": "work", "onDone": "done", **(invoke or {})}}}
    states = ({"first": first} if first else {}) | states | {"done": {"type": "final"}}
    return perdure.load({"id": id, "initial": next(iter(states)), "states": states, **keys}, actors={"work": work})


def fan_out(work, id="task", **keys):
    return task(work, id, {"each": "context.items", "input": expr("item")}, **keys)


def start_many(engine, chart, tenant, count, **context):
    ids = [f"{tenant}-{number}" for number in range(count)]
    messages = [
        perdure.Message(id, "NOTHING", start=chart, input={"id": id, "tenant": tenant, **context}) for id in ids
    ]
    assert {each.outcome for each in engine.send_many(messages)} <= {"ignored", "applied"}
    return ids


class Calls:
    """A function that notes each call's tenant, and the time if it has a clock."""

    def __init__(self, clock=None):
        self.tenants, self.times, self.clock = [], [], clock

    def __call__(self, effect):
        self.tenants.append(effect.instance_id.partition("-")[0])
        if self.clock:
            self.times.append(self.clock.now())


class Held:
    """A function whose calls stay until they are let go."""

    def __init__(self):
        self.running, self.lock, self.is_open = {}, threading.Lock(), False

    def __call__(self, effect, input):
        release = threading.Event()
        with self.lock:
            self.running[effect.instance_id, str(input)] = release
            if self.is_open:
                release.set()
        assert release.wait(60)
        with self.lock:
            del self.running[effect.instance_id, str(input)]

    @property
    def tenants(self):
        with self.lock:
            return sorted(id.partition("-")[0] for id, _ in self.running)

    def open(self):
        with self.lock:
            self.is_open = True
            for release in self.running.values():
                release.set()
