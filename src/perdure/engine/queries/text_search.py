"""The filter `search`: a part of an id, or the value of an indexed field or a correlation key.

Whole ids, values and keys are looked up in their indexes. No index has the parts of ids, so those are read.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure.chart.model import Chart
from perdure.core.snapshot import Snapshot
from perdure.engine import sortable
from perdure.engine.arguments import identifier
from perdure.engine.instance import correlation, entries
from perdure.engine.records import Key
from perdure.engine.store import keys, lookup
from perdure.engine.store.base import Session
from perdure.engine.texts import without_stray_spaces


class Effort(NamedTuple):
    """A search stops at this many matches, or after reading ids for this long."""

    matches: int
    seconds: float = math.inf


@dataclass(frozen=True, slots=True)
class Matches:
    """`named` has the text as its whole id. If time ran out, `read_since` says how far back ids were read."""

    ids: list[str]
    named: str | None
    are_too_many: bool
    read_since: int | None


def _folded(text: str) -> str:
    return without_stray_spaces(text).replace(" ", "").casefold()


class TextSearch:
    def __init__(self, given: Any) -> None:
        self.text = identifier(without_stray_spaces(given) if isinstance(given, str) else given, "search")
        self._folded = _folded(self.text)
        # An index finds only what is equal, so it is asked for each likely spelling.
        forms = (given if isinstance(given, str) else self.text, self.text, self.text.replace(" ", ""))
        self._spellings = list(dict.fromkeys(it for form in forms for it in (form, form.lower(), form.upper())))

    def _is_part_of(self, id: str) -> bool:
        return self._folded in _folded(id)

    def _entries(self, chart: Chart) -> set[str]:
        fields = chart.index.items()
        return {entries.of_field(name) + sortable.of_value(it, f.type) for name, f in fields for it in self._spellings}

    def _digests(self, chart: Chart) -> set[str]:
        names = chart.correlation_keys
        return {correlation.digest_of(Key(chart.id, name, it)) for name in names for it in self._spellings}

    def holds(self, id: str, snapshot: Snapshot) -> bool:
        chart, values = snapshot.configuration.chart, entries.field_values(snapshot)
        has_value = not self._entries(chart).isdisjoint(name + value for name, value in values.items())
        return self._is_part_of(id) or has_value or not self._digests(chart).isdisjoint(correlation.keys_of(snapshot))

    def find(self, session: Session, charts: Sequence[Chart], places: Iterable[int], effort: Effort) -> Matches:
        deadline = time.monotonic() + effort.seconds
        named = sorted(lookup.existing(session, self._spellings), key=self._spellings.index)
        owners = keys.owners(session, {it for chart in charts for it in self._digests(chart)})
        valued = lookup.having_entries(
            session, {it for each in charts for it in self._entries(each)}, effort.matches + 1
        )
        found = dict.fromkeys([*named, *(owner.instance for owner in owners.values()), *valued])
        # The places take turns, so a search that is cut short has read the small ones whole and the latest of all.
        unread, is_first = dict.fromkeys(places, lookup.LATEST), True
        while unread and len(found) <= effort.matches and (is_first or time.monotonic() < deadline):
            for place, before in list(unread.items()):
                ids, rest = lookup.ids_with(session, place, before, self.text.split())
                found |= dict.fromkeys(filter(self._is_part_of, ids))
                del unread[place]
                if rest is not None:
                    unread[place] = rest
                if len(found) > effort.matches or (not is_first and time.monotonic() >= deadline):
                    break
            is_first = False
        are_too_many = len(found) > effort.matches or len(valued) > effort.matches
        read_since = max((at for at, _ in unread.values() if not are_too_many), default=None)
        return Matches(list(found)[: effort.matches], next(iter(named), None), are_too_many, read_since)
