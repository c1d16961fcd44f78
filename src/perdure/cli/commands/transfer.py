"""Moving a database to and from JSON Lines."""

from collections.abc import Iterator
from typing import BinaryIO, TextIO, cast

import click

from perdure.cli import output
from perdure.cli.application import application
from perdure.cli.inputs import located, name_of
from perdure.cli.options import subcommand
from perdure.cli.reports import counted
from perdure.cli.target import engine_of, existing_engine
from perdure.errors import DataError, UsageError


@subcommand(has_json=False)
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
def export_command(file: str) -> None:
    """Write the whole database, as of one moment, to FILE as JSON Lines; - is standard output."""
    with existing_engine() as engine:
        if file == "-":
            engine.export_to(cast(TextIO, click.open_file("-", "w", encoding="utf-8")))
            return
        try:
            engine.export_to(file)
        except UsageError as error:
            if isinstance(error.__cause__, OSError):
                raise
            raise click.UsageError(f"{error}, or -") from None
    output.line("Exported to ", (file, "bold"))


@subcommand()
@click.argument("file", type=click.File("rb"))
def import_command(file: BinaryIO) -> None:
    """Add all of an export or, if an id is taken or FILE is damaged, none of it; - is standard input."""
    with application() as app, engine_of(app) as engine, located(name_of(file)):
        count = engine.import_from(_lines(file))
    output.result({"imported": count}, f"Imported {counted(count)}")


def _lines(file: BinaryIO) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        try:
            yield line.decode()
        except UnicodeDecodeError:
            raise DataError(f"line {number} is not UTF-8, so nothing was imported") from None
