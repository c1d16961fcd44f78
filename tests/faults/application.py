"""The charts, workers and senders of a fault run: `python -m tests.faults.application ROLE NUMBER URL FOLDER SIZES`."""

import json
import os
import random
import sys
import threading
import time
import traceback
from pathlib import Path

import psycopg

import perdure
from tests.engine.charts import expr
from tests.engine.program import note
from tests.faults import hearts, lives
from tests.faults.logs import Tail, acknowledgements_of, effects_of
from tests.faults.plan import Plan, Sizes

LEASE_SECONDS = 2
PARTS = ("debit", "credit")
AUDIT_EFFECTS = ("opened", "examined", "closed")
OWN_TABLE = "CREATE TABLE payments (tag integer)"


def record(name, effect, deps):
    note(deps, os.getpid(), effect.instance_id, name, effect.idempotency_key)
    time.sleep(random.random() / 200)


def examine(input, effect, deps):
    record("examined", effect, deps)
    return input


def _record(name):
    return {"type": "record", "params": {"name": name}}


def _step(*actions, tag="event.tag"):
    """A transition that notes its event in the context, and has an effect for each part."""
    name = f"event.type + '/' + str({tag})"
    effects = [_record(expr(f"{name} + '/{part}'")) for part in PARTS]
    return {"context": {"steps": expr(f"context.steps + [{name}]")}, "actions": [*effects, *actions]}


def account():
    """It closes once it has taken as many steps as its input says, so one that misses a step stays open."""
    report = {"type": "@perdure.send", "to": "parent", "event": {"type": "REPORT", "tag": expr("input")}}
    audit = {
        "id": "audit",
        "initial": "waiting",
        "output": expr("context.found"),
        "states": {
            "waiting": {"entry": _record("opened"), "after": {"100ms": "examining"}},
            "examining": {
                "invoke": {
                    "src": "examine",
                    "input": expr("input"),
                    "onDone": {"target": "closed", "context": {"found": expr("event.output")}, "actions": report},
                }
            },
            "closed": {"type": "final", "entry": _record("closed")},
        },
    }
    ring = {"type": "@xstate.raise", "event": {"type": "RING", "tag": expr("event.tag")}, "delay": "300ms"}
    chart = {
        "id": "account",
        "initial": "open",
        "context": {"steps": []},
        "states": {
            "open": {
                "always": {"guard": expr("len(context.steps) == input"), "target": "closed"},
                "on": {
                    "ADD": _step(),
                    "REMIND": _step(ring),
                    "RING": _step(),
                    "AUDIT": _step(
                        {"type": "@perdure.spawn", "src": "audit", "id": "audit", "input": expr("event.tag")}
                    ),
                    "REPORT": _step(),
                    "xstate.done.actor.audit": _step(tag="event.output"),
                },
            },
            "closed": {"type": "final"},
        },
    }
    child = perdure.load(audit, actions={"record": record}, actors={"examine": examine})
    return perdure.load(chart, actions={"record": record}, actors={"audit": child})


class Sender:
    def __init__(self, engine, url, plan):
        self.engine, self.url, self.plan = engine, url, plan

    def run(self, calls, log):
        """Begin with the first call that was not acknowledged, and repeat each until it is."""
        for call in calls[len(Tail(log).read()) :]:
            while (receipts := self.attempt(call)) is None:
                time.sleep(0.05)
            note(log, os.getpid(), *(f"{receipt.outcome}:{receipt.version}" for receipt in receipts))

    def attempt(self, call):
        try:
            return self.transact(call) if call.in_transaction else self.post(call)
        except (perdure.StoreError, psycopg.OperationalError) as error:
            print(f"A call will be repeated: {error!r}", file=sys.stderr)
            return None

    def transact(self, call):
        """The application's own rows go with the events. An event that is rolled back first must leave no trace."""
        with psycopg.connect(self.url, target_session_attrs="read-write") as connection:
            account = call.events[0].account
            start = {"start": "account", "input": self.plan.steps[account]}
            self.engine.send(account, {"type": "ADD", "tag": "undone"}, connection=connection, **start)
            connection.rollback()
            receipts = self.post(call, connection)
            for event, receipt in zip(call.events, receipts, strict=True):
                if receipt.outcome != "duplicate":
                    connection.execute("INSERT INTO payments VALUES (%s)", [event.tag])
        return receipts

    def post(self, call, connection=None):
        arguments = [
            (
                (each.account, {"type": each.type, "tag": each.tag}, str(each.tag), each.sequence_id),
                {"start": "account", "input": self.plan.steps[each.account]},
            )
            for each in call.events
        ]
        if not call.way.endswith("many"):
            method = getattr(self.engine, call.way)
            return [method(*given, connection=connection, **start) for given, start in arguments]
        messages = [perdure.Message(*given, **start) for given, start in arguments]
        receipts = self.engine.send_many(messages, queued=call.way == "enqueue_many", connection=connection)
        for receipt in receipts:
            if receipt.error:
                raise receipt.error
        return receipts


def end_with_parent():
    os.read(0, 1)
    os._exit(1)


def or_exit(call, *arguments):
    """A thread that fails takes its process with it, so that the run notices."""
    try:
        call(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def engine_on(url, folder):
    machines = [
        account(),
        lives.chart(),
        *hearts.charts(folder, lambda *what, **when: engine.send_later(*what, **when)),
    ]
    # One sender may fall far behind another, and its numbers with it.
    options = {"lease": f"{LEASE_SECONDS}s", "gap_timeout": "1 day", "limits": hearts.LIMITS}
    engine = perdure.Engine(url, machines, deps=effects_of(folder), **options)
    return engine


def main(role, number, url, folder, sizes):
    threading.Thread(target=end_with_parent, daemon=True).start()
    engine = engine_on(url, Path(folder))
    if role == "worker":
        return engine.work()
    threading.Thread(target=or_exit, args=[lives.keep_touching, url, Path(folder), number], daemon=True).start()
    plan = Plan(Sizes(**json.loads(sizes)))
    Sender(engine, url, plan).run(plan.calls[int(number)], acknowledgements_of(Path(folder), number))
    end_with_parent()


if __name__ == "__main__":
    main(*sys.argv[1:])
