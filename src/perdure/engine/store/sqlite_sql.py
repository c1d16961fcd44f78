"""The statements that are SQLite's own."""

from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any

from perdure.engine.store.rows import COLUMNS, FIRST_PLAN, Row
from perdure.engine.store.schema import NEWER_TABLES, ON_CONFLICT, TABLES, context_sql, mark_paused_sql

_WORDS = {
    "p": "perdure_",
    "key": "TEXT",
    "among": "IN (SELECT * FROM (",
    "in_texts": "IN (SELECT value FROM json_each(?))",
    "in_numbers": "IN (SELECT value FROM json_each(?))",
    "state_value": "substr(frame, 1, instr(frame || char(10), char(10)) - 1)",
    # LIKE ignores the case by itself, in half the time that `lower` would take.
    "caseless_id": "id",
    "clustered": "WITHOUT ROWID",
    "with_entry": "",
    "with_instance": "",
    "first_waits": "first_waits",
    "unless_locked": "",
    "now": "CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS INTEGER)",
    "find_migrations": "SELECT 1 FROM sqlite_master WHERE name = 'perdure_migrations'",
}
_CONTEXT = context_sql("group_concat(chunk, '')")
# Each flow's first wait, in a table so small that a walk over the tenants reads hardly a page. In `waits` it would read
# one for each. PostgreSQL has no such table, since its writers would have to wait for each other at these rows.
_WAS_FIRST = "old.instance = (SELECT instance FROM {p}first_waits WHERE flow = old.flow)"
_FIND_FIRST = """BEGIN DELETE FROM {p}first_waits WHERE flow = old.flow; INSERT INTO {p}first_waits
    SELECT flow, due, instance FROM {p}waits WHERE flow = old.flow ORDER BY due, instance LIMIT 1; END"""
_FIRST_WAITS = [
    "CREATE TABLE {p}first_waits (flow TEXT PRIMARY KEY, due BIGINT NOT NULL, instance TEXT NOT NULL) WITHOUT ROWID",
    """CREATE TRIGGER perdure_wait_start AFTER INSERT ON {p}waits BEGIN
        INSERT INTO {p}first_waits VALUES (new.flow, new.due, new.instance) ON CONFLICT (flow) DO UPDATE
        SET due = new.due, instance = new.instance WHERE (new.due, new.instance) < (due, instance); END""",
    f"CREATE TRIGGER perdure_wait_move AFTER UPDATE ON {{p}}waits WHEN new.due < old.due OR {_WAS_FIRST} {_FIND_FIRST}",
    f"CREATE TRIGGER perdure_wait_end AFTER DELETE ON {{p}}waits WHEN {_WAS_FIRST} {_FIND_FIRST}",
]
EXTRA_MIGRATIONS = [
    [],
    [
        mark_paused_sql("json_type(agenda, '$.paused') IS NOT NULL"),
        "DROP VIEW IF EXISTS {p}state",
        f"""CREATE VIEW {{p}}state AS SELECT id, state, {_CONTEXT} AS data, version,
            strftime('%Y-%m-%dT%H:%M:%fZ', updated_at / 1000.0, 'unixepoch') AS updated_at, chart, status
            FROM {{p}}instances it""",
        f"""CREATE TRIGGER perdure_parts_go AFTER DELETE ON {{p}}instances BEGIN
            {" ".join(f"DELETE FROM {{p}}{table} WHERE instance = old.id;" for table in NEWER_TABLES)} END""",
        *_FIRST_WAITS,
    ],
]

NOW = f"SELECT {_WORDS['now']}"
INSERT = f"INSERT INTO perdure_instances VALUES ({', '.join('?' * len(Row._fields))}) ON CONFLICT DO NOTHING"
HOLDS = {
    "lease": "SELECT 1 FROM perdure_instances WHERE id = ? AND instr(agenda, ?)",
    "schedule": "SELECT 1 FROM perdure_schedules WHERE name = ? AND CAST(due AS TEXT) = ?",
}
IS_TAKEN = "SELECT 1 FROM perdure_keys WHERE digest = ?"
IS_HELD = "SELECT 1 FROM perdure_held WHERE id = ?"
UNHOLD = "DELETE FROM perdure_held WHERE id = ?"
HEADS = "SELECT flow, instance, due FROM perdure_waits WHERE flow = ? AND due <= ? ORDER BY due LIMIT ?"
ADD = {
    table: f"INSERT INTO perdure_{table} VALUES ({', '.join('?' * len(columns))}) {ON_CONFLICT.get(table, '')}"
    for table, (columns, _) in TABLES.items()
}
REMOVE = {
    table: f"DELETE FROM perdure_{table} WHERE {' AND '.join(f'{name} = ?' for name in columns[:key])}"
    for table, (columns, key) in TABLES.items()
}


@cache
def spelled(sql: str) -> str:
    return sql.format_map(_WORDS)


@cache
def update(first: int, *is_null: bool) -> tuple[str, Callable[[Row], tuple[Any, ...]]]:
    """A statement, and what picks all its parameters but the last. Binding `None` is slow, so it has the NULLs."""
    nulls = {name for name, null in zip(Row._fields[FIRST_PLAN + 1 :], is_null, strict=True) if null}
    names = [name for name in Row._fields[first:] if name not in nulls]
    assignments = [f"{name} = ?" for name in names] + [f"{name} = NULL" for name in nulls]
    pick = itemgetter(*map(Row._fields.index, (*names, "id")))
    return f"UPDATE perdure_instances SET {', '.join(assignments)} WHERE id = ? AND revision = ?", pick


@cache
def journal(count: int) -> str:
    head, _, values = ADD["journal"].partition(" VALUES ")
    return f"{head} VALUES {', '.join([values] * count)}"


@cache
def load(count: int) -> str:
    """Each row begins with the time, which saves a commit one statement."""
    return f"{NOW}, {COLUMNS} FROM perdure_instances WHERE id IN ({','.join('?' * count)})"
