"""Charts for an outage: a payment that can be down, work with steps, a refusal, children, and an event's model."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

import perdure
from tests.engine.charts import expr


class Refund(BaseModel):
    amount: Decimal = Field(gt=0, description="In euros")
    count: int = 1
    method: Literal["card", "cash"]
    urgent: bool = False
    lines: list[int] = []


def within_authority(event):
    if Decimal(event["amount"]) > 100:
        raise perdure.Refusal(f"over your authority{(event['method'] == 'cash' and ' in cash') or ''}")
    return True


def allowed(context, event):
    if "bad" in event:
        raise ValueError(event["bad"])
    if "refuse" in event:
        raise perdure.Refusal(event["refuse"])
    return True


class Depot:
    """Its functions fail with the `note` of the context, for as long as it `is_down`."""

    def __init__(self):
        self.is_down = True
        item = {"id": "item", "initial": "a", "states": {"a": {"on": {"PAY": "b", "END": "c"}}, "c": {"type": "final"}}}
        item["states"]["b"] = {"invoke": {"src": "charge", "onDone": "c"}}
        paid = {"target": "paid", "context": {"ref": expr("event.output.ref")}}
        on = {
            "NOTE": {"guard": "allowed", "context": {"note": expr("event.note")}},
            "REFUND": {"guard": "within_authority", "context": {"refund": expr("event")}},
            "MAIL": {"actions": ["log", "mail", "fax"]},
            "PAY": "paying",
            "SPLIT": "split",
            "SHIP": "shipped",
        }
        states = {
            "open": {"after": {"1h": "lapsed"}, "on": on},
            "lapsed": {},
            "paying": {"invoke": {"id": "charge", "src": "charge", "onDone": paid}},
            "split": {"invoke": {"id": "part", "src": "item", "each": "[1, 2, 3]", "onDone": "shipped"}},
            "paid": {"on": {"SHIP": "shipped"}},
            "shipped": {"type": "final"},
        }
        self.machine = perdure.load(
            {"id": "depot", "initial": "open", "schemas": {"events": {"REFUND": "Refund"}}, "states": states},
            actors={"charge": self.charge, "item": perdure.load(item, actors={"charge": self.charge})},
            actions={"log": lambda: None, "mail": self.check, "fax": self.check},
            guards={"allowed": allowed, "within_authority": within_authority},
            models={"Refund": Refund},
        )

    def check(self, context):
        if self.is_down:
            raise ConnectionError(context.get("note", "the bank is away"))

    def charge(self, context, effect):
        effect.step(f"reserve {context.get('note', '')}".strip(), lambda: 1)
        effect.progress({"at": context.get("note", "the bank")})
        self.check(context)
        return {"ref": "R-1"}


def send(engine, event, *ids):
    engine.send_many(perdure.Message(id, event, start="depot") for id in ids)
    engine.work(until_idle=True)
