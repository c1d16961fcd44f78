"""All that an execution asks of Temporal."""

from collections.abc import Callable
from typing import Protocol

from perdure.chart.rank import Rank
from perdure.hosts.temporal.state import Data


class Port(Protocol):
    """The SDK, or a double of it. Temporal records every answer, so a replay gets the same answers."""

    id: str
    run_id: str

    async def execution_id(self) -> str | None:
        """The id of an execution that began with this run, which a reset keeps. `None` while replaying perdure 0.1."""

    def began_as(self, execution: str) -> bool:
        """Whether this is the id that the workflow had before any reset, after which perdure 0.1 took another."""

    def has_room(self, largest: int) -> bool:
        """Whether this workflow task may send one more payload of up to `largest` bytes. A `wait` leads to the next."""

    def now(self) -> int: ...

    def chance(self) -> float: ...

    def fullness(self) -> float:
        """How much history this run has, where 1 is enough to continue as new and 8 is close to Temporal's limits."""

    def warn(self, message: str, *arguments: object) -> None: ...

    async def wait(self, condition: Callable[[], bool], until: int | None) -> None:
        """Return once the condition holds or the time has come, and perhaps earlier."""

    async def decide(self, request: Data) -> Data:
        """Have `Services.decide` answer, as a local activity."""

    def perform(
        self, job: Data, request: str, lease: int, rank: Rank, ended: Callable[[Data], None]
    ) -> Callable[[], object]:
        """Have `Services.perform` answer, as an activity, and give a function that cancels it.

        The outcome may also be `unstarted` after a cancellation, or `fatal` after too many lost workers.
        """

    async def start_child(self, id: str, state: str, rank: Rank, lost: Callable[[str], None]) -> None:
        """Start a workflow that outlives this run. `lost` hears why, if it cannot start or ends with no report."""
