"""What Rivet keeps of an instance that a workflow function runs. Any other has the state of `turns`."""

from dataclasses import dataclass, field
from typing import Any

from perdure.chart.data import loads
from perdure.durable.agenda import Ending
from perdure.hosts.turns.state import Data, Limits
from perdure.hosts.turns.wire import Saved

# Rivet takes messages of 64 KiB and commits 512 KiB at once.
LIMITS = Limits("Rivet", message=60_000, state=400_000)


@dataclass
class SavedRun(Saved):
    """Its `inbox` is sorted by time, and has scheduled events too. An older perdure refuses its format."""

    format: int = 2
    input: Any = None
    # Each entry has the kind of a call to the context as a key, with the call's name, and then what it answered.
    log: list[Data] = field(default_factory=list)
    # The latest time that came through the actor's queue, so no event from before it still waits there.
    tick: int = 0
    ending: Ending | None = None


def read_state(text: str) -> Saved:
    fields = loads(text)
    if fields["format"] != SavedRun.format:
        return Saved.of(fields)
    return SavedRun(**{**fields, "ending": fields["ending"] and Ending(*fields["ending"])})
