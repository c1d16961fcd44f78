"""One state of a whole run, and what one step does to it under the rules for effects."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure.analysis.proof.instances import Call, Instance, can_be_late, in_order, is_over, unnumbered
from perdure.analysis.proof.zones import Zone
from perdure.chart.data import Event
from perdure.core.effects import LOG, Action, ScheduleTimer, Send, StartActor, StopActor
from perdure.core.machine import Machine
from perdure.core.snapshot import STOP
from perdure.core.step import Step
from perdure.durable import rules
from perdure.durable.agenda import Agenda, Arrival, Command, Parent, Task
from perdure.durable.attempts import SUCCEEDED, AttemptOutcome
from perdure.errors import LoopError
from perdure.testing.simulator import MAX_STEPS_AT_ONE_TIME

# The zone says when timers fire, so to the rules every message comes before any timer.
_EARLY = -1


class Straggler(NamedTuple):
    """An attempt that was stopped or has timed out, and may still take effect."""

    name: str
    actor: str


class TimerRef(NamedTuple):
    instance: str
    token: int
    key: str


class State:
    """The root comes first among `instances`. `timers` are in the order of the zone's rows, from 1."""

    __slots__ = ("calls", "delays", "instances", "stragglers", "timers", "zone")

    def __init__(self, instances: list[Instance], calls: tuple[str, ...], stragglers: tuple[Straggler, ...]) -> None:
        self.instances, self.calls, self.stragglers = instances, calls, stragglers
        self.timers = [
            TimerRef(it.id, *timer) for it in instances if it.snapshot.ledger.timers for timer in it.timers()
        ]
        self.zone: Zone = ()
        # Whether each timer was set with a delay.
        self.delays: tuple[bool, ...] = ()

    def key(self) -> str:
        """All that decides the future, apart from the zone."""
        instances = self.instances
        key = instances[0].key if len(instances) == 1 else repr([(each.key, self._links(each)) for each in instances])
        return f"{key}{self.calls}{[each.name for each in self.stragglers]}" if self.calls or self.stragglers else key

    def _links(self, parent: Instance) -> list[tuple[str, int, bool]]:
        if not parent.agenda.children:
            return []
        labels, places = parent.labels(), {each.id: place for place, each in enumerate(self.instances)}
        return sorted(
            (labels[token], places.get(it.id, 0), it.is_stopped) for token, it in parent.agenda.children.items()
        )

    def failed(self) -> set[str]:
        """The instances that a failure has ended, which nothing handled."""
        return {each.id for each in self.instances if each.snapshot.ledger.status == "error"}

    def backlog(self, with_deferred: bool) -> Counter[tuple[str, str]]:
        """How many there are of each effect that waits for its turn, and of each deferred event."""
        found = Counter[tuple[str, str]]()
        for each in self.instances:
            found.update((each.machine.id, f"{task.effect.kind} {unnumbered(task.name)}") for task in each.agenda.queue)
            found.update((each.id, repr(event)) for event in each.snapshot.ledger.deferred if with_deferred)
        return found


@dataclass(frozen=True, slots=True)
class Setting:
    """`calls` has the names of the functions whose calls are kept, and `late` those of the actions that are steps."""

    policy: rules.Policy
    deps: Any
    calls: Container[str] = ()
    late: Container[str] = ()


