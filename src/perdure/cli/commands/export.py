import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

import click

from perdure.cli import output
from perdure.cli.options import target_options
from perdure.cli.target import existing_engine
from perdure.engine.backend import Backend


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@target_options
def command(file: str) -> None:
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
