"""Why an instance's work is not being done."""

from perdure.cli import text
from perdure.cli.options import given
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.engine.records import Instance

# In milliseconds: how late work may be before it counts as overdue.
_TOLERANCE = 30_000


def overdue(engine: Engine, instance: Instance) -> list[str]:
    """Work that the application cannot do is reported as soon as it is due."""
    backend, has_app = Backend(engine), given("app") is not None
    if instance.due_at is None or (delay := backend.now() - instance.due_at) < 0:
        return []
    obstacles = _obstacles(backend, instance) if has_app else []
    if not obstacles and (delay < _TOLERANCE or any(each.waits_for == "limit" for each in instance.effects)):
        return []
    version = f"version {instance.chart_version}" if instance.chart_version else "this version"
    advice = "--app can serve it, so its workers are stopped or behind" if has_app else "add --app for the reason"
    summary = f"by {text.span(delay)}: no worker seems to serve {version} of chart {instance.chart!r}"
    return [summary, *(obstacles or [advice])]


def _obstacles(backend: Backend, instance: Instance) -> list[str]:
    if (found := backend.obstacles(instance)) is None:
        return []
    if instance.chart not in backend.charts:
        return [f"--app has no chart {instance.chart!r}"]
    if found.is_newer:
        return ["it is newer than --app's chart; deploy the newer one"]
    reasons = [f"--app no longer binds {name!r} among its {kind}" for kind, name in found.unbound]
    reasons += [f"--app's functions do not fit it: {message}" for message in found.misfits]
    return [*reasons, "bind the names again, migrate the instance, or give the engine the old machine too"]
