"""Reading the journal, and rebuilding past states from it. No function of the user's is called."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple, cast

from perdure.chart.data import Event, dumps, loads
from perdure.core.effects import Effect, StartActor
from perdure.core.machine import Machine
from perdure.core.restore import thaw
from perdure.core.snapshot import Snapshot
from perdure.engine.arguments import instance_key, whole
from perdure.engine.instance import answers, audit
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.snapshots import row_of
from perdure.engine.records import EntryOutcome, JournalEntry
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row
from perdure.errors import StoreError, UsageError

CHECKPOINT_INTERVAL = 100
# A snapshot has a checkpoint half as often each time that its size doubles from here, so that they cost no more.
_CHECKPOINT_SIZE = 100_000
_PAGE = 1000


class Checkpoint(NamedTuple):
    definition: str
    frame: dict[str, Any]
    context: dict[str, Any]


@dataclass(slots=True)
class Detail:
    """What an entry has beside its event, most of it for a replay."""

    event_id: str | None = None
    # What the user's functions answered, in order.
    answers: Sequence[Any] = ()
    # The deferred event that was offered again.
    offered: Event | None = None
    emitted: Sequence[Event] = ()
    # The definition that the instance started on, and the actors that an operator's change started.
    definition: str | None = None
    started: Sequence[dict[str, Any]] = ()
    checkpoint: Checkpoint | None = None
    # In place of `answers`, the same in the form of `answers.py`. Release 0.1.0 then finds none, and fails.
    differences: Sequence[Any] = ()
    # Why the event was ignored. A replay cannot tell what a guard said.
    refusal: str | None = None

    def text(self) -> str:
        values = _VALUES(self)
        return dumps({key: value for key, value in zip(_KEYS, values, strict=True) if value}) if any(values) else ""

    @staticmethod
    def parse(text: str) -> "Detail":
        stored = loads(text or "{}")
        detail = Detail(
            **{field.name: stored[key] for field, key in zip(fields(Detail), _KEYS, strict=True) if key in stored}
        )
        detail.checkpoint = detail.checkpoint and Checkpoint._make(detail.checkpoint)
        return detail


_KEYS = ("id", "answers", "offered", "emitted", "definition", "started", "checkpoint", "differences", "refusal")
_VALUES = attrgetter(*(each.name for each in fields(Detail)))


class Recorded(NamedTuple):
    """An entry as callers see it, and as it is replayed: `event` is what the machine was given."""

    entry: JournalEntry
    event: Event
    detail: Detail


@dataclass(slots=True)
class Moment:
    """An instance at one version. `asked` pairs the functions that its transition called with their answers."""

    entry: JournalEntry
    event: Event
    detail: Detail
    definition: str
    machine: Machine
    snapshot: Snapshot
    effects: Sequence[Effect]
    asked: list[tuple[str, Any]]


def is_checkpoint_due(version: int, size: int) -> bool:
    return version % (CHECKPOINT_INTERVAL << (size // _CHECKPOINT_SIZE).bit_length()) == 0


def entry_of(version: int, at: int, outcome: str, state: str, text: str, more: str) -> Recorded:
    event, detail = loads(text), Detail.parse(more)
    about = (cast(EntryOutcome, outcome), state, detail.event_id, list(detail.emitted), detail.refusal)
    return Recorded(JournalEntry(version, at, detail.offered or event, *about), event, detail)


def entries(session: Session, id: str, after: int, limit: int | None) -> Iterator[Recorded]:
    left = float("inf") if limit is None else limit
    while left > 0 and (page := session.journal(id, after, int(min(left, _PAGE)))):
        yield from starmap(entry_of, page)
        after, left = page[-1][0], left - len(page)


def history(id: Any, after: Any, limit: Any) -> Callable[[Session], Iterator[JournalEntry]]:
    """Check a caller's arguments, and give the query."""
    key, start, count = instance_key(id), whole(after, "after", 0), None if limit is None else whole(limit, "limit")

    def query(session: Session) -> Iterator[JournalEntry]:
        latest = row_of(session, key).version
        actions = audit.by_version(session, key, start + 1, min(start + (count or latest), latest))
        for entry, *_ in entries(session, key, start, count):
            action = actions.get(entry.version)
            yield replace(entry, by=action.by, reason=action.reason) if action else entry

    return query


