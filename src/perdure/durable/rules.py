"""What happens to a transition's effects, on every host.

The interpreter says what a transition does. These rules say what follows: the order of effects, their attempts and
retries, stopping and `settle`, children, and which waiting event is next. They do no I/O and read no clock. A host
tells them what has happened, asks them what to do, carries that out, and stores the `Agenda`.

    What has happened                                 What to do
    `record`            a transition was taken        `next_transition`  apply this event, at this time
    `attempt_began`     an attempt was started        `next_effect`      attempt this, or cancel that
    `attempt_ended`     an attempt has ended          `next_wake`        come back at this time
    `child_reported`    a child has ended             `is_wanted`        whether a running actor is still needed
    `transition_failed` a guard or assignment raised

Effects take their turns in order. An action, a message, or a child's start or stop keeps the turn until it has
succeeded. An invoked function only needs its turn to begin, and then runs beside everything else. Timers are not
effects here, since the snapshot has their deadlines.

The rules say when something has failed for good, and the host says what that means. The engine opens an incident, and
the others call `abandon`.

Temporal replays these rules. A change to what they ask of a host, or to its order, breaks instances that are running.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, Protocol

from perdure.chart.data import Event
from perdure.chart.retry import Retry
from perdure.core.effects import Action, CancelTimer, ScheduleTimer, Send, StartActor, StopActor, done_event
from perdure.core.snapshot import Snapshot, next_timer
from perdure.core.step import Step
from perdure.durable.agenda import Agenda, AnyTask, Arrival, Child, Command, Ending, Parent, Task, Work
from perdure.durable.attempts import CHILD_STOPPED, AttemptOutcome, Fault, retry_delay
from perdure.durable.ids import child_id

_TIMERS = (ScheduleTimer, CancelTimer)
_ON_ACTORS = (StartActor, StopActor)


@dataclass(frozen=True, slots=True)
class Policy:
    """A host's retry policy, and the few ways in which hosts differ. The table of hosts explains each to users."""

    retry: Retry
    # Gives a number from 0 to 1 for a retry's jitter.
    chance: Callable[[], float] = float
    # Whether transitions go on while earlier effects wait. The snapshot then shows first that an actor is stopped.
    runs_ahead: bool = False
    # Whether a stopped actor's result still goes to the inbox, where it is recorded as late.
    keeps_late_results: bool = False
    # Whether `Agenda.children` is kept. Otherwise any child may be running, until its host says that it is not.
    tracks_children: bool = True
    # Whether a failure for good stops detached functions too, on a host where none can outlive its instance.
    stops_detached: bool = False


class Instance(Protocol[AnyTask]):
    """One instance, as its host shows it to the rules. It has no snapshot before its first transition."""

    @property
    def id(self) -> str: ...
    @property
    def agenda(self) -> Agenda[AnyTask]: ...
    @property
    def snapshot(self) -> Snapshot | None: ...
    @property
    def policy(self) -> Policy: ...
    def is_child(self, src: str) -> bool: ...
    def new_task(self, id: str, effect: Work) -> AnyTask: ...


# Transitions


@dataclass(slots=True)
class Due:
    """The next transition: when it is due, where its event waits, and that event."""

    at: int
    origin: Literal["release", "timer", "inbox"]
    event: Event
    arrival: Arrival | None = None

    @property
    def is_from_outside(self) -> bool:
        """Whether the instance can go on without the event, as it cannot without a timer or an actor's result."""
        return self.arrival is not None and self.arrival.attempt is None


def next_transition(instance: Instance[AnyTask], now: int) -> Due | None:
    """A released event comes first. Then timers and the inbox take turns by their times, and a timer wins a tie."""
    agenda, snapshot = instance.agenda, instance.snapshot
    if snapshot is None or (not instance.policy.runs_ahead and (agenda.queue or ending_of(instance))):
        return None
    not_before = agenda.transition_due
    if release := snapshot.release:
        return Due(max(now, not_before), "release", release)
    timer, arrival = next_timer(snapshot), agenda.inbox[0] if agenda.inbox else None
    if timer and not (arrival and arrival.at < timer[0]):
        return Due(max(timer[0], not_before), "timer", timer[1])
    return Due(not_before or now, "inbox", arrival.event, arrival) if arrival else None


