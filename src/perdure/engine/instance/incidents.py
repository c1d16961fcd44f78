"""What an operator does to an instance that cannot go on by itself: retry, skip or cancel."""

from dataclasses import replace
from typing import Any

from perdure.chart.data import Event, brief, dumps
from perdure.core.effects import StartActor, done_event
from perdure.core.snapshot import STOP, Snapshot, next_timer
from perdure.core.step import Step
from perdure.durable.agenda import Arrival
from perdure.durable.attempts import Fault
from perdure.durable.ids import child_id
from perdure.engine.instance import edits, ordering
from perdure.engine.instance.agenda import OpenIncident
from perdure.engine.instance.codec import present
from perdure.engine.instance.journal import Detail
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.tasks import StoredTask
from perdure.errors import DataError, KeyTakenError, TransitionError, UsageError


def _current(instance: LoadedInstance) -> OpenIncident:
    if instance.agenda.incident is None:
        raise UsageError(f"instance {instance.id!r} has no incident")
    return instance.agenda.incident


def add_entry(instance: LoadedInstance, verb: str, incident: OpenIncident, has_checkpoint: bool = False) -> None:
    """Record in the journal what was done about an incident."""
    about = {"kind": incident.kind, "name": incident.name}
    about |= present(effect=incident.effect_id, error=incident.fault.error, event=incident.event)
    instance.add_entry("operator", dumps({"type": f"perdure.{verb}", "incident": about}), Detail(), has_checkpoint)


def _reset(task: StoredTask) -> None:
    task.stage, task.was_tried = "waiting", False
    task.failures = task.postponements = task.losses = task.due = 0


def retry(instance: LoadedInstance) -> None:
    """Give everything that is held a fresh set of attempts, under the keys it had."""
    agenda, first = instance.agenda, _current(instance)
    for incident in agenda.incidents:
        if incident.child and not incident.child_waits:
            fix = f"skip or cancel {instance.id!r}"
            raise UsageError(f"the child {incident.child!r} has ended and cannot be retried; {fix}")
    if first.kind == "gap":
        ordering.wait_again(instance, first.name)
    incidents, agenda.incidents = agenda.incidents, []
    for incident in incidents or [first]:
        add_entry(instance, "retry", incident)
        if incident.child:
            instance.command(incident.child, "retry")
            _retry_sibling_children(instance, incident)
        elif incident.token is not None:
            _retry_functions(instance, incident, incident.token)
        elif incident.effect_id:
            _reset(agenda.queue[0])


def _fan_of(instance: LoadedInstance, incident: OpenIncident) -> dict[int, str]:
    """Items of one fan-out tend to fail for one reason, so those whose failures wait behind this one go with it."""
    ledger = instance.snapshot.ledger
    fan = ledger.actors.get(ledger.actor_id(incident.actor, incident.token), {}).get("fan")
    return {it["token"]: it.get("was", id) for id, it in ledger.actors.items() if fan and it.get("fan") == fan}


def _retry_sibling_children(instance: LoadedInstance, incident: OpenIncident) -> None:
    fan, inbox = _fan_of(instance, incident), instance.agenda.inbox
    for arrival in inbox.take_all() if fan else ():
        event = arrival.event
        if arrival.child_waits and "error" in event and event["token"] in fan:
            add_entry(instance, "retry", replace(incident, event=event, fault=Fault(event["error"])))
            instance.command(child_id(instance.id, fan[event["token"]], event["token"]), "retry")
        else:
            inbox.append(arrival)


def _retry_functions(instance: LoadedInstance, incident: OpenIncident, held: int) -> None:
    actors = instance.agenda.actors
    for token in dict.fromkeys([held, *_fan_of(instance, incident)]):
        task = actors.get(token)
        if task and (token == held or (task.has_ended and task.error)):
            _reset(task)
            if isinstance(task.effect, StartActor) and instance.is_child(task.effect.src):
                del actors[token]  # a child that could not start has to take its turn again
                instance.agenda.queue.append(task)


def skip(instance: LoadedInstance, output: Any) -> None:
    """Go on without what failed. An actor counts as done, with `output`."""
    agenda, incident = instance.agenda, _current(instance)
    is_dropped = incident.kind == "transition" and (incident.origin != "inbox" or output is None)
    if incident.kind == "gap":
        ordering.skip_gap(instance, incident.name)
    elif is_dropped:
        _skip_transition(instance, incident)
    elif incident.kind == "transition":
        _replace_result(instance, incident, output)
    elif incident.token is not None:
        result = _checked_result(instance, incident.actor, incident.token, output)
        if task := agenda.actors.get(incident.token):
            instance.note_attempt(task, "skipped")
        del agenda.actors[incident.token]
        put_result_first(instance, result, incident.child_waits)
    elif incident.effect_id:
        instance.note_attempt(agenda.queue[0], "skipped")
        agenda.queue.popleft()
    if incident.kind != "gap":
        del agenda.incidents[0]
    add_entry(instance, "skip", incident, has_checkpoint=is_dropped)


