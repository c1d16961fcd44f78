"""Realistic bugs, each planted in a copy of an example's chart. The chart without the change is the mended one."""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import perdure
from perdure import Failure
from perdure.demo import CHART
from tests.examples.programs import EXAMPLES


def document(path):
    return deepcopy(perdure.load(EXAMPLES / path).chart.document)


def expr(text):
    return {"@expr": text}


def send(to, event):
    return {"type": "@perdure.send", "to": to if to == "parent" else {"child": to}, "event": event}


class Bug(NamedTuple):
    """`make(is_planted)` gives the machine, and `story` is how the counterexample's sentences begin."""

    make: Callable
    options: dict
    reason: str
    story: list


def never_left_charged(world):
    """A cancelled order has had its refund after any charge, however late that charge lands."""
    calls, is_cancelled = world.calls, world.snapshot.status == "done" and not world.snapshot.matches("shipped")
    return not (is_cancelled and "charge" in calls) or "refund" in calls[calls.index("charge") :]


ORDER = {
    "always": [never_left_charged],
    "input": {"order": "o-1", "cents": 500},
    "outputs": {"charge": ["ch-1", Failure("no", "CardDeclined"), ConnectionError()]},
}


def refund_overtakes_charge(is_planted):
    chart = document(CHART)
    if is_planted:
        del chart["states"]["paying"]["defer"]
        chart["states"]["paying"]["on"] = {"CANCEL": "refunding"}
    return perdure.load(chart)


def time_out_taken_for_decline(is_planted):
    chart = document(CHART)
    invoke = chart["states"]["paying"]["invoke"]
    invoke["retry"] = {"max_retries": 0, "timeout": "30s"}
    if is_planted:
        del invoke["onError"]["guard"]
    return perdure.load(chart)


def early_cancel_dropped(is_planted):
    chart = document(CHART)
    if is_planted:
        del chart["states"]["paying"]["defer"]
    return perdure.load(chart)


def charge_not_settled(is_planted):
    chart = document("saga/order.yaml")
    chart["states"]["charging"]["invoke"].update(timeout="30s", settle=not is_planted)
    return perdure.load(chart)


def stock_not_released(is_planted):
    chart = document("saga/order.yaml")
    if is_planted:
        chart["states"]["refunding"]["invoke"]["onDone"] = "cancelled"
    return perdure.load(chart)


def stock_is_released(world):
    return not (world.snapshot.matches("cancelled") and "reserve" in world.calls) or "release" in world.calls


def approval_lost_to_deadline(is_planted):
    """An approval is filed before it counts, and the deadline must not run on meanwhile."""
    chart = document("approval/review.yaml")
    states, filing = chart["states"], {"invoke": {"src": "file", "onDone": "#review.approved"}}
    chart.update(id="review", context={"is_approved": False})
    states["open"]["after"]["7 days"] = "rejected"
    (states["open"]["states"] if is_planted else states)["filing"] = filing
    states["open"]["on"] = {
        "APPROVE": {"target": ".filing" if is_planted else "filing", "context": {"is_approved": True}}
    }
    if is_planted:
        filing["on"] = {"APPROVE": {}}
        del states["open"]["after"]["5 days"]
    return perdure.load(chart)


def reviewers_wait_for_each_other(is_planted):
    """Finance signs after legal. In the bug, legal's chart has been copied from finance's, and waits too."""
    chart, review = document("approval/approval.yaml"), {"on": {"APPROVE": "approved"}}
    approved = {"type": "final", "output": True}
    first = {"initial": "open", "states": {"open": review, "approved": approved}}
    second = {"initial": "idle", "states": {"idle": {"on": {"TURN": "open"}}, **first["states"]}}
    reviewing = chart["states"]["reviewing"]
    del reviewing["after"], reviewing["on"]
    for name, other in (("legal", "finance"), ("finance", "legal")):
        reviewing["states"][name]["states"]["waiting"]["invoke"]["src"] = name
        if is_planted or name == "legal":
            reviewing["states"][name]["states"]["agreed"]["entry"] = send(other, "TURN")
    charts = {"legal": second if is_planted else first, "finance": second}
    return perdure.load(
        {**chart, "id": "approval"}, actors={id: perdure.load({**it, "id": id}) for id, it in charts.items()}
    )


