from importlib.resources import files

import click

from perdure.cli.options import subcommand


@subcommand()
def schema_command() -> None:
    """Print the JSON Schema of charts in either format, for an editor. It is JSON with or without --json."""
    click.echo(files("perdure.analysis").joinpath("chart.schema.json").read_text(encoding="utf-8"), nl=False)
