"""A stand-in for a bank's client. A real one makes an HTTP call, and the bank answers later with a signed webhook."""

import hmac
from decimal import Decimal

from django.conf import settings

from .models import Transfer


def transfer(iban: str, amount: Decimal, idempotency_key: str) -> str:
    """Order a transfer, once for each key. The result is the bank's reference."""
    made, _ = Transfer.objects.get_or_create(idempotency_key=idempotency_key, defaults={"iban": iban, "amount": amount})
    return f"T-{made.pk}"


def signature(body: bytes) -> str:
    return hmac.new(settings.BANK_WEBHOOK_SECRET.encode(), body, "sha256").hexdigest()
