"""The lease under which an attempt runs: only its holder can end the attempt, and another takes over if it runs out."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from perdure.core.effects import Action, StartActor, StopActor
from perdure.durable import rules
from perdure.durable.attempts import AttemptOutcome, Fault
from perdure.engine.instance import notes
from perdure.engine.instance.agenda import StoredAgenda
from perdure.engine.instance.faults import own_fault
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.tasks import Lease, StoredTask
from perdure.engine.limits import parts_of

MAX_LOST_LEASES = 5
# In milliseconds: the longest that one failure holds other work back, in case its `retry_after` is wrong.
MAX_HOLD = 3_600_000


class AttemptReport(NamedTuple):
    """The end of an attempt, as `finish` takes it."""

    lease: str
    task_id: str
    token: int | None
    outcome: AttemptOutcome
    duration: int


def leased_tasks(instance: LoadedInstance) -> list[StoredTask]:
    front, actors = instance.agenda.queue.front, instance.agenda.actors.loaded
    leased = front[:1] if front and front[0].lease else []
    return leased + [task for task in actors.values() if task.lease] if actors else leased


def task_under(instance: LoadedInstance, lease: str, task_id: str) -> StoredTask | None:
    """The task, if that lease still covers it. The end of an earlier task under the lease may be yet to come."""
    for first in leased_tasks(instance):
        if first.lease and first.lease.name == lease:
            covered = instance.agenda.queue.front[: first.lease.span] if first.lease.span > 1 else [first]
            return next((task for task in covered if task.id == task_id), None)
    return None


def begin(task: StoredTask, lease: Lease) -> None:
    task.lease = lease
    rules.attempt_began(task)


def renew(instance: LoadedInstance, lease: Lease) -> None:
    if lease.until - instance.now < instance.settings.lease * 2 // 3:
        lease.until = instance.now + instance.settings.lease


def _release(instance: LoadedInstance, task: StoredTask, lease: Lease) -> None:
    if lease.has_permit:
        instance.removed += (("permits", (instance.id, lease.name + it)) for it in ("", *parts_of(task.limit_keys)))
    task.lease = None


def _hold_rates(instance: LoadedInstance, task: StoredTask, pause: int) -> None:
    """Where a rate is for each key, what one key was told is no reason to stop the others."""
    rates = [(bound, bound.part_in(task.limit_keys)) for bound in instance.settings.bounds.get(task.name, ())]
    known = [(bound, part) for bound, part in rates if bound.interval and part is not None]
    until, narrowest = (instance.now + min(pause, MAX_HOLD)) * 1000, [each for each in known if each[1]] or known
    instance.held_rates = [*instance.held_rates, *((bound.hold_name(part), until) for bound, part in narrowest)]


def finish(
    instance: LoadedInstance, name: str, task_id: str, token: int | None, outcome: AttemptOutcome, duration: int
) -> None:
    """Record the end of an attempt, if the lease `name` still stands. `token` is that of an invoked function."""
    queue = instance.agenda.queue
    task = instance.agenda.actors.loaded.get(token) if token is not None else queue.front[0] if queue.front else None
    if task is None or (lease := task.lease) is None or lease.name != name or task.id != task_id:
        instance.log(logging.WARNING, "Effect %s of instance %r ended after its lease was lost", task_id, instance.id)
        return
    _release(instance, task, lease)
    if outcome.retry_after and lease.has_permit:
        _hold_rates(instance, task, outcome.retry_after.pause(instance.now))
    if _is_notable(task, outcome, duration):
        _note(instance, task, outcome, duration)
    verdict = rules.attempt_ended(instance, task, outcome, instance.now)
    if outcome.kind == "succeeded" and lease.span > 1:
        begin(queue[0], Lease(name, lease.until, lease.span - 1))
    elif verdict == "failed_for_good" and outcome.fault:
        _open_incident(instance, task, outcome.fault)
    elif verdict in ("retried", "gave_error") and outcome.fault:
        message, error = "Attempt %d of %r for instance %r failed with %r: %r", outcome.fault.error
        if verdict == "retried":
            message += "; it will be retried"
            instance.measures.append(("retry", 1))
        arguments = (task.attempts, task.name, instance.id, error["type"], error["message"])
        instance.log(logging.WARNING, message, *arguments, fault=outcome.fault)


def leaves_nothing(agenda: StoredAgenda, reports: Sequence[AttemptReport]) -> bool:
    """Whether all that `finish` would do with these reports is to empty the agenda."""
    front = agenda.queue.front
    if len(front) != len(reports) or (lease := front[0].lease) is None or lease.has_permit or lease.span < len(front):
        return False
    for task, (name, task_id, token, outcome, duration) in zip(front, reports, strict=True):
        if name != lease.name or task_id != task.id or token is not None or task.effect.__class__ is StopActor:
            return False
        if _is_notable(task, outcome, duration) or (task.attempts and not task.lease):
            return False
    return agenda.has_only_front


def _is_notable(task: StoredTask, outcome: AttemptOutcome, duration: int) -> bool:
    is_plain = outcome.kind == "succeeded" and task.attempts <= 1 and duration < notes.SLOW
    return not is_plain or task.steps > 0 or task.reported is not None


def _note(instance: LoadedInstance, task: StoredTask, outcome: AttemptOutcome, duration: int) -> None:
    if outcome.kind in ("succeeded", "cancelled"):
        instance.note_attempt(task, "succeeded" if outcome.kind == "succeeded" else "cancelled", duration)
    elif outcome.kind != "unstarted" and rules.is_failure(task, outcome):
        instance.note_attempt(task, "failed", duration, outcome.fault)


def expire(instance: LoadedInstance, task: StoredTask, lease: Lease) -> None:
    """A lost lease costs no retry, since the work may have succeeded."""
    _release(instance, task, lease)
    task.stage, task.losses = "waiting", task.losses + 1
    instance.note_attempt(task, "lost")
    instance.measures.append(("lost lease", 1))
    instance.log(logging.WARNING, "The lease on %r for instance %r was lost", task.name, instance.id)
    if task.losses >= MAX_LOST_LEASES:
        message = f"the worker was lost in {task.losses} attempts, so the outcome is unknown; the work may kill it"
        task.stage = "failed"
        _open_incident(instance, task, own_fault("LeaseLostError", message))


def _open_incident(instance: LoadedInstance, task: StoredTask, fault: Fault) -> None:
    effect = task.effect
    if isinstance(effect, StartActor) and instance.agenda.actors.loaded.get(effect.token) is task:
        incident = instance.new_incident("actor", task.name, fault)
        incident.actor, incident.token = effect.id, effect.token
    else:
        incident = instance.new_incident("action" if isinstance(effect, Action) else "message", task.name, fault)
    incident.effect_id, incident.attempts = task.id, task.attempts
