"""Finding and counting instances."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Response

from perdure.core.snapshot import Status
from perdure.engine.arguments import Filters
from perdure.engine.backend import Backend
from perdure.engine.engine import Engine
from perdure.engine.texts import where_of
from perdure.web import models
from perdure.web.responses import Json, page
from perdure.web.routing import Cursor, Limit, Served, api_router, number_or_text

router = api_router("instances")


async def _filters(
    chart: str | None = None,
    state: Annotated[str | None, Query(description="Also matches the states inside it")] = None,
    status: Status | None = None,
    older_than: Annotated[str | None, Query(description="Time spent in the state, such as `2h`")] = None,
    incident: Annotated[bool, Query(description="Only those with an incident")] = False,
    paused: Annotated[bool, Query(description="Only those that are paused")] = False,
    parent: str | None = None,
    version: Annotated[str | None, Query(description="A chart's declared version, or a definition's hash")] = None,
    id_prefix: str | None = None,
    search: Annotated[str | None, Query(description="Part of an id, or an indexed field's or a key's value")] = None,
    where: Annotated[
        list[str] | None,
        Query(description="On an indexed field: `team=a`, `cents__gte=90`, `team__in=a,b`, `ref=null`"),
    ] = None,
) -> Filters:
    return Filters(
        chart=chart,
        state=state,
        status=status,
        older_than=number_or_text(older_than),
        incident=incident,
        paused=paused,
        parent=parent,
        version=version,
        id_prefix=id_prefix,
        search=search,
        where=where_of(where or ()),
    )


Filtered = Annotated[Filters, Depends(_filters)]


@dataclass
class _Paging:
    after: Cursor = None
    limit: Limit = 100
    order_by: Annotated[str | None, Query(description="An indexed field or `age`; `-` for the greatest first")] = None


def _warning(engine: Engine, filters: Filters) -> dict[str, str]:
    warning = Backend(engine).warning_about(filters)
    return {} if warning is None else {"warning": warning}


@router.get("/instances", response_model=models.Instances)
def list_instances(engine: Served, filters: Filtered, paging: Annotated[_Paging, Depends()]) -> Response:
    """By default from the one that entered its state last."""
    found = Backend(engine).instances(paging.after, paging.limit + 1, paging.order_by, **filters)
    return page(found, paging.limit, lambda instance: instance.cursor, **_warning(engine, filters))


@router.get("/count", response_model=models.Count)
def count_instances(engine: Served, filters: Filtered) -> Response:
    """How many instances `GET /instances` would find."""
    return Json({"count": engine.count(**filters), **_warning(engine, filters)})


@router.get("/incidents", response_model=models.Instances)
def list_incidents(engine: Served, chart: str | None = None, after: Cursor = None, limit: Limit = 100) -> Response:
    """The instances that wait for an operator."""
    return list_instances(engine, Filters(chart=chart, incident=True), _Paging(after, limit))
