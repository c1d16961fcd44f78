from importlib.resources import files

import click

from perdure.analysis.schemas import chart_schemas
from perdure.cli import output
from perdure.cli.application import application
from perdure.cli.charts import with_functions
from perdure.cli.options import subcommand


@subcommand()
@click.argument("chart", required=False)
def schema_command(chart: str | None) -> None:
    """Print the JSON Schema of chart files, for an editor. It is JSON with or without --json.

    With CHART, print the JSON Schemas of that chart's input and events, as its models give them.
    """
    if chart is None:
        click.echo(files("perdure.analysis").joinpath("chart.schema.json").read_text(encoding="utf-8"), nl=False)
        return
    with application() as app:
        output.as_json(chart_schemas(with_functions(app, chart)))
