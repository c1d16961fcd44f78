"""An invoke with `each`: one actor for each item of a list, and one result for them all."""

from collections.abc import Callable
from typing import Any

from perdure.chart.data import Event, kind_name
from perdure.chart.model import Invoke
from perdure.core.calling import Callee
from perdure.core.snapshot import Ledger
from perdure.core.step import Step
from perdure.errors import DataError

MAX_ITEMS = 10_000


def begin(
    step: Step, invoke: Invoke, actor: dict[str, Any], items: Any, input: Callable[[Step], Any], callee: Callee | None
) -> None:
    if not isinstance(items, list):
        raise DataError(f"'each' must give a list, not {kind_name(items)}")
    if len(items) > MAX_ITEMS:
        raise DataError(f"'each' gave {len(items):,} items, and the limit is {MAX_ITEMS:,}")
    step.refuse_running(invoke.id)
    if not items:
        step.end_time_limit(invoke.id)
        step.raise_event({"type": f"xstate.done.actor.{invoke.id}", "output": [], "actorId": invoke.id})
        return
    inputs = []
    for index, item in enumerate(items):
        step.index, step.item = index, item
        inputs.append(input(step))
    step.index = step.item = None
    fan = {
        "actor": actor,
        "retry": invoke.retry and dict(invoke.retry),
        "collect": invoke.collect,
        "waiting": inputs,
        "outputs": [None] * len(inputs),
        "left": len(inputs),
    }
    _start_more(step, invoke.id, fan, invoke.concurrency or len(inputs), callee)


def _start_more(step: Step, id: str, fan: dict[str, Any], count: int, callee: Callee | None) -> None:
    waiting = step.writable_list(fan["waiting"])
    first, starting = len(fan["outputs"]) - len(waiting), waiting[:count]
    del waiting[:count]
    step.own().fans[id] = {**fan, "waiting": waiting}
    for index, input in enumerate(starting, first):
        step.start(f"{id}[{index}]", input, {**fan["actor"], "fan": id, "index": index}, fan["retry"], callee)


def only_starts_next(ledger: Ledger, id: str, has_failed: bool) -> bool:
    """Whether an item's result only starts the next item, which takes no transition and cannot fail."""
    fan = ledger.fans[id]
    is_id_free = not fan["waiting"] or f"{id}[{len(fan['outputs']) - len(fan['waiting'])}]" not in ledger.actors
    return fan["left"] > 1 and (fan["collect"] or not has_failed) and is_id_free


def item_ended(step: Step, actor: dict[str, Any], result: Event, callee: Callee | None) -> Event | None:
    """Record one item's result. Return the event of the whole invoke if this ends it."""
    id, index = actor["fan"], actor["index"]
    fan = step.ledger.fans[id]
    if "error" in result and not fan["collect"]:
        step.stop(id)
        return {"type": f"xstate.error.actor.{id}", "error": result["error"], "actorId": id, "index": index}
    output = result.get("output")
    outputs = step.writable_list(fan["outputs"])
    outputs[index] = {"output": output, "error": result.get("error")} if fan["collect"] else output
    if fan["left"] == 1:
        del step.own().fans[id]
        return {"type": f"xstate.done.actor.{id}", "output": outputs, "actorId": id}
    _start_more(step, id, {**fan, "outputs": outputs, "left": fan["left"] - 1}, 1, callee)
    return None
