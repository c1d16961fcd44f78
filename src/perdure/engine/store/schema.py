"""The tables, as numbered forward migrations. `{p}` is a store's prefix; the other fields are its words for a type.

An instance's row is the unit of change: rows elsewhere that belong to it are only written together with it.
"""

from perdure.engine.sortable import NULL
from perdure.engine.store.rows import Held, Row

MIGRATIONS = [
    [
        """CREATE TABLE {p}definitions (
            hash {key} PRIMARY KEY, chart TEXT NOT NULL, body TEXT NOT NULL, stored_at BIGINT NOT NULL)""",
        """CREATE TABLE {p}instances (
            id {key} PRIMARY KEY, chart TEXT NOT NULL, execution TEXT NOT NULL, parent {key},
            created_at BIGINT NOT NULL, definition {key} NOT NULL, status TEXT NOT NULL, state TEXT NOT NULL,
            place BIGINT NOT NULL, entered_at BIGINT NOT NULL, version BIGINT NOT NULL, updated_at BIGINT NOT NULL,
            frame TEXT NOT NULL, context TEXT NOT NULL, revision BIGINT NOT NULL, wake_at BIGINT, lane {key},
            ready_at BIGINT, leased_until BIGINT, incident_at BIGINT, agenda TEXT)""",
        "CREATE INDEX perdure_by_place ON {p}instances (place, entered_at, id)",
        "CREATE INDEX perdure_by_wake ON {p}instances (definition, wake_at) WHERE wake_at IS NOT NULL",
        "CREATE INDEX perdure_by_lane ON {p}instances (lane, ready_at) WHERE lane IS NOT NULL",
        "CREATE INDEX perdure_by_parent ON {p}instances (parent) WHERE parent IS NOT NULL",
        "CREATE INDEX perdure_by_incident ON {p}instances (incident_at) WHERE incident_at IS NOT NULL",
        """CREATE TABLE {p}journal (
            instance {key} NOT NULL, version BIGINT NOT NULL, at BIGINT NOT NULL, outcome TEXT NOT NULL,
            state TEXT NOT NULL, event TEXT NOT NULL, detail TEXT NOT NULL,
            PRIMARY KEY (instance, version)) {clustered}""",
        """CREATE TABLE {p}seen (
            instance {key} NOT NULL, event_id {key} NOT NULL, PRIMARY KEY (instance, event_id)) {clustered}""",
        """CREATE TABLE {p}pages (
            instance {key} NOT NULL, spool {key} NOT NULL, number BIGINT NOT NULL, body TEXT NOT NULL,
            PRIMARY KEY (instance, spool, number))""",
        """CREATE TABLE {p}permits (
            instance {key} NOT NULL, lease {key} NOT NULL, name {key} NOT NULL, PRIMARY KEY (instance, lease))""",
        "CREATE INDEX perdure_permits_by_name ON {p}permits (name)",
        """CREATE TABLE {p}dead_letters (
            instance {key} NOT NULL, id {key} NOT NULL UNIQUE, at BIGINT NOT NULL, body TEXT NOT NULL,
            origin {key} NOT NULL UNIQUE, PRIMARY KEY (instance, id))""",
        """CREATE TABLE {p}schedules (
            name {key} PRIMARY KEY, chart {key} NOT NULL, due BIGINT NOT NULL, body TEXT NOT NULL)""",
        "CREATE INDEX perdure_schedules_by_due ON {p}schedules (chart, due)",
    ],
    # A row may also refer to pages for its large parts now, and each store's view follows those references.
    [
        """CREATE TABLE {p}waits (
            instance {key} NOT NULL, flow {key} NOT NULL, lane {key} NOT NULL, due BIGINT NOT NULL,
            PRIMARY KEY (instance, flow)) {clustered}""",
        "CREATE INDEX perdure_waits_by_flow ON {p}waits (flow, due) {with_instance}",
        "CREATE INDEX perdure_waits_by_lane ON {p}waits (lane, due)",
        """CREATE TABLE {p}rates (
            name {key} NOT NULL, at BIGINT NOT NULL, ends BIGINT NOT NULL, lease {key},
            PRIMARY KEY (name, at)) {clustered}""",
        "CREATE INDEX perdure_rates_by_end ON {p}rates (ends)",
        "CREATE TABLE {p}limits (name {key} PRIMARY KEY, body TEXT NOT NULL)",
        # An entry begins with its name. With no other index on names, no planner can take the wrong one.
        """CREATE TABLE {p}entries (
            instance {key} NOT NULL, name {key} NOT NULL, entry {key} NOT NULL,
            PRIMARY KEY (instance, name) {with_entry}) {clustered}""",
        "CREATE INDEX perdure_entries_in_order ON {p}entries (entry, instance)",
        """CREATE TABLE {p}keys (
            instance {key} NOT NULL, digest {key} NOT NULL UNIQUE, at BIGINT NOT NULL, check_at BIGINT,
            PRIMARY KEY (instance, digest)) {clustered}""",
        "CREATE INDEX perdure_keys_to_check ON {p}keys (check_at, digest) WHERE check_at IS NOT NULL",
        """CREATE TABLE {p}held (
            id {key} PRIMARY KEY, digest {key} NOT NULL, number BIGINT NOT NULL, until BIGINT NOT NULL,
            check_at BIGINT NOT NULL, body TEXT NOT NULL)""",
        "CREATE INDEX perdure_held_by_key ON {p}held (digest, number, id)",
        "CREATE INDEX perdure_held_to_check ON {p}held (check_at, id)",
        """CREATE TABLE {p}progress (
            instance {key} NOT NULL, version BIGINT NOT NULL, number BIGINT NOT NULL, until BIGINT NOT NULL,
            body TEXT NOT NULL, PRIMARY KEY (instance, version, number))""",
        "CREATE INDEX perdure_progress_by_end ON {p}progress (until)",
        """CREATE TABLE {p}notes (
            instance {key} NOT NULL, version BIGINT NOT NULL, name {key} NOT NULL, body TEXT NOT NULL,
            PRIMARY KEY (instance, version, name))""",
        # Some of its rows have no instance, so it is not among `NEWER_TABLES`.
        """CREATE TABLE {p}audit (
            instance {key} NOT NULL, id {key} NOT NULL UNIQUE, at BIGINT NOT NULL, body TEXT NOT NULL,
            after_version BIGINT NOT NULL, version BIGINT NOT NULL, action_id {key}, PRIMARY KEY (instance, id))""",
        "CREATE INDEX perdure_audit_by_action ON {p}audit (action_id, instance) WHERE action_id IS NOT NULL",
        "CREATE TABLE {p}logouts (id {key} PRIMARY KEY, until BIGINT NOT NULL)",
        # The keys under which data may be encrypted, and whether each has written since a change of key began.
        "CREATE TABLE {p}encryption_keys (id {key} PRIMARY KEY, is_used BOOLEAN NOT NULL)",
    ],
]

