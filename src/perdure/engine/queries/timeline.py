"""An instance's story for an operator: its steps, each with its effects, their attempts, and the incidents after it.

The journal has no effects, so they come from a replay. The notes say how they went, and one that has no note and is
not pending has succeeded at once. Release 0.1.0 kept no notes, so of its effects only the journal can tell.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from perdure.chart.data import dumps, loads
from perdure.chart.durations import iso
from perdure.core.effects import Action, Send, StartActor
from perdure.durable.agenda import Task
from perdure.durable.ids import child_id
from perdure.engine.instance import audit, codec, journal, notes
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.notes import Attempt, Ending, IncidentNote
from perdure.engine.instance.snapshots import row_of
from perdure.engine.records import AuditEntry, Instance, JournalEntry, PendingEffect
from perdure.engine.store import notes as stored_notes
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.engine.store.rows import PAGE_BYTES
from perdure.errors import PerdureError

Kind = Literal["events", "timers", "results", "trouble", "operators"]
_JournalRow = tuple[int, int, str, str, str, str]

# One search of a journal ends at either bound, and says how far it got.
MAX_SEARCHED, _MAX_BYTES_SEARCHED = 5000, 8 << 20
MAX_NOTES = 1000
_CHUNK = 250
_REMEDIES: dict[str, Ending] = {"perdure.skip": "skipped", "perdure.cancel": "discarded"}


class Window(NamedTuple):
    """The last `size` steps up to `last` that are of a `kind` and have a `text`. The step `chosen` is replayed."""

    last: int
    size: int
    kind: Kind | None = None
    text: str = ""
    chosen: int | None = None

    @property
    def is_filtered(self) -> bool:
        return bool(self.kind or self.text)


@dataclass(slots=True)
class EffectStory:
    """It has an `ending` unless it is pending, or what is stored does not tell."""

    name: str
    kind: str = ""
    ending: Ending | None = None
    pending: PendingEffect | None = None
    attempts: list[Attempt] = field(default_factory=list)
    child: str | None = None
    # For an actor, the milliseconds from its step to the one that took its result.
    result_after: int | None = None
    # Whether failed or slow attempts would have left notes.
    is_noted: bool = True


@dataclass(slots=True)
class StepStory:
    entry: JournalEntry
    action: AuditEntry | None
    # By id.
    effects: dict[str, EffectStory] = field(default_factory=dict)
    incidents: list[IncidentNote] = field(default_factory=list)


class Timeline(NamedTuple):
    """The steps are from the newest. `earlier` is the latest version that was not looked at, if there is one."""

    steps: list[StepStory]
    first_version: int
    earlier: int | None


class WaitingEvent(NamedTuple):
    """An event that is stored and not yet applied. One that came `early` is known only by its number or time."""

    why: Literal["queued", "early"]
    name: str
    at: int | None = None


def read(session: Session, catalog: Catalog, instance: Instance, window: Window) -> Timeline:
    first = journal.first_version(session, instance.id)
    rows, reached = _search(session, instance.id, window, first)
    actions = audit.by_version(session, instance.id, rows[-1][0], rows[0][0]) if rows else {}
    steps = {row[0]: StepStory(journal.entry_of(*row).entry, actions.get(row[0])) for row in rows}
    # The steps that a filter finds lie far apart, and each would need a replay of its own.
    replayed = [each for each in steps if each == window.chosen or not window.is_filtered]
    try:
        if replayed:
            _add_effects(session, catalog, instance.id, steps, max(min(replayed) - 1, first), max(replayed))
    except DatabaseError:
        raise
    except PerdureError:
        pass  # A journal that cannot be replayed is when an operator most needs to see its entries.
    _add_remedies(session, instance, steps)
    _add_notes(session, instance.id, steps)
    _add_pending(instance, steps)
    return Timeline(list(steps.values()), first, reached - 1 if reached > first else None)


def _search(session: Session, id: str, window: Window, first: int) -> tuple[list[_JournalRow], int]:
    """The rows that match, from the newest, and the earliest version that was looked at."""
    found, size, reached = list[_JournalRow](), 0, window.last + 1
    while reached > max(first, window.last - MAX_SEARCHED + 1) and size < _MAX_BYTES_SEARCHED:
        last, reached = reached - 1, max(reached - (_CHUNK if window.is_filtered else window.size), first)
        matches = _matcher(session, id, window, reached, last)
        for row in reversed(list(_rows(session, id, reached, last))):
            size += len(row[4]) + len(row[5])
            found += [row] if matches(row) else []
            if len(found) == window.size:
                return found, row[0]
    return found, reached


def _rows(session: Session, id: str, first: int, last: int) -> Iterator[_JournalRow]:
    while first <= last and (page := session.journal(id, first - 1, last - first + 1)):
        yield from (row for row in page if row[0] <= last)
        first = page[-1][0] + 1


def _matcher(session: Session, id: str, window: Window, first: int, last: int) -> Callable[[_JournalRow], bool]:
    kind, text, as_stored = window.kind, window.text.casefold(), dumps(window.text)[1:-1].casefold()
    troubled = stored_notes.versions_with(session, id, first, last, notes.TROUBLE) if kind == "trouble" else ()
    actions = audit.by_version(session, id, first, last) if kind == "operators" else ()

    def matches(row: _JournalRow) -> bool:
        version, _, outcome, state, event, _ = row
        if text and not (text in state.casefold() or as_stored in event.casefold()):
            return False
        if kind is None or kind == "operators":
            return kind is None or outcome == "operator" or version in actions
        type = str(loads(event)["type"])
        match kind:
            case "events":
                return outcome != "operator" and (type == "xstate.release" or not type.startswith("xstate."))
            case "timers":
                return type.startswith("xstate.after.")
            case "results":
                return type.startswith(("xstate.done.actor.", "xstate.error.actor."))
            case "trouble":
                return version in troubled or outcome in ("ignored", "late") or type.startswith("xstate.error.")

    return matches


def _add_effects(
    session: Session, catalog: Catalog, id: str, steps: dict[int, StepStory], first: int, last: int
) -> None:
    actors: dict[int, tuple[EffectStory, int]] = {}
    for moment in journal.replay(session, catalog, id, first, last):
        entry, step = moment.entry, steps.get(moment.entry.version)
        if entry.event["type"].startswith(("xstate.done.actor.", "xstate.error.actor.")):
            story, began = actors.get(entry.event["token"], (None, 0))
            if story:
                story.ending, story.result_after = "failed" if "error" in entry.event else "succeeded", entry.at - began
        if step is None:
            continue
        for position, effect in enumerate(moment.effects):
            # An operator's change has only the actors that it started, so their positions are not known.
            if isinstance(effect, Action | StartActor | Send) and entry.outcome != "operator":
                task = Task(f"{entry.version - 1}:{position}", effect)
                story = step.effects[task.id] = EffectStory(task.name, effect.kind, "succeeded")
                if isinstance(effect, StartActor):
                    actors[effect.token] = story, entry.at
                    story.child = child_id(id, effect.id, effect.token) if moment.machine.child(effect.src) else None


def _add_remedies(session: Session, instance: Instance, steps: dict[int, StepStory]) -> None:
    """Take back the success of effects that an operator gave up, or whose ending may have gone unrecorded."""
    stories = [(version, id, story) for version, step in steps.items() for id, story in step.effects.items()]
    if not stories:
        return
    since, last = stored_notes.kept_since(session), min(max(steps) + MAX_SEARCHED, instance.version)
    for version, _, story in stories:
        story.is_noted = steps[version].entry.at >= since
        may_have_been_stopped = story.kind == "start_actor" and not story.child and story.result_after is None
        if not story.is_noted and (may_have_been_stopped or last < instance.version):
            story.ending = None
    for at, text in stored_notes.operators_events(session, instance.id, stories[-1][0], last):
        event = loads(text)
        incident = event.get("incident", {})
        if "effect" not in incident:
            continue
        for version, id, story in stories:
            if id == incident["effect"]:
                story.is_noted, story.ending = False, _REMEDIES.get(event["type"], story.ending)
            elif event["type"] == "perdure.cancel" and incident["kind"] != "actor" and version < at:
                story.ending = "discarded" if _order(id) > _order(incident["effect"]) else story.ending


def _add_notes(session: Session, id: str, steps: dict[int, StepStory]) -> None:
    found, attempts = stored_notes.of_versions(session, id, steps, MAX_NOTES), defaultdict(list)
    for version, body in found:
        if isinstance(note := notes.parse(body), IncidentNote):
            steps[version].incidents.append(note)
        else:
            attempts[version, note.effect_id].append(note)
    for (version, effect_id), own in attempts.items():
        story = steps[version].effects.setdefault(effect_id, EffectStory(own[0].name))
        own.sort(key=lambda each: (each.number, each.ending in ("skipped", "discarded")))
        story.attempts, story.ending = [it for it in own if it.ending not in ("skipped", "discarded")], own[-1].ending
    if len(found) == MAX_NOTES or sum(len(body) for _, body in found) >= PAGE_BYTES:
        for story in (it for version, step in steps.items() if version <= found[-1][0] for it in step.effects.values()):
            story.ending = None


def _order(effect_id: str) -> tuple[int, float]:
    index, _, position = effect_id.partition(":")
    return int(index), int(position) if position.isdecimal() else float("inf")


def _add_pending(instance: Instance, steps: dict[int, StepStory]) -> None:
    for effect in instance.effects:
        step = steps.get(notes.version_of(effect.id))
        if step and (effect.id in step.effects or effect.kind in ("action", "start_actor", "send_event")):
            story = step.effects.setdefault(effect.id, EffectStory(effect.name, effect.kind))
            story.pending, story.ending = effect, None
    if instance.effects and instance.unfinished_effects > sum(each.status != "ended" for each in instance.effects):
        # An instance lists only the front of a long queue.
        last_listed = _order(instance.effects[-1].id)
        for id, story in (each for step in steps.values() for each in step.effects.items()):
            if story.pending is None and _order(id) > last_listed:
                story.pending, story.ending = PendingEffect(id, story.kind, story.name, "waiting", 0, None, None), None


def waiting_events(session: Session, id: str, limit: int) -> list[WaitingEvent]:
    """The first of those that the instance's row has, in the order in which they are to be applied."""
    agenda = codec.decode(row_of(session, id))
    queued = [WaitingEvent("queued", it.event["type"], it.at or None) for it in agenda.inbox.front]
    early = [
        WaitingEvent("early", f"Number {number}{f' of {source}' if source else ''}, which waits for {sequence.next}")
        for source, sequence in agenda.sequences.items()
        for number in sorted(sequence.early)[:limit]
    ]
    early += [
        WaitingEvent("early", f"Stamped {iso(each.timestamp)}, and waits for earlier ones")
        for waiting in agenda.windows.values()
        for each in waiting[:limit]
    ]
    return (queued + early)[:limit]
