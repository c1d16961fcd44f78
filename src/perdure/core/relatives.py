"""What a chart and its relatives tell each other without an action: `onSnapshot`, `systemId` and `autoForward`.

All of it travels as ordinary `Send` effects, so a host that has children needs no rule of its own for it.

    WATCH     From a parent, right after the child's start. The child answers with its snapshot, now and at each change.
    SNAPSHOT  That answer. It has the child's token, so one from a child that has been stopped is late.
    ROUTE     An event for a `systemId` that none of the sender's own children has. It goes up until a parent has it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from perdure.chart.data import Event
from perdure.chart.model import Invoke, Recipient
from perdure.core.snapshot import FOR_NEXT_CHILD, SNAPSHOT, WATCH
from perdure.core.step import Step
from perdure.errors import DataError

_LINKS = ("system", "watched", "auto_forward")


def links_of(invoke: Invoke) -> dict[str, Any]:
    """What the ledger keeps of them with the running actor."""
    values = (invoke.system_id, invoke.is_watched, invoke.auto_forward)
    return {key: value for key, value in zip(_LINKS, values, strict=True) if value}


def link(step: Step, id: str) -> None:
    """Follow the start of an actor that has links."""
    actors = step.ledger.actors
    name = actors[id].get("system")
    if name and any(actor.get("system") == name for other, actor in actors.items() if other != id):
        raise DataError(f"a child with the systemId {name!r} is running already")
    if "watched" in actors[id]:
        watch(step, id)


def watch(step: Step, id: str) -> None:
    actor = step.ledger.actors[id]
    step.send("child", id, {"type": WATCH, "actor": actor.get("was", id), "token": actor["token"]})


def relink(step: Step, invoke: Invoke) -> None:
    """Give a running actor the links of the invoke that it belongs to after a migration."""
    old = step.ledger.actors[invoke.id]
    step.own().actors[invoke.id] = {key: value for key, value in old.items() if key not in _LINKS} | links_of(invoke)
    if invoke.is_watched and "watched" not in old:
        watch(step, invoke.id)


def note_watcher(step: Step) -> None:
    if not isinstance(actor := step.event.get("actor"), str):
        raise DataError("it names no actor")
    step.own().watcher = {"actor": actor, "token": step.event.get("token")}


def report_snapshot(step: Step, watcher: dict[str, Any]) -> None:
    configuration = step.configuration
    shown = {"status": "active", "value": configuration.value(), "context": step.context}
    snapshot = {**shown, "tags": sorted(configuration.tags)}
    step.send("parent", None, {"type": SNAPSHOT + watcher["actor"], "snapshot": snapshot, "token": watcher["token"]})


def auto_forward(step: Step) -> None:
    if not step.event["type"].startswith("xstate."):
        for id, actor in step.ledger.actors.items():
            if "auto_forward" in actor:
                step.send("child", id, step.event)


def holding_sends(invokes: Sequence[Invoke]) -> tuple[Callable[[Step], None], Callable[[Step], None]]:
    """What goes before a state's entry actions, and what goes after its invokes have started."""

    def hold(step: Step) -> None:
        step.unstarted = {}
        for invoke in invokes:
            events: list[Event] = []  # Both names share the list, which keeps the order.
            step.unstarted[invoke.id] = events
            step.unstarted.setdefault(invoke.system_id or invoke.id, events)

    def release(step: Step) -> None:
        held, step.unstarted = step.unstarted or {}, None
        for invoke in invokes:
            for event in held[invoke.id]:
                step.send("child", invoke.id, event)

    return hold, release


def delivery(step: Step, to: Recipient, target: str | None, event: Event, keeps_place: bool) -> dict[str, Any]:
    """What the timer of a delayed send keeps. One in an entry is for the child that its state is about to start."""
    held = step.unstarted or {}
    if keeps_place and to in ("child", "system") and target in held:
        id = next(name for name, events in held.items() if events is held[target])
        return {"event": event, "to": "child", "target": id, FOR_NEXT_CHILD: True}
    kind, target = step.address(to, target)
    return {"event": event, "to": kind, "target": target}
