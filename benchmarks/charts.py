"""The charts that are measured. Their one action is `hit`."""

from itertools import pairwise

from pydantic import BaseModel

import perdure
from benchmarks.measure import EVENTS

COUNT = {"n": {"@expr": "context.n + 1"}}


def ring(keys, guard=None, assignment=COUNT):
    """Each TICK passes a guard, makes an assignment and moves to the next state."""
    step = {"guard": guard or {"@expr": "context.n >= 0"}, "context": assignment}
    targets = zip(keys, [*keys[1:], keys[0]], strict=True)
    states = {key: {"on": {"TICK": {"target": target, **step}}} for key, target in targets}
    return {"id": "ring", "initial": keys[0], "context": {"n": 0}, "states": states}


def toggle(event, **state):
    return {"initial": "a", "states": {key: {**state, "on": {event: target}} for key, target in ("ab", "ba")}}


def is_counting(context):
    return context["n"] >= 0


def one_more(context):
    return context["n"] + 1


FLAT = ring("abc")
FLAT_WITH_FUNCTIONS = ring("abc", is_counting, {"n": one_more})


class Count(BaseModel):
    n: int = 0


def typed_ring():
    """The flat chart as a `Chart`."""
    chart = perdure.Chart("ring", Count)
    states = [chart.state(key) for key in "abc"]

    def is_counting(context: Count) -> bool:
        return context.n >= 0

    def one_more(context: Count) -> None:
        context.n += 1

    for state, following in pairwise([*states, states[0]]):
        state.on("TICK", to=following, when=is_counting)(one_more)
    return chart


# Each TICK moves both regions, and so runs two exit and two entry actions.
_REGION = toggle("TICK", entry="hit", exit="hit")
NESTED = {"initial": "p", "states": {"p": {"type": "parallel", "states": {"r1": _REGION, "r2": _REGION}}}}

ORDER = {
    "id": "order",
    "initial": "new",
    "context": {"n": 0},
    "states": {
        **{
            state: {"on": {event: {"target": event, "context": COUNT, "actions": "hit"}}}
            for state, event in pairwise(["new", *EVENTS])
        },
        EVENTS[-1]: {"type": "final", "output": {"@expr": "context.n"}},
    },
}

# The indexed field changes with every event.
ORDER_WITH_FEATURES = {**ORDER, "index": {"n": "context.n"}, "tenant": "context.team"}
ORDER_WITH_FEATURES["context"] = {"n": 0, "team": "a"}

# A TICK sets the timer anew.
REMINDER = {
    "id": "reminder",
    "initial": "new",
    "context": {"n": 0},
    "states": {
        "new": {"on": {"WAIT": "waiting", "FLAG": "flagged"}},
        "waiting": {
            "after": {"30 days": {"target": "lapsed", "context": COUNT, "actions": "hit"}},
            "on": {"TICK": {"target": "waiting", "reenter": True, "context": COUNT, "actions": "hit"}},
        },
        "flagged": {"after": {"30 days": "lapsed"}},
        "lapsed": {"type": "final"},
    },
}
