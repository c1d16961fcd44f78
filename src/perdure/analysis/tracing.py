"""Seeing which transitions the interpreter takes.

The interpreter has no hook, which every transition would pay for. Its methods are replaced while anyone listens, and
put back afterwards. That is done on the class, so that copies from `provide` and stored definitions are seen too.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from perdure.chart.model import Chart
from perdure.core.planner import Plan
from perdure.core.program import Program
from perdure.core.step import Step

Listener = Callable[[Chart, list[Plan]], None]

_lock = threading.Lock()
_listeners: list[Listener] = []
_originals = {name: getattr(Program, name) for name in ("begin", "advance", "advance_fast", "take")}
_plans: ContextVar[list[Plan] | None] = ContextVar("plans", default=None)
_only: ContextVar[Listener | None] = ContextVar("only", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` the plans of each macrostep that succeeds, on any thread. A journal's replay is not told."""
    with _lock:
        if not _listeners:
            _install(_replacements)
        _listeners.append(listener)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _install(_originals)


@contextmanager
def listening_alone(listener: Listener | None = None) -> Iterator[None]:
    """Tell only `listener` of this thread's macrosteps, so that a search does not count as a test."""
    token = _only.set(listener or _nobody)
    try:
        with listening(_nobody) if listener else nullcontext():
            yield
    finally:
        _only.reset(token)


def _nobody(chart: Chart, plans: list[Plan]) -> None:
    """It stands in for a listener where none is to be told."""


def _install(methods: dict[str, Any]) -> None:
    for name, method in methods.items():
        setattr(Program, name, method)


def _take(program: Program, step: Step, plan: Plan) -> None:
    _originals["take"](program, step, plan)
    if (plans := _plans.get()) is not None:
        plans.append(plan)


def _reporting(macrostep: Callable[..., None]) -> Callable[..., None]:
    def run(program: Program, step: Step, *arguments: Any) -> None:
        plans: list[Plan] = []
        token = _plans.set(plans)
        try:
            macrostep(program, step, *arguments)
        finally:
            _plans.reset(token)
        if step.replay is None:
            only = _only.get()
            for listener in (only,) if only else tuple(_listeners):
                listener(program.chart, plans)

    return run


_replacements = {
    "begin": _reporting(Program.begin),
    "advance": _reporting(Program.advance),
    # The fast path does not call `take`.
    "advance_fast": lambda program, step, type: program.advance(step),
    "take": _take,
}
