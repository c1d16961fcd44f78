"""All that an instance still has to do. It is stored in the instance's row, so one version check covers it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from perdure.chart.data import dumps, loads
from perdure.engine.actors import Actors
from perdure.engine.pages import REFERS, Pages
from perdure.engine.series import Series
from perdure.engine.tasks import Task, TaskCodec, unpack

# The most items in the front of a queue or in one of its pages, and the size past which there are fewer.
PAGE_SIZE = 32
PAGE_TEXT = 64_000

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """A queue whose front is in the row and whose rest is in pages, so that a backlog does not make writes dearer.

    The pages hold the items numbered from `first` to `end`. The front is empty only if the whole queue is.
    """

    __slots__ = ("decode", "end", "first", "front", "name", "tail")

    def __init__(self, name: str, decode: Callable[[Any], list[Item]]) -> None:
        self.name = name
        self.decode = decode
        self.front: list[Item] = []
        self.first = self.end = 0
        self.tail: list[Item] = []

    def __len__(self) -> int:
        return len(self.front) + self.end - self.first + len(self.tail)

    def append(self, item: Item) -> None:
        is_short = self.first == self.end and not self.tail and len(self.front) < PAGE_SIZE
        (self.front if is_short else self.tail).append(item)

    def pop(self, pages: Pages) -> Item:
        item = self.front.pop(0)
        if self.front:
            return item
        if self.first < self.end:
            for body in pages.take(self.name, self.first, self.first + PAGE_SIZE, PAGE_TEXT):
                self.front += self.decode(loads(body))
            self.first += len(self.front)
        elif self.tail:
            self.front, self.tail = self.tail[:PAGE_SIZE], self.tail[PAGE_SIZE:]
        return item

    def every(self, pages: Pages) -> Iterator[Item]:
        yield from self.front
        number = self.first
        while number < self.end:
            for _, body in pages.read(self.name, number, self.end):
                items = self.decode(loads(body))
                number += len(items)
                yield from items
        yield from self.tail

    def spill(self, pages: Pages, encode: Callable[[list[Item]], Any]) -> None:
        for start in range(0, len(self.tail), PAGE_SIZE):
            self._write(pages, self.end + start, self.tail[start : start + PAGE_SIZE], encode)
        self.end, self.tail = self.end + len(self.tail), []

    def shorten_front(self, pages: Pages, keep: int, encode: Callable[[list[Item]], Any]) -> None:
        if surplus := self.front[keep:]:
            del self.front[keep:]
            self.first -= len(surplus)
            self._write(pages, self.first, surplus, encode)

    def _write(self, pages: Pages, number: int, items: list[Item], encode: Callable[[list[Item]], Any]) -> None:
        text = dumps(encode(items))
        size = max(len(items) * PAGE_TEXT // len(text), 1)
        if size >= len(items):
            return pages.write(self.name, number, text)
        for start in range(0, len(items), size):
            self._write(pages, number + start, items[start : start + size], encode)


_page_of_tasks = partial(unpack, context=None)


class Agenda:
    """`line` has the effects in order. Actors leave it when their turn comes, and run side by side.

    An item of `inbox` has an `event` and the time `at` which it was accepted. `holds` are the incidents that block.
    `notes` has what is seldom there: the link to a parent, sequence numbers, timestamps, and discarded effects.
    `scopes` has the large contexts and events of the pending effects.
    """

    __slots__ = ("actors", "holds", "inbox", "line", "notes", "scopes")

    def __init__(self, text: str | None, context: dict[str, Any]) -> None:
        self.line: Spool[Task] = Spool("line", _page_of_tasks)
        self.inbox: Spool[dict[str, Any]] = Spool("inbox", list)
        self.actors = Actors()
        self.holds: list[dict[str, Any]] = []
        self.notes: dict[str, Any] = {}
        self.scopes = Series("scopes")
        if text:
            self.notes = data = loads(text.removeprefix(REFERS))
            self.line.front = unpack(data.pop("line"), context) if "line" in data else []
            self.inbox.front, self.holds = data.pop("inbox", []), data.pop("holds", [])
            self.line.first, self.line.end, self.inbox.first, self.inbox.end = data.pop("pages", (0, 0, 0, 0))
            for task in unpack(data.pop("actors"), context) if "actors" in data else ():
                self.actors.add(task)
            if "parked" in data:
                self.actors.read_summaries(data.pop("parked"))
            if "scopes" in data:
                self.scopes = Series.from_json("scopes", data.pop("scopes"))

    def text(self, pages: Pages, context: dict[str, Any], context_size: int) -> str | None:
        """What the row is to have. Whatever would make that long is written to `pages`."""
        line, inbox, actors = self.line, self.inbox, self.actors
        if not (line.front or inbox.front or actors or self.holds or self.notes or self.scopes.head):
            return None
        codec = TaskCodec(pages, self.scopes, context, context_size)
        for_pages = partial(codec.pack, is_for_row=False)
        if line.tail:
            codec.pack(line.front)  # so that the contexts join their series in order, and differ little
            line.spill(pages, for_pages)
        if inbox.tail:
            inbox.spill(pages, list)
        if len(actors.loaded) > 3 * PAGE_SIZE and sum(not it.lease for it in actors.loaded.values()) > 3 * PAGE_SIZE:
            actors.park(codec, keep=PAGE_SIZE)
        text = self._text(codec)
        if text is not None and len(text) > 2 * PAGE_TEXT:
            # The tasks under one lease have to stay together.
            line.shorten_front(pages, max(line.front[0].span, 1) if line.front else 1, for_pages)
            inbox.shorten_front(pages, 1, list)
            actors.park(codec, keep=0)
            text = self._text(codec)
        return text

    def _text(self, codec: TaskCodec) -> str | None:
        line, inbox, actors, data = self.line, self.inbox, self.actors, self.notes.copy()
        if actors.loaded:
            data["actors"] = codec.pack(actors.loaded.values())
        if line.front:
            data["line"] = codec.pack(line.front)
        if inbox.front:
            data["inbox"] = inbox.front
        if line.first < line.end or inbox.first < inbox.end:
            data["pages"] = [line.first, line.end, inbox.first, inbox.end]
        if self.holds:
            data["holds"] = self.holds
        if self.scopes.head:
            self._drop_unused_scopes(codec.pages)
        if actors.parked:
            data["parked"] = actors.summaries()
        if self.scopes.head:
            data["scopes"] = self.scopes.to_json()
        return (REFERS if actors.parked or self.scopes.head else "") + dumps(data) if data else None

    def _drop_unused_scopes(self, pages: Pages) -> None:
        """Which of them the tasks in pages use is not known, so all are kept while there are such tasks."""
        if self.line.first == self.line.end and not self.actors.parked:
            used = [task.scope.base for task in (*self.line.front, *self.actors.loaded.values()) if task.scope]
            if used:
                self.scopes.drop_before(pages, min(used))
            else:
                self.scopes.clear(pages)

    @property
    def incident(self) -> dict[str, Any] | None:
        if self.holds:
            return self.holds[0]
        sequences = self.notes.get("sequences")
        return next((each["gap"] for each in sequences.values() if "gap" in each), None) if sequences else None

    @property
    def is_blocked(self) -> bool:
        return bool(self.holds) or "paused" in self.notes

    @property
    def is_line_held(self) -> bool:
        """Effects in line are earlier than a transition that failed, and a child's report to its parent must go out."""
        return bool(self.holds) and any(each["kind"] != "transition" and "escalated" not in each for each in self.holds)
