"""A shop: accounts count what they are sent, and orders charge, pack parcels, label them and tell an account."""

import perdure

LIMITS = {"charge": 2, "refund": 1}


def expr(text):
    return {"@expr": text}


def note(what):
    return {"type": "note", "params": {"what": what}}


def tell(to, what):
    return {"type": "@perdure.send", "to": to, "event": {"type": "ADD", "tag": expr(f"context.id + ' {what}'")}}


def tell_account(what):
    return tell({"instance": expr("context.account")}, what)


# Both answers of a guard lead to different states, so that the checks can tell from a state which it gave.
_ADD = {"context": {"tags": expr("context.tags + [event.tag]")}}
ACCOUNT = {
    "id": "account",
    "initial": "calm",
    "context": {"tags": []},
    "on": {
        "ADD": [
            {**_ADD, "guard": "is_busy", "target": ".busy", "actions": [note("added"), note("busy")]},
            {**_ADD, "target": ".calm"},
        ]
    },
    "states": {"calm": {}, "busy": {"after": {"2s": {"guard": "is_busy", "target": "calm", "actions": note("calm")}}}},
}

PARCEL = {
    "id": "parcel",
    "initial": "weighing",
    "states": {
        "weighing": {"entry": note("opened"), "invoke": {"id": "weigh", "src": "weigh", "onDone": "sealed"}},
        "sealed": {"type": "final", "entry": [tell("parent", "sealed"), note("sealed")]},
    },
}


def order(id, rank, **on_failed_parcel):
    charge = {"id": "charge", "src": "charge", "input": expr("context.id"), "settle": True}
    pack = {"id": "pack", "src": "parcel", "each": "range(3)", "input": {"id": expr("context.id + '/' + str(item)")}}
    label = {"id": "label", "src": "label", "each": "range(2)", "timeout": "3s"}
    return {
        "id": id,
        **rank,
        "initial": "new",
        "states": {
            "new": {"defer": "SHIP", "on": {"PAY": "paying"}, "after": {"20s": "paying"}},
            "paying": {
                "defer": "SHIP",
                "entry": note("paying"),
                "invoke": {**charge, "onDone": "paid", "onError": "refunded"},
                "on": {"ABORT": "refunded", "PAY": {"target": "paying", "reenter": True}},
                "after": {"90s": "refunded"},
            },
            "paid": {
                "entry": [note("paid"), tell_account("paid"), tell_account("thanked")],
                "on": {"SHIP": [{"guard": "is_busy", "target": "labelling"}, {"target": "packing"}]},
                "after": {"4s": "packing"},
            },
            "packing": {
                "invoke": {**pack, "concurrency": 2, "settle": True, "onDone": "labelling", **on_failed_parcel},
                "on": {"ABORT": "refunded"},
            },
            "labelling": {"invoke": {**label, "onDone": "shipped"}, "on": {"ABORT": "refunded"}},
            "shipped": {"type": "final", "entry": [note("shipped"), tell_account("shipped")]},
            "refunded": {"type": "final", "entry": [{"type": "refund"}, tell_account("refunded")]},
        },
    }


def _action(name):
    return lambda deps, effect, context, event, what=None: deps.perform(name, effect, [what, context, event])


def _actor(name):
    return lambda deps, effect, context, event, input: deps.perform(name, effect, [input, context, event])


def arguments_of(effect):
    """What the functions above pass on when they are called for this effect."""
    first = (effect.params or {}).get("what") if effect.kind == "action" else effect.input
    return [first, effect.context, effect.event]


def machines(is_busy):
    """By chart id."""
    actions, guards = {name: _action(name) for name in ("note", "refund")}, {"is_busy": is_busy}
    actors = {name: _actor(name) for name in ("charge", "weigh", "label")}
    parcel = perdure.load(PARCEL, actions=actions, actors=actors)
    # One kind of order has a tenant, so that its work and its parcels' waits in the table and not in their rows.
    charts = [ACCOUNT, order("order", {}), order("careful_order", {"tenant": "context.account"}, onError="refunded")]
    loaded = [
        perdure.load(each, actions=actions, guards=guards, actors={**actors, "parcel": parcel}) for each in charts
    ]
    return {each.id: each for each in (*loaded, parcel)}
