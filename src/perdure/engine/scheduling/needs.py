"""What an instance waits for, and where it stands among the others."""

import logging

from perdure.chart.expressions import Scope
from perdure.chart.rank import Rank, key_text, rank_of
from perdure.core.effects import Action, StartActor
from perdure.durable import rules
from perdure.durable.agenda import Command
from perdure.engine.instance.actors import Need
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.tasks import StoredTask, restore_scope
from perdure.engine.limits import Bound, parts_of

_CALLS = (Action, StartActor)


class _EffectScope(Scope):
    input: object = None


def function_of(task: StoredTask) -> str | None:
    """The name by which limits and routing know a task. A message or a stop has none."""
    return task.name if isinstance(task.effect, _CALLS) else None


def rank(instance: LoadedInstance) -> Rank | None:
    """`None` if neither its chart nor an ancestor's has a tenant or a priority."""
    chart, inherited = instance.machine.chart, instance.agenda.inherited_rank
    if not (chart.tenant or chart.priority):
        return inherited

    def warn(problem: str) -> None:
        if instance.version != instance.row.version:
            instance.log(
                logging.WARNING, "The tenant or priority of instance %r is passed over: %r", instance.id, problem
            )

    return rank_of(chart, instance.snapshot.context, inherited or Rank(), warn)


def limit_keys(instance: LoadedInstance, task: StoredTask) -> str:
    """A task keeps the keys that other processes gave it, so that workers with different limits come to agree."""
    for bound in instance.settings.bounds.get(function_of(task) or "", ()):
        if bound.part_in(task.limit_keys) is None:
            part = bound.part_for(_key(instance, task, bound))
            task.limit_keys = "".join(sorted([*parts_of(task.limit_keys), part]))
    return task.limit_keys


def _key(instance: LoadedInstance, task: StoredTask, bound: Bound) -> str:
    """Work for which there is no key counts as that of the key null, so that a mistake cannot lift a limit."""
    restore_scope(task, instance.pages, instance.agenda.scopes)
    effect, scope = task.effect, _EffectScope()
    assert isinstance(effect, _CALLS) and bound.per
    scope.context, scope.event = effect.context, effect.event
    is_action = isinstance(effect, Action)
    scope.input, scope.params = (
        instance.snapshot.ledger.input if is_action else effect.input,
        getattr(effect, "params", {}),
    )
    try:
        return key_text(bound.per.evaluate(scope))
    except Exception as error:
        message = "The limit on %r has no key for instance %r, and takes null for it: %r"
        instance.log(logging.WARNING, message, bound.function, instance.id, str(error))
        return key_text(None)


def waits_for_actors(instance: LoadedInstance, task: StoredTask) -> bool:
    return isinstance(task.effect, Command) and task.effect.verb == "settled" and instance.agenda.actors.has_attached()


def need_of(instance: LoadedInstance, task: StoredTask, due: int) -> Need:
    keys = limit_keys(instance, task) if instance.settings.bounds else task.limit_keys
    return Need(function_of(task), task.losses > 0, due, keys)


def needs(instance: LoadedInstance) -> list[Need]:
    """What waits to be claimed. An actor that is no longer wanted is due at once, to be dropped."""
    agenda, first = instance.agenda, rules.first_unblocked(instance)
    found: list[Need] = []
    if agenda.is_paused:
        return found
    if first and first.stage == "waiting" and not (agenda.is_queue_held or waits_for_actors(instance, first)):
        # Any worker can give an invoked function its turn, so what follows one does not wait for its limit or worker.
        is_in_the_way = (
            isinstance(first.effect, StartActor) and len(agenda.queue) > 1 and not instance.is_child(first.name)
        )
        found.append(Need(None, False, 0) if is_in_the_way else need_of(instance, first, first.due))
    for task in agenda.actors.loaded.values():
        if task.stage == "waiting":
            found.append(need_of(instance, task, task.due if task.due and rules.is_wanted(instance, task) else 0))
    if agenda.actors.parked:
        found += dict.fromkeys(need for summary in agenda.actors.parked.values() for need in summary.needs)
    return found
