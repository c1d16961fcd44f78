"""One transition while it is worked out: the scope of its expressions, and its timers and actors."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from perdure.chart.data import MAX_SNAPSHOT_SIZE, Event, Meter, is_slight, is_slight_scalar
from perdure.chart.expressions import Scope
from perdure.chart.model import Guard, Logic
from perdure.core.configuration import Configuration
from perdure.core.effects import CancelTimer, Effect, ScheduleTimer, Send, StartActor, StopActor
from perdure.core.snapshot import CHILD_ENDED, ROUTE, Ledger, Snapshot
from perdure.errors import DataError, Refusal
from perdure.logs import logger

StepOutcome = Literal["applied", "ignored", "deferred", "late"]

# The ledgers and lists, by `id()`, that earlier steps made. No caller has seen them, so a step may change them.
Scratch = dict[int, Any]

MAX_DEFERRED = 1000
MAX_EFFECTS = 50_000
MAX_PENDING = 20_000


@dataclass(frozen=True, slots=True)
class Objection:
    """A guard's answer that is false and says why: the part of the guard that was false, and what that part raised."""

    guard: Guard
    refusal: Refusal | None = None

    def __bool__(self) -> bool:
        return False

    def narrowed(self, answer: Any) -> "Objection":
        """This guard's false `answer`, if that says more. A declared name stands for its parts, unless one refused."""
        says_more = answer.__class__ is Objection and (answer.refusal is not None or isinstance(self.guard, Logic))
        return answer if says_more else self


