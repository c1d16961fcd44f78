"""One instance, loaded for one commit. Nothing done to it has any effect unless that commit succeeds."""

import logging
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, Literal, NamedTuple

from perdure.chart.data import MAX_EVENT_SIZE, MAX_SNAPSHOT_SIZE, Event, dumps
from perdure.chart.records import ADDRESS, without_address
from perdure.core.effects import Emit
from perdure.core.refusals import log_line, reason_for
from perdure.core.snapshot import Snapshot, frame
from perdure.core.step import Scratch, Step
from perdure.durable import rules
from perdure.durable.agenda import Command, Verb, Work
from perdure.durable.attempts import Fault
from perdure.engine.instance import answers, codec, correlation, entries, journal, notes, snapshots
from perdure.engine.instance.agenda import OpenIncident, StoredAgenda
from perdure.engine.instance.audit import NO_VERSIONS, Act
from perdure.engine.instance.catalog import Definition
from perdure.engine.instance.faults import StoredLetter, letter_id, storable
from perdure.engine.instance.journal import Checkpoint, Detail
from perdure.engine.instance.pages import Pages
from perdure.engine.instance.snapshots import Stored
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.records import IncidentKind
from perdure.engine.settings import Settings
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Precondition, Race
from perdure.errors import ConflictError, DataError, Refusal, TransitionError
from perdure.processes import may_be_signal

_LONGEST_REFUSAL = 1000

Measure = Literal["retry", "incident", "dead letter", "lost lease", "lag", "lateness"]

# Queues the events that are held for some keys, given when each was taken. Only a commit has one.
Deliver = Callable[["LoadedInstance", dict[str, int]], bool]


class Notice(NamedTuple):
    """A record to log once the commit has succeeded. `sender` has the context variables of whoever caused it."""

    level: int
    message: str
    arguments: tuple[Any, ...]
    fault: Fault | None
    sender: Context | None


def contained(settings: Settings, session: Session, transition: Callable[..., Step], *arguments: Any) -> Step:
    """A guard that exits or is cancelled fails only its own event."""
    try:
        if settings.around_step is None:
            return transition(*arguments)
        with settings.around_step(session.in_transaction()):
            return transition(*arguments)
    except BaseException as error:
        if isinstance(error, Exception) or may_be_signal(error):
            raise
        raise TransitionError(f"a guard, assignment or delay raised {type(error).__name__}") from error


