"""Giving a worker's slots, and the limits' permits, to the tasks of one instance."""

from perdure.core.effects import Action, Emit, StartActor, StopActor
from perdure.durable import rules
from perdure.durable.agenda import Command
from perdure.engine.instance import leases
from perdure.engine.instance.actors import Need
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.tasks import Lease, StoredTask, restore_scope
from perdure.engine.scheduling.needs import function_of, limit_keys, rank, waits_for_actors
from perdure.engine.scheduling.records import Capacity, Claim, Quota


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
    if claims and instance.is_ranked and (standing := rank(instance)):
        for claim in claims:
            claim.priority = standing.priority or 0
    return claims


def _first_job(instance: LoadedInstance) -> StoredTask | None:
    """Move past what needs no slot, to the first task in the queue that does."""
    agenda, front = instance.agenda, instance.agenda.queue.front
    is_usual = not (agenda.incidents or agenda.settling) and agenda.discarded_through is None
    if is_usual and front and front[0].effect.__class__ is Action:
        return front[0] if front[0].stage == "waiting" else None  # as the loop would find, in seven calls
    while not agenda.is_queue_held and (task := rules.first_unblocked(instance)) and task.stage == "waiting":
        if _is_void(instance, task):
            if not isinstance(task.effect, Command):
                instance.note_attempt(task, "discarded")
            agenda.queue.popleft()
        elif isinstance(task.effect, Emit) and not instance.settings.on_emit:
            agenda.queue.popleft()
        elif waits_for_actors(instance, task):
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


def _quota(instance: LoadedInstance, capacity: Capacity, function: str | None) -> Quota | None:
    """An instance that was picked for no function in particular may start any that has no limit."""
    if not capacity.quotas:
        return None
    own = capacity.quotas.get((instance.id, function))
    return own if own or function in instance.settings.bounds else capacity.quotas.get((instance.id, None))


def _may_start(
    instance: LoadedInstance, capacity: Capacity, function: str | None, is_recovered: bool, due: int
) -> bool:
    """Work under a limit starts only when a poll has picked it, so that none passes what is waiting."""
    settings = instance.settings
    if capacity.slots <= 0 or due > instance.now or (is_recovered and not capacity.takes_recovered):
        return False
    if settings.is_routed and not settings.runs(instance.machine, function):
        return False
    if capacity.quotas and (quota := _quota(instance, capacity, function)):
        return quota.left > 0
    return capacity.is_open and function not in settings.bounds


def _has_room(capacity: Capacity, function: str | None, limit_keys: str) -> bool:
    return capacity.permits is None or capacity.permits.room(function, limit_keys) > 0


def _claim(instance: LoadedInstance, task: StoredTask, later: list[StoredTask], capacity: Capacity) -> Claim | None:
    """The `later` tasks that are sure to follow share the lease, and so start without a commit in between."""
    settings, function, permit = instance.settings, function_of(task), None
    if not _may_start(instance, capacity, function, task.losses > 0, task.due):
        return None
    if function is not None and function in settings.bounds:
        if not _has_room(capacity, function, limit_keys(instance, task)):
            return None
        assert capacity.permits
        permit = capacity.permits.take(function, task.limit_keys, capacity.new_lease())
        instance.added += (("permits", row) for row in permit.rows(instance.id))
    tasks, lease = [task], permit.lease if permit else capacity.new_lease()
    for other in later if permit is None and not task.losses else ():
        if not _can_share_lease(instance, tasks[-1], other):
            break
        tasks.append(other)
    capacity.slots -= 1
    if capacity.quotas and (quota := _quota(instance, capacity, function)):
        quota.left -= 1
    capacity.takes_recovered = capacity.takes_recovered and not task.losses
    leases.begin(task, Lease(lease, instance.now + settings.lease, len(tasks), permit is not None))
    inherited = None
    for each in tasks:
        if each.scope is not None:
            restore_scope(each, instance.pages, instance.agenda.scopes)
        if isinstance(each.effect, Action):
            each.effect.input = instance.snapshot.ledger.input
        elif isinstance(each.effect, StartActor) and instance.is_ranked and instance.is_child(each.effect.src):
            inherited = inherited or rank(instance)
    row = instance.row
    return Claim(instance.id, row.execution, row.parent, instance.machine, lease, tasks, permit, inherited)


def _can_share_lease(instance: LoadedInstance, before: StoredTask, task: StoredTask) -> bool:
    settings = instance.settings
    if settings.bounds or settings.is_routed:
        function = function_of(task)
        if function in settings.bounds or not settings.runs(instance.machine, function):
            return False
    is_held_up = _is_void(instance, task) or waits_for_actors(instance, task)
    return not is_held_up and rules.can_follow(instance, before, task)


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

    def can_claim(need: Need) -> bool:
        may_start = _may_start(instance, capacity, need.function, need.is_recovered, need.due)
        return may_start and _has_room(capacity, need.function, need.limit_keys)

    for block, summary in list(actors.parked.items()):
        if capacity.slots <= 0 or (claims and instance.pages.budget.bytes_left <= 0):
            break
        if not unclaimable.issuperset(summary.needs):
            if any(map(can_claim, summary.needs)):
                claims += _claim_actors(instance, actors.load(block), capacity)
            else:
                unclaimable.update(summary.needs)
    return claims
