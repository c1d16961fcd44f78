"""The typed charts of a fault run, which use what the released version lacks. Only current processes have them."""

import os
import time

from pydantic import BaseModel

import perdure
from perdure import EffectInfo, Limit

# It is in every order's context and in its events, and must not be readable in the database at the end.
SECRET = "top-secret"
PAYMENTS_AT_ONCE, PACE = 3, 3
LIMITS = {
    "pay": [Limit(concurrency=PAYMENTS_AT_ONCE), Limit(concurrency=1, per="context.customer")],
    "serve": 1,
    "pace": Limit(rate=f"{PACE}/s"),
}
RETRY_AFTER_SECONDS = 0.3
HOOKS = ("early", "late", "last")
STEPS = ("reserve", "charge")
PROGRESS = ["begun", *STEPS]
REFUSAL = "over-your-authority"
PACERS = ("pacer-0", "pacer-1")


class Attempt(BaseModel):
    """The attempt whose result was kept, so it had its lease from `began` to `ended`."""

    began: float
    ended: float
    tokens: dict[str, str] = {}


class Order(BaseModel):
    round: int
    customer: str
    cents: int
    document: str = SECRET
    ref: str | None = None
    is_throttled: bool = False
    is_flaky: bool = False
    is_doomed: bool = False
    hooks: list[str] = []
    readings: list[int] = []
    approvals: list[int] = []
    payment: Attempt | None = None
    is_closed: bool = False


class Open(BaseModel):
    ref: str


class Hook(BaseModel):
    name: str
    secret: str = SECRET


class Reading(BaseModel):
    number: int


class Approve(BaseModel):
    limit: int


class Close(BaseModel): ...


order = perdure.Chart(
    "order", Order, tenant="customer", index=["round", "customer", "cents"], correlation_keys={"ref": "ref"}
)
waiting, quoting, paying, booked = (order.state(name) for name in ("waiting", "quoting", "paying", "booked"))
closed = order.final("closed")


@order.on(Open)
def take_ref(order: Order, event: Open) -> None:
    order.ref = event.ref


@order.on(Hook)
def note_hook(order: Order, event: Hook) -> None:
    order.hooks.append(event.name)


@order.on(Reading)
def note_reading(order: Order, event: Reading) -> None:
    order.readings.append(event.number)
    order.cents += 1
    order.document += f"/{event.number}"


@order.on(Close)
def note_close(order: Order) -> None:
    order.is_closed = True


def within_authority(order: Order, event: Approve) -> bool:
    if event.limit < order.cents:
        raise perdure.Refusal(REFUSAL)
    return True


@waiting.on(Approve, to=quoting, when=within_authority)
def note_approval(order: Order, event: Approve) -> None:
    order.approvals.append(event.limit)


@quoting.invoke(retry=0)
def quote(order: Order, effect: EffectInfo, deps) -> None:
    """It has no retries, so it would become an incident if `retry_after` cost one."""
    is_put_off = order.is_throttled and effect.attempt == 1
    deps.sightings.note(effect.instance_id, "put-off" if is_put_off else "quoted", time.monotonic())
    if is_put_off:
        raise perdure.Failure("slow down", retry_after=f"{RETRY_AFTER_SECONDS}s")


quote.done(to=paying)


@paying.invoke(retry={"max_retries": 20, "base_delay": "10ms"})
def pay(order: Order, effect: EffectInfo, deps) -> Attempt:
    """Each run of a step gives a new token, so one that ran again after it was stored shows."""
    id, began, tokens = effect.instance_id, time.monotonic(), {}

    def step(name: str, effect: EffectInfo) -> str:
        deps.sightings.note(id, f"key-of-{name}", effect.idempotency_key)
        return f"{os.getpid()}-{time.monotonic_ns()}"

    effect.progress("begun")
    for name in STEPS:
        tokens[name] = effect.step(name, step, name)
        deps.sightings.note(id, f"token-of-{name}", tokens[name])
        effect.progress(name)
        if order.is_flaky and effect.attempt == 1:
            raise perdure.Failure("the line dropped", retry=True)
    return Attempt(began=began, ended=time.monotonic(), tokens=tokens)


@pay.done(to=booked)
def keep_payment(order: Order, output: Attempt) -> None:
    order.payment = output


@booked.entry
def book(order: Order) -> None:
    if order.is_doomed:
        raise perdure.Failure("an operator has to skip this", type="Doomed")


def is_complete(order: Order) -> bool:
    return order.is_closed and len(order.hooks) >= len(HOOKS)


booked.always(to=closed, when=is_complete)


class Job(BaseModel):
    customer: str
    urgency: int
    service: Attempt | None = None


job = perdure.Chart("job", Job, tenant="customer", priority="urgency")
new, queued, served = job.state("new"), job.state("queued"), job.final("served")
new.on("GO", to=queued)


@queued.invoke
def serve(job: Job, effect: EffectInfo, deps) -> Attempt:
    began = time.monotonic()
    deps.sightings.note(effect.instance_id, "served", began)
    time.sleep(0.002)
    return Attempt(began=began, ended=time.monotonic())


@serve.done(to=served)
def keep_service(job: Job, output: Attempt) -> None:
    job.service = output


def pace(deps):
    deps.paces.note(time.monotonic())


def charts():
    """A pacer always wants another call, so only its rate holds it back."""
    pacing = {"invoke": {"src": "pace", "onDone": {"target": "pacing", "reenter": True}}}
    pacer = {"id": "pacer", "initial": "pacing", "states": {"pacing": pacing}}
    return [order, job, perdure.load(pacer, actors={"pace": pace})]
