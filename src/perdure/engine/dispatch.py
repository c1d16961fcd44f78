"""An instance's effects: whose turn it is, the lease under which it runs, and what follows from its end."""

import logging
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.chart.retry import delay_after, overridden
from perdure.core.effects import Action, Emit, StartActor, StopActor
from perdure.core.machine import Machine
from perdure.engine import ordering
from perdure.engine.actors import Need, is_waiting
from perdure.engine.run import Run
from perdure.engine.store.base import Change
from perdure.engine.tasks import Command, Task, restore_scope

MAX_LOST_LEASES = 5
# Marks in a lane's name, after the definition: its work has lost a lease, or needs a permit of the name that follows.
RECOVERED, LIMITED = "!", "="

# `unfit` is a failure that no retry or `onError` can mend; `later` waits for a child to settle. `unstarted`
# gives the task back, with the milliseconds for which it is to wait as its value.
Verdict = Literal["done", "failed", "refused", "unfit", "later", "unstarted", "cancelled"]


@dataclass(slots=True)
class Claim:
    """Tasks of one instance that run one after another under one lease."""

    instance: str
    execution: str
    parent: str | None
    machine: Machine
    lease: str
    tasks: list[Task]
    unwanted: bool = False


@dataclass(slots=True)
class Hands:
    """What a worker can take on in one commit."""

    count_slots: Callable[[], int]
    new_lease: Callable[[], str]
    running: Container[str]
    takes_recovered: bool
    permits: dict[str, int] = field(default_factory=dict)
    slots: int = 0


def is_wanted(run: Run, task: Task) -> bool:
    start = task.effect
    assert isinstance(start, StartActor)
    if task.stopped or start.detached:
        return not task.stopped
    ledger = run.snapshot.ledger
    return bool(ledger.actors.get(ledger.actor_id(start.id, start.token), {}).get("token") == start.token)


def leased(run: Run, lease: str) -> Task | None:
    front = run.agenda.line.front
    if front and front[0].lease == lease:
        return front[0]
    return next((task for task in run.agenda.actors.loaded.values() if task.lease == lease), None)


def _release(run: Run, task: Task) -> None:
    if task.has_permit:
        run.removed.append(("permits", (run.id, task.lease)))
    task.lease, task.until, task.span, task.has_permit = None, 0, 0, False


def finish(run: Run, lease: str, task_id: str, token: int | None, verdict: Verdict, value: Any) -> None:
    """Record the end of an attempt, if its lease still stands. `token` is an actor's; `value` an output or a fault."""
    front = run.agenda.line.front
    task = run.agenda.actors.loaded.get(token) if token is not None else front[0] if front else None
    if task is None or task.lease != lease or task.id != task_id:
        run.log(logging.WARNING, "Effect %s of instance %r ended after its lease was lost", task_id, run.id)
        return
    until, span = task.until, task.span
    _release(run, task)
    if verdict == "done" and token is None:
        run.agenda.line.pop(run.pages)
        if span > 1:
            following = front[0]
            following.lease, following.until, following.span, following.attempts = lease, until, span - 1, 1
    elif verdict == "done":
        assert isinstance(task.effect, StartActor)
        task.error = None
        _end_actor(run, task, task.effect.done(value), None)
    elif verdict == "later":
        task.ended = True
    elif verdict == "unstarted":
        task.attempts, task.due = task.attempts - 1, run.now + value if value else 0
    elif verdict == "cancelled":
        run.agenda.actors.pop(token or 0)
    else:
        _fail(run, task, token is not None, verdict, value)


def _end_actor(run: Run, task: Task, event: dict[str, Any], trace: str | None) -> None:
    task.ended = True
    item = {"event": event, "at": run.now, "result": task.attempts}
    if task.trace:
        item["trace"] = task.trace
    run.agenda.inbox.append({**item, "traceback": trace} if trace else item)


def _fail(run: Run, task: Task, is_actor: bool, verdict: Verdict, fault: dict[str, Any]) -> None:
    effect, error = task.effect, fault["error"]
    task.failures, task.error = task.failures + 1, error
    policy = overridden(run.settings.retry, getattr(effect, "retry", None))
    is_over = is_actor and not is_wanted(run, task)
    again = verdict == "failed" and task.failures <= policy.max_retries and not is_over
    if again or (isinstance(effect, StartActor) and (verdict != "unfit" or is_over)):
        message = "Attempt %d of %r for instance %r failed with %r: %r" + ("; it will be retried" if again else "")
        arguments = (task.attempts, task.name, run.id, error["type"], error["message"])
        run.log(logging.WARNING, message, *arguments, fault=fault)
        if again:
            run.measures.append(("retry", 1))
            task.due = run.now + delay_after(policy, task.failures, run.settings.chance())
        elif isinstance(effect, StartActor) and is_actor:
            _end_actor(run, task, effect.failed(error), fault["traceback"])
        elif isinstance(effect, StartActor):
            # A child that could not start is from here on like a function that failed.
            run.agenda.actors.add(run.agenda.line.pop(run.pages))
            _end_actor(run, task, effect.failed(error), fault["traceback"])
    else:
        _hold(run, task, is_actor, fault)


