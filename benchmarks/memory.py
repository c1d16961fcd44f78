"""perdure with no database: `machine.transition`, with its actions called."""

import gc
import json
import random
import sys
import time

import perdure
from benchmarks import charts
from benchmarks.measure import Counter, check, rate, ticks

CHARTS = {"flat": (charts.FLAT, 1), "functions": (charts.FLAT_WITH_FUNCTIONS, 1), "nested": (charts.NESTED, 4)}
CHARTS["typed"] = None, 1


def tick(chart, seconds):
    calls, (document, each) = Counter(), CHARTS[chart]
    machine = perdure.load(document, actions={"hit": calls.hit}) if document else charts.typed_ring()
    snapshot, _ = machine.initial_transition()

    def send():
        nonlocal snapshot
        snapshot, effects = machine.transition(snapshot, {"type": "TICK"})
        for effect in effects:
            effect.execute()

    return ticks(send, lambda: snapshot.context.get("n", 0) + calls.n, each, seconds)


def random_traces():
    """Every recorded trace whose chart has history and guards, and needs no host."""
    from tests.conformance.traces import TRACES

    structural = [trace for trace in TRACES if trace.kind == "structure"]
    return [trace for trace in structural if all(key in json.dumps(trace.chart) for key in ('"history"', '"guard"'))]


def replay(seconds):
    """Each pass sends every trace's events from its first snapshot."""
    cases, ends = [], {}
    for trace in random_traces():
        machine, ran = trace.machine()
        events = [step.do["send"] for step in trace.steps[1:]]
        cases.append((trace, machine, machine.initial_transition()[0], events, ran))

    def run():
        for trace, machine, snapshot, events, ran in cases:
            ran.clear()
            for event in events:
                snapshot, effects = machine.transition(snapshot, {"type": event})
                for effect in effects:
                    effect.execute()
            ends[trace.name] = snapshot

    found, _ = rate(run, sum(len(events) for *_, events, _ in cases), seconds)
    for trace, *_, ran in cases:
        trace.steps[-1].check(ends[trace.name], trace.steps[0].actions + ran)
    return {"rate": found}


def load(states):
    perdure.load(charts.FLAT)  # so that no import is timed
    document = charts.ring([f"s{index}" for index in range(states)])
    start = time.perf_counter()
    machine = perdure.load(document)
    snapshot, _ = machine.initial_transition()
    seconds = time.perf_counter() - start
    for _ in range(states + 1):
        snapshot, _ = machine.transition(snapshot, "TICK")
    check((snapshot.state, snapshot.context), ("s1", {"n": states + 1}), "after a lap")
    return {"each": seconds / states * 1e6}


def caches(novelty, events):
    """The most memory blocks held during the first third of the events, and during all. Nearly every event is new."""
    if novelty == "names":
        document = {"context": {"n": 0}, "initial": "a", "states": {"a": {"on": {"job.*": {"context": charts.COUNT}}}}}
        names = (f"job.{index}" for index in range(events))
    else:
        regions = {f"r{index}": charts.toggle(f"r{index}") for index in range(40)}
        document = {"type": "parallel", "states": regions}
        names = random.Random(0).choices(list(regions), k=events)
    machine = perdure.load(document)
    snapshot, _ = machine.initial_transition()
    gc.collect()
    before, held = sys.getallocatedblocks(), []
    for index, name in enumerate(names, 1):
        snapshot, _ = machine.transition(snapshot, name)
        if index % (events // 24) == 0:
            gc.collect()
            held.append(sys.getallocatedblocks() - before)
    if novelty == "names":
        check(snapshot.context, {"n": events}, "events taken")
    else:
        check(snapshot.value, {key: "ab"[names.count(key) % 2] for key in regions}, "the last configuration")
    # The allowance keeps a cache that holds next to nothing from looking as if it grew.
    return {"early": max(*held[:8], 1000), "peak": max(*held, 1000)}
