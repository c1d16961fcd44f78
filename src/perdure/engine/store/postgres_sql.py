"""The statements that are PostgreSQL's own. Lists travel as JSON text, which is the quickest to make in Python."""

from functools import lru_cache
from typing import NamedTuple

from perdure.engine.store.postgres_clock import TOLERANCE
from perdure.engine.store.rows import COLUMNS, FIRST_MUTABLE, FIRST_PLAN, PAGE_BYTES, ROW_TEXTS, Precondition, Row
from perdure.engine.store.schema import NEWER_TABLES, NUMBERS, ON_CONFLICT, TABLES, context_sql, mark_paused_sql


def words(schema: str) -> dict[str, str]:
    """What fills the braces of a statement. The schema's name has been checked, and has no quotes in it."""
    return {
        "schema": f'"{schema}"',
        "p": f'"{schema}".',
        # Ids sort as in Python and in SQLite, and an upgrade of the system's locales cannot corrupt an index.
        "key": 'TEXT COLLATE "C"',
        "caseless_id": "lower(id)",
        "clustered": "",
        # With these, sorting by a field and walking the tenants read only an index, which takes a tenth less time.
        "with_entry": "INCLUDE (entry)",
        "with_instance": "INCLUDE (instance)",
        "first_waits": "waits",
        "unless_locked": "FOR UPDATE SKIP LOCKED",
        "among": "= ANY(ARRAY(",
        "in_texts": "= ANY(ARRAY(SELECT json_array_elements_text(?::text::json)))",
        "in_numbers": "= ANY(ARRAY(SELECT json_array_elements_text(?::text::json)::bigint))",
        "state_value": "split_part(frame, chr(10), 1)",
        "now": "(extract(epoch FROM clock_timestamp()) * 1000)::bigint",
        # A look-up by name could come from a cache that is older than the lock.
        "find_migrations": f"SELECT 1 FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'migrations'",
    }


def _queryable(json: str) -> str:
    """JSON text with U+FFFD for each NUL and lone surrogate, since one would make every query on the view fail.

    Escaped backslashes and surrogate pairs are put aside meanwhile, under control characters that JSON cannot have.
    """
    text = rf"replace({json}, '\\', chr(1))"
    text = rf"regexp_replace({text}, '\\u(d[89ab]..)\\u(d[c-f]..)', chr(2) || '\1' || chr(2) || '\2', 'gi')"
    text = rf"regexp_replace({text}, '\\u(0000|d[89a-f]..)', '\\ufffd', 'gi')"
    return rf"replace(replace({text}, chr(2), '\u'), chr(1), '\\')"


_CONTEXT = _queryable(context_sql("string_agg(chunk, '' ORDER BY number)"))
EXTRA_MIGRATIONS = [
    [
        "ALTER TABLE {p}instances SET (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02)",
        # Each writer's last commit, from which it learns the outcome if the reply was lost.
        "CREATE TABLE {p}writers (name {key} PRIMARY KEY, serial BIGINT NOT NULL, lost TEXT[], at BIGINT NOT NULL)",
    ],
    [
        mark_paused_sql(f"{_queryable('agenda')}::json -> 'paused' IS NOT NULL"),
        f"""CREATE OR REPLACE VIEW {{p}}state AS SELECT id, state, {_CONTEXT}::json AS data, version,
            to_timestamp(updated_at / 1000.0) AS updated_at, chart, status, {_CONTEXT}::jsonb AS context
            FROM {{p}}instances it""",
        "ALTER TABLE {p}waits SET (autovacuum_vacuum_scale_factor = 0.02)",
        *(
            f"ALTER TABLE {{p}}{table} ADD FOREIGN KEY (instance) REFERENCES {{p}}instances ON DELETE CASCADE"
            for table in NEWER_TABLES
        ),
    ],
]

