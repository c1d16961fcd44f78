"""The public call."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from perdure.analysis.moves import Start
from perdure.analysis.proof.choices import Guards, Samples, listed
from perdure.analysis.proof.growth import growth
from perdure.analysis.proof.model import Model
from perdure.analysis.proof.replay import kept_calls
from perdure.analysis.proof.report import Proof, failure, happens, reason_of, without_failure
from perdure.analysis.proof.search import Bounds, Counterexample, Progress, Search
from perdure.analysis.proof.states import Setting
from perdure.analysis.proof.world import Condition, Invariant, UntrackedError, invariants_of
from perdure.analysis.samples import input_or_sample
from perdure.analysis.tracing import listening_alone
from perdure.analysis.tree import family
from perdure.chart import data
from perdure.chart.durations import Duration, instant, milliseconds
from perdure.chart.problems import choices
from perdure.chart.records import AnyEvent
from perdure.chart.retry import Retry
from perdure.core.arguments import checks_arguments
from perdure.core.events import outside_event
from perdure.core.machine import Machine
from perdure.durable.rules import Policy
from perdure.errors import UsageError
from perdure.logs import logger

DEFAULT_LIMIT = 250_000
DEFAULT_MEMORY = 1000
DEFAULT_REPEATS = 2
_SAMPLED = 500


@checks_arguments
def prove(
    machine: Machine,
    *,
    always: Iterable[Condition] = (),
    events: Iterable[AnyEvent] = (),
    outputs: Mapping[str, Iterable[Any]] | None = None,
    input: Any = None,
    now: int | str | datetime = 0,
    deps: Any = None,
    retry: Retry | None = None,
    exclude: Iterable[str] = (),
    calls: Iterable[str] | None = None,
    within: Condition | None = None,
    until: Duration | None = None,
    repeats: int = DEFAULT_REPEATS,
    limit: int = DEFAULT_LIMIT,
    memory: int = DEFAULT_MEMORY,
    progress: Callable[[int, int], object] | None = None,
) -> Proof:
    """Explore every way that a chart and its children can go. Guards and assignments are called; effects are not.

    Beside `always`, it proves that no guard or assignment raises, that no child is waited for in vain, and that an end
    can always be reached if the chart has one. An unbound guard goes both ways.

    Args:
        machine: The machine to prove.
        always: The invariants. Each is an expression, or a function of a `World` that fails by raising or giving false.
        events: Sample events, for the root or a child. A type that has none gets what its model and `matches` ask for.
        outputs: Sample outputs by an actor's id or `src`. An exception among them is a failure. By default they are
            made up from the actor's annotation. Every function can also fail.
        input: The machine's input. If its model requires one and none is given, it is made up.
        now: The time at the start: epoch milliseconds, ISO 8601 text or a `datetime`.
        deps: What functions with a `deps` parameter are given.
        retry: The host's retry policy. Only an attempt with a `timeout`, here or in the chart, can time out.
        exclude: The types of events that never come from outside.
        calls: The functions that `world.calls` lists. The default is all.
        within: Written as an invariant is. A run is followed only while it is true, which bounds a counter.
        until: For how long a run is followed, if the chart reads the clock. It bounds a loop that stores the time.
        repeats: How many copies of an event may be deferred, or of an effect be queued, before its cause waits.
        limit: The most states to explore.
        memory: The most megabytes that the search may hold.
        progress: Is called now and then with the numbers of the states that were expanded and that were reached.

    Returns:
        The proof, which is true only if it holds.

    Raises:
        UsageError: A name is not the chart's, a bound is not positive, or a delay or function of the chart is unbound.
        DataError: A sample does not fit its model, or an expression cannot be read.
        TransitionError: The machine cannot start.

    Example:
        ```python
        def refund_comes_last(world):
            return "refund" not in world.calls[:-1]

        proof = prove(order, always=[refund_comes_last])
        assert proof.verdict == "holds", proof
        ```
    """
    if not all(type(each) is int and each > 0 for each in (repeats, limit, memory)):
        raise UsageError("repeats, limit and memory must be whole numbers from 1")
    start = Start(machine, data.check(input_or_sample(machine, input), "input"), instant(now), deps)
    guards, invariants, lasts = Guards(machine), invariants_of(always), None if until is None else milliseconds(until)
    events, exclude = list(map(outside_event, listed(events, "events"))), listed(exclude, "exclude")
    bounds = Bounds(limit, memory, None if within is None else Invariant(within))
    names = None if calls is None else listed(calls, "calls")
    _refuse_misspelt(start, [*invariants, *filter(None, [bounds.within])], names or [])
    samples = Samples(guards.machine, events, outputs or {}, exclude)
    model = Model(start, Setting(Policy(retry or Retry(), runs_ahead=True), deps), guards, samples, repeats, lasts)
    options = {"events": events, "outputs": outputs, "now": start.now, "exclude": exclude, "within": bounds.within}
    options = {name: value for name, value in options.items() if value}
    others = {"input": start.input, "deps": deps, "retry": retry, "calls": names, "until": lasts}
    options |= {name: value for name, value in others.items() if value is not None}
    options |= {} if repeats == DEFAULT_REPEATS else {"repeats": repeats}
    with listening_alone(), _without_logs():
        search, found = _search(
            partial(Search, model, invariants, bounds, partial(happens, model, options)), names, progress
        )
        if found:
            return failure(search, found, options)
        if search.bound:
            cause = growth(search.moves_to(len(search.known) - 1), search.frontier(_SAMPLED))
            return without_failure(search, "incomplete", f"the search met {search.bound}; {cause}", names)
    if search.unconfirmed:
        reason = f"the times that the chart stores could not rule out that {reason_of(search.unconfirmed)}"
        return without_failure(search, "incomplete", reason, names)
    proved = [*(each.name for each in invariants), "no step raises", "nothing is stuck"]
    return without_failure(search, "holds", "; ".join(proved), names)


def _search(
    begin: Callable[[], Search], calls: list[str] | None, progress: Progress | None
) -> tuple[Search, Counterexample | None]:
    """Begin again whenever the chart or an invariant needs what the search has not kept."""
    while True:
        model = (search := begin()).model
        try:
            return search, search.run(progress)
        except UntrackedError as error:
            model.tracked.add(error.args[0])
            kept = kept_calls(calls if "calls" in model.tracked else [])
            model.setting = replace(
                model.setting, calls=kept, late=kept_calls(None) if "is_idle" in model.tracked else kept
            )


def _refuse_misspelt(start: Start, conditions: list[Invariant], calls: list[str]) -> None:
    machines = family(start.machine)
    functions = {name for it in machines for name in (*it.program.compiled.actions, *it.program.compiled.actors)}
    for name in set(calls) - functions:
        raise UsageError(f"the chart has no action or actor {name!r}; {choices(name, sorted(functions))}")
    events = {event for it in machines for state in it.chart.states for event in state.on}
    known = {"state": start.machine.paths, "states": start.machine.paths, "calls": functions}
    known |= {} if any("*" in each for each in events) else {"ignored": events}
    # A field of the context goes before one of the world, and the chart has to name a field to have it.
    written = start.machine.definition + data.dumps(start.input)
    for condition in conditions:
        condition.refuse_misspelt(
            {name: texts for name, texts in known.items() if name == "states" or f'"{name}"' not in written}
        )


@contextmanager
def _without_logs() -> Iterator[None]:
    """What a transition warns of would be logged for every way that leads to it."""
    thread = threading.get_ident()

    def is_another_threads(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.logger.addFilter(is_another_threads)
    try:
        yield
    finally:
        logger.logger.removeFilter(is_another_threads)
