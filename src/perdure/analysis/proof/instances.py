"""The instances of one run as the search holds them, and the rules that the search and its replay share."""

import re
from collections import deque
from collections.abc import Container, Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from perdure.chart.data import Event
from perdure.core.effects import LOG, Action, Send, StartActor, StopActor
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.durable import rules
from perdure.durable.agenda import Agenda, Command, Task

# A spawn or timer without an id is named after its token.
_NUMBERED = re.compile(r"#\d+")


class Member(Protocol):
    """The root or a child, in the search or on the simulator. `prefix` is its path of actor ids, each with a `/`."""

    id: str
    prefix: str
    machine: Machine
    snapshot: Snapshot
    agenda: Agenda[Task]


AnyMember = TypeVar("AnyMember", bound=Member)


def unnumbered(name: str) -> str:
    return _NUMBERED.sub("#", name) if "#" in name else name


def in_order(instances: Iterable[AnyMember]) -> list[AnyMember]:
    """An order that does not depend on which child started first. Timers that are due together fire in it."""
    return sorted(instances, key=lambda each: unnumbered(each.prefix))


def is_over(instance: Member) -> bool:
    agenda = instance.agenda
    return instance.snapshot.ledger.status != "active" and not (agenda.queue or agenda.actors)


def can_be_late(instance: Member, task: Task, instances: Mapping[str, Member], actions: Container[str]) -> bool:
    """Whether it can matter when an effect happens. Only such an effect is a step, and the others happen at once."""
    effect, agenda = task.effect, instance.agenda
    if isinstance(effect, Action):
        return effect.type != LOG and effect.type in actions
    if isinstance(effect, StartActor):
        return instance.machine.child(effect.src) is not None
    if isinstance(effect, Command):
        parent = instances.get(effect.target)
        running = parent.snapshot.ledger.actors.values() if parent else ()
        return agenda.parent is not None and any(actor["token"] == agenda.parent.token for actor in running)
    if isinstance(effect, StopActor) or (isinstance(effect, Send) and effect.to != "instance"):
        receiver = instances.get(rules.receiver_of(instance, effect) or "")  # type: ignore[arg-type]
        return receiver is not None and receiver.snapshot.ledger.status == "active"
    return False


@dataclass(slots=True)
class Call(Task):
    """A task that knows whether its function's work has been done."""

    has_taken_effect: bool = False


class Instance:
    """It changes only during the step that has copied it."""

    __slots__ = ("_key", "_work", "agenda", "id", "machine", "policy", "prefix", "snapshot")
    new_task = staticmethod(Call)

    def __init__(
        self, id: str, prefix: str, machine: Machine, snapshot: Snapshot, policy: rules.Policy, agenda: Agenda[Task]
    ) -> None:
        self.id, self.prefix, self.machine = id, prefix, machine
        self.snapshot, self.policy, self.agenda = snapshot, policy, agenda
        self._key: str | None = None
        self._work: str | None = None

    def is_child(self, src: str) -> bool:
        return self.machine.child(src) is not None

    def copy(self) -> "Instance":
        old = self.agenda
        agenda: Agenda[Task] = Agenda()
        if old.queue or old.settling:
            agenda.queue, agenda.settling = deque(map(copy, old.queue)), list(map(copy, old.settling))
        for actor in old.actors.values():
            assert isinstance(actor.effect, StartActor)
            agenda.actors[actor.effect.token] = copy(actor)
        if old.children or old.parent:
            agenda.children = {token: copy(child) for token, child in old.children.items()}
            agenda.parent = copy(old.parent)
        return Instance(self.id, self.prefix, self.machine, self.snapshot, self.policy, agenda)

    def moved(self, snapshot: Snapshot) -> "Instance":
        """With other states or another context, and all else shared. That saves a third of a usual search's time."""
        moved = Instance(self.id, self.prefix, self.machine, snapshot, self.policy, self.agenda)
        moved._work = self._work
        return moved

    def timers(self) -> list[tuple[int, str]]:
        """The token and key of each timer, in the order in which they were set."""
        return sorted((timer["token"], key) for key, timer in self.snapshot.ledger.timers.items())

    def labels(self) -> dict[int, str]:
        """Tokens grow for ever, so a key has these names in their place. An actor that was left behind has a number."""
        agenda, labels = self.agenda, dict[int, str]()
        for position, (id, actor) in enumerate(self.snapshot.ledger.actors.items()):
            labels[actor["token"]] = f"{unnumbered(id)}{position}" if "#" in id else id
        tasks = (*agenda.actors.values(), *agenda.queue, *agenda.settling)
        tokens = {*agenda.children, *(getattr(task.effect, "token", None) or 0 for task in tasks)}
        return labels | {token: f"/{number}" for number, token in enumerate(sorted(tokens - labels.keys() - {0}))}

    @property
    def key(self) -> str:
        """All of the instance that decides its future, apart from who its relatives are and when its timers are due."""
        if self._key is None:
            self._work = self._work or repr(self._unfinished())
            self._key = f"{self.snapshot.configuration.text!r}{self.snapshot.context!r}{self._work}"
        return self._key

    def _unfinished(self) -> list[Any]:
        ledger, agenda, labels = self.snapshot.ledger, self.agenda, self.labels()
        timers = [(unnumbered(key), _without(ledger.timers[key], "token", "due")) for _, key in self.timers()]
        addressed = [ledger.is_for_running_child(ledger.timers[key]) for _, key in self.timers()]
        deadlines = [(key, each["at"], each["event"]) for key, each in ledger.deadlines.items()]
        actors = sorted((labels[actor["token"]], actor["src"]) for actor in ledger.actors.values())
        running = sorted(_task_key(task, labels) for task in agenda.actors.values())
        queued = [[_task_key(task, labels) for task in tasks] for tasks in (agenda.queue, agenda.settling)]
        waiting = [timers, addressed, deadlines, actors, ledger.fans, ledger.deferred, running, *queued]
        link = agenda.parent and (unnumbered(self.prefix), ledger.input, agenda.parent.settles, bool(ledger.watcher))
        return [ledger.status, ledger.output, ledger.error, ledger.history, *waiting, link]


def _without(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _task_key(task: Task, labels: dict[int, str]) -> tuple[Any, ...]:
    effect = task.effect
    event: Event | None = effect.event if isinstance(effect, Send | Command) else None
    if event and event["type"].startswith("xstate."):
        event = _without(event, "token", "actor") | {"type": unnumbered(event["type"])}
    input = effect.input if isinstance(effect, StartActor) and task.stage == "waiting" else None
    label, name = labels.get(getattr(effect, "token", None) or 0), unnumbered(task.name)
    flags = task.is_stopped, getattr(effect, "settle", False), getattr(task, "has_taken_effect", False)
    return label or "", effect.kind, name, flags, getattr(effect, "to", None), event, input
