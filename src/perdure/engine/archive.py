"""Purging finished instances, and moving a whole database as JSON Lines."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from perdure.chart.data import dumps, is_unicode, loads
from perdure.core.machine import hash_of
from perdure.engine import upkeep
from perdure.engine.agenda import Agenda
from perdure.engine.pages import REFERS
from perdure.engine.runtime import Runtime
from perdure.engine.store.base import PAGE_BYTES, Row, Session, first_revision
from perdure.engine.store.schema import MIGRATIONS, NUMBERS, OPTIONAL, TABLES
from perdure.errors import DataError

# Columns, and how many of the first make the key. A row's parts come after it, and definitions before both.
_TABLES = {
    "definitions": (("hash", "chart", "body", "stored_at"), 1),
    "instances": (Row._fields, 1),
    **TABLES,
    "schedules": (("name", "chart", "due", "body"), 1),
}
_JSON = {"frame", "context", "agenda", "event", "detail", "body"}
_PAGE = 200


def _is_busy(row: Row) -> bool:
    agenda = Agenda(row.agenda, {})
    return bool(agenda.line.front or agenda.actors or agenda.inbox.front or agenda.holds) or row.wake_at is not None


def _idle(session: Session, rows: list[Row]) -> list[Row]:
    # A parent that repeats its start of a child has to find that child.
    parents = session.load_all({row.parent for row in rows if row.parent})
    starting = {row.id for row in parents if Agenda(row.agenda, {}).line.front}
    return [row for row in rows if row.parent not in starting and not _is_busy(row)]


def purge(runtime: Runtime, age: int, chart: str | None) -> int:
    """A parent goes only after its children. If its id were started again, it would take them for its own."""
    finished, before = "status <> 'active' AND entered_at <= ? AND incident_at IS NULL", runtime.read(runtime.now) - age

    def sweep(condition: str, values: tuple[str, ...], has_index: bool = False) -> int:
        pages = upkeep.pages(runtime, f"{finished} AND {condition}", (before, *values), None, has_index)
        return sum(remove(runtime.read(partial(_idle, rows=rows))) for rows in pages)

    def remove(rows: list[Row]) -> int:
        if not rows:
            return 0
        among, ids = f"parent IN ({', '.join('?' * len(rows))})", tuple(row.id for row in rows)

        def parents(session: Session) -> set[str]:
            return {id for (id,) in session.query(f"SELECT DISTINCT parent FROM {{p}}instances WHERE {among}", ids)}

        children = sweep(among, ids, True) if runtime.read(parents) else 0
        kept = runtime.read(parents)
        return children + runtime.read(lambda session: session.remove([row for row in rows if row.id not in kept]))

    return sweep("TRUE", ()) if chart is None else sweep("chart = ?", (chart,))


def dump(runtime: Runtime) -> Iterator[str]:
    """The database as it was at one moment. The last line counts the rows, so that a cut file is noticed."""
    runtime.read(runtime.now)
    with runtime.store.session() as session:
        session.freeze()
        yield dumps({"perdure": "export", "schema": len(MIGRATIONS)}) + "\n"
        count = 0
        for table, (columns, size) in _TABLES.items():
            key, after = ", ".join(columns[:size]), ()
            while True:
                condition = f"WHERE ({key}) > ({', '.join('?' * size)})" if after else ""
                sql = f"SELECT {', '.join(columns)} FROM {{p}}{table} {condition} ORDER BY {key} LIMIT {_PAGE}"
                rows = session.page(sql, after, [name for name in columns if name in _JSON] or columns[:1])
                if not rows:
                    break
                # A revision means something only in its own database, so the same instances give the same export.
                fixed = {"revision": 1} if table == "instances" else {}
                for row in rows:
                    yield dumps({"table": table, **dict(zip(columns, row, strict=True)), **fixed}) + "\n"
                count, after = count + len(rows), rows[-1][:size]
        yield dumps({"rows": count}) + "\n"


def _records(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = loads(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise DataError(f"line {number} is not JSON: {error}") from None
            yield number, record if isinstance(record, dict) else {}


def _row(number: int, record: dict[str, Any]) -> tuple[str, tuple[Any, ...]]:
    table = record.get("table")
    columns = _TABLES[table][0] if isinstance(table, str) and table in _TABLES else ()
    if not columns or record.keys() != {"table", *columns}:
        raise DataError(f"line {number} is not a row of an export")
    for name in columns:
        value = record[name]
        is_number = type(value) is int and abs(value) < 1 << 63
        is_text = isinstance(value, str) and "\0" not in value and is_unicode(value)
        if not ((is_number if name in NUMBERS else is_text) or (value is None and name in OPTIONAL)):
            raise DataError(f"line {number} has an unfit value for {name!r}")
        if name in _JSON and value:
            try:
                for part in value.split("\n"):
                    loads(part.removeprefix(REFERS))
            except (ValueError, RecursionError):
                raise DataError(f"line {number} is damaged: its {name} is not JSON") from None
    if table == "definitions" and hash_of(record["body"]) != record["hash"]:
        raise DataError(f"line {number} is damaged: the chart does not match its hash")
    if table == "instances":
        record["revision"] = first_revision()
        record["agenda"] = _with_void_leases(number, record["agenda"])
    elif table == "permits":
        record["lease"] = _void(record["lease"])
    return str(table), tuple(record[name] for name in columns)


def _void(lease: str) -> str:
    """A name that no worker holds, so that the lease runs out and its work is done again."""
    return lease.replace(".", "~")


def _with_void_leases(number: int, text: str | None) -> str | None:
    """A worker from before the export may yet report a child's start or a message that the import has undone."""
    if not text:
        return text
    try:
        agenda = Agenda(text, {})
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DataError(f"line {number} is damaged: its agenda cannot be read") from None
    for task in (*agenda.line.front, *agenda.actors.loaded.values()):
        if task.lease:
            text = text.replace(dumps(task.lease), dumps(_void(task.lease)))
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
    runtime.read(runtime.now)
    with runtime.store.session() as session:
        session.lock_name("import")
        table, rows, size, count, instances = "", list[tuple[Any, ...]](), 0, 0, 0
        for number, record in records:
            following, row = ("", ()) if record.keys() == {"rows"} else _row(number, record)
            if rows and (following != table or len(rows) >= _PAGE or size >= PAGE_BYTES):
                _insert(session, table, rows)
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
    columns, size = _TABLES[table]
    names, key = ", ".join(columns), ", ".join(columns[:size])
    marks = ", ".join([f"({', '.join('?' * len(columns))})"] * len(rows))
    sql = f"""INSERT INTO {{p}}{table} ({names}) VALUES {marks}
        ON CONFLICT DO NOTHING RETURNING {key}"""
    added = set(session.query(sql, [value for row in rows for value in row]))
    if table != "definitions" and len(added) < len(rows):
        taken = next((row[0] for row in rows if row[:size] not in added), rows[0][0])
        raise DataError(
            f"the database already has {taken!r} among its {table.replace('_', ' ')}, so nothing was imported"
        )
