"""Moving a database to and from JSON Lines."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import click

from perdure.cli import output
from perdure.cli.application import application
from perdure.cli.inputs import located, name_of
from perdure.cli.options import subcommand
from perdure.cli.reports import counted
from perdure.cli.target import engine_of, existing_engine
from perdure.engine.backend import Backend
from perdure.errors import DataError


@subcommand(has_json=False)
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
def export_command(file: str) -> None:
    """Write the whole database, as of one moment, to FILE as JSON Lines; - is standard output."""
    with existing_engine() as engine:
        if file == "-":
            engine.export_to(cast(TextIO, click.open_file("-", "w", encoding="utf-8")))
            return
        path, database = Path(file).resolve(), Backend(engine).sqlite_path
        own = [f"{Path(database).resolve()}{end}" for end in ("", "-wal", "-shm") if database]
        if str(path) in own or (path.exists() and not path.is_file()):
            raise click.UsageError(f"{file!r} is part of the database, or not a plain file; name another, or -")
        try:
            with _replacing(path) as stream:
                engine.export_to(stream)
        except OSError as error:
            raise click.ClickException(f"cannot write {file!r}: {error.strerror}") from None
    output.line("Exported to ", (file, "bold"))


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """The file takes the place of `path` only once all of it is on disk."""
    descriptor, draft = tempfile.mkstemp(".partial", ".perdure-", path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8", newline="\n") as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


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
