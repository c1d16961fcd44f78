"""An instance as the rules see it, and what the app gives to every instance."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure.chart.problems import choices
from perdure.core.effect_info import NoSteps, attempt_info
from perdure.core.effects import Action, StartActor
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.durable.agenda import Agenda, Task
from perdure.durable.attempts import AttemptOutcome, time_limit
from perdure.durable.rules import Policy
from perdure.errors import UsageError
from perdure.hosts.attempts import Attempt

Data = dict[str, Any]

_MAX_STOPPED = 10_000


class Limits(NamedTuple):
    """The bytes that a host gives to a message and to a state, after what it wraps around ours."""

    host: str
    message: int
    state: int


@dataclass
class Setting:
    """The machines, `deps` and policy that an adapter was made with."""

    machines: dict[str, Machine]
    deps: Any
    policy: Policy
    limits: Limits
    # The attempts under way in this process, by idempotency key.
    running: dict[str, Attempt] = field(default_factory=dict)
    # The keys of the latest actors that were stopped while no attempt ran here. One may be about to begin.
    stopped: dict[str, None] = field(default_factory=dict)

    def machine(self, chart: str) -> Machine:
        if chart not in self.machines:
            raise UsageError(f"the chart {chart!r} is not among these machines; {choices(chart, self.machines)}")
        return self.machines[chart]

    def stop(self, execution: str, actor: Task) -> None:
        """Interrupt an actor's attempt, if it runs in this process or begins here later."""
        if attempt := self.running.get(key := f"{execution}:{actor.id}"):
            attempt.stop()
        else:
            self.stopped[key] = None
            if len(self.stopped) > _MAX_STOPPED:
                self.stopped.pop(next(iter(self.stopped)), None)

    async def attempt(self, instance_id: str, execution: str, task: Task) -> AttemptOutcome:
        """Call the function of an action or an actor whose attempt has begun."""
        work, key = task.effect, f"{execution}:{task.id}"
        assert isinstance(work, Action | StartActor)
        is_stopped = task.is_stopped or key in self.stopped
        work.deps, info = self.deps, attempt_info(NoSteps(), task.id, key, task.attempts, instance_id, is_stopped)
        attempt = self.running[key] = Attempt(work, info, time_limit(self.policy.retry, work.retry))
        try:
            return await attempt.outcome()
        finally:
            if self.running.get(key) is attempt:
                del self.running[key]


@dataclass
class State:
    """One instance during a turn. `wire` reads and writes it."""

    setting: Setting
    id: str
    chart: str
    execution: str
    agenda: Agenda[Task]
    # An instance that has failed makes no more transitions, so only its `shown` snapshot is kept.
    snapshot: Snapshot | None
    shown: Data | None
    index: int
    now: int
    dead_letters: list[Data]
    input: Any = None
    # A time that came through the actor's queue, which shows that no event from before it still waits there.
    tick: int = 0
    # The error of a function's output that could not be kept, if a saved inbox held one.
    unfit: Data | None = None
    new_task = staticmethod(Task)

    @property
    def machine(self) -> Machine:
        return self.setting.machine(self.chart)

    @property
    def policy(self) -> Policy:
        return self.setting.policy

    def is_child(self, src: str) -> bool:
        return self.machine.child(src) is not None
