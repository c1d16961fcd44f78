"""What an invariant is given, and how one is checked."""

import ast
import inspect
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

from perdure.analysis.proof.instances import Member, is_over
from perdure.chart import expressions
from perdure.chart.data import Event, kind_name
from perdure.chart.problems import choices
from perdure.core.calling import failure_data
from perdure.core.snapshot import Snapshot
from perdure.errors import UsageError

# Each of these makes a search larger, so it begins without them, and begins again once one is needed.
Tracked = Literal["clock", "calls", "ignored", "is_idle"]
ALL_TRACKED = get_args(Tracked)


class UntrackedError(BaseException):
    """An invariant has read what the search did not keep. It passes any `except Exception` of the user's."""


class World:
    """One moment of a run, as an invariant sees it. Treat it as read-only."""

    def __init__(
        self, instances: Sequence[Member], calls: Sequence[str], ignored: Event | None, tracked: Container[Tracked]
    ) -> None:
        self._instances, self._calls, self._ignored, self._tracked = instances, calls, ignored, tracked

    def _need(self, name: Tracked) -> None:
        if name not in self._tracked:
            raise UntrackedError(name)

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
        self._need("calls")
        return list(self._calls)

    @property
    def ignored(self) -> Event | None:
        """The event that an instance has just ignored, if one has."""
        self._need("ignored")
        return self._ignored

    @property
    def is_idle(self) -> bool:
        """Whether every effect has happened and no function is running. One that was stopped may still take effect."""
        self._need("is_idle")
        return not any(each.agenda.queue or each.agenda.actors for each in self._instances)

    def __repr__(self) -> str:
        return f"World(snapshot={self.snapshot!r}, children={self.children!r}, calls={list(self._calls)!r})"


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
        # Whether the function has let a world pass by giving nothing, or by giving something, or both.
        self._passes: set[bool] = set()
        if isinstance(given, str):
            self.name = self.source = repr(given)
            self.expression = expressions.parse(given, bare_names=True)
        elif inspect.iscoroutinefunction(given) or inspect.isgeneratorfunction(given):
            raise UsageError("an invariant is a plain function, since calling an async one would not run it")
        elif callable(given):
            name = str(getattr(given, "__name__", ""))
            self.name, self.source = (name, name) if name.isidentifier() else ("the invariant", "invariant")
        else:
            raise UsageError(f"an invariant is a function of the world, or an expression, not {kind_name(given)}")

    def refuse_misspelt(self, known: Mapping[str, Collection[str]]) -> None:
        """A text that the chart does not have would make a comparison always true. `known` has them by field."""
        for node in ast.walk(self.expression.tree()) if isinstance(self.given, str) else ():
            parts = list(ast.walk(node)) if isinstance(node, ast.Compare) else []
            names = {each.id for each in parts if isinstance(each, ast.Name)}
            is_in_text = names == {"state"} and any(isinstance(each, ast.In | ast.NotIn) for each in parts)
            if len(names) == 1 and not is_in_text and (texts := known.get(names.pop())):
                for text in (each.value for each in parts if isinstance(each, ast.Constant)):
                    if isinstance(text, str) and text not in texts and not set(text.split(",")) <= set(texts):
                        raise UsageError(f"{self.name}: the chart has no {text!r}; {choices(text, sorted(texts))}")

    def answer(self, world: World) -> bool:
        """A function that gives nothing is taken to use `assert`."""
        if not isinstance(self.given, str):
            if (answer := self.given(world)) is not None and not answer:
                return False
            self._passes.add(answer is None)
            return True
        scope: Any = expressions.Scope()
        scope.context, scope.event, scope.input = world.snapshot.context, _Fields(world), world.snapshot.ledger.input
        return bool(self.expression.evaluate(scope))

    def fault(self, world: World) -> str | None:
        try:
            holds = self.answer(world)
        except Exception as error:
            if isinstance(self.given, str):
                raise UsageError(f"{self.name} cannot be evaluated in {world.snapshot.state!r}: {error}") from error
            failure = failure_data(error)
            return f"{self.name} raises {failure['type']}: {failure['message']}".removesuffix(": ")
        if len(self._passes) > 1:
            raise UsageError(f"{self.name} gave None as well as true, and None could mean either; give True or False")
        return None if holds else f"{self.name} is false"


def invariants_of(always: Iterable[Condition]) -> list[Invariant]:
    return [Invariant(each) for each in ([always] if isinstance(always, str) or callable(always) else always)]
