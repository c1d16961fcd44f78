"""A proof and the real engine agree, in both directions."""

import os
import random
import threading

import pytest

import perdure
from perdure.analysis import prove, replay
from perdure.testing import VirtualClock
from tests.proof import bugs
from tests.proof.bugs import BUGS, expr, send
from tests.waiting import until, working

SEEDS = int(os.environ.get("PERDURE_PROOF_SEEDS", "12"))
EVENTS = ("A", "B")


def random_chart(dice, id, depth=0):
    """Its states, data and calls are finite. Timers, functions, messages and a child race with each other."""
    actors = {}

    def go(names):
        marks = {"context": {"mark": dice.randrange(2)}} if dice.random() < 0.4 else {}
        return {"target": dice.choice(names), **marks}

    def state(name, names):
        found = {"on": {event: go(names) for event in EVENTS if dice.random() < 0.5 and not depth}}
        found["after"] = {dice.choice([2000, 3000, 7000]): go(names)}
        if depth:
            found["on"]["POKE"] = go(names)
            found["entry"] = [send("parent", "HELLO")] * (dice.random() < 0.5)
        elif (kind := dice.choice(["idle", "defer", "call", "fan", "child"])) == "defer":
            found = {"after": found["after"], "defer": "A"}
        elif kind == "child" and not actors:
            actors["child"] = random_chart(dice, "child", depth + 1)
            found["invoke"] = {"id": "it", "src": "child", "onDone": go(names), "onError": go(names)}
            found["on"].update(HELLO={"context": {"mark": expr("1 - context.mark")}}, B={"actions": send("it", "POKE")})
        elif kind != "idle":
            found["invoke"] = {"src": "work", "onDone": go(names), "onError": go(names), "settle": dice.random() < 0.3}
            found["invoke"] |= {"each": [0, 1], "concurrency": dice.choice([1, 2])} if kind == "fan" else {}
        return found

    def region(names):
        states = {name: state(name, [*names[place + 1 :], "end"]) for place, name in enumerate(names)}
        return {"initial": names[0], "states": {**states, "end": {"type": "final"}}}

    body = region("ab") if depth else {"type": "parallel", "states": {"l": region("abc"), "r": region("xy")}}

    def work():
        if dice.random() < 0.6:
            raise ConnectionError

    return perdure.load({"id": id, "context": {"mark": 0}, **body}, actors={**actors, "work": work})


def view(snapshot):
    return snapshot.state, snapshot.context["mark"], snapshot.status


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_engine_reaches_no_state_that_the_proof_did_not(seed, tmp_path):
    dice, proved = random.Random(seed), set()
    machine = random_chart(dice, "root")

    def note(world):
        proved.update([("root", view(world.snapshot)), *(("child", view(each)) for each in world.children.values())])

    assert prove(machine, always=[note], repeats=1).verdict == "holds"
    retry = perdure.Retry(max_retries=1, base_delay=1500, jitter=0)
    with perdure.VirtualEngine(f"sqlite:///{tmp_path}/engine.db", [machine], retry=retry) as engine:
        for number in range(8):
            engine.start("root", f"r{number}")
        for _ in range(12):
            for number in dice.sample(range(8), 3):
                engine.send(f"r{number}", dice.choice(EVENTS))
            engine.advance(dice.randrange(2500))
        engine.advance("1h")
        seen = {
            (it.chart, view(engine.snapshot_at(it.id, n))) for it in engine.list() for n in range(1, it.version + 1)
        }
    # A child that has ended is shown to invariants only until its parent has the result.
    assert {each for each in seen if each[0] == "root" or each[1][2] == "active"} - proved == set() and len(seen) > 2


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_path_to_any_state_of_a_random_chart_replays_to_it_on_the_simulator(seed):
    dice, machine, worlds = random.Random(seed), random_chart(random.Random(seed), "root"), {}

    def gist(world):
        return view(world.snapshot), [(id, view(each)) for id, each in world.children.items()], world.calls

    prove(machine, always=[lambda world: worlds.update({repr(gist(world)): None})], repeats=1, limit=500)
    for goal in dice.sample(list(worlds), 3):
        always = [lambda world, goal=goal: repr(gist(world)) != goal]
        proof = prove(machine, always=always, repeats=1)
        replay(machine, proof.path.steps[:-1], always=always if proof.story else [])
        with pytest.raises(AssertionError):
            replay(machine, proof.path.steps, always=always)


class Functions:
    """Each call waits until a step lets its work be done, and until another gives its result."""

    def __init__(self):
        self.calls, self.results, self.begun, self.done = [], {}, set(), set()
        self.is_over = threading.Event()

    def named(self, name):
        def call():
            self.begun.add(name)
            until(lambda: name in self.done or name in self.results or self.is_over.is_set())
            self.calls += [name] * (name in self.done)
            until(lambda: name in self.results or self.is_over.is_set())
            if isinstance(result := self.results.get(name), Exception):
                raise result
            return result

        return call


@pytest.mark.parametrize("name", ["refund_overtakes_charge", "approval_lost_to_deadline", "stock_not_released"])
def test_a_counterexample_happens_on_the_engine(name, tmp_path):
    make, options, _, _ = BUGS[name]
    machine, functions, clock = make(True), Functions(), VirtualClock()
    path, compiled = prove(machine, **options).path, machine.program.compiled
    sources = {invoke.id: invoke.src for state in machine.chart.states for invoke in state.invokes}
    actions = {each: lambda **params: None for each in compiled.actions}
    bound = machine.provide(actions=actions, actors={src: functions.named(src) for src in compiled.actors})
    url = f"sqlite:///{tmp_path}/engine.db"
    with perdure.Engine(url, [bound], clock=clock, lease="3000 days", poll_interval=5) as engine, working(engine):
        engine.start(bound, "it", options.get("input"))
        for count, step in enumerate(path.steps, 1):
            if src := sources.get(step.actor):
                until(lambda: src in functions.begun)
            if step.kind in ("take_effect", "resolve"):
                functions.done.add(src)
                until(lambda: src in functions.calls)
            if step.kind in ("resolve", "reject"):
                functions.results[src] = step.value
            elif step.kind == "send":
                engine.send("it", step.value)
            elif step.kind == "advance":
                clock.advance(step.value)
            expected = replay(machine, path.steps[:count], input=options.get("input"), calls=[]).snapshot.state
            until(lambda: engine.get("it").state == expected)  # noqa: B023
        functions.is_over.set()
        assert engine.get("it").state == path.snapshot.state
    assert functions.calls == {
        bugs.refund_overtakes_charge: ["refund", "charge"],
        bugs.stock_not_released: ["reserve", "refund"],
    }.get(make, [])
