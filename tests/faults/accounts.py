"""The charts that take most of a fault run's events. The released version can run them too."""

import random
import time

import perdure
from tests.engine.charts import expr

AUDIT_EFFECTS = ("opened", "examined", "closed")
_MODULUS = 2**61 - 1


def parts_of(type):
    """Each part of a step is an effect. The commonest step has only one, which keeps a long run short."""
    return ("debit",) if type == "ADD" else ("debit", "credit")


def record(name, effect, deps):
    deps.effects.note(effect.instance_id, name, effect.idempotency_key)
    if random.random() < 0.1:
        time.sleep(random.random() / 100)


def examine(input, effect, deps):
    record("examined", effect, deps)
    return input


def _record(name):
    return {"type": "record", "params": {"name": name}}


def _step(type, *actions, tag="event.tag"):
    """A transition that notes its event in the context, and has an effect for each part."""
    name = f"event.type + '/' + str({tag})"
    effects = [_record(expr(f"{name} + '/{part}'")) for part in parts_of(type)]
    return {type: {"context": {"steps": expr(f"context.steps + [{name}]")}, "actions": [*effects, *actions]}}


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
    spawn = {"type": "@perdure.spawn", "src": "audit", "id": "audit", "input": expr("event.tag")}
    chart = {
        "id": "account",
        "initial": "open",
        "context": {"steps": []},
        "states": {
            "open": {
                "always": {"guard": expr("len(context.steps) == input"), "target": "closed"},
                "on": {
                    **_step("ADD"),
                    **_step("REMIND", ring),
                    **_step("RING"),
                    **_step("AUDIT", spawn),
                    **_step("REPORT"),
                    **_step("xstate.done.actor.audit", tag="event.output"),
                },
            },
            "closed": {"type": "final"},
        },
    }
    child = perdure.load(audit, actions={"record": record}, actors={"examine": examine})
    return perdure.load(chart, actions={"record": record}, actors={"audit": child})


def digest_after(digest, tag):
    """An event that is lost, doubled or out of order changes every later digest."""
    return (digest * 31 + tag + 1) % _MODULUS


def ledger():
    """It lasts through the run while its journal is trimmed, and keeps `digest_after` of each sender's events."""
    digest = f"(get(context.digests, event.sender, 0) * 31 + event.tag + 1) % {_MODULUS}"
    post = {"context": {"digests": expr(f"{{**context.digests, event.sender: {digest}}}")}}
    states = {"open": {"on": {"POST": post}}}
    return perdure.load({"id": "ledger", "initial": "open", "context": {"digests": {}}, "states": states})
