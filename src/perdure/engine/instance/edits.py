"""An operator's changes to a snapshot. Each is a journal entry with a checkpoint, so a replay needs no code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from perdure.chart.data import MAX_SNAPSHOT_SIZE, check, dumps
from perdure.core import relatives
from perdure.core.context import typed_edit, validate_context
from perdure.core.effects import Send, StartActor, StopActor
from perdure.core.machine import TYPED
from perdure.core.snapshot import Snapshot
from perdure.core.step import Step
from perdure.engine.instance import journal
from perdure.engine.instance.catalog import Catalog
from perdure.engine.instance.journal import Detail, Moment
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.snapshots import row_of
from perdure.engine.instance.tasks import StoredTask
from perdure.engine.store.base import Session
from perdure.errors import UsageError

# By id, as a ledger has them.
Actors = dict[str, dict[str, Any]]
Starts = dict[int, StartActor]


def draft(instance: LoadedInstance, snapshot: Snapshot, type: str) -> Step:
    """A step from `snapshot` that no transition makes, so the caller fills it in."""
    step = Step()
    step.configuration, step.context, step.ledger = snapshot.configuration, snapshot.context, snapshot.ledger
    step.event, step.effects, step.now, step.deps = {"type": type}, [], instance.time, instance.settings.deps
    step.instance_id = instance.id
    return step


def queue_effects(instance: LoadedInstance, step: Step) -> None:
    """Of a draft's effects only those on actors are work, since timers are read from the snapshot."""
    for position, effect in enumerate(step.effects):
        if isinstance(effect, StartActor | StopActor | Send):
            instance.agenda.queue.append(StoredTask(f"{instance.version}:{position}", effect))


def adopt(instance: LoadedInstance, step: Step, event: dict[str, Any], started: list[StartActor]) -> None:
    snapshot = step.snapshot
    has_moved = (snapshot.state, snapshot.status) != (instance.snapshot.state, instance.snapshot.status)
    instance.adopt(snapshot)
    if has_moved and event["type"] != "perdure.migrate":
        instance.entered_at = instance.time
    queue_effects(instance, step)
    detail = Detail(started=[effect.to_json() for effect in started])
    instance.add_entry("operator", dumps(event), detail, has_checkpoint=True)


def pause(instance: LoadedInstance, is_paused: bool) -> None:
    """An instance that has finished is never paused."""
    if is_paused != instance.agenda.is_paused and not (is_paused and instance.snapshot.status != "active"):
        instance.agenda.is_paused = is_paused
        instance.add_entry("operator", dumps({"type": "perdure.pause" if is_paused else "perdure.resume"}), Detail())


def _change_context(instance: LoadedInstance, step: Step, fields: dict[str, Any], drop: list[str]) -> dict[str, Any]:
    """The result shares with the old context the fields that have not changed."""
    old, model = step.context, instance.machine.context_model
    context = {key: value for key, value in (old | fields).items() if key not in drop}
    if instance.machine.is_typed and model:
        context = typed_edit(model, context, old, fields, drop)
    else:
        validate_context(model, context, old)
    step.context = check(context, "context", MAX_SNAPSHOT_SIZE - instance.frame_size)
    instance.machine.program.conclude(step, old)
    return context


def edit(instance: LoadedInstance, fields: dict[str, Any], drop: list[str], reason: str) -> None:
    old, step = instance.snapshot.context, draft(instance, instance.snapshot, "perdure.edit")
    context = _change_context(instance, step, fields, drop)
    before = {key: old[key] for key in old if key in fields or key in drop or old[key] is not context.get(key)}
    adopt(instance, step, {"type": "perdure.edit", "reason": reason, "before": before, "after": fields}, [])


def _sent_since(instance: LoadedInstance, version: int, timers: dict[str, Any]) -> set[str]:
    """Which delayed events for other instances have gone out. Their receivers are not rolled back."""
    outgoing = {(key, timer["token"]) for key, timer in timers.items() if timer.get("to", "self") != "self"}
    entries = journal.entries(instance.session, instance.id, version, None) if outgoing else ()
    fired = ((entry.event["type"], entry.event.get("token")) for entry, *_ in entries if entry.outcome == "applied")
    return {key for key, token in fired if key in timers and (key, token) in outgoing}


def _would_be_orphan(instance: LoadedInstance, catalog: Catalog) -> bool:
    """Whether this is a child that must stay ended: one that was stopped, or whose parent has finished."""
    parents = instance.session.load([instance.row.parent]).rows if instance.row.parent else []
    if not parents or (parents[0].status == "active" and instance.snapshot.status != "stopped"):
        return False
    token = int(instance.id.rpartition(":")[2])
    starts = journal.starts_of(instance.session, catalog, parents[0].id, parents[0].version, {token})
    return not starts[token].effect.detached


