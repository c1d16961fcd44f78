"""The routes for limits, and for the workers that keep to them."""

from fastapi import Response

from perdure.engine.plain import plain
from perdure.engine.records import LimitStatus, WorkerStatus
from perdure.web import models
from perdure.web.responses import Json
from perdure.web.routing import Served, api_router

router = api_router("limits")


@router.get("/limits", response_model=models.Page[LimitStatus, str])
def list_limits(engine: Served) -> Response:
    """Each function that has limits, with how many attempts run under them and how many instances wait."""
    return Json({"items": plain(engine.limits()), "next": None})


@router.get("/workers", response_model=models.Page[WorkerStatus, str])
def list_workers(engine: Served) -> Response:
    """The workers that are alive, and then those that fell silent within the last day."""
    return Json({"items": plain(engine.workers()), "next": None})