def _hold(run: Run, task: Task, is_actor: bool, fault: dict[str, Any]) -> None:
    task.held = True
    more: dict[str, Any] = {"effect": task.id, "attempts": task.attempts}
    if is_actor and isinstance(task.effect, StartActor):
        kind = "actor"
        more.update(token=task.effect.token, actor=task.effect.id)
    else:
        kind = "action" if isinstance(task.effect, Action) else "message"
    run.agenda.holds.append(run.incident(kind, task.name, fault, **more))


def renew(run: Run, task: Task) -> None:
    if task.until - run.now < run.settings.lease * 2 // 3:
        task.until = run.now + run.settings.lease


def _check_lease(run: Run, task: Task, is_actor: bool, hands: Hands) -> None:
    if task.lease in hands.running:
        renew(run, task)
    elif task.until <= run.now:
        _release(run, task)
        task.losses += 1
        run.measures.append(("lost lease", 1))
        run.log(logging.WARNING, "The lease on %r for instance %r was lost", task.name, run.id)
        if task.losses >= MAX_LOST_LEASES:
            message = f"the worker was lost in {task.losses} attempts, so the outcome is unknown; the work may kill it"
            _hold(run, task, is_actor, lease_lost(message))


def lease_lost(message: str) -> dict[str, Any]:
    return {"error": {"type": "LeaseLostError", "message": message, "data": None}, "traceback": None}


def _is_settling(run: Run, effect: Any) -> bool:
    if isinstance(effect, Command) and effect.verb == "settled":
        return run.agenda.actors.has_attached()
    actor = run.agenda.actors.get(effect.token) if isinstance(effect, StopActor) and effect.settle else None
    return actor is not None and not actor.ended


def _is_discarded(run: Run, task: Task) -> bool:
    """Children are still stopped, and a parent is still told."""
    through = run.agenda.notes.get("discarded", -1)
    return int(task.id.partition(":")[0]) <= through and not isinstance(task.effect, StopActor | Command)


def _is_outdated(run: Run, effect: Any) -> bool:
    """A failure that an operator dealt with before the parent could be told."""
    is_escalation = isinstance(effect, Command) and effect.verb == "escalate"
    return is_escalation and not any("escalated" in hold for hold in run.agenda.holds)


def _first_job(run: Run) -> Task | None:
    """Move past what needs no slot, to the first task in line that does."""
    agenda = run.agenda
    while agenda.line.front and not (agenda.holds and agenda.is_line_held):
        task = agenda.line.front[0]
        effect = task.effect
        if task.lease:
            return None
        if effect.__class__ is Action and "discarded" not in agenda.notes:
            return task
        if ("discarded" in agenda.notes and _is_discarded(run, task)) or _is_outdated(run, effect):
            pass
        elif isinstance(effect, Action):
            return task
        elif isinstance(effect, StartActor) and not run.machine.child(effect.src):
            agenda.actors.add(task)
        elif isinstance(effect, StopActor) and not run.machine.child(effect.src):
            if actor := agenda.actors.get(effect.token):
                actor.stopped = True
                _drop_if_over(run, effect.token, actor)
            if _is_settling(run, effect):
                return None
        elif isinstance(effect, StopActor) and task.stopped:
            pass
        elif not isinstance(effect, Emit) or run.settings.on_emit:
            return None if task.ended or _is_settling(run, effect) else task
        agenda.line.pop(run.pages)
    return None


def _drop_if_over(run: Run, token: int, task: Task) -> bool:
    """A stopped actor is not retried. But a start that was committed is attempted, so it stays until one has ended."""
    is_over = task.failures > 0 and is_waiting(task) and not is_wanted(run, task)
    if is_over:
        run.agenda.actors.pop(token)
    return is_over


def _may_follow(run: Run, task: Task) -> bool:
    """Whether a task can share the lease of the one before it, and so start without a commit in between."""
    effect = task.effect
    if "discarded" in run.agenda.notes or _is_outdated(run, effect) or _is_settling(run, effect):
        return False
    if isinstance(effect, StartActor | StopActor) and not run.machine.child(effect.src):
        return False
    return not run.settings.limits or task.name not in run.settings.limits


def _can_claim(run: Run, hands: Hands, name: str, is_recovered: bool, due: int) -> bool:
    if hands.slots <= 0 or due > run.now or (is_recovered and not hands.takes_recovered):
        return False
    return name not in run.settings.limits or hands.permits.get(name, 0) > 0


