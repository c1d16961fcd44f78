"""Filing what an instance waits for, so that a later poll finds it.

An instance's row has room for one time and one lane, which is all that most need. What does not fit there goes to the
table `waits`: further lanes, work with limit keys, and all the work of an instance that has a tenant or a priority.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from perdure.engine.instance import leases
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.rows import Plan
from perdure.engine.scheduling.needs import function_of, needs, rank
from perdure.engine.scheduling.records import Claim
from perdure.engine.store import flows
from perdure.engine.store.rows import Lane

# A fan-out whose items have more limit keys than this waits for the first so many at a time.
MAX_KEYS = 16


class _Wait(NamedTuple):
    """`due` is 0 for work that can start. `was_served` says whether this commit has started other work of its lane."""

    due: int
    lane: Lane
    limit_keys: str = ""
    was_served: bool = False


def plan(instance: LoadedInstance, due: int | None, claims: Sequence[Claim]) -> Plan:
    """Work out when and why a worker has to come back. `due` is the time of the next transition."""
    agenda, now, row = instance.agenda, instance.now, instance.row
    has_actors = agenda.actors.loaded or agenda.actors.parked
    has_order = agenda.sequences or agenda.windows
    if not (has_actors or has_order or agenda.transition_lease or agenda.waits or instance.is_ranked):
        # Nearly every commit is of one of these two kinds, and they skip what is about a tenth of an event's cost.
        if not agenda.has_effects:
            return Plan(due)
        if agenda.queue.front and (lease := agenda.queue.front[0].lease):
            return Plan(lease.until if due is None else min(due, lease.until), None, None, lease.until)
    ends = [task.lease.until for task in leases.leased_tasks(instance) if task.lease]
    if agenda.transition_lease and agenda.transition_lease.until > now:
        due = agenda.transition_lease.until
        ends.append(due)
    wakes, lanes, waits = ends[:], set[Lane](), list[_Wait]()
    if has_order:
        wakes += [each.until for waiting in agenda.windows.values() for each in waiting]
        wakes += [each.deadline for each in agenda.sequences.values() if each.deadline is not None]
    found = needs(instance)
    standing = rank(instance) if instance.is_ranked and (found or due is not None) else None
    priority, served = (standing and standing.priority) or 0, {function_of(claim.tasks[0]) for claim in claims}
    if due is not None and standing:
        lane = Lane(instance.hash, False, None, "transitions", priority)
        waits.append(_Wait(due, lane, was_served=instance.version != row.version))
    elif due is not None:
        wakes.append(due)
    for function, is_recovered, time, limit_keys in found:
        if standing or limit_keys:
            lane = Lane(instance.hash, is_recovered, function, "keyed" if limit_keys else "effects", priority)
            waits.append(_Wait(time, lane, limit_keys, function in served))
        elif time > now:
            wakes.append(time)
        else:
            lanes.add(Lane(instance.hash, is_recovered, function))
    in_order = sorted(lanes, key=_text)
    waits += (_Wait(0, it._replace(kind="effects"), was_served=it.function in served) for it in in_order[1:])
    if waits or agenda.waits:
        _file(instance, waits, standing and standing.tenant)
    if in_order:
        own_lane, ready_at = _text(in_order[0]), now if claims or row.lane is None else row.ready_at
    else:
        own_lane, ready_at = None, min(agenda.waits.values()) if agenda.waits else None
    return Plan(min(wakes) if wakes else None, own_lane, ready_at, min(ends) if ends else None)


@lru_cache(maxsize=1000)
def _text(lane: Lane) -> str:
    return lane.text


def _file(instance: LoadedInstance, waits: list[_Wait], tenant: str | None) -> None:
    """Write only what has changed. Work keeps its place until its lane has had a turn, and then goes to the back."""
    stored, now = instance.agenda.waits or {}, instance.now
    filed: dict[str, int] = {}
    keys: dict[Lane, set[str]] = {}
    for due, lane, limit_keys, was_served in sorted(waits, key=lambda wait: wait.due):
        known = keys.setdefault(lane, set())
        if limit_keys in known or len(known) >= MAX_KEYS:
            continue
        known.add(limit_keys)
        flow = flows.flow_of(lane, tenant, limit_keys)
        before = stored.get(flow)
        if due <= now:
            due = before if before is not None and before <= now and not was_served else now
        filed[flow] = due
        if due != before:
            instance.added.append(("waits", (instance.id, flow, _text(lane), due)))
    instance.removed += (("waits", (instance.id, flow)) for flow in stored if flow not in filed)
    instance.agenda.waits = dict(sorted(filed.items())) or None
