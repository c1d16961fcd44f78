"""Starting and reading instances, and an operator's changes to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Query, Request, Response

from perdure.engine.backend import Backend
from perdure.engine.records import Instance, JournalEntry, Key
from perdure.errors import ConflictError, UsageError
from perdure.web import models
from perdure.web.audit import ActionId, By, Who, name_of
from perdure.web.paths import Segment
from perdure.web.responses import Json, page
from perdure.web.routing import IdempotencyKey, Limit, Served, api_router, number_or_text

router = api_router("instances")
_TAKEN: Any = {200: {"model": models.Instance, "description": "The id was taken; this is the instance that has it"}}


@router.post("/instances", status_code=201, response_model=models.Instance, responses=_TAKEN)
def start_instance(request: Request, engine: Served, body: models.Start, key: IdempotencyKey = None) -> Response:
    id: Any = key if body.id is None else body.id
    return _started(request, engine.start(body.machine, id, body.input))


def _started(request: Request, instance: Instance) -> Response:
    location = f"{quote(request.scope.get('root_path', ''))}/instances/{quote(instance.id, safe='')}"
    return Json(instance, 201 if instance.created else 200, {"Location": location})


@router.get("/instances/{id}", response_model=models.Instance)
def get_instance(engine: Served, id: Segment) -> Response:
    return Json(engine.get(id))


@router.get("/keys/{chart}/{name}/{value}", response_model=models.Instance)
def get_instance_by_key(engine: Served, chart: Segment, name: Segment, value: Segment) -> Response:
    """The live instance that has a correlation key."""
    return Json(engine.get(Key(chart, name, value)))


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


@router.post("/instances/{id}/cancel", response_model=models.Instance)
def cancel_instance(engine: Served, id: Segment, who: Who) -> Response:
    """Stop an instance and its children."""
    return Json(engine.cancel(id, **who))


@contextmanager
def _as_conflict() -> Iterator[None]:
    """An operator's call that the instance's state rules out is a conflict, and not a malformed request."""
    try:
        yield
    except UsageError as error:
        raise ConflictError(str(error)) from error


@router.post("/instances/{id}/retry", response_model=models.Instance)
def retry_incident(engine: Served, id: Segment, who: Who) -> Response:
    """End an incident by trying again."""
    with _as_conflict():
        return Json(engine.retry(id, **who))


@router.post("/instances/{id}/skip", response_model=models.Instance)
def skip_incident(engine: Served, id: Segment, who: Who, body: models.Skip | None = None) -> Response:
    """End an incident by going on without what failed."""
    with _as_conflict():
        return Json(engine.skip(id, **dict(body or {}), **who))


@router.post("/instances/{id}/pause", response_model=models.Instance)
def pause_instance(engine: Served, id: Segment, who: Who) -> Response:
    """Hold its events, timers and effects, unless it has finished."""
    return Json(engine.pause(id, **who))


@router.post("/instances/{id}/resume", response_model=models.Instance)
def resume_instance(engine: Served, id: Segment, who: Who) -> Response:
    return Json(engine.resume(id, **who))


@router.post("/instances/{id}/rollback", response_model=models.Instance)
def roll_back_instance(engine: Served, id: Segment, body: models.Rollback, who: Who) -> Response:
    """Make an earlier snapshot the next version. No effect is undone."""
    with _as_conflict():
        return Json(engine.rollback(id, **dict(body), **who))


@router.post("/instances/{id}/fork", status_code=201, response_model=models.Instance, responses=_TAKEN)
def fork_instance(
    request: Request, engine: Served, id: Segment, body: models.Fork, who: Who, key: IdempotencyKey = None
) -> Response:
    """Start a new instance from a snapshot of this one. No past effect runs again."""
    with _as_conflict():
        options = {**dict(body), "id": key if body.id is None else body.id}
        return _started(request, engine.fork(id, **options, **who))


@router.delete("/instances/{id}", response_model=models.Erased)
def erase_instance(
    engine: Served,
    id: Segment,
    who: Who,
    vacuum: Annotated[bool, Query(description="On SQLite, rewrite the file")] = True,
) -> Response:
    """Delete an instance and its children for good, even if they are running."""
    with _as_conflict():
        return Json({"erased": engine.erase(id, vacuum=vacuum, **who)})


@router.post("/instances/{id}/edit", response_model=models.Instance)
def edit_context(
    request: Request, engine: Served, id: Segment, body: models.Edit, by: By = None, action_id: ActionId = None
) -> Response:
    """Set and drop fields of the context."""
    return Json(engine.edit(id, **dict(body), by=name_of(request, by), action_id=action_id))
