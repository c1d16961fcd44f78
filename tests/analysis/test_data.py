import dataclasses
from decimal import Decimal
from typing import Any

import pydantic
import pytest

import perdure
from perdure.analysis import check
from perdure.analysis.spelling import misspelt_from
from tests.conformance.traces import TRACES


@dataclasses.dataclass
class Line:
    price: Decimal
    parts: "list[Line]"


class Address(pydantic.BaseModel):
    city: str
    post_code: str = pydantic.Field("", alias="postCode")


class Open(pydantic.BaseModel, extra="allow"):
    total: int = 0


class Order(pydantic.BaseModel):
    total: int = 0
    address: Address | None = None
    lines: list[Line] = []
    by_name: dict[str, Line] = {}
    notes: dict[str, Any] = {}
    more: Open | None = None


class Pay(pydantic.BaseModel):
    amount: int


class Customer(pydantic.BaseModel):
    email: str


def charge() -> Pay: ...


MODELS = {each.__name__: each for each in (Order, Pay, Customer, Open)}
SCHEMAS = {"context": "Order", "input": "Order", "events": {"PAY": "Pay"}}


def expr(text):
    return {"@expr": text}


def findings(chart, **bound):
    found = check(perdure.load(chart, **{"models": MODELS, **bound}))
    assert {each.severity for each in found} <= {"warning"}
    return [each for each in found if each.rule.startswith("unknown-")]


def fixes(chart, **bound):
    return [each.fix.removeprefix("did you mean ").strip("'?") for each in findings(chart, **bound)]


def guarded(text, **more):
    return {"on": {"PAY": {"guard": expr(text)}, **more.pop("on", {})}, **more}


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("context.totals", "total"),
        ("context['totl']", "total"),
        ("context.adress.city", "address"),
        ("context.address.cty", "city"),
        ("context.lines[0].parts[1:][-1].prise", "price"),
        ("context.by_name.tea.prise", "price"),
        ("context.by_name[event.type].prise", "price"),
        ("len(f'{event.amont}') > 1", "amount"),
        ("get(context.adress, 'city')", "address"),
        ("input.address.post_code", "postCode"),
        ("context.total + event.amount + len(event.type) + input.lines[0].price", None),
        ("context.notes.anything.at_all or context.more.totl", None),
        ("get(context, 'totl')", None),
        ("'totl' in context and context.totl", None),
    ],
)
def test_expressions_are_held_to_models(text, meant):
    assert fixes(guarded(text, schemas=SCHEMAS)) == [meant] * bool(meant)


def test_a_field_like_no_other_is_reported_only_where_all_fields_are_known():
    chart = guarded("context.colour", context={"total": 0})
    assert fixes(chart) == []
    assert fixes({**chart, "context": {"total": expr("input.total")}}) == ["expected one of 'total"]
    closed = {**chart, "schemas": {"input": "Customer"}}
    assert fixes(closed) == ["expected one of 'total', 'email"]
    for values in ({"colour": "red"}, lambda: {"colour": "red"}, expr("event")):
        assert fixes({**closed, "entry": {"type": "@xstate.assign", "context": values}}) == []
    assert fixes(closed, models={}) == fixes({**chart, "schemas": {"input": "Open"}}) == []


def test_an_initial_context_finds_near_misses():
    context = {"total": 0, "items": [], "address": {"city": "Oslo"}}
    assert fixes(guarded("context.totl + context.address.ctiy", context=context)) == ["total", "city"]
    assert fixes(guarded("context.item + context.total2 + context.address.street", context=context)) == []
    assert fixes(guarded("context.totl", context=context, schemas={"context": "Open"})) == []


@pytest.mark.parametrize(
    ("word", "known", "is_slip"),
    [
        *((word, "balance", True) for word in ("blaance", "balanec", "balanse", "balnce", "Balance")),
        ("user_id", "userId", True),
        ("PYA", "PAY", True),
        ("addresss", "address", True),
        ("approver", "approved", False),
        ("APPROVED", "APPROVE", False),
        ("block", "lock", False),
        ("court", "count", False),
        ("step12", "step21", False),
        ("line1_text", "line2_text", False),
        ("min_total", "max_total", False),
    ],
)
def test_what_counts_as_a_slip(word, known, is_slip):
    assert (misspelt_from(word, [known]), misspelt_from(known, [word])) == ((known, word) if is_slip else (None, None))


def test_assignments_and_the_initial_context_are_held_to_the_model():
    values = {"totals": expr("context.totals + 1"), "address": {"cty": "Oslo"}, "notes": {"any": 1}}
    assign = {"type": "@xstate.assign", "context": {"line": []}}
    chart = {"schemas": SCHEMAS, "context": {"note": {}}, "on": {"PAY": {"context": values, "actions": assign}}}
    assert {each.path: each.fix for each in findings(chart)} == {
        "context.note": "did you mean 'notes'?",
        "on.PAY.context.totals": "did you mean 'total'?",
        "on.PAY.context.address.cty": "did you mean 'city'?",
        "on.PAY.actions.context.line": "did you mean 'lines'?",
    }


