"""The project's engines. The application's runs on Django's connections, and that of `manage.py perdure` on its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, TextIO

from perdure.chart.durations import Duration, patience
from perdure.core.machine import Machine
from perdure.django import databases, orm, steps
from perdure.django.config import Config, read_config
from perdure.engine.backend import Backend, Borrower, BorrowingEngine
from perdure.engine.engine import Engine
from perdure.errors import ResultTimeoutError, UsageError

# The last of these replaces the clock of the settings.
_clocks: list[Any] = []


def _borrower(config: Config, machines: list[Machine], options: dict[str, Any]) -> Borrower:
    like = Engine(f"{databases.scheme_of(config.database)}://", machines, **options)
    connection = partial(databases.connection_of, config.database)
    return Borrower(like, connection, f"the database {config.database!r}", steps.in_application)


def _options(config: Config) -> dict[str, Any]:
    return config.engine_options() | ({"clock": _clocks[-1]} if _clocks else {})


@contextmanager
def on_clock(clock: Any) -> Iterator[None]:
    """It leaves the settings alone, since overrides of those leak unless they end in the reverse order."""
    _clocks.append(clock)
    current.cache_clear()
    try:
        yield
    finally:
        _clocks.remove(clock)
        current.cache_clear()


@cache
def current() -> Borrower:
    config = read_config()
    return _borrower(config, config.machines(), _options(config))


def without_charts() -> Borrower:
    """For work on the tables, which needs none of the application's code."""
    config = read_config()
    return _borrower(config, [], {name: it for name, it in config.options.items() if name == "schema"})


def for_commands() -> Engine:
    config = read_config()
    backend = Backend(Engine(databases.url_of(config.database), migrate=False, **_options(config)))
    around_attempt = orm.around_attempt(config.max_connections, backend.settings.around_attempt)
    settings = replace(
        backend.settings,
        around_attempt=around_attempt,
        around_session=orm.closing_connections,
        around_step=partial(steps.in_worker, config.database),
    )
    return backend.derive(config.machines(), settings)


class _DjangoEngine(BorrowingEngine):
    """It refuses the two calls that need connections of their own."""

    def result(self, id: str, timeout: Duration | None = None) -> Any:
        if patience(timeout):
            with suppress(ResultTimeoutError):
                return super().result(id, 0)
            orm.waive_permit()  # the work that it waits for may need that
        return super().result(id, timeout)

    def work(self, until_idle: bool = False) -> None:
        raise UsageError("run manage.py perdure worker, or in a test call perdure.django.testing.run_until_idle()")

    def export_to(self, file: TextIO | str | os.PathLike[str]) -> None:
        raise UsageError("run manage.py perdure export")


engine: Engine = _DjangoEngine(current)
"""The engine that `PERDURE` describes. Each call runs on Django's connection, and so joins `transaction.atomic`."""
