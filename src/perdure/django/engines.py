"""The project's engines. The application's runs on Django's connections, and that of `manage.py perdure` on its own."""

import os
from dataclasses import replace
from functools import cache, partial
from typing import Any, TextIO

from perdure.core.machine import Machine
from perdure.django import databases, orm
from perdure.django.config import Config, read_config
from perdure.engine.backend import Backend, Borrower, BorrowingEngine
from perdure.engine.engine import Engine
from perdure.errors import UsageError


def _borrower(config: Config, machines: list[Machine], options: dict[str, Any]) -> Borrower:
    like = Engine(f"{databases.scheme_of(config.database)}://", machines, **options)
    return Borrower(like, partial(databases.connection_of, config.database))


@cache
def current() -> Borrower:
    config = read_config()
    return _borrower(config, config.machines(), config.engine_options())


def without_charts() -> Borrower:
    """For work on the tables, which needs none of the application's code."""
    config = read_config()
    return _borrower(config, [], {name: it for name, it in config.options.items() if name == "schema"})


def for_commands() -> Engine:
    config = read_config()
    backend = Backend(Engine(databases.url_of(config.database), migrate=False, **config.engine_options()))
    around_attempt = orm.around_attempt(config.max_connections, backend.settings.around_attempt)
    settings = replace(backend.settings, around_attempt=around_attempt, around_session=orm.closing_connections)
    return backend.derive(config.machines(), settings)


class _DjangoEngine(BorrowingEngine):
    """It refuses the two calls that need connections of their own."""

    def work(self, until_idle: bool = False) -> None:
        raise UsageError("run manage.py perdure worker, or in a test call perdure.django.testing.run_until_idle()")

    def export_to(self, file: TextIO | str | os.PathLike[str]) -> None:
        raise UsageError("run manage.py perdure export")


engine: Engine = _DjangoEngine(current)
"""The engine that `PERDURE` describes. Each call runs on Django's connection, and so joins `transaction.atomic`."""
