"""Messages that nobody can receive. They are dropped with a line in the log, where XState would end in an error."""

from collections.abc import Iterable, Iterator, Mapping

from perdure.analysis.findings import Finding, finding
from perdure.analysis.tree import domain, family, transitions_of
from perdure.analysis.usage import Usage
from perdure.chart.model import Act, Call, Constant, Invoke, Post
from perdure.chart.problems import choices
from perdure.chart.records import as_text
from perdure.core.machine import Machine

# What is wrong, and what to do about it.
_Fault = tuple[str, str]


def missing_receivers(machine: Machine, usages: Mapping[Machine, Usage]) -> Iterator[Finding]:
    """`usages` has the machine that is being checked and all those below it."""
    for post in usages[machine].sends:
        if fault := _fault_of(post, machine, usages):
            yield finding(machine, "no-receiver", post.place, *fault)
    yield from _sends_between_states(machine, usages[machine])
    for actor in _actors(usages[machine]):
        if (actor.is_watched or actor.auto_forward) and _is_function(machine, actor):
            lack = "has no snapshots" if actor.is_watched else "takes no events"
            message = f"{actor.src!r} is a function, which {lack}"
            yield finding(machine, "no-receiver", actor.place, message, "bind a machine to it")


def _sends_between_states(machine: Machine, usage: Usage) -> Iterator[Finding]:
    """A transition's actions run after the children of the states it leaves have stopped, and before others start."""
    chart, spawned = machine.chart, [each for each in _children(usage) if not each[1].id]
    for transition in (each for state in usage.reach.states for each in transitions_of(state) if each.targets):
        if any(chart.states[index].kind == "history" for index in transition.targets):
            continue
        for post in _posts(transition.actions, usage):
            if post.to not in ("child", "system") or post.delay or not isinstance(post.target, Constant):
                continue
            target = str(as_text(post.target.value))
            if any(_may_be(target, id, actor) or actor.system_id == target for id, actor in spawned):
                continue
            owners = [
                it.index for it in chart.states if any(target in (each.id, each.system_id) for each in it.invokes)
            ]
            if owners and all(map(domain(chart, transition).contains, owners)):
                message = f"{target!r} is not running while this transition's actions run"
                fix = "send it in the entry or exit of the state that invokes it"
                yield finding(machine, "no-receiver", post.place, message, fix)


def _posts(acts: Iterable[Act], usage: Usage) -> Iterator[Post]:
    for act in acts:
        if isinstance(act, Post):
            yield act
        elif isinstance(act, Call) and usage.reach.meaning("actions", act):
            yield from _posts(act.fallback, usage)


def _actors(usage: Usage) -> list[Invoke]:
    return [each for group in usage.actors.values() for each in group]


def _is_function(machine: Machine, actor: Invoke) -> bool:
    return machine.program.compiled.actor_callee(actor.src) is not None


def _fault_of(post: Post, machine: Machine, usages: Mapping[Machine, Usage]) -> _Fault | None:
    if post.to == "parent" and machine is next(iter(usages)):
        fix = "check the chart that invokes it, or add meta: {noqa: no-receiver}"
        return "this is sent to the parent, but the chart is not known to have one", fix
    if post.to not in ("child", "system") or not isinstance(post.target, Constant):
        return None
    target = str(as_text(post.target.value))
    owners = [each for each in usages if machine in family(each)]
    systems = [(owner, actor) for owner in owners for actor in _actors(usages[owner]) if actor.system_id]
    found = [(owner, actor) for owner, actor in systems if actor.system_id == target]
    if post.to == "child":
        children = _children(usages[machine])
        own = [actor for owner, actor in found if owner is machine]
        own += [actor for id, actor in children if _may_be(target, id, actor)]
        if not own:
            known = choices(target, (id for id, _ in children if id)) or "it has no child with an id"
            fix = f"write {{'system': {target!r}}}" if found else known
            return f"no invoke or spawn has the id {target!r}", "write '#_parent'" if target == "parent" else fix
        found = [(machine, actor) for actor in own]
    elif not found:
        names = (actor.system_id or "" for _, actor in systems)
        fix = choices(target, names) or "check the chart that has it, or add meta: {noqa: no-receiver}"
        return f"no child of this chart, or of one above it, has the systemId {target!r}", fix
    if all(_is_function(*each) for each in found):
        return f"{target!r} is a function, which takes no events", "bind a machine to it"
    return None


def _children(usage: Usage) -> list[tuple[str | None, Invoke]]:
    """Each with its id, which is `None` if it is computed, and empty if the machine makes it up."""
    found: list[tuple[str | None, Invoke]] = [(actor.id, actor) for actor in _actors(usage) if actor.id]
    for spawn in usage.spawns:
        id = "" if spawn.id is None else str(spawn.id.value) if isinstance(spawn.id, Constant) else None
        found.append((id, spawn.actor))
    return found


def _may_be(target: str, id: str | None, actor: Invoke) -> bool:
    if actor.each:
        return target.startswith(f"{id}[")
    return target.startswith(f"{actor.src}#") if id == "" else id in (None, target)
