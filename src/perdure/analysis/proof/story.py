"""A counterexample in plain words, as a sequence diagram, and as a test."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from perdure.analysis.diagram.mermaid import escaped
from perdure.analysis.moves import Step
from perdure.analysis.proof.instances import Instance, unnumbered
from perdure.analysis.proof.model import Move
from perdure.analysis.proof.states import State
from perdure.analysis.proof.timing import timed_steps
from perdure.chart.durations import in_units
from perdure.core.calling import failure_data
from perdure.core.effects import Action, Send, StartActor, StopActor
from perdure.durable import rules
from perdure.durable.attempts import TIMED_OUT
from perdure.logs import one_line

_OUTSIDE = "outside"
_UNITS = {"d": "day", "h": "hour", "m": "minute", "s": "second", "ms": "millisecond"}


class Scene(NamedTuple):
    """One step: what happens, between whom, and the states that it leads to."""

    step: Step
    words: str
    sender: str
    receiver: str
    changes: str = ""

    @property
    def sentence(self) -> str:
        return one_line(f"{self.words} ({self.changes})" if self.changes else self.words)


def name_of(instance: Instance) -> str:
    return instance.prefix[:-1] or instance.machine.id


def where(instance: Instance) -> str:
    status, state = instance.snapshot.status, instance.snapshot.state.replace(",", ", ")
    endings = {"active": "is in", "done": "has ended in", "error": "has failed in", "stopped": "was stopped in"}
    return f"{name_of(instance)} {endings[status]} {state or 'its only state'}"


def scenes(moves: list[Move]) -> list[Scene]:
    found = []
    for step, place, is_pause in timed_steps(moves):
        before, move = moves[place - 1].state, moves[place]
        assert before
        if is_pause:
            found.append(Scene(step, f"after {length(step.value)}", _OUTSIDE, _OUTSIDE))
            continue
        scene = Scene(step, *_words(step, before, move))
        answers = [f"{name} is {str(answer).lower()}" for name, answer in step.answers.items()]
        old = {each.id: where(each) for each in before.instances}
        states = [where(it) for it in (move.state.instances if move.state else ()) if old.get(it.id) != where(it)]
        ignored = [f"{move.ignored['type']} is ignored"] if move.ignored else []
        found.append(scene._replace(changes="; ".join([*answers, *ignored, *states])))
    return found


def length(milliseconds: int) -> str:
    parts = [f"{count} {_UNITS[unit]}{'s' * (count != 1)}" for unit, count in in_units(milliseconds).items() if count]
    return " ".join(parts) or "no time"


def data(value: Any) -> str:
    return "" if value in (None, {}) else f" with {json.dumps(value, ensure_ascii=False)}"


def _words(step: Step, before: State, move: Move) -> tuple[str, str, str]:
    by_path = {each.prefix[:-1]: each for each in before.instances}
    if move.firing:
        timer = before.timers[move.firing - 1]
        owner = name_of(next(each for each in before.instances if each.id == timer.instance))
        return f"after {length(step.value)}, {_timer(timer.key)} fires", owner, owner
    if step.kind == "send":
        return _arrival(step, by_path[step.actor or ""], move)
    if step.kind == "perform":
        return _effect(by_path[step.actor or ""], before)
    path = str(step.actor)
    tasks = [task for it in before.instances for task in it.agenda.actors.values() if _path(it, task.effect) == path]
    parent, _, id = path.rpartition("/")
    name = step.value if step.kind == "take_effect" else tasks[0].name
    name += (id[id.index("[") :] if id.endswith("]") else "") + (f" of {parent}" if parent else "")
    owner = parent or name_of(before.instances[0])
    if step.kind == "resolve":
        return f"{name} ends{data(step.value)}", name, owner
    if step.kind == "reject":
        error = failure_data(step.value)
        cause = "" if error["type"] == "Failure" else f" with {error['type']}"
        return f"{name} times out" if error == TIMED_OUT else f"{name} fails{cause}", name, owner
    return f"{name} takes effect" if step.kind == "take_effect" else f"{name}, which was stopped, ends", name, name


def _path(instance: Instance, effect: object) -> str:
    return instance.prefix + getattr(effect, "id", "")


def _timer(key: str) -> str:
    if key.startswith("xstate.after."):
        return f"the timer {key.removeprefix('xstate.after.')}"
    if key.startswith("xstate.timeout."):
        return f"the time limit of {key.split('.', 3)[-1] if key.startswith('xstate.timeout.actor.') else key[15:]}"
    return f"the timer {unnumbered(key.removeprefix('xstate.timer.'))}".removesuffix(" #")


def _arrival(step: Step, receiver: Instance, move: Move) -> tuple[str, str, str]:
    fields = {key: value for key, value in step.value.items() if key != "type"}
    words = f"{step.value['type']} comes" + (f" to {step.actor}" if step.actor else "") + data(fields)
    actors = [task for task in receiver.agenda.actors.values() if rules.is_wanted(receiver, task)]
    if running := list(dict.fromkeys(task.name for task in actors)):
        words += f" while {' and '.join(running)} {'run' if running[1:] else 'runs'}"
    after = next((each for each in move.state.instances if each.id == receiver.id), None) if move.state else None
    if after and len(after.snapshot.ledger.deferred) > len(receiver.snapshot.ledger.deferred):
        words += ", and is deferred"
    return words, _OUTSIDE, name_of(receiver)


def _effect(sender: Instance, state: State) -> tuple[str, str, str]:
    task, name, by_id = sender.agenda.queue[0], name_of(sender), {each.id: each for each in state.instances}
    match effect := task.effect:
        case Action():
            return f"{task.name} runs" + (f" for {name}" if sender.prefix else ""), name, task.name
        case StartActor():
            return f"{_path(sender, effect)} starts", name, _path(sender, effect)
        case Send() | StopActor():
            to = name_of(by_id[str(rules.receiver_of(sender, effect))])
            return f"{task.name} from {name} reaches {to}" if isinstance(effect, Send) else f"{to} is stopped", name, to
    assert sender.agenda.parent
    to = name_of(by_id[sender.agenda.parent.id])
    return f"the result of {name} reaches {to}", name, to


def diagram(story: Sequence[Scene], root: str, ending: str) -> str:
    """A Mermaid sequence diagram."""
    names = dict.fromkeys([_OUTSIDE, root, *(name for each in story for name in (each.sender, each.receiver))])
    ids = {name: f"p{number}" for number, name in enumerate(names)}
    lines = [f"participant {id} as {escaped(one_line(name))}" for name, id in ids.items()]
    for scene in story:
        lines.append(f"{ids[scene.sender]}->>{ids[scene.receiver]}: {escaped(one_line(scene.words))}")
        if scene.changes:
            lines.append(f"Note over {ids[scene.receiver]}: {escaped(one_line(scene.changes))}")
    lines.append(f"Note over p0,p{len(ids) - 1}: {escaped(one_line(ending))}")
    return "\n  ".join(["sequenceDiagram", *lines]) + "\n"
