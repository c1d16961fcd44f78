"""Applying what waits for an instance: released events first, then timers and the inbox in the order of their times."""

import logging
from contextvars import Context
from typing import Any

from perdure.chart.data import Event
from perdure.chart.retry import delay_after
from perdure.core.effects import StopActor
from perdure.core.snapshot import next_timer
from perdure.core.step import Scratch
from perdure.durable.ids import child_id
from perdure.engine.run import Run, fault_of
from perdure.engine.tasks import Command, Work
from perdure.errors import DataError, TransitionError

# One busy instance must not make a commit long for all the others.
MAX_STEPS_A_COMMIT = 256


def next_due(run: Run) -> tuple[int, str, Event] | None:
    """When the next transition is due, where its event waits, and that event."""
    ledger, front = run.snapshot.ledger, run.agenda.inbox.front
    if not (ledger.timers or front or ledger.released is not None) or run.agenda.is_blocked:
        return None
    if release := run.snapshot.release:
        return run.now, "release", release
    timer = next_timer(run.snapshot)
    if timer and not (front and front[0]["at"] < timer[0]):
        return timer[0], "timer", timer[1]
    return front[0].get("due", run.now), "inbox", front[0]["event"]


def catch_up(run: Run, drain: bool, most: int | None = None) -> bool:
    """Apply what is due, the inbox only with `drain`. Say whether a new event could be applied now."""
    ledger = run.snapshot.ledger
    if not (ledger.timers or ledger.deferred or run.agenda.inbox.front):
        return not run.agenda.is_blocked
    # These transitions are not those of the sender whose request may have brought them about.
    sender, run.sender = run.sender, None
    try:
        return Context().run(_catch_up, run, drain, most)
    finally:
        run.sender = sender


def _catch_up(run: Run, drain: bool, most: int | None) -> bool:
    scratch: Scratch = {}
    for count in range(most or MAX_STEPS_A_COMMIT):
        found = next_due(run)
        if found is None or found[0] > run.now:
            return not (run.agenda.is_blocked or run.agenda.inbox.front)
        _, origin, event = found
        if not run.definition.decides or (origin == "inbox" and (not drain or (count and run.pages.budget.is_spent()))):
            return False
        if origin != "release":
            run.trace = run.agenda.inbox.front[0].get("trace") if origin == "inbox" else None
        if origin == "inbox" and "result" not in run.agenda.inbox.front[0]:
            _apply_queued(run, run.agenda.inbox.front[0])
            continue
        try:
            if origin == "inbox":
                _apply_result(run, run.agenda.inbox.front[0], scratch)
            else:
                run.record(run.step(event), event, {})
            if origin == "timer":
                run.measures.append(("lateness", run.now - found[0]))
        except (TransitionError, DataError) as error:
            set_aside(run, fault_of(error))
    return False


def set_aside(run: Run, fault: dict[str, Any]) -> None:
    """Give up on the next transition. A queued event becomes a dead letter, and anything else an incident."""
    due, ledger = next_due(run), run.snapshot.ledger
    assert due
    _, origin, event = due
    if origin == "inbox" and "result" not in run.agenda.inbox.front[0]:
        run.bury(event, run.agenda.inbox.pop(run.pages).get("id"), fault)
    else:
        name = ledger.deferred[ledger.released or 0]["type"] if origin == "release" else event["type"]
        run.agenda.holds.append(run.incident("transition", name, fault, origin=origin))


def _apply_queued(run: Run, item: dict[str, Any]) -> None:
    event, event_id = item["event"], item.get("id")
    try:
        accepted = run.accept(event) if "unchecked" in item else event
        run.record(run.step(accepted), accepted, {"id": event_id} if event_id else {})
        run.measures.append(("lag", run.now - item["at"]))
    except (TransitionError, DataError) as error:
        failures, policy = item.get("failures", 0) + 1, run.settings.retry
        if failures <= policy.max_retries and isinstance(error, TransitionError):
            item.update(failures=failures, due=run.now + delay_after(policy, failures, run.settings.chance()))
            run.measures.append(("retry", 1))
            message = "Event %r for instance %r will be retried: %r"
            run.log(logging.WARNING, message, event["type"], run.id, str(error), fault=fault_of(error))
        else:
            set_aside(run, fault_of(error))
    else:
        run.agenda.inbox.pop(run.pages)


def _apply_result(run: Run, item: dict[str, Any], scratch: Scratch) -> None:
    """`result` is the attempt that gave it, or 0 for a child's. A child that `escalates` waits to hear what follows."""
    agenda, event = run.agenda, item["event"]
    token = event["token"]
    task = agenda.actors.get(token)
    if item["result"] and not (task and task.ended and task.attempts == item["result"]):
        agenda.inbox.pop(run.pages)  # an operator had it retried meanwhile
        return
    step = run.step(event, scratch)
    actor = event["type"].split(".", 3)[3]
    child = child_id(run.id, actor, token)
    if step.ledger.status == "error" and run.snapshot.status == "active":
        more = {"token": token, "actor": actor, "event": event}
        if task:
            task.held = True
            more.update(effect=task.id, attempts=task.attempts)
        else:
            more.update(child=child, escalates="escalates" in item)
        ledger = run.snapshot.ledger
        fault = {"error": event["error"], "traceback": item.get("traceback")}
        incident = run.incident("actor", ledger.actors[ledger.actor_id(actor, token)]["src"], fault, **more)
        link = agenda.notes.get("parent")
        if link and not link["detached"]:
            # The child keeps its state until the parent has dealt with the failure, so a retry repeats no other work.
            incident["escalated"] = True
            run.escalate(event)
        agenda.holds.append(incident)
    else:
        run.record(step, event, {}, _failing(run, child, actor, token) if "escalates" in item else ())
        agenda.actors.pop(token)
    agenda.inbox.pop(run.pages)


def _failing(run: Run, child: str, id: str, token: int) -> list[Work]:
    """What ends a child whose failure the parent has dealt with. Its other actors may still be running."""
    ledger, fail = run.snapshot.ledger, Command(child, "fail")
    actor = ledger.actors.get(ledger.actor_id(id, token), {})
    settles = actor.get("token") == token and ("settle" in actor or run.is_settled)
    return [fail, StopActor(id, token, actor["src"], settle=True)] if settles else [fail]