def take_event(instance: Instance[AnyTask], due: Due | None) -> None:
    """Remove an event that has been applied or given up. An actor is kept until its result has been applied.

    `due` is `None` for the first transition.
    """
    agenda = instance.agenda
    agenda.transition_failures = agenda.transition_due = 0
    if due is not None and due.arrival is not None:
        agenda.inbox.popleft()
        if due.arrival.attempt is not None and (task := agenda.actors.get(due.event["token"])) and task.has_ended:
            del agenda.actors[due.event["token"]]


def transition_failed(
    instance: Instance[AnyTask], due: Due | None, is_retryable: bool, now: int
) -> Literal["retried", "dead_letter", "failed_for_good"]:
    """A guard, assignment or model has raised. `due` is `None` for the first transition."""
    agenda, policy = instance.agenda, instance.policy
    failures = agenda.transition_failures + 1
    if is_retryable and (delay := retry_delay(policy.retry, None, failures, policy.chance)) is not None:
        agenda.transition_failures, agenda.transition_due = failures, now + delay
        return "retried"
    agenda.transition_failures = agenda.transition_due = 0
    if due is None or not due.is_from_outside:
        return "failed_for_good"
    take_event(instance, due)
    return "dead_letter"


def record(instance: Instance[AnyTask], step: Step, index: int) -> None:
    """Queue the effects of the transition numbered `index`, whose snapshot the instance has by now."""
    queue, parent = instance.agenda.queue, instance.agenda.parent
    for position, effect in enumerate(step.effects):
        if not isinstance(effect, _TIMERS):
            queue.append(instance.new_task(f"{index}:{position}", effect))
            if parent is not None:
                inherit_settle(parent, effect)
    if parent is not None and not parent.is_told:
        queue_report(instance, f"{index}:report")


def inherit_settle(parent: Parent, effect: Work) -> None:
    if parent.settles and isinstance(effect, _ON_ACTORS):
        effect.settle = not getattr(effect, "detached", False)


# The end of an instance


def ending_of(instance: Instance[AnyTask]) -> Ending | None:
    ledger = instance.snapshot.ledger if instance.snapshot else None
    if instance.agenda.ending or ledger is None or ledger.status == "active":
        return instance.agenda.ending
    return Ending(ledger.status, ledger.output, ledger.error)


def queue_report(instance: Instance[AnyTask], id: str) -> None:
    """If a child has ended, its result goes to its parent after its last effect."""
    parent = instance.agenda.parent
    if parent is not None and (ending := ending_of(instance)):
        parent.is_told = True
        report = Command(parent.id, "report", ending.as_event(parent.actor, parent.token))
        instance.agenda.queue.append(instance.new_task(id, report))


def abandon(
    instance: Instance[AnyTask], ending: Ending, keeps_first: bool = False, settles: Collection[int] = ()
) -> None:
    """End with no transition. No queued effect runs, what is running is stopped, and a parent hears of `ending`.

    `keeps_first` is for a first effect that the host has begun and cannot take back. `settles` has the tokens of
    actors whose stop is to wait for them, as every stop does in a child that was invoked with `settle`.
    """
    agenda, policy, parent = instance.agenda, instance.policy, instance.agenda.parent
    dropped = [agenda.queue.popleft() for _ in range(len(agenda.queue))]
    if keeps_first:
        agenda.queue.append(dropped.pop(0))
    agenda.ending = ending
    stops = []
    for task in list(agenda.actors.values()):
        start = task.effect
        assert isinstance(start, StartActor)
        if task.stage == "failed":
            del agenda.actors[start.token]
        elif not task.has_ended and (policy.stops_detached or not start.detached):
            stops.append(StopActor(start.id, start.token, start.src))
    for token, child in agenda.children.items():
        if not (child.is_detached or child.is_stopped):
            stops.append(StopActor(child.actor, token, ""))
    for stop in stops:
        stop.settle = stop.token in settles or (parent is not None and parent.settles)
        agenda.queue.append(instance.new_task(f"stop:{stop.token}", stop))
    if parent is not None and (not parent.is_told or any(isinstance(each.effect, Command) for each in dropped)):
        queue_report(instance, "report")


def child_reported(instance: Instance[AnyTask], event: Event, now: int) -> None:
    """A child's result has come, or the host has found that the child is gone. The answer to a stop is no result."""
    child = instance.agenda.children.pop(event["token"], None)
    is_kept_if_late = instance.policy.keeps_late_results and event.get("error") != CHILD_STOPPED
    if child is not None and (not child.is_stopped or is_kept_if_late):
        instance.agenda.inbox.append(Arrival(event, now, attempt=0))


# The order of effects