def test_without_a_model_an_assignment_may_add_a_field():
    def chart(read, **values):
        return guarded(read, context={"total": 0}, on={"ADD": {"context": values}})

    assert fixes(chart("context.receipt", receipt=1, other=2)) == []
    assert fixes(chart("context.reciept", receipt=1)) == ["receipt"]
    assert fixes(chart("context.total", totl=expr("context.totl + 1"))) == ["total"]
    assert fixes(chart("context.totl", totl=1)) == []


def test_each_place_sees_its_own_event():
    invoke = {
        "src": charge,
        "input": expr("event.amuont + event.reason"),
        "onDone": {"guard": expr("event.output.amonut + event.output.fee + event.outptu")},
        "onError": {"guard": expr("event.error.mesage + event.error.data.anything")},
    }
    fan = {
        "src": "f",
        "each": "context.lines",
        "input": expr("item.prise"),
        "onDone": {"guard": expr("event.output[0]")},
    }
    on = {"PAY": {"matches": {"amounts": 1}, "guard": "big"}, "OTHER": {"guard": expr("event.amont"), "actions": "a"}}
    chart = {"schemas": SCHEMAS, "invoke": [invoke, fan], "on": on, "guards": {"big": expr("event.amnt > 9")}}
    assert sorted((each.path.removesuffix("['@expr']"), each.fix[14:-2]) for each in findings(chart)) == [
        ("guards.big", "amount"),
        ("invoke[0].input", "amount"),
        ("invoke[0].onDone.guard", "amount"),
        ("invoke[0].onDone.guard", "output"),
        ("invoke[0].onError.guard", "message"),
        ("invoke[1].input", "price"),
        ("on.PAY", "amount"),
    ]
    assert "guards.big" not in str(findings(chart, guards={"big": lambda: True}))


@pytest.mark.parametrize("event", [{"type": "PAY", "reason": "late"}, lambda: "PAY"])
def test_a_raised_event_may_have_fields_that_its_model_lacks(event):
    chart = guarded("event.reason", schemas=SCHEMAS)
    assert len(findings(chart)) == 1
    assert findings({**chart, "entry": {"type": "@xstate.raise", "event": event}}) == []


def test_a_table_has_its_findings_on_their_lines(tmp_path):
    (file := tmp_path / "loan.yaml").write_text(
        """\
context: {renewals: 0, user_id: null}
schemas: {events: {pay: Pay}}
states: {lent: {invoke: remind}}
transitions:
  - from: lent
    event: renew
    guards: [renewls < 2, is_member(reader)]
    actions:
      - assign(user_id=userId, renewals=renewals + 1)
      - assign(renewlas=0)
      - raise('renewed_twice')
  - {from: lent, event: pay, actions: ["note(amuont, now)"]}
  - {from: lent, event: remind.dnoe}
  - {from: lent, event: renewed_twice}
  - {from: lent, event: renewed_twcie}
"""
    )
    assert [(each.line, each.fix[14:-2]) for each in findings(file)] == [
        (7, "renewals"),
        (10, "renewals"),
        (12, "amount"),
        (13, "remind.done"),
        (15, "renewed_twice"),
    ]


@pytest.mark.parametrize(
    ("chart", "expected"),
    [
        ({"on": {"PYA": [{}]}, "schemas": SCHEMAS}, {"on.PYA": "PAY"}),
        ({"on": {"PAY": {}}, "schemas": {"events": {"PYA": "Pay"}}}, {"on.PAY": "PYA", "schemas.events.PYA": "PAY"}),
        ({"on": {"PAY": {}}, "schemas": SCHEMAS, "defer": ["PAY", "PAYY"]}, {"defer[1]": "PAY"}),
        ({"on": {"PAY": {}}, "schemas": {"events": {"PAYS": {"type": "object"}}}}, {"schemas.events.PAYS": "PAY"}),
        ({"defer": "SHIP"}, {"defer": "add a transition for it, or remove it"}),
        ({"on": {"SHIP": {}, "SHIPPED": {}, "SAVE": {}, "SAVED": {}}, "defer": ["SAVE", "*"]}, {}),
        ({"on": {"mouse.*": {}}, "defer": "mouse.up", "schemas": SCHEMAS}, {}),
        ({"on": {"PAY": {}, "NOTED": {}}, "schemas": SCHEMAS, "entry": {"type": "@xstate.raise", "event": "LOST"}}, {}),
    ],
)
def test_event_names(chart, expected):
    assert dict(zip((each.path for each in findings(chart)), fixes(chart), strict=True)) == expected


def test_the_rarer_spelling_of_an_event_is_the_wrong_one():
    states = {name: {"on": {event: {}}} for name, event in zip("abc", ("CANCEL", "CANCLE", "CANCEL"), strict=True)}
    [only] = findings({"type": "parallel", "states": states})
    assert (only.path, only.fix) == ("states.b.on.CANCLE", "did you mean 'CANCEL'?")


def test_a_context_model_that_is_not_bound_is_a_warning_where_functions_are_required():
    machine = perdure.load({"schemas": {"context": "Order"}, "on": {"GO": {}}})
    assert check(machine) == []
    assert [(each.rule, each.severity) for each in check(machine, require_functions=True)] == [("unbound", "warning")]


def test_the_conformance_sample_has_no_misspelling():
    assert [each for trace in TRACES for each in findings(trace.chart)] == []
