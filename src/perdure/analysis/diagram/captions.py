"""What a diagram says, whatever its format: the words on each state, and the arrows between states."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from perdure.chart import model
from perdure.chart.durations import in_units
from perdure.chart.model import Act, Chart, Delay, State, Transition
from perdure.chart.wording import wording

MAX_LINE = 44
MAX_LINES = 8

ArrowKind = Literal["event", "initial", "delayed", "error"]
# The source, target and kind of an arrow.
ArrowKey = tuple[int, int, ArrowKind]


@dataclass(frozen=True, slots=True)
class Line:
    text: str
    role: Literal["name", "event", "detail"] = "detail"


@dataclass(eq=False, slots=True)
class Arrow:
    """All the transitions of one kind from one state to another. An initial one starts at a dot inside `source`."""

    source: int
    target: int
    kind: ArrowKind
    lines: list[Line] = field(default_factory=list)


def printable(text: str) -> str:
    """With control characters and the like spelled out, since no format can hold them all."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def short(text: str) -> str:
    shown = printable(text[: MAX_LINE + 1])
    return shown if len(shown) <= MAX_LINE else shown[: MAX_LINE - 1] + "…"


def _delay(delay: Delay) -> str:
    if isinstance(delay, model.Call) and isinstance(delay.fallback, model.Deadline):
        return f"at {delay.name}"
    if not isinstance(delay, model.Constant):
        return f"{'at' if isinstance(delay, model.Deadline) else 'after'} {wording(delay)}"
    parts = (f"{count}{unit}" for unit, count in in_units(delay.value).items() if count)
    return f"after {' '.join(parts) or '0ms'}"


def _action_label(action: Act) -> str:
    match action:
        case model.Call():
            return wording(action)
        case model.Assign(values=model.Fields(fields=fields)):
            return f"assign({', '.join(key for key, _ in fields)})"
        case model.Assign(values=model.Constant(value=values)):
            return f"assign({', '.join(values)})"
        case model.Assign(values=model.Function(name=name)) if not name.startswith("<lambda>"):
            return name
        case model.Assign():
            return "assign"
        case model.Spawn():
            return f"spawn {action.actor.id or action.actor.src}"
        case model.Post(is_forward=True):
            return "forward"
        case model.Post():
            return _with_event("raise" if action.to == "self" else "send", action.event)
    return _with_event("emit", action.value) if action.verb == "emit" else action.verb


def _with_event(verb: str, event: model.Term) -> str:
    if isinstance(event, model.Constant):
        return f"{verb} {event.value['type']}"
    return f"{verb} {event.name}" if isinstance(event, model.Function) else verb


def _action_labels(actions: Iterable[Act]) -> str:
    return ", ".join(dict.fromkeys(map(_action_label, actions)))


def _triggers(state: State) -> dict[str | None, tuple[str, ArrowKind]]:
    """Words for the events that the machine itself makes."""
    words: dict[str | None, tuple[str, ArrowKind]] = {
        None: ("" if state.kind == "choice" else "always", "event"),
        f"xstate.done.state.{state.id}": ("done", "event"),
        "xstate.error.*": ("error", "error"),
    }
    for invoke in state.invokes:
        subject = f" {invoke.src}" if len(state.invokes) > 1 or state.children else ""
        words[f"xstate.done.actor.{invoke.id}"] = f"done{subject}", "event"
        words[f"xstate.snapshot.{invoke.id}"] = f"snapshot{subject}", "event"
        words[f"xstate.error.actor.{invoke.id}"] = f"error{subject}", "error"
    return words | {timer.key: (_delay(timer.delay), "delayed") for timer in state.after}


def _transitions(state: State) -> Iterator[tuple[Transition, ArrowKind, list[Line]]]:
    triggers = _triggers(state)
    for candidates in (*state.on.values(), state.always):
        for position, transition in enumerate(candidates):
            event = transition.event
            trigger, kind = triggers.get(event, ((event or "").removeprefix("xstate."), "event"))
            if transition.defers:
                yield transition, kind, [Line(f"defer / {trigger}")]
                continue
            guard = wording(transition.guard) if transition.guard else "else" if position else ""
            actions = _action_labels(transition.actions)
            lines = [Line(trigger, "event"), Line(guard and f"[{guard}]"), Line(actions and f"/ {actions}")]
            yield transition, kind, [line for line in lines if line.text]


def _is_drawn(transition: Transition) -> bool:
    """Whether it is an arrow. There is no room around the root for a loop."""
    return any(target or transition.source for target in transition.targets)


def _clipped(lines: list[Line]) -> list[Line]:
    if len(lines) > MAX_LINES:
        lines = [*lines[: MAX_LINES - 1], Line(f"and {len(lines) - MAX_LINES + 1} more lines")]
    return [Line(short(line.text), line.role) for line in lines]


def _links(invoke: model.Invoke) -> str:
    return (f" as {invoke.system_id}" if invoke.system_id else "") + (", forwarding" if invoke.auto_forward else "")


def caption(state: State) -> list[Line]:
    """A state's name, and what happens in it."""
    if state.kind == "history":
        return [Line("H*" if state.deep else "H", "name")]
    details = [f"entry / {_action_labels(state.entry)}"] if state.entry else []
    details += (f"invoke{' each' if each.each else ''} / {each.src}{_links(each)}" for each in state.invokes)
    details += [f"exit / {_action_labels(state.exit)}"] if state.exit else []
    details += dict.fromkeys(
        " ".join(line.text for line in lines) for each, _, lines in _transitions(state) if not _is_drawn(each)
    )
    return _clipped([Line(state.key, "name"), *map(Line, details)])


def arrows(chart: Chart) -> list[Arrow]:
    found: list[Arrow] = []
    for state in chart.states:
        if initial := state.initial:
            lines = [Line(f"/ {_action_labels(initial.actions)}")] if initial.actions else []
            first: ArrowKind = "event" if state.kind == "history" else "initial"
            found += (Arrow(state.index, target, first, lines) for target in initial.targets)
        merged: dict[tuple[int, ArrowKind], Arrow] = {}
        for transition, kind, lines in _transitions(state):
            for target in transition.targets:
                if target or state.index:
                    merged.setdefault((target, kind), Arrow(state.index, target, kind)).lines += lines
        found += merged.values()
    for arrow in found:
        arrow.lines = _clipped(arrow.lines)
    return found


def arrows_of(chart: Chart, transition: Transition) -> set[ArrowKey]:
    _, kind = _triggers(chart.states[transition.source]).get(transition.event, ("", "event"))
    return {(transition.source, target, kind) for target in transition.targets}


def inside(state: State) -> list[int]:
    """A state's children, with its history states."""
    return sorted((*state.children.values(), *state.histories))


def is_region(chart: Chart, state: State) -> bool:
    return state.parent is not None and state.kind != "history" and chart.states[state.parent].kind == "parallel"
