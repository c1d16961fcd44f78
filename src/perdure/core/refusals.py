"""Why an event was not taken. This is worked out afterwards from the step, and asks no guard again."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from perdure.chart import model
from perdure.chart.problems import suggest
from perdure.chart.wording import wording
from perdure.core.calling import failure_data
from perdure.core.machine import Machine
from perdure.core.planner import Planner
from perdure.core.step import Objection, Step
from perdure.errors import Refusal, RefusalKind


@dataclass(frozen=True, slots=True)
class Verdict:
    """What `can` answers. It is true if a strict send would apply or defer the event.

    Attributes:
        reason: The `Refusal` that a strict send would raise, or `None`.
    """

    reason: Refusal | None = None

    def __bool__(self) -> bool:
        return self.reason is None


def verdict_of(strict_send: Callable[[], object]) -> Verdict:
    try:
        strict_send()
    except Refusal as reason:
        return Verdict(reason.with_traceback(None))
    return Verdict()


def refusal(
    kind: RefusalKind, type: str, state: str, message: str, guard: str | None = None, raised: Refusal | None = None
) -> Refusal:
    """What a guard has `raised` gives its class and attributes. It is copied, since the guard may raise it again."""
    original = Refusal(message) if raised is None else raised
    made = original.__class__.__new__(original.__class__, *original.args)
    vars(made).update(vars(original), kind=kind, message=message, guard=guard, event_type=type, state=state)
    return made


def finished(type: str, state: str, status: str) -> Refusal:
    return refusal("finished", type, state, f"{type!r} came after the instance had finished, with the status {status}")


def refuse_ending(machine: Machine, type: str, state: str) -> None:
    """A client must not be able to say that a table's sub-machine has ended, and so pass it by."""
    name = unicodedata.normalize("NFC", type)
    if any(name in chart.endings for chart in (machine.chart, *machine.detached.values())):
        raise refusal("unknown", type, state, f"{type!r} comes only from the chart itself, when a sub-machine ends")


def reason_for(machine: Machine, step: Step) -> Refusal:
    """The reason why a step has ignored its event."""
    type, state = step.event["type"], step.configuration.text
    if step.ledger.status != "active":
        return finished(type, state, step.ledger.status)
    if objections := _objections(machine, step):
        return _by_guard(next((each for each in objections if each.refusal), objections[0]), type, state)
    if message := _never_taken(machine, type):
        return refusal("unknown", type, state, message)
    return refusal("state", type, state, f"{type!r} is not taken in state {state!r}")


def _objections(machine: Machine, step: Step) -> list[Objection]:
    """One for each transition that was tried, in that order. The event was ignored, so every guard was false."""
    compiled, answers = machine.program.compiled, step.objections or {}
    planner = Planner(compiled, step.configuration, lambda guard: False)
    planner.plan(step.event["type"])
    return [
        Objection(each.guard).narrowed(answers.get(compiled.guards[each]))
        for each in planner.verdicts
        if each.guard is not None and not each.defers
    ]


def _by_guard(objection: Objection, type: str, state: str) -> Refusal:
    guard, raised = objection.guard, objection.refusal
    name = guard.name if isinstance(guard, model.Call) and guard.fallback is None else wording(guard)
    given = failure_data(raised)["message"] if raised is not None else ""
    return refusal("guard", type, state, given or _plainly_false(name, type, state), name, raised)


def _plainly_false(guard: str | None, type: str | None, state: str | None) -> str:
    return f"the guard {guard!r} refused {type!r} in state {state!r}"


# Looking for a near spelling takes longer than a transition, and a producer may repeat its mistake many times.
@lru_cache(maxsize=256)
def _never_taken(machine: Machine, type: str) -> str | None:
    """A message if no state has a transition for the event. A table passes events on to its detached parts."""
    states = (state for chart in (machine.chart, *machine.detached.values()) for state in chart.states)
    taken = {event: None for state in states for event, group in state.on.items() if not all(t.defers for t in group)}
    if any(each in taken for each in model.descriptors(type)):
        return None
    near = suggest(type, (each for each in taken if not each.startswith("xstate.")))
    return f"the chart {machine.id!r} has no event {type!r}" + (f"; {near}" if near else "")


def log_line(reason: Refusal) -> tuple[str, *tuple[object, ...]]:
    """The warning for an event that was ignored, and its arguments."""
    about = reason.event_type, reason.state
    match reason.kind:
        case "unknown":
            return "No transition defined for event %r in state %r", *about
        case "guard" if reason.message == _plainly_false(reason.guard, *about):
            return "Event %r was refused in state %r by the guard %r", *about, reason.guard
        case "guard":
            return "Event %r was refused in state %r by the guard %r: %r", *about, reason.guard, reason.message
        case "finished":
            return "Event %r came after the instance had finished in state %r", *about
    return "Event %r is not taken in state %r, only in others", *about
