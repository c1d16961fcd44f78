"""Effects that are messages to other instances, as the requests that deliver them."""

from perdure.core.effects import Send, StartActor, StopActor
from perdure.durable.ids import child_id, digest
from perdure.engine.dispatch import Claim, Verdict
from perdure.engine.requests import Birth, Post, Request, Start, Tell
from perdure.engine.run import fault_of
from perdure.engine.store.base import LockedError, Precondition
from perdure.engine.tasks import Command, Task, Work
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
        return Tell(effect.target, effect.verb, effect.event, key)
    if isinstance(effect, StopActor):
        return Tell(child_id(claim.instance, effect.id, effect.token), "settle" if effect.settle else "stop", None, key)
    if isinstance(effect, StartActor) and (machine := claim.machine.child(effect.src)):
        link = {"actor": effect.id, "token": effect.token, "detached": effect.detached}
        if effect.settle:
            link["settle"] = True
        birth = Birth(machine, machine.accept_input(effect.input), digest(key), claim.instance, link)
        return Start(child_id(claim.instance, effect.id, effect.token), birth)
    if not isinstance(effect, Send):
        return Request.settled(None)  # an emitted event that nobody listens for
    target = claim.parent if effect.to == "parent" else effect.target
    if target is None:
        logger.warning("Instance %r has no parent to send %r to", claim.instance, effect.event["type"])
        return Request.settled(None)
    if effect.to == "child":
        target = child_id(claim.instance, target, effect.token or 0)
    post = Post(target, effect.event, key)
    post.queued = post.is_internal = True
    return post


def verdict_of(claim: Claim, effect: Work, request: Request) -> tuple[Verdict, object]:
    """What to report of a request that is done."""
    error = request.error
    if error is None:
        return "later" if isinstance(effect, StopActor) and effect.settle else "done", None
    if isinstance(error, LockedError):
        return "unstarted", _PAUSE_WHEN_LOCKED
    if isinstance(error, InstanceNotFoundError) and not (isinstance(effect, Send) and effect.to == "instance"):
        # The receiver is a child that is a function or never started, or a relative that was purged.
        if isinstance(effect, Send):
            logger.warning("Event %r of instance %r had no receiver", effect.event["type"], claim.instance)
        return "done", None
    return "refused" if isinstance(error, DataError | UsageError) else "failed", fault_of(error)