def charged_twice_a_month(is_planted):
    chart = document("billing/subscription.yaml")
    if is_planted:
        chart["states"]["charging"].update(defer="CANCEL", on={"CARD_UPDATED": {"target": "charging", "reenter": True}})
    return perdure.load(chart)


def dunning_is_one_off(is_planted):
    chart = document("billing/subscription.yaml")
    if is_planted:
        chart["states"]["overdue"]["always"]["guard"] = expr("context.declines > 4")
    return perdure.load(chart)


BILLING = {"outputs": {"charge": [Failure("no", "Declined")]}}


def failed_split_goes_nowhere(is_planted):
    chart = document("pipeline/job.yaml")
    if is_planted:
        chart["states"]["held"] = {}
        chart["transitions"][2]["to"] = "held"
    return perdure.load(chart, actors={"page": perdure.load(EXAMPLES / "pipeline/page.yaml")})


def average_of_no_pages(is_planted):
    chart = document("pipeline/job.yaml")
    chart["transitions"][3]["actions"].append(f"assign(share=converted / {'pages' if is_planted else 'max(pages, 1)'})")
    return perdure.load(chart, actors={"page": perdure.load(EXAMPLES / "pipeline/page.yaml")})


PIPELINE = {"events": [{"type": "submit", "document": "d"}], "outputs": {"split": [2, 0], "convert": ["text"]}}

BUGS = {
    bug.make.__name__: bug
    for bug in (
        Bug(
            refund_overtakes_charge,
            ORDER,
            "never_left_charged is false",
            ["CANCEL comes while charge runs", "refund ends", "charge takes effect"],
        ),
        Bug(
            time_out_taken_for_decline,
            ORDER,
            "never_left_charged is false",
            ["charge takes effect", "charge times out"],
        ),
        Bug(
            early_cancel_dropped,
            {**ORDER, "always": ["ignored != 'CANCEL' or state != 'paying' or status != 'active'"]},
            "is false",
            ["CANCEL comes while charge runs (CANCEL is ignored)"],
        ),
        Bug(
            charge_not_settled,
            {"always": ["'charge' not in calls[-1:] or 'refund' not in calls"]},
            "is false",
            ["PAY comes", "reserve ends", "charge fails", "refund takes effect", "charge takes effect"],
        ),
        Bug(
            stock_not_released,
            {"always": [stock_is_released]},
            "stock_is_released is false",
            ["PAY comes", "reserve ends", "charge fails", "refund ends"],
        ),
        Bug(
            approval_lost_to_deadline,
            {"always": ["not (is_approved and state == 'rejected')"]},
            "is false",
            ["APPROVE comes", "after 7 days, the timer"],
        ),
        Bug(
            reviewers_wait_for_each_other,
            {"input": {"legal": "l", "finance": "f"}},
            "legal and finance can never end",
            ["legal starts", "finance starts"],
        ),
        Bug(
            charged_twice_a_month,
            {
                **BILLING,
                "always": ["len(calls) <= months + 1"],
                "within": "months < 2 and declines < 1",
                "calls": ["charge"],
            },
            "is false",
            ["CARD_UPDATED comes while charge runs", "charge takes effect", "charge takes effect"],
        ),
        Bug(
            dunning_is_one_off,
            {**BILLING, "always": ["declines < 4 or state == 'lapsed'"], "within": "months < 1"},
            "is false",
            None,
        ),
        Bug(failed_split_goes_nowhere, PIPELINE, "no end can be reached any more", ["submit comes", "split fails"]),
        Bug(average_of_no_pages, PIPELINE, "ZeroDivisionError", ["submit comes", "split ends with 0"]),
    )
}
