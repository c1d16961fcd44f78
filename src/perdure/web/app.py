"""Puts the routes, the guard and the error handlers together."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from importlib.metadata import version

from fastapi import FastAPI, Request

from perdure.core.arguments import checks_arguments
from perdure.engine.async_engine import AsyncEngine
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.web import (
    audit,
    charts,
    dead_letters,
    events,
    health,
    inspector,
    instances,
    limits,
    lists,
    schedules,
    waiting,
)
from perdure.web.guard import Guard, Guarded
from perdure.web.openapi import describe
from perdure.web.paths import EscapedPaths
from perdure.web.responses import handle_errors


@checks_arguments
def create_app(
    engine: Engine | AsyncEngine,
    *,
    token: str | None = None,
    read_only: bool = False,
    checks: Mapping[str, Callable[[], bool]] | None = None,
    allowed_hosts: Iterable[str] = (),
    user: Callable[[Request], str | Awaitable[str | None] | None] | None = None,
    may_write: Callable[[Request], bool | Awaitable[bool]] | None = None,
) -> FastAPI:
    """An application with the API and the inspector. It neither runs a worker nor closes the engine.

    Args:
        engine: The engine to serve.
        token: If given, every route but the health routes needs it, as a bearer token or through the inspector's login.
        read_only: Refuse every request that would change something.
        checks: By name, what `/readyz` asks beside the database. Each returns whether all is well.
        allowed_hosts: Without a token, requests must name `localhost`, an IP address or one of these.
        user: Given a request, it returns the name of whoever is signed in to your application, or `None`. The audit
            log then has that name, whatever the request says. It may be async, and cannot read the body.
        may_write: Given a request, it says whether its sender may change anything. It may be async too.

    Returns:
        An ASGI application, to serve or to mount in your own.
    """
    guard = Guard(token, read_only, allowed_hosts, user, may_write)
    app = FastAPI(
        title="perdure",
        version=version("perdure"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.engine = Backend(engine).engine
    app.state.guard = guard
    named_checks = [("database", Backend(engine).ping), *(checks or {}).items()]
    app.state.probes = [health.Probe(name, check) for name, check in named_checks]
    # A server waits for open responses before it exits. Setting this ends the streams and the waits for a result.
    app.state.closing = threading.Event()
    for module in (instances, lists, events, waiting, dead_letters, audit, schedules, limits, charts, health):
        app.include_router(module.router)
    for router in inspector.ROUTERS:
        app.include_router(router)
    handle_errors(app)
    describe(app, Backend(engine).charts, has_token=token is not None)
    app.add_middleware(Guarded, guard=guard, refusal_page=inspector.refusal_page)
    app.add_middleware(EscapedPaths)
    return app
