"""Ids that are purged and used again throughout a fault run. Nothing meant for one life may reach the next."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import perdure
from tests.engine.charts import expr
from tests.faults.sender import patiently

# A life ends once it has heard from its timer, its child and its schedule.
STEPS = ("RING", "REPORT", "ALARM")


def id_for(sender):
    return f"reused-{sender}"


def dawdle():
    """It keeps a sender between its read and its write for much of the time, where a freeze does most harm."""
    time.sleep(0.05)
    return True


def chart():
    """Its input is the number of its life, which every step carries too."""
    report = {"type": "@perdure.send", "to": "parent", "event": {"type": "REPORT", "life": expr("input")}}
    child = {"id": "offspring", "initial": "over", "states": {"over": {"type": "final", "entry": report}}}
    step = {"context": {"steps": expr("context.steps + [event.type + '/' + str(event.life)]")}}
    living = {
        "entry": [
            {"type": "@xstate.raise", "event": {"type": "RING", "life": expr("input")}, "delay": "400ms"},
            {"type": "@perdure.spawn", "src": "offspring", "id": "offspring", "input": expr("input")},
        ],
        "always": {"guard": expr(f"len(context.steps) >= {len(STEPS)}"), "target": "over"},
        "on": {
            **dict.fromkeys(STEPS, step),
            "TOUCH": {"guard": "dawdle", "context": {"touches": expr("context.touches + [event.tag]")}},
        },
    }
    life = {
        "id": "life",
        "initial": "living",
        "context": {"life": expr("input"), "steps": [], "touches": []},
        "states": {"living": living, "over": {"type": "final"}},
    }
    return perdure.load(life, actors={"offspring": perdure.load(child)}, guards={"dawdle": dawdle})


def touch(engine, logs, sender, number):
    """Send to whichever life has the id, and note the life that the receipt names."""
    id, tag = id_for(sender), f"{os.getpid()}-{number}"
    with suppress(perdure.InstanceNotFoundError):
        receipt = engine.send(id, {"type": "TOUCH", "tag": tag})
        if receipt.outcome == "applied":
            logs.touches.note(id, receipt.snapshot.context["life"], tag)


def keep_touching(engine, logs, sender):
    for number in count():
        time.sleep(0.5 if logs.is_calm() else 0.05)
        with suppress(perdure.StoreError):
            touch(engine, logs, sender, number)


@dataclass
class Life:
    """An instance as it was before its purge. `number` is the life that it was started as."""

    id: str
    number: int
    context: dict


class Keeper:
    """Starts a life under each id, and when all have ended keeps a record of them, purges them and starts the next."""

    def __init__(self, senders, unfinished):
        self.unfinished = unfinished
        self.ids, self.lives, self.number = [id_for(sender) for sender in range(senders)], [], 0
        # The database's time when the latest lives began. Retention must not take them before they are recorded.
        self.is_living, self.since = False, 0

    def tend(self, engine, is_last):
        if self.is_living:
            found = [engine.get(id) for id in self.ids]
            # A schedule that has fired but is still there will fire again, and only the same life would know that.
            if any(map(self.unfinished, found)) or any(each.name in self.ids for each in engine.schedules()):
                return
            self.lives += [Life(it.id, self.number, it.context) for it in found]
            self.is_living = False
        engine.purge(0, chart="life")
        if not (is_last or engine.list(chart="life")):
            self.number, self.is_living = self.number + 1, True
            self.since = min(patiently(engine.start, "life", id, self.number).created_at for id in self.ids)
            for id in self.ids:
                alarm = {"type": "ALARM", "life": self.number}
                patiently(engine.send_later, id, alarm, after="100ms", name=id, event_id=f"alarm-{self.number}")
