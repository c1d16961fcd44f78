"""Random charts whose outcome does not depend on how a host interleaves its work, and the functions that they call.

Each state starts at most one actor, and delays are random to the millisecond, so no two instances race. A transition
adds its cause to the context's `trail`, which makes the transitions visible on every host.
"""

import asyncio
import random
from collections import defaultdict
from dataclasses import dataclass

import perdure
from perdure.durable.attempts import TIMED_OUT

HOUR = 3_600_000
# Some events come in a row, or a parallel state would seldom last long enough to release one and end.
EVENTS = ("NEXT", "NEXT", "AGAIN", "POKE", "UNKNOWN", "FLIP", "LATER", "LATER FLIP FLIP", "LATER FLIP FLIP")


@dataclass(frozen=True)
class Features:
    """Without `timers` nothing waits on the clock, so a chart can run in real time."""

    timers: bool = True
    children: bool = True
    stops: bool = True


def expr(text):
    return {"@expr": text}


class Generator:
    def __init__(self, seed, features):
        self.random, self.features, self.charts = random.Random(seed), features, {}
        self.chart(depth=0, waiters=[])

    def chance(self, share):
        return self.random.random() < share

    def delay(self, low, high):
        return self.random.randint(low, high) if self.features.timers else 0

    def chart(self, depth, waiters):
        """`waiters` are the charts above that invoke this one with `settle`."""
        id = f"c{len(self.charts)}"
        chart = self.charts[id] = {"id": id, "initial": "s0", "context": {"trail": []}, "states": {}}
        names = [*(f"s{number}" for number in range(self.random.randint(1, 3) if depth else 5)), "end"]
        for position, name in enumerate(names[:-1]):
            chart["states"][name] = self.state(id, name, names[position + 1], depth, waiters)
        entry = self.actions(id, "end", fatal=0.25 if depth else 0.05)
        chart["states"]["end"] = {"type": "final", "entry": entry, "output": expr("len(context.trail)")}
        return id

    def actions(self, chart, state, fatal):
        def action(number):
            failures = 9 if self.chance(fatal / 2) else self.random.choice([0, 0, 0, 1, 2])
            params = {
                "chart": chart,
                "name": f"{state}.{number}",
                "failures": failures,
                "final": self.chance(fatal / 2),
            }
            return {
                "type": "act",
                "params": params,
                "retry": {"max_retries": 2, "base_delay": self.delay(20_000, 25_000)},
            }

        return [action(number) for number in range(self.random.randint(1, 2))]

    def state(self, chart, name, following, depth, waiters):
        def go(cause, target=following, **more):
            return {"target": target, "context": {"trail": expr(f"context.trail + [[{name!r}, {cause}]]")}, **more}

        state = {"entry": self.actions(chart, name, fatal=0.03)}
        events = {"NEXT": go("'next'"), "AGAIN": go("'again'", name, reenter=True)}
        kinds = ["idle", "parallel", "parallel", "function", "function", "fan", "overdue"]
        kinds += ["spawn", "spawn"] * self.features.stops
        kinds += ["endless", "endless", "doomed fan"] * self.features.stops
        kinds += ["child", "child", "child", "children"] * (self.features.children and depth < 2)
        kind = self.random.choice(kinds)
        if kind in ("idle", "parallel") or self.features.stops:
            state["on"] = events
        if self.features.timers and self.chance(0.8 if depth else 0.4):
            state["after"] = {self.delay(HOUR, 40 * HOUR // (depth + 1)): go("'after'")}
        if kind == "idle":
            return state
        if kind == "parallel":
            regions = {side: self.region(chart, f"{name}.{side}") for side in ("left", "right")}
            return {**state, "type": "parallel", "states": regions, "onDone": go("'regions'")}
        if kind == "spawn":
            spawned = self.random.choice([each for each in kinds if each in ("function", "endless", "child")])
            actor = self.invoke(spawned, depth, waiters)
            state["entry"].append({"type": "@perdure.spawn", "id": "job", **actor})
            events.update({"xstate.done.actor.job": go("event.output"), "xstate.error.actor.job": go("event.error")})
            return {**state, "exit": {"type": "@perdure.stop", "id": "job"}}
        settles = self.chance(0.5)
        invoke = self.invoke(kind, depth, [*waiters, chart] if settles or waiters else [])
        state["invoke"] = invoke = {"id": "job", "settle": settles, "onDone": go("event.output"), **invoke}
        if kind == "doomed fan":
            # The chart stays, or the next state's result would race with the late ones.
            invoke["onError"] = {"context": go("event.error")["context"]}
        elif self.chance(0.9):
            invoke["onError"] = go("event.error")
        if self.features.timers and self.chance(0.3):
            invoke.update(timeout=self.delay(HOUR, 20 * HOUR), onTimeout=go("'timeout'"))
        if kind == "child":
            events["POKE"] = {"actions": {"type": "@perdure.send", "to": {"child": "job"}, "event": "NEXT"}}
        return state

    def region(self, chart, name):
        """It defers an event until it has flipped. No effect here is retried, since a release would wait for that."""

        def note(cause, **more):
            return {"context": {"trail": expr(f"context.trail + [[{name!r}, {cause!r}]]")}, **more}

        closed = {"defer": "LATER", "on": {"FLIP": note("flip", target="open")}}
        if self.features.timers and self.chance(0.5):
            closed["after"] = {self.delay(HOUR, 10 * HOUR): note("after", target="open")}
        params = {"chart": chart, "name": name, "failures": 0, "final": False}
        later = note("later", actions={"type": "act", "params": params})
        opened = {"on": {"LATER": later, "FLIP": note("flop", target=self.random.choice(["closed", "over", "over"]))}}
        return {"initial": "closed", "states": {"closed": closed, "open": opened, "over": {"type": "final"}}}

    def invoke(self, kind, depth, waiters):
        pick = self.random.choice
        backoff = pick(["exponential", "linear", "fixed"])
        retry = {"max_retries": pick([0, 1, 3]), "base_delay": self.delay(HOUR, 5 * HOUR), "backoff": backoff}
        match kind:
            case "function":
                input = {"failures": pick([0, 1, 2, 4]), "final": self.chance(0.15)}
                return {"src": "work", "input": input, "retry": retry}
            case "fan":
                collects, input = self.chance(0.6), {"failures": expr("item"), "index": expr("index")}
                fan = {"each": [pick([0, 0, 1, 2]) for _ in range(pick([0, 2, 4]))], "input": input, "retry": retry}
                # If one failure stops the rest, which of them have begun is a race, unless they run one at a time.
                options = {"failures": "collect", "concurrency": pick([1, 2, 4])} if collects else {"concurrency": 1}
                return {"src": "work", **fan, **options}
            case "doomed fan":
                return {"src": "work", "each": [0, 1, 2], "input": {"final": True, "index": expr("index")}}
            case "overdue":
                return {"src": "overdue", "retry": {**retry, "max_retries": pick([0, 1]), "timeout": 20}}
            case "endless":
                return {"src": "endless", "input": waiters, "retry": {"base_delay": "3000 days", "backoff": "fixed"}}
            case "child":
                return {"src": self.chart(depth + 1, waiters)}
        return {"src": self.chart(depth + 1, waiters), "each": [0, 1], "concurrency": 1, "failures": "collect"}

    def script(self):
        """The events to send, and `None` for a wait until the next thing is due."""
        moves = [*EVENTS, *[None] * (7 if self.features.timers else 0)]
        chosen = [self.random.choice(moves) for _ in range(self.random.randint(4, 18))]
        return [*(event for move in chosen for event in (move.split() if move else [None])), "xstate.stop"]


class Functions:
    """What the charts call, and a record of the calls by instance.

    With `instant`, for the simulator, a function cannot last. It raises what a time limit would, or waits for a retry
    that never comes.
    """

    def __init__(self, instant=False):
        self.instant, self.calls, self.items = instant, defaultdict(list), defaultdict(list)
        self.unfinished, self.fatal = [], []

    def machine(self, charts):
        actors = {"work": self.work, "overdue": self.overdue, "endless": self.endless}
        for id, chart in reversed(charts.items()):
            actors[id] = perdure.load(chart, actions={"act": self.act}, actors=actors)
        return actors["c0"]

    def note(self, effect, *details, is_item=False):
        (self.items if is_item else self.calls)[effect.instance_id].append((effect.id, effect.attempt, *details))

    def record(self, id):
        """The calls in their order. The items of a fan-out run side by side, so theirs are sorted."""
        items = sorted(self.items[id], key=lambda call: (*map(int, call[0].split(":")), call[1]))
        return [*self.calls[id], *items]

    async def act(self, context, effect, chart, name, failures, final):
        below = f"{effect.instance_id}:"
        overtaken = [id for id, waiters in self.unfinished if chart in waiters and f"{id}:".startswith(below)]
        self.note(effect, name, context, overtaken)
        if final or (effect.attempt == 3 and failures >= 3):
            self.fatal.append(effect.instance_id)
        fail(effect, failures, final)

    async def work(self, input, effect):
        self.note(effect, "work", input, is_item="index" in input)
        fail(effect, input.get("failures", 0), input.get("final"))
        return effect.attempt

    async def overdue(self, effect):
        self.note(effect, "overdue")
        if self.instant:
            raise perdure.Failure(TIMED_OUT["message"], TIMED_OUT["type"], retry=True)
        await asyncio.Event().wait()

    async def endless(self, input, effect):
        self.note(effect, "endless")
        if self.instant:
            raise ConnectionError
        self.unfinished.append(entry := (effect.instance_id, input))
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)  # An action that does not wait for `settle` runs during this clean-up.
            self.unfinished.remove(entry)


def fail(effect, failures, final):
    if final:
        raise perdure.Failure("for good", "Final", {"code": 7})
    if effect.attempt <= failures:
        raise ConnectionError(f"attempt {effect.attempt}")
