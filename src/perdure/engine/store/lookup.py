"""Looking for a text in the instances' ids, and among the values of their entries."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from perdure.chart.data import dumps
from perdure.engine.store.base import Session

STRETCH = 10_000
_MAX_LETTERS = 3

# A time and an id, in the index of one place.
Position = tuple[int, str]
LATEST: Position = (1 << 62, "")
_EARLIEST: Position = (-1 << 62, "")


class Stretch(NamedTuple):
    """The ids that were found, and the position to go on from, if there are more to look at."""

    ids: list[str]
    rest: Position | None


def _is_foreign(letter: str) -> bool:
    """The databases know the cases of ASCII letters only."""
    return not letter.isascii() and letter.lower() != letter.upper()


def _pattern(words: Iterable[str]) -> str:
    def part(letter: str) -> str:
        return "_" if _is_foreign(letter) else f"!{letter}" if letter in "!%_" else letter.lower()

    return f"%{'%'.join(''.join(map(part, word)) for word in words)}%"


def ids_with(session: Session, place: int, before: Position, words: Sequence[str]) -> Stretch:
    """Look at the next ids of a place, from the latest, for those that have the words in any case and in this order.

    Some others may be among them, since letters beyond ASCII are compared loosely.
    """
    rows = "{p}instances WHERE place = ? AND (entered_at, id) < (?, ?)"
    order = "ORDER BY entered_at DESC, id DESC"
    edge = session.query(f"SELECT entered_at, id FROM {rows} {order} LIMIT 1 OFFSET ?", (place, *before, STRETCH - 1))
    rest = (edge[0][0], edge[0][1]) if edge else None
    letters = list(dict.fromkeys(filter(_is_foreign, "".join(words))))[:_MAX_LETTERS]
    test = "{caseless_id} LIKE ? ESCAPE '!'" + " AND (id LIKE ? OR id LIKE ? OR id LIKE ?)" * len(letters)
    patterns = [_pattern(words), *(f"%{form}%" for it in letters for form in (it, it.lower(), it.upper()))]
    sql = f"SELECT id FROM {rows} AND (entered_at, id) >= (?, ?) AND coalesce({test}, FALSE) {order}"
    return Stretch([id for (id,) in session.query(sql, (place, *before, *(rest or _EARLIEST), *patterns))], rest)


def existing(session: Session, ids: Iterable[str]) -> list[str]:
    return [id for (id,) in session.query("SELECT id FROM {p}instances WHERE id {in_texts}", (dumps(list(ids)),))]


def having_entries(session: Session, entries: Iterable[str], limit: int) -> list[str]:
    sql = "SELECT instance FROM {p}entries WHERE entry {in_texts} LIMIT ?"
    return [id for (id,) in session.query(sql, (dumps(list(entries)), limit))]
