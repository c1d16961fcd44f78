"""The charts that were recorded. Never change one; add another."""

import pydantic

import perdure
from tests.compatibility.hosts.world import ACTIONS, ACTORS, GUARDS

RETRY = perdure.Retry(max_retries=1, base_delay=5)
EXACT = {"z": 1.0, "big": 10**30, "text": "é\0😀"}
# Long enough to be pending while a recording is cut, and over by the time that a test takes it up.
A_WHILE = 30_000
SLOWLY = {"base_delay": A_WHILE, "jitter": 0}
NEVER = "36500 days"


class Pay(pydantic.BaseModel):
    cents: int


def expr(text):
    return {"@expr": text}


def note(label):
    return {"type": "note", "params": {"label": label}}


def stumble(label, failures, **options):
    return {"type": "stumble", "params": {"label": label, "failures": failures}, **options}


def send(event, to):
    return {"type": "@perdure.send", "to": to, "event": event}


def emit(event):
    return {"type": "@xstate.emit", "event": event}


def keeping(value, target=None, **options):
    """A transition that adds a value to the output."""
    return {"context": {"kept": expr(f"context.kept + [{value}]")}, **({"target": target} if target else {}), **options}


def invoking(src, target="end", **options):
    ends = {"onDone": keeping("event.output", target), "onError": keeping("event.error.type", target)}
    return {"invoke": {"src": src, **ends, **options}}


def region(state):
    return {"initial": "busy", "states": {"busy": state, "over": {"type": "final"}}}


def chart(id, states, **options):
    end = {"type": "final", "entry": note("end"), "output": expr("context.kept")}
    context = {"kept": [], "since": 0, "due": None}
    return {"id": id, "initial": next(iter(states)), "context": context, "states": {**states, "end": end}, **options}


ARM = [{"type": "@xstate.assign", "context": {"since": expr("now")}}, note("armed")]
IS_ON_TIME = f"now >= context.since + {A_WHILE}"
ON_ADD = {"ADD": keeping("event.n", actions=note(expr("event.n")))}
RUNNING = [{"src": "endless", "input": "running"}, {"id": "kid", "src": "busy"}]

CHILDREN = [
    chart("item", {"working": invoking("work", input=expr("input"))}),
    chart("busy", {"working": {"invoke": {"src": "endless", "input": "busy"}}}),
    chart("idle", {"waiting": {"entry": note("idle"), "on": {"GO": keeping("event.n", "end")}}}),
    chart("teller", {"working": {"invoke": {"src": "charge"}}}),
    chart("clerk", {"working": {"entry": [{"type": "linger", "params": {"label": "charging"}}, note("charged")]}}),
    chart("doomed", {"working": {"invoke": {"src": "work", "input": -10}}}),
    chart(
        "echo",
        {"open": {"on": {"PING": keeping("event.n", actions=send({"type": "PONG", "n": expr("event.n")}, "parent"))}}},
        on={"BYE": ".end"},
    ),
    {"id": "nap", "initial": "asleep", "states": {"asleep": {"after": {A_WHILE: "end"}}, "end": {"type": "final"}}},
]

