"""An instance on Temporal as the rules see it. `wire` carries it from one run of its workflow to the next."""

from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from perdure.chart.retry import Retry
from perdure.core.definitions import from_definition
from perdure.core.effects import StartActor
from perdure.core.machine import Machine
from perdure.core.snapshot import Snapshot
from perdure.durable.agenda import Agenda, Task, Work
from perdure.durable.rules import Policy

Data = dict[str, Any]

# Temporal refuses a payload of 2 MiB. The rest is room for what a cipher adds.
MAX_PAYLOAD = 1_900_000


@lru_cache(maxsize=256)
def bare_machine(definition: str) -> Machine:
    """A machine with no functions, so that nothing deployed later can change what a replay does."""
    return from_definition(definition)


class Delivery(NamedTuple):
    """A signal for the workflow with the id `to`."""

    to: str
    message: Data


@dataclass(slots=True)
class Job(Task):
    """A task whose attempts are activities. `has_turn` says that the rules have asked for them."""

    has_turn: bool = False
    delivery: Delivery | None = None
    # How often no worker had the function.
    waits: int = 0
    # Of an actor: whether its chart or its instance's parent makes it settle.
    settles: bool = False


class Setup(NamedTuple):
    """What the first worker said: its retry policy, its lease, and the chart of each actor that is a child."""

    retry: Data
    lease: int
    children: dict[str, str]
    # Whether it had a model for the context.
    validates_context: bool = False
    # The most bytes that still fit in a payload once its codec has encoded them.
    largest_payload: int = MAX_PAYLOAD

    def to_json(self) -> Data:
        """Defaults are left out, since older workers do not know those keys."""
        return {key: value for key, value in self._asdict().items() if value != self._field_defaults.get(key)}


@dataclass
class State:
    chart: str
    input: Any = None
    definition: str | None = None
    setup: Setup | None = None
    # Most workers know the definition by its hash, so activities carry it only once a worker did not.
    sends_definition: bool = False
    # What begins every idempotency key: the first run's id, or what a parent gave. A report names its parent's.
    execution: str | None = None
    parent_execution: str | None = None
    snapshot: Snapshot | None = None
    index: int = 0
    time: int = 0
    # The digests of the latest event ids, oldest first.
    seen: dict[str, int] = field(default_factory=dict)
    dead_letters: list[Data] = field(default_factory=list)
    agenda: Agenda[Job] = field(default_factory=Agenda)
    # These two are not carried. Each run sets them.
    id: str = ""
    policy: Policy = field(default_factory=lambda: Policy(Retry(), stops_detached=True))

    @property
    def machine(self) -> Machine:
        assert self.definition
        return bare_machine(self.definition)

    @property
    def lease(self) -> int:
        assert self.setup
        return self.setup.lease

    @property
    def largest_payload(self) -> int:
        return self.setup.largest_payload if self.setup else MAX_PAYLOAD

    @property
    def current(self) -> Job | None:
        """The action or delivery that the rest of the queue waits for."""
        queue = self.agenda.queue
        return queue[0] if queue and queue[0].has_turn else None

    def is_child(self, src: str) -> bool:
        return self.setup is not None and src in self.setup.children

    def new_task(self, id: str, effect: Work) -> Job:
        if not isinstance(effect, StartActor):
            return Job(id, effect)
        # The rules pass a parent's `settle` on by changing the effect, but a request has it as its chart gave it.
        parent = self.agenda.parent
        return Job(id, copy(effect), settles=effect.settle or bool(parent and parent.settles))
