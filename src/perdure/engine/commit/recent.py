"""What a process remembers from its last commits. Forgetting any of it costs only time."""

from collections import OrderedDict
from collections.abc import Collection

from perdure.engine.instance.agenda import StoredAgenda
from perdure.engine.instance.loaded import LoadedInstance
from perdure.engine.instance.pages import REFERS, ValueCache
from perdure.engine.instance.snapshots import Stored
from perdure.engine.store.rows import Row

_MAX_INSTANCES = 300
_MAX_ROW_SIZE = 16_000
# How many commits the other instances get for each that the slow ones get.
_TURNS_OF_OTHERS = 7


class Recent:
    def __init__(self) -> None:
        self.rows: OrderedDict[str, tuple[Row, Stored, StoredAgenda | None]] = OrderedDict()
        self.values = ValueCache()
        # The instances whose last transitions were slow. They take turns with the others, so delays do not add up.
        self.slow: OrderedDict[str, None] = OrderedDict()
        self.turns_of_others = 0

    def keep(self, instance: LoadedInstance, row: Row, size: int) -> None:
        """Keep the parts of a row parsed. If the row is never committed, no later row will be equal to it."""
        refers_to_pages = REFERS in (row.context[:1], (row.agenda or "")[:1]) or "\n" + REFERS in row.frame
        if size < _MAX_ROW_SIZE and not refers_to_pages:
            self.rows[row.id] = (row, Stored(instance.snapshot, len(row.context), len(row.frame)), instance.agenda)

    def take(self, row: Row) -> tuple[Stored | None, StoredAgenda | None]:
        """The parsed parts of the row, if it is as this process left it."""
        known = self.rows.pop(row.id, None)
        return known[1:] if known and known[0] == row else (None, None)

    def trim(self) -> None:
        for entries in (self.rows, self.slow):
            while len(entries) > _MAX_INSTANCES:
                entries.popitem(last=False)

    def whose_turn(self, asked: Collection[str], polled: Collection[str]) -> set[str] | None:
        """The instances that may take transitions in the next commit, if some of them are slow and some are not."""
        slow = {id for id in asked if id in self.slow}
        others = {*asked, *polled} - slow
        if not (slow and others):
            return None
        is_turn_of_slow = self.turns_of_others >= _TURNS_OF_OTHERS and not polled
        self.turns_of_others = 0 if is_turn_of_slow else self.turns_of_others + 1
        return slow if is_turn_of_slow else others
