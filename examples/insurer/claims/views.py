import hmac
from decimal import Decimal
from uuid import UUID

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest, HttpResponseForbidden
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST
from pydantic import BaseModel, Field, ValidationError

import perdure
from perdure.django import engine, in_state

from . import bank, flows
from .models import Adjuster, Claim

PAGE_SIZE = 20


class ClaimForm(forms.ModelForm):
    amount = forms.DecimalField(min_value=Decimal("0.01"), max_digits=12, decimal_places=2)

    class Meta:
        model = Claim
        fields = ("team", "description", "amount", "iban")


class Notice(BaseModel):
    """The body of the bank's webhook."""

    id: str = Field(min_length=1, max_length=100)
    reference: str = Field(min_length=1, max_length=100)


@transaction.atomic
def file_claim(claim: Claim) -> None:
    """The row and its workflow are stored together, or neither is."""
    claim.save()
    case = flows.Case(claimant=claim.claimant_id, team=claim.team, amount=claim.amount, iban=claim.iban)
    engine.start(flows.claim, str(claim.pk), case)


@login_required
def my_claims(request: HttpRequest) -> HttpResponse:
    form = ClaimForm(request.POST or None, instance=Claim(claimant_id=request.user.pk))
    if form.is_valid():
        file_claim(form.save(commit=False))
        return redirect("my-claims")
    mine = Claim.objects.filter(claimant=request.user.pk).order_by("description")
    states = (flows.review, flows.payout, flows.paid, flows.rejected, flows.lapsed)
    groups = [(state.path, mine.filter(in_state(flows.claim, state.path))) for state in states]
    return render(request, "claims/mine.html", {"form": form, "groups": groups})


@login_required
def inbox(request: HttpRequest) -> HttpResponse:
    """My team's claims that wait for approval, from the largest."""
    where = {"team": get_object_or_404(Adjuster, pk=request.user.pk).team}
    state, after = flows.review.path, request.GET.get("after")
    try:
        page = engine.list(
            chart=flows.claim, state=state, where=where, order_by="-amount", after=after, limit=PAGE_SIZE
        )
    except perdure.UsageError:
        return HttpResponseBadRequest("There is no such page.")
    rows = Claim.objects.in_bulk([UUID(each.id) for each in page])
    context = {
        "claims": [rows[UUID(each.id)] for each in page],
        "count": engine.count(chart=flows.claim, state=state, where=where),
        "next": page[-1].cursor if len(page) == PAGE_SIZE else None,
    }
    return render(request, "claims/inbox.html", context)


@login_required
@require_POST
def decide(request: HttpRequest, id: UUID) -> HttpResponse:
    adjuster = get_object_or_404(Adjuster, pk=request.user.pk)
    claim = get_object_or_404(Claim, pk=id, team=adjuster.team)
    if (decision := request.POST.get("decision")) not in ("approve", "reject"):
        return HttpResponseBadRequest("The decision is approve or reject.")
    event = flows.Approve(adjuster=adjuster.pk) if decision == "approve" else flows.Reject(adjuster=adjuster.pk)
    try:
        engine.send(str(claim.pk), event, strict=True)
    except perdure.Refusal as refusal:
        messages.error(request, str(refusal) if refusal.kind == "guard" else "This claim is no longer under review.")
    else:
        messages.success(request, "Your decision is recorded.")
    return redirect("inbox")


@csrf_exempt
@require_POST
def bank_webhook(request: HttpRequest) -> HttpResponse:
    if not hmac.compare_digest(request.headers.get("Signature", "").encode(), bank.signature(request.body).encode()):
        return HttpResponseForbidden()
    try:
        notice = Notice.model_validate_json(request.body)
    except ValidationError:
        return HttpResponseBadRequest()
    # The bank may call before `pay` has returned the reference, so the event is held until a claim has it.
    engine.send(perdure.Key("claim", "transfer", notice.reference), flows.Settled(), event_id=notice.id, hold="1h")
    return HttpResponse(status=202)
