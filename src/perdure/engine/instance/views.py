"""Stored rows as the records that callers get."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from perdure.chart.data import loads
from perdure.core.configuration import Configuration
from perdure.core.definitions import from_definition
from perdure.core.effects import StopActor
from perdure.core.machine import Machine
from perdure.core.snapshot import Ledger, Snapshot, Status
from perdure.engine.instance import codec, snapshots, steps
from perdure.engine.instance.actors import Actors, token_of
from perdure.engine.instance.agenda import StoredAgenda
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.faults import StoredLetter
from perdure.engine.instance.pages import Pages
from perdure.engine.instance.snapshots import consistently
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.limits import Limit
from perdure.engine.records import DeadLetter, EffectStatus, Incident, Instance, Key, PendingEffect, Timer
from perdure.engine.store.base import Session
from perdure.engine.store.rows import Row
from perdure.errors import ChartError


class Scene(NamedTuple):
    """What has to be read from the database to say why an effect waits."""

    now: Callable[[], int]
    limits_on: Callable[[StoredTask], list[Limit]]


def _pending(task: StoredTask) -> PendingEffect:
    status: EffectStatus = "held" if task.stage in ("failed", "unhandled") else task.stage
    if status == "waiting" and task.due and (task.failures or task.postponements):
        status = "retrying"
    elif status == "ended" and isinstance(task.effect, StopActor) and task.is_stopped:
        status = "waiting"  # for its function to settle
    return PendingEffect(task.id, task.effect.kind, task.name, status, task.attempts, task.due or None, task.error)


def _explained(task: StoredTask, agenda: StoredAgenda, scene: Scene) -> PendingEffect:
    effect = _pending(task)
    is_queued = any(task is each for each in agenda.queue.front[0 if agenda.settling else 1 :])
    if effect.status not in ("waiting", "retrying", "held"):
        return effect
    if effect.status == "held" or agenda.is_paused or (agenda.is_queue_held and task in agenda.queue.front):
        return replace(effect, waits_for="operator")
    if is_queued or task.stage != "waiting":
        return replace(effect, waits_for="turn")
    if task.due and task.due > scene.now():
        return replace(effect, waits_for="retry")
    limits = scene.limits_on(task)
    return replace(effect, waits_for="limit" if limits else "worker", limits=limits)


def _with_steps(session: Session, id: str, task: StoredTask, effect: PendingEffect) -> PendingEffect:
    if task.steps:
        effect = replace(effect, steps=list(dict(steps.names(session, id, task.id))))
    last = steps.last_progress(session, id, task.id) if task.reported else None
    return effect if last is None else replace(effect, progress=loads(last))


def instance_of(
    row: Row,
    machine: Machine,
    snapshot: Snapshot,
    created: bool = False,
    list_actors: Callable[[Actors], Iterable[StoredTask]] = lambda actors: actors.loaded.values(),
    explain: Callable[[StoredTask, StoredAgenda], PendingEffect] | None = None,
) -> Instance:
    agenda, incident = codec.decode(row), None
    if it := agenda.incident:
        error, traceback = it.fault
        incident = Incident(it.kind, it.name, error, it.at, it.effect_id, it.attempts, traceback, it.child)
    timers = sorted((timer["due"], timer["token"], key) for key, timer in snapshot.ledger.timers.items())
    early = sum(len(each.early) for each in agenda.sequences.values()) + sum(map(len, agenda.windows.values()))
    tasks = (*sorted(list_actors(agenda.actors), key=token_of), *agenda.settling, *agenda.queue.front)
    return Instance(
        row.id,
        row.chart,
        machine.version,
        row.definition,
        row.execution,
        row.parent,
        row.version,
        snapshot,
        incident,
        [Timer(key, due) for due, _, key in timers],
        [explain(task, agenda) if explain else _pending(task) for task in tasks],
        len(agenda.queue) + len(agenda.settling) + agenda.actors.count_unended(),
        len(agenda.inbox) + early,
        row.created_at,
        row.entered_at,
        row.updated_at,
        agenda.is_paused,
        min((time for time in (row.ready_at, row.wake_at) if time is not None), default=None),
        created,
    )


def snapshot_of(session: Session, catalog: Catalog, row: Row) -> Snapshot:
    """Raises `OvertakenError` if the row is out of date and its pages have gone."""
    return snapshots.read(Pages(session, row), catalog.get(session, row.definition).machine).snapshot


def described(session: Session, catalog: Catalog, row: Row, scene: Scene | None = None) -> Instance:
    """With a `scene`, each effect says what it waits for, and has its steps and progress."""

    def explain(task: StoredTask, agenda: StoredAgenda) -> PendingEffect:
        return _with_steps(session, row.id, task, _explained(task, agenda, scene)) if scene else _pending(task)

    def describe(row: Row) -> Instance:
        machine, snapshot = catalog.get(session, row.definition).machine, snapshot_of(session, catalog, row)
        return instance_of(row, machine, snapshot, False, lambda actors: actors.peek(session, row.id), explain)

    return consistently(session, row, describe)


def outline(session: Session, catalog: Catalog, row: Row) -> Instance:
    """An instance without its context, timers and output, for lists that show none of them."""
    machine = catalog.get(session, row.definition).machine
    configuration = configuration_of(session, catalog, row.definition, row.frame)
    return instance_of(row, machine, Snapshot(configuration, {}, Ledger(cast(Status, row.status))))


def is_settled(row: Row) -> bool:
    """Whether the instance has ended and its last effect has run. Actors that it stopped are not waited for."""
    return row.status != "active" and not codec.decode(row).has_effects


def configuration_of(session: Session, catalog: Catalog, definition: str, value: str) -> Configuration:
    """`value` is the state's value as JSON, or a frame, which begins with that."""
    return catalog.get(session, definition).machine.program.configurations.of_json(value.partition("\n")[0])


def dead_letter_of(instance: str, id: str, at: int, body: str) -> DeadLetter:
    letter = StoredLetter.parse(body)
    to, event, event_id = map((letter.message or {}).get, ("instance_id", "event", "event_id"))
    to, key = (None, Key(**to)) if isinstance(to, dict) else (to, None)
    return DeadLetter(id, to, event, event_id, letter.fault.error, letter.fault.traceback, at, letter.body, key)


class Obstacles(NamedTuple):
    """Why an engine cannot run a definition. All are empty if it lacks the chart."""

    is_newer: bool = False
    # The kind and the name of each function that is no longer bound.
    unbound: Sequence[tuple[str, str]] = ()
    misfits: Sequence[str] = ()


def obstacles(session: Session, catalog: Catalog, instance: Instance) -> Obstacles | None:
    definition, stored = catalog.get(session, instance.definition), session.definition(instance.definition)
    current = catalog.current.get(instance.chart)
    if definition.works or stored is None:
        return None
    if current is None or catalog.is_later(session, definition.machine, stored[2], current):
        return Obstacles(is_newer=current is not None)
    try:
        return Obstacles(unbound=list(from_definition(stored[1], current.whole).program.compiled.unbound))
    except ChartError as error:
        return Obstacles(misfits=[problem.message for problem in error.problems])
