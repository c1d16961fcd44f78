"""One instance with its timeline."""

from itertools import islice
from typing import Annotated, NamedTuple

from fastapi import Query, Request, Response

from perdure.core.configuration import leaves_in
from perdure.engine.backend import Backend, Moment
from perdure.engine.engine import Engine
from perdure.engine.records import Instance
from perdure.web.inspector.diagrams import draw
from perdure.web.inspector.formatting import Difference, differences
from perdure.web.inspector.pages import Name, page, page_router
from perdure.web.responses import Refusal
from perdure.web.routing import Served

router = page_router()

_PAGE = 50
_MAX_DIFFERENCES = 200

Version = Annotated[int | None, Query(ge=1)]


class Step(NamedTuple):
    moment: Moment
    differences: list[Difference]
    has_more: bool


def step_of(engine: Engine, instance: Instance, version: int) -> Step:
    if version > instance.version:
        raise Refusal(404, f"instance {instance.id!r} has the steps 1 to {instance.version}")
    earlier, moment = Backend(engine).step(instance.id, version)
    changes = differences(earlier.snapshot.context if earlier else {}, moment.snapshot.context)
    return Step(moment, list(islice(changes, _MAX_DIFFERENCES)), next(changes, None) is not None)


def _times_of_leaves(instance: Instance, entered: dict[str, int]) -> list[tuple[str, int]]:
    paths = (".".join(leaf.path) for leaf in instance.snapshot.configuration.leaves)
    return [(path, entered[path]) for path in paths if path in entered]


@router.get("/ui/instances/{id}")
def show_instance(request: Request, engine: Served, id: Name, step: Version = None, upto: Version = None) -> Response:
    """`step` is the version that is shown in place of the present, and `upto` the last in the timeline."""
    instance, backend = engine.get(id), Backend(engine)
    chosen = None if step is None else step_of(engine, instance, step)
    if chosen is None:
        machine, snapshot = backend.machine(instance.definition), instance.snapshot
    else:
        machine, snapshot = chosen.moment.machine, chosen.moment.snapshot
    last = min(upto or instance.version, instance.version)
    if step is not None and not last - _PAGE < step <= last:
        last = min(step + _PAGE // 2, instance.version)
    children = backend.some_children(id, 11)
    return page(
        request,
        "instance",
        instance=instance,
        machine=machine,
        snapshot=snapshot,
        step=chosen,
        entered=_times_of_leaves(instance, backend.entered(id)),
        leaves_in=leaves_in,
        upto=last if last < instance.version else None,
        entries=engine.history(id, after=max(last - _PAGE, 0), limit=min(last, _PAGE))[::-1],
        first_version=backend.first_version(id),
        page_size=_PAGE,
        children=children[:10],
        has_more_children=len(children) > 10,
        letters=engine.dead_letters(id, limit=10),
        diagram=draw(machine, active=[state.id for state in snapshot.configuration.states if state.parent is not None]),
    )
