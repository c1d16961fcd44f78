import shlex
from typing import Any

import click

from perdure.analysis import Path, shortest_paths
from perdure.analysis.search import DEFAULT_LIMIT
from perdure.chart.durations import instant
from perdure.cli import output
from perdure.cli.application import application
from perdure.cli.charts import with_functions
from perdure.cli.inputs import parse_event
from perdure.cli.options import bad_parameter, checked, json_option, subcommand, wants_json
from perdure.cli.steps import sample_input
from perdure.engine.backend import Backend
from perdure.engine.plain import plain
from perdure.errors import UsageError

_MAX_PRINTED = 1_000_000


@subcommand()
@click.argument("chart")
@click.option("--event", "events", metavar="EVENT", multiple=True, help="""A sample, such as 'PAY {"amount": 5}'.""")
@json_option("--outputs", """Samples by actor, such as '{"charge": [{"id": 7}]}'.""")
@json_option("--input", "The chart's input.")
@click.option("--now", metavar="TIME", callback=checked(instant), help="When it starts. By default 1970-01-01.")
@click.option("--limit", type=click.IntRange(1), default=DEFAULT_LIMIT, show_default=True, help="Steps to try.")
def paths_command(chart: str, events: tuple[str, ...], outputs: Any, input: Any, now: int | None, limit: int) -> None:
    """Print the shortest path to each state and transition of CHART, as steps for `perdure simulate`.

    CHART is a file, module:name, or the id of one of --app's charts. Guards are called; actions and actors are not.
    Where a model requires fields and no sample is given, they are made up.
    """
    if not isinstance(outputs, dict | None):
        raise click.BadParameter("write a JSON object with a list for each actor", param_hint="--outputs")
    with bad_parameter("--event"):
        samples = list(map(parse_event, events))
    with application() as app:
        deps = Backend(app.engine).settings.deps if app.engine else None
        machine = with_functions(app, chart)
        input = sample_input(machine, input)
        found = shortest_paths(
            machine, events=samples, outputs=outputs, input=input, now=now or 0, deps=deps, limit=limit
        )
    states, transitions = _written(found.states), _written(found.transitions)
    if wants_json():
        gaps = {"missed": plain(found.missed), "failures": found.failures, "hit_limit": found.hit_limit}
        return output.as_json({"states": states, "transitions": transitions, **gaps})
    rows = [(goal, shlex.join(steps) or "(at the start)") for goal, steps in (*states.items(), *transitions.items())]
    output.table(rows, ("TO", "STEPS"))
    for remark in (*map(str, found.missed), *(f"a step failed: {each}" for each in found.failures)):
        output.note(remark)


def _written(paths: dict[str, Path]) -> dict[str, list[str]]:
    written, total = {}, 0
    for goal, path in paths.items():
        total += len(path.steps)
        if total > _MAX_PRINTED:
            raise UsageError(f"the paths have more than {_MAX_PRINTED:,} steps to print; lower --limit")
        written[goal] = list(map(str, path.steps))
    return written
