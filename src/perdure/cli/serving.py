"""Why an instance's work is not being done."""

from perdure.cli import text
from perdure.cli.options import given
from perdure.core.machine import from_definition
from perdure.engine.engine import Engine
from perdure.engine.instance.catalog import Catalog
from perdure.engine.records import Instance
from perdure.engine.store.base import Session
from perdure.errors import ChartError

_PATIENCE = 30_000


def overdue(engine: Engine, instance: Instance) -> list[str]:
    """Work that the application cannot do is reported as soon as it is due."""
    runtime, has_app = engine._runtime, given("app") is not None
    if instance.due_at is None or (delay := runtime.read(runtime.now) - instance.due_at) < 0:
        return []
    obstacles = runtime.read(lambda session: _obstacles(runtime.catalog, session, instance)) if has_app else []
    if delay < _PATIENCE and not obstacles:
        return []
    version = f"version {instance.chart_version}" if instance.chart_version else "this version"
    advice = "--app can serve it, so its workers are stopped or behind" if has_app else "add --app for the reason"
    summary = f"by {text.span(delay)}: no worker seems to serve {version} of chart {instance.chart!r}"
    return [summary, *(obstacles or [advice])]


def _obstacles(catalog: Catalog, session: Session, instance: Instance) -> list[str]:
    definition, stored = catalog.get(session, instance.definition), session.definition(instance.definition)
    current = catalog.current.get(instance.chart)
    if definition.works or stored is None:
        return []
    if current is None:
        return [f"--app has no chart {instance.chart!r}"]
    if catalog.is_later(session, definition.machine, stored[2], current):
        return ["it is newer than --app's chart; deploy the newer one"]
    try:
        unbound = from_definition(stored[1], current.whole).program.compiled.unbound
        reasons = [f"--app no longer binds {name!r} among its {kind}" for kind, name in unbound]
    except ChartError as error:
        reasons = [f"--app's functions do not fit it: {problem.message}" for problem in error.problems]
    return [*reasons, "bind the names again, migrate the instance, or give the engine the old machine too"]
