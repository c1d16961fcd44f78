"""The operator of a fault run: its calls on each round's orders and jobs, and its chores."""

import random
import time
from contextlib import suppress
from functools import cache, partial

import perdure
from perdure import Key, Message
from tests.faults.orders import PACERS, SECRET, Approve, Close, Hook, Job, Open, Order, Reading
from tests.faults.retention import Retention
from tests.faults.sender import PASSING_ERRORS, patiently

BY = "operator"
ORDERS = ("paused", "doomed", "cancelled", "erased", "large", "throttled")
JOBS = {f"flood{number}": Job(customer="big", urgency=0) for number in range(5)}
# These two come last by id and by time, so only a tenant's turn or a priority puts them ahead.
JOBS |= {"small": Job(customer="little", urgency=0), "urgent": Job(customer="big", urgency=5)}
READINGS, ENOUGH, EDITED_CENTS = 5, 10_000, 7000


@cache
def _large_document(round_size):
    """It grows with the round, so that a worker's cache of large contexts is full early in a long run."""
    return SECRET + "".join(f"{number:07}" for number in range(min(max(20 * round_size, 10_000), 100_000)))


class Script:
    """One round's calls, in order. Each is safe to repeat, and gives a word for each event that it sent."""

    def __init__(self, sizes, number):
        self.sizes, self.number = sizes, number
        self.orders = {kind: self.order(kind, place) for place, kind in enumerate(ORDERS)}
        self.completed = [kind for kind in ORDERS if kind not in ("cancelled", "erased")]
        self.calls = [self.hold, self.open, self.overreach, self.cancel, self.approve, self.erase]
        self.calls += [self.pause, self.edit, self.finish, self.resume]

    def id(self, kind):
        return f"{self.number}-{kind}"

    def order(self, kind, place):
        document = _large_document(self.sizes.round_size) if kind == "large" else SECRET
        flags = {"is_throttled": kind == "throttled", "is_doomed": kind == "doomed", "is_flaky": place % 2 == 1}
        return Order(round=self.number, customer=f"c{place % 4}", cents=100 * (9 - place), document=document, **flags)

    def who(self, action):
        return {"by": BY, "reason": SECRET, "action_id": self.id(action)}

    def hook(self, kind, name, hold="1h"):
        return Message(Key("order", "ref", self.id(kind)), Hook(name=name), f"{self.id(kind)}/{name}", hold=hold)

    def approval(self, kind, limit):
        """The one that is refused has the same event id as the one that is taken."""
        return Message(self.id(kind), Approve(limit=limit), "approval", strict=True)

    def hold(self, engine):
        """No order has its key yet, and one key is never taken."""
        hooks = {kind: self.hook(kind, "early") for kind in ORDERS}
        return _send(engine, {**hooks, "nobody": self.hook("nobody", "early", hold="100ms")})

    def open(self, engine):
        def start(kind, event, chart, input):
            return Message(self.id(kind), event, "open", start=chart, input=input)

        orders = {kind: start(kind, Open(ref=self.id(kind)), "order", it) for kind, it in self.orders.items()}
        return _send(engine, orders | {kind: start(kind, "GO", "job", it) for kind, it in JOBS.items()})

    def overreach(self, engine):
        ref, input = self.id("paused"), self.orders["paused"]
        rival = Message(self.id("rival"), Open(ref=ref), start="order", input=input)
        hooks = {f"hook/{kind}": self.hook(kind, "late") for kind in ORDERS}
        return _send(engine, {**hooks, "rival": rival, **{kind: self.approval(kind, 1) for kind in ORDERS}})

    def cancel(self, engine):
        engine.cancel(self.id("cancelled"), **self.who("cancel"))

    def approve(self, engine):
        return _send(engine, {kind: self.approval(kind, ENOUGH) for kind in ORDERS if kind != "cancelled"})

    def erase(self, engine):
        engine.erase(self.id("erased"), vacuum=False, **self.who("erase"))

    def pause(self, engine):
        engine.pause(self.id("paused"), **self.who("pause"))

    def edit(self, engine):
        engine.edit(self.id("paused"), {"cents": EDITED_CENTS}, **self.who("edit"))

    def finish(self, engine):
        """The readings come out of order, and only their timestamps can put that right."""
        messages, chance = {}, random.Random(self.number)
        for kind in self.completed:
            messages[f"hook/{kind}"] = self.hook(kind, "last")
            for number in [*chance.sample(range(1, READINGS), READINGS - 1), 0, READINGS]:
                event = Reading(number=number) if number < READINGS else Close()
                time = f"2030-01-01T00:00:0{number}Z"
                messages[f"{number}/{kind}"] = Message(self.id(kind), event, str(number), timestamp=time)
        return _send(engine, messages)

    def resume(self, engine):
        engine.resume(self.id("paused"), **self.who("resume"))


def _send(engine, messages):
    def outcome(receipt):
        if isinstance(receipt.error, perdure.Refusal):
            return f"refused:{receipt.error.kind}:{receipt.error.message.replace(' ', '-')}"
        if isinstance(receipt.error, perdure.KeyTakenError):
            return f"taken-by:{receipt.error.instance_id}"
        if receipt.error:
            raise receipt.error
        return receipt.outcome

    receipts = engine.send_many(messages.values())
    return [f"{name}={outcome(receipt)}" for name, receipt in zip(messages, receipts, strict=True)]


def calls_of(engine, logs, sizes, number):
    def make(call):
        logs.sightings.note(f"{number}-script", "tried", call.__name__)
        return call(engine) or []

    return [partial(make, call) for call in Script(sizes, number).calls]


def end_incidents(engine):
    """Any other incident stays, and the checker reports it."""
    for id in PACERS:
        patiently(engine.start, "pacer", id)
    while True:
        time.sleep(0.3)
        for it in patiently(engine.list, incident=True):
            # An incident may end by a call of a process that has since been killed.
            with suppress(*PASSING_ERRORS, perdure.UsageError, perdure.InstanceNotFoundError):
                if it.incident.error["type"] == "Doomed":
                    engine.skip(it.id, by=BY, action_id=f"{it.id}/skip")
                elif it.incident.error["type"] == "LeaseLostError":
                    engine.retry(it.id)


def keep_small(url, keys, logs):
    retention, done = Retention(url, logs, encryption_keys=keys), 0
    while True:
        time.sleep(0.3)
        if (checked := retention.advance()) > done:
            logs.retained.note(done := checked, *patiently(retention.purge_and_trim))


def reencrypt(engine, stage, logs):
    """The operator is the last to be deployed, but the checker takes the new keys in its own time."""
    while logs.checker()[3] < stage:
        time.sleep(0.05)
    if not logs.reencrypted.last():
        logs.reencrypted.note(patiently(engine.reencrypt, vacuum=False))
