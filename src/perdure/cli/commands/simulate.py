"""Running a chart in memory, and finding the steps that lead through it."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import click

from perdure.analysis import Path, shortest_paths
from perdure.analysis.search import DEFAULT_LIMIT
from perdure.chart.durations import instant
from perdure.chart.problems import choices
from perdure.cli import output, text
from perdure.cli.application import application
from perdure.cli.charts import machine_named, with_functions
from perdure.cli.inputs import parse_event
from perdure.cli.log import log_to_stderr
from perdure.cli.options import bad_parameter, checked, json_option, subcommand, wants_json
from perdure.cli.steps import Step, parse_step, read_steps, sample_input
from perdure.core.machine import Machine
from perdure.engine.backend import Backend
from perdure.engine.plain import plain
from perdure.errors import DataError, PerdureError, UsageError
from perdure.testing import Simulator

_MAX_PRINTED = 1_000_000


@subcommand()
@click.argument("chart")
@click.argument("steps", nargs=-1)
@click.option("--file", type=click.File("rb"), help="Read the steps, one on each line; - is standard input.")
@json_option("--input", "The chart's input.")
@click.option("--now", metavar="TIME", callback=checked(instant), help="When it starts. By default 1970-01-01.")
@click.option("--guard", "guards", metavar="NAME=true|false", multiple=True, help="Fix a named guard's answer.")
@click.option("--dry-run", is_flag=True, help="Call no action or actor, as with a chart file.")
def simulate_command(
    chart: str,
    steps: tuple[str, ...],
    file: BinaryIO | None,
    input: Any,
    now: int | None,
    guards: tuple[str, ...],
    dry_run: bool,
) -> None:
    """Run CHART in memory, on virtual time. No database is used.

    CHART is a file, whose actions are only shown and whose actors wait for a step; or module:name or the id of one of
    --app's charts, whose functions are really called. Each step is one argument:

    \b
      PAY                            send an event
      'PAY {"amount": 5}'            with data; or '{"type": "PAY", "amount": 5}'
      'advance 2 days'               move the clock
      'resolve charge {"id": 7}'     end an actor, with JSON as its output
      'reject charge no funds'       fail it, with a message or '{"type": ..., "message": ...}'
    """
    if steps and file:
        raise click.UsageError("give steps as arguments or with --file, not both")
    script = read_steps(file) if file else list(_arguments(steps))
    with application() as app:
        log_to_stderr()
        machine = _with_answers(machine_named(app, chart), guards)
        machine, input = _without_actions(machine) if dry_run else machine, sample_input(machine, input)
        settings = Backend(app.engine).settings if app.engine else None
        options = (settings.deps, settings.retry) if settings else (None, None)
        reports = _run(lambda: Simulator(machine, input, now, *options, run_actors=not dry_run), script)
        if wants_json():
            output.as_json(list(reports))
        else:
            _print(reports)


def _arguments(steps: tuple[str, ...]) -> Iterator[Step]:
    for number, step in enumerate(steps, 1):
        try:
            yield parse_step(step)
        except DataError as error:
            raise click.UsageError(f"step {number}: {error}") from None


def _with_answers(machine: Machine, guards: tuple[str, ...]) -> Machine:
    compiled, answers = machine.program.compiled, {}
    known = [name for kind, name in (*compiled.unbound, *compiled.bound) if kind == "guards"]
    for guard in guards:
        name, _, answer = guard.rpartition("=")
        if answer.lower() not in ("true", "false"):
            raise click.BadParameter(f"write NAME=true or NAME=false, not {guard!r}", param_hint="--guard")
        if name not in known:
            fix = choices(name, known) or "it has none"
            raise click.BadParameter(f"the chart has no guard {name!r}; {fix}", param_hint="--guard")
        answers[name] = _always(answer.lower() == "true")
    return machine.provide(guards=answers) if answers else machine


def _without_actions(machine: Machine) -> Machine:
    names = [name for kind, name in machine.program.compiled.bound if kind == "actions"]
    return machine.provide(actions=dict.fromkeys(names, _always(None)))


def _always(answer: bool | None) -> Callable[..., bool | None]:
    return lambda *args, **params: answer


def _run(start: Callable[[], Simulator], script: list[Step]) -> Iterator[dict[str, Any]]:
    """What the start did, and then each step."""
    label = "start"
    try:
        simulator = start()
        yield _report(label, simulator)
        for step in script:
            label = step.text
            step.take(simulator)
            yield _report(label, simulator)
    except Exception as error:
        cause = str(error) if isinstance(error, PerdureError) else f"{type(error).__name__}: {error}"
        raise click.ClickException(text.safe(f"at {label!r:.80}: {cause}")) from None


def _report(label: str, simulator: Simulator) -> dict[str, Any]:
    report = {
        "step": label,
        "now": simulator.now,
        **plain(simulator.snapshot),
        "actions": [{"type": it.type, "args": list(it.args), "params": it.params} for it in simulator.actions],
        "emitted": list(simulator.emitted),
        "sent": [{"to": it.target or it.to, "event": it.event} for it in simulator.sent],
        "invocations": plain(simulator.invocations),
    }
    for seen in (simulator.actions, simulator.emitted, simulator.sent):
        seen.clear()
    return report


def _print(reports: Iterator[dict[str, Any]]) -> None:
    last: dict[str, Any] = {"context": {}, "invocations": [], "deferred": [], "status": "active"}
    for report in reports:
        output.line((report["step"], "bold"), (" -> ", "dim"), (report["state"], "cyan"))
        for label, detail in _changes(last, report):
            output.line((f"  {label:<8} ", "dim"), detail)
        last = report


def _changes(last: dict[str, Any], report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    before = last["context"]
    if fields := {key: it for key, it in report["context"].items() if key not in before or before[key] != it}:
        yield "context", text.data(fields)
    for action in report["actions"]:
        arguments = [*action["args"], *([action["params"]] if action["params"] else [])]
        yield "action", f"{action['type']}({', '.join(map(text.data, arguments))})"
    yield from (("emit", text.event(it)) for it in report["emitted"])
    yield from (("send", f"{text.event(it['event'])} to {it['to']}") for it in report["sent"])
    yield from (("deferred", text.event(it)) for it in report["deferred"][len(last["deferred"]) :])
    started = [it for it in report["invocations"] if it not in last["invocations"]]
    yield from (("running", f"{it['id']} {text.data(it['input'])}") for it in started)
    if report["status"] != last["status"]:
        yield report["status"], text.failure(report["error"]) if report["error"] else text.data(report["output"])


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
