"""An engine's options, checked."""

import random
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, Protocol

from perdure.chart.retry import Retry
from perdure.core.effects import LOG
from perdure.core.machine import Machine
from perdure.core.migration import Migration
from perdure.durable.rules import Policy
from perdure.engine.limits import Bound, Limits, as_limits, bounds_of
from perdure.engine.store.base import Session
from perdure.errors import UsageError


class Clock(Protocol):
    def now(self) -> int:
        """Epoch milliseconds."""


@dataclass(frozen=True)
class Settings:
    """Durations are in milliseconds."""

    deps: Any = None
    retry: Retry = field(default_factory=Retry)
    lease: int = 30_000
    max_concurrent_jobs: int = 100
    limits: Mapping[str, Limits] = field(default_factory=dict)
    gap_timeout: int = 300_000
    reorder_window: int = field(default=0, kw_only=True)
    store_timeout: int = 30_000
    poll_interval: int | None = None
    clock: Clock | None = None
    around_attempt: Callable[[], AbstractContextManager[Any]] | None = None
    on_emit: Callable[..., Any] | None = None
    redact: Callable[[dict[str, Any]], Any] | None = None
    telemetry: bool = False
    adapters: Mapping[str, Migration] = field(default_factory=dict)
    only_functions: frozenset[str] | None = None
    exclude_functions: frozenset[str] = frozenset()
    encryption_keys: tuple[bytes | None, ...] = field(default=(), repr=False)
    chance: Callable[[], float] = random.random
    # Makes a context manager for each commit and each read, since guards, assignments and delays run in those.
    around_session: Callable[[], AbstractContextManager[Any]] = nullcontext
    # Makes one for each transition. It is told whether the commit may be holding locks meanwhile.
    around_step: Callable[[bool], AbstractContextManager[Any]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.retry, Retry):
            raise UsageError(f"retry must be a perdure.Retry, not {self.retry!r:.60}")
        if self.telemetry:
            import_module("perdure.engine.telemetry")  # so that a missing extra shows now
        if not all(isinstance(each, Migration) for each in self.adapters.values()):
            raise UsageError("adapters maps a chart's id to a perdure.Migration, whose events are used")
        for function, given in self.limits.items():
            as_limits(function, given)
        for name, count in {"max_concurrent_jobs": self.max_concurrent_jobs, "lease": self.lease}.items():
            if type(count) is not int or count < 1:
                raise UsageError(f"{name} is {count!r}, but must be a whole number from 1")
        for name in ("around_attempt", "on_emit", "redact"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise UsageError(f"{name} must be a function")

    @cached_property
    def time_slice(self) -> float:
        """The seconds for which one instance, or one group of a commit, may keep the others waiting."""
        return min(max(self.lease / 10_000, 0.02), 0.25)

    @cached_property
    def bounds(self) -> Mapping[str, tuple[Bound, ...]]:
        """By function, for those that have a limit."""
        found = {name: bounds_of(name, as_limits(name, it), self.clock is None) for name, it in self.limits.items()}
        return {name: bounds for name, bounds in found.items() if bounds}

    @cached_property
    def is_routed(self) -> bool:
        return self.only_functions is not None or bool(self.exclude_functions)

    def runs(self, machine: Machine, function: str | None) -> bool:
        """Every worker delivers messages, starts children and writes the chart's log lines."""
        if not self.is_routed or function is None or function == LOG or machine.child(function):
            return True
        is_included = self.only_functions is None or function in self.only_functions
        return is_included and function not in self.exclude_functions

    def seconds(self) -> float:
        """A time of this process's own, for short waits."""
        return self.clock.now() / 1000 if self.clock else time.monotonic()

    @cached_property
    def policy(self) -> Policy:
        return Policy(self.retry, self.chance, runs_ahead=True, keeps_late_results=True, tracks_children=False)

    def now(self, session: Session) -> int:
        """The database's time, which all processes share, unless a clock was given."""
        return self.clock.now() if self.clock else session.load(()).now
