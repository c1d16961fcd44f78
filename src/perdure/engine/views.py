"""Stored rows as the records that callers get."""

from typing import cast

from perdure.chart.data import loads
from perdure.core.machine import Machine
from perdure.core.snapshot import Ledger, Snapshot, Status
from perdure.engine import snapshots
from perdure.engine.agenda import Agenda
from perdure.engine.catalog import Catalog
from perdure.engine.pages import Pages
from perdure.engine.records import DeadLetter, EffectStatus, Incident, Instance, PendingEffect, Timer
from perdure.engine.snapshots import consistently
from perdure.engine.store.base import Row, Session
from perdure.engine.tasks import Task


def _pending(task: Task) -> PendingEffect:
    status: EffectStatus = "running" if task.lease else "retrying" if task.due and task.failures else "waiting"
    status = "held" if task.held else "ended" if task.ended else status
    return PendingEffect(task.id, task.effect.kind, task.name, status, task.attempts, task.due or None, task.error)


def instance_of(row: Row, machine: Machine, snapshot: Snapshot, created: bool = False) -> Instance:
    agenda = Agenda(row.agenda, snapshot.context)
    incident = None
    if it := agenda.incident:
        details = (it.get("effect"), it.get("attempts", 0), it["traceback"])
        incident = Incident(it["kind"], it["name"], it["error"], it["at"], *details)
    timers = sorted((timer["due"], timer["token"], key) for key, timer in snapshot.ledger.timers.items())
    early = sum(len(each.get("early", ())) for each in agenda.notes.get("sequences", {}).values())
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
        [_pending(task) for task in (*agenda.actors.loaded.values(), *agenda.line.front)],
        len(agenda.line) + agenda.actors.count_unended(),
        len(agenda.inbox) + early,
        row.created_at,
        row.entered_at,
        row.updated_at,
        "paused" in agenda.notes,
        min((time for time in (row.ready_at, row.wake_at) if time is not None), default=None),
        created,
    )


def snapshot_of(session: Session, row: Row, machine: Machine) -> Snapshot:
    """Raises `OvertakenError` if the row is out of date and its pages have gone."""
    return snapshots.read(Pages(session, row), machine).snapshot


def described(session: Session, catalog: Catalog, row: Row) -> Instance:
    def describe(row: Row) -> Instance:
        machine = catalog.get(session, row.definition).machine
        return instance_of(row, machine, snapshot_of(session, row, machine))

    return consistently(session, row, describe)


def outline(session: Session, catalog: Catalog, row: Row) -> Instance:
    """An instance without its context, timers and output, for lists that show none of them."""
    machine = catalog.get(session, row.definition).machine
    configuration = machine.program.configurations.of_json(row.frame.partition("\n")[0])
    return instance_of(row, machine, Snapshot(configuration, {}, Ledger(cast(Status, row.status))))


def is_settled(row: Row) -> bool:
    """Whether the instance has ended and its last effect has run. Actors that it stopped are not waited for."""
    return row.status != "active" and not (row.agenda and Agenda(row.agenda, {}).line.front)


def is_in(state: str, wanted: str) -> bool:
    return any(leaf == wanted or leaf.startswith(f"{wanted}.") for leaf in (state, *state.split(",")))


def dead_letter_of(instance: str, id: str, at: int, body: str) -> DeadLetter:
    data = loads(body)
    to, event, event_id = ((data["message"] or {}).get(key) for key in ("instance_id", "event", "event_id"))
    return DeadLetter(id, to, event, event_id, data["error"], data["traceback"], at, data.get("body"))
