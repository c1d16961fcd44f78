"""Checking live instances against a new version of their chart, and moving them to it."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from perdure.chart.problems import choices
from perdure.core.definitions import version_numbers
from perdure.core.effects import Action, StartActor
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.core.snapshot import SNAPSHOT, Snapshot
from perdure.core.step import Step
from perdure.engine.admin.sweeps import Progress, examine_all, pages_of, reasons_of
from perdure.engine.commit.requests import Operation
from perdure.engine.instance import journal, migrating
from perdure.engine.instance.journal import Moment
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.pages import Pages
from perdure.engine.records import Report
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import Session
from perdure.engine.store.errors import DatabaseError
from perdure.engine.store.rows import Row
from perdure.engine.store.scans import Scan
from perdure.errors import MigrationError, PerdureError
from perdure.logs import logger


def _live(runtime: Runtime, machine: Machine, migration: Migration, progress: Progress | None) -> Iterator[list[Row]]:
    def wanted(session: Session, rows: list[Row]) -> list[Row]:
        versions = [str(runtime.catalog.get(session, row.definition).machine.version) for row in rows]
        return [row for row, version in zip(rows, versions, strict=True) if version == str(migration.from_version)]

    charts = sorted({each.chart for each in runtime.read(Session.places)})
    if charts and machine.id not in charts:
        logger.warning("The database has no instance of chart %r; %s", machine.id, choices(machine.id, charts))
    for rows in pages_of(runtime, Scan(chart=machine.id, outdated_by=machine.hash), progress):
        yield rows if migration.from_version is None else runtime.read(wanted, rows)


def check(runtime: Runtime, machine: Machine, migration: Migration, replay: bool, progress: Progress | None) -> Report:
    """It writes nothing, and the machine's names need not be bound."""
    now = runtime.now()

    def examine(session: Session, report: Report, row: Row) -> list[str]:
        definition = runtime.catalog.get(session, row.definition)
        migrating.fitted(LoadedInstance(Pages(session, row), definition, runtime.settings, now), machine, migration)
        moments = journal.replay_all(session, runtime.catalog, row) if replay else ()
        if difference := _divergence(row.id, iter(moments), row.definition, machine, migration):
            report.divergences[row.id] = difference
        return []

    return examine_all(runtime, _live(runtime, machine, migration, progress), examine)


def _divergence(
    id: str, moments: Iterator[Moment], definition: str, machine: Machine, migration: Migration
) -> str | None:
    """Give the new chart the same events and answers, and say where its states or calls first differ."""
    before: Moment | None = None
    snapshot: Snapshot | None = None
    for moment in moments:
        entry = moment.entry
        if moment.definition != definition:
            continue
        where = f"at version {entry.version}, on {entry.event['type']!r}"
        try:
            expected = migration.fit(moment.snapshot, machine, entry.at, None, id).step.snapshot
        except MigrationError:
            expected = None
        try:
            if entry.outcome in ("operator", "late") or (snapshot is None and entry.version > 1):
                before, snapshot = moment, expected if moment.detail.checkpoint or not snapshot else snapshot
                continue
            step = _again(id, moment, before, snapshot, machine, migration)
        except PerdureError as error:
            return f"{where}, the new chart fails: {error}"
        state = expected.state if expected else moment.snapshot.state
        if step.snapshot.state != state:
            return f"{where}, the new chart goes to {step.snapshot.state!r}, not to {state!r}"
        if _calls(step.effects) != _calls(moment.effects):
            return f"{where}, the new chart calls {_calls(step.effects)}, not {_calls(moment.effects)}"
        before, snapshot = moment, step.snapshot
    return None


def _calls(effects: Any) -> list[str]:
    calls = [each for each in effects if isinstance(each, Action | StartActor)]
    return [each.type if isinstance(each, Action) else each.src for each in calls]


def _again(
    id: str, moment: Moment, before: Moment | None, snapshot: Snapshot | None, machine: Machine, migration: Migration
) -> Step:
    answers: dict[str, deque[Any]] = defaultdict(deque)
    for name, answer in moment.asked:
        answers[name].append(answer)
    event, at = moment.event, moment.entry.at
    if snapshot is None or before is None:
        return machine.begin(event["input"], at, None, lambda name: answers[name].popleft(), instance_id=id)
    if "token" in event and event["type"].startswith("xstate."):
        fitting, type = migration.fit(before.snapshot, machine, at, None, id), event["type"]
        for kind in filter(type.startswith, ("xstate.done.actor.", "xstate.error.actor.", SNAPSHOT)):
            tokens = {actor["token"]: name for name, actor in fitting.step.ledger.actors.items()}
            type = kind + tokens.get(event["token"], type.removeprefix(kind))
        event = {**event, "type": fitting.timers.get(type, type)}
        del event["token"]
    return machine.step(
        snapshot, migration.adapt(event), at, None, lambda name: answers[name].popleft(), instance_id=id
    )


def migrate(runtime: Runtime, machine: Machine, migration: Migration, progress: Progress | None) -> Report:
    def move(execution: str, instance: LoadedInstance) -> Machine | None:
        former, is_same_life = instance.machine, instance.row.execution == execution
        return former if is_same_life and migrating.migrate(instance, machine, migration) else None

    report, left = Report(), set[str | None]()
    runtime.define(machine)
    for rows in _live(runtime, machine, migration, progress):
        requests = [Operation(row.id, partial(move, row.execution), False) for row in rows]
        runtime.submit(requests)
        for request in requests:
            if isinstance(request.error, PerdureError) and not isinstance(request.error, DatabaseError):
                report.problems[request.instance] = reasons_of(request.error)
            elif (former := request.outcome()) is not None:
                report.passed += 1
                if former.version not in left:
                    left.add(former.version)
                    _warn_if_lower(machine, former)
    return report


def _warn_if_lower(machine: Machine, former: Machine) -> None:
    """Going back may be meant, but it is also what a migration run from a stale checkout does."""
    if version_numbers(machine) and version_numbers(machine) < version_numbers(former):
        message = "Instances of chart %r were moved from version %r to the lower version %r"
        logger.warning(message, machine.id, former.version, machine.version)