# attempt  Make an attempt at the task once it is due. It is first in the queue, and keeps its turn until it succeeds.
# start    The task has joined the actors. Make an attempt at it whenever there is room.
# cancel   Interrupt the running attempt of the task, which is an actor.
# pass     A stop has had its turn, and nothing has to be done for it.
Order = Literal["attempt", "start", "cancel", "pass"]


def first_unblocked(instance: Instance[AnyTask]) -> AnyTask | None:
    """The first effect in the queue, unless it has to wait for an actor to settle."""
    agenda = instance.agenda
    while agenda.settling and not _holds_back(instance, agenda.settling[-1]):
        agenda.settling.pop()
    task = agenda.queue[0] if agenda.queue else None
    if task is None or not agenda.settling:
        return task
    # Stopping a function starts no work, so it goes ahead, and the items of a fan-out settle side by side.
    stops_function = isinstance(task.effect, StopActor) and not _may_be_running(instance, task.effect)
    return task if stops_function and not instance.policy.runs_ahead else None


def next_effect(instance: Instance[AnyTask]) -> tuple[Order, AnyTask] | None:
    """Give the next effect its turn, and say what the host has to do for it."""
    agenda, task = instance.agenda, first_unblocked(instance)
    if task is None or task.stage != "waiting":
        return None
    effect = task.effect
    if isinstance(effect, StartActor):
        if not instance.is_child(effect.src):
            agenda.actors[effect.token] = agenda.queue.popleft()
            return "start", task
        if instance.policy.tracks_children:
            id = child_id(instance.id, effect.id, effect.token)
            agenda.children[effect.token] = Child(id, effect.id, effect.detached)
    elif isinstance(effect, StopActor):
        if task.is_stopped or not _may_be_running(instance, effect):
            return _stop_function(instance, task, effect)
        if child := agenda.children.get(effect.token):
            child.is_stopped = True
    return "attempt", task


def can_follow(instance: Instance[AnyTask], before: Task, task: Task) -> bool:
    """Whether `next_effect` is sure to ask for an attempt at `task` as soon as the effect `before` it has succeeded."""
    if isinstance(before.effect, StopActor) and before.effect.settle:
        return False
    return not isinstance(task.effect, _ON_ACTORS) or instance.is_child(task.effect.src)


def receiver_of(instance: Instance[AnyTask], effect: Send | StopActor) -> str | None:
    """The id of the instance that a message is for, on a host that tracks children. `None` if it has no receiver."""
    if isinstance(effect, Send) and effect.to != "child":
        parent = instance.agenda.parent
        return effect.target if effect.to == "instance" else parent.id if parent else None
    child = instance.agenda.children.get(effect.token or 0)
    return child.id if child else None


def _may_be_running(instance: Instance[AnyTask], stop: StopActor) -> bool:
    """Whether the stop is for a child that has to be told."""
    return stop.token in instance.agenda.children if instance.policy.tracks_children else instance.is_child(stop.src)


def _stop_function(instance: Instance[AnyTask], task: AnyTask, stop: StopActor) -> tuple[Order, AnyTask]:
    task.is_stopped = True
    _pass_stop(instance, task, stop)
    if (actor := instance.agenda.actors.get(stop.token)) is None:
        return "pass", task
    actor.is_stopped = True
    drop_if_over(instance, actor)
    return ("cancel", actor) if actor.stage == "running" else ("pass", task)


def _pass_stop(instance: Instance[AnyTask], task: AnyTask, stop: StopActor) -> None:
    instance.agenda.queue.popleft()
    if stop.settle:
        task.stage = "ended"
        instance.agenda.settling.append(task)


def _holds_back(instance: Instance[AnyTask], task: Task) -> bool:
    assert isinstance(task.effect, StopActor)
    token, agenda = task.effect.token, instance.agenda
    if (actor := agenda.actors.get(token)) is not None:
        return not actor.has_ended
    return token in agenda.children if instance.policy.tracks_children else not task.is_stopped


# Attempts


# done             The effect has finished. An actor's result is in the inbox.
# waits            It is to be attempted again, and has not failed.
# retried          It has failed, and is to be attempted again at its `due`.
# gave_error       An actor has failed for the last time, and its error is in the inbox for the chart.
# dropped          It is an actor that nobody wants any more.
# failed_for_good  Nothing in the chart can handle its failure.
Verdict = Literal["done", "waits", "retried", "gave_error", "dropped", "failed_for_good"]


