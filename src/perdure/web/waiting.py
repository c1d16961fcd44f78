"""Responses that wait for an instance. They poll the database, so they see every process's work, and hold no thread."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from perdure.chart.data import dumps
from perdure.engine.arguments import identifier, whole
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.engine.plain import plain
from perdure.engine.records import JournalEntry
from perdure.errors import InstanceNotFoundError, ResultTimeoutError, StoreError
from perdure.logs import logger
from perdure.web import models
from perdure.web.paths import Segment
from perdure.web.responses import HEADERS, Json, Refusal
from perdure.web.routing import Served, api_router

router = api_router("instances")

KEEP_ALIVE_SECONDS = 15.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
# A stream holds one page for as long as its client does not read.
_PAGE, _PAGE_SIZE = 100, 256_000
_EVENT_STREAM = "text/event-stream"


async def _pause(request: Request, idle: float) -> bool:
    """Sleep for a time that grows with the `idle` seconds, and say whether the client still waits."""
    await asyncio.sleep(min(_SHORTEST_PAUSE + idle / 4, _LONGEST_PAUSE))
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
        if waited >= timeout or not await _pause(request, waited):
            return Json(await run_in_threadpool(engine.get, id), 202)


class _Follower:
    """A place in a journal: after `version`, and after the first `emitted` events that the next version emits."""

    def __init__(self, engine: Engine, id: str, place: str) -> None:
        version, _, emitted = place.partition(".")
        self.backend = Backend(engine)
        self.id = identifier(id, "an instance's id")
        self.version = whole(int(version), "the version", 0)
        self.emitted = int(emitted or 0)
        self.ending: str | None = None
        self.execution: str | None = None

    async def read(self) -> str:
        """The messages that follow. Once it has given the last, `ending` is the instance's status."""
        tail = await run_in_threadpool(self.backend.tail, self.id, self.execution, self.version, _PAGE, _PAGE_SIZE)
        if self.version > tail.latest_version:
            raise Refusal(409, f"instance {self.id!r} is at version {tail.latest_version}, before {self.version}")
        self.execution, self.ending = tail.execution_id, tail.ending
        return "".join(message for entry in tail.entries for message in self._messages(entry))

    def _messages(self, entry: JournalEntry) -> Iterator[str]:
        # The change comes last, so that a version as an id means that all of that version has been seen.
        for number, event in enumerate(entry.emitted[self.emitted :], self.emitted + 1):
            yield _message("emit", f"{self.version}.{number}", event)
        self.version, self.emitted = entry.version, 0
        yield _message("change", entry.version, plain(entry))


# Some readers also end a line at these, which JSON leaves as they are.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _message(name: str, id: int | str, data: Any) -> str:
    return f"event: {name}\nid: {id}\ndata: {dumps(data).translate(_LINE_BREAKS)}\n\n"


async def _follow(request: Request, follower: _Follower, messages: str) -> AsyncIterator[str]:
    yield f"retry: 1000\n\n{messages}"
    changed = written = time.monotonic()
    while follower.ending is None:
        if not await _pause(request, time.monotonic() - changed):
            return
        try:
            messages = await follower.read()
        except InstanceNotFoundError:
            return  # it was purged, and another instance may have its id by now
        except StoreError as error:
            logger.error("A stream was closed: %s", error)
            return
        if messages:
            changed = time.monotonic()
        if messages or time.monotonic() - written > KEEP_ALIVE_SECONDS:
            written = time.monotonic()
            yield messages or ":\n\n"
    yield _message("end", follower.version, {"status": follower.ending})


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
    after: Annotated[int, Query(ge=0, description="The last version that is not wanted")] = 0,
    last: Annotated[str | None, Header(alias="Last-Event-ID", pattern=r"^([0-9]{1,18}(\.[0-9]{1,9})?)?$")] = None,
) -> Response:
    """Server-sent events: `emit` with each emitted event, `change` with each journal entry, and at last `end`."""
    follower = _Follower(engine, id, last or str(after))
    messages = await follower.read()
    if last and follower.ending and not messages:
        return Response(status_code=204, headers=HEADERS)
    headers = {**HEADERS, "X-Accel-Buffering": "no"}
    return StreamingResponse(_follow(request, follower, messages), media_type=_EVENT_STREAM, headers=headers)
