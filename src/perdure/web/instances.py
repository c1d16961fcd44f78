"""Starting, reading and driving instances."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Body, Header, Query, Request, Response

from perdure.core.snapshot import Status
from perdure.engine.backend import Backend
from perdure.engine.records import JournalEntry, Message
from perdure.errors import ConflictError, UsageError
from perdure.web import models
from perdure.web.bodies import parse
from perdure.web.paths import Segment
from perdure.web.responses import Json, page
from perdure.web.routing import Cursor, IdempotencyKey, Limit, Served, api_router

router = api_router("instances")

_RESPOND_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)


def number_or_text(text: str | None) -> int | str | None:
    """A time or a duration in a query is milliseconds if it is all digits."""
    return int(text) if text and re.fullmatch(r"-?[0-9]{1,30}", text) else text


@router.post(
    "/instances",
    status_code=201,
    response_model=models.Instance,
    responses={200: {"model": models.Instance, "description": "The id was taken; this is the instance that has it"}},
)
def start_instance(request: Request, engine: Served, body: models.Start, key: IdempotencyKey = None) -> Response:
    id: Any = key if body.id is None else body.id
    instance = engine.start(body.machine, id, body.input)
    location = f"{quote(request.scope.get('root_path', ''))}/instances/{quote(instance.id, safe='')}"
    return Json(instance, 201 if instance.created else 200, {"Location": location})


@router.get("/instances", response_model=models.Page[models.Instance, str])  # type: ignore[valid-type]
def list_instances(
    engine: Served,
    chart: str | None = None,
    state: Annotated[str | None, Query(description="Also matches the states inside it")] = None,
    status: Status | None = None,
    older_than: Annotated[str | None, Query(description="Time spent in the state, such as `2h`")] = None,
    incident: Annotated[bool, Query(description="Only those with an incident")] = False,
    parent: str | None = None,
    version: Annotated[str | None, Query(description="A chart's declared version, or a definition's hash")] = None,
    id_prefix: str | None = None,
    after: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """From the one that entered its state last."""
    found = Backend(engine).instances(
        after,
        limit + 1,
        chart=chart,
        state=state,
        status=status,
        older_than=number_or_text(older_than),
        incident=incident,
        parent=parent,
        version=version,
        id_prefix=id_prefix,
    )
    return page(found, limit, lambda instance: instance.cursor)


@router.get("/incidents", response_model=models.Page[models.Instance, str])  # type: ignore[valid-type]
def list_incidents(engine: Served, chart: str | None = None, after: Cursor = None, limit: Limit = 100) -> Response:
    """The instances that wait for an operator."""
    return list_instances(engine, chart, incident=True, after=after, limit=limit)


@router.get("/instances/{id}", response_model=models.Instance)
def get_instance(engine: Served, id: Segment) -> Response:
    return Json(engine.get(id))


@router.get("/instances/{id}/history", response_model=models.Page[JournalEntry, int])
def get_history(engine: Served, id: Segment, after: Annotated[int, Query(ge=0)] = 0, limit: Limit = 100) -> Response:
    """The journal, from the version that follows `after`."""
    return page(Backend(engine).history(id, after, limit + 1), limit, lambda entry: entry.version)


@router.get("/instances/{id}/snapshot", response_model=models.Snapshot)
def get_past_snapshot(
    engine: Served,
    id: Segment,
    version: int | None = None,
    time: Annotated[str | None, Query(description="Epoch milliseconds or ISO 8601")] = None,
) -> Response:
    """The snapshot of a `version` or at a `time`, rebuilt from the journal."""
    return Json(engine.snapshot_at(id, version, time=number_or_text(time)))


@router.post(
    "/instances/{id}/events",
    response_model=models.Receipt,
    responses={202: {"model": models.Receipt, "description": "It was asked to queue the event"}},
)
def send_event(
    engine: Served,
    id: Segment,
    event: Annotated[models.CallersEvent, Body()],
    key: IdempotencyKey = None,
    prefer: Annotated[list[str] | None, Header(description="`respond-async` is the same as `queue`")] = None,
    queue: Annotated[bool, Query(description="Store the event for a worker")] = False,
    sequence_id: Annotated[int | None, Query(description="From 1; events apply in this order")] = None,
    source: Annotated[str | None, Query(description="Whose sequence or timestamps these are")] = None,
    timestamp: Annotated[str | None, Query(description="Epoch milliseconds or ISO 8601")] = None,
    expected_version: int | None = None,
    start: Annotated[str | None, Query(description="The chart to start if the instance is missing")] = None,
    input: Annotated[str | None, Query(description="The input for `start`, as JSON")] = None,
    strict: Annotated[bool, Query(description="Apply or defer the event now, or else 409 and store nothing")] = False,
) -> Response:
    # A preference may be passed over, and a strict send cannot be queued.
    is_preferred = not strict and any(_RESPOND_ASYNC.search(each) for each in prefer or ())
    is_queued = queue or is_preferred
    message = Message(
        id,
        event,
        key,
        sequence_id,
        source=source,
        timestamp=number_or_text(timestamp),
        expected_version=expected_version,
        start=start,
        input=None if input is None else parse(input, "input"),
        strict=strict,
    )
    [receipt] = engine.send_many([message], queued=is_queued)
    if receipt.error is not None:
        raise receipt.error
    return Json(receipt, 202 if is_queued else 200, {"Preference-Applied": "respond-async"} if is_preferred else None)


@router.post("/instances/{id}/can", response_model=models.Verdict)
def judge_event(engine: Served, id: Segment, event: Annotated[models.CallersEvent, Body()]) -> Response:
    """Whether a strict send would take the event now. Guards are run, and nothing is written."""
    return Json(engine.can(id, event))


@router.post("/instances/{id}/cancel", response_model=models.Instance)
def cancel_instance(engine: Served, id: Segment) -> Response:
    """Stop an instance and its children."""
    return Json(engine.cancel(id))


@contextmanager
def _as_conflict() -> Iterator[None]:
    """An operator's call that the instance's state rules out is a conflict, and not a malformed request."""
    try:
        yield
    except UsageError as error:
        raise ConflictError(str(error)) from error


@router.post("/instances/{id}/retry", response_model=models.Instance)
def retry_incident(engine: Served, id: Segment) -> Response:
    """End an incident by trying again."""
    with _as_conflict():
        return Json(engine.retry(id))


@router.post("/instances/{id}/skip", response_model=models.Instance)
def skip_incident(engine: Served, id: Segment, body: models.Skip | None = None) -> Response:
    """End an incident by going on without what failed."""
    with _as_conflict():
        return Json(engine.skip(id, body.output if body else None))


@router.post("/instances/{id}/pause", response_model=models.Instance)
def pause_instance(engine: Served, id: Segment) -> Response:
    """Hold its events, timers and effects."""
    return Json(engine.pause(id))


@router.post("/instances/{id}/resume", response_model=models.Instance)
def resume_instance(engine: Served, id: Segment) -> Response:
    return Json(engine.resume(id))


@router.post("/instances/{id}/rollback", response_model=models.Instance)
def roll_back_instance(engine: Served, id: Segment, body: models.Rollback) -> Response:
    """Make an earlier snapshot the next version. No effect is undone."""
    with _as_conflict():
        return Json(engine.rollback(id, **dict(body)))


@router.post("/instances/{id}/edit", response_model=models.Instance)
def edit_context(engine: Served, id: Segment, body: models.Edit) -> Response:
    """Set and drop fields of the context."""
    return Json(engine.edit(id, **dict(body)))
