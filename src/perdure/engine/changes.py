"""An operator's changes to a snapshot. Each is a journal entry with a checkpoint, so a replay needs no code."""

from collections.abc import Iterator
from typing import Any

from perdure.chart.data import MAX_SNAPSHOT_SIZE, Event, check, dumps
from perdure.core.effects import Action, StartActor, StopActor
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.core.snapshot import Snapshot
from perdure.core.step import Step
from perdure.durable.ids import child_id
from perdure.engine import journal
from perdure.engine.catalog import Catalog, Definition
from perdure.engine.run import Run
from perdure.engine.tasks import Task
from perdure.errors import ConflictError, DataError, MigrationError, UsageError


def draft(run: Run, snapshot: Snapshot, type: str) -> Step:
    """A step from `snapshot` that no transition makes, so the caller fills it in."""
    step = Step()
    step.configuration, step.context, step.ledger = snapshot.configuration, snapshot.context, snapshot.ledger
    step.event, step.effects, step.now, step.deps = {"type": type}, [], run.time, run.settings.deps
    return step


def line_up(run: Run, step: Step) -> None:
    """Of a draft's effects only those on actors are work, since timers are read from the snapshot."""
    for position, effect in enumerate(step.effects):
        if isinstance(effect, StartActor | StopActor):
            run.agenda.line.append(Task(f"{run.version}:{position}", effect))


def _adopt(run: Run, step: Step, event: dict[str, Any], started: list[StartActor]) -> None:
    snapshot = step.snapshot
    has_moved = (snapshot.state, snapshot.status) != (run.snapshot.state, run.snapshot.status)
    if has_moved and event["type"] != "perdure.migrate":
        run.entered_at = run.time
    run.adopt(snapshot)
    line_up(run, step)
    detail = {"started": [effect.to_json() for effect in started]} if started else {}
    run.journal("operator", dumps(event), detail, checkpoint=True)


def pause(run: Run, is_paused: bool) -> None:
    if is_paused != ("paused" in run.agenda.notes):
        if run.agenda.notes.pop("paused", None) is None:
            run.agenda.notes["paused"] = True
        run.journal("operator", dumps({"type": "perdure.pause" if is_paused else "perdure.resume"}), {})


def edit(run: Run, fields: dict[str, Any], drop: list[str], reason: str, expected_version: int | None) -> None:
    if expected_version not in (None, run.version):
        raise ConflictError(f"instance {run.id!r} is at version {run.version}, not {expected_version}")
    old, step = run.snapshot.context, draft(run, run.snapshot, "perdure.edit")
    context = {key: value for key, value in (old | fields).items() if key not in drop}
    step.context = check(context, "context", MAX_SNAPSHOT_SIZE - run.frame_size)
    run.machine.program.conclude(step, old)
    before = {key: old[key] for key in (*fields, *drop) if key in old}
    _adopt(run, step, {"type": "perdure.edit", "reason": reason, "before": before, "after": fields}, [])


def _sent_since(run: Run, version: int, timers: dict[str, Any]) -> set[str]:
    """Which delayed events for other instances have gone out. Their receivers are not rolled back."""
    outgoing = {(key, timer["token"]) for key, timer in timers.items() if timer.get("to", "self") != "self"}
    entries = journal.entries(run.session, run.id, version, None) if outgoing else ()
    fired = ((entry.event["type"], entry.event.get("token")) for entry, _ in entries if entry.outcome == "applied")
    return {key for key, token in fired if key in timers and (key, token) in outgoing}


def _would_be_orphan(run: Run, catalog: Catalog) -> bool:
    """Whether this is a child that must stay ended: one that was stopped, or whose parent has finished."""
    parents = run.session.load([run.row.parent]).rows if run.row.parent else []
    if not parents or (parents[0].status == "active" and run.snapshot.status != "stopped"):
        return False
    token = int(run.id.rpartition(":")[2])
    return not journal.starts_of(run.session, catalog, parents[0].id, parents[0].version, {token})[token].detached