# For connections that are ours alone. A plan is made once, perhaps while the tables are empty, and must not scan them.
SESSION_SETTINGS = """SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off;
    SET enable_mergejoin = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
    SET default_transaction_isolation = 'read committed'; SET tcp_user_timeout = '10s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
ABOUT_CONNECTION = "SELECT pg_backend_pid(), current_setting('transaction_read_only')"
# Behind a pooler the process is not known, so any statement that has been running for a while may be ours.
IS_RUNNING = """SELECT FROM pg_stat_activity WHERE state <> 'idle' AND wait_event_type IS DISTINCT FROM 'Client'
    AND coalesce(pid = %s, usename = current_user AND query_start < clock_timestamp() - interval '0.5s') LIMIT 1"""

# The caller's own setting stands, if there is one.
LIMIT_LOCK_WAITS = "SELECT set_config('lock_timeout', ?, true) WHERE current_setting('lock_timeout') = '0'"
UNLIMIT_LOCK_WAITS = "SELECT set_config('lock_timeout', '0', true)"


def begin(seconds: int) -> str:
    """The server ends the transaction of a process that freezes, so that others get its locks."""
    return f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '{seconds}s'"


def _size_before(texts: tuple[str, ...]) -> str:
    """The size of the rows before this one. A long text has its length at hand, so it is not read for this."""
    size = " + ".join(f"coalesce(octet_length({name}), 0)" for name in texts)
    return f"coalesce(sum({size}) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0)"


@lru_cache(maxsize=256)
def page(sql: str, texts: tuple[str, ...], lock: bool) -> str:
    """Each row has one more column at its end. The last parameter is the page's size."""
    locking = "FOR NO KEY UPDATE SKIP LOCKED" if lock else ""
    return f"SELECT * FROM (SELECT *, {_size_before(texts)} AS used FROM ({sql} {locking}) found) sized WHERE used < ?"


_IDS = "ANY(ARRAY(SELECT json_array_elements_text(?::text::json)))"
LOAD_ONE = f"SELECT {{now}}, {COLUMNS} FROM (SELECT) one LEFT JOIN {{p}}instances ON id = ?"
# A row for which the page has no room comes without its texts.
_IF_ROOM = ", ".join(f"CASE WHEN used < {PAGE_BYTES} THEN {it} END" if it in ROW_TEXTS else it for it in Row._fields)
LOAD = f"""SELECT {{now}}, {_IF_ROOM} FROM (SELECT) one LEFT JOIN (
    SELECT {COLUMNS}, {_size_before(ROW_TEXTS)} AS used FROM {{p}}instances WHERE id = {_IDS}) found ON TRUE"""
LOCK = f"SELECT FROM {{p}}instances WHERE id = {_IDS} ORDER BY id FOR NO KEY UPDATE"
LOCK_NAME = "SELECT pg_advisory_xact_lock(hashtextextended(?, 0))"
SEEN = """SELECT found.* FROM json_array_elements(?::text::json) wanted, LATERAL (
    SELECT instance, event_id FROM {p}seen WHERE instance = wanted->>0 AND event_id = wanted->>1 LIMIT 1) found"""

HEADS = """SELECT found.* FROM json_array_elements(?::text::json) wanted, LATERAL (
    SELECT flow, instance, due FROM {p}waits, LATERAL (
        SELECT FROM {p}instances WHERE id = instance FOR NO KEY UPDATE SKIP LOCKED) locked
    WHERE flow = wanted->>0 AND due <= ? ORDER BY due LIMIT (wanted->>1)::int) found"""

_HOLDS = """CASE kind WHEN 'lease' THEN (SELECT strpos(agenda, mark) > 0 FROM {p}instances WHERE id = key)
    ELSE (SELECT due::text = mark FROM {p}schedules WHERE name = key) END"""
# A parent cannot be erased until the start of its child is committed, so the erasure finds that child.
_HOLDS_AND_STAYS = _HOLDS.replace("id = key", "id = key FOR KEY SHARE SKIP LOCKED")

# It waits for a write that is still under way, and makes one that has yet to arrive fail.
FENCE = """INSERT INTO {p}writers AS old SELECT ?, ?, NULL, {now} WHERE set_config('lock_timeout', '1s', true) <> ''
    ON CONFLICT (name) DO UPDATE
    SET serial = excluded.serial, lost = CASE WHEN old.serial = excluded.serial THEN old.lost END
    RETURNING lost"""
FORGET_WRITERS = """DELETE FROM {p}writers WHERE name IN (
    SELECT name FROM {p}writers WHERE at < {now} - 86400000 FOR UPDATE SKIP LOCKED)"""

# A key is no longer unique, or a held event is gone, which the statement turns into a division by zero.
LOST_RACE = ("23505", "22012")

_UPDATED = {"full": Row._fields[FIRST_MUTABLE:], "light": Row._fields[FIRST_PLAN:]}


def _rows(columns: tuple[str, ...]) -> str:
    fields = [
        f"(item->>{index})::bigint AS {name}" if name in (*NUMBERS, "base") else f"item->>{index} AS {name}"
        for index, name in enumerate(columns)
    ]
    return f"SELECT {', '.join(fields)} FROM jsonb_array_elements(?::text::jsonb) item"


UNMET = f"SELECT * FROM ({_rows(Precondition._fields)}) asked WHERE ({_HOLDS}) IS NOT TRUE"


