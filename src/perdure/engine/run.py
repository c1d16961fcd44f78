"""One instance, loaded for one commit. Nothing done to it has any effect unless that commit succeeds."""

import logging
import secrets
import traceback
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import lru_cache
from typing import Any

from perdure.chart.data import MAX_EVENT_SIZE, MAX_SNAPSHOT_SIZE, Event, dumps
from perdure.core.calling import failure_data
from perdure.core.effects import CancelTimer, Emit, ScheduleTimer, StartActor, StopActor, done_event, error_event
from perdure.core.snapshot import Snapshot, frame
from perdure.core.step import Scratch, Step
from perdure.durable.failures import CHILD_STOPPED
from perdure.durable.ids import digest
from perdure.engine import snapshots
from perdure.engine.agenda import Agenda
from perdure.engine.catalog import Definition
from perdure.engine.journal import CHECKPOINT_INTERVAL
from perdure.engine.pages import Pages
from perdure.engine.settings import Settings
from perdure.engine.snapshots import Stored
from perdure.engine.store.base import FIRST_MUTABLE, FIRST_PLAN, Change, Precondition, Row
from perdure.engine.tasks import Command, Task, Verb, Work
from perdure.errors import DataError, TransitionError
from perdure.processes import may_be_signal

_MAX_TRACEBACK = 20_000
# A snapshot has a checkpoint half as often each time that its size doubles from here, so that they cost no more.
_CHECKPOINT_SIZE = 100_000
# Quicker than calling `Row`, whose constructor is written in Python.
_new = tuple.__new__
_TIMERS = (ScheduleTimer, CancelTimer)
_ON_ACTORS = (StartActor, StopActor)


def contained(transition: Callable[..., Step], *arguments: Any) -> Step:
    """A guard that exits or is cancelled fails only its own event. On the main thread a signal may be the cause."""
    try:
        return transition(*arguments)
    except Exception:
        raise
    except BaseException as error:
        if may_be_signal(error):
            raise
        raise TransitionError(f"a guard, assignment or delay raised {type(error).__name__}") from error


