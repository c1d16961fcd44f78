"""The queries of notes: what happened to an instance between the entries of its journal."""

from collections.abc import Collection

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
