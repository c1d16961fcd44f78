"""A set of active states. Each one is made once, and remembers what every event does in it."""

import unicodedata
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from perdure.chart.data import dumps, kind_name, loads
from perdure.chart.model import Chart, State
from perdure.chart.problems import choices
from perdure.chart.records import as_text
from perdure.errors import DataError, SnapshotError

StateValue = str | dict[str, Any]

MAX_CACHED = 50_000


class Configuration:
    def __init__(self, owner: "Configurations", active: frozenset[int]) -> None:
        self.owner = owner
        self.chart = owner.chart
        self.active = active
        self.states = [self.chart.states[index] for index in sorted(active)]
        self.children: dict[int | None, list[State]] = {}
        for state in self.states:
            self.children.setdefault(state.parent, []).append(state)
        self.has_eventless = any(state.always for state in self.states)
        # By event type, or `None` for eventless transitions: a plan, or the questions that lead to one.
        self.decisions: dict[str | None, Any] = {}

    @cached_property
    def leaves(self) -> list[State]:
        return [state for state in self.states if not state.children]

    @cached_property
    def text(self) -> str:
        return ",".join(".".join(leaf.path) for leaf in self.leaves)

    @cached_property
    def paths(self) -> frozenset[str]:
        return frozenset(".".join(state.path) for state in self.states if state.path)

    @cached_property
    def lasting(self) -> frozenset[str]:
        """The paths of the states that can stay active while the configuration changes. A lone leaf cannot."""
        return self.paths - {self.text} if len(self.leaves) == 1 else self.paths

    @cached_property
    def json(self) -> str:
        return dumps(self.value())

    @cached_property
    def tags(self) -> frozenset[str]:
        return frozenset().union(*(state.tags for state in self.states))

    def value(self, index: int = 0) -> StateValue:
        children = self.children.get(index, [])
        if self.chart.states[index].kind == "compound" and not children[0].children:
            return children[0].key
        return {child.key: self.value(child.index) for child in children}

    def matches(self, pattern: str | Mapping[str, Any], index: int = 0) -> bool:
        children = {_composed(child.key): child.index for child in self.children.get(index, ())}
        if isinstance(pattern, Mapping):
            keys = {_composed(key): inner for key, inner in pattern.items()}
            return all(key in children and self.matches(inner, children[key]) for key, inner in keys.items())
        path = _composed(pattern)
        return path in children or any(
            path.startswith(f"{key}.") and self.matches(path[len(key) + 1 :], child) for key, child in children.items()
        )


def _composed(name: Any) -> str:
    if not isinstance(text := as_text(name), str):
        raise DataError(f"a state's name must be text, not {kind_name(name)}")
    return unicodedata.normalize("NFC", text)


class Configurations:
    """The cache of one compiled chart. When it is full it starts afresh, which costs only speed."""

    def __init__(self, chart: Chart) -> None:
        self.chart = chart
        self.known: dict[frozenset[int] | str, Configuration] = {}
        self.filled: set[Configuration] = set()
        self.size = 0

    def get(self, active: frozenset[int]) -> Configuration:
        found = self.known.get(active)
        if found is None:
            self.grow(1 + len(active) // 8)
            found = self.known[active] = Configuration(self, active)
        return found

    def grow(self, amount: int) -> None:
        self.size += amount
        if self.size > MAX_CACHED:
            filled, self.filled, self.known, self.size = list(self.filled), set(), {}, amount
            for configuration in filled:
                configuration.decisions.clear()

    def of_json(self, text: str) -> Configuration:
        found = self.known.get(text)
        if found is None:
            found = self.of_value(loads(text))
            self.grow(1 + len(text) // 256)
            self.known[text] = found
        return found

    def of_value(self, value: Any) -> Configuration:
        return self.get(frozenset(self._active(self.chart.states[0], value)))

    def _active(self, state: State, value: Any) -> Iterator[int]:
        yield state.index
        if isinstance(value, str):
            value = {value: {}}
        if not isinstance(value, dict):
            raise self._refusal(state, f"cannot have the value {value!r:.60}")
        for key, inner in value.items():
            if key not in state.children:
                fix = choices(str(key), state.children)
                raise self._refusal(state, f"has no state {key!r:.100}" + (f"; {fix}" if fix else ""))
            yield from self._active(self.chart.states[state.children[key]], inner)
        needed = 1 if state.kind == "compound" else len(state.children)
        if len(value) != needed:
            raise self._refusal(state, f"needs {needed} of its states active, not {len(value)}")

    def _refusal(self, state: State, reason: str) -> SnapshotError:
        version = f" version {self.chart.version!r}" if self.chart.version else ""
        return SnapshotError(f"the snapshot does not fit chart {self.chart.id!r}{version}: {state.id!r} {reason}")


def leaves_in(text: str, chart: Chart) -> list[str]:
    """The paths that a configuration's `text` joins. A name may have commas, so the chart says where each ends."""
    known = {".".join(state.path) for state in chart.states if any("," in key for key in state.path)}
    found: list[str] = []
    while text:
        fitting = (path for path in known if f"{text},".startswith(f"{path},"))
        found.append(max(fitting, key=len, default=text.partition(",")[0]))
        text = text[len(found[-1]) + 1 :]
    return found


def is_complete(states: Sequence[State], state: State, active: Container[int]) -> bool:
    children = (states[index] for index in state.children.values())
    if state.kind == "parallel":
        return all(is_complete(states, child, active) for child in children)
    if state.kind == "compound":
        return any(child.kind == "final" and child.index in active for child in children)
    return state.kind == "final" and state.index in active
