from uuid import uuid4

from django.conf import settings
from django.db import models


class Team(models.TextChoices):
    HOME = "home"
    MOTOR = "motor"


class Adjuster(models.Model):
    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True)
    team = models.CharField(max_length=20, choices=Team)
    authority = models.DecimalField(max_digits=12, decimal_places=2)


class Claim(models.Model):
    """What the claimant told us. How far it has come is in the workflow of the same id."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    claimant = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    team = models.CharField(max_length=20, choices=Team)
    description = models.CharField(max_length=200)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    iban = models.CharField(max_length=34)


class Transfer(models.Model):
    """The books of the stand-in for the bank."""

    idempotency_key = models.CharField(max_length=100, unique=True)
    iban = models.CharField(max_length=34)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
