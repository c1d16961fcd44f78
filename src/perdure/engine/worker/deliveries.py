"""Effects that are messages to other instances, as the requests that deliver them."""

from perdure.core.effects import Send, StartActor, StopActor
from perdure.durable.agenda import Command, Parent, Task, Work
from perdure.durable.attempts import AttemptOutcome
from perdure.durable.ids import child_id, digest
from perdure.engine.commit.requests import NewInstance, Request, SendCommand, SendEvent, Start
from perdure.engine.instance.faults import fault_of
from perdure.engine.scheduling.records import Claim
from perdure.engine.store.errors import LockedError
from perdure.engine.store.rows import Precondition
from perdure.errors import DataError, InstanceNotFoundError, UsageError
from perdure.logs import logger

# In milliseconds: how long a message for a locked instance waits, holding no slot, before it is tried again.
_PAUSE_WHEN_LOCKED = 250


def request_for(claim: Claim, task: Task) -> Request:
    """It carries the task's key, so a repeat is recognised, and it is void once the claim's lease is lost."""
    try:
        request = _request_for(claim, task.effect, f"{claim.execution}:{task.id}")
    except BaseException as error:  # such as input that does not fit the child's model
        request = Request.settled(error)
    request.trace, request.waits_for_locks = task.trace, False
    # By now the receiver may have been purged with its record of the key, and its id be another instance's.
    request.precondition = Precondition("lease", claim.instance, claim.lease)
    return request


def _request_for(claim: Claim, effect: Work, key: str) -> Request:
    if isinstance(effect, Command):
        return SendCommand(effect.target, effect.verb, effect.event, key)
    if isinstance(effect, StopActor):
        child = child_id(claim.instance, effect.id, effect.token)
        return SendCommand(child, "settle" if effect.settle else "stop", None, key)
    if isinstance(effect, StartActor) and (machine := claim.machine.child(effect.src)):
        parent = Parent(claim.instance, effect.id, effect.token, effect.detached, effect.settle)
        creation = NewInstance(machine, machine.accept_input(effect.input), digest(key), parent, rank=claim.rank)
        return Start(child_id(claim.instance, effect.id, effect.token), creation)
    if not isinstance(effect, Send):
        return Request.settled(None)  # an emitted event that nobody listens for
    target = claim.parent if effect.to == "parent" else effect.target
    if target is None:
        logger.warning("Instance %r has no parent to send %r to", claim.instance, effect.event["type"])
        return Request.settled(None)
    if effect.to == "child":
        target = child_id(claim.instance, target, effect.token or 0)
    send = SendEvent(target, effect.event, key)
    send.queued = send.is_internal = True
    return send


def outcome_of(claim: Claim, effect: Work, request: Request) -> AttemptOutcome:
    """How the attempt ended whose request is done."""
    error = request.error
    if error is None:
        return AttemptOutcome("succeeded")
    if isinstance(error, LockedError):
        return AttemptOutcome("unstarted", pause=_PAUSE_WHEN_LOCKED)
    if isinstance(error, InstanceNotFoundError):
        if isinstance(effect, Send) and effect.to != "instance":
            logger.warning("Event %r of instance %r had no receiver", effect.event["type"], claim.instance)
        return AttemptOutcome("no_receiver", fault=fault_of(error))
    return AttemptOutcome("refused" if isinstance(error, DataError | UsageError) else "failed", fault=fault_of(error))