def is_wanted(instance: Instance[AnyTask], actor: Task) -> bool:
    """Whether an actor's result is still waited for."""
    start, snapshot = actor.effect, instance.snapshot
    assert isinstance(start, StartActor)
    if actor.is_stopped or start.detached or snapshot is None or not instance.policy.runs_ahead:
        return not actor.is_stopped
    current = snapshot.ledger.actors.get(snapshot.ledger.actor_id(start.id, start.token))
    return current is not None and current["token"] == start.token


def drop_if_over(instance: Instance[AnyTask], actor: Task) -> bool:
    """A stopped actor is not tried again. The result says whether it was dropped."""
    is_over = actor.was_tried and actor.stage == "waiting" and not is_wanted(instance, actor)
    if is_over and isinstance(actor.effect, StartActor):
        del instance.agenda.actors[actor.effect.token]
    return is_over


def attempt_began(task: Task) -> None:
    task.stage, task.attempts, task.due = "running", task.attempts + 1, 0


def attempt_ended(instance: Instance[AnyTask], task: AnyTask, outcome: AttemptOutcome, now: int) -> Verdict:
    """Say what follows from the end of an attempt at an actor, or at the first effect in the queue."""
    agenda, effect, kind = instance.agenda, task.effect, outcome.kind
    is_actor = isinstance(effect, StartActor) and agenda.actors.get(effect.token) is task
    task.stage = "waiting"
    if kind in ("unstarted", "cancelled"):
        if kind == "cancelled":
            task.was_tried = True
        else:
            task.attempts, task.due = task.attempts - 1, now + outcome.pause if outcome.pause else 0
        return "dropped" if is_actor and drop_if_over(instance, task) else "waits"
    if kind != "succeeded" and is_failure(task, outcome):
        return _attempt_failed(instance, task, is_actor, outcome, now)
    if is_actor and isinstance(effect, StartActor):
        task.error = None
        _end_actor(instance, task, done_event(effect.id, effect.token, outcome.output), None, now)
    elif isinstance(effect, StopActor):
        if kind == "no_receiver":
            task.is_stopped = True
            agenda.children.pop(effect.token, None)
        _pass_stop(instance, task, effect)
    else:
        agenda.queue.popleft()
    return "done"


def is_failure(task: Task, outcome: AttemptOutcome) -> bool:
    """Of an attempt that did not succeed. A relative may have ended, but an instance in the chart has to exist."""
    return outcome.kind != "no_receiver" or (isinstance(task.effect, Send) and task.effect.to == "instance")


def _attempt_failed(
    instance: Instance[AnyTask], task: AnyTask, is_actor: bool, outcome: AttemptOutcome, now: int
) -> Verdict:
    assert outcome.fault
    agenda, policy, effect, fault = instance.agenda, instance.policy, task.effect, outcome.fault
    task.error, task.was_tried = fault.error, True
    is_over = is_actor and not is_wanted(instance, task)
    if outcome.kind in ("failed", "no_receiver") and not is_over:
        overrides = effect.retry if isinstance(effect, Action | StartActor) else None
        if (delay := task.add_failure(outcome, policy.retry, overrides, policy.chance, now)) is not None:
            task.due = now + delay
            return "retried"
    else:
        task.failures += 1
    if not isinstance(effect, StartActor) or (outcome.kind == "unfit" and not is_over):
        task.stage = "failed"
        return "failed_for_good"
    if not is_actor:
        # A child that could not start is from here on like a function that failed.
        agenda.actors[effect.token] = agenda.queue.popleft()
        agenda.children.pop(effect.token, None)
    _end_actor(instance, task, effect.failed(fault.error), fault, now)
    return "gave_error"


def _end_actor(instance: Instance[AnyTask], task: Task, event: Event, fault: Fault | None, now: int) -> None:
    """It stays among the actors until its result is applied, since an operator may yet have a failure retried."""
    task.stage = "ended"
    if instance.policy.keeps_late_results or is_wanted(instance, task):
        result = Arrival(event, now, attempt=task.attempts, trace=task.trace, traceback=fault and fault.traceback)
        instance.agenda.inbox.append(result)
    else:
        del instance.agenda.actors[event["token"]]


def next_wake(instance: Instance[AnyTask], now: int) -> int | None:
    """The first time after `now` at which a timer or a retry is due."""
    due, first = next_transition(instance, now), first_unblocked(instance)
    tasks = (*instance.agenda.actors.values(), *([first] if first else ()))
    times = (due.at if due else 0, *(task.due for task in tasks if task.stage == "waiting"))
    return min((time for time in times if time > now), default=None)
