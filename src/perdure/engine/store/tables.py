"""Reading, filling and rewriting whole tables as they are stored, for exports, imports and changes of key."""

from collections.abc import Iterator
from typing import Any

from perdure.engine.store.base import Session
from perdure.engine.store.schema import ALL_TABLES, JSON_COLUMNS

ROWS_A_STATEMENT = 200


def page_after(session: Session, table: str, after: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The rows that follow one, or the first if `after` is empty."""
    columns, size = ALL_TABLES[table]
    key, texts = ", ".join(columns[:size]), [name for name in columns if name in JSON_COLUMNS]
    condition = f"WHERE ({key}) > ({', '.join('?' * size)})" if after else ""
    sql = f"SELECT {', '.join(columns)} FROM {{p}}{table} {condition} ORDER BY {key} LIMIT {ROWS_A_STATEMENT}"
    return session.page(sql, after[:size], texts or columns[:1])


def all_rows(session: Session, table: str) -> Iterator[tuple[Any, ...]]:
    after: tuple[Any, ...] = ()
    while rows := page_after(session, table, after):
        yield from rows
        after = rows[-1]


def replace_texts(session: Session, table: str, pairs: list[tuple[tuple[Any, ...], tuple[Any, ...]]]) -> int:
    """Give each row, as it was read, its new texts. One that was written meanwhile stays as it is.

    Returns how many rows were found and not locked.
    """
    (columns, size), count = ALL_TABLES[table], 0
    key, same = ", ".join(columns[:size]), " AND ".join(f"{name} = ?" for name in columns[:size])
    session.lock(())
    for old, new in pairs:
        changed = {name: pair for name, *pair in zip(columns, old, new, strict=True) if pair[0] != pair[1]}
        settings = ", ".join(f"{name} = CASE WHEN {name} = ? THEN ? ELSE {name} END" for name in changed)
        if table == "instances":  # A process that lacks the new key must not write from the row that it remembers.
            settings += ", revision = revision + 1"
        sql = f"""UPDATE {{p}}{table} SET {settings}
            WHERE ({key}) = (SELECT {key} FROM {{p}}{table} WHERE {same} {{unless_locked}}) RETURNING 1"""
        count += len(session.query(sql, (*(text for pair in changed.values() for text in pair), *old[:size])))
    session.commit()
    return count


def watch_other_keys(session: Session) -> None:
    """From here on, a write under any other key than this store's own shows."""
    session.lock(())
    session.query("UPDATE {p}encryption_keys SET is_used = FALSE WHERE id <> ?", (session.store.cipher.listed_id,))
    session.commit()


def forget_other_keys(session: Session) -> list[str]:
    """Returns the ids of those that stay, since they have been written with."""
    own = (session.store.cipher.listed_id,)
    session.lock(())
    session.query("DELETE FROM {p}encryption_keys WHERE id <> ? AND NOT is_used", own)
    left = [id for (id,) in session.query("SELECT id FROM {p}encryption_keys WHERE id <> ?", own)]
    session.commit()
    return left


def insert(session: Session, table: str, rows: list[tuple[Any, ...]]) -> Any:
    """Add rows. Returns the first column of one whose key was taken, or else `None`."""
    columns, size = ALL_TABLES[table]
    marks = ", ".join([f"({', '.join('?' * len(columns))})"] * len(rows))
    sql = f"""INSERT INTO {{p}}{table} ({", ".join(columns)}) VALUES {marks}
        ON CONFLICT DO NOTHING RETURNING {", ".join(columns[:size])}"""
    added = set(session.query(sql, [value for row in rows for value in row]))
    return next((row[0] for row in rows if row[:size] not in added), rows[0][0]) if len(added) < len(rows) else None