class Change:
    """A step under way. It copies each instance that it changes."""

    def __init__(self, setting: Setting, before: State | None, now: int | None) -> None:
        self.setting, self.now = setting, now
        self.instances = {each.id: each for each in before.instances} if before else {}
        self.calls, self.stragglers = (before.calls, before.stragglers) if before else ((), ())
        self.started: dict[tuple[str, int], ScheduleTimer] = {}
        self.ignored: Event | None = None
        self._owned: set[str] = set()
        self._ready: dict[str, None] = {}

    def own(self, id: str) -> Instance:
        self._ready[id] = None
        if id not in self._owned:
            self._owned.add(id)
            self.instances[id] = self.instances[id].copy()
        return self.instances[id]

    def finish(self) -> State:
        """Do all that follows at once, and give the state in which the next step can be chosen."""
        while self._ready:
            instance = self.instances[self._ready.popitem()[0]]
            for _ in range(MAX_STEPS_AT_ONE_TIME):
                if not (instance.agenda.inbox or instance.snapshot.ledger.released is not None):
                    break
                due = rules.next_transition(instance, _EARLY)
                assert due
                rules.take_event(instance, due)
                self.apply(instance.id, instance.machine.accept(due.event) if due.is_from_outside else due.event)
            else:
                raise LoopError(f"the chart does not come to rest in {instance.snapshot.state!r}")
            while instance.agenda.queue or instance.agenda.settling:
                task = rules.first_unblocked(instance)
                if task is None or can_be_late(instance, task, self.instances, self.setting.late):
                    break
                self.perform(instance)
        instances = list(self.instances.values())
        if len(instances) > 1:
            instances = in_order(each for each in instances if not (each.prefix and is_over(each)))
        return State(instances, self.calls, self.stragglers)

    def begin(self, id: str, prefix: str, machine: Machine, input: Any, parent: Parent | None) -> None:
        step = machine.begin(input, self.now, self.setting.deps, instance_id=id)
        self.instances[id] = Instance(id, prefix, machine, step.snapshot, self.setting.policy, Agenda(parent=parent))
        self._owned.add(id)
        self._record(self.own(id), step)

    def apply(self, id: str, event: Event) -> None:
        old = self.instances[id]
        step = old.machine.step(old.snapshot, event, self.now, self.setting.deps, instance_id=id)
        if step.outcome == "ignored" and not step.event["type"].startswith("xstate."):
            self.ignored = step.event
        if id in self._owned or step.effects or step.ledger is not old.snapshot.ledger:
            self._record(self.own(id), step)
        else:
            self.instances[id] = old.moved(step.snapshot)

    def _record(self, instance: Instance, step: Step) -> None:
        was_active, instance.snapshot = instance.snapshot.ledger.status == "active", step.snapshot
        rules.record(instance, step, 0)
        for effect in step.effects:
            if isinstance(effect, ScheduleTimer):
                self.started[instance.id, effect.token] = effect
        if len(self.instances) > 1 and (step.effects or not was_active or step.ledger.status != "active"):
            # What a relative has queued for this instance may no longer matter.
            for other in list(self.instances.values()):
                if other is not instance and other.agenda.queue:
                    self.own(other.id)

    def perform(self, instance: Instance) -> None:
        """Give the instance's next effect its turn."""
        turn = rules.next_effect(instance)
        assert turn
        order, task = turn
        if order == "cancel":
            self._cancel(instance, task)
        elif order != "pass":
            rules.attempt_began(task)
            if order == "attempt":
                self._carry_out(instance, task)
                rules.attempt_ended(instance, task, SUCCEEDED, _EARLY)

    def _carry_out(self, instance: Instance, task: Task) -> None:
        match effect := task.effect:
            case Action() if effect.type != LOG:
                self.take_effect(task)
            case StartActor() if child := instance.machine.child(effect.src):
                parent = Parent(instance.id, effect.id, effect.token, effect.detached, effect.settle)
                id, prefix = instance.agenda.children[effect.token].id, f"{instance.prefix}{effect.id}/"
                self.begin(id, prefix, child, child.accept_input(effect.input), parent)
            case Command(target, _, event) if event and target in self.instances:
                rules.child_reported(self.own(target), event, _EARLY)
            case Send() | StopActor() if (receiver := rules.receiver_of(instance, effect)) in self.instances:
                if isinstance(effect, StopActor) or effect.to != "instance":
                    event = effect.event if isinstance(effect, Send) else {"type": STOP}
                    self.own(str(receiver)).agenda.inbox.append(Arrival(event, _EARLY))

    def _cancel(self, instance: Instance, actor: Task) -> None:
        """With `settle`, a function whose work may still be done goes on running, and its end is a step."""
        assert isinstance(actor.effect, StartActor)
        if not (self.may_take_effect(actor) and actor.effect.token in instance.agenda.settling_tokens()):
            self.leave_behind(instance, actor)
            self.end(instance, actor, AttemptOutcome("cancelled"))

    def may_take_effect(self, task: Task) -> bool:
        assert isinstance(task, Call)
        return task.name in self.setting.calls and not task.has_taken_effect

    def take_effect(self, task: Task) -> None:
        assert isinstance(task, Call)
        if self.may_take_effect(task):
            task.has_taken_effect, self.calls = True, (*self.calls, task.name)

    def leave_behind(self, instance: Instance, actor: Task) -> None:
        assert isinstance(actor.effect, StartActor)
        if self.may_take_effect(actor):
            self.stragglers = tuple(
                sorted((*self.stragglers, Straggler(actor.name, instance.prefix + actor.effect.id)))
            )

    def end(self, instance: Instance, actor: Task, outcome: AttemptOutcome) -> None:
        rules.attempt_ended(instance, actor, outcome, _EARLY)
