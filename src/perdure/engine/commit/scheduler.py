"""Where the next job is chosen: which instances a poll takes, and which of their tasks are claimed.

The rules say whose turn it is within an instance. This module gives out a worker's slots and the named limits' permits,
and leaves each row in the lane or at the time where a later poll will find it.
"""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field
from functools import lru_cache

from perdure.core.effects import Action, Emit, StopActor
from perdure.core.machine import Machine
from perdure.durable import rules
from perdure.durable.agenda import Command
from perdure.engine.instance import leases
from perdure.engine.instance.actors import Need
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.rows import Plan
from perdure.engine.instance.tasks import Lease, StoredTask, restore_scope
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session
from perdure.engine.store.rows import PAGE_BYTES, Lane, Row

MAX_POLLED = 500
_MIN_POLLED = 32


@dataclass(slots=True)
class Poll:
    """Where a worker's survey saw work: definitions with something due, and lanes with effects that wait."""

    definitions: list[str]
    lanes: list[Lane]
    # The definitions that this process has not polled before. Their due transitions are leased before they are taken.
    untried: Collection[str] = ()
    # The instances that this process is dealing with in other commits.
    excluded: Collection[str] = ()
    progress: int = 0


@dataclass(slots=True)
class Capacity:
    """What a worker can take on in one commit. `renewed` has the leases that it is to renew."""

    count_slots: Callable[[], int]
    new_lease: Callable[[], str]
    renewed: Container[str]
    takes_recovered: bool
    permits: dict[str, int] = field(default_factory=dict)
    slots: int = 0


@dataclass(slots=True)
class Claim:
    """Tasks of one instance that run one after another under one lease. `limit` names the permit that it holds."""

    instance: str
    execution: str
    parent: str | None
    machine: Machine
    lease: str
    tasks: list[StoredTask]
    limit: str | None
    is_unwanted: bool = False