def _starts(session: Session, catalog: Catalog, id: str, past: Moment, actors: Actors, may_restart: bool) -> Starts:
    """By token, the effects that started actors which ran at a past moment and are to run again."""
    version = past.entry.version
    if actors and not may_restart:
        names = ", ".join(map(repr, list(actors)[:5]))
        raise UsageError(
            f"at version {version} it ran {names}, which would be done again; pass restart_actors to allow that"
        )
    starts = journal.starts_of(session, catalog, id, version, {actor["token"] for actor in actors.values()})
    first = min((each.version for each in starts.values()), default=version)
    since = journal.entries(session, id, first, version - first) if past.machine.chart.context_model == TYPED else ()
    if any(entry.outcome == "operator" and entry.event["type"] == "perdure.migrate" for entry, *_ in since):
        raise UsageError(
            f"at version {version} it ran an actor that has the context from before a migration; "
            "go back to a version before that migration, and migrate again"
        )
    return {token: each.effect for token, each in starts.items()}


def _restart(step: Step, actors: Actors, starts: Starts) -> list[StartActor]:
    started = []
    for id, actor in actors.items():
        token = step.token()
        step.ledger.actors[id] = {**{key: value for key, value in actor.items() if key != "was"}, "token": token}
        started.append(replace(starts[actor["token"]], id=id, token=token))
    step.effects += started
    for id in (id for id, actor in actors.items() if "watched" in actor):
        relatives.watch(step, id)
    return started


def forking(
    session: Session, catalog: Catalog, id: str, version: int | None, fields: dict[str, Any], restart_actors: bool
) -> tuple[Moment, Callable[[LoadedInstance], None]]:
    """A past moment of an instance, and what gives that moment to a new one as its first version."""
    latest = row_of(session, id).version
    if (version := version or latest) > latest:
        raise UsageError(f"instance {id!r} has the versions 1 to {latest}, not {version}")
    past = journal.moment_at(session, catalog, id, version)
    actors = past.snapshot.ledger.actors
    starts = _starts(session, catalog, id, past, actors, restart_actors)

    def begin(instance: LoadedInstance) -> None:
        step = draft(instance, past.snapshot, "perdure.fork")
        ledger = step.own()
        ledger.watcher = None
        # The original sends these, or has sent them.
        for key in [key for key, timer in ledger.timers.items() if timer.get("to") in ("parent", "instance", "system")]:
            del ledger.timers[key]
        started = _restart(step, actors, starts)
        if fields:
            _change_context(instance, step, fields, [])
        step.ledger.seal()
        adopt(instance, step, {"type": "perdure.fork", "from": id, "at": version, "fields": fields}, started)

    return past, begin


def roll_back(instance: LoadedInstance, catalog: Catalog, version: int, restart_actors: bool) -> None:
    """Tokens never rewind, so that nothing from the time in between is taken for current."""
    agenda, current = instance.agenda, instance.snapshot.ledger
    if agenda.has_effects or agenda.actors:
        raise UsageError(
            f"instance {instance.id!r} has unfinished effects; let them end, or skip them, before a rollback"
        )
    if any(each.kind != "transition" for each in agenda.incidents):
        raise UsageError(f"a child of instance {instance.id!r} has failed; retry or skip it before a rollback")
    if version > instance.row.version:
        raise UsageError(f"instance {instance.id!r} has the versions 1 to {instance.row.version}, not {version}")
    past = journal.moment_at(instance.session, catalog, instance.id, version)
    is_revived = past.snapshot.status == "active" and instance.snapshot.status != "active"
    if is_revived and _would_be_orphan(instance, catalog):
        raise UsageError(
            f"instance {instance.id!r} is a child that has ended, so its parent would neither hear from it "
            f"nor stop it; roll back the parent {instance.row.parent!r} with restart_actors"
        )
    step = draft(instance, past.snapshot, "perdure.rollback")
    step.own().serial = current.serial
    ledger = step.ledger
    ledger.watcher = current.watcher
    live = {actor["token"]: (id, actor) for id, actor in current.actors.items()}
    ended = {id: actor for id, actor in ledger.actors.items() if actor["token"] not in live}
    starts = _starts(instance.session, catalog, instance.id, past, ended, restart_actors)
    kept = {actor["token"] for actor in ledger.actors.values()}
    for token, (id, actor) in live.items():
        if token not in kept and "detached" not in actor:
            step.effects.append(StopActor(actor.get("was", id), token, actor["src"], "settle" in actor))
    started = _restart(step, ended, starts)
    for key in _sent_since(instance, version, ledger.timers):
        del ledger.timers[key]
    ledger.seal()
    instance.keys_taken_by(step.snapshot)
    agenda.incidents, agenda.is_paused = [], agenda.is_paused and past.snapshot.status == "active"
    instance.switch(past.definition, catalog.get(instance.session, past.definition))
    adopt(instance, step, {"type": "perdure.rollback", "to": version}, started)
