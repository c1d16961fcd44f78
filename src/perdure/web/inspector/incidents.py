"""Incidents and dead letters, grouped by cause."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from fastapi import Request, Response

from perdure.chart.data import brief
from perdure.engine.backend import Backend
from perdure.engine.records import DeadLetter, Instance
from perdure.web.inspector.pages import Name, page, page_router, redirect, url
from perdure.web.responses import Refusal
from perdure.web.routing import Served

Item = TypeVar("Item")

router = page_router()

_LATEST = 500


def _grouped(items: Iterable[Item], cause: Callable[[Item], Hashable]) -> list[list[Item]]:
    """From the largest group. A cause leaves the message out, since that often has an id in it."""
    groups = defaultdict(list)
    for item in items:
        groups[cause(item)].append(item)
    return sorted(groups.values(), key=len, reverse=True)


def _incidents_cause(instance: Instance) -> Hashable:
    it = instance.incident
    return it and (instance.chart, it.kind, it.name, it.error["type"])


def _letters_cause(letter: DeadLetter) -> Hashable:
    return letter.error["type"], str((letter.event or {}).get("type"))


@router.get("/ui/incidents")
def show_incidents(request: Request, engine: Served) -> Response:
    found = Backend(engine).latest_incidents(_LATEST)
    return page(request, "incidents", groups=_grouped(found, _incidents_cause), latest=_LATEST)


@router.get("/ui/dead-letters")
def show_dead_letters(request: Request, engine: Served) -> Response:
    found = Backend(engine).latest_dead_letters(_LATEST)
    return page(request, "dead_letters", groups=_grouped(found, _letters_cause), latest=_LATEST)


@router.get("/ui/dead-letters/{id}")
def show_dead_letter(request: Request, engine: Served, id: Name) -> Response:
    found = Backend(engine).dead_letter(id)
    if found is None:
        raise Refusal(404, f"there is no dead letter {brief(id)}; it may have been retried or discarded")
    return page(request, "dead_letter", letter=found[0], is_asking="discard" in request.query_params)


@router.post("/ui/dead-letters/{id}/retry")
def retry_letter(request: Request, engine: Served, id: Name) -> Response:
    engine.retry_dead_letter(id)
    return redirect(url(request, "dead-letters", done="retry"))


@router.post("/ui/dead-letters/{id}/discard")
def discard_letter(request: Request, engine: Served, id: Name) -> Response:
    engine.skip_dead_letter(id)
    return redirect(url(request, "dead-letters", done="discard"))
