"""Sending events to an instance, by its id or by a correlation key."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Body, Depends, Header, Query, Request, Response

from perdure.engine.engine import Engine
from perdure.engine.records import Key, Message
from perdure.web import models
from perdure.web.audit import By, Reason, sender_of
from perdure.web.bodies import parse
from perdure.web.paths import Segment
from perdure.web.responses import Json
from perdure.web.routing import IdempotencyKey, Served, api_router, number_or_text

router = api_router("instances")

Event = Annotated[models.CallersEvent, Body()]

_RESPOND_ASYNC = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)


@dataclass
class _Options:
    request: Request
    key: IdempotencyKey = None
    prefer: Annotated[list[str] | None, Header(description="`respond-async` is the same as `queue`")] = None
    queue: Annotated[bool, Query(description="Store the event for a worker")] = False
    sequence_id: Annotated[int | None, Query(description="From 1; events apply in this order")] = None
    source: Annotated[str | None, Query(description="Whose sequence or timestamps these are")] = None
    timestamp: Annotated[str | None, Query(description="Epoch milliseconds or ISO 8601")] = None
    expected_version: int | None = None
    start: Annotated[str | None, Query(description="The chart to start if no instance has the id")] = None
    input: Annotated[str | None, Query(description="The input for `start`, as JSON")] = None
    strict: Annotated[bool, Query(description="Apply or defer the event now, or else 409 and store nothing")] = False
    by: By = None
    reason: Reason = None


Options = Annotated[_Options, Depends()]


def _send(engine: Engine, to: str | Key, event: Any, options: _Options, hold: int | str | None = None) -> Response:
    # A preference may be passed over, and a strict send cannot be queued.
    is_preferred = not options.strict and any(_RESPOND_ASYNC.search(each) for each in options.prefer or ())
    is_queued = options.queue or is_preferred
    message = Message(
        to,
        event,
        options.key,
        options.sequence_id,
        source=options.source,
        timestamp=number_or_text(options.timestamp),
        expected_version=options.expected_version,
        start=options.start,
        input=None if options.input is None else parse(options.input, "input"),
        strict=options.strict,
        hold=hold,
        # An event that may be held has no instance with which to record who is signed in.
        by=sender_of(options.request, options.by, options.reason) if hold is None else options.by,
        reason=options.reason,
    )
    [receipt] = engine.send_many([message], queued=is_queued)
    if receipt.error is not None:
        raise receipt.error
    status = 202 if is_queued or receipt.version is None else 200
    return Json(receipt, status, {"Preference-Applied": "respond-async"} if is_preferred else None)


@router.post(
    "/instances/{id}/events",
    response_model=models.Receipt,
    responses={202: {"model": models.Receipt, "description": "It was asked to queue the event"}},
)
def send_event(engine: Served, id: Segment, event: Event, options: Options) -> Response:
    return _send(engine, id, event, options)


@router.post(
    "/keys/{chart}/{name}/{value}/events",
    response_model=models.Receipt,
    responses={202: {"model": models.Receipt | models.HeldReceipt, "description": "The event is queued or held"}},
)
def send_event_by_key(
    engine: Served,
    chart: Segment,
    name: Segment,
    value: Segment,
    event: Event,
    options: Options,
    hold: Annotated[str | None, Query(description="How long to wait for an instance to take the key")] = None,
) -> Response:
    """Send an event to the live instance that has a correlation key."""
    return _send(engine, Key(chart, name, value), event, options, hold=number_or_text(hold))


@router.post("/instances/{id}/can", response_model=models.Verdict)
def judge_event(engine: Served, id: Segment, event: Event) -> Response:
    """Whether a strict send would take the event now. Guards are run, and nothing is written."""
    return Json(engine.can(id, event))
