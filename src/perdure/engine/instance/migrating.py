"""Moving one instance to another definition, with its waiting events and unfinished effects."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from perdure.chart.data import Event, is_same
from perdure.core.effects import Action, StartActor, StopActor
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.core.models import refuse_unread
from perdure.core.snapshot import Snapshot
from perdure.core.step import Step
from perdure.durable.ids import child_id
from perdure.engine.instance import window
from perdure.engine.instance.catalog import Definition
from perdure.engine.instance.edits import adopt, draft
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.tasks import restore_scope
from perdure.errors import DataError, KeyTakenError, MigrationError

_MIGRATE = "perdure.migrate"


def _unfit_effects(instance: LoadedInstance, machine: Machine) -> Iterator[str]:
    compiled = machine.program.compiled
    for task in (*instance.agenda.settling, *instance.agenda.queue, *instance.agenda.actors.values()):
        is_gone = isinstance(task.effect, Action) and task.name not in compiled.actions
        if is_gone or (isinstance(task.effect, StartActor) and task.name not in compiled.actors):
            yield f"an effect has yet to call {task.name!r}, which the new chart does not name"
        elif isinstance(task.effect, StopActor):
            yield from _unfit_actor(instance, machine, task.effect.id, task.effect.token, task.effect.src)


class _Scope(NamedTuple):
    context: dict[str, Any]
    event: Event


def _pending_scopes(instance: LoadedInstance, machine: Machine, migration: Migration, step: Step) -> dict[str, _Scope]:
    """By id, what each unfinished effect is to be given. A typed chart's functions can read only today's models."""
    before, agenda, scopes = instance.snapshot, instance.agenda, dict[str, _Scope]()
    # A default that varies has to be the same in all of them.
    defaults = {key: value for key, value in step.context.items() if key not in before.context}
    calls = [task for task in (*agenda.queue, *agenda.actors.values()) if isinstance(task.effect, Action | StartActor)]
    for task in calls:
        restore_scope(task, instance.pages, agenda.scopes)
    contexts, events = {id(before.context): step.context}, dict[int, Event]()
    try:
        for task in calls:
            effect = cast(Action | StartActor, task.effect)
            if id(effect.context) not in contexts and is_same(effect.context, before.context):
                contexts[id(effect.context)] = step.context
            elif id(effect.context) not in contexts:
                earlier = draft(instance, Snapshot(before.configuration, effect.context, before.ledger), _MIGRATE)
                contexts[id(effect.context)] = migration.context_for(machine, earlier, defaults)
            if id(effect.event) not in events:
                is_adapted = effect.event["type"] in migration.events
                events[id(effect.event)] = machine.accept(migration.adapt(effect.event)) if is_adapted else effect.event
            child = machine.child(effect.src) if isinstance(effect, StartActor) else None
            if isinstance(effect, StartActor) and child and child.is_typed and effect.input:
                refuse_unread(child.input_model, effect.input, "input", f"let the child {effect.id!r} start first")
            scopes[task.id] = _Scope(contexts[id(effect.context)], events[id(effect.event)])
    except Exception as error:
        raise MigrationError([f"an unfinished effect does not fit: {error}"]) from None
    return scopes


def _replace_scopes(instance: LoadedInstance, scopes: dict[str, _Scope]) -> None:
    """Going through the whole queue has the tasks that are in pages written again."""
    queue = instance.agenda.queue
    queued = queue.take_all()
    for task in (*queued, *instance.agenda.actors.values()):
        if isinstance(task.effect, Action | StartActor):
            task.scope, (task.effect.context, task.effect.event) = None, scopes[task.id]
    for task in queued:
        queue.append(task)


def _unfit_actor(instance: LoadedInstance, machine: Machine, id: str, token: int, src: str) -> Iterator[str]:
    """A worker tells a child from a function by today's bindings, so what really runs has to agree with those."""
    if task := instance.agenda.actors.get(token):
        if machine.child(src) and not task.has_ended:
            yield f"the function {id!r} has not ended, and the new chart takes it for a child"
    elif not (machine.child(src) or ("actors", src) in machine.program.compiled.unbound):
        children = instance.session.load([child_id(instance.id, id, token)]).rows
        if any(row.status == "active" for row in children):
            yield f"the child {id!r} cannot be stopped by a chart that has no such child; end it first"


def _waiting_events(instance: LoadedInstance, machine: Machine, migration: Migration) -> list[Event]:
    """Those of the inbox, and then those that wait to be sorted."""
    try:
        return [
            it.event if it.attempt is not None else machine.accept(migration.adapt(it.event))
            for it in (*instance.agenda.inbox, *window.arrivals(instance))
        ]
    except DataError as error:
        raise MigrationError([f"a waiting event does not fit: {error}"]) from None


class Fitted(NamedTuple):
    step: Step
    waiting_events: list[Event]
    pending_scopes: dict[str, _Scope]
    # By the path of each new state that stands for an old one, the path of that.
    former_paths: dict[str, str]


def fitted(instance: LoadedInstance, machine: Machine, migration: Migration) -> Fitted:
    """What the instance becomes on another machine. Raises `MigrationError` with all that stands in the way."""
    problems = list(_unfit_effects(instance, machine))
    if migration.events and any(each.early for each in instance.agenda.sequences.values()):
        problems.append("events wait for a missing sequence number, and cannot be adapted until it comes")
    try:
        fitting = migration.fit(instance.snapshot, machine, instance.time, instance.settings.deps, instance.id)
        step = fitting.step
        for id, actor in instance.snapshot.ledger.actors.items():
            if "detached" not in actor:
                problems += _unfit_actor(instance, machine, actor.get("was", id), actor["token"], actor["src"])
        events = _waiting_events(instance, machine, migration)
        scopes = _pending_scopes(instance, machine, migration, step) if machine.is_typed else {}
        instance.keys_taken_by(step.snapshot)
    except MigrationError as error:
        problems = [*error.reasons, *problems]
    except KeyTakenError as error:
        problems.append(str(error))
    if problems:
        raise MigrationError(dict.fromkeys(problems))
    return Fitted(step, events, scopes, fitting.former_paths())


def migrate(instance: LoadedInstance, machine: Machine, migration: Migration) -> bool:
    """Say whether there was anything to do."""
    if instance.hash == machine.hash or instance.snapshot.status != "active":
        return False
    step, events, scopes, former_paths = fitted(instance, machine, migration)
    inbox, entered = instance.agenda.inbox, instance.entered()
    if scopes:
        _replace_scopes(instance, scopes)
    window.replace_events(instance, events[len(inbox) :])
    for arrival, event in zip(inbox.take_all(), events, strict=False):
        arrival.event, arrival.is_checked = event, True
        inbox.append(arrival)
    about: Event = {"type": _MIGRATE, "from": instance.hash, "to": machine.hash}
    about |= {"from_version": instance.machine.version, "to_version": machine.version}
    instance.switch(machine.hash, Definition(machine))
    # A state keeps its time under a new name.
    instance.state_times = {new: entered[old] for new, old in former_paths.items()}
    if len(step.configuration.leaves) == 1 and step.configuration.text in former_paths:
        instance.entered_at = entered[former_paths[step.configuration.text]]
    adopt(instance, step, about, [it for it in step.effects if isinstance(it, StartActor)])
    return True
