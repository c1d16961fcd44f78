"""Making a fault run's calls, each until it is acknowledged. The released version runs this too."""

import sys
import time
from functools import partial

import perdure
from tests.faults.plan import LEDGERS, Round
from tests.faults.stores import DRIVER_ERRORS, connect

OWN_TABLE = "CREATE TABLE payments (tag integer)"
# A conflict is a wait for another transaction's lock, or a deadlock with it.
PASSING_ERRORS = (perdure.StoreError, perdure.ConflictError, *DRIVER_ERRORS)


def patiently(call, *arguments, **options):
    while True:
        try:
            return call(*arguments, **options)
        except PASSING_ERRORS as error:
            print(f"A call will be repeated: {error!r}", file=sys.stderr)
            time.sleep(0.05)


def make_calls(caller, calls_of, rounds, logs):
    """Begin with the first call that was not acknowledged, and keep behind the supervisor's gate."""
    log, gate = logs.acknowledgements(caller), 0
    first, last_done, *_ = log.last(0, -1)
    for round in range(int(first), rounds):
        calls = calls_of(round)
        for number in range(int(last_done) + 1 if round == int(first) else 0, len(calls)):
            while (
                gate <= (position := round + number / len(calls)) and (gate := float(logs.gate.last()[0])) <= position
            ):
                time.sleep(0.04)
            log.note(round, number, len(calls), *patiently(calls[number]))


class Sender:
    def __init__(self, engine, url, sizes, number):
        self.engine, self.url, self.sizes, self.number = engine, url, sizes, number
        self.connection = None

    def calls_of(self, number):
        round = Round(self.sizes, number)
        return [partial(self.make, round, call) for call in round.calls[self.number]]

    def make(self, round, call):
        receipts = self.transact(round, call) if call.in_transaction else self.post(round, call)
        return [f"{receipt.outcome}:{receipt.version}" for receipt in receipts]

    def transact(self, round, call):
        """The application's own rows go with the events. An event that is rolled back first must leave no trace."""
        connection, self.connection = self.connection or connect(self.url), None
        try:
            (id, event, *_), start = _arguments(round, call.events[0])
            undone = {**event, "type": "POST" if id in LEDGERS else "ADD", "tag": -2}
            self.engine.send(id, undone, connection=connection, **start)
            connection.rollback()
            receipts = self.post(round, call, connection)
            pairs = zip(call.events, receipts, strict=True)
            if rows := [f"({event.tag})" for event, receipt in pairs if receipt.outcome != "duplicate"]:
                connection.execute(f"INSERT INTO payments VALUES {', '.join(rows)}")
            connection.commit()
        except BaseException:
            connection.close()
            raise
        self.connection = connection
        return receipts

    def post(self, round, call, connection=None):
        arguments = [_arguments(round, event) for event in call.events]
        if not call.way.endswith("many"):
            method = getattr(self.engine, call.way)
            return [method(*given, connection=connection, **start) for given, start in arguments]
        messages = [perdure.Message(*given, **start) for given, start in arguments]
        receipts = self.engine.send_many(messages, queued=call.way == "enqueue_many", connection=connection)
        for receipt in receipts:
            if receipt.error:
                raise receipt.error
        return receipts


def _arguments(round, it):
    event, start = {"type": it.type, "tag": it.tag}, {"start": "account", "input": round.steps.get(it.instance)}
    if it.type == "POST":
        event, start = {**event, "sender": str(it.sender)}, {"start": "ledger"}
    return (it.instance, event, str(it.tag), it.sequence_id), start
