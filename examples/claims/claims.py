"""An insurance claim, as a typed chart of 30 states. `claim.yaml` beside it is the same chart in YAML."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from pydantic import BaseModel, Field

import perdure
from perdure import EffectInfo
from perdure.testing import Simulator

FAST_TRACK = Decimal(500)
ADJUSTERS_AUTHORITY = Decimal(5000)

# The data


class Item(BaseModel):
    name: str
    claimed: Decimal = Field(gt=0)


class NewClaim(BaseModel):
    policy: str
    iban: str
    items: list[Item] = []


class Claim(NewClaim):
    documents: list[str] = []
    award: Decimal = Decimal(0)
    offer_ends: datetime | None = None
    payment: str | None = None

    @property
    def claimed(self) -> Decimal:
        return sum((item.claimed for item in self.items), Decimal(0))


class AddItem(BaseModel):
    item: Item


class Upload(BaseModel):
    name: str


class CorrectIban(BaseModel):
    iban: str


class Submit(BaseModel): ...


class Approve(BaseModel): ...


class Reject(BaseModel): ...


class Hold(BaseModel): ...


class Resume(BaseModel): ...


class Accept(BaseModel): ...


class Dispute(BaseModel): ...


class Withdraw(BaseModel): ...


class NoCover(perdure.Failure): ...


class UnknownAccount(perdure.Failure): ...


# The states

claim = perdure.Chart("claim", Claim, input=NewClaim)

draft = claim.state("draft")

intake = claim.parallel("intake")
documents, policy, fraud = intake.state("documents"), intake.state("policy"), intake.state("fraud")
awaiting, complete = documents.state("awaiting"), documents.final("complete")
verifying, valid = policy.state("verifying"), policy.final("valid")
scoring, flagged, clear = fraud.state("scoring"), fraud.state("flagged"), fraud.final("clear")

triage = claim.choice("triage")

assessment = claim.state("assessment")
estimating, review = assessment.state("estimating"), assessment.state("review")
adjuster, supervisor = review.state("adjuster"), review.state("supervisor")
where_it_was = assessment.history("where_it_was", deep=True)
on_hold, offer, appeal = claim.state("on_hold"), claim.state("offer"), claim.state("appeal")

settlement = claim.state("settlement")
paying, bounced, transferred = settlement.state("paying"), settlement.state("bounced"), settlement.final("transferred")

paid = claim.final("paid", output=lambda claim: claim.award)
rejected, lapsed, withdrawn = claim.final("rejected"), claim.final("lapsed"), claim.final("withdrawn")

for state in (draft, intake, assessment, on_hold, offer):
    state.on(Withdraw, to=withdrawn)

# Drafting

draft.on(AddItem).update(lambda claim, event: claim.items.append(event.item))
draft.on(Submit, to=intake, when=lambda claim, _: bool(claim.items))
draft.after("30 days", to=lapsed)
draft.defer(Upload)

# Intake: documents, cover and fraud are looked at side by side.


def remind(claim: Claim, deps: Callable[[str], None]) -> None:
    deps(f"{claim.policy}: please send a receipt for each item")


def has_all_receipts(claim: Claim) -> bool:
    return len(claim.documents) >= len(claim.items)


awaiting.on(Upload).update(lambda claim, event: claim.documents.append(event.name))
awaiting.always(to=complete, when=has_all_receipts)
awaiting.after("7 days", to=awaiting, reenter=True).action(remind)


@verifying.invoke(retry=3, timeout="30s")
def verify_cover(claim: Claim) -> None:
    if not claim.policy.startswith("P-"):
        raise NoCover(f"there is no policy {claim.policy}")


verify_cover.done(to=valid)
verify_cover.error(NoCover, to=rejected)


@scoring.invoke
def fraud_score(claim: Claim) -> float:
    return min(len(claim.items) / 5, 1)


fraud_score.done(to=clear, when=lambda _, score: score < 0.8)
fraud_score.done(to=flagged)
fraud_score.error(to=flagged)
flagged.on(Approve, to=clear)
flagged.on(Reject, to=rejected)

intake.done(to=triage)

# Assessment: a small claim is paid as it stands.


@triage.always(to=settlement, when=lambda claim: claim.claimed <= FAST_TRACK)
def award_in_full(claim: Claim) -> None:
    claim.award = claim.claimed


triage.always(to=assessment)


@estimating.invoke_each(lambda claim: claim.items, concurrency=4)
def estimate(claim: Claim, item: Item) -> Decimal:
    return (item.claimed * Decimal("0.8")).quantize(Decimal("0.01"))


@estimate.done(to=review)
def add_up(claim: Claim, estimates: list[Decimal]) -> None:
    claim.award = sum(estimates, Decimal(0))


estimate.error(to=on_hold)
adjuster.on(Approve, to=offer, when=lambda claim, _: claim.award <= ADJUSTERS_AUTHORITY)
adjuster.on(Approve, to=supervisor)
adjuster.after("5 days", to=supervisor)
supervisor.on(Approve, to=offer)
review.on(Reject, to=rejected)

assessment.on(Hold, to=on_hold)
on_hold.on(Resume, to=where_it_was)
on_hold.defer(Approve, Reject)

# The offer


def set_deadline(claim: Claim, now: datetime) -> None:
    claim.offer_ends = now + timedelta(days=14)


offer.entry.update(set_deadline).emit(lambda claim: {"type": "Offered", "award": str(claim.award)})
offer.on(Accept, to=settlement)
offer.on(Dispute, to=appeal)
offer.at(lambda claim: claim.offer_ends, to=lapsed)
appeal.on(Approve, to=offer).update(award_in_full)
appeal.on(Reject, to=offer)

# Settlement


@paying.invoke(settle=True)
def transfer(claim: Claim, effect: EffectInfo) -> str:
    if not claim.iban.startswith("DE"):
        raise UnknownAccount(f"no bank knows {claim.iban}")
    return f"transfer {effect.id}"


@transfer.done(to=transferred)
def note_payment(claim: Claim, reference: str) -> None:
    claim.payment = reference


transfer.error(UnknownAccount, to=bounced)


@bounced.on(CorrectIban, to=paying)
def correct_iban(claim: Claim, event: CorrectIban) -> None:
    claim.iban = event.iban


settlement.done(to=paid)

if __name__ == "__main__":
    bicycle = NewClaim(policy="P-7", iban="DE02", items=[Item(name="bicycle", claimed=Decimal("1249.90"))])
    simulator = Simulator(claim, bicycle, now=datetime(2030, 1, 1, tzinfo=UTC), deps=print)
    simulator.send(Submit())
    simulator.advance("7 days")
    for event in (Upload(name="receipt.pdf"), Hold(), Approve(), Resume(), Accept()):
        print(f"{type(event).__name__}: {simulator.send(event).state}")
    print(f"paid {claim.context(simulator.snapshot).award}")
