"""Finding the guard, assignment or delay that kills its process.

Such a function kills every worker that comes to it, and it is among the first work that each finds after its restart.
So a new worker leases the due transitions of its first poll before it takes them, and steady work costs no extra write.
An instance whose lease is lost goes on alone, one transition a commit, until the culprit has lost too many.
"""

import logging
from typing import NamedTuple

from perdure.engine import inbox
from perdure.engine.dispatch import MAX_LOST_LEASES, Hands, lease_lost
from perdure.engine.run import Run

NOTE = "transition_lease"


class TransitionLease(NamedTuple):
    name: str
    until: int
    losses: int
    # Losses count against one transition, so they are void once the instance has moved on.
    version: int


def lease_of(run: Run) -> TransitionLease | None:
    return TransitionLease(*run.agenda.notes[NOTE]) if NOTE in run.agenda.notes else None


def take(run: Run, hands: Hands, losses: int = 0) -> str:
    lease = TransitionLease(hands.new_lease(), run.now + run.settings.lease, losses, run.version)
    run.agenda.notes[NOTE] = list(lease)
    return lease.name


def release(run: Run) -> None:
    del run.agenda.notes[NOTE]


def go_on(run: Run, lease: TransitionLease, hands: Hands) -> str | None:
    """Take the transitions that this worker has leased. Returns the lease on the next, if one is needed."""
    release(run)
    inbox.catch_up(run, drain=True, most=1 if lease.losses else None)
    due = inbox.next_due(run)
    return take(run, hands, 1) if lease.losses and due is not None and due[0] <= run.now else None


def recover(run: Run, lease: TransitionLease, hands: Hands) -> str | None:
    """Take over a lease that has ended, or set the transition aside. Returns the new lease, if there is one."""
    losses = lease.losses + 1 if lease.version == run.version else 1
    run.measures.append(("lost lease", 1))
    run.log(logging.WARNING, "The lease on the next transition of instance %r was lost", run.id)
    if losses < MAX_LOST_LEASES:
        return take(run, hands, losses)
    release(run)
    inbox.set_aside(run, lease_lost(f"the worker was lost in {losses} attempts; a guard or assignment may kill it"))
    return None
