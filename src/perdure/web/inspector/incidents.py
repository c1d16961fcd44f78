"""Incidents and dead letters, grouped by cause. A cause leaves the message out, since that often has an id in it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from fastapi import Request, Response

from perdure.durable.ids import digest
from perdure.engine.backend import Backend
from perdure.engine.records import DeadLetter, Instance
from perdure.web.inspector.pages import page, page_router
from perdure.web.routing import Served

Item = TypeVar("Item")

router = page_router()

_LATEST = 500


def _grouped(items: Iterable[Item], cause: Callable[[Item], str]) -> list[tuple[str, list[Item]]]:
    """From the largest group."""
    groups = defaultdict(list)
    for item in items:
        groups[cause(item)].append(item)
    return sorted(groups.items(), key=lambda each: len(each[1]), reverse=True)


def _short(*parts: object) -> str:
    """A cause has to fit in an address."""
    return digest(ascii(parts))


def incidents_cause(instance: Instance) -> str:
    it = instance.incident
    return _short(instance.chart, it.kind, it.name, it.error["type"]) if it else ""


def letters_cause(letter: DeadLetter) -> str:
    return _short(letter.error["type"], (letter.event or {}).get("type"))


@router.get("/ui/incidents")
def show_incidents(request: Request, engine: Served) -> Response:
    found = [each for each in Backend(engine).latest_incidents(_LATEST) if each.incident]
    return page(request, "incidents", groups=_grouped(found, incidents_cause), latest=_LATEST)


@router.get("/ui/dead-letters")
def show_dead_letters(request: Request, engine: Served) -> Response:
    found = Backend(engine).latest_dead_letters(_LATEST)
    return page(request, "dead_letters", groups=_grouped(found, letters_cause), latest=_LATEST)
