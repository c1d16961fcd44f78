"""A host in memory, on virtual time."""

import asyncio
import heapq
import inspect
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Any

from perdure.chart.data import Event, check
from perdure.chart.durations import Duration, instant, milliseconds
from perdure.chart.problems import choices
from perdure.chart.retry import Retry, delay_after, overridden
from perdure.core.calling import EffectInfo, failure_data, is_retryable
from perdure.core.effects import LOG, Action, Effect, Emit, ScheduleTimer, Send, StartActor, StopActor
from perdure.core.machine import Machine, expect_machine, outside_event
from perdure.core.snapshot import STOP, Snapshot
from perdure.core.step import Step
from perdure.errors import LoopError, UsageError
from perdure.logs import logger
from perdure.loops import is_running_on, shared_loop

MAX_STEPS_AT_ONE_TIME = 100_000


@dataclass(frozen=True, slots=True)
class Invocation:
    """An actor that has started and not ended. A child's own actors have ids such as `child/actor`."""

    id: str
    src: str
    input: Any


@dataclass(eq=False)
class _Actor:
    start: StartActor
    owner: "_Run"
    path: str
    child: "_Run | None" = None


@dataclass(eq=False)
class _Run:
    machine: Machine
    snapshot: Snapshot
    parent: _Actor | None
    index: int = 0
    effects: deque[tuple[str, Effect]] = field(default_factory=deque)
    actors: dict[int, _Actor] = field(default_factory=dict)
    waits_for_retry: bool = False
    reported: bool = False

    @property
    def name(self) -> str:
        return f"simulation/{self.parent.path}" if self.parent else "simulation"


