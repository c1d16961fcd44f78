"""Reading and filling whole tables, for exports and imports."""

from collections.abc import Iterator
from typing import Any

from perdure.engine.store.base import Session
from perdure.engine.store.rows import Held, Row
from perdure.engine.store.schema import TABLES

# Columns, and how many of the first make the key. A row's parts come after it, and definitions before both.
ALL_TABLES = {
    "definitions": (("hash", "chart", "body", "stored_at"), 1),
    "instances": (Row._fields, 1),
    **TABLES,
    "schedules": (("name", "chart", "due", "body"), 1),
    "held": (Held._fields, 1),
}
JSON_COLUMNS = {"frame", "context", "agenda", "event", "detail", "body"}
ROWS_A_STATEMENT = 200


def all_rows(session: Session, table: str) -> Iterator[tuple[Any, ...]]:
    columns, size = ALL_TABLES[table]
    key, after, texts = ", ".join(columns[:size]), (), [name for name in columns if name in JSON_COLUMNS]
    while True:
        condition = f"WHERE ({key}) > ({', '.join('?' * size)})" if after else ""
        sql = f"SELECT {', '.join(columns)} FROM {{p}}{table} {condition} ORDER BY {key} LIMIT {ROWS_A_STATEMENT}"
        if not (rows := session.page(sql, after, texts or columns[:1])):
            return
        yield from rows
        after = rows[-1][:size]


def insert(session: Session, table: str, rows: list[tuple[Any, ...]]) -> Any:
    """Add rows. Returns the first column of one whose key was taken, or else `None`."""
    columns, size = ALL_TABLES[table]
    marks = ", ".join([f"({', '.join('?' * len(columns))})"] * len(rows))
    sql = f"""INSERT INTO {{p}}{table} ({", ".join(columns)}) VALUES {marks}
        ON CONFLICT DO NOTHING RETURNING {", ".join(columns[:size])}"""
    added = set(session.query(sql, [value for row in rows for value in row]))
    return next((row[0] for row in rows if row[:size] not in added), rows[0][0]) if len(added) < len(rows) else None
