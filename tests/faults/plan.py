"""What a fault run sends, and where its faults come. Every process works it out from the same sizes and seed.

The work comes in rounds, each with instances of its own, so no process ever holds more than a few rounds of it.
A position is a round's number plus the share of that round which is done.
"""

import random
from collections import defaultdict
from dataclasses import dataclass

# What the chart is to do on its own after each kind of event, in order.
SEQUELS = {"ADD": (), "POST": (), "REMIND": ("RING",), "AUDIT": ("REPORT", "xstate.done.actor.audit")}
WAYS = ("send", "enqueue", "send_many", "enqueue_many")
LEDGERS = ("ledger-0", "ledger-1")
# How many rounds the senders may be ahead of the checker.
WINDOW = 6
# The upgrade needs a round before it, and each change of keys needs a few.
FEWEST_ROUNDS = 6
_MOST_ACCOUNTS, _FEWEST_EVENTS_OF_ACCOUNT, _EVENTS_OF_BUSY_ACCOUNT = 100, 15, 110


@dataclass(frozen=True)
class Sizes:
    events: int = 1_000_000
    round_size: int = 5000
    workers: int = 4
    senders: int = 4
    kills: int = 100
    upgrade_kills: int = 4
    restarts: int = 5
    failovers: int = 4
    freezes: int = 16
    silences: int = 8
    seed: int = 1

    @property
    def rounds(self):
        return self.events // self.round_size


@dataclass
class Event:
    tag: int
    instance: str
    sender: int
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


def round_of(id):
    """The ids of a round's instances begin with its number. Those that outlive the rounds have none."""
    number = id.partition("-")[0]
    return int(number) if number.isdigit() else None


class Round:
    """The senders' part of a round: events for its accounts, and a few for the ledgers, which never end."""

    def __init__(self, sizes, number):
        self.number, chance = number, random.Random(f"{sizes.seed}/{number}")
        self.tags = range(number * sizes.round_size, (number + 1) * sizes.round_size)
        self.events = [Event(tag, *to) for tag, to in zip(self.tags, _routes(sizes, number, chance), strict=True)]
        self.accounts = defaultdict(list)
        for event in self.events:
            if event.instance in LEDGERS:
                event.type = "POST"
            else:
                self.accounts[event.instance].append(event)
        for id, events in self.accounts.items():
            _vary(events, chance, has_child=id.endswith(("0", "5")))
        self.steps = {id: sum(len(event.steps) for event in events) for id, events in self.accounts.items()}
        self.calls = [
            _calls([event for event in self.events if event.sender == sender], chance)
            for sender in range(sizes.senders)
        ]


def _routes(sizes, number, chance):
    """An instance and a sender for each event.

    Most accounts get their events close together, and every third gets them from all senders, who race. In every
    fourth round the account `a0` gets events throughout, so that its journal passes a checkpoint.
    """
    to_ledgers = sizes.round_size // 10
    to_busy = 0 if number % 4 else min(_EVENTS_OF_BUSY_ACCOUNT, sizes.round_size // 2)
    to_others = sizes.round_size - to_ledgers - to_busy
    count = max(min(to_others // _FEWEST_EVENTS_OF_ACCOUNT, _MOST_ACCOUNTS), 2 * sizes.senders)

    def anywhere(id):
        return chance.uniform(0, count), id, chance.randrange(sizes.senders)

    placed = [anywhere(chance.choice(LEDGERS)) for _ in range(to_ledgers)]
    placed += [anywhere(f"{number}-a0") for _ in range(to_busy)]
    for each in range(to_others):
        account = each % count
        sender = account % sizes.senders if account % 3 or each < count else chance.randrange(sizes.senders)
        placed.append((account + chance.uniform(-5, 5), f"{number}-a{account}", sender))
    return [(id, sender) for _, id, sender in sorted(placed)]


def _vary(events, chance, has_child):
    for event in events:
        event.type = "REMIND" if chance.random() < 1 / len(events) else "ADD"
    if has_child:
        chance.choice(events).type = "AUDIT"
    # The numbers are a little out of order, and may come from different senders.
    numbered = [(place + chance.uniform(0, 8), event) for place, event in enumerate(events) if chance.random() < 0.3]
    for number, (_, event) in enumerate(sorted(numbered, key=lambda each: each[0]), 1):
        event.sequence_id = number


def _calls(events, chance):
    calls, done = [], 0
    while done < len(events):
        way = chance.choice(WAYS)
        size = chance.randint(2, max(len(events) // 3, 2)) if way.endswith("many") else 1
        calls.append(Call(way, events[done : done + size], chance.random() < 0.15))
        done += size
        if chance.random() < 0.05:
            calls.append(chance.choice(calls))  # a redelivery, which also shows up an acknowledgement that was lost
    return calls


def schedule(sizes):
    """The position of each deploy and fault, in order.

    The deploys come early, so that most of a long run is steady and shows whether anything grows. The upgrade comes in
    the middle of a round, so that instances are in flight.
    """
    chance, upgrade = random.Random(sizes.seed), min(sizes.rounds // 10, WINDOW // 3) + 0.5
    encryption = max(upgrade + 2.5, 0.15 * sizes.rounds)
    marks = [(upgrade, "upgrade"), (encryption, "deploy"), (encryption + max(1.5, 0.07 * sizes.rounds), "deploy")]
    span = 0.97 * sizes.rounds - upgrade
    for kind in ("kills", "restarts", "failovers", "freezes", "silences"):
        count = getattr(sizes, kind)
        marks += [(upgrade + span * (part + chance.random()) / count, kind) for part in range(count)]
    return sorted(marks)
