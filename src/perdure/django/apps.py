"""What the app adds to Django's own commands."""

from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed
from django.db.models.signals import pre_migrate

from perdure.django import engines
from perdure.django.config import read_config
from perdure.errors import PerdureError


class PerdureConfig(AppConfig):
    name = "perdure.django"
    label = "perdure"

    def ready(self) -> None:
        checks.register(_check_settings)
        pre_migrate.connect(_upgrade, sender=self)
        setting_changed.connect(_forget_engine)


def _check_settings(**details: Any) -> list[checks.Error]:
    try:
        engines.current()
    except PerdureError as error:
        return [checks.Error(str(error), id="perdure.E001")]
    return []


def _upgrade(using: str, **details: Any) -> None:
    """It comes before Django's migrations, so that those can use the engine, and also when a test run skips them."""
    if using == read_config().database:
        engines.without_charts().upgrade()


def _forget_engine(setting: str, **details: Any) -> None:
    if setting == "PERDURE":
        engines.current.cache_clear()
