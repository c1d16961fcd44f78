import perdure
from tests.engine.charts import expr

INDEX = {name: f"context.{name}" for name in ("team", "amount", "due")}


def claim(id="claim", index=INDEX, keys=None, version=None, **functions):
    """SET changes any fields, and NOTE keeps its `tag`."""
    chart = {
        "id": id,
        "version": version,
        "index": index,
        "correlation_keys": {"ref": "context.ref"} if keys is None else keys,
        "context": expr("{'notes': [], **(input or {})}"),
        "initial": "open",
        "on": {
            "SET": {"context": expr("event.fields")},
            "NOTE": {"context": {"notes": expr("context.notes + [event.tag]")}},
            "PAID": ".paid",
        },
        "states": {
            "open": {"on": {"REVIEW": "review", "REGISTER": "registering"}},
            "review": {"initial": "first", "states": {"first": {"on": {"NEXT": "second"}}, "second": {}}},
            "registering": {
                "invoke": {"src": "register", "onDone": {"target": "open", "context": {"ref": expr("event.output")}}}
            },
            "paid": {"type": "final"},
        },
    }
    return perdure.load(chart, actors={"register": lambda: "R-1", **functions})


def set_fields(**fields):
    return {"type": "SET", "fields": fields}


def note(tag):
    return {"type": "NOTE", "tag": tag}


def order(waiting="waiting", version=None):
    """Its payment waits while its reminders go back and forth."""
    payment = {waiting: {"on": {"PAY": "paid"}}, "paid": {"on": {"REFUND": waiting}}}
    reminders = {"idle": {"on": {"TICK": "sent"}}, "sent": {"on": {"TICK": "idle"}}}
    regions = {
        "payment": {"initial": waiting, "states": payment},
        "reminders": {"initial": "idle", "states": reminders},
    }
    return perdure.load({"id": "order", "version": version, "type": "parallel", "states": regions})


def ids(instances):
    return [each.id for each in instances]


def paged(engine, limit, **filters):
    found, after = [], None
    while page := engine.list(**filters, limit=limit, after=after):
        found, after = found + page, page[-1].cursor
        if len(page) < limit:
            break
    return found
