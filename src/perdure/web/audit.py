"""Who does an operator's action and why, and the list of those actions."""

from typing import Annotated

from fastapi import Depends, Query, Request, Response

from perdure.engine.arguments import Attribution
from perdure.engine.records import AuditEntry
from perdure.web import models
from perdure.web.responses import page
from perdure.web.routing import Cursor, Limit, Served, api_router
from perdure.web.visitors import visitor_of

router = api_router("audit")

By = Annotated[str | None, Query(description="Who acts, unless the application knows who is signed in")]
Reason = Annotated[str | None, Query(description="Why, for the audit log")]
# It is not the `Idempotency-Key`, which a client may send unchanged with a pause, a resume and another pause.
ActionId = Annotated[str | None, Query(description="A second action of this kind with the same id changes nothing")]


def name_of(request: Request, given: str | None) -> str:
    return visitor_of(request).name or given or "the API"


def sender_of(request: Request, by: str | None, reason: str | None) -> str | None:
    """An event is an operator's only if it says so, or somebody is signed in. Any other costs no entry."""
    return name_of(request, by) if by or reason else visitor_of(request).name


async def _who(request: Request, by: By = None, reason: Reason = None, action_id: ActionId = None) -> Attribution:
    return Attribution(by=name_of(request, by), reason=reason, action_id=action_id)


Who = Annotated[Attribution, Depends(_who)]


@router.get("/audit", response_model=models.Page[AuditEntry, str])
def list_audit(engine: Served, instance_id: str | None = None, after: Cursor = None, limit: Limit = 100) -> Response:
    """What operators have done, from the newest."""
    return page(engine.audit(instance_id, after=after, limit=limit + 1), limit, lambda entry: entry.id)
