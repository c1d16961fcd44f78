"""Random paths through a chart, for Hypothesis."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from perdure.analysis.moves import Choice, Moves, Path, Start, Step, extended, failing, first_path, is_one_sample
from perdure.analysis.tracing import listening_alone
from perdure.chart.durations import instant
from perdure.core.arguments import checks_arguments
from perdure.core.machine import Machine
from perdure.errors import DataError, TransitionError, extra

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_DRAWS_PER_STRATEGY = 3
_USUAL_LENGTH = 30


@checks_arguments
def random_paths(
    machine: Machine,
    *,
    events: Iterable[Any] = (),
    outputs: Mapping[str, Iterable[Any]] | None = None,
    input: Any = None,
    now: int | str | datetime = 0,
    deps: Any = None,
    max_steps: int = 50,
) -> "SearchStrategy[Path]":
    """Make a Hypothesis strategy of paths through a chart. Each sample, and `input`, may itself be a strategy.

    Args:
        machine: The machine to walk.
        events: Sample events. A type that has none gets the fields that its model and its `matches` ask for.
        outputs: Sample outputs by an actor's id or `src`. An exception among them is a failure. By default they are
            made up from the actor's annotation.
        input: The machine's input. If its model requires one and none is given, it is made up.
        now: The time at the start: epoch milliseconds, ISO 8601 text or a `datetime`.
        deps: What functions with a `deps` parameter are given.
        max_steps: The length of the longest path.

    Returns:
        A strategy of `Path`. A step that raises ends its path, so that `replay` raises too.

    Raises:
        MissingExtraError: The `testing` extra is not installed.

    Example:
        ```python
        @given(random_paths(order))
        def test_the_total_is_never_negative(path):
            path.replay(lambda snapshot: snapshot.context["total"] >= 0)
        ```
    """
    with extra("testing"):
        from hypothesis import strategies as st

    def drawn(draw: st.DrawFn, samples: Iterable[Any]) -> Any:
        if is_one_sample(samples):
            return samples  # for `Moves` to refuse
        found = []
        for sample in samples:
            is_strategy = isinstance(sample, st.SearchStrategy)
            found += draw(st.lists(sample, min_size=1, max_size=_DRAWS_PER_STRATEGY)) if is_strategy else [sample]
        return found

    given_events = events if is_one_sample(events) else list(events)

    @st.composite
    def next_step(draw: st.DrawFn, choices: list[Choice], possible: dict[Choice, list[Step]]) -> Step | None:
        if not possible or draw(st.sampled_from(range(_USUAL_LENGTH))) == 0:
            return None
        # Drawing from all of the chart's choices lets a step keep its meaning when shrinking drops an earlier one.
        choice = draw(st.sampled_from(choices).filter(lambda each: each in possible))
        return draw(st.sampled_from(possible[choice]))

    @st.composite
    def paths(draw: st.DrawFn) -> Path:
        samples = {name: drawn(draw, each) for name, each in (outputs or {}).items()}
        moves = Moves(machine, drawn(draw, given_events), samples)
        start = Start(machine, draw(input) if isinstance(input, st.SearchStrategy) else input, instant(now), deps)
        with listening_alone():
            path = first_path(start)
            for _ in range(max_steps):
                step = draw(next_step(moves.choices(), moves.after(path)))
                if step is None:
                    break
                try:
                    path = extended(path, step)
                except (TransitionError, DataError):
                    return failing(path, step)
        return path

    return paths()