def _is_stuck(before: Snapshot, step: Step) -> bool:
    """Whether a step leaves the instance where it was, with no event, timer or actor that could ever move it."""
    after, ledger = step.snapshot, step.snapshot.ledger
    has_actors = any("detached" not in each for each in ledger.actors.values())
    can_move = after.accepts or ledger.timers or has_actors or ledger.released is not None
    return after.status == "active" and after.state == before.state and not can_move


def _checked_result(instance: LoadedInstance, actor: str, token: int, output: Any) -> Event:
    """An actor's result, once its transition has been tried out. A process that lacks the guards cannot try it."""
    result = done_event(actor, token, output)
    if instance.definition.decides and instance.snapshot.status == "active":
        refused = f"the chart cannot take {brief(output)} as the output of {actor!r}, so nothing was skipped"
        try:
            step = instance.step(result)
            instance.keys_taken_by(step.snapshot)
        except (TransitionError, DataError, KeyTakenError) as error:
            raise DataError(f"{refused}: {error}") from error
        has_on_done = any(result["type"] in state.on for state in instance.snapshot.configuration.states)
        if has_on_done and step.outcome != "late" and not step.effects and _is_stuck(instance.snapshot, step):
            raise DataError(f"{refused}: no onDone would be taken, and the instance would have nothing to wait for")
    return result


def _actor_of(result: Event) -> str:
    return str(result["type"].split(".", 3)[3])


def _replace_result(instance: LoadedInstance, incident: OpenIncident, output: Any) -> None:
    """Put an operator's output in place of a result that the chart could not take."""
    agenda, arrival = instance.agenda, instance.agenda.inbox[0]
    result = _checked_result(instance, _actor_of(arrival.event), arrival.event["token"], output)
    incident.event = agenda.inbox.popleft().event
    del agenda.actors[result["token"]]
    put_result_first(instance, result, arrival.child_waits)


def put_result_first(instance: LoadedInstance, event: Event, child_waits: bool) -> None:
    """The result takes the place of the failure, which came before all that waits."""
    agenda = instance.agenda
    agenda.inbox.front.insert(0, Arrival(event, 0, attempt=0, child_waits=child_waits, trace=instance.trace))
    agenda.transition_failures = agenda.transition_due = 0


def _skip_transition(instance: LoadedInstance, incident: OpenIncident) -> None:
    """Drop the timer, result or deferred event that cannot be applied. One item's result takes its fan-out along."""
    step = edits.draft(instance, instance.snapshot, "perdure.skip")
    ledger = step.own()
    if incident.origin == "release":
        position = ledger.released or 0
        instance.add_dead_letter(ledger.deferred.pop(position), None, incident.fault)
        ledger.released = position if position < len(ledger.deferred) else None
    elif incident.origin == "timer" and (timer := next_timer(instance.snapshot)):
        del ledger.timers[timer[1]["type"]]
    else:
        event = instance.agenda.inbox[0].event
        id = ledger.actor_id(_actor_of(event), event["token"])
        step.stop(ledger.actors[id].get("fan", id))
        _refuse_if_stuck(instance, step)
        incident.event = instance.agenda.inbox.popleft().event
        del instance.agenda.actors[event["token"]]
    ledger.seal()
    instance.snapshot = step.snapshot
    edits.queue_effects(instance, step)


def _refuse_if_stuck(instance: LoadedInstance, step: Step) -> None:
    if _is_stuck(instance.snapshot, step):
        raise UsageError(
            f"without this transition instance {instance.id!r} would have nothing to wait for, and stay active for "
            "ever; skip it with an output that the chart can take, retry it, or cancel the instance"
        )


def cancel(instance: LoadedInstance) -> None:
    """Stop at once. Committed effects still run, unless an incident holds them: then they are discarded."""
    agenda, incident = instance.agenda, instance.agenda.incident
    if agenda.is_queue_held and incident:
        agenda.discarded_through = instance.version - 1
        if agenda.queue and agenda.queue[0].stage == "failed":
            instance.note_attempt(agenda.queue[0], "discarded")
            agenda.queue.popleft()
        add_entry(instance, "cancel", incident)
    agenda.incidents = [each for each in agenda.incidents if each.kind == "actor"]
    stop(instance, {"type": STOP})


def stop(instance: LoadedInstance, event: Event) -> None:
    """A failed action stays an incident: it was committed, and whether to give it up is for an operator to say."""
    agenda = instance.agenda
    for incident in agenda.incidents:
        if incident.token is not None:
            del agenda.actors[incident.token]
    agenda.incidents = [each for each in agenda.incidents if each.kind in ("action", "message")]
    agenda.is_paused = False
    if instance.snapshot.status == "active":
        instance.record(instance.step(event), event, Detail())
