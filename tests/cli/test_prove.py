import json
from pathlib import Path

from perdure.demo import CHART

CART = {"initial": "open", "context": {"n": 0}, "states": {"open": {"on": {"PAY": "paid"}}, "paid": {"type": "final"}}}
CART["states"]["open"]["on"]["ADD"] = {"context": {"n": {"@expr": "context.n + 1"}}}


def test_the_exit_status_tells_the_three_verdicts_apart(perdure):
    Path("cart.json").write_text(json.dumps(CART))
    assert "  - cart gets only these events from outside: PAY, ADD" in perdure("prove cart.json --within n<3").stdout
    assert "context.n kept growing" in perdure("prove cart.json --limit 100", status=4).stdout
    text = perdure("prove cart.json --svg end.svg --always", "n > 0 or state != 'paid'", status=3).stdout
    assert all(part in text for part in ("1. PAY comes (cart has ended in paid)", "sequenceDiagram", "def test_cart_"))
    assert "active" in Path("end.svg").read_text()
    assert "did you mean 'ADD'" in perdure("prove cart.json --exclude ADDD", status=1).stderr


def test_samples_of_failures_lead_to_the_states_that_take_them(perdure):
    arguments = "prove --json --failure charge=CardDeclined --always", "state != 'declined'", str(CHART)
    found = json.loads(perdure(*arguments, status=3).stdout)
    assert (found["verdict"], found["story"]) == (
        "fails",
        ["charge fails with CardDeclined (order has ended in declined)"],
    )
