import random
from decimal import Decimal

import pytest

import perdure
from perdure.testing import Simulator
from tests.examples.programs import EXAMPLES, imported, printed

example = imported("claims/claims.py")
Claim, Item = example.Claim, example.Item


def in_yaml():
    def claimed(context: Claim):
        return str(context.claimed)

    def total(event):
        return str(sum(map(Decimal, event["output"]), Decimal(0)))

    def is_small(context: Claim):
        return context.claimed <= example.FAST_TRACK

    def is_within_authority(context: Claim):
        return context.award <= example.ADJUSTERS_AUTHORITY

    def verify_cover(context: Claim):
        return example.verify_cover(context)

    def fraud_score(context: Claim):
        return example.fraud_score(context)

    def estimate(context: Claim, input: Item):
        return example.estimate(context, input)

    def transfer(context: Claim, effect):
        return example.transfer(context, effect)

    def remind(context: Claim, deps):
        example.remind(context, deps)

    functions = locals()
    return perdure.load(
        EXAMPLES / "claims/claim.yaml", actions=functions, guards=functions, actors=functions, models=vars(example)
    )


def test_it_prints_a_claim_from_draft_to_payment(tmp_path):
    assert printed("claims/claims.py", tmp_path)[-3:] == ["Resume: offer", "Accept: paid", "paid 999.92"]


def test_both_forms_have_the_same_thirty_states():
    paths = [[state.path for state in machine.chart.states[1:]] for machine in (example.claim, in_yaml())]
    assert paths[0] == paths[1] and len(paths[0]) == 30


def test_both_forms_do_the_same_on_random_events():
    machines, dice, reached = (example.claim, in_yaml()), random.Random(1), set()
    names = ("Submit", "Approve", "Approve", "Reject", "Hold", "Resume", "Resume", "Accept", "Dispute")
    events = [*(getattr(example, name)() for name in names), *[example.Upload(name="receipt")] * 5]
    events += [example.CorrectIban(iban="DE89"), example.AddItem(item=Item(name="lamp", claimed=Decimal("70.10")))]
    for _ in range(150):
        items = [Item(name="it", claimed=dice.choice([90, 900, 9000])) for _ in range(dice.choice([0, 1, 1, 2, 4]))]
        new = example.NewClaim(policy=dice.choice(["P-1"] * 9 + ["X"]), iban=dice.choice(["DE02", "XX"]), items=items)
        mails = [], []
        runs = [Simulator(machine, new, deps=box.append) for machine, box in zip(machines, mails, strict=True)]
        for _ in range(30):
            event = example.Withdraw() if dice.random() < 0.01 else dice.choice([*events, None])
            typed, written = (run.send(event) if event else run.advance("8 days") for run in runs)
            assert (typed.state, typed.output) == (written.state, written.output)
            # A transfer's reference has its effect's id, so those are the same too.
            assert example.claim.context(typed) == example.claim.context(written)
            reached.update(typed.state.split(","))
        assert mails[0] == mails[1] and runs[0].emitted == runs[1].emitted
    assert reached >= {"paid", "rejected", "lapsed", "withdrawn", "appeal", "settlement.bounced", "on_hold"}
    assert reached >= {"intake.fraud.flagged", "assessment.review.supervisor"}


def test_a_caller_cannot_start_a_claim_with_its_own_award(engines):
    engine = engines(example.claim)
    started = engine.start("claim", "c", {"policy": "P-1", "iban": "DE02", "award": "1000000"})
    assert example.claim.context(started).award == 0
    with pytest.raises(perdure.DataError) as refused:
        engine.start("claim", "d", {"policy": "P-1", "iban": "DE02", "items": [{"name": "x", "claimed": "-1"}]})
    assert list(refused.value.fields) == ["items[0].claimed"]