class LoadedInstance:
    # The rates that a failure's `retry_after` holds back, each with the microsecond until which it does.
    held_rates: Sequence[tuple[str, int]] = ()
    # Once its lasting states have changed, since when each has been active. `None` is the time that is stored.
    state_times: dict[str, int | None] | None = None
    # The correlation keys that it has taken, and whose held events it has yet to be given.
    new_keys: Sequence[str] = ()
    deliver: Deliver | None = None
    # Whether the commit is that of a process which is working.
    has_worker = False
    race: Race | None = None

    def __init__(
        self,
        pages: Pages,
        definition: Definition,
        settings: Settings,
        now: int,
        stored: Stored | None = None,
        agenda: StoredAgenda | None = None,
    ) -> None:
        """`stored` and `agenda` are those of the row, if they are at hand."""
        self.pages = pages
        self.session = pages.session
        self.row = row = pages.row
        self.id = row.id
        self.hash = row.definition
        self.definition = definition
        self.machine = definition.machine
        self.settings = settings
        self.policy = settings.policy
        self.now = now
        # Transitions never go back in time, even if the clock does.
        self.time = now if now > row.updated_at else row.updated_at
        self.version = row.version
        self.entered_at = row.entered_at
        self.loaded, self.context_size, self.frame_size = stored or snapshots.read(pages, self.machine)
        self.snapshot = self.loaded
        # The context as text, once it has changed.
        self.context_text: str | None = None
        self.agenda = agenda or codec.decode(row, self.snapshot.context)
        self.was_paused = self.agenda.is_paused
        self.agenda.queue.pages = self.agenda.inbox.pages = self.agenda.actors.pages = pages
        # The pairs of instance and event id that the commit knows to be recorded.
        self.seen: set[tuple[str, str]] = set()
        # The rows of other tables that are written and deleted with this one, each with the name of its table.
        self.added: list[tuple[str, tuple[Any, ...]]] = []
        self.removed: list[tuple[str, tuple[Any, ...]]] = []
        self.precondition: Precondition | None = None
        # The trace that new effects belong to, and the context variables of the sender whose request is being applied.
        self.trace: str | None = None
        self.sender: Context | None = None
        # What to log and to count once the commit has succeeded.
        self.notices: list[Notice] = []
        self.outcomes: list[str] = []
        self.measures: list[tuple[Measure, int]] = []

    @property
    def is_ranked(self) -> bool:
        """Whether its chart or an ancestor's has a tenant or a priority."""
        chart = self.machine.chart
        return chart.tenant is not None or chart.priority is not None or self.agenda.inherited_rank is not None

    def is_child(self, src: str) -> bool:
        return self.machine.child(src) is not None

    def new_task(self, id: str, effect: Work) -> StoredTask:
        task = StoredTask(id, effect)
        task.trace = self.trace
        return task

    def switch(self, hash: str, definition: Definition) -> None:
        self.hash, self.definition, self.machine = hash, definition, definition.machine

    def expect_version(self, version: int | None) -> None:
        if version not in (None, self.version):
            raise ConflictError(f"instance {self.id!r} is at version {self.version}, not {version}")

    def note_seen(self, event_id: str) -> None:
        self.seen.add((self.id, event_id))
        self.added.append(("seen", (self.id, event_id)))

    def accept(self, event: Event) -> Event:
        """Adapters are for the version that this engine has; an instance on an older one gets events as they are."""
        adapter = self.settings.adapters.get(self.row.chart) if self.definition.is_current else None
        if adapter is not None:
            event = adapter.adapt(without_address(event)) | ({ADDRESS: event[ADDRESS]} if ADDRESS in event else {})
        return self.machine.accept(event)

    def step(self, event: Event, scratch: Scratch | None = None) -> Step:
        """With `scratch` the step may change the current ledger in place, so it has to be recorded."""
        if scratch is not None and self.frame_size + self.context_size + 2 * MAX_EVENT_SIZE >= MAX_SNAPSHOT_SIZE:
            scratch = None  # the snapshot might turn out too large, and the step then has to be undone
        settings, step = self.settings, self.machine.step
        return contained(
            settings, self.session, step, self.snapshot, event, self.time, settings.deps, None, scratch, self.id
        )

    def adopt(self, snapshot: Snapshot) -> None:
        """Take a snapshot that no transition made. Raises `KeyTakenError`, having changed nothing."""
        self.new_keys = [*self.new_keys, *self.keys_taken_by(snapshot)]
        self._time_states(snapshot)
        self.snapshot, self.context_text = snapshot, dumps(snapshot.context)
        self.context_size, self.frame_size = len(self.context_text), len(dumps(frame(snapshot)))

    def keys_taken_by(self, snapshot: Snapshot) -> list[str]:
        """Raises `KeyTakenError` if another instance has one of them."""
        return correlation.new_keys(self.session, self.id, self.snapshot if self.version else None, snapshot)

    def take_held_events(self) -> bool:
        """Queue the events that are held for its new keys, and say whether there were any."""
        since, self.new_keys = dict.fromkeys(self.new_keys, self.now), ()
        return self.deliver is not None and self.deliver(self, since)

    def _time_states(self, snapshot: Snapshot) -> None:
        known = self.state_times
        if known is None:
            known = dict.fromkeys(entries.lasting(self.loaded.configuration, self.row.status))
        paths = entries.lasting(snapshot.configuration, snapshot.status)
        self.state_times = {path: known.get(path, self.time) for path in paths}

    def entered(self) -> dict[str, int]:
        """By path, since when each of its active states has been active."""
        stored = entries.state_times(self.session, self.row, self.loaded.configuration)
        changed = {path: stored[path] if at is None else at for path, at in (self.state_times or {}).items()}
        times = stored if self.state_times is None else changed
        return dict.fromkeys(self.snapshot.configuration.paths, self.entered_at) | times

    def record(self, step: Step, event: Event, detail: Detail, first: Sequence[StoredTask] = ()) -> Refusal | None:
        """Make a step the next version, and return the reason if it was ignored. `first` go before its effects.

        Having changed nothing, it raises `DataError` if its snapshot is too large, or `KeyTakenError`.
        """
        before, snapshot, text = self.snapshot, step.snapshot, dumps(event)
        may_take = self.machine.chart.correlation_keys and (snapshot.context is not before.context or not self.version)
        new_keys = self.keys_taken_by(snapshot) if may_take else None
        is_large = self.context_size >= answers.MIN_CONTEXT_SIZE
        self._measure(step, snapshot, len(text))
        self.snapshot = snapshot
        if new_keys:
            self.new_keys = [*self.new_keys, *new_keys]
        for task in first:
            self.agenda.queue.append(task)
        rules.record(self, step, self.version)
        detail.emitted = [effect.event for effect in step.effects if effect.__class__ is Emit]
        detail.answers, detail.offered = step.answers or [], step.offered
        if is_large and detail.answers:
            detail.differences = answers.as_differences(detail.answers, before.context, snapshot.context)
            detail.answers = () if detail.differences else detail.answers
        if snapshot.configuration is not before.configuration or snapshot.ledger.status != before.ledger.status:
            self.entered_at = self.time
            if snapshot.configuration.lasting or before.configuration.lasting:
                self._time_states(snapshot)
        if step.outcome == "ignored":
            reason = reason_for(self.machine, step)
            detail.refusal = storable(str(reason)[:_LONGEST_REFUSAL])
            self.add_entry(step.outcome, text, detail)
            self.log(logging.WARNING, *log_line(reason))
            return reason
        self.add_entry(step.outcome, text, detail)
        if step.outcome == "late":
            self.log(logging.INFO, "Event %r came too late for instance %r", event["type"], self.id)
        return None

    def _measure(self, step: Step, snapshot: Snapshot, event_size: int) -> None:
        before = self.snapshot
        context_text, context_size, frame_size = self.context_text, self.context_size, self.frame_size
        if snapshot.context is not before.context:
            context_size = len(context_text := dumps(snapshot.context))
        if snapshot.ledger is not before.ledger or step.original is not None:
            # Measuring every time would make a wide fan-out quadratic.
            frame_size += event_size + 100
            has_new_fan = not snapshot.ledger.fans.keys() <= before.ledger.fans.keys()
            if frame_size + context_size > MAX_SNAPSHOT_SIZE or len(step.effects) > 8 or has_new_fan:
                frame_size = len(dumps(frame(snapshot)))
        if frame_size + context_size > MAX_SNAPSHOT_SIZE and step.outcome in ("applied", "deferred"):
            raise DataError(f"the snapshot would be larger than the limit of {MAX_SNAPSHOT_SIZE >> 20} MiB")
        self.context_text, self.context_size, self.frame_size = context_text, context_size, frame_size

    def add_entry(self, outcome: str, event: str, detail: Detail, has_checkpoint: bool = False) -> None:
        """Add the next version to the journal. `event` is JSON text."""
        self.version += 1
        if has_checkpoint or journal.is_checkpoint_due(self.version, self.frame_size + self.context_size):
            detail.checkpoint = Checkpoint(self.hash, frame(self.snapshot), self.snapshot.context)
        state, text = self.snapshot.configuration.text, detail.text()
        self.added.append(("journal", (self.id, self.version, self.time, outcome, state, event, text)))
        self.outcomes.append(outcome)
        self.pages.budget.bytes_left -= len(event) + len(text)

    def note_attempt(
        self, task: StoredTask, ending: notes.Ending, duration: int | None = None, fault: Fault | None = None
    ) -> None:
        error = fault.error if fault else None
        self.added.append(("notes", notes.of_attempt(self.pages, task, ending, self.now, duration, error)))

    def has_done(self, act: Act) -> bool:
        """Whether the action is a repeat of one in this commit or an earlier one."""
        is_in_commit = act.id is not None and any(name == "audit" and row[-1] == act.id for name, row in self.added)
        return is_in_commit or act.was_done(self.session, self.id)

    def audit(self, act: Act, versions: range = NO_VERSIONS, **details: Any) -> None:
        if row := act.row(self.now, self.id, versions, **details):
            self.added.append(("audit", tuple(row)))

    def command(self, target: str, verb: Verb, event: Event | None = None) -> None:
        """Queue a command for a parent or a child, as an effect of the last version."""
        self.agenda.queue.append(self.new_task(f"{self.version - 1}:{verb}", Command(target, verb, event)))

    def log(self, level: int, message: str, *arguments: Any, fault: Fault | None = None) -> None:
        self.notices.append(Notice(level, message, arguments, fault, self.sender))

    def new_incident(self, kind: IncidentKind, name: str, fault: Fault) -> OpenIncident:
        self.measures.append(("incident", 1))
        message = "Instance %r has an incident in state %r: %s failed with %r: %r"
        what = "the sequence" if kind == "gap" else f"{kind} {name!r}"
        arguments = (self.id, self.snapshot.state, what, fault.error["type"], fault.error["message"])
        self.log(logging.ERROR, message, *arguments, fault=fault)
        incident = OpenIncident(kind, name, self.now, fault)
        note = notes.IncidentNote(kind, name, self.now, *fault)
        self.added.append(("notes", notes.of_incident(self.id, self.version, len(self.added), note)))
        if kind != "gap":
            self.agenda.incidents.append(incident)
        return incident

    def add_dead_letter(self, event: Event, event_id: str | None, fault: Fault) -> None:
        id = letter_id(self.now)
        letter = StoredLetter({"instance_id": self.id, "event": event, "event_id": event_id}, fault)
        self.added.append(("dead_letters", (self.id, id, self.now, letter.text(), id)))
        self.measures.append(("dead letter", 1))
        message = "Event %r for instance %r is now the dead letter %s: %r"
        self.log(logging.ERROR, message, event["type"], self.id, id, fault.error["message"], fault=fault)