def _claim(run: Run, task: Task, others: list[Task], hands: Hands) -> Claim | None:
    if not _can_claim(run, hands, task.name, task.losses > 0, task.due):
        return None
    name = task.name if run.settings.limits and task.name in run.settings.limits else None
    tasks, lease = [task], hands.new_lease()
    if name is not None:
        hands.permits[name] -= 1
        task.has_permit = True
        run.added.append(("permits", (run.id, lease, name)))
    elif not task.losses:
        for other in others:
            if not _may_follow(run, other):
                break
            tasks.append(other)
    hands.slots -= 1
    hands.takes_recovered = hands.takes_recovered and not task.losses
    task.attempts += 1
    task.lease, task.until, task.span, task.due = lease, run.now + run.settings.lease, len(tasks), 0
    for each in tasks:
        if each.scope is not None:
            restore_scope(each, run.pages, run.agenda.scopes)
        if isinstance(each.effect, Action):
            each.effect.input = run.snapshot.ledger.input
    return Claim(run.id, run.row.execution, run.row.parent, run.machine, lease, tasks)


def dispatch(run: Run, hands: Hands) -> list[Claim]:
    """Renew and recover leases, and claim what can start."""
    agenda, claims = run.agenda, []
    if agenda.line.front and agenda.line.front[0].lease:
        _check_lease(run, agenda.line.front[0], False, hands)
    for token, task in list(agenda.actors.loaded.items()) if agenda.actors.loaded else ():
        if task.lease:
            _check_lease(run, task, True, hands)
        _drop_if_over(run, token, task)
    if agenda.notes and "paused" in agenda.notes:
        return []
    first = _first_job(run)
    if first and (claim := _claim(run, first, agenda.line.front[1:], hands)):
        claims.append(claim)
    if agenda.actors.loaded:
        claims += _claim_actors(run, list(agenda.actors.loaded.values()), hands)
    if agenda.actors.parked:
        claims += _claim_parked(run, hands)
    return claims


def _claim_parked(run: Run, hands: Hands) -> list[Claim]:
    actors, claims, unclaimable = run.agenda.actors, list[Claim](), set[Need]()
    for block, summary in list(actors.parked.items()):
        if hands.slots <= 0 or (claims and run.pages.budget.bytes_left <= 0):
            break
        if not unclaimable.issuperset(summary.needs):
            if any(_can_claim(run, hands, *need) for need in summary.needs):
                claims += _claim_actors(run, actors.load(block), hands)
            else:
                unclaimable.update(summary.needs)
    return claims


def _claim_actors(run: Run, tasks: list[Task], hands: Hands) -> list[Claim]:
    claims = []
    for task in filter(is_waiting, tasks):
        assert isinstance(task.effect, StartActor)
        if not _drop_if_over(run, task.effect.token, task) and (claim := _claim(run, task, [], hands)):
            claim.unwanted = not is_wanted(run, task)
            claims.append(claim)
    return claims


def _lane(run: Run, name: str, is_recovered: bool) -> str:
    return (RECOVERED if is_recovered else "") + (LIMITED + name if name in run.settings.limits else "")


def conclude(run: Run, due: int | None, until: int | None, has_claimed: bool) -> Change | None:
    """Work out when and why a worker has to come back, and give what to write.

    `due` is for the next transition, and `until` is the end of the lease on it, if there is one.
    """
    agenda, now = run.agenda, run.now
    if not (agenda.line.front or agenda.actors or agenda.notes):
        return run.change(due, None, None, None)
    wakes = [] if due is None else [due]
    if agenda.notes and "sequences" in agenda.notes:
        wakes += ordering.gap_deadlines(run)
    tasks = []
    if agenda.line.front:
        first = agenda.line.front[0]
        if first.lease or not (agenda.is_line_held or _is_settling(run, first.effect)):
            tasks.append(first)
    lane = None
    for task in (*tasks, *agenda.actors.loaded.values()):
        if task.lease:
            wakes.append(task.until)
            until = min(until or task.until, task.until)
        elif "paused" in agenda.notes:
            pass
        elif task.due > now:
            is_over = isinstance(task.effect, StartActor) and task.effect.token in agenda.actors.loaded
            wakes.append(now if is_over and not is_wanted(run, task) else task.due)
        elif not (task.ended or task.held) or (task.stopped and isinstance(task.effect, StopActor)):
            needs = _lane(run, task.name, task.losses > 0)
            lane = needs if lane is None else min(lane, needs)
    if agenda.actors.parked and "paused" not in agenda.notes:
        for need in {need for summary in agenda.actors.parked.values() for need in summary.needs}:
            if need.due > now:
                wakes.append(need.due)
            else:
                needs = _lane(run, need.name, need.is_recovered)
                lane = needs if lane is None else min(lane, needs)
    if lane is None:
        return run.change(min(wakes) if wakes else None, None, None, until)
    ready_at = now if has_claimed or run.row.ready_at is None else run.row.ready_at
    return run.change(min(wakes) if wakes else None, run.hash + lane, ready_at, until)
