"""The clients, who repeat a call until it is acknowledged, and the operator."""

from contextlib import suppress
from math import inf

import perdure
from tests.simulation.exports import export
from tests.simulation.record import Sent, is_busy

ACCOUNTS = ["a0", "a1"]
ORDERS = [f"o{number}" for number in range(6)]


def _tick_off(calls, call):
    """Another client may have made the same call meanwhile."""
    if call in calls:
        calls.remove(call)


class Clients:
    def __init__(self, random, record):
        self.random, self.record = random, record
        self.starts, self.outbox = [], []
        for account in ACCOUNTS:
            self.outbox += [self.event(account, "ADD", start="account") for _ in range(10)]
            self.outbox += [self.event(account, "ADD", number, start="account") for number in range(1, 8)]
        for id in ORDERS:
            self.place_order(id)
        self.outbox += random.choices(self.outbox, k=12)
        random.shuffle(self.outbox)

    def place_order(self, id):
        """Each order has input of its own, also under an id that was used before."""
        random = self.random
        input = {"id": f"{id}#{len(self.record.sent)}", "account": random.choice(ACCOUNTS)}
        self.starts += [(random.choice(["order", "careful_order"]), id, input)] * 2
        types = ["PAY", "SHIP", *random.sample(["PAY", "SHIP", "SHIP", "ABORT"], random.randrange(3))]
        self.outbox += [self.event(id, type) for type in types]

    def is_starting(self, id):
        return any(start[1] == id for start in self.starts)

    def reuse(self, engine, id):
        if not self.is_starting(id):
            self.place_order(id)
        self.start(engine, next(start for start in self.starts if start[1] == id))

    def ping(self, engine, id):
        """An event that orders ignore."""
        self.outbox.append(sent := self.event(id, "PING"))
        self.send(engine, [sent])

    def start(self, engine, start):
        self.record.note("start", start[1], engine.start(*start).created)
        _tick_off(self.starts, start)

    def event(self, id, type, sequence_id=None, start=None):
        tag = f"e{len(self.record.sent)}"
        self.record.sent[tag] = Sent(perdure.Message(id, {"type": type, "tag": tag}, tag, sequence_id, start=start))
        return self.record.sent[tag]

    @property
    def are_done(self):
        return not (self.starts or self.outbox)

    def call(self, engine):
        if self.starts and (not self.outbox or self.random.random() < 0.5):
            self.start(engine, self.random.choice(self.starts))
        elif self.outbox:
            self.send(engine, self.random.sample(self.outbox, min(self.random.choice([1, 1, 3]), len(self.outbox))))

    def send(self, engine, batch):
        record, queued = self.record, self.random.random() < 0.3
        moment = record.note("enqueue" if queued else "send", *(each.message.event_id for each in batch))
        for sent in batch:
            if sent.first_sent == inf:
                sent.first_sent, sent.time = moment, record.clock.now()
        for sent, receipt in zip(batch, engine.send_many([each.message for each in batch], queued=queued), strict=True):
            moment = record.note(f"{receipt.outcome} receipt", sent.message.event_id, type(receipt.error).__name__)
            id = sent.message.instance_id
            is_gone = isinstance(receipt.error, perdure.InstanceNotFoundError) and not self.is_starting(id)
            if receipt.outcome != "failed" or (is_gone and id in record.purged_ids):
                _tick_off(self.outbox, sent)
                if sent.outcome in (None, "failed"):
                    sent.acknowledged, sent.outcome = inf if is_gone else moment, receipt.outcome


class Operator:
    def __init__(self, random, record):
        self.random, self.record = random, record
        # By the id of their order.
        self.exports = {}

    def archive(self, engine):
        """Purge what has finished, export an order, or import one that was purged."""
        id = self.random.choice(ORDERS)
        if id not in self.record.current and id in self.exports and self.random.random() < 0.5:
            self.restore(engine, id)
        elif self.random.random() < 0.3:
            self.export(engine, id)
        else:
            self.purge(engine, self.random.choice([None, "order", "careful_order", "parcel"]))

    def purge(self, engine, chart):
        self.record.note("purge", chart)
        engine.purge(0, chart=chart)

    def export(self, engine, id):
        if saved := export(engine, self.record, id):
            self.exports.setdefault(id, []).append(saved)

    def restore(self, engine, id):
        saved = self.random.choice(self.exports[id])
        engine.import_from(saved.lines)
        self.record.imported(saved.family)

    def retire(self, engine, id):
        """Take the next step towards the purge of an order."""
        for instance in [life.instance for life in self.record.family(id)]:
            if instance.incident or (instance.id == id and instance.status == "active"):
                self.operate(engine, "cancel", instance.id)
        self.exhume(engine, give_up=True, instance=id)
        family = [life.instance for life in self.record.family(id)]
        if family and not any(each.status == "active" or is_busy(each) for each in family):
            self.purge(engine, family[0].chart)

    def meddle(self, engine):
        instances = self.record.instances
        held = [each for each in instances if each.incident]
        if held and self.random.random() < 0.9:
            instance, verb = self.random.choice(held), self.random.choice(["retry"] * 4 + ["skip"] * 2 + ["cancel"])
        elif instances and self.random.random() < 0.1:
            instance, verb = self.random.choice(instances), "cancel"
        else:
            return self.exhume(engine, give_up=self.random.random() < 0.3)
        self.operate(engine, "retry" if verb == "cancel" and instance.chart == "account" else verb, instance.id)

    def mend(self, engine):
        for instance in self.record.instances:
            # Only a parent whose child was cancelled cannot be retried.
            if instance.incident and not self.operate(engine, "retry", instance.id):
                self.operate(engine, "skip", instance.id)
        self.exhume(engine, give_up=False)

    def operate(self, engine, verb, id):
        self.record.note("operate", verb, id)
        with suppress(perdure.UsageError, perdure.InstanceNotFoundError):
            return engine.skip(id, "skipped") if verb == "skip" else getattr(engine, verb)(id)

    def exhume(self, engine, give_up, instance=None):
        # Their ids are random, so they give no order that a seed repeats.
        for letter in sorted(engine.dead_letters(instance), key=lambda each: (each.event["tag"], each.at)):
            tag = letter.event["tag"]
            self.record.note("dead letter", tag, give_up)
            self.record.buried.add(tag)
            with suppress(perdure.UsageError, perdure.InstanceNotFoundError):
                # One with no id was deferred. It has arrived once already, and would seem to be a duplicate.
                if give_up or letter.event_id is None:
                    self.record.given_up.add(tag)
                    engine.skip_dead_letter(letter.id)
                else:
                    engine.retry_dead_letter(letter.id)