CHARTS = [
    chart(
        "timers",
        {
            "waiting": {
                "entry": [*ARM, {"type": "@xstate.raise", "event": "LATE", "delay": A_WHILE - 1000, "id": "late"}],
                "after": {A_WHILE: keeping(IS_ON_TIME, "ticking"), NEVER: "end"},
                "on": {**ON_ADD, "SPARE": {"actions": {"type": "@xstate.cancel", "id": "late"}}, "LATE": "end"},
            },
            "ticking": {"after": {10: {"target": "due", "guard": "allowed", "context": {"due": expr("now + 10")}}}},
            "due": {"after": {"deadline": keeping("now >= context.due", "end")}},
        },
        delays={"deadline": {"at": "context.due"}},
    ),
    chart(
        "retries",
        {
            "slow": invoking("flaky", "quick", input="slow", retry=SLOWLY),
            "quick": {"entry": stumble("twice", 2, retry=2), **invoking("flaky", input="quick")},
        },
    ),
    chart(
        "held-up", {"open": {"entry": [stumble("once", 1, retry=SLOWLY), note("next")], "on": {"GO": "end"}}}, on=ON_ADD
    ),
    chart("fan-out", {"working": invoking("work", each="[1, 10, 20]")}),
    chart("two-at-a-time", {"working": invoking("work", each="[1, 10, 20, 2, 3]", concurrency=2)}),
    chart("children", {"working": invoking("item", each="[1, 10, 20, 2]", concurrency=2)}),
    chart(
        "collected",
        {
            "working": invoking(
                "work", each="[-1, 10]", failures="collect", onDone=keeping("pluck(event.output, 'output')", "end")
            )
        },
    ),
    chart(
        "settled",
        {
            "idle": {"on": {"GO": "working"}},
            "working": {"invoke": {"src": "charge", "settle": True}, "on": {"CANCEL": "refunding"}},
            "refunding": {"entry": "refund", "on": {"GO": "end"}},
        },
    ),
    *(
        chart(
            f"settled-{child}",
            {
                "idle": {"on": {"GO": "working"}},
                "working": {"invoke": {"src": child, "settle": True}, "on": {"CANCEL": "refunding"}},
                "refunding": {"entry": "refund", "on": {"GO": "end"}},
            },
        )
        for child in ("teller", "clerk")
    ),
    chart(
        "stops",
        {
            "working": {
                "entry": {"type": "@perdure.spawn", "src": "idle", "id": "spare", "detached": True},
                "invoke": [*RUNNING, {"src": "flaky", "input": "retrying", "retry": {"base_delay": NEVER}}],
                "on": {"GO": "end"},
            },
        },
    ),
    chart("cancelled", {"working": {"invoke": RUNNING, "after": {NEVER: "end"}}}),
    chart(
        "time-limits",
        {
            "retrying": invoking(
                "flaky",
                input="slow",
                retry={"base_delay": NEVER},
                timeout=A_WHILE,
                onTimeout=keeping("'late'", "whole"),
            ),
            "whole": invoking("endless", input="whole", timeout=300, onTimeout=keeping("'late'", "each")),
            "each": invoking("hang", "settled", timeout=10),
            "settled": invoking("hang", timeout=10, retry=False, settle=True),
        },
    ),
    chart(
        "events",
        {
            "open": {"defer": "SHIP", "on": {"PAY": keeping("event.cents", "paid", actions=emit("PAID"))}},
            "paid": {"on": {"SHIP": keeping("event.n", "packed", actions=[note("ship"), emit("SHIPPED")])}},
            "packed": {"on": {"SHIP": keeping("event.n"), "GO": keeping("context.exact", "end")}},
        },
        on={"ADD": {**ON_ADD["ADD"], "guard": "allowed"}},
        schemas={"events": {"PAY": "Pay"}},
    ),
    chart(
        "messages",
        {
            "talking": {
                "entry": send({"type": "PING", "n": 1}, {"child": "kid"}),
                **invoking("echo", "telling", id="kid"),
                "on": {
                    "PONG": keeping("event.n", actions=note(expr("event.n"))),
                    "AGAIN": {"actions": send({"type": "PING", "n": 2}, {"child": "kid"})},
                    "GO": {"actions": send("BYE", {"child": "kid"})},
                },
            },
            "telling": {
                "entry": [
                    send("UNHEARD", "parent"),
                    send({"type": "GO", "n": 3}, {"instance": "messages:peer"}),
                    send("SELF", {"instance": "messages"}),
                ],
                "on": {"SELF": "end"},
            },
        },
    ),
    chart(
        "failing-action",
        {
            "working": {"invoke": RUNNING, "on": {"GO": {"actions": [stumble("always", 9), note("unreached")]}}},
        },
    ),
    chart("failing-child", {"working": invoking("doomed")}),
    chart("failing-actor", {"working": {"invoke": [*RUNNING, {"src": "work", "input": -10}]}}),
    chart(
        "failing-timer", {"waiting": {"entry": note("armed"), "after": {A_WHILE: {"guard": "broken", "target": "end"}}}}
    ),
    chart("failing-send", {"idle": {"on": {"GO": {"actions": send("HELLO", {"instance": "nobody"})}}}}),
    chart("unfit", {"idle": {"on": {"GO": "working"}}, "working": invoking("unfit")}),
    chart(
        "everything",
        {
            "working": {
                "type": "parallel",
                "entry": ARM,
                "states": {
                    "timer": region({"after": {A_WHILE: {"target": "over", "context": {"timer": expr(IS_ON_TIME)}}}}),
                    **{
                        name: region(
                            {
                                "invoke": {
                                    **invoke,
                                    "onDone": {"target": "over", "context": {name: expr("event.output")}},
                                }
                            }
                        )
                        for name, invoke in {
                            "retry": {"src": "flaky", "input": "slow", "retry": SLOWLY},
                            "child": {"src": "item", "input": 30},
                            "fan": {"src": "work", "each": "[10, 20]"},
                        }.items()
                    },
                },
                "onDone": keeping("context.timer, context.retry, context.child, context.fan", "end"),
            },
        },
    ),
    # These reach the numbers at which a workflow on Temporal does something else.
    chart(
        "backlog",
        {
            "open": {
                "on": {"ADD": {"context": {"since": expr("context.since + 1")}}, "GO": keeping("context.since", "end")}
            }
        },
    ),
    chart("wide", {"working": invoking("work", each=str([1] * 205), onDone=keeping("sum(event.output)", "end"))}),
    chart("brood", {"working": invoking("nap", each="range(245)", onDone=keeping("len(event.output)", "end"))}),
    chart("orphaned", {"working": invoking("idle", id="kid")}),
    # These keep to what Inngest can do.
    chart(
        "steps",
        {
            "first": {
                "entry": [note("begun"), stumble("twice", 2, retry=2)],
                **invoking("flaky", "each", input="quick"),
            },
            "each": invoking("work", "declined", each="[1, 2]"),
            "declined": invoking("work", "limited", input=-1),
            "limited": invoking("hang", "telling", timeout=10),
            "telling": {
                "entry": [send("HELLO", {"instance": "another"}), send("SELF", {"instance": "steps"})],
                "on": {"SELF": keeping("now > 0", "end")},
            },
        },
    ),
    chart("failing-step", {"idle": {"on": {"GO": {"actions": [stumble("always", 9), note("unreached")]}}}}),
    chart("own-timer", {"waiting": {"entry": note("armed"), "after": {"1h": keeping("'fired'", "end")}, "on": ON_ADD}}),
]


def _load(definition, **children):
    return perdure.load(definition, actions=ACTIONS, actors={**ACTORS, **children}, guards=GUARDS, models={"Pay": Pay})


_children = {each["id"]: _load(each) for each in CHILDREN}
MACHINES = {**_children, **{each["id"]: _load(each, **_children) for each in CHARTS}}
