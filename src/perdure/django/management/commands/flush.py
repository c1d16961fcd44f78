"""Django's `flush`, which `TransactionTestCase` calls after each test, with the engine's tables as well."""

from typing import Any

from django import db
from django.core.management.commands import flush

from perdure.django import engines, orm
from perdure.django.config import read_config


class Command(flush.Command):
    def handle(self, **options: Any) -> None:
        if options["database"] != read_config().database:
            super().handle(**options)
            return
        # Only Django's command knows whether the user has agreed.
        with orm.preceded(db.connections[options["database"]].ops, "execute_sql_flush", engines.without_charts().empty):
            super().handle(**options)