class Step(Scope):
    """The class attributes are defaults, so that the usual transition sets few attributes of its own."""

    configuration: Configuration
    ledger: Ledger
    effects: list[Effect]

    deps: Any = None
    effect = None
    outcome: StepOutcome = "applied"
    # The deferred event that this step offered again.
    offered: Event | None = None
    raised: deque[Event] | None = None
    # What users' functions answered: collected in `answers`, or taken from `replay` in place of calling them.
    # A step with `replay` has `answers` too.
    answers: list[Any] | None = None
    replay: Callable[[str], Any] | None = None
    # By compiled guard, the answers that said more than `False`.
    objections: dict[Callable[["Step"], Any], Objection] | None = None
    # The ledger as it was, once this step has a draft of its own.
    original: Ledger | None = None
    meter: Meter | None = None
    scratch: Scratch | None = None
    # During a state's entry actions, the ids of its invokes, each with the events that wait for its start.
    unstarted: dict[str, list[Event]] | None = None

    @property
    def input(self) -> Any:
        return self.ledger.input

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.configuration, self.context, self.ledger)

    def own(self) -> Ledger:
        """The ledger as a copy that this step may change. The first call makes that copy."""
        if self.original is None:
            self.original, self.ledger = self.ledger, self.ledger.draft()
        return self.ledger

    def reuse_scratch_ledger(self) -> None:
        """Change a scratch ledger without copying it. Only a step that cannot fail may do this."""
        if self.scratch is not None and id(self.ledger) in self.scratch:
            self.original = self.ledger
        elif self.scratch is not None:
            self.scratch.clear()
            self.scratch[id(self.own())] = self.ledger

    def writable_list(self, items: list[Any]) -> list[Any]:
        """A list of the ledger that this step may change."""
        if self.scratch is None or id(self.ledger) not in self.scratch:
            return items.copy()
        if id(items) not in self.scratch:
            items = items.copy()
            self.scratch[id(items)] = items
        return items

    def check(self, value: Any, name: str) -> Any:
        """Check and copy a value. The step has one size limit in all, so that a loop cannot fill the memory."""
        if is_slight(value):
            return value.copy()
        if is_slight_scalar(value):
            return value
        if self.meter is None:
            self.meter = Meter(MAX_SNAPSHOT_SIZE * 4)
        return self.meter.check(value, name)

    def truth(self, guard: Callable[["Step"], Any], answer: Any) -> bool:
        """Whether a guard's answer is true. An objection is kept, in case no transition takes the event."""
        if answer.__class__ is not Objection:
            return bool(answer)
        if self.objections is None:
            self.objections = {}
        self.objections.setdefault(guard, answer)
        return False

    def raise_event(self, event: Event) -> None:
        if self.raised is None:
            self.raised = deque()
        self.raised.append(event)

    def defer(self, position: int | None = None) -> None:
        deferred = self.own().deferred
        if len(deferred) >= MAX_DEFERRED:
            raise DataError(f"{MAX_DEFERRED:,} events are deferred already, which is the limit")
        deferred.insert(len(deferred) if position is None else position, self.event)

    def token(self) -> int:
        ledger = self.own()
        if len(ledger.timers) + len(ledger.actors) >= MAX_PENDING or len(self.effects) >= MAX_EFFECTS:
            raise DataError(f"a machine may have at most {MAX_PENDING:,} timers and actors")
        ledger.serial += 1
        return ledger.serial

    def schedule(self, key: str, delay: int | dict[str, Any], delivery: dict[str, Any] | None = None) -> None:
        """`delay` is milliseconds or `{"at": moment}`. Without a `delivery`, the timer's event has the type `key`."""
        self.cancel(key)
        if isinstance(delay, int):
            due = None if self.now is None else self.now + delay
        elif delay["at"] is None:
            return
        elif self.now is None:
            raise DataError("the chart has a deadline, but the host gave no time")
        else:
            # A deadline that has passed is due now: time must not run backwards for the transition it causes.
            due = max(delay["at"], self.now)
            delay = due - self.now
        token = self.token()
        self.ledger.timers[key] = {"token": token, "due": due, **(delivery or {})}
        self.effects.append(ScheduleTimer(key, token, delay, due))

    def cancel(self, key: str) -> None:
        if key in self.ledger.timers:
            token = self.own().timers.pop(key)["token"]
            if not self._withdraw(token):
                self.effects.append(CancelTimer(key, token))

    def start(self, id: str, input: Any, actor: dict[str, Any], retry: Any, callee: Any) -> None:
        self.refuse_running(id)
        token = self.token()
        self.ledger.actors[id] = {"token": token, **actor}
        start = StartActor(id, token, actor["src"], input, self.context, self.event, self.now, retry)
        start.detached, start.settle = "detached" in actor, "settle" in actor
        start.callee, start.deps = callee, self.deps
        self.effects.append(start)

    def refuse_running(self, id: str) -> None:
        if id in self.ledger.actors or id in self.ledger.fans:
            raise DataError(f"a child with the id {id!r} is running already; stop it first, or use another id")

    def stop(self, id: str) -> None:
        if id in self.ledger.fans:
            del self.own().fans[id]
            for item in [item for item, actor in self.ledger.actors.items() if actor.get("fan") == id]:
                self.stop(item)
        elif id in self.ledger.actors:
            actor = self.remove_actor(id)
            if not self._withdraw(actor["token"]):
                self.effects.append(StopActor(actor.get("was", id), actor["token"], actor["src"], "settle" in actor))
        elif self.raised:
            # An empty fan-out has raised its result already. Drop that, or a later entry into its state would take it.
            self.raised = deque(event for event in self.raised if event["type"] != f"xstate.done.actor.{id}")

    def remove_actor(self, id: str) -> dict[str, Any]:
        """What waits to be sent to it is marked, so that a later child with the same id does not get that."""
        ledger = self.own()
        for key, timer in ledger.timers.items():
            if timer.get("target") == id and ledger.is_for_running_child(timer):
                ledger.timers[key] = {**timer, CHILD_ENDED: True}
        return ledger.actors.pop(id)

    def end_time_limit(self, actor: str) -> None:
        self.cancel(f"xstate.timeout.actor.{actor}")

    def _withdraw(self, token: int) -> bool:
        """Remove the effects of a timer or actor that began in this same transition. Say whether it did."""
        if self.original is None or token <= self.original.serial:
            return False
        self.effects[:] = [effect for effect in self.effects if getattr(effect, "token", None) != token]
        return True

    def address(self, to: Any, target: str | None) -> tuple[Any, str | None]:
        """The same recipient, but as a child by its id if `target` is the `systemId` of one that is running."""
        if target and (to == "system" or (to == "child" and target not in self.ledger.actors)):
            for id, actor in self.ledger.actors.items():
                if actor.get("system") == target:
                    return "child", id
        return to, target

    def send(self, to: Any, target: str | None, event: Event) -> None:
        to, target = self.address(to, target)
        if to == "system":
            self.effects.append(Send("parent", None, {"type": ROUTE, "to": target, "event": event}))
        elif to != "child":
            self.effects.append(Send(to, target, event))
        elif actor := self.ledger.actors.get(target or ""):
            self.effects.append(Send(to, actor.get("was", target), event, actor["token"]))
        elif self.replay is None:
            reason = f"no child {target!r} is running" if target else "the child that it was for has ended"
            logger.warning("Event %r was not sent, because %s", event["type"], reason)

    def end(self, status: Any) -> None:
        ledger = self.own()
        for key in list(ledger.timers):
            self.cancel(key)
        for id in [id for id, actor in ledger.actors.items() if "detached" not in actor]:
            self.stop(id)
        ledger.status, ledger.released = status, None
        ledger.actors, ledger.fans, ledger.deadlines, ledger.deferred = {}, {}, {}, []