def _same(column: str, other: str) -> str:
    """The planner takes any JSON array for 100 rows, and for a plain `=` might hash the whole table to join them."""
    return f"old.{column} = ANY(ARRAY[{other}.{column}])"


class Shape(NamedTuple):
    """What one write has. Its parameters come in the order of these fields."""

    # Whether nothing is to be updated unless the server's clock is at the time that is given.
    checks_clock: bool
    # The kinds of rows. A parameter with their number follows those with the rows.
    rows: tuple[str, ...]
    # The tables that it adds to and takes from.
    added: tuple[str, ...]
    removed: tuple[str, ...]
    # Whether it delivers held events.
    races: bool
    # Whether the connection is ours. It then takes the writer's name and serial.
    is_own: bool
    # It then takes the channel and the payload.
    notifies: bool


@lru_cache(maxsize=256)
def write(shape: Shape) -> str:
    """One statement for a whole batch. It gives the ids that were left out.

    A race that is lost fails the whole statement, with one of `LOST_RACE`.
    """
    checks_clock, rows, added, removed, races, is_own, notifies = shape
    parts, on_time = [], ""
    if checks_clock:
        parts.append(f"clock AS (SELECT abs({{now}} - ?) <= {TOLERANCE} AS is_right)")
        on_time = "AND (SELECT is_right FROM clock)"
    # There is no SKIP LOCKED for an id or a key that an open transaction has inserted.
    impatient = "AND (SELECT set_config('lock_timeout', '10ms', true)) <> ''" if is_own else ""
    for kind in rows:
        columns = Row._fields + Precondition._fields if kind == "new" else ("base", "id", *_UPDATED[kind])
        parts.append(f"{kind}_rows AS MATERIALIZED ({_rows(columns)})")
        if kind == "new":
            parts.append(f"""new_done AS (INSERT INTO {{p}}instances SELECT {COLUMNS} FROM new_rows
                WHERE (kind IS NULL OR {_HOLDS_AND_STAYS}) {impatient}
                ORDER BY id ON CONFLICT (id) DO NOTHING RETURNING id)""")
        else:
            assignments = ", ".join(f"{name} = new.{name}" for name in _UPDATED[kind])
            parts.append(f"""{kind}_done AS (UPDATE {{p}}instances old SET {assignments} FROM {kind}_rows new, LATERAL (
                SELECT FROM {{p}}instances WHERE id = new.id AND revision = new.base {on_time}
                FOR NO KEY UPDATE SKIP LOCKED) locked WHERE {_same("id", "new")} RETURNING old.id)""")
    asked, done = (
        " UNION ALL ".join(f'SELECT id COLLATE "C" FROM {kind}_{part}' for kind in rows) for part in ("rows", "done")
    )
    parts.append(f"""outcome AS MATERIALIZED (SELECT CASE WHEN cardinality(written) = ? THEN ARRAY[]::text[]
        ELSE ARRAY(SELECT id FROM ({asked}) asked WHERE id <> ALL(written)) END AS lost
        FROM (SELECT ARRAY({done}) AS written OFFSET 0) result)""")
    stands = "given.instance <> ALL((SELECT lost FROM outcome)::text[])"
    for table in added:
        parts.append(f"""add_{table} AS (INSERT INTO {{p}}{table} SELECT * FROM ({_rows(TABLES[table][0])}) given
            WHERE {stands} {impatient if table == "keys" else ""} {ON_CONFLICT.get(table, "")})""")
    for table in removed:
        columns, size = TABLES[table]
        same = " AND ".join(_same(name, "given") for name in columns[:size])
        parts.append(f"""remove_{table} AS (DELETE FROM {{p}}{table} old
            USING ({_rows(columns[:size])}) given WHERE {same} AND {stands})""")
    results = ["lost"]
    if races:
        parts.append(f"""wanted AS MATERIALIZED (SELECT id FROM ({_rows(("instance", "id"))}) given
            WHERE {stands} {impatient})""")
        parts.append("delivered AS (DELETE FROM {p}held WHERE id = ANY(ARRAY(SELECT id FROM wanted)) RETURNING id)")
        results.append("1 / ((SELECT count(*) FROM delivered) = (SELECT count(*) FROM wanted))::int")
    if is_own:
        parts.append("""ticket AS (INSERT INTO {p}writers AS old SELECT ?, ?, lost, {now} FROM outcome
            ON CONFLICT (name) DO UPDATE SET lost = excluded.lost, at = excluded.at,
            serial = CASE WHEN old.serial < excluded.serial THEN excluded.serial END)""")
    if notifies:
        results.append("pg_notify(?, ?)")
    return f"WITH {', '.join(parts)} SELECT {', '.join(results)} FROM outcome"
