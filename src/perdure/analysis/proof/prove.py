"""The public call."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from perdure.analysis.moves import Start
from perdure.analysis.proof.choices import Guards, Samples, listed
from perdure.analysis.proof.growth import growth
from perdure.analysis.proof.model import Model
from perdure.analysis.proof.replay import kept_calls
from perdure.analysis.proof.report import Proof, assumptions, failure
from perdure.analysis.proof.search import Bounds, Search
from perdure.analysis.proof.states import Setting
from perdure.analysis.proof.world import Condition, Invariant, UntrackedError, invariants_of
from perdure.analysis.samples import input_or_sample
from perdure.analysis.tracing import listening_alone
from perdure.analysis.tree import family
from perdure.chart import data
from perdure.chart.durations import instant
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
    guards, invariants = Guards(machine), invariants_of(always)
    events, exclude = listed(events, "events"), listed(exclude, "exclude")
    samples, names = Samples(guards.machine, events, outputs or {}, exclude), _function_names(machine, calls)
    policy = Policy(retry or Retry(), runs_ahead=True)
    model = Model(start, Setting(policy, deps, ()), guards, samples, repeats)
    bound = None if within is None else Invariant(within)
    search = Search(model, invariants, bound, keeps_calls=False)
    with listening_alone(), _without_logs():
        while True:
            try:
                found = search.run(Bounds(limit, memory), progress)
                break
            except UntrackedError as error:
                # Most proofs need none of these, and each makes a search larger, so it begins without them.
                model.reads_clock |= error.args[0] == "clock"
                model.shows_ignored |= error.args[0] == "ignored"
                keeps_calls = search.keeps_calls or error.args[0] == "calls"
                model.setting = Setting(policy, deps, kept_calls(names) if keeps_calls else ())
                search = Search(model, invariants, bound, keeps_calls)
        if found:
            shared = {"input": start.input, "now": start.now, "retry": retry}
            given = {"events": list(map(outside_event, events)), "exclude": exclude, **shared}
            keywords = [f"{name}={'perdure.' * (name == 'retry')}{value!r}" for name, value in given.items() if value]
            keywords += [f"{name}={name}" for name, it in (("outputs", outputs), ("deps", deps)) if it]
            keywords += [f"within={bound.source}"] if bound else []
            options = {**shared, "calls": names if search.keeps_calls else []}
            return failure(search, found, options, f"prove({', '.join(['machine', *keywords])})")
        if search.bound:
            reason = f"the search met {search.bound}; {growth(search.moves_to(len(search.known) - 1))}"
            return Proof("incomplete", reason, len(search.known), assumptions(search, names))
    proved = [*(each.name for each in invariants), "no step raises", "nothing is stuck"]
    return Proof("holds", "; ".join(proved), len(search.known), assumptions(search, names))


def _function_names(machine: Machine, calls: Iterable[str] | None) -> list[str] | None:
    if calls is None:
        return None
    tables = [each.program.compiled for each in family(machine)]
    known, names = sorted({name for each in tables for name in (*each.actions, *each.actors)}), listed(calls, "calls")
    for name in set(names).difference(known):
        raise UsageError(f"the chart has no action or actor {name!r}; {choices(name, known)}")
    return names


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
