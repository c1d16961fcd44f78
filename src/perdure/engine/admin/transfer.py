"""Moving a whole database as JSON Lines, in a file that a caller gives as a stream or as a path."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from perdure.chart.data import dumps, is_unicode, loads
from perdure.core.machine import hash_of
from perdure.engine.instance import codec
from perdure.engine.instance.pages import REFERS
from perdure.engine.runtime import Runtime
from perdure.engine.store import tables
from perdure.engine.store.base import Session
from perdure.engine.store.rows import PAGE_BYTES, Row, first_revision
from perdure.engine.store.schema import (
    ALL_TABLES,
    CONTEXT_PAGES,
    JSON_COLUMNS,
    MIGRATIONS,
    NUMBERS,
    OPTIONAL,
    PAUSED,
    PAUSED_ENTRY,
)
from perdure.engine.store.tables import ROWS_A_STATEMENT
from perdure.errors import DataError, UsageError


def dump(runtime: Runtime) -> Iterator[str]:
    """The database as it was at one moment. The last line counts the rows, so that a cut file is noticed."""
    runtime.now()  # this waits for a database that is unavailable
    with runtime.store.session() as session:
        session.freeze()
        yield dumps({"perdure": "export", "schema": len(MIGRATIONS)}) + "\n"
        count = 0
        for table, (columns, _) in ALL_TABLES.items():
            # A revision means something only in its own database, so the same instances give the same export.
            # Keys and held events are checked again, since they may meet those of the database that imports them.
            fixed = {name: 1 for name in ("revision", "check_at") if name in columns}
            for row in tables.all_rows(session, table):
                yield dumps({"table": table, **dict(zip(columns, row, strict=True)), **fixed}) + "\n"
                count += 1
        yield dumps({"rows": count}) + "\n"


def _records(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = loads(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise DataError(f"line {number} is not JSON: {error}") from None
            yield number, record if isinstance(record, dict) else {}


def _row(session: Session, number: int, record: dict[str, Any]) -> tuple[str, tuple[Any, ...]]:
    """It is encrypted as this engine would write it, whatever it was before."""
    table = record.get("table")
    columns = ALL_TABLES[table][0] if isinstance(table, str) and table in ALL_TABLES else ()
    if not columns or record.keys() != {"table", *columns}:
        raise DataError(f"line {number} is not a row of an export")
    for name in columns:
        value = record[name]
        is_number = type(value) is int and abs(value) < 1 << 63
        is_text = isinstance(value, str) and "\0" not in value and is_unicode(value)
        if not ((is_number if name in NUMBERS else is_text) or (value is None and name in OPTIONAL)):
            raise DataError(f"line {number} has an unfit value for {name!r}")
    table = str(table)
    record = dict(zip(columns, session.store.cipher.decrypt(table, tuple(map(record.get, columns))), strict=True))
    # The pages of a large context are JSON only together, and its row has their digest.
    for name in () if record.get("spool") == CONTEXT_PAGES else JSON_COLUMNS.intersection(columns):
        try:
            for part in record[name].split("\n") if record[name] else ():
                loads(part.removeprefix(REFERS))
        except (ValueError, RecursionError):
            raise DataError(f"line {number} is damaged: its {name} is not JSON") from None
    if table == "definitions" and hash_of(record["body"]) != record["hash"]:
        raise DataError(f"line {number} is damaged: the chart does not match its hash")
    if table == "instances":
        record["revision"] = first_revision()
        record["agenda"] = _with_void_leases(number, Row._make(record[name] for name in columns))
    elif table == "permits":
        record["lease"] = _void(record["lease"])
    return table, session.encrypted(table, tuple(record.values()))


def _void(lease: str) -> str:
    """A name that no worker holds, so that the lease runs out and its work is done again."""
    return lease.replace(".", "~")


def _with_void_leases(number: int, row: Row) -> str | None:
    """A worker from before the export may yet report a child's start or a message that the import has undone."""
    if not (text := row.agenda):
        return text
    try:
        agenda = codec.decode(row, {})
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DataError(f"line {number} is damaged: its agenda cannot be read") from None
    for task in (*agenda.queue.front, *agenda.actors.loaded.values()):
        if task.lease:
            text = text.replace(dumps(task.lease.name), dumps(_void(task.lease.name)))
    return text


def restore(runtime: Runtime, lines: Iterable[str]) -> int:
    """All or nothing. Returns the number of instances."""
    records = _records(lines)
    header = next(records, (0, {}))[1]
    if header.get("perdure") != "export":
        raise DataError("this is not an export of perdure: its first line does not say so")
    # The rows of an earlier schema are valid in every later one.
    if header.get("schema") not in range(1, len(MIGRATIONS) + 1):
        known = f"this perdure reads those up to {len(MIGRATIONS)}"
        raise DataError(f"the export has schema {header.get('schema')!r:.20}, and {known}")
    runtime.now()  # this waits for a database that is unavailable
    with runtime.session() as session:
        session.lock_name("import")
        table, rows, size, count, instances = "", list[tuple[Any, ...]](), 0, 0, 0
        for number, record in records:
            following, row = ("", ()) if record.keys() == {"rows"} else _row(session, number, record)
            if rows and (following != table or len(rows) >= ROWS_A_STATEMENT or size >= PAGE_BYTES):
                _insert(session, table, rows)
                if table == "instances" and header["schema"] == 1:
                    _mark_paused(session, rows)
                rows, size = [], 0
            if not following:
                if record["rows"] != count or next(records, None):
                    raise DataError(
                        f"line {number} should be the last, after {record['rows']!r:.20} rows; there are {count}"
                    )
                session.commit()
                return instances
            table, count, instances = following, count + 1, instances + (following == "instances")
            rows.append(row)
            size += sum(len(value) for value in row if isinstance(value, str))
    raise DataError("the export has been cut short, so nothing was imported")


def _insert(session: Session, table: str, rows: list[tuple[Any, ...]]) -> None:
    if (taken := tables.insert(session, table, rows)) is not None and table != "definitions":
        if table == "keys":
            raise DataError(f"another instance already has a correlation key of {taken!r}, so nothing was imported")
        among = table.replace("_", " ")
        raise DataError(f"the database already has {taken!r} among its {among}, so nothing was imported")


def _mark_paused(session: Session, rows: list[tuple[Any, ...]]) -> None:
    """An export of release 0.1.0 lacks the entries by which paused instances are found."""
    if paused := [row.id for row in session.instances(rows) if codec.decode(row, {}).is_paused]:
        tables.insert(session, "entries", [(id, PAUSED, PAUSED_ENTRY) for id in paused])


@contextmanager
def writing(file: TextIO | str | os.PathLike[str], database: str | None) -> Iterator[TextIO]:
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    name = os.fspath(file)
    path = Path(name).resolve()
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
