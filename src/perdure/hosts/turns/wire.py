"""The codec for format 1: an instance's state, and the messages in its queues, as the text that a host holds."""

import re
from dataclasses import dataclass, field
from typing import Any

from perdure.chart.data import dumps, is_unicode, loads
from perdure.chart.records import as_text
from perdure.core.effects import CancelTimer, ScheduleTimer, StartActor
from perdure.core.machine import Machine
from perdure.core.snapshot import BETWEEN_RELATIVES, STOP, next_timer
from perdure.durable import rules
from perdure.durable.agenda import Agenda, Arrival, Child, Command, Ending, Parent, Task
from perdure.durable.attempts import AttemptOutcome
from perdure.durable.ids import MAX_ID_LENGTH, digest
from perdure.errors import DataError, SnapshotError
from perdure.hosts.common import LARGEST_DEAD_LETTER, MAX_DEAD_LETTERS
from perdure.hosts.turns.state import Data, Limits, Setting, State

FORMAT = 1
_LARGEST_ERROR = 30_000
MAX_DEAD_LETTER_BYTES = 30_000

_CANCELLED = {"type": "CancelledError", "message": "the function was cancelled", "data": None}


@dataclass
class Saved:
    """All that is kept of an instance, under its stored names."""

    id: str
    chart: str
    execution: str
    # The `id` of the parent, the `actor` and `token` that it knows this child by, and whether it will `settle` it.
    parent: Data | None = None
    format: int = FORMAT
    snapshot: Data | None = None
    index: int = 0
    now: int = 0
    # Each entry has the `input` of the first transition, or an `event` and its time. A tick's event is null.
    inbox: list[Data] = field(default_factory=list)
    # The stops that wait for an actor to settle, which are marked `told`, and then the queue of effects.
    line: list[Data] = field(default_factory=list)
    # How often the first effect, or else the next transition, has failed, and when it is tried again.
    failures: int = 0
    resume: int | None = None
    # Invoked functions and children that have not ended, by token.
    jobs: dict[str, Data] = field(default_factory=dict)
    children: dict[str, str] = field(default_factory=dict)
    failure: Data | None = None
    reported: bool = False
    dead_letters: list[Data] = field(default_factory=list)

    @classmethod
    def read(cls, text: str) -> "Saved":
        return cls.of(loads(text))

    @classmethod
    def of(cls, fields: Data) -> "Saved":
        if fields["format"] != FORMAT:
            raise SnapshotError(f"instance {fields['id']!r} was saved by a newer perdure")
        return cls(**fields)

    @classmethod
    def begin(cls, start: Data) -> "Saved":
        """The state that the message which starts an instance gives."""
        return cls(**start["start"], inbox=[{"input": start["input"]}])

    @property
    def text(self) -> str:
        return dumps(vars(self))

    @property
    def size(self) -> int:
        """Dead letters have room of their own, so that one refused event cannot cause the next to be refused."""
        return len(dumps({**vars(self), "dead_letters": []}).encode())


def decode(saved: Saved, setting: Setting) -> State:
    """Raises if the deployed charts do not fit the instance. The host then waits for a deploy that does."""
    agenda = Agenda[Task](parent=_parent(saved))
    snapshot = setting.machine(saved.chart).restore(saved.snapshot) if saved.snapshot and not saved.failure else None
    kept = saved.snapshot, saved.index, saved.now, saved.dead_letters
    state = State(setting, saved.id, saved.chart, saved.execution, agenda, snapshot, *kept)
    agenda.actors = {int(token): decode_job(saved, token, state.machine) for token in saved.jobs}
    # The format does not say which actor a child is, since the child's report does.
    agenda.children = {int(token): Child(id, "") for token, id in saved.children.items()}
    for entry in saved.line:
        task = _task(entry, state.machine, agenda.parent)
        (agenda.settling if entry.get("told") else agenda.queue).append(task)
        if entry.get("told") and (child := agenda.children.get(entry["effect"]["token"])):
            child.is_stopped = True
    for entry in saved.inbox:
        _decode_arrival(state, entry)
    if saved.failure:
        agenda.ending = Ending("error", error=saved.failure)
    if not saved.reported:
        rules.queue_report(state, "report")
    # `resume` is not read, because the host has waited for it before it asks for a turn.
    if agenda.queue:
        first = agenda.queue[0]
        first.failures, first.attempts = saved.failures, saved.failures + first.postponements
    else:
        agenda.transition_failures = saved.failures
    return state


def decode_job(saved: Saved, token: str, machine: Machine) -> Task:
    """A job's `attempt` is the one that is running, or with a `due` the one to come."""
    job = saved.jobs[token]
    task = _task(job, machine, _parent(saved))
    task.attempts, task.failures = job["attempt"] - 1, job["attempt"] - 1 - task.postponements
    task.due, task.was_tried, task.is_stopped = job["due"] or 0, task.attempts > 0, job.get("stopped", False)
    if job["due"] is None:
        rules.attempt_began(task)
    return task


def _parent(saved: Saved) -> Parent | None:
    link = saved.parent
    if link is None:
        return None
    return Parent(link["id"], link["actor"], link["token"], settles=link["settle"], is_told=saved.reported)


