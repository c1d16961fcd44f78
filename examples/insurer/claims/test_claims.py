import json
from decimal import Decimal
from typing import Any
from unittest import mock

from django.contrib.auth.models import User
from django.db import transaction
from django.test import TestCase

from perdure.django import engine
from perdure.django.testing import run_until_idle, virtual_clock

from . import bank, views
from .models import Adjuster, Claim, Transfer


class ClaimTests(TestCase):
    def setUp(self) -> None:
        self.clock = self.enterContext(virtual_clock())
        self.claimant, self.adjuster = User.objects.create(username="claimant"), User.objects.create(username="desk")
        Adjuster.objects.create(user=self.adjuster, team="home", authority=1000)
        self.client.force_login(self.adjuster)

    def file(self, amount: str, team: str = "home", by: User | None = None) -> Claim:
        claim = Claim(claimant=by or self.claimant, team=team, description="Leak", amount=Decimal(amount), iban="DE02")
        views.file_claim(claim)
        return claim

    def decide(self, claim: Claim, decision: str = "approve") -> Any:
        return self.client.post(f"/inbox/{claim.pk}/", {"decision": decision}, follow=True)

    def webhook(self, reference: str, signature: str | None = None) -> int:
        body = json.dumps({"id": f"notice-{reference}", "reference": reference}).encode()
        headers = {"Signature": signature or bank.signature(body)}
        return int(self.client.post("/bank/webhook/", body, "application/json", headers=headers).status_code)

    def state(self, claim: Claim) -> str:
        return engine.get(str(claim.pk)).state

    def test_a_claimant_files_a_claim_and_sees_how_far_it_is(self) -> None:
        self.decide(self.file("5"), "reject")
        self.client.force_login(self.claimant)
        form = {"team": "motor", "description": "Dent", "amount": "80", "iban": "DE02"}
        groups = self.client.post("/", form, follow=True).context["groups"]
        found = {state: [each.description for each in claims] for state, claims in groups if claims}
        self.assertEqual(found, {"review": ["Dent"], "rejected": ["Leak"]})

    def test_a_claim_that_is_rolled_back_leaves_no_workflow(self) -> None:
        with transaction.atomic():
            self.file("5")
            transaction.set_rollback(True)
        self.assertEqual(engine.count(chart="claim"), 0)

    def test_the_inbox_has_my_teams_waiting_claims_by_amount(self) -> None:
        small, large, middle = self.file("9.50"), self.file("1200"), self.file("80")
        self.file("500", team="motor")
        self.decide(self.file("700"))
        with mock.patch.object(views, "PAGE_SIZE", 2):
            first = self.client.get("/inbox/")
            second = self.client.get("/inbox/", {"after": first.context["next"]})
        self.assertContains(first, "3 waiting for approval")
        self.assertEqual([first.context["claims"], second.context["claims"]], [[large, middle], [small]])
        self.assertEqual(self.client.get("/inbox/", {"after": "nonsense"}).status_code, 400)

    def test_refusals_are_shown(self) -> None:
        large, own, small = self.file("1200"), self.file("5", by=self.adjuster), self.file("5")
        self.assertContains(self.decide(large), "You may approve up to 1000.00, and this claim is for 1200.")
        self.assertContains(self.decide(own), "You cannot decide your own claim.")
        self.assertContains(self.decide(small), "Your decision is recorded.")
        self.assertContains(self.decide(small, "reject"), "This claim is no longer under review.")
        self.assertEqual(self.decide(self.file("5", team="motor")).status_code, 404)
        self.assertEqual([self.state(large), self.state(own)], ["review", "review"])

    def test_the_banks_webhook_settles_a_claim(self) -> None:
        self.decide(claim := self.file("80"))
        run_until_idle()
        reference = f"T-{Transfer.objects.get(amount=80).pk}"
        self.assertEqual((self.webhook(reference, "forged"), self.state(claim)), (403, "payout.settling"))
        self.assertEqual((self.webhook(reference), self.state(claim)), (202, "paid"))
        self.assertEqual(self.webhook(reference), 202)

    def test_a_webhook_that_comes_before_the_reference_is_held(self) -> None:
        self.decide(claim := self.file("80"))
        transfer, early = bank.transfer, []

        def transfer_and_call_back(iban: str, amount: Decimal, key: str) -> str:
            reference = transfer(iban, amount, key)
            early.append((self.webhook(reference), self.state(claim)))
            return reference

        with mock.patch.object(bank, "transfer", transfer_and_call_back):
            run_until_idle()
        self.assertEqual((early, self.state(claim)), ([(202, "payout.ordering")], "paid"))

    def test_payouts_keep_to_the_banks_rate(self) -> None:
        for _ in range(3):
            self.decide(self.file("80"))
        made = []
        for _ in range(6):
            run_until_idle()
            made.append(Transfer.objects.count())
            self.clock.advance("250ms")
        self.assertEqual(made, [1, 1, 2, 2, 3, 3])

    def test_a_claim_that_nobody_decides_lapses(self) -> None:
        claim = self.file("80")
        for duration, state in (("89 days", "review"), ("1 day", "lapsed")):
            self.clock.advance(duration)
            run_until_idle()
            self.assertEqual(self.state(claim), state)
