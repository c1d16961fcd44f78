"""The charts that this engine can start."""

from typing import Annotated, Any

from fastapi import Query, Response

from perdure.analysis.schemas import chart_schemas
from perdure.chart.data import brief
from perdure.core.machine import Machine
from perdure.engine.backend import Backend
from perdure.engine.records import Traffic
from perdure.web import models
from perdure.web.paths import Segment
from perdure.web.responses import Json, Refusal, page
from perdure.web.routing import Cursor, Limit, Served, api_router

router = api_router("charts")


def _summary(machine: Machine) -> dict[str, Any]:
    return {"id": machine.id, "version": machine.version, "definition": machine.hash}


@router.get("/charts", response_model=models.Page[models.Chart, str])
def list_charts(engine: Served, after: Cursor = None, limit: Limit = 100) -> Response:
    machines = Backend(engine).charts
    found = [_summary(machines[id]) for id in sorted(machines) if after is None or id > after]
    return page(found, limit, lambda chart: chart["id"])


@router.get("/charts/{id}", response_model=models.ChartDocument)
def get_chart(engine: Served, id: Segment) -> Response:
    machine = Backend(engine).charts.get(id)
    if machine is None:
        raise Refusal(404, f"there is no chart {brief(id)}")
    return Json({**_summary(machine), "document": machine.whole.chart.document, "schemas": chart_schemas(machine)})


@router.get("/charts/{id}/traffic", response_model=Traffic)
def get_traffic(
    engine: Served,
    id: Segment,
    version: Annotated[str | None, Query(description="A chart's declared version, or a definition's hash")] = None,
    within: Annotated[str, Query(description="How far back to look, such as `15m`")] = "1h",
) -> Response:
    """How often each event has led from one state to another lately."""
    return Json(engine.traffic(id, version=version, within=within))
