"""The engine that a command works on, from `--db`, `--app` and the settings."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from perdure.cli.application import Application, application
from perdure.cli.log import log_to_stderr
from perdure.cli.options import given
from perdure.core.machine import Machine
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.errors import StoreError, UsageError
from perdure.service.config import read_config

DEFAULT_URL = "sqlite:///perdure.db"


def engine_of(app: Application, charts: Sequence[Machine] = ()) -> Engine:
    """An engine for the application's machines and `charts`. The application's own is used if it fits."""
    url, schema = given("db"), given("schema")
    own = app.machines if app.engine is None else Backend(app.engine).machines
    machines = [*own, *(chart for chart in charts if not any(chart in each.family() for each in own))]
    if app.engine is None:
        config = read_config(given("config"), only=["database_url", "schema", "encryption_keys", "reorder_window"])
        url = config.database_url or DEFAULT_URL if url is None else url
        schema = config.schema if schema is None else schema
        return Engine(
            url,
            machines,
            schema="perdure" if schema is None else schema,
            encryption_keys=config.encryption_keys,
            reorder_window=config.reorder_window or 0,
        )
    if not Backend(app.engine).settings.encryption_keys and read_config("", only=["encryption_keys"]).encryption_keys:
        raise UsageError("PERDURE_ENCRYPTION_KEYS is set, but --app's engine has no encryption_keys; give them to it")
    if url is None and schema is not None:
        raise UsageError("the application's engine has its own schema; to use another, give --db as well")
    if url is None and machines == own:
        return app.engine
    return Backend(app.engine).derive(machines, url=url, schema=schema)


def foreign_engine(app: Application, url: str) -> Engine:
    """An engine on another database, which neither creates its tables nor upgrades them."""
    if app.engine is None:
        config = read_config(given("config"), only=["schema", "encryption_keys"])
        schema, deps, keys = config.schema, None, config.encryption_keys
    else:
        own = Backend(app.engine)
        schema, deps, keys = own.schema, own.settings.deps, own.settings.encryption_keys
    return Engine(url, schema=given("schema") or schema or "perdure", migrate=False, deps=deps, encryption_keys=keys)


@contextmanager
def opened(engine: Engine) -> Iterator[Engine]:
    """Refuses a database that is not there, so that a mistyped path creates nothing."""
    with engine:
        path = Backend(engine).sqlite_path
        if path is not None and not os.path.exists(path):
            raise StoreError(f"there is no database at {path}; name yours with --db, DATABASE_URL or --app")
        log_to_stderr()
        yield engine


@contextmanager
def existing_engine(charts: Sequence[Machine] = ()) -> Iterator[Engine]:
    with application() as app, opened(engine_of(app, charts)) as engine:
        yield engine