def roll_back(run: Run, catalog: Catalog, version: int, restart_actors: bool) -> None:
    """Tokens never rewind, so that nothing from the time in between is taken for current."""
    agenda, current = run.agenda, run.snapshot.ledger
    if agenda.line.front or agenda.actors:
        raise UsageError(f"instance {run.id!r} has unfinished effects; let them end, or skip them, before a rollback")
    if any(hold["kind"] != "transition" for hold in agenda.holds):
        raise UsageError(f"a child of instance {run.id!r} has failed; retry or skip it before a rollback")
    if version > run.row.version:
        raise UsageError(f"instance {run.id!r} has the versions 1 to {run.row.version}, not {version}")
    past = journal.moment_at(run.session, catalog, run.id, version)
    if past.snapshot.status == "active" and run.snapshot.status != "active" and _would_be_orphan(run, catalog):
        raise UsageError(
            f"instance {run.id!r} is a child that has ended, so its parent would neither hear from it nor stop it; "
            f"roll back the parent {run.row.parent!r} with restart_actors"
        )
    step = draft(run, past.snapshot, "perdure.rollback")
    step.own().serial = current.serial
    ledger = step.ledger
    live = {actor["token"]: (id, actor) for id, actor in current.actors.items()}
    ended = {id: actor for id, actor in ledger.actors.items() if actor["token"] not in live}
    if ended and not restart_actors:
        names = ", ".join(map(repr, list(ended)[:5]))
        raise UsageError(
            f"at version {version} it ran {names}, which would be done again; pass restart_actors to allow that"
        )
    kept = {actor["token"] for actor in ledger.actors.values()}
    for token, (id, actor) in live.items():
        if token not in kept and "detached" not in actor:
            step.effects.append(StopActor(actor.get("was", id), token, actor["src"], "settle" in actor))
    starts = journal.starts_of(run.session, catalog, run.id, version, {actor["token"] for actor in ended.values()})
    started = []
    for id, actor in ended.items():
        start, token = starts[actor["token"]], step.token()
        ledger.actors[id] = {**{key: value for key, value in actor.items() if key != "was"}, "token": token}
        start.id, start.token = id, token
        started.append(start)
    step.effects += started
    for key in _sent_since(run, version, ledger.timers):
        del ledger.timers[key]
    ledger.seal()
    agenda.holds = []
    run.switch(past.definition, catalog.get(run.session, past.definition))
    _adopt(run, step, {"type": "perdure.rollback", "to": version}, started)


def _unfit_effects(run: Run, machine: Machine) -> Iterator[str]:
    compiled = machine.program.compiled
    for task in (*run.agenda.line.every(run.pages), *run.agenda.actors.every()):
        is_gone = isinstance(task.effect, Action) and task.name not in compiled.actions
        if is_gone or (isinstance(task.effect, StartActor) and task.name not in compiled.actors):
            yield f"an effect has yet to call {task.name!r}, which the new chart does not name"
        elif isinstance(task.effect, StopActor):
            yield from _unfit_actor(run, machine, task.effect.id, task.effect.token, task.effect.src)


def _unfit_actor(run: Run, machine: Machine, id: str, token: int, src: str) -> Iterator[str]:
    """A worker tells a child from a function by today's bindings, so what really runs has to agree with those."""
    if task := run.agenda.actors.get(token):
        if machine.child(src) and not task.ended:
            yield f"the function {id!r} has not ended, and the new chart takes it for a child"
    elif not (machine.child(src) or ("actors", src) in machine.program.compiled.unbound):
        children = run.session.load([child_id(run.id, id, token)]).rows
        if any(row.status == "active" for row in children):
            yield f"the child {id!r} cannot be stopped by a chart that has no such child; end it first"


def _waiting_events(run: Run, machine: Machine, migration: Migration) -> list[Event]:
    items = run.agenda.inbox.every(run.pages)
    try:
        return [item["event"] if "result" in item else machine.accept(migration.adapt(item["event"])) for item in items]
    except DataError as error:
        raise MigrationError([f"a waiting event does not fit: {error}"]) from None


def fitted(run: Run, machine: Machine, migration: Migration) -> tuple[Step, list[Event]]:
    """Its snapshot and waiting events on another machine. Raises `MigrationError` with all that stands in the way."""
    problems = list(_unfit_effects(run, machine))
    if migration.events and any("early" in each for each in run.agenda.notes.get("sequences", {}).values()):
        problems.append("events wait for a missing sequence number, and cannot be adapted until it comes")
    try:
        step = migration.fit(run.snapshot, machine, run.time, run.settings.deps).step
        for id, actor in run.snapshot.ledger.actors.items():
            if "detached" not in actor:
                problems += _unfit_actor(run, machine, actor.get("was", id), actor["token"], actor["src"])
        events = _waiting_events(run, machine, migration)
    except MigrationError as error:
        problems = [*error.reasons, *problems]
    if problems:
        raise MigrationError(dict.fromkeys(problems))
    return step, events


def migrate(run: Run, machine: Machine, migration: Migration) -> bool:
    """Say whether there was anything to do."""
    if run.hash == machine.hash or run.snapshot.status != "active":
        return False
    (step, events), inbox = fitted(run, machine, migration), run.agenda.inbox
    for item, event in zip([inbox.pop(run.pages) for _ in range(len(inbox))], events, strict=False):
        item.pop("unchecked", None)
        inbox.append({**item, "event": event})
    about = {"from": run.hash, "to": machine.hash, "from_version": run.machine.version, "to_version": machine.version}
    run.switch(machine.hash, Definition(machine))
    _adopt(run, step, {"type": "perdure.migrate", **about}, [it for it in step.effects if isinstance(it, StartActor)])
    return True