def storable(text: str) -> str:
    """No database takes a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()


def fault_of(error: BaseException) -> dict[str, Any]:
    trace = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    return {"error": failure_data(error), "traceback": storable(trace)}


def letter_id(now: int) -> str:
    """Dead letters are listed in the order of their ids, so the time comes first."""
    return f"{now:011x}{secrets.token_hex(6)}"


@lru_cache(maxsize=10_000)
def place_of(definition: str, status: str, state: str) -> int:
    return int(digest(f"{definition} {status} {state}")[:15], 16)


class Run:
    __slots__ = (
        "added",
        "agenda",
        "context_size",
        "context_text",
        "definition",
        "entered_at",
        "frame_size",
        "hash",
        "id",
        "loaded",
        "machine",
        "measures",
        "now",
        "pages",
        "precondition",
        "removed",
        "reports",
        "row",
        "sender",
        "session",
        "settings",
        "snapshot",
        "time",
        "trace",
        "version",
    )

    def __init__(
        self,
        pages: Pages,
        definition: Definition,
        settings: Settings,
        now: int,
        stored: Stored | None = None,
        agenda: Agenda | None = None,
    ) -> None:
        """`stored` and `agenda` are those of the row, if they are at hand."""
        self.pages = pages
        self.row = row = pages.row
        self.id = row.id
        self.hash = row.definition
        self.definition = definition
        self.machine = definition.machine
        self.session = pages.session
        self.settings = settings
        self.now = now
        self.precondition: Precondition | None = None
        # Transitions never go back in time, even if the clock does.
        self.time = now if now > row.updated_at else row.updated_at
        self.version = row.version
        self.loaded, self.context_size, self.frame_size = stored or snapshots.read(pages, self.machine)
        self.snapshot = self.loaded
        # The context as text, once it has changed.
        self.context_text: str | None = None
        self.agenda = agenda or Agenda(row.agenda, self.snapshot.context)
        if self.agenda.actors.parked:
            self.agenda.actors.pages = pages
        self.entered_at = row.entered_at
        self.added: list[tuple[str, tuple[Any, ...]]] = []
        self.removed: list[tuple[str, tuple[Any, ...]]] = []
        # The trace that the next transition's effects belong to, and what to count once the commit has succeeded.
        self.trace: str | None = None
        self.measures: list[tuple[str, int]] = []
        # The context variables of the sender whose request is being applied.
        self.sender: Context | None = None
        # What to log once the commit has succeeded: a level, a message with its arguments, a failure, and the sender.
        self.reports: list[tuple[int, str, tuple[Any, ...], dict[str, Any] | None, Context | None]] = []

    @property
    def is_settled(self) -> bool:
        """Whether a parent invokes it with `settle`, which then holds for its own actors too."""
        return "settle" in self.agenda.notes.get("parent", ())

    def switch(self, hash: str, definition: Definition) -> None:
        self.hash, self.definition, self.machine = hash, definition, definition.machine

    def accept(self, event: Event) -> Event:
        """Adapters are for the version that this engine has; an instance on an older one gets events as they are."""
        adapter = self.settings.adapters.get(self.row.chart) if self.definition.is_current else None
        return self.machine.accept(event if adapter is None else adapter.adapt(event))

    def step(self, event: Event, scratch: Scratch | None = None) -> Step:
        """With `scratch` the step may change the current ledger in place, so it has to be recorded."""
        is_sure_to_fit = self.frame_size + self.context_size + 2 * MAX_EVENT_SIZE < MAX_SNAPSHOT_SIZE
        arguments = (self.snapshot, event, self.time, self.settings.deps, None, scratch if is_sure_to_fit else None)
        return contained(self.machine.step, *arguments)

    def adopt(self, snapshot: Snapshot) -> None:
        """Take a snapshot that no transition made."""
        self.snapshot, self.context_text = snapshot, dumps(snapshot.context)
        self.context_size, self.frame_size = len(self.context_text), len(dumps(frame(snapshot)))

    def record(self, step: Step, event: Event, detail: dict[str, Any], first: Sequence[Work] = ()) -> None:
        """Make a step the next version. Raises `DataError`, having changed nothing, if its snapshot is too large."""
        before, snapshot, text = self.snapshot, step.snapshot, dumps(event)
        context_text, context_size, frame_size = self.context_text, self.context_size, self.frame_size
        if snapshot.context is not before.context:
            context_size = len(context_text := dumps(snapshot.context))
        if snapshot.ledger is not before.ledger or step.original is not None:
            # Measuring every time would make a wide fan-out quadratic.
            frame_size += len(text) + 100
            has_new_fan = not snapshot.ledger.fans.keys() <= before.ledger.fans.keys()
            if frame_size + context_size > MAX_SNAPSHOT_SIZE or len(step.effects) > 8 or has_new_fan:
                frame_size = len(dumps(frame(snapshot)))
        if frame_size + context_size > MAX_SNAPSHOT_SIZE and step.outcome in ("applied", "deferred"):
            raise DataError(f"the snapshot would be larger than the limit of {MAX_SNAPSHOT_SIZE >> 20} MiB")
        self.snapshot, self.context_text = snapshot, context_text
        self.context_size, self.frame_size = context_size, frame_size
        index, line = self.version, self.agenda.line
        for work in first:
            line.append(Task(f"{index}:{getattr(work, 'verb', 'settle')}", work))
        for position, effect in enumerate(step.effects):
            if not isinstance(effect, _TIMERS):
                line.append(Task(f"{index}:{position}", effect, self.trace))
                if isinstance(effect, _ON_ACTORS) and self.is_settled:
                    effect.settle = not getattr(effect, "detached", False)
                if isinstance(effect, Emit):
                    detail.setdefault("emitted", []).append(effect.event)
        if step.answers:
            detail["answers"] = step.answers
        if step.offered is not None:
            detail["offered"] = step.offered
        if snapshot.configuration is not before.configuration or snapshot.ledger.status != before.ledger.status:
            self.entered_at = self.time
        self.journal(step.outcome, text, detail)
        if step.outcome == "ignored":
            type = (step.offered or event)["type"]
            self.log(logging.WARNING, "No transition defined for event %r in state %r", type, snapshot.state)
        elif step.outcome == "late":
            self.log(logging.INFO, "Event %r came too late for instance %r", event["type"], self.id)
        elif snapshot.ledger.status != "active":
            self._report_end(snapshot)

    def journal(self, outcome: str, event: str, detail: dict[str, Any], checkpoint: bool = False) -> None:
        self.version += 1
        interval = CHECKPOINT_INTERVAL << ((self.frame_size + self.context_size) // _CHECKPOINT_SIZE).bit_length()
        if checkpoint or self.version % interval == 0:
            detail["checkpoint"] = [self.hash, frame(self.snapshot), self.snapshot.context]
        values = (
            self.id,
            self.version,
            self.time,
            outcome,
            self.snapshot.configuration.text,
            event,
            dumps(detail) if detail else "",
        )
        self.added.append(("journal", values))
        self.pages.budget.bytes_left -= len(event) + len(values[-1])

    def _report_end(self, snapshot: Snapshot) -> None:
        link = self.agenda.notes.pop("parent", None)
        if link is None:
            return
        if snapshot.status == "done":
            event = done_event(link["actor"], link["token"], snapshot.output)
        else:
            event = error_event(link["actor"], link["token"], snapshot.error or dict(CHILD_STOPPED))
        self.command(self.row.parent or "", "report", event)

    def escalate(self, failure: Event) -> None:
        link = self.agenda.notes["parent"]
        self.command(self.row.parent or "", "escalate", error_event(link["actor"], link["token"], failure["error"]))

    def command(self, target: str, verb: Verb, event: Event | None = None) -> None:
        self.agenda.line.append(Task(f"{self.version - 1}:{verb}", Command(target, verb, event), self.trace))

    def log(self, level: int, message: str, *arguments: Any, fault: dict[str, Any] | None = None) -> None:
        self.reports.append((level, message, arguments, fault, self.sender))

    def incident(self, kind: str, name: str, fault: dict[str, Any], **more: Any) -> dict[str, Any]:
        error = fault["error"]
        self.measures.append(("incident", 1))
        message = "Instance %r has an incident in state %r: %s failed with %r: %r"
        what = "the sequence" if kind == "gap" else f"{kind} {name!r}"
        arguments = (self.id, self.snapshot.state, what, error["type"], error["message"])
        self.log(logging.ERROR, message, *arguments, fault=fault)
        return {"kind": kind, "name": name, "at": self.now, **fault, **more}

    def bury(self, event: Event, event_id: str | None, fault: dict[str, Any]) -> None:
        """Keep an event that cannot be applied as a dead letter."""
        id = letter_id(self.now)
        body = dumps({"message": {"instance_id": self.id, "event": event, "event_id": event_id}, **fault})
        self.added.append(("dead_letters", (self.id, id, self.now, body, id)))
        self.measures.append(("dead letter", 1))
        message = "Event %r for instance %r is now the dead letter %s: %r"
        self.log(logging.ERROR, message, event["type"], self.id, id, fault["error"]["message"], fault=fault)

    def change(self, wake_at: int | None, lane: str | None, ready_at: int | None, until: int | None) -> Change | None:
        """What to write, if anything."""
        row, snapshot, pages = self.row, self.snapshot, self.pages
        agenda = self.agenda.text(pages, snapshot.context, self.context_size)
        is_same = agenda == row.agenda and wake_at == row.wake_at and lane == row.lane
        if is_same and not (self.added or self.removed or pages.written or pages.removed):
            return None
        incident = self.agenda.incident if self.agenda.holds or self.agenda.notes else None
        plans = (row.revision + 1, wake_at, lane, ready_at, until, incident and incident["at"], agenda)
        if self.version == row.version:
            change = Change(_new(Row, row[:FIRST_PLAN] + plans), self.added, self.removed, True)
        else:
            status, state, text = snapshot.ledger.status, snapshot.configuration.text, self.context_text
            if text is None and len(row.context) > snapshots.MAX_IN_ROW:
                text = row.context  # format 1 kept a context of any size in its row
            facts = (
                self.hash,
                status,
                state,
                place_of(self.hash, status, state),
                self.entered_at,
                self.version,
                self.time,
                snapshots.write_frame(pages, snapshot, self.loaded.ledger, self.frame_size),
                row.context if text is None else snapshots.write_context(pages, snapshot, text),
            )
            written = _new(Row, row[:FIRST_MUTABLE] + facts + plans)
            change = Change(written, self.added, self.removed, False, row.version == 0, self.precondition)
        if pages.written or pages.removed:
            pages.add_to(change)
        return change
