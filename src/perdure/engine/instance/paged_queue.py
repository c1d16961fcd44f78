"""A queue whose front is in an instance's row and whose rest is in pages, so that a backlog makes no write dearer."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from perdure.chart.data import dumps, loads
from perdure.engine.instance.pages import Pages

# The most items in the front of a queue or in one of its pages, and the size past which there are fewer.
PAGE_SIZE = 32
PAGE_TEXT = 64_000

Item = TypeVar("Item")


class PagedQueue(Generic[Item]):
    """The pages hold the items numbered from `first` to `end`. `tail` has those that are yet to be written to one."""

    __slots__ = ("decode", "end", "first", "front", "name", "pages", "tail")

    pages: Pages

    def __init__(self, name: str, decode: Callable[[Any], list[Item]]) -> None:
        self.name = name
        self.decode = decode
        self.front: list[Item] = []
        self.first = self.end = 0
        self.tail: list[Item] = []

    def __len__(self) -> int:
        return len(self.front) + self.end - self.first + len(self.tail)

    def __bool__(self) -> bool:
        return bool(self.front or self.first < self.end or self.tail)

    def __getitem__(self, index: int) -> Item:
        if not self.front:
            self._refill()
        return self.front[index]

    def __iter__(self) -> Iterator[Item]:
        yield from self.front
        number = self.first
        while number < self.end:
            for _, body in self.pages.read(self.name, number, self.end):
                items = self.decode(loads(body))
                number += len(items)
                yield from items
        yield from self.tail

    def append(self, item: Item) -> None:
        is_short = self.first == self.end and not self.tail and len(self.front) < PAGE_SIZE
        (self.front if is_short else self.tail).append(item)

    def popleft(self) -> Item:
        item = self.front.pop(0)
        if not self.front:
            self._refill()
        return item

    def take_all(self) -> list[Item]:
        """For a caller that is to put them back."""
        return [PagedQueue.popleft(self) for _ in range(len(self))]

    def _refill(self) -> None:
        if self.first < self.end:
            for body in self.pages.take(self.name, self.first, self.first + PAGE_SIZE, PAGE_TEXT):
                self.front += self.decode(loads(body))
            self.first += len(self.front)
        elif self.tail:
            self.front, self.tail = self.tail[:PAGE_SIZE], self.tail[PAGE_SIZE:]

    def write_tail(self, encode: Callable[[list[Item]], Any]) -> None:
        for start in range(0, len(self.tail), PAGE_SIZE):
            self._write(self.end + start, self.tail[start : start + PAGE_SIZE], encode)
        self.end, self.tail = self.end + len(self.tail), []

    def shorten_front(self, keep: int, encode: Callable[[list[Item]], Any]) -> None:
        if surplus := self.front[keep:]:
            del self.front[keep:]
            self.first -= len(surplus)
            self._write(self.first, surplus, encode)

    def _write(self, number: int, items: list[Item], encode: Callable[[list[Item]], Any]) -> None:
        text = dumps(encode(items))
        size = max(len(items) * PAGE_TEXT // len(text), 1)
        if size >= len(items):
            return self.pages.write(self.name, number, text)
        for start in range(0, len(items), size):
            self._write(number + start, items[start : start + size], encode)
