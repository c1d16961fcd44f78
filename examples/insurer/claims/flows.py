"""A claim's way from review to payment."""

from decimal import Decimal

from pydantic import BaseModel

import perdure

from . import bank
from .models import Adjuster


class Case(BaseModel):
    claimant: int
    team: str
    amount: Decimal
    iban: str
    bank_reference: str | None = None


class Approve(BaseModel):
    adjuster: int


class Reject(BaseModel):
    adjuster: int


class Settled(BaseModel): ...


claim = perdure.Chart("claim", Case, index=["team", "amount"], correlation_keys={"transfer": "bank_reference"})
review, payout = claim.state("review"), claim.state("payout")
ordering, settling = payout.state("ordering"), payout.state("settling")
paid, rejected, lapsed = claim.final("paid"), claim.final("rejected"), claim.final("lapsed")


def may_decide(case: Case, event: Approve | Reject) -> bool:
    if event.adjuster == case.claimant:
        raise perdure.Refusal("You cannot decide your own claim.")
    return True


def may_approve(case: Case, event: Approve) -> bool:
    authority = Adjuster.objects.get(pk=event.adjuster).authority
    if case.amount > authority:
        raise perdure.Refusal(f"You may approve up to {authority}, and this claim is for {case.amount}.")
    return may_decide(case, event)


review.on(Approve, to=payout, when=may_approve)
review.on(Reject, to=rejected, when=may_decide)
review.after("90 days", to=lapsed)


@ordering.invoke(settle=True)
def pay(case: Case, effect: perdure.EffectInfo) -> str:
    """The settings limit its rate."""
    return bank.transfer(case.iban, case.amount, effect.idempotency_key)


@pay.done(to=settling)
def note_reference(case: Case, reference: str) -> None:
    case.bank_reference = reference


settling.on(Settled, to=paid)
