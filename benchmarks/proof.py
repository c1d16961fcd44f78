"""How fast a proof explores, and what it holds meanwhile."""

import time

import perdure
from benchmarks.measure import check, peak_megabytes
from perdure.analysis import prove


def _counter(name, size):
    step = {"context": {name: {"@expr": f"(context.{name} + 1) % {size}"}}}
    return {"on": {f"ADD_{name}": step}}


def explore(size):
    """An order that is paid, can be cancelled and expires, beside two counters with `size` and 100 values."""
    pay = {"invoke": {"src": "charge", "onDone": "paid", "onError": "open"}, "on": {"CANCEL": "open"}}
    payment = {"open": {"on": {"PAY": "paying"}, "after": {"1 day": "expired"}}, "paying": pay}
    payment |= {"paid": {"on": {"REFUND": "open"}}, "expired": {"on": {"RENEW": "open"}}}
    regions = {"payment": {"initial": "open", "states": payment}, "a": _counter("a", size), "b": _counter("b", 100)}
    states = {"live": {"type": "parallel", "states": regions}, "closed": {"type": "final"}}
    states["live"]["on"] = {"CLOSE": {"target": "closed", "context": {"a": 0, "b": 0}}}
    machine = perdure.load({"initial": "live", "context": {"a": 0, "b": 0}, "states": states})
    before, began = peak_megabytes(), time.perf_counter()
    proof = prove(machine, always=[lambda world: world.snapshot.context["a"] < size])
    seconds = time.perf_counter() - began
    check((proof.verdict, proof.states), ("holds", 400 * size + 1), "the proof")
    each = (peak_megabytes() - before) * 2**20 / proof.states if before else "needs Linux"
    return {"seconds": seconds, "each": seconds / proof.states * 1e6, "bytes": each}
