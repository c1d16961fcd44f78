"""Who does the work and what waits for them: workers, queues, limits and schedules."""

from fastapi import Request, Response

from perdure.engine.backend import Backend
from perdure.web.inspector.pages import page, page_router
from perdure.web.routing import Served

router = page_router()

_PAGE = 50


@router.get("/ui/workers")
def show_workers(request: Request, engine: Served) -> Response:
    return page(request, "workers", workers=engine.workers(), queues=Backend(engine).queues(), limits=engine.limits())


@router.get("/ui/schedules")
def show_schedules(request: Request, engine: Served, after: str | None = None) -> Response:
    found = engine.schedules(after=after, limit=_PAGE + 1)
    following = found[_PAGE - 1].name if len(found) > _PAGE else None
    return page(request, "schedules", schedules=found[:_PAGE], after=after, following=following)
