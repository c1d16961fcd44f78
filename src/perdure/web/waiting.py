"""Responses that wait for an instance. They poll the database, so they see every process's work, and hold no thread."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from perdure.chart.data import dumps
from perdure.engine.backend import CURSOR, Backend, Follower
from perdure.engine.plain import plain
from perdure.engine.records import StreamItem, StreamKind
from perdure.errors import ConflictError, InstanceNotFoundError, ResultTimeoutError, StoreError
from perdure.logs import logger
from perdure.web import models
from perdure.web.paths import Segment
from perdure.web.responses import HEADERS, Json
from perdure.web.routing import Served, api_router

router = api_router("instances")

KEEP_ALIVE_SECONDS = 15.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_EVENT_STREAM = "text/event-stream"


async def _pause(request: Request, seconds: float) -> bool:
    """Sleep, and say whether the client still waits."""
    await asyncio.sleep(seconds)
    return not (request.app.state.closing.is_set() or await request.is_disconnected())


@router.get(
    "/instances/{id}/result",
    response_model=models.Result,
    responses={202: {"model": models.Instance, "description": "It has not finished"}},
)
async def get_result(
    request: Request,
    engine: Served,
    id: Segment,
    timeout: Annotated[float, Query(ge=0, le=300, description="Seconds to wait")] = 0,
) -> Response:
    """The output, which comes after the last effect. An instance that failed or was cancelled gives 409."""
    began = time.monotonic()
    while True:
        try:
            return Json({"output": await run_in_threadpool(engine.result, id, 0)})
        except ResultTimeoutError:
            waited = time.monotonic() - began
        if waited >= timeout or not await _pause(request, min(_SHORTEST_PAUSE + waited / 4, _LONGEST_PAUSE)):
            return Json(await run_in_threadpool(engine.get, id), 202)


# Some readers also end a line at these, which JSON leaves as they are.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _message(name: str, id: str, data: Any) -> str:
    return f"event: {name}\nid: {id}\ndata: {dumps(data).translate(_LINE_BREAKS)}\n\n"


def _data_of(item: StreamItem) -> Any:
    if item.kind != "progress":
        return plain(item.data)
    return {name: getattr(item, name) for name in ("data", "effect_id", "function", "attempt", "number")}


async def _read(follower: Follower) -> str:
    return "".join(_message(item.kind, item.cursor, _data_of(item)) for item in await run_in_threadpool(follower.read))


async def _follow(request: Request, follower: Follower, messages: str) -> AsyncIterator[str]:
    yield f"retry: 1000\n\n{messages}"
    written = time.monotonic()
    for pause in follower.pauses():
        if not await _pause(request, pause):
            return
        try:
            messages = await _read(follower)
        except (InstanceNotFoundError, ConflictError):
            return  # It was deleted or trimmed, which a reconnection is told.
        except StoreError as error:
            logger.error("A stream was closed: %s", error)
            return
        if messages or time.monotonic() - written > KEEP_ALIVE_SECONDS:
            written = time.monotonic()
            yield messages or ":\n\n"
    yield _message("end", follower.cursor.text, {"status": follower.ending})


@router.get(
    "/instances/{id}/stream",
    response_class=StreamingResponse,
    responses={
        200: {"content": {_EVENT_STREAM: {"schema": {"type": "string"}}}},
        204: {"description": "The instance has finished, and nothing follows Last-Event-ID"},
    },
)
async def stream_changes(
    request: Request,
    engine: Served,
    id: Segment,
    after: Annotated[str, Query(pattern=f"^{CURSOR}$", description="A version, or the id of an event")] = "0",
    last: Annotated[str | None, Header(alias="Last-Event-ID", pattern=f"^({CURSOR})?$")] = None,
    kinds: Annotated[list[StreamKind] | None, Query(alias="kind", description="Only events of these names")] = None,
) -> Response:
    """Server-sent events: `emit` for an emitted event, `change` for a journal entry, `progress`, and at last `end`."""
    follower = Backend(engine).follow(id, last or after, kinds)
    messages = await _read(follower)
    while not (messages or follower.is_caught_up):
        messages = await _read(follower)
    if last and follower.ending and not messages:
        return Response(status_code=204, headers=HEADERS)
    headers = {**HEADERS, "X-Accel-Buffering": "no"}
    return StreamingResponse(_follow(request, follower, messages), media_type=_EVENT_STREAM, headers=headers)
