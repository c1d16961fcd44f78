"""What operators have done."""

from fastapi import Request, Response

from perdure.web.inspector.pages import page, page_router
from perdure.web.routing import Served

router = page_router()

_PAGE = 100


@router.get("/ui/audit")
def show_audit(request: Request, engine: Served, instance: str = "", after: str = "") -> Response:
    found = engine.audit(instance or None, after=after or None, limit=_PAGE + 1)
    following = found[_PAGE - 1].id if len(found) > _PAGE else None
    return page(request, "audit", entries=found[:_PAGE], instance=instance, after=after, following=following)
