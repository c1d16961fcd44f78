"""The list of instances."""

from typing import Any

from fastapi import Request, Response

from perdure.engine.backend import Backend
from perdure.engine.records import Instance
from perdure.errors import DataError, UsageError
from perdure.web.inspector.charts import STATUSES
from perdure.web.inspector.filters import ListFilter
from perdure.web.inspector.formatting import version_of
from perdure.web.inspector.pages import page, page_router
from perdure.web.routing import Served

router = page_router()

_PAGE = 50


def _choices(backend: Backend, chart: str | None) -> dict[str, Any]:
    """What the filters offer."""
    places = backend.places()
    hashes = sorted({each.definition for each in places if chart in (None, each.chart)})
    machines = [backend.machine(hash) for hash in hashes]
    return {
        "charts": {id: id for id in sorted({*backend.charts, *(each.chart for each in places)})},
        "versions": {each.hash: f"{'' if chart else each.id} {version_of(each)}".strip() for each in machines},
        "states": {path: path for each in machines for path in each.paths if path},
    }


@router.get("/ui/instances")
def show_instances(request: Request, engine: Served, after: str | None = None) -> Response:
    chosen = ListFilter.of_query(request.query_params)
    found, problem = list[Instance](), None
    try:
        found = Backend(engine).outlines(after, _PAGE + 1, **chosen.arguments())
    except (DataError, UsageError) as error:
        problem = str(error)
    return page(
        request,
        "instances",
        422 if problem else 200,
        instances=found[:_PAGE],
        following=found[_PAGE - 1].cursor if len(found) > _PAGE else None,
        after=after,
        filters=chosen.query,
        statuses=STATUSES,
        problem=problem,
        **_choices(Backend(engine), chosen.chart or None),
    )
