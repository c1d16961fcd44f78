"""What an operator, or a parent, does to an instance that cannot go on by itself."""

from typing import Any

from perdure.chart.data import Event, dumps
from perdure.core.effects import StartActor, StopActor, done_event
from perdure.core.snapshot import STOP, next_timer
from perdure.durable.ids import child_id
from perdure.engine import changes, ordering
from perdure.engine.run import Run
from perdure.engine.tasks import Task, Verb
from perdure.errors import UsageError


def _incident(run: Run) -> dict[str, Any]:
    incident = run.agenda.incident
    if incident is None:
        raise UsageError(f"instance {run.id!r} has no incident")
    return incident


def _note(run: Run, verb: str, incident: dict[str, Any], checkpoint: bool = False) -> None:
    about = {key: incident[key] for key in ("kind", "name", "effect", "error", "event") if key in incident}
    run.journal("operator", dumps({"type": f"perdure.{verb}", "incident": about}), {}, checkpoint)


def _rearm(task: Task) -> None:
    task.failures = task.losses = task.due = 0
    task.held = task.ended = False


def retry(run: Run) -> None:
    """Give everything that is held a fresh set of attempts, under the keys it had."""
    agenda, incident = run.agenda, _incident(run)
    for hold in agenda.holds:
        if "child" in hold and not hold["escalates"]:
            raise UsageError(f"the child {hold['child']!r} has ended and cannot be retried; skip or cancel {run.id!r}")
    if incident["kind"] == "gap":
        ordering.wait_again(run, incident["name"])
    holds, agenda.holds = agenda.holds, []
    for hold in holds or [incident]:
        _note(run, "retry", hold)
        if "child" in hold:
            run.command(hold["child"], "retry")
            _retry_siblings(run, hold)
        elif hold["kind"] == "actor":
            _retry_actor(run, hold)
        elif "effect" in hold:
            _rearm(agenda.line.front[0])


def _fan_of(run: Run, hold: dict[str, Any]) -> dict[int, str]:
    """Items of one fan-out tend to fail for one reason, so those whose failures wait behind this one go with it."""
    live = run.snapshot.ledger.actors
    fan = live.get(run.snapshot.ledger.actor_id(hold["actor"], hold["token"]), {}).get("fan")
    return {
        each["token"]: each.get("was", id) for id, each in live.items() if fan is not None and each.get("fan") == fan
    }


def _retry_siblings(run: Run, hold: dict[str, Any]) -> None:
    fan, inbox = _fan_of(run, hold), run.agenda.inbox
    for item in [inbox.pop(run.pages) for _ in range(len(inbox))] if fan else ():
        event = item["event"]
        if "escalates" in item and "error" in event and event["token"] in fan:
            _note(run, "retry", {**hold, "event": event, "error": event["error"]})
            run.command(child_id(run.id, fan[event["token"]], event["token"]), "retry")
        else:
            inbox.append(item)


def _retry_actor(run: Run, hold: dict[str, Any]) -> None:
    actors = run.agenda.actors
    siblings = [actors.get(token) for token in _fan_of(run, hold)]
    held = actors.get(hold["token"])
    assert held
    for task in [held, *(each for each in siblings if each and each is not held and each.ended and each.error)]:
        _rearm(task)
        if isinstance(task.effect, StartActor) and run.machine.child(task.effect.src):
            actors.pop(task.effect.token)
            run.agenda.line.append(task)


def skip(run: Run, output: Any) -> None:
    """Go on without what failed. An actor counts as done, with `output`."""
    agenda, incident = run.agenda, _incident(run)
    if incident["kind"] == "gap":
        ordering.skip_gap(run, incident["name"])
    else:
        del agenda.holds[0]
    if incident["kind"] == "transition":
        _skip_transition(run, incident)
    elif incident["kind"] == "actor":
        agenda.actors.pop(incident["token"])
        _put_result_first(run, done_event(incident["actor"], incident["token"], output), incident.get("escalates"))
    elif "effect" in incident:
        agenda.line.pop(run.pages)
    _note(run, "skip", incident, checkpoint=incident["kind"] == "transition")