def _task(entry: Data, machine: Machine, parent: Parent | None) -> Task:
    effect = machine.restore_effect(entry["effect"])
    assert not isinstance(effect, ScheduleTimer | CancelTimer)
    if parent:
        rules.inherit_settle(parent, effect)
    return Task(entry["id"], effect, postponements=entry.get("postponements", 0))


def _decode_arrival(state: State, entry: Data) -> None:
    if "input" in entry:
        state.input = entry["input"]
    elif entry.get("unfit"):
        actors = state.snapshot.ledger.actors.values() if state.snapshot else ()
        if any(actor["token"] == entry["event"]["token"] for actor in actors):
            state.unfit = entry["unfit"]
    elif event := entry.get("event"):
        is_result = event["type"].startswith("xstate.") and not event["type"].startswith((STOP, *BETWEEN_RELATIVES))
        state.agenda.inbox.append(Arrival(event, entry["at"], attempt=0 if is_result else None))
    else:
        state.tick = entry["at"]


def encode(state: State) -> Saved:
    """The format has no place for a pending report, an actor that has ended, or a child that nothing waits for."""
    agenda, parent = state.agenda, state.agenda.parent
    saved = Saved(state.id, state.chart, state.execution, snapshot=state.shown, index=state.index, now=state.now)
    saved.failure, saved.dead_letters = agenda.ending and agenda.ending.error, state.dead_letters
    if parent:
        saved.parent = {"id": parent.id, "actor": parent.actor, "token": parent.token, "settle": parent.settles}
        saved.reported = parent.is_told and not any(isinstance(task.effect, Command) for task in agenda.queue)
    if not rules.ending_of(state):
        saved.inbox = [{"event": each.event, "at": each.at} for each in agenda.inbox]
        if state.snapshot is None:
            saved.inbox.insert(0, {"input": state.input})
        elif (timer := next_timer(state.snapshot)) and timer[0] <= state.tick:
            saved.inbox.append({"event": None, "at": state.tick})
    saved.line = [{**_entry(task), "told": True} for task in agenda.settling]
    saved.line += [_entry(task) for task in agenda.queue if not isinstance(task.effect, Command)]
    saved.failures = agenda.queue[0].failures if agenda.queue else agenda.transition_failures
    saved.resume = (agenda.queue[0].due if agenda.queue else agenda.transition_due) or None
    for task in agenda.actors.values():
        if isinstance(task.effect, StartActor) and task.stage in ("waiting", "running"):
            job = {**_entry(task), "attempt": task.failures + task.postponements + 1, "due": task.due or None}
            saved.jobs[str(task.effect.token)] = {**job, "stopped": True} if task.is_stopped else job
    settling = agenda.settling_tokens()
    for token, child in agenda.children.items():
        if not child.is_stopped or token in settling:
            saved.children[str(token)] = child.id
    return saved


def _entry(task: Task) -> Data:
    assert not isinstance(task.effect, Command)
    entry = {"id": task.id, "effect": task.effect.to_json()}
    return {**entry, "postponements": task.postponements} if task.postponements else entry


def encode_outcome(token: str, attempt: int, outcome: AttemptOutcome, limits: Limits) -> str:
    """The message that tells an instance how an attempt at one of its jobs ended."""
    head = {"job": token, "attempt": attempt}
    if outcome.kind == "succeeded":
        try:
            return message_text({**head, "output": outcome.output}, "the output", limits)
        except DataError as too_large:
            outcome = AttemptOutcome.unfit(too_large)
    error = small_error(outcome.fault.error) if outcome.fault else _CANCELLED
    ending = {"unfit": error} if outcome.kind == "unfit" else {"error": error, "retry": outcome.kind != "refused"}
    return dumps({**head, **ending, **({"after": outcome.retry_after} if outcome.retry_after else {})})


def add_dead_letter(letters: list[Data], event: Data, error: Data) -> None:
    """The oldest letters make room for the new one."""
    kept = event if len(dumps(event).encode()) <= LARGEST_DEAD_LETTER else {"type": event["type"]}
    letters.append({"event": kept, "error": small_error(error)})
    while len(letters) > MAX_DEAD_LETTERS or len(dumps(letters).encode()) > MAX_DEAD_LETTER_BYTES:
        del letters[0]


def checked_id(given: Any, name: str) -> str:
    id = as_text(given)
    if not isinstance(id, str) or not 0 < len(id) <= MAX_ID_LENGTH or not is_unicode(id):
        raise DataError(f"{name} must be text of 1 to {MAX_ID_LENGTH} characters")
    return id


def key_of(id: str) -> str:
    """Rivet's keys are short and split at commas, and Inngest's expressions cannot hold every character."""
    return id if re.fullmatch(r"[\w.:-]{1,60}", id, re.ASCII) else f"~{digest(id)}"


def message_text(body: Data, name: str, limits: Limits) -> str:
    text = dumps(body)
    if (size := len(dumps(text).encode())) > limits.message:
        raise DataError(f"{name} takes {size:,} bytes, but a message on {limits.host} may take {limits.message:,}")
    return text


def small_error(error: Data) -> Data:
    """Cut an error that is too large for a message, since a failure has to arrive even if its details cannot."""
    if len(dumps(dumps(error)).encode()) < _LARGEST_ERROR:
        return error
    return {"type": error["type"][:500], "message": f"{error['message'][:2000]} (cut short)", "data": None}
