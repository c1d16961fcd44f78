"""How a worker's commit takes the transitions that are due: at once, or under a lease if they may kill it."""

from collections.abc import Sequence

from perdure.durable.rules import Due
from perdure.engine.commit.requests import Request, Visit
from perdure.engine.instance import transition_leases, transitions
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.scheduling.records import Capacity


def take_due(
    instance: LoadedInstance,
    due: Due,
    requests: Sequence[Request],
    capacity: Capacity,
    most: int | None,
    is_untried: bool,
) -> str | None:
    """If the transitions are only leased for now, return that lease. They always are when a chart `is_untried`."""
    lease = instance.agenda.transition_lease
    if lease is None:
        if is_untried:
            return transition_leases.take(instance, capacity.new_lease)
        is_risky = requests and transition_leases.may_kill(instance.machine)
        transitions.catch_up(instance, True, most, spare=sum(it.has_queued for it in requests) if is_risky else 0)
        return None
    visits = [each for each in requests if isinstance(each, Visit) and each.lease]
    if any(each.lease == lease.name for each in visits):
        return transition_leases.go_on(instance, lease, capacity.new_lease)
    if lease.losses and (took := max((each.took for each in visits), default=0)):
        # This worker was taken for dead, but has survived the transition. It is only slow.
        return transition_leases.take(instance, capacity.new_lease, longer_by=int(2000 * took))
    if lease.until <= instance.now and capacity.takes_recovered:
        capacity.takes_recovered = False
        return transition_leases.recover(instance, lease, due, capacity.new_lease)
    return None
