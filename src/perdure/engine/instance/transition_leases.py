"""Finding the guard, assignment or delay that kills its process.

Such a function kills every worker that comes to it, and it is among the first work that each finds after its restart.
So a new worker leases the due transitions of its first poll before it takes them, and steady work costs no extra write.
That needs the event to be stored already, so a queued event that may meet such a function waits for the next commit.
An instance whose lease is lost goes on alone, one transition a commit, until the culprit has lost too many.
"""

import logging
from collections.abc import Callable

from perdure.core.machine import Machine
from perdure.durable.rules import Due
from perdure.engine.instance import transitions
from perdure.engine.instance.agenda import TransitionLease
from perdure.engine.instance.faults import own_fault
from perdure.engine.instance.leases import MAX_LOST_LEASES
from perdure.engine.instance.loaded import LoadedInstance


def may_kill(machine: Machine) -> bool:
    return machine.program.compiled.has_deciding_functions


def take(instance: LoadedInstance, new_name: Callable[[], str], losses: int = 0, longer_by: int = 0) -> str:
    lease = TransitionLease(new_name(), instance.now + instance.settings.lease + longer_by, losses, instance.version)
    instance.agenda.transition_lease = lease
    return lease.name


def go_on(instance: LoadedInstance, lease: TransitionLease, new_name: Callable[[], str]) -> str | None:
    """Take the transitions that this worker has leased. Returns the lease on the next, if one is needed."""
    instance.agenda.transition_lease = None
    transitions.catch_up(instance, drain=True, most=1 if lease.losses or instance.is_ranked else None)
    due = transitions.next_due(instance)
    return take(instance, new_name, 1) if lease.losses and due is not None and due.at <= instance.now else None


def recover(instance: LoadedInstance, lease: TransitionLease, due: Due, new_name: Callable[[], str]) -> str | None:
    """Take over a lease that has ended, or give the transition up. Returns the new lease, if there is one."""
    losses = lease.losses + 1 if lease.version == instance.version else 1
    instance.measures.append(("lost lease", 1))
    instance.log(logging.WARNING, "The lease on the next transition of instance %r was lost", instance.id)
    if losses < MAX_LOST_LEASES:
        return take(instance, new_name, losses)
    instance.agenda.transition_lease = None
    message = f"the worker was lost in {losses} attempts; a guard or assignment may kill it"
    transitions.fail(instance, due, own_fault("LeaseLostError", message))
    return None
