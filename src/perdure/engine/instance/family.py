"""What an instance does with a command from its parent or child.

report    The child has ended, with the result in the event.
escalate  The child has an unhandled failure, and keeps its state until the parent says `retry` or `fail`.
stop      The child is to stop.
settle    The child is to stop, and to answer `settled` once none of its actors is running.
"""

from perdure.chart.data import Event
from perdure.core.effects import StopActor
from perdure.core.snapshot import STOP
from perdure.durable.agenda import Arrival, Verb
from perdure.durable.ids import child_id
from perdure.engine.instance import incidents, transitions
from perdure.engine.instance.loaded import LoadedInstance


def obey(instance: LoadedInstance, verb: Verb, event: Event | None) -> None:
    if event is None:
        _obey_parent(instance, verb)
    elif verb == "settled":
        for task in (*instance.agenda.settling, *instance.agenda.queue.front):
            stop = task.effect
            if isinstance(stop, StopActor) and event["child"] == child_id(instance.id, stop.id, stop.token):
                task.is_stopped = True
    else:
        _take_result(instance, event, child_waits=verb == "escalate")


def _take_result(instance: LoadedInstance, event: Event, child_waits: bool) -> None:
    agenda = instance.agenda
    incident = next((each for each in agenda.incidents if each.token == event["token"]), None)
    if incident is None:
        agenda.inbox.append(Arrival(event, instance.now, attempt=0, child_waits=child_waits, trace=instance.trace))
    else:
        # An operator has mended the child itself, which ends the parent's incident too.
        agenda.incidents.remove(incident)
        incidents.put_result_first(instance, event, child_waits)


def _obey_parent(instance: LoadedInstance, verb: Verb) -> None:
    agenda = instance.agenda
    escalated = next((each for each in agenda.incidents if each.is_escalated), None)
    if verb == "retry":
        if escalated and (escalated.child is None or escalated.child_waits):
            incidents.retry(instance)
        elif escalated:
            # Its own child has ended and cannot be retried, so the failure stands.
            incidents.add_entry(instance, "retry", escalated)
            transitions.escalate(instance, escalated.fault.error)
        return
    failure = escalated if verb == "fail" else None
    agenda.parent = None
    if failure and failure.child and failure.child_waits:
        instance.command(failure.child, "fail")
    incidents.stop(instance, failure.event if failure and failure.event else {"type": STOP})
    if verb == "settle":
        for task in (*agenda.queue.front, *agenda.queue.tail):
            if isinstance(task.effect, StopActor) and not task.lease:
                task.effect.settle = True
        instance.command(instance.row.parent or "", "settled", {"child": instance.id})
