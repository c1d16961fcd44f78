"""An export's file, which a caller gives as a stream or as a path."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from perdure.engine.store.base import Store
from perdure.engine.store.sqlite import SqliteStore
from perdure.errors import DataError, UsageError


@contextmanager
def writing(file: TextIO | str | os.PathLike[str], store: Store) -> Iterator[TextIO]:
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    name = os.fspath(file)
    path, database = Path(name).resolve(), store.path if isinstance(store, SqliteStore) else None
    own = [f"{Path(database).resolve()}{end}" for end in ("", "-wal", "-shm") if database]
    if str(path) in own or (path.exists() and not path.is_file()):
        raise UsageError(f"{name!r} is part of the database, or not a plain file; name another")
    try:
        with _replacing(path) as stream:
            yield stream
    except OSError as error:
        raise UsageError(f"cannot write {name!r}: {error.strerror}") from error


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


@contextmanager
def reading(file: Iterable[str] | os.PathLike[str]) -> Iterator[Iterable[str]]:
    if isinstance(file, Iterable) and not isinstance(file, str):
        yield file
        return
    name = os.fspath(file)
    try:
        with open(name, encoding="utf-8", newline="\n") as stream:
            yield stream
    except OSError as error:
        raise UsageError(f"cannot read {name!r:.200}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise DataError(f"{name!r} is not UTF-8, so nothing was imported") from None