CONTEXT_PAGES = "context"
# The name of the entry that a paused instance has, and that entry. It is as long as the other names, which are digests.
PAUSED = "is paused..."
PAUSED_ENTRY = PAUSED + NULL


def mark_paused_sql(is_paused: str) -> str:
    """Give the entry to the instances that release 0.1.0 paused. `is_paused` asks the JSON of `agenda`."""
    return f"""INSERT INTO {{p}}entries SELECT id, '{PAUSED}', '{PAUSED_ENTRY}' FROM {{p}}instances
        WHERE CASE WHEN replace(agenda, '"paused"', '') <> agenda THEN {is_paused} END"""


def context_sql(joined: str) -> str:
    """The context of the instance `it`, or NULL if it is encrypted. `joined` concatenates the ordered `chunk`s."""
    chunks = f"""SELECT number, CASE WHEN substr(body, 1, 1) = ' ' THEN substr(body, 2) END AS chunk
        FROM {{p}}pages WHERE instance = it.id AND spool = '{CONTEXT_PAGES}' ORDER BY number"""
    whole = f"SELECT CASE WHEN count(chunk) = count(*) THEN {joined} END FROM ({chunks}) chunks"
    return f"CASE substr(it.context, 1, 1) WHEN '!' THEN NULL WHEN '@' THEN ({whole}) ELSE it.context END"


# A row of any other table that is there already is an error.
ON_CONFLICT = {
    "pages": "ON CONFLICT (instance, spool, number) DO UPDATE SET body = excluded.body",
    "waits": "ON CONFLICT (instance, flow) DO UPDATE SET due = excluded.due",
    "entries": "ON CONFLICT (instance, name) DO UPDATE SET entry = excluded.entry",
    "progress": "ON CONFLICT DO NOTHING",
    "notes": "ON CONFLICT DO NOTHING",
}

# The tables that a `Change` adds to and takes from: their columns, and how many of the first make the key.
TABLES = {
    "journal": (("instance", "version", "at", "outcome", "state", "event", "detail"), 2),
    "seen": (("instance", "event_id"), 2),
    "pages": (("instance", "spool", "number", "body"), 3),
    "permits": (("instance", "lease", "name"), 2),
    "waits": (("instance", "flow", "lane", "due"), 2),
    "dead_letters": (("instance", "id", "at", "body", "origin"), 2),
    "entries": (("instance", "name", "entry"), 2),
    "keys": (("instance", "digest", "at", "check_at"), 2),
    "progress": (("instance", "version", "number", "until", "body"), 3),
    "notes": (("instance", "version", "name", "body"), 3),
    "audit": (("instance", "id", "at", "body", "after_version", "version", "action_id"), 2),
}
# A row's parts come after it, and definitions before both.
ALL_TABLES = {
    "definitions": (("hash", "chart", "body", "stored_at"), 1),
    "instances": (Row._fields, 1),
    **TABLES,
    "schedules": (("name", "chart", "due", "body"), 1),
    "held": (Held._fields, 1),
}
# The columns that have JSON text, and so users' data. In `definitions` it is a chart.
JSON_COLUMNS = {"frame", "context", "agenda", "event", "detail", "body"}
# A purge by release 0.1.0 knows nothing of these, so the database itself deletes their rows with the instance.
NEWER_TABLES = ("waits", "entries", "keys", "progress", "notes")

_TIMES = {"at", "due", "stored_at", "created_at", "entered_at", "updated_at", "wake_at", "ready_at", "incident_at"}
NUMBERS = _TIMES | {"place", "version", "after_version", "revision", "leased_until", "number", "until", "check_at"}
OPTIONAL = {"parent", "wake_at", "lane", "ready_at", "leased_until", "incident_at", "agenda", "check_at", "action_id"}
