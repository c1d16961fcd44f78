"""Applying the timers, results and queued events that are due. The rules say which is next."""

import logging
from contextvars import Context

from perdure.core.effects import StopActor, error_event
from perdure.core.step import Scratch
from perdure.durable import rules
from perdure.durable.agenda import Arrival, Command
from perdure.durable.attempts import Fault
from perdure.durable.ids import child_id
from perdure.durable.rules import Due
from perdure.engine.instance.faults import fault_of
from perdure.engine.instance.journal import Detail
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.store.errors import ConnectionLostError
from perdure.errors import DataError, KeyTakenError, TransitionError

# One busy instance must not make a commit long for all the others.
MAX_STEPS_A_COMMIT = 256


def next_due(instance: LoadedInstance) -> Due | None:
    ledger, agenda = instance.snapshot.ledger, instance.agenda
    if not (ledger.timers or agenda.inbox.front or ledger.released is not None) or agenda.is_blocked:
        return None
    return rules.next_transition(instance, instance.now)


def catch_up(instance: LoadedInstance, drain: bool, most: int | None = None, spare: int = 0) -> bool:
    """Apply what is due: the inbox only with `drain`, and then not its last `spare` events.

    The result says whether a new event could be applied now.
    """
    if instance.new_keys:
        instance.take_held_events()
    if next_due(instance) is None:
        return not instance.agenda.is_blocked
    # These transitions are not those of the sender whose request may have brought them about.
    sender, instance.sender = instance.sender, None
    try:
        return Context().run(_catch_up, instance, drain, most, spare)
    finally:
        instance.sender = sender


def _catch_up(instance: LoadedInstance, drain: bool, most: int | None, spare: int) -> bool:
    agenda, scratch = instance.agenda, Scratch()
    for count in range(most or MAX_STEPS_A_COMMIT):
        due = next_due(instance)
        if due is None or due.at > instance.now:
            return not (agenda.inbox.front or agenda.is_blocked)
        is_out_of_turn = due.arrival is not None and (
            not drain or (spare and len(agenda.inbox) <= spare) or (count and instance.pages.budget.is_spent())
        )
        if is_out_of_turn or not instance.definition.decides:
            return False
        if due.origin != "release":
            instance.trace = due.arrival.trace if due.arrival else None
        try:
            _apply(instance, due, scratch)
        except (TransitionError, DataError, KeyTakenError) as error:
            # The instance cannot go on without one of its own events, so an operator hears of that at once.
            retried = TransitionError if due.is_from_outside else ConnectionLostError
            fail(instance, due, fault_of(error), isinstance(error, retried))
        if instance.new_keys:
            instance.take_held_events()
    return False


def fail(instance: LoadedInstance, due: Due, fault: Fault, is_retryable: bool = False) -> None:
    """Have a transition retried, or else make its event a dead letter or an incident."""
    verdict, ledger = rules.transition_failed(instance, due, is_retryable, instance.now), instance.snapshot.ledger
    if verdict == "retried":
        instance.measures.append(("retry", 1))
        message = "Event %r for instance %r will be retried: %r"
        instance.log(logging.WARNING, message, due.event["type"], instance.id, fault.error["message"], fault=fault)
    elif verdict == "dead_letter":
        instance.add_dead_letter(due.event, due.arrival.id if due.arrival else None, fault)
    else:
        event = ledger.deferred[ledger.released or 0] if due.origin == "release" else due.event
        instance.new_incident("transition", event["type"], fault).origin = due.origin


def _apply(instance: LoadedInstance, due: Due, scratch: Scratch) -> None:
    arrival = due.arrival
    if arrival is None:
        instance.record(instance.step(due.event), due.event, Detail())
        if due.origin == "timer":
            instance.measures.append(("lateness", instance.now - due.at))
    elif arrival.attempt is None:
        event = arrival.event if arrival.is_checked else instance.accept(arrival.event)
        instance.record(instance.step(event), event, Detail(arrival.id))
        instance.measures.append(("lag", instance.now - arrival.at))
    elif not _apply_result(instance, arrival, scratch):
        instance.agenda.inbox.popleft()
        return
    rules.take_event(instance, due)


def _apply_result(instance: LoadedInstance, result: Arrival, scratch: Scratch) -> bool:
    """The result is false if the actor has to be kept, because it is being retried or has an incident."""
    event, token = result.event, result.event["token"]
    task = instance.agenda.actors.get(token)
    if result.attempt and not (task and task.has_ended and task.attempts == result.attempt):
        return False
    step, actor = instance.step(event, scratch), event["type"].split(".", 3)[3]
    if step.ledger.status == "error" and instance.snapshot.status == "active":
        _hold_unhandled(instance, result, actor, task)
        return False
    instance.record(step, event, Detail(), _ending_child(instance, actor, token) if result.child_waits else ())
    return True


def _hold_unhandled(instance: LoadedInstance, result: Arrival, actor: str, task: StoredTask | None) -> None:
    """An error that the chart does not handle would end the instance. It keeps its state, and has an incident."""
    event, ledger, parent = result.event, instance.snapshot.ledger, instance.agenda.parent
    src = ledger.actors[ledger.actor_id(actor, event["token"])]["src"]
    incident = instance.new_incident("actor", src, Fault(event["error"], result.traceback))
    incident.actor, incident.token, incident.event = actor, event["token"], event
    if task:
        task.stage, incident.effect_id, incident.attempts = "unhandled", task.id, task.attempts
    else:
        incident.child, incident.child_waits = child_id(instance.id, actor, event["token"]), result.child_waits
    if parent and not parent.is_detached:
        incident.is_escalated = True
        escalate(instance, event["error"])


def escalate(instance: LoadedInstance, error: dict[str, object]) -> None:
    """Tell the parent of a failure. The child keeps its state meanwhile, so that a retry repeats no other work."""
    parent = instance.agenda.parent
    assert parent
    instance.command(parent.id, "escalate", error_event(parent.actor, parent.token, error))


def _ending_child(instance: LoadedInstance, id: str, token: int) -> list[StoredTask]:
    """What ends a child whose failure the parent has dealt with. Its other actors may still be running."""
    ledger, parent, index = instance.snapshot.ledger, instance.agenda.parent, instance.version
    tasks = [StoredTask(f"{index}:fail", Command(child_id(instance.id, id, token), "fail"))]
    actor = ledger.actors.get(ledger.actor_id(id, token), {})
    if actor.get("token") == token and ("settle" in actor or (parent and parent.settles)):
        tasks.append(StoredTask(f"{index}:settle", StopActor(id, token, actor["src"], settle=True)))
    return tasks