def choose_rows(session: Session, poll: Poll, capacity: Capacity, settings: Settings) -> dict[str, Row]:
    """The instances that have waited longest for a slot, and then those with something due, by id."""
    capacity.slots = capacity.count_slots()
    size, extra = PAGE_BYTES // max(len(poll.lanes) + len(poll.definitions), 1), len(poll.excluded)
    waiting: list[Row] = []
    for lane in poll.lanes if capacity.slots else ():
        room = min(capacity.slots, MAX_POLLED, int(capacity.takes_recovered) if lane.is_recovered else MAX_POLLED)
        if lane.limit is not None and lane.limit in settings.limits:
            if lane.limit not in capacity.permits:
                capacity.permits[lane.limit] = settings.limits[lane.limit] - session.permits(lane.limit)
            room = min(room, capacity.permits[lane.limit])
        if room > 0:
            waiting += session.ready(lane, room + extra, size)
    rows = sorted(waiting, key=lambda row: row.ready_at or 0)
    if poll.definitions:
        now = settings.now(session)
        # Taking more than there are slots left for would cost each of their effects one more write to be claimed.
        share = max(min(capacity.slots - len(waiting), MAX_POLLED) // len(poll.definitions), _MIN_POLLED)
        due = [row for each in poll.definitions for row in session.due(each, now, share + extra, size)]
        rows += sorted(due, key=lambda row: row.wake_at or 0)
    return {row.id: row for row in rows if row.id not in poll.excluded}


def claim_tasks(instance: LoadedInstance, capacity: Capacity) -> list[Claim]:
    """Renew and recover an instance's leases, and claim what can start."""
    agenda, claims = instance.agenda, []
    for task in leases.leased_tasks(instance):
        assert task.lease
        if task.lease.name in capacity.renewed:
            leases.renew(instance, task.lease)
        elif task.lease.until <= instance.now:
            leases.expire(instance, task, task.lease)
    if agenda.is_paused:
        return []
    first = _first_job(instance)
    if first and (claim := _claim(instance, first, agenda.queue.front[1:], capacity)):
        claims.append(claim)
    if agenda.actors.loaded:
        claims += _claim_actors(instance, list(agenda.actors.loaded.values()), capacity)
    if agenda.actors.parked:
        claims += _claim_parked(instance, capacity)
    return claims


def _first_job(instance: LoadedInstance) -> StoredTask | None:
    """Move past what needs no slot, to the first task in the queue that does."""
    agenda, front = instance.agenda, instance.agenda.queue.front
    is_usual = not (agenda.incidents or agenda.settling) and agenda.discarded_through is None
    if is_usual and front and front[0].effect.__class__ is Action:
        return front[0] if front[0].stage == "waiting" else None  # as the loop would find, in seven calls
    while not agenda.is_queue_held and (task := rules.first_unblocked(instance)) and task.stage == "waiting":
        if _is_void(instance, task) or (isinstance(task.effect, Emit) and not instance.settings.on_emit):
            agenda.queue.popleft()
        elif _waits_for_actors(instance, task):
            break
        elif (turn := rules.next_effect(instance)) and turn[0] == "attempt":
            return task
    return None


def _is_void(instance: LoadedInstance, task: StoredTask) -> bool:
    """Whether an operator has discarded the task, or has dealt with the failure that it would escalate."""
    effect, agenda = task.effect, instance.agenda
    if isinstance(effect, Command):
        return effect.verb == "escalate" and not any(each.is_escalated for each in agenda.incidents)
    if agenda.discarded_through is None or isinstance(effect, StopActor):
        return False
    return int(task.id.partition(":")[0]) <= agenda.discarded_through


def _waits_for_actors(instance: LoadedInstance, task: StoredTask) -> bool:
    return isinstance(task.effect, Command) and task.effect.verb == "settled" and instance.agenda.actors.has_attached()


def _can_claim(instance: LoadedInstance, capacity: Capacity, name: str, is_recovered: bool, due: int) -> bool:
    if capacity.slots <= 0 or due > instance.now or (is_recovered and not capacity.takes_recovered):
        return False
    return name not in instance.settings.limits or capacity.permits.get(name, 0) > 0


def _claim(instance: LoadedInstance, task: StoredTask, later: list[StoredTask], capacity: Capacity) -> Claim | None:
    """The `later` tasks that are sure to follow share the lease, and so start without a commit in between."""
    limits, name = instance.settings.limits, task.name
    if not _can_claim(instance, capacity, name, task.losses > 0, task.due):
        return None
    tasks, lease, limit = [task], capacity.new_lease(), name if name in limits else None
    if limit is not None:
        capacity.permits[limit] -= 1
        instance.added.append(("permits", (instance.id, lease, limit)))
    for other in later if limit is None and not task.losses else ():
        is_held_up = _is_void(instance, other) or _waits_for_actors(instance, other) or other.name in limits
        if is_held_up or not rules.can_follow(instance, tasks[-1], other):
            break
        tasks.append(other)
    capacity.slots -= 1
    capacity.takes_recovered = capacity.takes_recovered and not task.losses
    leases.begin(task, Lease(lease, instance.now + instance.settings.lease, len(tasks), limit is not None))
    for each in tasks:
        if each.scope is not None:
            restore_scope(each, instance.pages, instance.agenda.scopes)
        if isinstance(each.effect, Action):
            each.effect.input = instance.snapshot.ledger.input
    return Claim(instance.id, instance.row.execution, instance.row.parent, instance.machine, lease, tasks, limit)


def _claim_actors(instance: LoadedInstance, tasks: list[StoredTask], capacity: Capacity) -> list[Claim]:
    claims = []
    for task in tasks:
        is_waiting = task.stage == "waiting" and not rules.drop_if_over(instance, task)
        if is_waiting and (claim := _claim(instance, task, [], capacity)):
            claim.is_unwanted = not rules.is_wanted(instance, task)
            claims.append(claim)
    return claims


def _claim_parked(instance: LoadedInstance, capacity: Capacity) -> list[Claim]:
    actors, claims, unclaimable = instance.agenda.actors, list[Claim](), set[Need]()
    for block, summary in list(actors.parked.items()):
        if capacity.slots <= 0 or (claims and instance.pages.budget.bytes_left <= 0):
            break
        if not unclaimable.issuperset(summary.needs):
            if any(_can_claim(instance, capacity, *need) for need in summary.needs):
                claims += _claim_actors(instance, actors.load(block), capacity)
            else:
                unclaimable.update(summary.needs)
    return claims


def plan(instance: LoadedInstance, due: int | None, has_claimed: bool) -> Plan:
    """Work out when and why a worker has to come back. `due` is the time of the next transition."""
    agenda, now = instance.agenda, instance.now
    if not (agenda.actors.loaded or agenda.actors.parked or agenda.sequences or agenda.transition_lease):
        # Nearly every commit is of one of these two kinds, and they skip what is about a tenth of an event's cost.
        if not agenda.has_effects:
            return Plan(due)
        if agenda.queue.front and (lease := agenda.queue.front[0].lease):
            return Plan(lease.until if due is None else min(due, lease.until), None, None, lease.until)
    ends = [task.lease.until for task in leases.leased_tasks(instance) if task.lease]
    if agenda.transition_lease and agenda.transition_lease.until > now:
        due = agenda.transition_lease.until
        ends.append(due)
    wakes, lanes = ends[:] if due is None else [due, *ends], []
    if agenda.sequences:
        wakes += [each.deadline for each in agenda.sequences.values() if each.deadline is not None]
    for name, is_recovered, time in _needs(instance):
        if time > now:
            wakes.append(time)
        else:
            lanes.append(_lane(instance.hash, is_recovered, name if name in instance.settings.limits else None))
    ready_at = now if has_claimed or instance.row.ready_at is None else instance.row.ready_at
    lane = min(lanes) if lanes else None
    return Plan(min(wakes) if wakes else None, lane, ready_at if lanes else None, min(ends) if ends else None)


@lru_cache(maxsize=1000)
def _lane(definition: str, is_recovered: bool, limit: str | None) -> str:
    return Lane(definition, is_recovered, limit).text


def _needs(instance: LoadedInstance) -> list[tuple[str, bool, int]]:
    """What waits to be claimed, as `Need` has it. An actor that is no longer wanted is due at once, to be dropped."""
    agenda, first = instance.agenda, rules.first_unblocked(instance)
    needs: list[tuple[str, bool, int]] = []
    if agenda.is_paused:
        return needs
    if first and first.stage == "waiting" and not (agenda.is_queue_held or _waits_for_actors(instance, first)):
        needs.append((first.name, first.losses > 0, first.due))
    if agenda.actors.parked:
        needs += {need for summary in agenda.actors.parked.values() for need in summary.needs}
    for task in agenda.actors.loaded.values():
        if task.stage == "waiting":
            due = task.due if task.due and rules.is_wanted(instance, task) else 0
            needs.append((task.name, task.losses > 0, due))
    return needs
