"""Finding, in another version of a chart, the place of a snapshot's states, timers, actors and history."""

from collections.abc import Callable, Iterator, Mapping

from perdure.chart.data import Event
from perdure.chart.model import State, descriptors
from perdure.chart.problems import suggest
from perdure.core import relatives
from perdure.core.configuration import Configuration, is_complete
from perdure.core.effects import CancelTimer, ScheduleTimer
from perdure.core.machine import Machine
from perdure.core.operations import TIMER
from perdure.core.step import Step
from perdure.errors import MigrationError, SnapshotError

_ACTOR_TIMEOUT = "xstate.timeout.actor."


class Fitting:
    """Moves the snapshot in `step` to `machine`. `timers` and `actors` map the active states' old ids to new ones."""

    def __init__(self, machine: Machine, step: Step, path_of: Callable[[str, bool], str | None]) -> None:
        self.machine = machine
        self.step = step
        self.old = step.configuration
        self.problems: list[str] = []
        self.new_leaves = self._new_leaves(path_of)
        self.new = machine.program.configurations.get(self._completed())
        self.history = self._history(path_of)

    def _refuse(self) -> None:
        if self.problems:
            raise MigrationError(self.problems)

    def _new_leaves(self, path_of: Callable[[str, bool], str | None]) -> dict[int, State]:
        """The new state of each old leaf."""
        new_leaves, known = {}, self.machine.paths
        version = f" version {self.machine.version!r}" if self.machine.version else ""
        for leaf in self.old.leaves:
            path = path_of(".".join(leaf.path), True)
            if path in known:
                new_leaves[leaf.index] = known[path]
            elif path is not None:
                fix = suggest(str(path), known) if len(known) < 500 else None
                self.problems.append(
                    f"chart {self.machine.id!r}{version} has no state {path!r}" + (f"; {fix}" if fix else "")
                )
        self._refuse()
        return new_leaves

    def _completed(self) -> frozenset[int]:
        """The new leaves and their ancestors, with the initial state of each region that has no active state yet."""
        chart = self.machine.chart
        active = {0, *(each.index for leaf in self.new_leaves.values() for each in chart.lineage(leaf.index))}
        pending = [chart.states[0]]
        while pending:
            state = pending.pop()
            if state.kind == "parallel":
                active.update(state.children.values())
            elif state.initial and active.isdisjoint(state.children.values()):
                active.update(each.index for target in state.initial.targets for each in chart.lineage(target))
            inner = [chart.states[index] for index in state.children.values() if index in active]
            if state.kind == "compound" and len(inner) != 1:
                self.problems.append(f"{state.id!r} would have {len(inner)} active states, and must have one")
            pending += inner
        self._refuse()
        return frozenset(active)

    def _history(self, path_of: Callable[[str, bool], str | None]) -> dict[str, list[str]]:
        """Move each history record to the history state of the same name above its states, or drop it if none is."""
        if not self.step.ledger.history:
            return {}
        old, chart, kept = {state.id: state for state in self.old.chart.states}, self.machine.chart, {}
        for id, record in self.step.ledger.history.items():
            states = [
                self.machine.paths.get(path_of(".".join(old[it].path), not old[it].children) or "") for it in record
            ]
            found = [each for each in states if each is not None]
            around = chart.lineage(found[0].parent if found else None)
            owners = (each for each in around if all(each.contains(state.index) for state in found))
            places = (chart.states[index] for owner in owners for index in owner.histories)
            if len(found) == len(states) and (place := next((it for it in places if it.key == old[id].key), None)):
                kept[place.id] = [each.id for each in found]
        return kept

    def _successors(self, old: State) -> list[State]:
        """The new active states that can stand for an old one, from the nearest."""
        new_leaves = {leaf: new for leaf, new in self.new_leaves.items() if leaf == old.index or old.contains(leaf)}
        related = [state for state in self.new.states if any(_are_nested(state, each) for each in new_leaves.values())]
        states = self.old.chart.states
        depths = [len(old.path) + len(new.path) - len(states[leaf].path) for leaf, new in new_leaves.items()]
        return sorted(related, key=lambda state: min(abs(len(state.path) - depth) for depth in depths))

    def former_paths(self) -> dict[str, str]:
        """For each new active state that stands for an old one, the path that it had."""
        pairs = ((new, old) for old in self.old.states for new in self._successors(old)[:1])
        renamed = {".".join(new.path): ".".join(old.path) for new, old in pairs if old.path and new.path}
        return renamed | {path: path for path in self.new.paths & self.old.paths if path not in renamed}

    def _pair(
        self, names: Callable[[State], dict[str, str]], given: Mapping[str, str], alone: bool
    ) -> tuple[dict[str, str], list[str]]:
        """Pair old names with new ones: by `given` or equality, then with a like name in a successor state.

        `names` gives a state's names, each with a text that is equal for like ones. With `alone`, a state's only
        unpaired name goes with its successor's only one. Returns the pairs, and the new names left over.
        """
        free = {name: like for state in self.new.states for name, like in names(state).items()}
        olds = [(state, name, like) for state in self.old.states for name, like in names(state).items()]
        pairs: dict[str, str] = {}

        def stated(state: State, name: str, like: str) -> Iterator[str]:
            if given.get(name, name) in free and (alone or free[given.get(name, name)] == like):
                yield given.get(name, name)

        def alike(state: State, name: str, like: str) -> Iterator[str]:
            return (
                other for successor in self._successors(state) for other in names(successor) if free.get(other) == like
            )

        def only(state: State, name: str, like: str) -> Iterator[str]:
            theirs = [other for successor in self._successors(state)[:1] for other in names(successor) if other in free]
            if alone and len(theirs) == 1 and sum(each not in pairs for each in names(state)) == 1:
                yield theirs[0]

        for rule in (stated, alike, only):
            for state, name, like in olds:
                if name not in pairs and (other := next(rule(state, name, like), None)) is not None:
                    pairs[name] = other
                    del free[other]
        return pairs, list(free)

    def pair(self, actors: Mapping[str, str], timers: Mapping[str, str]) -> None:
        """Find the new id of each invoke and timer. The arguments have those that the migration states."""
        self.actors, self._unpaired_actors = self._pair(_invokes, actors, alone=False)
        timeouts = {_ACTOR_TIMEOUT + old: _ACTOR_TIMEOUT + new for old, new in self.actors.items()}
        self.timers, self._unpaired_timers = self._pair(_timers, {**timeouts, **timers}, alone=True)

    def carry_over(self, adapt: Callable[[Event], Event], orphans: str, new_actors: str, new_timers: str) -> None:
        """Move the snapshot, once its ids are paired. The arguments are the `Migration`'s of those names."""
        step, compiled = self.step, self.machine.program.compiled
        starts = {name: start for index in self.new.active for name, start in compiled.starts.get(index, {}).items()}
        ledger = step.own()
        is_active = ledger.status == "active"
        self._carry_actors(orphans)
        self._carry_timers(orphans, adapt)
        for id in self._unpaired_actors if is_active and new_actors == "refuse" else ():
            self.problems.append(f"the invoke {id!r} is new; set new_actors to start or skip it")
        if is_active:
            self._check_completion()
        self._refuse()
        step.configuration, ledger.history = self.new, self.history
        for invoke in (each for state in self.new.states for each in state.invokes):
            if invoke.id in ledger.actors and invoke.id not in self._unpaired_actors:
                relatives.relink(step, invoke)
        ledger.deferred = [adapt(event) for event in ledger.deferred]
        for id in self._unpaired_actors if is_active and new_actors == "start" else ():
            starts[id](step)
        for key in self._unpaired_timers if is_active and new_timers == "start" else ():
            actor = key.removeprefix(_ACTOR_TIMEOUT)
            if actor == key or actor in ledger.actors or actor in ledger.fans:
                starts[key](step)
        if step.raised:
            raise MigrationError(["a new fan-out has no items; skip it with new_actors"])
        self.machine.program.conclude(step, step.context)
        try:
            self.machine.restore(step.snapshot.to_json())
        except SnapshotError as error:
            raise MigrationError([str(error).removeprefix("the snapshot is damaged: ")]) from None

    def _check_completion(self) -> None:
        """A state announces that it is done only as a final state is entered, and a migration enters none."""
        announced = {
            successor.index for state in _awaited_and_done(self.old) for successor in self._successors(state)[:1]
        }
        for state in _awaited_and_done(self.new):
            if state.index not in announced:
                path = ".".join(state.path)
                self.problems.append(f"{path!r} would be done without its onDone being taken; map it to what follows")

    def _orphan(self, orphans: str, what: str, name: str, end: Callable[[str], None]) -> None:
        if orphans == "cancel":
            end(name)
        else:
            self.problems.append(f"the {what} {name!r} has no place in the new chart; map it, or set orphans to cancel")

    def _carry_actors(self, orphans: str) -> None:
        """An actor goes on running under the id that it started with, which its entry keeps as `was`."""
        ledger, declared = self.step.ledger, {id for state in self.old.states for id in _invokes(state)}
        running = {id: actor["src"] for id, actor in ledger.actors.items() if "fan" not in actor}
        running.update((id, fan["actor"]["src"]) for id, fan in ledger.fans.items())
        for id, src in running.items():
            if id not in self.actors and (id in declared or src not in self.machine.program.compiled.actors):
                self._orphan(orphans, "running actor", id, self.step.stop)
        actors, ledger.actors, ledger.may_have_renames = ledger.actors, {}, True
        for id, actor in actors.items():
            fan = actor.get("fan")
            name = self.actors.get(id, id) if fan is None else self.actors.get(fan, fan) + id[len(fan) :]
            renamed = {**actor, "was": actor.get("was", id), **({"fan": self.actors.get(fan)} if fan else {})}
            ledger.actors[name] = actor if name == id else renamed
        ledger.fans = {self.actors.get(id, id): fan for id, fan in ledger.fans.items()}

    def _carry_timers(self, orphans: str, adapt: Callable[[Event], Event]) -> None:
        step, ledger = self.step, self.step.ledger
        for key in [key for key in ledger.timers if key not in self.timers and not key.startswith(TIMER)]:
            self._orphan(orphans, "timer", key, step.cancel)
        timers, ledger.timers = ledger.timers, {}
        for key, timer in timers.items():
            name = self.timers.get(key, key)
            is_own = timer.get("to") == "self"
            ledger.timers[name] = {**timer, "event": adapt(timer["event"])} if is_own else timer
            if timer.get("to") == "child" and timer["target"] in self.actors:
                ledger.timers[name] = {**timer, "target": self.actors[timer["target"]]}
            if name != key:
                delay = max((timer["due"] or 0) - (step.now or 0), 0) if step.now is not None else None
                if delay is None or timer["due"] is None:
                    self.problems.append(f"the timer {key!r} has a new name, and cannot be set again without the time")
                step.effects += [
                    CancelTimer(key, timer["token"]),
                    ScheduleTimer(name, timer["token"], delay or 0, timer["due"]),
                ]
        ledger.deadlines = {self.timers[key]: each for key, each in ledger.deadlines.items() if key in self.timers}


def _are_nested(one: State, other: State) -> bool:
    """Whether they are the same state, or one is inside the other."""
    return one is other or one.contains(other.index) or other.contains(one.index)


def _awaited_and_done(configuration: Configuration) -> list[State]:
    chart, awaited = configuration.chart, {event for state in configuration.states for event in state.on}
    inner = (it for it in configuration.states[1:] if not awaited.isdisjoint(descriptors(f"xstate.done.state.{it.id}")))
    return [state for state in inner if is_complete(chart.states, state, configuration.active)]


def _invokes(state: State) -> dict[str, str]:
    return {invoke.id: f"{invoke.src} {invoke.each is None}" for invoke in state.invokes}


def _timers(state: State) -> dict[str, str]:
    return {after.key: after.key.removesuffix(state.id) for after in state.after}
