"""What the API's routes have in common: strict input, the caller's trace, and their usual parameters."""

import re
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.routing import APIRoute
from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import AfterValidator

from perdure.chart.data import brief
from perdure.chart.problems import suggest
from perdure.engine.engine import Engine
from perdure.web.bodies import JsonRequest
from perdure.web.responses import Json, Refusal


async def _engine(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


def _utf8(header: str | None) -> str | None:
    return header and header.encode("latin-1").decode()


Served = Annotated[Engine, Depends(_engine)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str | None, Query(description="The `next` of the page before")]
IdempotencyKey = Annotated[
    str | None,
    Header(alias="Idempotency-Key", description="A request that repeats it has no further effect"),
    AfterValidator(_utf8),
]


_REPEATABLE = ("where", "kind")


class _StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        parts = (self.dependant, *self.dependant.dependencies)
        names = [each.alias for part in parts for each in part.query_params]

        async def handle_strictly(given: Request) -> Response:
            request = JsonRequest(given.scope, given.receive)
            _check_query(request, names)
            if request.method != "GET":
                await request.load()
            if request.content and self.body_field is None and await request.json() not in (None, {}):
                raise Refusal(422, "this route takes no body")
            with _callers_trace(request):
                return await handle(request)

        return handle_strictly


def _check_query(request: Request, names: list[str]) -> None:
    """Refuse unknown and repeated parameters, so that a misspelt `expected_version` does not go unnoticed."""
    for name in request.query_params:
        if name not in names:
            fix = suggest(name[:100], names) or f"this route takes {', '.join(names) or 'none'}"
            raise Refusal(422, f"there is no parameter {brief(name)}; {fix}")
        if len(request.query_params.getlist(name)) > 1 and name not in _REPEATABLE:
            raise Refusal(422, f"the parameter {name!r} is given twice")


@contextmanager
def _callers_trace(request: Request) -> Iterator[None]:
    """Continue the trace in `traceparent`, unless the application around us has a span of its own."""
    is_traced = trace.get_current_span().get_span_context().is_valid
    carrier = {} if is_traced else request.headers
    token = context.attach(TraceContextTextMapPropagator().extract(carrier, context.get_current()))
    try:
        yield
    finally:
        context.detach(token)


def number_or_text(text: str | None) -> int | str | None:
    """A time or a duration in a query is milliseconds if it is all digits."""
    return int(text) if text and re.fullmatch(r"-?[0-9]{1,30}", text) else text


def api_router(tag: str) -> APIRouter:
    # A default response takes the place of FastAPI's own 422, whose form we never send. `openapi` fills it in.
    errors: dict[int | str, dict[str, Any]] = {"default": {"description": "An error"}}
    return APIRouter(tags=[tag], route_class=_StrictRoute, default_response_class=Json, responses=errors)
