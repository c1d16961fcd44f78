"""What the journal does not tell: how attempts ended, and when incidents began.

An effect that succeeds at once has no note, so the usual commit writes nothing for this.
"""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from perdure.chart.data import dumps, loads
from perdure.engine.instance import steps
from perdure.engine.instance.pages import Pages
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.records import IncidentKind

# In milliseconds: an attempt that takes this long is worth a note, whatever its outcome.
SLOW = 1000
# The names of notes about something that went wrong begin with this, so that they can be found while encrypted.
TROUBLE = "!"
_STEPS_KEPT, _LONGEST_TEXT = 20, 1000

# The last two are no attempts, but what an operator made of the effect.
Ending = Literal["succeeded", "failed", "cancelled", "lost", "skipped", "discarded"]
NoteRow = tuple[str, int, str, str]


@dataclass(frozen=True, slots=True)
class Attempt:
    """It ended `at` a time, after `duration` milliseconds. `steps` are the last of the effect's `step_count`."""

    effect_id: str
    name: str
    number: int
    ending: Ending
    at: int
    duration: int | None = None
    error: str | None = None
    step_count: int = 0
    steps: list[str] = field(default_factory=list)
    # As JSON text, which may be cut short.
    progress: str | None = None


@dataclass(frozen=True, slots=True)
class IncidentNote:
    kind: IncidentKind
    name: str
    at: int
    error: dict[str, Any]
    traceback: str | None


def version_of(effect_id: str) -> int:
    """The version whose transition made an effect."""
    return int(effect_id.partition(":")[0]) + 1


def of_attempt(
    pages: Pages, task: StoredTask, ending: Ending, now: int, duration: int | None, error: dict[str, Any] | None
) -> NoteRow:
    """Call it while the task still has its steps."""
    text = f"{error['type']}: {error['message']}"[:_LONGEST_TEXT] if error else None
    names = [each[:_LONGEST_TEXT] for each in steps.last_names(pages, task, _STEPS_KEPT)]
    progress = steps.progress_in(pages, task)[:_LONGEST_TEXT] if task.reported else None
    note = Attempt(task.id, task.name, task.attempts, ending, now, duration, text, task.steps, names, progress)
    mark = "" if ending in ("succeeded", "cancelled") else TROUBLE
    return pages.row.id, version_of(task.id), f"{mark}{task.id} {task.attempts:09} {ending}", dumps(asdict(note))


def of_incident(instance: str, version: int, number: int, note: IncidentNote) -> NoteRow:
    """`number` tells apart the incidents of one moment."""
    return instance, version, f"{TROUBLE}incident {note.at} {number}", dumps(asdict(note))


def parse(body: str) -> Attempt | IncidentNote:
    data = loads(body)
    return Attempt(**data) if "effect_id" in data else IncidentNote(**data)
