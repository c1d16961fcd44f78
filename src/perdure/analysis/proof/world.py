"""What an invariant is given, and how one is checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from perdure.analysis.proof.instances import Member, is_over
from perdure.chart import expressions
from perdure.chart.data import Event, kind_name
from perdure.core.calling import failure_data
from perdure.core.snapshot import Snapshot
from perdure.errors import UsageError


class UntrackedError(BaseException):
    """An invariant has read what the search did not keep. It passes any `except Exception` of the user's."""


class World:
    """One moment of a run, as an invariant sees it. Treat it as read-only."""

    def __init__(self, instances: Sequence[Member], calls: Sequence[str] | None, ignored: Event | bool | None) -> None:
        self._instances, self._calls, self._ignored = instances, calls, ignored

    @property
    def snapshot(self) -> Snapshot:
        """The root's snapshot. A transition shows in it before its effects have happened."""
        return self._instances[0].snapshot

    @property
    def children(self) -> dict[str, Snapshot]:
        """The snapshots of the children that are still at work, by actor id. A child's child is `child/actor`."""
        return {each.prefix[:-1]: each.snapshot for each in self._instances[1:] if not is_over(each)}

    @property
    def calls(self) -> list[str]:
        """The names of the actions and invoked functions whose work may have taken effect so far, in that order."""
        if self._calls is None:
            raise UntrackedError("calls")
        return list(self._calls)

    @property
    def ignored(self) -> Event | None:
        """The event that an instance has just ignored, if one has."""
        if isinstance(self._ignored, bool):
            raise UntrackedError("ignored")
        return self._ignored

    @property
    def is_idle(self) -> bool:
        """Whether every effect has happened and no function is running. One that was stopped may still take effect."""
        return not any(each.agenda.queue or each.agenda.actors for each in self._instances)

    def __repr__(self) -> str:
        return f"World(snapshot={self.snapshot!r}, children={self.children!r}, calls={self._calls!r})"


Condition = Callable[[World], object] | str

_FIELDS: Mapping[str, Callable[[World], Any]] = {
    "world": lambda world: _Fields(world),
    "state": lambda world: world.snapshot.state,
    "states": lambda world: sorted(world.snapshot.configuration.paths),
    "status": lambda world: world.snapshot.status,
    "output": lambda world: world.snapshot.output,
    "children": lambda world: {id: {"state": it.state, "context": it.context} for id, it in world.children.items()},
    "calls": lambda world: world.calls,
    "ignored": lambda world: world.ignored and world.ignored["type"],
    "is_idle": lambda world: world.is_idle,
}


class _Fields(Mapping[str, Any]):
    """A world as an expression reads it. A field is read on demand, so the search keeps no more than it must."""

    def __init__(self, world: World) -> None:
        self.world = world

    def __getitem__(self, name: str) -> Any:
        return _FIELDS[name](self.world)

    def __iter__(self) -> Any:
        return iter(_FIELDS)

    def __len__(self) -> int:
        return len(_FIELDS)


class Invariant:
    """A function or an expression. `name` is what a story calls it, and `source` what a pasted test does."""

    def __init__(self, given: Condition) -> None:
        self.given = given
        if isinstance(given, str):
            self.name = self.source = repr(given)
            self.evaluate = expressions.parse(given, bare_names=True).evaluate
        elif callable(given):
            name = str(getattr(given, "__name__", ""))
            self.name, self.source = (name, name) if name.isidentifier() else ("the invariant", "invariant")
        else:
            raise UsageError(f"an invariant is a function of the world, or an expression, not {kind_name(given)}")

    def answer(self, world: World) -> bool:
        """A function that returns nothing is taken to use `assert`."""
        if not isinstance(self.given, str):
            return (answer := self.given(world)) is None or bool(answer)
        scope: Any = expressions.Scope()
        scope.context, scope.event, scope.input = world.snapshot.context, _Fields(world), world.snapshot.ledger.input
        return bool(self.evaluate(scope))

    def fault(self, world: World) -> str | None:
        try:
            return None if self.answer(world) else f"{self.name} is false"
        except Exception as error:
            failure = failure_data(error)
            return f"{self.name} raises {failure['type']}: {failure['message']}".removesuffix(": ")


def invariants_of(always: Iterable[Condition]) -> list[Invariant]:
    return [Invariant(each) for each in ([always] if isinstance(always, str) or callable(always) else always)]
