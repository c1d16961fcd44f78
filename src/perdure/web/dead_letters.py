"""Events that could not be applied."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Response

from perdure.engine.backend import Backend
from perdure.engine.records import DeadLetter, Message
from perdure.errors import DeadLetterNotFoundError
from perdure.web import models
from perdure.web.audit import Who
from perdure.web.paths import Segment
from perdure.web.responses import Refusal, page
from perdure.web.routing import Cursor, Limit, Served, api_router

router = api_router("dead letters")


@router.get("/dead-letters", response_model=models.Page[DeadLetter, str])
def list_dead_letters(
    engine: Served, instance_id: str | None = None, after: Cursor = None, limit: Limit = 100
) -> Response:
    """From the oldest."""
    return page(Backend(engine).dead_letters(instance_id, after, limit + 1), limit, lambda letter: letter.id)


@contextmanager
def _as_not_found() -> Iterator[None]:
    try:
        yield
    except DeadLetterNotFoundError as error:
        raise Refusal(404, str(error)) from error


@router.post("/dead-letters/{id}/retry", status_code=204)
def retry_dead_letter(engine: Served, id: Segment, who: Who, body: models.Correction | None = None) -> Response:
    """Queue it again, or queue the message in the body in its place."""
    with _as_not_found():
        engine.retry_dead_letter(id, None if body is None else Message(**dict(body)), **who)
    return Response(status_code=204)


@router.post("/dead-letters/{id}/skip", status_code=204)
def skip_dead_letter(engine: Served, id: Segment, who: Who) -> Response:
    """Discard it."""
    with _as_not_found():
        engine.skip_dead_letter(id, **who)
    return Response(status_code=204)