class Simulator:
    """Runs a machine and its children. Bound functions are called; an unbound actor waits for `resolve` or `reject`.

    An action that fails for good raises out of the call that ran it. `sent` has the messages to other instances.
    Without `run_actors` every actor waits, bound functions and child machines too.
    """

    def __init__(
        self,
        machine: Machine,
        input: Any = None,
        now: int | str | datetime | None = None,
        deps: Any = None,
        retry: Retry | None = None,
        *,
        run_actors: bool = True,
    ) -> None:
        self.now = 0 if now is None else instant(now)
        self.actions: list[Action] = []
        self.emitted: list[Event] = []
        self.sent: list[Send] = []
        self._deps = deps
        self._retry = retry or Retry()
        self._run_actors = run_actors
        self._order = count()
        self._ready: deque[Callable[[], None]] = deque()
        self._later: list[tuple[int, int, Callable[[], None]]] = []
        self._actors: dict[str, _Actor] = {}
        self._root = self._begin(expect_machine(machine), input, None)
        self._run_until(self.now)

    @property
    def snapshot(self) -> Snapshot:
        return self._root.snapshot

    @property
    def invocations(self) -> list[Invocation]:
        return [Invocation(path, actor.start.src, actor.start.input) for path, actor in self._actors.items()]

    def send(self, event: str | Event, *, to: str | None = None) -> Snapshot:
        """`to` names a running child machine, as `resolve` names an actor. The snapshot is still the root's."""
        run = self._root if to is None else self._find(to).child
        if run is None:
            raise UsageError(f"{to!r} is not running as a machine, so it takes no events; resolve or reject it")
        self._apply(run, run.machine.accept(outside_event(event)))
        return self._run_until(self.now)

    def advance(self, duration: Duration) -> Snapshot:
        """Move the clock on, firing each timer and retry at its own time."""
        return self._run_until(self.now + milliseconds(duration))

    def resolve(self, invoke_id: str, output: Any = None) -> Snapshot:
        actor = self._find(invoke_id)
        self._end(actor, actor.start.done(check(output, "output")))
        return self._run_until(self.now)

    def reject(self, invoke_id: str, exception: BaseException) -> Snapshot:
        """Fail an actor for good: it is not retried."""
        actor = self._find(invoke_id)
        self._end(actor, actor.start.failed(failure_data(exception)))
        return self._run_until(self.now)

    def _find(self, name: str) -> _Actor:
        """By its path, or else by an id or `src` that only one running actor has."""
        if name in self._actors:
            return self._actors[name]
        found = [actor for actor in self._actors.values() if name in (actor.start.id, actor.start.src)]
        if len(found) != 1:
            problem = "more than one actor" if found else "no actor"
            fix = choices(name, [actor.path for actor in found] or self._actors) or "none is"
            raise UsageError(f"{problem} {name!r} is running; {fix}")
        return found[0]

    def _run_until(self, end: int) -> Snapshot:
        steps = 0
        while self._ready or (self._later and self._later[0][0] <= end):
            if self._ready:
                job = self._ready.popleft()
            else:
                due, _, job = heapq.heappop(self._later)
                if due > self.now:
                    self.now, steps = due, 0
            steps += 1
            if steps > MAX_STEPS_AT_ONE_TIME:
                raise LoopError(f"{MAX_STEPS_AT_ONE_TIME:,} steps ran with no time passing, in {self.snapshot.state!r}")
            job()
        self.now = end
        return self.snapshot

    def _after(self, delay: int, job: Callable[[], None]) -> None:
        heapq.heappush(self._later, (self.now + delay, next(self._order), job))

    def _begin(self, machine: Machine, input: Any, parent: _Actor | None) -> _Run:
        step = machine.begin(machine.accept_input(input), self.now, self._deps)
        run = _Run(machine, step.snapshot, parent)
        self._record(run, step)
        return run

    def _apply(self, run: _Run, event: Event) -> None:
        step = run.machine.step(run.snapshot, event, self.now, self._deps)
        if step.outcome == "ignored" and event["type"] != STOP:
            type = (step.offered or event)["type"]
            logger.warning("No transition defined for event %r in state %r", type, run.snapshot.state)
        if step.outcome != "late":
            run.index += 1
            self._record(run, step)

    def _record(self, run: _Run, step: Step) -> None:
        run.snapshot = step.snapshot
        for position, effect in enumerate(step.effects):
            if isinstance(effect, ScheduleTimer):
                self._after(effect.delay, self._delivery(run, effect.event))
            else:
                run.effects.append((f"{run.index}:{position}", effect))
        self._ready.append(lambda: self._perform(run))
        if release := run.snapshot.release:
            self._ready.appendleft(self._delivery(run, release))

    def _delivery(self, run: _Run, event: Event) -> Callable[[], None]:
        return lambda: self._apply(run, event)

    def _perform(self, run: _Run) -> None:
        while run.effects and not run.waits_for_retry:
            id, effect = run.effects.popleft()
            if isinstance(effect, Action | StartActor):
                effect.deps, effect.effect = self._deps, EffectInfo(id, f"{run.name}:{id}", 1, run.name)
            match effect:
                case Action():
                    if effect.type != LOG:
                        self.actions.append(effect)
                    if effect.callee:
                        self._act(run, effect)
                case StartActor():
                    self._start(run, effect)
                case StopActor() if effect.token in run.actors:
                    self._forget(run.actors[effect.token], stopped=True)
                case Send():
                    self._route(run, effect)
                case Emit():
                    self.emitted.append(effect.event)
        if run.parent and not (run.effects or run.waits_for_retry or run.reported) and run.snapshot.status != "active":
            run.reported = True
            start, snapshot = run.parent.start, run.snapshot
            cancelled = {"type": "InstanceCancelledError", "message": "the child was stopped", "data": None}
            is_done = snapshot.status == "done"
            self._report(
                run.parent, start.done(snapshot.output) if is_done else start.failed(snapshot.error or cancelled)
            )

    def _act(self, run: _Run, action: Action) -> None:
        def again() -> None:
            run.waits_for_retry = False
            self._act(run, action)
            self._perform(run)

        try:
            _finished(action)
        except Exception as error:
            if not self._retries(action, error, again):
                self._ready.append(lambda: self._perform(run))
                raise
            run.waits_for_retry = True

    def _retries(self, work: Action | StartActor, error: Exception, again: Callable[[], None]) -> bool:
        assert work.effect
        policy, attempt = overridden(self._retry, work.retry), work.effect.attempt
        if not is_retryable(error) or attempt > policy.max_retries:
            return False
        work.effect = EffectInfo(work.effect.id, work.effect.idempotency_key, attempt + 1, work.effect.instance_id)
        self._after(delay_after(policy, attempt), again)
        return True

    def _start(self, run: _Run, start: StartActor) -> None:
        actor = run.actors[start.token] = _Actor(
            start, run, f"{run.parent.path}/{start.id}" if run.parent else start.id
        )
        self._actors[actor.path] = actor
        if not self._run_actors:
            return
        if machine := run.machine.child(start.src):
            try:
                actor.child = self._begin(machine, start.input, actor)
            except Exception as error:
                self._report(actor, start.failed(failure_data(error)))
        elif start.callee:
            self._attempt(actor)

    def _attempt(self, actor: _Actor) -> None:
        if actor.start.token not in actor.owner.actors:
            return
        try:
            output = _finished(actor.start)
        except Exception as error:
            if not self._retries(actor.start, error, lambda: self._attempt(actor)):
                self._report(actor, actor.start.failed(failure_data(error)))
        else:
            self._report(actor, actor.start.done(check(output, f"the output of {actor.start.src!r}")))

    def _report(self, actor: _Actor, event: Event) -> None:
        self._ready.append(lambda: self._end(actor, event))

    def _end(self, actor: _Actor, event: Event) -> None:
        self._apply(actor.owner, event)
        self._forget(actor, stopped=False)

    def _forget(self, actor: _Actor, stopped: bool) -> None:
        actor.owner.actors.pop(actor.start.token, None)
        if self._actors.get(actor.path) is actor:
            del self._actors[actor.path]
        if stopped and actor.start.effect:
            actor.start.effect.cancelled = True
        if actor.child and actor.child.snapshot.status == "active":
            self._ready.append(self._delivery(actor.child, {"type": STOP}))

    def _route(self, run: _Run, send: Send) -> None:
        if send.to == "child":
            recipient = run.actors[send.token].child if send.token in run.actors else None
        else:
            recipient = run.parent.owner if send.to == "parent" and run.parent else None
        if recipient is None:
            self.sent.append(send)
        else:
            self._ready.append(lambda: self._apply(recipient, recipient.machine.accept(send.event)))


def _finished(work: Action | StartActor) -> Any:
    """Call a function, and if it is async wait for its end. What it sets in its context stays its own."""
    result = copy_context().run(work.execute)
    if not inspect.isawaitable(result):
        return result
    outcome, loop = Future[Any](), shared_loop()

    async def wait() -> None:
        try:
            outcome.set_result(await result)
        except BaseException as error:
            outcome.set_exception(error)

    if is_running_on(loop):
        # This simulator is itself inside an async function on the shared loop, and is blocking it.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, wait())
    else:
        Context().run(asyncio.run_coroutine_threadsafe, wait(), loop)
    return outcome.result()
