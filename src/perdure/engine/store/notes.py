"""The queries of notes: what happened to an instance between the entries of its journal."""

from collections.abc import Collection, Iterator

from perdure.chart.data import dumps
from perdure.engine.store.base import Session


def of_versions(session: Session, instance: str, versions: Collection[int], limit: int) -> list[tuple[int, str]]:
    """The version and body of each, from the last."""
    sql = """SELECT version, name, body FROM {p}notes WHERE instance = ? AND version {in_numbers}
        ORDER BY version DESC, name DESC LIMIT ?"""
    rows = session.page(sql, (instance, dumps(list(versions)), limit), ["body"])
    return [(version, body) for version, _, body in session.decrypted("notes", rows, instance)]


def versions_with(session: Session, instance: str, first: int, last: int, prefix: str) -> set[int]:
    """The versions that have a note whose name begins with `prefix`."""
    sql = """SELECT DISTINCT version FROM {p}notes
        WHERE instance = ? AND version BETWEEN ? AND ? AND name >= ? AND name < ?"""
    return {version for (version,) in session.query(sql, (instance, first, last, prefix, f"{prefix}~"))}


def kept_since(session: Session) -> int:
    """When the database got its table of notes."""
    return int(session.query("SELECT applied_at FROM {p}migrations WHERE version = 2")[0][0])


def operators_events(session: Session, instance: str, first: int, last: int) -> Iterator[tuple[int, str]]:
    """What the journal has in place of notes: the version and event of each of an operator's entries."""
    sql = """SELECT instance, version, at, outcome, state, event, detail FROM {p}journal
        WHERE instance = ? AND version BETWEEN ? AND ? AND outcome = 'operator' ORDER BY version LIMIT ?"""
    while first <= last and (page := session.page(sql, (instance, first, last, last - first + 1), ["event", "detail"])):
        yield from ((row[1], row[5]) for row in session.decrypted("journal", page))
        first = page[-1][1] + 1
