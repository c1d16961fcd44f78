"""Instances that no fault is aimed at, and that have to keep beating through all of them."""

import time
from bisect import bisect
from itertools import pairwise

import perdure

TIMED, SCHEDULED = ("heart-0", "heart-1", "heart-2"), "heart-scheduled"
HEARTS = (*TIMED, SCHEDULED)
LIMITS = {"beat": 2}
INTERVAL = "500ms"


def charts(send_later):
    """One beats on a repeating timer, under a named limit. The other sets a schedule for its next beat."""

    def beat(effect, deps):
        deps.beats.note(effect.instance_id, time.monotonic())

    def wind(effect):
        send_later(effect.instance_id, "TICK", after=INTERVAL, name=effect.instance_id)

    again = {"target": "alive", "reenter": True}
    states = {
        "timed": {"entry": "beat", "after": {INTERVAL: again}},
        "scheduled": {"entry": ["beat", "wind"], "on": {"TICK": again}},
    }
    return [
        perdure.load({"id": id, "initial": "alive", "states": {"alive": state}}, actions={"beat": beat, "wind": wind})
        for id, state in states.items()
    ]


def start(engine):
    for id in HEARTS:
        engine.start("scheduled" if id == SCHEDULED else "timed", id)


def longest_stalls(beats, outages, end):
    """For each heart, the longest time without a beat from the first beat of any to `end`, less the outages in it."""
    first = min((moment for _, moment in beats), default=0)

    def stall(since, until):
        return until - since - sum(max(min(until, over) - max(since, began), 0) for began, over in outages)

    def longest(heart):
        moments = sorted(moment for id, moment in beats if id == heart)
        return max(stall(*gap) for gap in pairwise([first, *moments[: bisect(moments, end)], end]))

    return {heart: longest(heart) for heart in HEARTS}