def _recalling(given: Sequence[Any], asked: list[tuple[str, Any]]) -> Callable[[str], Any]:
    def recall(name: str) -> Any:
        asked.append((name, given[len(asked)]))
        return asked[-1][1]

    return recall


def first_version(session: Session, id: str) -> int:
    """Where the journal begins. One that was trimmed begins with a checkpoint."""
    return next((each.entry.version for each in entries(session, id, 0, 1) if each.detail.checkpoint), 1)


def _checkpoint_before(session: Session, id: str, version: int) -> int:
    """A large snapshot has checkpoints only at multiples of twice the interval, or of four times, and so on."""
    interval = CHECKPOINT_INTERVAL
    while candidate := version - version % interval:
        if any(it.entry.version == candidate and it.detail.checkpoint for it in entries(session, id, candidate - 1, 1)):
            return candidate
        while candidate % interval == 0:
            interval *= 2
    if (first := first_version(session, id)) > version:
        raise UsageError(f"the journal of instance {id!r} was trimmed to version {first}, and {version} is needed")
    return first


def replay_all(session: Session, catalog: Catalog, row: Row) -> Iterator[Moment]:
    return replay(session, catalog, row.id, first_version(session, row.id), row.version)


def replay(session: Session, catalog: Catalog, id: str, first: int, last: int) -> Iterator[Moment]:
    """Each version up to `last`, from the last checkpoint that is not after `first`."""
    after = _checkpoint_before(session, id, first) - 1
    moment: Moment | None = None
    for expected, (entry, event, detail) in enumerate(entries(session, id, after, last - after), after + 1):
        if entry.version != expected:
            break
        asked: list[tuple[str, Any]] = []
        given = answers.restored(detail.differences, moment.snapshot.context) if moment else ()
        recall, effects = _recalling(given or detail.answers, asked), list[Effect]()
        if detail.checkpoint and (moment is None or entry.outcome == "operator"):
            definition, frame, context = detail.checkpoint
            machine = catalog.get(session, definition).machine
            snapshot = thaw(machine.program, dict(frame), context)
            effects = [machine.restore_effect(each) for each in detail.started]
        elif moment is None:
            definition = detail.definition or ""
            machine = catalog.get(session, definition).machine
            step = machine.begin(entry.event["input"], entry.at, None, recall, instance_id=id)
            snapshot, effects = step.snapshot, step.effects
        else:
            definition, machine, snapshot = moment.definition, moment.machine, moment.snapshot
            if entry.outcome != "operator":
                step = machine.step(snapshot, event, entry.at, None, recall, instance_id=id)
                snapshot, effects = step.snapshot, step.effects
        moment = Moment(entry, event, detail, definition, machine, snapshot, effects, asked)
        yield moment
    if moment is None or moment.entry.version != last:
        reached = moment.entry.version if moment else after
        raise StoreError(f"the journal of instance {id!r} lacks version {reached + 1}")


def moment_at(session: Session, catalog: Catalog, id: str, version: int) -> Moment:
    return deque(replay(session, catalog, id, version, version), maxlen=1)[0]


def version_at(session: Session, id: str, time: int, latest: int) -> int:
    """The last version at or before a time, or 0. Times in a journal never go back, so it can be bisected."""
    return bisect_right(range(latest), time, key=lambda after: session.journal(id, after, 1)[0][1])


class Started(NamedTuple):
    version: int
    effect: StartActor


def starts_of(session: Session, catalog: Catalog, id: str, version: int, tokens: set[int]) -> dict[int, Started]:
    """The effects that started these actors, looked for from `version` backwards."""
    found: dict[int, Started] = {}
    while len(found) < len(tokens):
        if version < 1:
            raise StoreError(f"the journal of instance {id!r} does not say how its actors were started")
        # From the checkpoint before, since a checkpoint's own effects are known only from the step that led to it.
        first = version
        for moment in replay(session, catalog, id, max(version - 1, 1), version):
            first = min(first, moment.entry.version)
            starts = (it for it in moment.effects if isinstance(it, StartActor) and it.token in tokens)
            found.update((it.token, Started(moment.entry.version, it)) for it in starts)
        version = first if first > 1 else 0
    return found
