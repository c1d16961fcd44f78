"""Transitions on a host that replays its workflows, where a guard that reads the world could answer otherwise.

Most transitions call no function of the user's, and are simply repeated. For the others the host runs `ask` as a
recorded step, and the transition is then made from the recorded answers. `id` is the instance's.
"""

from typing import Any

from perdure.chart.data import Event, dumps
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.core.step import Step
from perdure.errors import TransitionError


def _step(
    machine: Machine, id: str | None, snapshot: Snapshot | None, given: Any, now: int | None, deps: Any, replay: Any
) -> Step:
    if snapshot is None:
        return machine.begin(given, now, deps, replay, instance_id=id)
    return machine.step(snapshot, given, now, deps, replay, instance_id=id)


def unaided(
    machine: Machine, snapshot: Snapshot | None, given: Any, now: int | None, validates_context: bool, id: str | None
) -> Step | None:
    """The step, unless it needs a function or a model, or fails. `given` is an event, or with no snapshot the input."""
    if machine.chart.input_model if snapshot is None else machine.chart.event_models:
        return None
    try:
        step = _step(machine, id, snapshot, given if snapshot is None else machine.accept(given), now, None, ())
    except TransitionError:
        return None
    return None if validates_context and (snapshot is None or step.context is not snapshot.context) else step


def ask(
    machine: Machine, snapshot: Snapshot | None, given: Any, now: int | None, deps: Any, id: str | None
) -> dict[str, Any]:
    """Make the transition with the user's functions and models, and give what to record. It raises what they raise."""
    accepted: Event = machine.accept_input(given) if snapshot is None else machine.accept(given)
    answers = _step(machine, id, snapshot, accepted, now, deps, None).answers
    return {"answers": answers} if dumps(accepted) == dumps(given) else {"answers": answers, "accepted": accepted}


def answered(
    machine: Machine, snapshot: Snapshot | None, given: Any, now: int | None, record: dict[str, Any], id: str | None
) -> Step:
    return _step(machine, id, snapshot, record.get("accepted", given), now, None, record["answers"])
