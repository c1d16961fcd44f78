"""Events for later, and work that recurs."""

from typing import Annotated

from fastapi import Body, Query, Request, Response

from perdure.engine.backend import Backend
from perdure.engine.records import Schedule
from perdure.web import models
from perdure.web.audit import By, Reason, name_of, sender_of
from perdure.web.paths import Segment
from perdure.web.responses import Json, Refusal, page
from perdure.web.routing import Cursor, IdempotencyKey, Limit, Served, api_router, number_or_text

router = api_router("schedules")


@router.post("/instances/{id}/delayed-events", status_code=202, response_model=Schedule)
def send_later(
    request: Request,
    engine: Served,
    id: Segment,
    event: Annotated[models.CallersEvent, Body()],
    after: Annotated[str | None, Query(description="A duration, such as `30m`")] = None,
    at: Annotated[str | None, Query(description="Epoch milliseconds or ISO 8601")] = None,
    name: Annotated[str | None, Query(description="Replaces the schedule of this name")] = None,
    key: IdempotencyKey = None,
    by: By = None,
    reason: Reason = None,
) -> Response:
    """Send an event `after` a delay or `at` a time."""
    when = {"after": number_or_text(after), "at": number_or_text(at)}
    sender = sender_of(request, by, reason)
    return Json(engine.send_later(id, event, **when, name=name, event_id=key, by=sender, reason=reason), 202)


@router.get("/schedules", response_model=models.Page[Schedule, str])
def list_schedules(engine: Served, after: Cursor = None, limit: Limit = 100) -> Response:
    """Recurring schedules and delayed events, by name."""
    return page(Backend(engine).schedules(after, limit + 1), limit, lambda schedule: schedule.name)


@router.put("/schedules/{name}", response_model=Schedule)
def put_schedule(
    request: Request, engine: Served, name: Segment, body: models.Recurrence, by: By = None, reason: Reason = None
) -> Response:
    return Json(engine.schedule(name, **dict(body), by=name_of(request, by), reason=reason))


@router.delete("/schedules/{name}", status_code=204)
def delete_schedule(request: Request, engine: Served, name: Segment, by: By = None, reason: Reason = None) -> Response:
    if not engine.unschedule(name, by=name_of(request, by), reason=reason):
        raise Refusal(404, f"there is no schedule {name!r}")
    return Response(status_code=204)
