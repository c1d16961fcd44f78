from pathlib import Path

import click

from perdure.analysis.diagram import Format, draw
from perdure.cli.application import Application, application
from perdure.cli.charts import machine_named
from perdure.cli.options import choice_option, subcommand
from perdure.cli.target import existing_engine
from perdure.engine.backend import Backend
from perdure.errors import UsageError

_ENDINGS: dict[str, Format] = {
    ".svg": "svg",
    ".mmd": "mermaid",
    ".mermaid": "mermaid",
    ".dot": "dot",
    ".gv": "dot",
    ".json": "xstate",
}


@subcommand(has_json=False)
@click.argument("chart", required=False)
@click.option("-o", "--output", "file", type=click.Path(dir_okay=False, path_type=Path), help="The file to write.")
@choice_option("--format", Format, "By default that of the file's ending, or svg.")
@click.option("--instance", metavar="ID", help="Mark its active states. Without CHART, draw the version that it runs.")
def diagram_command(chart: str | None, file: Path | None, format: Format | None, instance: str | None) -> None:
    """Draw CHART as SVG (.svg), Mermaid (.mmd) or DOT (.dot), or write it as XState JSON (.json).

    CHART is a file, module:name, or the id of one of --app's charts. Without --output, the result is printed.
    """
    format = format or (_ENDINGS.get(file.suffix.lower()) if file else "svg")
    if format is None:
        raise click.BadParameter(f"end its name in one of {', '.join(_ENDINGS)}, or give --format", param_hint="-o")
    if chart and file and file.exists() and Path(chart).exists() and file.samefile(chart):
        raise click.BadParameter("that is the chart itself; name another file", param_hint="-o")
    if instance is not None:
        drawing = _of_instance(instance, chart, format)
    elif chart is not None:
        with application() as app:
            drawing = draw(machine_named(app, chart), format)
    else:
        raise click.UsageError("name a CHART, or an instance with --instance")
    if file is None:
        return click.echo(drawing.rstrip("\n").encode())
    try:
        file.write_text(drawing.rstrip("\n") + "\n", encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write {file}: {error.strerror}") from None


def _of_instance(id: str, chart: str | None, format: Format) -> str:
    with existing_engine() as engine:
        instance = engine.get(id)
        machine = Backend(engine).machine(instance.definition)
    if chart is not None and chart != instance.chart:
        machine = machine_named(Application(), chart)
    if machine.id != instance.chart:
        raise UsageError(f"{id!r} is an instance of {instance.chart!r}, not of {machine.id!r}")
    return draw(machine, format, snapshot=instance.snapshot)