def _result(run: Run, event: Event, escalates: Any) -> dict[str, Any]:
    item = {"event": event, "at": run.now, "result": 0, "trace": run.trace}
    return {**item, "escalates": True} if escalates else item


def _put_result_first(run: Run, event: Event, escalates: Any) -> None:
    run.agenda.inbox.front.insert(0, {**_result(run, event, escalates), "at": 0})


def _skip_transition(run: Run, incident: dict[str, Any]) -> None:
    """Drop the timer, result or deferred event that cannot be applied. One item's result takes its fan-out along."""
    step = changes.draft(run, run.snapshot, "perdure.skip")
    ledger = step.own()
    if incident["origin"] == "release":
        position = ledger.released or 0
        run.bury(ledger.deferred.pop(position), None, {key: incident[key] for key in ("error", "traceback")})
        ledger.released = position if position < len(ledger.deferred) else None
    elif incident["origin"] == "timer" and (timer := next_timer(run.snapshot)):
        del ledger.timers[timer[1]["type"]]
    else:
        incident["event"] = event = run.agenda.inbox.pop(run.pages)["event"]
        run.agenda.actors.pop(event["token"])
        id = ledger.actor_id(event["type"].split(".", 3)[3], event["token"])
        step.stop(ledger.actors[id].get("fan", id))
    ledger.seal()
    run.snapshot = step.snapshot
    changes.line_up(run, step)


def cancel(run: Run) -> None:
    """Stop at once. Committed effects still run, unless an incident holds them: then they are discarded."""
    agenda, incident = run.agenda, run.agenda.incident
    if agenda.is_line_held and incident:
        agenda.notes["discarded"] = run.version - 1
        if agenda.line.front and agenda.line.front[0].held:
            agenda.line.pop(run.pages)
        _note(run, "cancel", incident)
    agenda.holds = [hold for hold in agenda.holds if hold["kind"] == "actor"]
    _stop(run, {"type": STOP})


def _stop(run: Run, event: Event) -> None:
    """A failed action stays an incident: it was committed, and whether to give it up is for an operator to say."""
    agenda = run.agenda
    for hold in agenda.holds:
        if hold["kind"] == "actor":
            agenda.actors.pop(hold["token"])
    agenda.holds = [hold for hold in agenda.holds if hold["kind"] in ("action", "message")]
    agenda.notes.pop("paused", None)
    if run.snapshot.status == "active":
        run.record(run.step(event), event, {})


def obey(run: Run, verb: Verb, event: Event | None) -> None:
    """Carry out a command from the instance's parent or child."""
    agenda = run.agenda
    escalated = next((hold for hold in agenda.holds if "escalated" in hold), None)
    if verb == "settled" and event is not None:
        for task in agenda.line.front:
            if isinstance(task.effect, StopActor) and event["child"] == child_id(
                run.id, task.effect.id, task.effect.token
            ):
                task.stopped = True
    elif event is not None:
        waiting = [hold for hold in agenda.holds if hold.get("token") == event["token"]]
        if waiting:
            # An operator mended the child itself, which settles the parent's incident too.
            agenda.holds.remove(waiting[0])
            _put_result_first(run, event, verb == "escalate")
        else:
            agenda.inbox.append(_result(run, event, verb == "escalate"))
    elif verb == "retry":
        if escalated and escalated.get("escalates", True):
            retry(run)
        elif escalated:
            _note(run, "retry", escalated)
            run.escalate(escalated["event"])
    else:
        agenda.notes.pop("parent", None)
        if verb == "fail" and escalated and escalated.get("escalates"):
            run.command(escalated["child"], "fail")
        _stop(run, escalated["event"] if verb == "fail" and escalated else {"type": STOP})
        if verb == "settle":
            for task in (*agenda.line.front, *agenda.line.tail):
                if isinstance(task.effect, StopActor) and not task.lease:
                    task.effect.settle = True
            run.command(run.row.parent or "", "settled", {"child": run.id})
