"""One instance with its timeline."""

import re
from typing import Annotated, Literal, NamedTuple

from fastapi import Query, Request, Response

from perdure.chart.durations import instant
from perdure.core.configuration import leaves_in
from perdure.durable.ids import child_id
from perdure.engine.backend import Backend, Kind, Moment, Window
from perdure.engine.engine import Engine
from perdure.engine.records import Instance
from perdure.errors import InstanceNotFoundError
from perdure.web.inspector.diagrams import draw
from perdure.web.inspector.formatting import STATUSES, Changes, changes, date
from perdure.web.inspector.pages import Name, page, page_router, redirect, url
from perdure.web.responses import Refusal
from perdure.web.routing import Served

router = page_router()

_PAGE = 50
_LISTED = 10
_KINDS: dict[Kind, str] = {
    "trouble": "Failures and refusals",
    "events": "Events",
    "timers": "Timers",
    "results": "Actors' results",
    "operators": "Operators' actions",
}

Version = Annotated[int | None, Query(ge=1)]


class _Step(NamedTuple):
    moment: Moment
    changed: Changes


def _instance(engine: Engine, id: str) -> Instance:
    try:
        return engine.get(id)
    except InstanceNotFoundError:
        for last in engine.audit(id, limit=1):
            if last.action == "erase":
                raise Refusal(
                    404, f"instance {id!r} was erased on {date(last.at)} by {last.by or 'a program'}"
                ) from None
        raise


def _step(backend: Backend, instance: Instance, version: int) -> _Step:
    if version > instance.version:
        raise Refusal(404, f"instance {instance.id!r} has the steps 1 to {instance.version}")
    earlier, moment = backend.step(instance.id, version)
    return _Step(moment, changes(earlier.snapshot.context if earlier else {}, moment.snapshot.context))


def _times_of_leaves(instance: Instance, entered: dict[str, int]) -> list[tuple[str, int]]:
    paths = (".".join(leaf.path) for leaf in instance.snapshot.configuration.leaves)
    return [(path, entered[path]) for path in paths if path in entered]


def _awaited(instance: Instance, children: list[Instance]) -> list[Instance]:
    """The children whose results the instance still needs."""
    actors = instance.snapshot.ledger.actors.items() if children else ()
    ids = {child_id(instance.id, it.get("was", name), it["token"]) for name, it in actors if "detached" not in it}
    return [each for each in children if each.id in ids and (each.status == "active" or each.effects)]


@router.get("/ui/instances/{id}/jump")
def jump(request: Request, engine: Served, id: Name, to: str = "") -> Response:
    """Go to the step that has a number, or that was the latest at a time. A time without a zone is in UTC."""
    instance, backend, text = _instance(engine, id), Backend(engine), to.strip()
    if re.fullmatch(r"[0-9]{0,17}", text):
        version = int(text or instance.version)
    else:
        has_no_zone = re.fullmatch(r"[0-9-]{10}[T ][0-9:.]+", text)
        version = backend.version_at(instance, instant(f"{text}Z" if has_no_zone else text))
    return redirect(url(request, "instances", id, step=min(max(version, backend.first_version(id)), instance.version)))


@router.get("/ui/instances/{id}")
def show_instance(
    request: Request,
    engine: Served,
    id: Name,
    step: Version = None,
    upto: Version = None,
    kind: Kind | Literal[""] = "",
    text: Annotated[str, Query(max_length=200)] = "",
) -> Response:
    """`step` is the version that is shown in place of the present, and `upto` the last in the timeline."""
    instance, backend = _instance(engine, id), Backend(engine)
    chosen = None if step is None else _step(backend, instance, step)
    if chosen is None:
        machine, snapshot = backend.machine(instance.definition), instance.snapshot
    else:
        machine, snapshot = chosen.moment.machine, chosen.moment.snapshot
    window = Window(min(upto or instance.version, instance.version), _PAGE, kind or None, text.strip(), step)
    if step is not None and not window.is_filtered and not (upto and window.last - _PAGE < step <= window.last):
        window = window._replace(last=min(step + _PAGE // 2, instance.version))
    children = backend.some_children(id, _LISTED)
    return page(
        request,
        "instance",
        instance=instance,
        machine=machine,
        snapshot=snapshot,
        step=chosen,
        entered=_times_of_leaves(instance, backend.entered(id)),
        leaves_in=leaves_in,
        window=window,
        timeline=backend.timeline(instance, window),
        kinds=_KINDS,
        waiting_events=backend.waiting_events(id, _LISTED) if instance.waiting_events else [],
        children=children,
        child_counts=backend.count_children(id) if children else None,
        awaited=_awaited(instance, children),
        statuses=STATUSES,
        letters=engine.dead_letters(id, limit=_LISTED),
        actions=engine.audit(id, limit=5),
        diagram=draw(machine, active=[state.id for state in snapshot.configuration.states if state.parent is not None]),
    )
