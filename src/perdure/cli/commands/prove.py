from pathlib import Path
from typing import Any

import click

from perdure.analysis import Proof, draw, prove
from perdure.analysis.proof.prove import DEFAULT_LIMIT, DEFAULT_MEMORY, DEFAULT_REPEATS
from perdure.chart.durations import instant
from perdure.cli import output, reports
from perdure.cli.application import application
from perdure.cli.charts import with_functions
from perdure.cli.inputs import parse_event
from perdure.cli.options import bad_parameter, checked, json_option, subcommand, wants_json
from perdure.cli.steps import sample_input
from perdure.cli.text import safe_lines
from perdure.core.machine import Machine
from perdure.engine.backend import Backend
from perdure.errors import Failure

# Any command exits with 1 on an error and with 2 on a wrong call, so a verdict has another status.
_STATUSES = {"holds": 0, "fails": 3, "incomplete": 4}
_POSITIVE = click.IntRange(1)


@subcommand()
@click.argument("chart")
@click.option("--always", metavar="EXPRESSION", multiple=True, help="An invariant.")
@click.option("--event", "events", metavar="EVENT", multiple=True, help="""A sample, such as 'PAY {"amount": 5}'.""")
@click.option("--exclude", metavar="TYPE", multiple=True, help="An event that never comes from outside.")
@json_option("--outputs", """Samples by actor, such as '{"charge": [{"id": 7}]}'.""")
@click.option("--failure", "failures", metavar="ACTOR=TYPE", multiple=True, help="A sample failure.")
@json_option("--input", "The chart's input.")
@click.option("--now", metavar="TIME", callback=checked(instant), help="When it starts. By default 1970-01-01.")
@click.option("--call", "calls", metavar="NAME", multiple=True, help="List only these functions in calls.")
@click.option("--within", metavar="EXPRESSION", help="Follow a run only while this is true.")
@click.option("--until", metavar="DURATION", help="Follow a run only for so long, if the chart reads the clock.")
@click.option("--repeats", type=_POSITIVE, default=DEFAULT_REPEATS, show_default=True, help="Copies that may wait.")
@click.option("--limit", type=_POSITIVE, default=DEFAULT_LIMIT, show_default=True, help="States to explore.")
@click.option("--memory", type=_POSITIVE, default=DEFAULT_MEMORY, show_default=True, help="Megabytes to use.")
@click.option("--svg", type=click.Path(dir_okay=False, path_type=Path), help="Draw the state in which it fails.")
def prove_command(
    chart: str,
    events: tuple[str, ...],
    outputs: Any,
    failures: tuple[str, ...],
    input: Any,
    now: int | None,
    calls: tuple[str, ...],
    svg: Path | None,
    **options: Any,
) -> None:
    """Explore every way that CHART can go. Exit with 0 if it holds, 3 if it fails, and 4 if the search is incomplete.

    CHART is a file, module:name, or the id of one of --app's charts. Guards are called; actions and actors are not.
    An expression can read context, state, states, status, output, children, calls, ignored and is_idle:

    \b
      perdure prove order.yaml --always "'refund' not in calls[:-1]"
    """
    with bad_parameter("--event"):
        samples = list(map(parse_event, events))
    with application() as app, reports.progress("Exploring") as progress:
        if app.engine:
            settings = Backend(app.engine).settings
            options |= {"deps": settings.deps, "retry": settings.retry}
        machine = with_functions(app, chart)
        options |= {"events": samples, "outputs": _results(outputs, failures), "calls": calls or None}
        proof = prove(machine, input=sample_input(machine, input), now=now or 0, progress=progress, **options)
    _report(proof, machine, svg)
    raise SystemExit(_STATUSES[proof.verdict])


def _results(outputs: Any, failures: tuple[str, ...]) -> dict[str, list[Any]]:
    if not isinstance(outputs, dict | None) or not all(isinstance(each, list) for each in (outputs or {}).values()):
        raise click.BadParameter("write a JSON object with a list for each actor", param_hint="--outputs")
    results: dict[str, list[Any]] = dict(outputs or {})
    for failure in failures:
        actor, _, type = failure.rpartition("=")
        if not (actor and type):
            raise click.BadParameter(f"write ACTOR=TYPE, not {failure!r}", param_hint="--failure")
        results[actor] = [*results.get(actor, ()), Failure("rejected", type)]
    return results


def _report(proof: Proof, machine: Machine, svg: Path | None) -> None:
    if wants_json():
        fields = ("verdict", "reason", "states", "assumptions", "unreached", "story", "diagram", "test")
        steps = [str(step) for step in proof.path.steps] if proof.path else None
        output.as_json({**{name: getattr(proof, name) for name in fields}, "steps": steps})
    else:
        click.echo(safe_lines("\n\n".join(each.rstrip() for each in (str(proof), proof.diagram, proof.test) if each)))
    if svg and proof.path:
        with click.open_file(svg, "w", encoding="utf-8", lazy=True) as file:
            file.write(draw(machine, snapshot=proof.path.snapshot))
