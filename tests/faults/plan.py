"""What a fault run sends, and where its faults come. Every process works it out from the same sizes and seed."""

import random
from collections import defaultdict
from dataclasses import dataclass

# What the chart is to do on its own after each kind of event, in order.
SEQUELS = {"ADD": (), "REMIND": ("RING",), "AUDIT": ("REPORT", "xstate.done.actor.audit")}
WAYS = ("send", "enqueue", "send_many", "enqueue_many")


@dataclass(frozen=True)
class Sizes:
    events: int = 100_000
    instances: int = 10_000
    workers: int = 4
    senders: int = 4
    kills: int = 200
    restarts: int = 10
    failovers: int = 4
    freezes: int = 40
    silences: int = 20
    seed: int = 1


@dataclass
class Event:
    tag: int
    account: str
    type: str = "ADD"
    sequence_id: int | None = None

    @property
    def steps(self):
        return [f"{type}/{self.tag}" for type in (self.type, *SEQUELS[self.type])]


@dataclass(frozen=True)
class Call:
    way: str
    events: list[Event]
    in_transaction: bool


class Plan:
    def __init__(self, sizes):
        self.sizes, chance = sizes, random.Random(sizes.seed)
        self.events = [Event(tag, f"a{number}") for tag, number in enumerate(_recipients(sizes, chance))]
        self.accounts = defaultdict(list)
        for event in self.events:
            self.accounts[event.account].append(event)
        for events in self.accounts.values():
            _vary(events, chance)
        self.steps = {id: sum(len(event.steps) for event in events) for id, events in self.accounts.items()}
        self.calls = [_calls(self.events[sender :: sizes.senders], chance) for sender in range(sizes.senders)]


def _recipients(sizes, chance):
    """Most accounts get their events close together. A few get them throughout, so writers race and journals grow."""
    to_busy = min(sizes.events // 10, sizes.events - sizes.instances)
    numbers = [each % sizes.instances for each in range(sizes.events - to_busy)]
    placed = [(number + chance.uniform(-20, 20), number) for number in numbers]
    placed += [
        (chance.uniform(0, sizes.instances), chance.randrange(sizes.instances // 500 + 1)) for _ in range(to_busy)
    ]
    return [number for _, number in sorted(placed)]


def _vary(events, chance):
    for event in events:
        event.type = "REMIND" if chance.random() < 0.15 else "ADD"
    chance.choice(events).type = "AUDIT"
    # The numbers are a little out of order, and come from different senders.
    numbered = [(place + chance.uniform(0, 8), event) for place, event in enumerate(events) if chance.random() < 0.3]
    for number, (_, event) in enumerate(sorted(numbered, key=lambda each: each[0]), 1):
        event.sequence_id = number


def _calls(events, chance):
    calls, done = [], 0
    while done < len(events):
        way = chance.choices(WAYS, (4, 2, 1, 1))[0]
        size = chance.randint(2, 12) if way.endswith("many") else 1
        calls.append(Call(way, events[done : done + size], chance.random() < 0.2))
        done += size
        if chance.random() < 0.03:
            calls.append(chance.choice(calls))  # a redelivery, which also shows up an acknowledgement that was lost
    return calls


def marks(count, total, chance):
    """One point in each of `count` equal parts of the work, leaving out its very beginning and end."""
    return [total * (0.02 + 0.93 * (part + chance.random()) / count) for part in range(count)]
